"""A threshold of a smoothed image, with the settings that suit the training images best."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.peers.ilastik import best_threshold

SIGMAS = (0.5, 1, 2)
SAMPLES = 500_000


class ThresholdPeer(NamedTuple):
    """Images are (C, *spatial). ``sign`` is -1 for dark objects."""

    channel: int
    sigma: float
    sign: int
    threshold: float

    @classmethod
    def train(cls, images, labels, masks):
        step = sum(int(mask.sum()) for mask in masks) // SAMPLES | 1

        def sample(arrays):
            return np.concatenate([a[mask][::step] for a, mask in zip(arrays, masks, strict=True)])

        truth, tried = sample(labels), []
        for channel in range(len(images[0])):
            for sigma in SIGMAS:
                values = sample(map(cls(channel, sigma, 1, 0).scores, images))
                for sign in (1, -1):
                    found = sign * values >= (level := best_threshold(truth, sign * values))
                    f1 = 2 * (truth & found).sum() / (truth.sum() + found.sum())
                    tried.append((f1, cls(channel, sigma, sign, level)))
        return max(tried)[1]

    def scores(self, image):
        return self.sign * gaussian_filter(np.asarray(image[self.channel], np.float32), self.sigma)
