"""Train with one set of defaults on each real data set, and score its test images beside peers.

sepdask's score is that of the mask that `segment` writes. Peers choose their thresholds on the
training images. The U-Net trains for as many CPU seconds as `multiscale` did in the same run.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from scipy.ndimage import zoom

import sepdask as sd
from benchmarks.common import data_folder, hardware
from benchmarks.datasets import REAL_SETS, Split, cached
from benchmarks.peers.ilastik import ForestPeer
from benchmarks.peers.threshold import ThresholdPeer

NETWORKS = ("multiscale", "deep")
CLASSIFIERS = (*NETWORKS, "mlp")
METHODS = ("threshold", "ilastik", *CLASSIFIERS, "unet")
COUNTED = ("bbbc050", "dsb2018", "delivr")  # whose objects a user would count
SCORED_FOR_AUC = 5_000_000


def as_arrays(split):
    """Images (C, *spatial), where their objects are, and where they are scored."""
    opened = map(sd.open_image, split.images)
    images = [
        (i if "c" in i.dims else i.expand_dims("c")).transpose("c", ...).values for i in opened
    ]
    labels = [values != 0 for values in split.arrays("labels")]
    masks = split.arrays("masks") if split.masks else [np.ones_like(truth) for truth in labels]
    return images, labels, [mask != 0 for mask in masks]


def validation_splits(split):
    """Every fourth training image; or if they are few, the first quarter of each along x."""
    if len(split.images) > 3:
        is_held = np.arange(len(split.images)) % 4 == 0
        return [
            Split(*(paths and list(np.array(paths)[chosen]) for paths in split))
            for chosen in (~is_held, is_held)
        ]
    whole = [[sd.open_image(path).compute() for path in paths] for paths in split[:2]]
    return [
        Split(*([a[..., part(a.shape[-1] // 4)] for a in arrays] for arrays in whole))
        for part in (lambda x: np.s_[x:], lambda x: np.s_[:x])
    ]


def by_sepdask(model, test, **options):
    """Yield the probabilities and the mask of each test image."""
    for image, mask in zip(test.images, test.masks or [None] * len(test.images), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "out.ome.zarr")
            sd.segment(image, model, out, mask=mask, probabilities="float32", **options)
            yield zarr.open(out / "0")[0], zarr.open(out / "labels/segmentation/0")[...] != 0


def by_peer(peer, test):
    for image in as_arrays(test)[0]:
        scores = peer.scores(image).reshape(image.shape[1:])
        yield scores, scores >= peer.threshold


def overlap(truth, found):
    """F1 and IoU."""
    f1 = 2 * (truth & found).sum() / (truth.sum() + found.sum())
    return f1, f1 / (2 - f1)


def scores_of(results, test):
    """Over the voxels of all test images, inside their masks. The AUC is of at most 5 million."""
    from sklearn.metrics import roc_auc_score

    _, labels, masks = as_arrays(test)
    parts = [[a[m] for a in (t, *r)] for t, r, m in zip(labels, results, masks, strict=True)]
    truth, scores, found = map(np.concatenate, zip(*parts, strict=True))
    some = np.s_[:: -(-len(truth) // SCORED_FOR_AUC) | 1]
    return *overlap(truth, found), roc_auc_score(truth[some], scores[some])


def full_size_iou(probabilities, threshold):
    """Of Lucchi++'s test volume, upsampled linearly to the 5 nm of its original labels."""
    truth = sd.open_image(data_folder() / "lucchi_pp/test_labels_full.tif").values != 0
    upsampled = zoom(probabilities, 2, order=1, mode="nearest", grid_mode=True)
    return overlap(truth, upsampled[: len(truth)] >= threshold)[1]


def trained(method, name, training, options, seconds):
    """A model or a peer. ``seconds`` are those of the methods that were trained before it."""
    if method in CLASSIFIERS:
        train = partial(sd.train, *training[:2], masks=training.masks, classifier=method)
        settings = {"steps": options.steps} if options.steps else {}
        settings["zero"] = "instances" if name in COUNTED else "background"
        return cached(options.save, f"{name}_{method}.model", partial(train, **settings))
    if method == "unet":
        from benchmarks.peers.unet import UNetPeer

        return UNetPeer.train(*as_arrays(training), options.unet_seconds or seconds["multiscale"])
    if method == "ilastik":
        return ForestPeer.train(*as_arrays(training), channel_axis=0)
    return ThresholdPeer.train(*as_arrays(training))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=REAL_SETS, default=list(REAL_SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--validate", action="store_true", help="read no test image")
    parser.add_argument("--steps", type=int, help="of the networks, in place of the default")
    parser.add_argument("--unet-seconds", type=float, help="needed if multiscale is not trained")
    parser.add_argument("--save", type=Path, help="keep the models in this folder, and reuse them")
    options = parser.parse_args()
    warnings.simplefilter("ignore", sd.SepdaskWarning)
    print(f"{hardware()}\n\n| data | method | F1 | IoU | AUC | training, CPU s | |\n{'|---' * 7}|")
    for name in options.sets:
        training, seconds = REAL_SETS[name]("training"), {}
        training, test = (
            validation_splits(training) if options.validate else (training, REAL_SETS[name]("test"))
        )
        for method in options.methods:
            started = time.process_time()
            fitted = trained(method, name, training, options, seconds)
            seconds[method], note = time.process_time() - started, ""
            results = list((by_sepdask if method in CLASSIFIERS else by_peer)(fitted, test))
            if getattr(fitted, "held_out", None):
                note = f"held-out F1 {fitted.held_out.f1:.3f}"
            if method in NETWORKS and fitted.classifier.screen is not None:
                f1, _, auc = scores_of(by_sepdask(fitted, test, skip_background=False), test)
                skipped = np.mean([(scores == 0).mean() for scores, _ in results])
                note += f"; {skipped:.0%} skipped, without which F1 {f1:.4f} and AUC {auc:.4f}"
            if name == "lucchi" and method in CLASSIFIERS and not options.validate:
                note += f"; IoU at 5 nm {full_size_iou(results[0][0], fitted.threshold):.3f}"
            cells = " | ".join(f"{value:.4f}" for value in scores_of(results, test))
            print(f"| {name} | {method} | {cells} | {seconds[method]:.0f} | {note} |", flush=True)


if __name__ == "__main__":
    main()
