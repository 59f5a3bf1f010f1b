"""The ilastik recipe: scikit-image's features at its default scales, and a forest of 100 trees."""

from typing import NamedTuple

import numpy as np
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import precision_recall_curve


def features(image, channel_axis=None, threads=None):
    values = np.asarray(image, np.float32)
    found = multiscale_basic_features(values, channel_axis=channel_axis, workers=threads)
    return found.reshape(-1, found.shape[-1])


def best_threshold(truth, scores, weights=None):
    precision, recall, thresholds = precision_recall_curve(truth, scores, sample_weight=weights)
    return thresholds[(precision * recall / (precision + recall + 1e-12))[:-1].argmax()]


class ForestPeer(NamedTuple):
    forest: RandomForestClassifier
    threshold: float
    channel_axis: int | None

    @classmethod
    def train(cls, images, labels, masks=None, *, channel_axis=None, samples=100_000):
        """On even samples of both classes, with the best threshold for the out-of-bag votes."""
        rng, parts = np.random.default_rng(0), []
        for index, (image, truth) in enumerate(zip(images, labels, strict=True)):
            # One scale at a time, as each takes several gigabytes of a large stack.
            values, truth = features(image, channel_axis, threads=1), np.ravel(truth) != 0
            inside = True if masks is None else np.ravel(masks[index]) != 0
            for kind in (False, True):
                every = np.flatnonzero((truth == kind) & inside)
                some = rng.permutation(every)[: samples // 2 // len(images)]
                parts.append(
                    (values[some], truth[some], np.full(len(some), len(every) / len(some)))
                )
            del values
        values, truth, weights = map(np.concatenate, zip(*parts, strict=True))
        forest = RandomForestClassifier(100, oob_score=True, n_jobs=-1, random_state=0)
        votes = forest.fit(values, truth).oob_decision_function_[:, 1]
        return cls(forest, best_threshold(truth, votes, weights), channel_axis)

    def scores(self, image, threads=None):
        """Flat."""
        self.forest.n_jobs = threads or -1
        return self.forest.predict_proba(features(image, self.channel_axis, threads))[:, 1]
