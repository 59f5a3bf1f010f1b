"""F1 with and without adapting to intensities: on another microscope, and on held-out images."""

import argparse

import numpy as np
import tifffile

import sepdask as sd
from benchmarks.common import data_folder


def pairs(split):
    labels = sorted((data_folder() / "bbbc050" / split).glob("*_labels.tif"))
    return [str(path).replace("_labels", "") for path in labels], labels


def f1(model, images, labels, renormalise):
    """Over all the images' voxels together."""
    hits = total = 0
    for image, label in zip(images, labels, strict=True):
        found = model.predict_proba(tifffile.imread(image), renormalise=renormalise)
        found, truth = found[1] >= model.threshold, tifffile.imread(label) > 0
        hits, total = hits + np.sum(found & truth), total + found.sum() + truth.sum()
    return 2 * hits / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="One trained on BBBC050's training set. By default new.")
    path = parser.parse_args().model
    model = sd.load(path) if path else sd.train(*pairs("train"), zero="instances")
    for renormalise in (None, False):
        print(f"renormalise={renormalise}: F1 {f1(model, *pairs('test'), renormalise):.3f}")


if __name__ == "__main__":
    main()
