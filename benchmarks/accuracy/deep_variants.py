"""What helps the deep classifier. Trained briefly on 15 of DRIVE's training images, with one
replica, and scored on the other five. No test image is read."""

import argparse
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score, roc_auc_score

import sepdask as sd
from benchmarks.common import hardware
from benchmarks.datasets import drive
from sepdask.learn.network import design, rounds

STEPS, N_TRAINED = 1200, 15


@cache
def data():
    split = drive("training")
    images = [sd.open_image(path).transpose("c", "y", "x").values for path in split.images]
    return images, *([a != 0 for a in split.arrays(role)] for role in ("labels", "masks"))


def locally_normalised(image, mask):
    def around(values):
        blur = (0, 12, 12)
        return gaussian_filter(values * mask, blur) / (
            gaussian_filter(1.0 * mask[None], blur) + 1e-6
        )

    detail = image - around(image.astype(float))
    return (mask * detail / np.sqrt(around(detail**2) + 1)).astype(np.float32)


def run(*, prepare=None, teacher=None, turned=None, shape=None, **options):
    """The model, its AUC and its F1."""
    images, labels, masks = data()
    images = list(map(prepare, images, masks)) if prepare else images
    taught = labels[:N_TRAINED]
    if teacher:  # so these are model-labelled
        taught = [teacher.predict_proba(i)[1] >= teacher.threshold for i in images[:N_TRAINED]]
    if options.setdefault("classifier", "deep") == "deep":
        options = {"steps": STEPS, "replicas": 1} | options
    with (
        mock.patch.dict(design.DESIGNS, {2: replace(design.DESIGNS[2], **shape or {})}),
        mock.patch.object(rounds, "_TURNED_SHARE", turned or rounds._TURNED_SHARE),
    ):
        model = sd.train(images[:N_TRAINED], taught, masks=masks[:N_TRAINED], axes="cyx", **options)
    held = list(zip(images, labels, masks, strict=True))[N_TRAINED:]
    scores = np.concatenate([model.predict_proba(image)[1][mask] for image, _, mask in held])
    truth = np.concatenate([known[mask] for _, known, mask in held])
    return model, roc_auc_score(truth, scores), f1_score(truth, scores >= model.threshold)


@cache
def larger():
    return run(shape={"width": 64})


@cache
def default():
    return run()


VARIANTS = {
    "default": default,
    "mirrored-to-the-end": lambda: run(turned=1),
    "no-augmentation": lambda: run(augment=False),
    "learned-bank": lambda: run(filters=49),
    "local-normalisation": lambda: run(prepare=locally_normalised),
    "green-only": lambda: run(channel=1),
    "16-wide-16-deep": lambda: run(shape={"width": 16, "dilations": (1, 2, 3, 1, 2, 3, 1, 1) * 2}),
    "48-wide-4-deep": lambda: run(shape={"width": 48, "dilations": (1, 2, 3, 1)}),
    "64-wide": larger,
    "taught-by-64-wide": lambda: run(teacher=larger()[0]),
    "longer": lambda: run(steps=4 * STEPS),
    "mlp": lambda: run(classifier="mlp"),
    "mlp-on-the-tuned-bank": lambda: run(classifier="mlp", bank=default()[0]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    print(hardware())
    for name in parser.parse_args().only:
        _, auc, f1 = VARIANTS[name]()
        print(f"{name:25}AUC {auc:.4f}, F1 {f1:.4f}", flush=True)
