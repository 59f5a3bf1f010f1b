"""Settings under which denoising would quietly do little, or lose signal."""

import numpy as np
import pytest

import sepdask as sd
from sepdask.learn.dictionary.atoms import first_dictionary

DCT = first_dictionary("ksvd", (4, 4), 16)
SPECIMEN = np.pad(np.ones((48, 48)), 40)
PHOTONS = {"noise": "poisson", "gain": 1}


@pytest.mark.parametrize(
    ("level", "options", "advice"),
    [
        (4 + 400 * SPECIMEN, {}, "noise='poisson'"),
        (0.3 + 2 * SPECIMEN, PHOTONS | {"offset": 0}, "dtype='float32'"),
        (50 + SPECIMEN, PHOTONS | {"offset": 1000}, "below the offset"),
    ],
)
def test_a_setting_that_does_not_suit_the_image_is_pointed_out(level, options, advice):
    image = np.random.default_rng(0).poisson(level).astype(np.uint16)
    with pytest.warns(sd.SepdaskWarning, match=advice):
        sd.denoise(image, dictionary=DCT, **options)


def test_a_no_data_value_does_not_stop_learning():
    image = np.random.default_rng(0).normal(100 * SPECIMEN, 10).astype(np.float32)
    image[3, 3] = np.finfo(np.float32).min
    assert np.std((sd.denoise(image, sigma=10) - 100 * SPECIMEN)[16:]) < 4
