"""A network in plain NumPy and SciPy, in float64, as an oracle for the kernels."""

import numpy as np
from scipy.ndimage import correlate1d

from sepdask.kernels.network.architecture import Architecture, StageShape


def random_network(rng, ndim, n_scales, n_channels=2, n_outputs=3):
    """An architecture with odd widths, taps and factors, and its parameters."""

    def stage(width, scale, residual=False):
        taps = tuple(rng.choice([1, 3, 3, 5], ndim).tolist())
        return StageShape(width, taps, tuple(rng.choice([1, 1, 2], ndim).tolist()), residual, scale)

    widths = rng.choice([3, 4, 6, 8], n_scales).tolist()
    down = [stage(w, s, residual) for s, w in enumerate(widths) for residual in (False, True)]
    down[0] = down[0]._replace(dilations=(1,) * ndim)
    up = []
    for s in reversed(range(n_scales)):
        mixing = StageShape([n_outputs, *widths][s], (1,) * ndim, (1,) * ndim, False, s)
        up += [stage(widths[s], s, True), mixing]
    pooling = tuple(tuple(rng.choice([1, 2, 2], ndim).tolist()) for _ in widths[1:])
    network = Architecture(n_channels, 3, (*down, *up), pooling)
    return network, rng.normal(0.05, 0.4, network.size).astype(np.float32)


def reference(network, parameters, image):
    parameters = np.asarray(parameters, float)
    values, skipped, scale = np.repeat(image.astype(float), network.n_filters, axis=0), [], 0
    for k, stage in enumerate(network.stages):
        if stage.scale > scale:
            skipped.append(values)
            for axis, factor in enumerate(network.pooling[scale], 1):
                n = values.shape[axis]
                cells = np.minimum(np.arange(0, n, factor)[:, None] + np.arange(factor), n - 1)
                values = values.take(cells, axis).mean(axis + 1)
        if stage.scale < scale:
            fine = skipped.pop()
            for axis, factor in enumerate(network.pooling[stage.scale], 1):
                values = values.take(np.arange(fine.shape[axis]) // factor, axis)
            values = values + fine
        scale, filtered = stage.scale, list(values)
        for axis, factor in network.factors(parameters, k).items():
            step = stage.dilations[axis]
            taps = np.zeros((len(factor), (factor.shape[1] - 1) * step + 1))
            taps[:, ::step] = factor
            pairs = zip(filtered, taps, strict=True)
            filtered = [correlate1d(c, own, axis, mode="nearest") for c, own in pairs]
        mixing = network.mixing(parameters, k)
        mixed = np.moveaxis(np.stack(filtered, -1) @ mixing[:-1] + mixing[-1], -1, 0)
        values = mixed + values if stage.residual else mixed
        is_last_of_scale = k + 1 == len(network.stages) or network.stages[k + 1].scale < scale
        values = values if is_last_of_scale else np.maximum(values, 0)
    return values
