"""Images and settings with which denoising could quietly do little, or lose signal."""

import dask.array as da
import numpy as np
import pytest
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.jobs.denoise import noise_choice
from sepdask.learn import noise as noise_sample
from sepdask.learn.dictionary.atoms import first_dictionary

DCT = first_dictionary("ksvd", (4, 4), 16)
SPECIMEN = np.pad(np.ones((48, 48)), 40)
PHOTONS = {"noise": "poisson", "gain": 1}


def counts(level):
    return np.random.default_rng(0).poisson(level).astype(np.uint16)


def normal(level, sigma):
    return np.random.default_rng(0).normal(level, sigma)


@pytest.mark.parametrize(
    ("level", "options", "advice"),
    [
        (4 + 400 * SPECIMEN, {"noise": "gaussian"}, "noise='poisson'"),
        (0.3 + 5 * SPECIMEN, {}, "dtype='float32'"),
    ],
)
def test_a_setting_that_does_not_suit_the_image_is_pointed_out(level, options, advice):
    with pytest.warns(sd.SepdaskWarning, match=advice):
        sd.denoise(counts(level), dictionary=DCT, **options)


@pytest.mark.parametrize(
    ("image", "options", "message", "remedy"),
    [
        (counts(50 + SPECIMEN), PHOTONS | {"offset": 1000}, "below the offset", {"offset": 0}),
        (counts(0.1 + SPECIMEN / 2), {}, "counts .* are so low", {"dtype": "float32"}),
        (counts(0.1 + SPECIMEN / 2), {}, "counts .* are so low", {"dtype": "uint16"}),
        (counts(2000 + SPECIMEN), {"dtype": "u1"}, "holds 0 to 255", {"dtype": "i2"}),
        (counts(9 + 300 * SPECIMEN), {"dtype": "u1", "sigma": 0}, "0 to 255", {"dtype": "f4"}),
        (normal(-50 * SPECIMEN, 5), {"dtype": "u2"}, "holds 0 to 65535", {"dtype": "i1"}),
        (normal(1e5 * SPECIMEN, 5), {"dtype": "f2"}, "to 65504", {"dtype": "f4"}),
        (normal(SPECIMEN, 0.05), {"dtype": "u1"}, "round away", {"dtype": "f2"}),
        (np.pad(SPECIMEN, 3), {}, "cannot be estimated", {"sigma": 0}),
        (SPECIMEN, {}, "cannot be estimated", {"sigma": 0.1}),
        (normal(SPECIMEN, 1), {"mask": np.eye(128)}, "cannot be estimated", {"sigma": 1}),
    ],
)
def test_refusals_and_their_remedies(image, options, message, remedy):
    with pytest.raises(sd.InputError, match=message):
        sd.denoise(image, dictionary=DCT, **options)
    result = sd.denoise(image, dictionary=DCT, **options | remedy)
    assert result.mean(dtype=float) == pytest.approx(image.mean(), rel=0.02, abs=0.12)


def test_a_value_out_of_range_is_refused_even_if_the_sample_misses_it():
    image = counts(20 + SPECIMEN)
    image[7, 9] = 900
    with pytest.raises(sd.InputError, match="holds 0 to 255"):
        sd.denoise(da.from_array(image, 64), dictionary=DCT, dtype="u1").compute()


def test_noise_that_strays_out_of_range_is_clipped():
    result = sd.denoise(normal(255 * SPECIMEN, 20), dictionary=DCT, dtype="u1")
    assert np.abs(result - 255 * SPECIMEN).mean() < 3


def test_a_small_specimen_is_found_by_its_chunks_or_else_refused(tmp_path, monkeypatch):
    for module in noise_choice, noise_sample:
        monkeypatch.setattr(module, "TRIES", 4)
    field = zarr.create_array(tmp_path / "a", shape=(2**16, 2**16), chunks=(512, 512), dtype="f4")
    options = {"dictionary": DCT, "region": "9000:9032,9000:9032", "out": tmp_path / "out"}
    with pytest.raises(sd.InputError, match="cannot be estimated"):
        sd.denoise(tmp_path / "a", **options)
    field[8950:9078, 8950:9078] = normal(1000 + 0 * SPECIMEN, 80)
    sd.denoise(tmp_path / "a", **options)
    assert sd.open_image(tmp_path / "out").to_numpy().std() < 25


def test_padding_and_saturation_stay_as_they_are():
    image = counts(30 + 900 * SPECIMEN).clip(max=500).astype("f4")
    image[:, :21] = 0
    result = sd.denoise(image, dictionary=DCT, gain=1, offset=0)
    np.testing.assert_array_equal(result[np.isin(image, (0, 500))], image[np.isin(image, (0, 500))])
    assert result[:32, 26:].std() < 1.5


@pytest.mark.parametrize("shape", [(128, 128), (32, 40, 40)])
def test_by_default_fluorescence_comes_out_better_than_any_blur(shape):
    smooth = ndimage.gaussian_filter(normal(np.zeros(shape), 1), 5)
    clean = 3 + 12 * np.maximum(smooth / smooth.std(), 0)
    noisy = counts(clean).astype("f4")
    atoms = {"dictionary": first_dictionary("ksvd", (5, 5, 5), None)} if len(shape) == 3 else {}
    refined, plain = (sd.denoise(noisy, refine=refine, **atoms) for refine in (True, False))
    blurs = [sd.psnr(ndimage.gaussian_filter(noisy, s), clean) for s in (1, 1.3, 1.6, 2, 2.5)]
    assert sd.psnr(refined, clean) > max(*blurs, sd.psnr(plain, clean) + 0.5)


def test_a_no_data_value_does_not_stop_learning():
    image = normal(100 * SPECIMEN, 10).astype(np.float32)
    image[3, 3] = np.finfo(np.float32).min
    assert np.std((sd.denoise(image, sigma=10) - 100 * SPECIMEN)[16:]) < 4
