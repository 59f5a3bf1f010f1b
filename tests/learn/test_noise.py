import dask.array as da
import numpy as np
import pytest

from sepdask.io.image.opening import as_image
from sepdask.learn.noise import estimate_photon_noise, estimate_sigma

Y, X = np.mgrid[:256, :256]
# Mostly dark, as fluorescence is.
PHOTONS = 5 + 300 * np.exp(-((Y - 128) ** 2 + (X - 100) ** 2) / 3000)


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_sigma_ignores_texture_padding_nan_and_what_is_masked():
    image = PHOTONS + 3 * noise(X.shape) + (X > 200) * 40 * np.sin(X * Y / 100)
    image[:100], image[120:130, ::5] = 0, np.nan
    assert estimate_sigma(as_image(image)) == pytest.approx(3, rel=0.06)
    image[100:200] = 50 + 0.1 * noise((100, 256))
    assert estimate_sigma(as_image(image), as_image(Y >= 200)) == pytest.approx(3, rel=0.06)


def test_sigma_is_by_channel_and_ignores_chunks():
    image = noise((2, 20, 140, 30)) * np.array([1, 7])[:, None, None, None]
    whole = estimate_sigma(as_image(image, axes="czyx"), channel=1)
    assert whole == pytest.approx(7, rel=0.03)
    assert estimate_sigma(as_image(da.from_array(image, 13), axes="czyx"), channel=1) == whole


@pytest.mark.parametrize("image", [np.ones((20, 20)), np.full((9, 9), np.nan), np.ones((1, 1))])
def test_no_noise(image):
    assert estimate_sigma(as_image(image)) == 0
    assert estimate_photon_noise(as_image(image)) is None


@pytest.mark.parametrize(("gain", "dark", "read"), [(1, 0, 0), (4, 100, 6), (0.01, 1000, 0)])
def test_gain_and_offset(gain, dark, read):
    image = gain * np.random.default_rng(1).poisson(PHOTONS) + dark + read * noise(X.shape)
    found = estimate_photon_noise(as_image(image))
    assert found.gain == pytest.approx(gain, rel=0.08)
    assert found.offset == pytest.approx(dark - read**2 / gain, abs=gain)


def test_gaussian_noise_is_not_taken_for_photon_noise():
    assert estimate_photon_noise(as_image(PHOTONS + 5 * noise(X.shape))) is None
    assert estimate_photon_noise(as_image(noise(X.shape))) is None
