"""The default settings on data unlike that on which they were chosen.

Beside them are scikit-image's features with a forest, and the best threshold of a smoothed image.
"""

import argparse

import numpy as np
from scipy.ndimage import gaussian_filter

import sepdask as sd
from benchmarks.accuracy.strokes import nuclei
from benchmarks.common import hardware, timed
from benchmarks.datasets import diadem
from benchmarks.peers.ilastik import ForestPeer, best_threshold
from benchmarks.phantoms import light_sheet
from sepdask.jobs.demo.phantom import vessel_phantom


def halves_of_nuclei():
    image, truth = nuclei()
    middle = truth.shape[-1] // 2
    return [(image[..., x].compute(), truth[..., x]) for x in (np.s_[:middle], np.s_[middle:])]


def noisy_axons():
    """With noise of σ 60 added to values from 0 to 255."""
    rng, pairs = np.random.default_rng(0), []
    for split in (diadem("training"), diadem("test")):
        for image, truth in zip(split.arrays("images"), split.arrays("labels"), strict=True):
            noise = 60 * rng.standard_normal(image.shape, np.float32)
            pairs.append(((500 + noise + image).astype(np.uint16), truth))
    return pairs


def dark_vessels():
    pairs = (vessel_phantom((64, 128, 128), seed=seed) for seed in (0, 1))
    return [(4000 - image, truth) for image, truth in pairs]


# Each gives (image, labels) pairs, the last of which is the test.
CASES = {
    "nuclei": halves_of_nuclei,
    "noisy-axons": noisy_axons,
    "dark-vessels": dark_vessels,
    "faint-sheet": lambda: [light_sheet(seed, 1.5) for seed in (0, 1)],
    "bright-sheet": lambda: [light_sheet(seed, 10) for seed in (0, 1)],
}


def f1(truth, found):
    return 2 * (truth & found).sum() / (truth.sum() + found.sum())


def by_sepdask(classifier):
    def find(images, labels, test):
        model = sd.train(images, labels, classifier=classifier)
        return np.asarray(model.predict_proba(test))[1] >= model.threshold

    return find


def by_forest(images, labels, test):
    peer = ForestPeer.train(images, labels, channel_axis=0 if test.ndim == 4 else None)
    return peer.scores(test).reshape(test.shape[-3:]) >= peer.threshold


def by_threshold(images, labels, test):
    """The channel, smoothing, sign and level that suit the first training image best."""

    def smoothed(image, channel, sigma, sign):
        channels = np.asarray(image, np.float32).reshape(-1, *image.shape[-3:])
        return sign * gaussian_filter(channels[channel], sigma)

    def tried(setting):
        values, truth = smoothed(images[0], *setting).ravel()[::7], labels[0].ravel()[::7]
        level = best_threshold(truth, values)
        return f1(truth, values >= level), level, setting

    channels = range(len(test) if test.ndim == 4 else 1)
    settings = [(c, sigma, sign) for c in channels for sigma in (0.5, 1, 2) for sign in (1, -1)]
    _, level, setting = max(map(tried, settings))
    return smoothed(test, *setting) >= level


METHODS = {
    "threshold": by_threshold,
    "forest": by_forest,
    "mlp": by_sepdask("mlp"),
    "deep": by_sepdask("deep"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    print(hardware())
    for case in options.cases:
        *training, (test, truth) = CASES[case]()
        images, labels = [image for image, _ in training], [known != 0 for _, known in training]
        for method in options.methods:
            found, seconds = timed(lambda: METHODS[method](images, labels, test))  # noqa: B023
            line = f"{case:14}{method:11}F1 {f1(truth != 0, found):.3f}{seconds:6.0f} s"
            if case.endswith("sheet"):
                thin, deepest = (truth > 0) & (truth < 2), np.s_[-len(truth) // 3 :]
                line += f", F1 in the deepest third {f1(truth[deepest] != 0, found[deepest]):.3f}"
                line += f", recall at radii under 2 {found[thin].mean():.3f}"
                line += f" and of 20 {found[truth == 20].mean():.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
