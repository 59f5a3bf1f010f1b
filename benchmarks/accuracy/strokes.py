"""Train on simulated brush strokes, and score the other voxels beside the ilastik recipe.

Each painter's strokes are trained on from nothing. Then as many again are added, and the model is
trained further on all of them. The peer gets the same strokes. Times are CPU seconds.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_erosion
from skimage.draw import line
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score

import sepdask as sd
from benchmarks.common import data_folder, hardware
from benchmarks.datasets import REAL_SETS
from benchmarks.peers.ilastik import features

# Strokes of each class, and the pixels by which they keep clear of the other class.
PAINTERS = {"few": (30, 0), "many": (200, 0), "cautious": (100, 2)}
LONGEST_STROKE, SCORED = 16, 100_000


def nuclei(validate=False):
    """The IDR image (c, z, y, x), and where its nuclei are. To validate, an embryo's."""
    if validate:
        return part_of("bbbc050", 1, ...)(validate)
    store = data_folder() / "formats/ome_zarr_v05/6001240_labels_v0.5.zarr"
    image, truth = sd.open_image(store), sd.open_image(store / "labels/0/2").values[0] != 0
    return image.compute(), truth


def part_of(name, index, box):
    """A box of a test image, or to validate, of a training image."""

    def load(validate):
        split = REAL_SETS[name]("training" if validate else "test")
        image, truth = (sd.open_image(paths[index])[box].compute() for paths in split[:2])
        return image.expand_dims("c"), truth.values != 0

    return load


VOLUMES = {
    "lucchi": part_of("lucchi", 0, np.s_[20:60, 64:320, 128:384]),
    "vesselnn": part_of("vesselnn", -1, np.s_[:, 64:448, 64:448]),
    "nuclei": nuclei,
}


def paint(truth, count, clearance, seed):
    """Straight strokes in random slices, which stay in their class: 1 outside, 2 inside."""
    rng = np.random.default_rng(seed)
    strokes = np.zeros(truth.shape, np.uint8)
    plane = np.ones((1, 2 * clearance + 1, 2 * clearance + 1), bool)
    for value, inside in ((1, ~truth), (2, truth)):
        allowed = binary_erosion(inside, plane, border_value=1)
        for index in rng.choice(np.flatnonzero(allowed), count):
            (z, *start), angle = np.unravel_index(index, truth.shape), rng.uniform(0, 2 * np.pi)
            end = start + LONGEST_STROKE * np.array([np.sin(angle), np.cos(angle)])
            ys, xs = line(*start, *np.clip(end, 0, np.subtract(truth.shape[1:], 1)).astype(int))
            kept = np.logical_and.accumulate(allowed[z, ys, xs])
            strokes[z, ys[kept], xs[kept]] = value
    return strokes


def peer_features(image, file):
    if file and file.exists():
        return np.load(file, mmap_mode="r")
    found = features(image.values, channel_axis=0)
    if file:
        np.save(file, found)
    return found


def compare(image, truth, table, strokes, start):
    """The model, its seconds, and the F1 of it and of the peer on a sample of unpainted voxels."""
    painted, started = strokes.ravel(), time.process_time()
    model = sd.train(image, strokes, zero="unlabelled", bank=start)
    seconds = time.process_time() - started
    rest = np.sort(np.random.default_rng(0).choice(np.flatnonzero(painted == 0), SCORED, False))
    ours = model.predict_proba(image).values[1].ravel()[rest] >= model.threshold
    forest = RandomForestClassifier(100, n_jobs=-1, random_state=0)
    theirs = forest.fit(table[painted > 0], painted[painted > 0]).predict(table[rest]) == 2
    return model, seconds, *(f1_score(truth.ravel()[rest], found) for found in (ours, theirs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=VOLUMES, default=list(VOLUMES))
    parser.add_argument("--painters", nargs="+", choices=PAINTERS, default=list(PAINTERS))
    parser.add_argument("--validate", action="store_true", help="use other images, to tune on")
    parser.add_argument("--cache", type=Path, help="keep the peer's features here")
    parser.add_argument("--seed", type=int, default=0, help="of the strokes")
    options = parser.parse_args()
    warnings.simplefilter("ignore", sd.SepdaskWarning)
    print(f"{hardware()}\n\n| data | strokes | labelled | F1 | ilastik recipe | training, s |")
    print(f"{'|---' * 6}|")
    for name in options.sets:
        image, truth = VOLUMES[name](options.validate)
        file = options.cache and options.cache / f"{name}{'_validation' * options.validate}.npy"
        table = peer_features(image, file)
        for painter in options.painters:
            strokes, model = np.zeros(truth.shape, np.uint8), None
            for turn, label in enumerate([painter, f"{painter}, then twice as many"]):
                strokes |= paint(truth, *PAINTERS[painter], [options.seed, turn])
                model, seconds, ours, theirs = compare(image, truth, table, strokes, model)
                cells = f"{(strokes > 0).mean():.2%} | {ours:.3f} | {theirs:.3f} | {seconds:.1f}"
                print(f"| {name} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
