"""Forest prediction beside scikit-learn's, for the same 100 trees on the same DRIVE image."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import sepdask as sd
from benchmarks.common import hardware, times_in_turn
from benchmarks.datasets import drive
from sepdask.models.forest import Trees


def responses(part):
    """(features, pixels) of the first image's green channel, and which pixels are vessels."""
    image, labels = (np.asarray(sd.open_image(paths[0])) for paths in drive(part)[:2])
    features = sd.convolve(image[1], sd.gaussian_bank([1, 2, 3, 5], voxel_size=(1, 1)))
    return features.reshape(len(features), -1), labels.ravel() != 0


if __name__ == "__main__":
    features, vessel = responses("training")
    rng = np.random.default_rng(0)
    drawn = np.concatenate([rng.permutation(np.flatnonzero(vessel == v))[:25_000] for v in (0, 1)])
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0)
    forest.fit(features.T[drawn], vessel[drawn]).set_params(n_jobs=1)
    trees = Trees.joined([Trees.from_sklearn(tree.tree_, [1]) for tree in forest.estimators_])
    columns = responses("test")[0]
    rows = np.ascontiguousarray(columns.T)
    difference = np.abs(trees.predict(columns)[0] - forest.predict_proba(rows)[:, 1]).max()
    seconds = times_in_turn(
        {"sepdask": lambda: trees.predict(columns), "peer": lambda: forest.predict_proba(rows)}, 3
    )
    ours, theirs = (values.min() for values in seconds.values())
    print(hardware())
    print(f"{trees.sizes.mean():.0f} nodes a tree; the largest difference is {difference:.1e}")
    print(f"sepdask {ours:.2f} s, scikit-learn {theirs:.2f} s: {theirs / ours:.1f} times as fast")
