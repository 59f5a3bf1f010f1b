import numpy as np
import pytest
from scipy import ndimage

import sepdask as sd

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(50, 200, (24, 30), np.uint8)
IMAGE = TRUTH + RNG.normal(0, 20, TRUTH.shape)


def test_psnr():
    assert sd.psnr(TRUTH - 10, TRUTH) == pytest.approx(20 * np.log10(25.5))
    assert sd.psnr(TRUTH, TRUTH) == np.inf
    assert sd.psnr([1.0, 11.0], [0.0, 10.0]) == pytest.approx(20)
    assert sd.psnr([1, np.nan], [0, 10], data_range=100, mask=[1, 0]) == pytest.approx(40)


@pytest.mark.parametrize("mask", [None, TRUTH > 120])
def test_ssim_is_wang_et_als(mask):
    def mean(values):
        return ndimage.gaussian_filter(values, 1.5, radius=5)[5:-5, 5:-5]

    x, y = IMAGE, TRUTH.astype(float)
    products, squares = mean(x) * mean(y), mean(x) ** 2 + mean(y) ** 2
    local = (2 * products + 2.55**2) / (squares + 2.55**2)
    local *= (2 * (mean(x * y) - products) + 7.65**2) / (mean(x * x + y * y) - squares + 7.65**2)
    expected = local.mean() if mask is None else local[mask[5:-5, 5:-5]].mean()
    assert sd.ssim(IMAGE, TRUTH, mask=mask) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("image", "truth", "message"),
    [
        (IMAGE[1:], TRUTH, "has shape"),
        (IMAGE * np.nan, TRUTH, r"NaN or infinity in the image at \(0, 0\)"),
        (IMAGE, 0 * IMAGE, "data_range"),
        (IMAGE[:5], TRUTH[:5], "at least 11"),
    ],
)
def test_refusals(image, truth, message):
    with pytest.raises(sd.InputError, match=message):
        sd.ssim(image, truth)
