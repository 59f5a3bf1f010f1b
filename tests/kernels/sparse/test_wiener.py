"""The Wiener filter, against SciPy's cosine transform."""

import itertools
from functools import reduce

import numpy as np
import pytest
from scipy import fft

from sepdask.geometry import Region
from sepdask.models.denoising.patches import PatchGrid
from sepdask.models.denoising.refinement import _wiener


@pytest.mark.parametrize(
    ("shape", "size"), [((50, 61), (16, 16)), ((5, 30), (5, 16)), ((3, 21, 30), (3, 8, 8))]
)
def test_equals_the_oracle(shape, size):
    rng = np.random.default_rng(0)
    values, first = rng.normal(1e6, 2, shape), rng.normal(0, 1, shape).astype("f4")
    values[..., 2, 11] = np.nan
    window = reduce(np.multiply.outer, [np.sin(np.pi * (np.arange(n) + 0.5) / n) for n in size])
    total, weights, windows = np.zeros((3, *shape))
    starts = [{*range(0, n - side, 4), n - side} for n, side in zip(shape, size, strict=True)]
    for corner in itertools.product(*starts):
        box = tuple(slice(a, a + side) for a, side in zip(corner, size, strict=True))
        mean = np.nanmean(values[box])
        noisy, guide = (np.nan_to_num(values[box] + c, nan=mean) for c in (0, first[box]))
        gain = 1 - 1 / (1 + fft.dctn(guide, norm="ortho") ** 2)
        gain.flat[0] = 1
        weight = window / np.sum(gain**2)
        total[box] += weight * (fft.idctn(gain * fft.dctn(noisy)) - noisy)
        weights[box] += weight
        windows[box] += window
    change, kept = _wiener(
        values, first, PatchGrid(shape, size, (4,) * len(shape)), Region.whole(shape)
    )
    np.testing.assert_allclose(change, total / weights, atol=1e-4)
    np.testing.assert_allclose(kept, windows / weights, rtol=1e-4)
