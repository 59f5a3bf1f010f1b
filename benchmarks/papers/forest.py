"""Forest prediction beside scikit-learn's, for the same 100 trees on the same DRIVE image."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import sepdask as sd
from benchmarks.common import hardware, times_in_turn
from benchmarks.datasets import Split, drive
from sepdask.models.classifiers.forest import Trees


def responses(image):
    """(features, pixels) of the green channel."""
    features = sd.convolve(image[1], sd.gaussian_bank([1, 2, 3, 5], voxel_size=(1, 1)))
    return features.reshape(len(features), -1)


def paper_samples():
    """50,000 vessel pixels and 50,000 others, from inside the training images' fields of view."""
    rng, rows, targets = np.random.default_rng(0), [], []
    for image, labels, mask in zip(*map(drive("training").arrays, Split._fields), strict=True):
        features = responses(image)
        for target in (False, True):
            rows += [
                features.T[
                    rng.choice(np.flatnonzero(((labels != 0) == target) & (mask != 0)), 2500)
                ]
            ]
            targets += [target] * 2500
    return np.concatenate(rows), targets


if __name__ == "__main__":
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0)
    forest.fit(*paper_samples()).set_params(n_jobs=1)
    trees = Trees.joined([Trees.from_sklearn(tree.tree_, [1]) for tree in forest.estimators_])
    columns = responses(np.asarray(sd.open_image(drive("test").images[0])))
    rows = np.ascontiguousarray(columns.T)
    difference = np.abs(trees.predict(columns)[0] - forest.predict_proba(rows)[:, 1]).max()
    seconds = times_in_turn(
        {"sepdask": lambda: trees.predict(columns), "peer": lambda: forest.predict_proba(rows)}, 3
    )
    ours, theirs = (values.min() for values in seconds.values())
    print(hardware())
    print(f"{trees.sizes.mean():.0f} nodes a tree; the largest difference is {difference:.1e}")
    print(f"sepdask {ours:.2f} s, scikit-learn {theirs:.2f} s: {theirs / ours:.1f} times as fast")
