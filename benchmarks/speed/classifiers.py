"""How fast trained models are applied on one core, beside scikit-image's features with a forest.

The image is the first test image, in memory. No empty region is skipped.
"""

import argparse
from functools import partial

import numpy as np

import sepdask as sd
from benchmarks.common import hardware, times_in_turn
from benchmarks.datasets import diadem, drive
from benchmarks.peers.ilastik import ForestPeer


def on_drive():
    """The peer reads only the green channel, which makes it faster."""
    training = drive("training")
    greens = [sd.open_image(path).isel(c=1).values for path in training.images]
    peer = ForestPeer.train(greens, training.arrays("labels"), training.arrays("masks"))
    image = sd.open_image(drive("test").images[0]).compute()
    return image, partial(peer.scores, image.isel(c=1).values, threads=1)


def on_diadem():
    """To save time, the peer learns from a quarter of one stack, and both run on one of OP_4."""
    quarter = np.s_[:, 128:384, 128:384]
    images, labels = (diadem("training").arrays(role) for role in ("images", "labels"))
    peer = ForestPeer.train([images[0][quarter]], [labels[0][quarter]])
    image = diadem("test").arrays("images")[0][quarter]
    return image, partial(peer.scores, image, threads=1)


def main():
    cases = {"drive": on_drive, "diadem": on_diadem}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=cases)
    parser.add_argument("models", nargs="+", help="as saved by `benchmarks.accuracy.real --save`")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    image, peer = cases[options.data]()
    models = map(sd.load, options.models)
    runs = {model.classifier.name: partial(model.predict_proba, image) for model in models}
    voxels = min(run()[0].size for run in runs.values())  # which also loads the kernels
    seconds = times_in_turn({"scikit-image + forest": peer, **runs}, options.rounds)
    print(hardware())
    for name, times in seconds.items():
        ratio = seconds["scikit-image + forest"].min() / times.min()
        print(f"{name:25}{voxels / times.min() / 1e6:8.3f} M voxels/s{ratio:8.1f}×")


if __name__ == "__main__":
    main()
