"""Train with default settings on real data, and score the masks that `segment` writes."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import zarr
from sklearn.metrics import f1_score, roc_auc_score

import sepdask as sd
from benchmarks.common import hardware, timed
from benchmarks.datasets import diadem, drive


def train(split, classifier):
    model, seconds = timed(
        lambda: sd.train(
            split.images, split.labels, masks=split.masks, classifier=classifier, progress=True
        )
    )
    print(f"  {model}\n  trained in {seconds:.0f} s")
    return model


def on_drive(classifier, folder):
    """The 20 test images' pixels inside the field of view, pooled; scored by scikit-learn."""
    model, test = train(drive("training"), classifier), drive("test")
    parts = []
    for image, truth, mask in zip(test.images, *map(test.arrays, ("labels", "masks")), strict=True):
        out = folder / f"{image.stem}.ome.zarr"
        sd.segment(image, model, out, mask=mask, probabilities="float32")
        layers = (truth, zarr.open(out / "0")[0], zarr.open(out / "labels/segmentation/0")[...])
        parts.append([layer[mask != 0] for layer in layers])
    truth, scores, labels = map(np.concatenate, zip(*parts, strict=True))
    auc, f1 = roc_auc_score(truth != 0, scores), f1_score(truth != 0, labels != 0)
    print(f"  AUC {auc:.4f}, F1 {f1:.4f}")
    return model


def on_diadem(classifier, folder):
    """All of OP_4, from zarr, on two worker processes."""
    model, test = train(diadem("training"), classifier), diadem("test")
    source, out = folder / "OP_4.zarr", folder / "OP_4.ome.zarr"
    zarr.create_array(source, data=test.arrays("images")[0], chunks=(64, 64, 64))
    sd.segment(source, model, out, workers=2)
    scores = sd.evaluate(out, test.labels[0])
    print(f"  F1 {scores.f1:.4f}, precision {scores.precision:.4f}, recall {scores.recall:.4f}")
    return model


if __name__ == "__main__":
    runs = {"drive": on_drive, "diadem": on_diadem}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=runs)
    parser.add_argument("--classifier", default="mlp")
    parser.add_argument("--save", type=Path, help="keep the model in this file")
    options = parser.parse_args()
    print(f"{hardware()}\n{options.data}")
    with tempfile.TemporaryDirectory() as scratch:
        trained = runs[options.data](options.classifier, Path(scratch))
    if options.save:
        trained.save(options.save)
