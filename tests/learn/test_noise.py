import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

from sepdask.io.image.opening import as_image
from sepdask.learn.noise import NoiseSample
from sepdask.models.denoising.noise import GaussianNoise

Y, X = np.mgrid[:256, :256]
# Mostly dark, as fluorescence is.
PHOTONS = 5 + 300 * np.exp(-((Y - 128) ** 2 + (X - 100) ** 2) / 3000)


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape)


def estimate_sigma(*arguments, **keywords):
    return NoiseSample.of(*arguments, **keywords).sigma()


def estimate_photon_noise(image):
    return NoiseSample.of(image).photon_noise()


def best_model(image):
    return NoiseSample.of(as_image(image)).best_model()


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


def saturate(image):
    image[:, 150:] += 400
    return image.clip(max=700)


def heat(image):
    image[5::23, 7::19] = 60000
    return image


def pad(image):
    image[(Y < 61) | (X + Y > 380) | (X % 100 < 3)] = 0
    return image


@pytest.mark.parametrize("spoil", [saturate, heat, pad, lambda image: heat(pad(saturate(image)))])
def test_saturation_hot_pixels_and_padding_do_not_spoil_the_estimate(spoil):
    gaussian = best_model(spoil(np.rint(300 + PHOTONS + 20 * noise(X.shape))))
    assert gaussian == GaussianNoise(pytest.approx(20, rel=0.06))
    photons = best_model(spoil(300 + np.random.default_rng(1).poisson(PHOTONS)))
    for level in 10, 200:
        assert photons.sigma_at(300 + level) == pytest.approx(level**0.5, rel=0.1)


@pytest.mark.parametrize("background", [0, -20, -40])
def test_a_background_clipped_at_zero_does_not_hide_or_inflate_the_noise(background):
    image = np.rint(PHOTONS + background + 20 * noise(X.shape)).clip(0)
    assert best_model(image).sigma_at(250) == pytest.approx(20, rel=0.25)


def test_thin_fibres_on_a_background_of_zeros():
    fibres = 60 * np.exp(-(((X + Y // 3) % 50 - 25) ** 2) / 4)
    found = best_model(3 * np.random.default_rng(1).poisson(fibres))
    assert found.sigma_at(60) == pytest.approx(180**0.5, rel=0.35)


@pytest.mark.parametrize(("width", "found"), [(0.8, 0), (1.2, 0), (2, 0.05)])
def test_fine_texture_is_never_taken_for_noise(width, found):
    texture = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=X.shape), width)
    image = texture / texture.std() + 0.05 * noise(X.shape)
    assert best_model(image).sigma_at(0) == pytest.approx(found, rel=0.15)


def test_very_low_counts():
    found = best_model(np.random.default_rng(1).poisson(PHOTONS / 300))
    assert found.sigma_at(1) == pytest.approx(1, rel=0.1)


def test_interpolated_noise_is_recognised():
    image = PHOTONS + 10 * noise(X.shape)
    assert not NoiseSample.of(as_image(image)).is_correlated
    sample = NoiseSample.of(as_image(ndimage.shift(image, 0.5, order=1, mode="mirror")))
    assert sample.is_correlated and 5 < sample.sigma() < 10


def test_gaussian_noise_is_not_taken_for_photon_noise():
    assert estimate_photon_noise(as_image(PHOTONS + 5 * noise(X.shape))) is None
    assert estimate_photon_noise(as_image(noise(X.shape))) is None
