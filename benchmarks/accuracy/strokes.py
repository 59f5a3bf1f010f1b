"""Train on simulated brush strokes in the IDR nuclei image, and score all the other voxels."""

import argparse
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_erosion
from skimage.draw import line
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score

import sepdask as sd
from benchmarks.common import data_folder, hardware, timed
from benchmarks.datasets import cached

# Strokes of each class, and the pixels by which they keep clear of the other class.
PAINTERS = {"few": (30, 0), "many": (300, 0), "cautious": (100, 1)}
LONGEST_STROKE = 16


def nuclei():
    """The image (c, z, y, x), and where its nuclei are."""
    store = data_folder() / "formats/ome_zarr_v05/6001240_labels_v0.5.zarr"
    return sd.open_image(store), sd.open_image(store / "labels/0/2").values[0] != 0


def paint(truth, count, clearance, seed):
    """Straight strokes in random slices, which stay in their class: 1 outside, 2 inside."""
    rng = np.random.default_rng(seed)
    strokes = np.zeros(truth.shape, np.uint8)
    plane = np.ones((1, 2 * clearance + 1, 2 * clearance + 1), bool)
    for value, inside in ((1, ~truth), (2, truth)):
        allowed = binary_erosion(inside, plane, border_value=1)
        for z, *start in rng.choice(np.argwhere(allowed), count):
            angle = rng.uniform(0, 2 * np.pi)
            end = start + LONGEST_STROKE * np.array([np.sin(angle), np.cos(angle)])
            ys, xs = line(*start, *np.clip(end, 0, np.subtract(truth.shape[1:], 1)).astype(int))
            kept = np.logical_and.accumulate(allowed[z, ys, xs])
            strokes[z, ys[kept], xs[kept]] = value
    return strokes


def peer_features(image, cache):
    """(*shape, features): intensity, edges and texture at scikit-image's default scales."""
    file = cache and cache / "nuclei_features.npy"
    if file and file.exists():
        return np.load(file)
    features = multiscale_basic_features(image.values, channel_axis=0)
    if file:
        np.save(file, features)
    return features


def peer(features, strokes):
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0)
    forest.fit(features[strokes > 0], strokes[strokes > 0])
    return forest.predict(features[strokes == 0]) == 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="keep the bank and the peer's features here")
    parser.add_argument("--seeds", type=int, default=2, help="sets of strokes for each painter")
    options = parser.parse_args()
    image, truth = nuclei()
    first, seconds = timed(
        lambda: cached(
            options.cache,
            "nuclei.model",
            lambda: sd.train(image, paint(truth, 10, 0, 0), zero="unlabelled"),
        )
    )
    print(f"{hardware()}\n{first}\nlearned or loaded in {seconds:.0f} s\n")
    features = peer_features(image, options.cache)
    print("| strokes | seed | labelled | F1 | scikit-image + forest | retraining, s |")
    print("|---|---|---|---|---|---|")
    for name, (count, clearance) in PAINTERS.items():
        for seed in range(options.seeds):
            strokes = paint(truth, count, clearance, seed)
            model, seconds = timed(
                lambda strokes=strokes: sd.train(image, strokes, zero="unlabelled", bank=first)
            )
            rest = strokes == 0
            found = model.predict_proba(image.compute()).values[1][rest] >= model.threshold
            ours, theirs = (f1_score(truth[rest], p) for p in (found, peer(features, strokes)))
            print(
                f"| {name} | {seed} | {1 - rest.mean():.2%} | {ours:.3f} | {theirs:.3f} "
                f"| {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
