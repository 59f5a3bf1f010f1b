import numpy as np
import pytest
from scipy import ndimage

import sepdask as sd
from sepdask.filters.convolution import program_for
from sepdask.geometry import Region
from sepdask.kernels.separable.workspace import Workspace


def bank_of(size):
    rng = np.random.default_rng(0)
    return sd.SeparableBank([rng.normal(size=(2, n)) / n for n in size])


def filtered(image, bank, out=None, **options):
    program = program_for([bank])
    out = np.empty((len(bank), *image.shape), np.float32) if out is None else out
    context = program.context(Region.whole(image.shape))
    is_finite = Workspace(program, image.shape).run(image[None], context, out, **options)
    return out, is_finite


@pytest.mark.parametrize("size", [(40, 40), (41, 41), (3, 48), (130, 1), (2, 47, 55)])
def test_unrolled_and_looped_filters_equal_scipy(size):
    image = np.random.default_rng(1).normal(size=(3, 70, 200)[-len(size) :])
    bank = bank_of(size)
    for k, found in enumerate(filtered(image, bank)[0]):
        expected = image
        for axis, factor in enumerate(bank.factors):
            expected = ndimage.convolve1d(expected, factor[k], axis)
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 150])
@pytest.mark.parametrize("shift", [0, 1, 15])
def test_streaming_writes_the_same_and_nothing_beside_it(width, shift):
    image, bank = np.random.default_rng(1).random((11, width), np.float32), bank_of((3, 5))
    expected, found = np.full((2, 2, 13, width + 20), 7, np.float32)
    inner = np.s_[:, 1:-1, shift : shift + width]
    expected[inner] = filtered(image, bank)[0]
    filtered(image, bank, found[inner], streamed=True)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "i4", "f4", "f8"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, ::2], np.s_[..., ::-1], np.s_[..., 1::2]])
def test_any_type_and_strides_are_normalised_alike(dtype, view):
    image = np.random.default_rng(1).integers(0, 256, (4, 9, 75)).astype(dtype)[view]
    bank, (offset, scale) = bank_of((3, 4, 5)), np.float32([100, 0.03])
    expected, _ = filtered((image.astype(np.float32, order="C") - offset) * scale, bank)
    found, is_finite = filtered(image, bank, scaling=np.array([[offset, scale]]))
    np.testing.assert_array_equal(found, expected)
    assert is_finite


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("x", [0, 20, 36])
def test_what_is_not_finite_is_reported_and_taken_as_zero(value, x):
    image, bank = np.ones((5, 37), np.float32), bank_of((3, 3))
    image[2, x] = 0
    expected, _ = filtered(image, bank)
    image[2, x] = value
    found, is_finite = filtered(image, bank, scaling=np.array([[0, 1]]))
    np.testing.assert_array_equal(found, expected)
    assert not is_finite
