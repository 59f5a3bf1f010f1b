"""Train on labelled nuclei or on clicks, segment, split, and score the objects of the test images.

All settings are the defaults. Scores are over the objects of all test images together.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.ndimage as ndi

import sepdask as sd
from benchmarks.common import data_folder, hardware
from benchmarks.datasets import REAL_SETS, Split, cached
from sepdask.cluster.connect import connect

SETS = ("bbbc050", "dsb2018", "idr", "delivr", "delivr_points")
SPLITS = ("learned", "shape", "none")


def idr(part):
    """The upper half of the IDR nuclei along y, or for "test" the lower."""
    store = data_folder() / "formats/ome_zarr_v05/6001240_labels_v0.5.zarr"
    image, labels = sd.open_image(store).compute(), sd.open_image(store / "labels/0/2").values[0]
    middle = image.sizes["y"] // 2
    half = np.s_[..., :middle, :] if part == "training" else np.s_[..., middle:, :]
    return Split([image[half]], [labels[half]])


def clicked(split, folder):
    """The same images, with the nearest voxel to each cell's centroid, as napari saves points."""
    paths = []
    for number, mask in enumerate(split.arrays("labels")):
        cells, count = ndi.label(mask, np.ones((3, 3, 3)))
        centres = np.rint(ndi.center_of_mass(mask, cells, range(1, count + 1)))
        paths.append(folder / f"{number}.csv")
        rows, header = np.column_stack([range(count), centres]), "index,axis-0,axis-1,axis-2"
        np.savetxt(paths[-1], rows, "%g", ",", header=header, comments="")
    return Split(split.images, paths)


def scores_of(model, test, splits, iou, folder):
    found = {split: [] for split in splits}
    for image, truth in zip(test.images, test.labels, strict=True):
        sd.segment(image, model, folder / "classes", overwrite=True)
        for split, scores in found.items():
            sd.label_objects(folder / "classes", folder / "objects", split=split, overwrite=True)
            scores.append(sd.evaluate(folder / "objects", truth, objects=True, iou=iou))
    return found


def cells(scores):
    def total(name):
        return sum(getattr(each, name) for each in scores)

    true, predicted = total("true_objects"), total("predicted_objects")
    seg = sum(each.seg * each.true_objects for each in scores) / true
    f1 = 2 * total("matched") / (true + predicted)
    return f"{f1:.3f} | {seg:.3f} | {predicted} of {true} | {total('splits')} | {total('merges')}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=SPLITS)
    parser.add_argument("--steps", type=int, help="of the networks, in place of the default")
    parser.add_argument("--save", type=Path, help="keep the models in this folder, and reuse them")
    options = parser.parse_args()
    warnings.simplefilter("ignore", sd.SepdaskWarning)
    print(
        f"{hardware()}\n\n| data | split | F1 | SEG | count | splits | merges | training, CPU s |"
    )
    print("|---" * 8 + "|")
    for name in options.sets:
        load = idr if name == "idr" else REAL_SETS[name.removesuffix("_points")]
        with tempfile.TemporaryDirectory() as folder, connect() as client, client.as_current():
            training, zero, started = load("training"), "instances", time.process_time()
            if name.endswith("_points"):
                training, zero = clicked(training, Path(folder)), None
            train = partial(sd.train, *training[:2], zero=zero, steps=options.steps)
            model = cached(options.save, f"{name}_multiscale.model", train)
            seconds, iou = time.process_time() - started, 0 if "delivr" in name else 0.5
            found = scores_of(model, load("test"), options.splits, iou, Path(folder))
        for split, scores in found.items():
            print(f"| {name} | {split} | {cells(scores)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
