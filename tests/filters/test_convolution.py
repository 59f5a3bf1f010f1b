import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sepdask as sd
from sepdask.filters import fourier

PADDING = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
DTYPES = [
    "?",
    "u1",
    "i1",
    "<u2",
    ">u2",
    ">i2",
    "u4",
    ">i4",
    "u8",
    "i8",
    "f2",
    "f4",
    ">f4",
    "f8",
    "g",
]


def random_bank(size, rank=3, combined=None, seed=0):
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((combined, rank)) if combined else None
    return sd.SeparableBank([rng.standard_normal((rank, n)) for n in size], weights)


def assert_matches_scipy(result, image, bank, mode="reflect", cval=0.0):
    filters = (bank if isinstance(bank, sd.FilterBank) else bank.reconstruct()).filters
    image = np.asarray(image, np.float64)
    if all(n >= s for n, s in zip(image.shape, bank.size, strict=True)):
        expected = [ndi.convolve(image, f.astype(float), mode=mode, cval=cval) for f in filters]
    else:  # SciPy reads outside the array when a filter is several times longer than an axis
        extra = {"constant_values": cval} if mode == "constant" else {}
        padded = np.pad(image, [(s // 2, s // 2) for s in bank.size], PADDING[mode], **extra)
        inner = tuple(
            slice(s // 2, s // 2 + n) for s, n in zip(bank.size, image.shape, strict=True)
        )
        expected = [ndi.convolve(padded, f.astype(float))[inner] for f in filters]
    scale = max(np.abs(image).max(), abs(cval)) * np.abs(filters).sum() / len(filters)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-6 * scale)


@st.composite
def cases(draw):
    limits = draw(st.sampled_from([[(40, 30), (300, 30)], [(7, 6), (14, 9), (80, 11)]]))
    shape = [draw(st.integers(1, n)) for n, _ in limits]
    size = [draw(st.integers(1, s)) for _, s in limits]
    seed = draw(st.integers(0, 1000))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    low = 0 if dtype.kind in "bu" else -100
    image = np.random.default_rng(seed).integers(low, 2 if dtype.kind == "b" else 100, shape)
    bank = random_bank(size, draw(st.integers(1, 6)), draw(st.sampled_from([None, 2, 5])), seed)
    if draw(st.integers(0, 3)) == 0:
        bank = bank.reconstruct()
    return image.astype(dtype), bank, draw(st.sampled_from(sorted(PADDING)))


@settings(max_examples=200)
@given(cases())
def test_equals_scipy(case):
    image, bank, mode = case
    assert_matches_scipy(sd.convolve(image, bank, mode=mode, cval=3), image, bank, mode, 3)


@given(cases(), st.data())
def test_any_chunking_gives_the_same_bits(case, drawn):
    image, bank, mode = case
    chunks = [drawn.draw(st.integers(max(n // 5, 1), n)) for n in image.shape]
    lazy = sd.convolve(da.from_array(image, chunks), bank, mode=mode)
    assert isinstance(lazy, da.Array)
    assert lazy.shape == (len(bank), *image.shape)
    np.testing.assert_array_equal(lazy.compute(), sd.convolve(image, bank, mode=mode))


@pytest.mark.parametrize("mode", sorted(PADDING))
def test_two_slices_in_chunks_smaller_than_the_halo(mode):
    image = np.random.default_rng(0).random((2, 30, 31))
    bank = random_bank((13, 13, 12))
    result = sd.convolve(da.from_array(image, (1, 2, 3)), bank, mode=mode)
    assert_matches_scipy(result.compute(), image, bank, mode)
    np.testing.assert_array_equal(result[1:, 1, 7:].compute(), result.compute()[1:, 1, 7:])


@pytest.mark.parametrize("shape", [(300, 1100), (35, 131, 270)])
@pytest.mark.parametrize("method", ["direct", "fft"])
def test_several_tiles_on_any_number_of_threads(shape, method):
    image = np.random.default_rng(0).random(shape, np.float32)
    bank = random_bank((3, 4, 5)[: len(shape)], rank=2)
    result = sd.convolve(image, bank, method=method)
    assert_matches_scipy(result, image, bank)
    np.testing.assert_array_equal(sd.convolve(image, bank, method=method, threads=3), result)


def test_unsigned_step_does_not_wrap():
    image = np.repeat(np.array([[65535, 0]], np.uint16), 4, axis=1)
    result = sd.convolve(image, sd.SeparableBank([[[1]], [[1, 0, -1]]]))
    assert result[0, 0].tolist() == [0, 0, 0, -65535, -65535, 0, 0, 0]


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_nan_spreads_only_as_far_as_the_filter(method):
    image = np.ones((20, 20, 90))
    image[10, 10, 70] = np.nan
    spread = np.isnan(sd.convolve(image, random_bank((3, 5, 7)), method=method))
    assert spread[:, 9:12, 8:13, 67:74].all()
    assert spread.sum() == 3 * 3 * 5 * 7


@pytest.mark.parametrize("combined", [None, 5])
@pytest.mark.parametrize("view", [np.s_[:, 1:-1, 3:73], np.s_[::-1, -2:0:-1, ::2]])
@pytest.mark.parametrize("method", ["direct", "fft"])
def test_out_is_filled_and_nothing_around_it(view, combined, method):
    image = np.random.default_rng(0).random((70, 9)).T
    bank = random_bank((3, 5), combined=combined)
    memory = np.full((len(bank), 11, 140), 7, np.float32)
    out = memory[view]
    assert sd.convolve(image, bank, method=method, out=out) is out
    assert_matches_scipy(out, image, bank)
    out[...] = 7
    assert (memory == 7).all()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("method", ["direct", "fft"])
def test_xarray_is_filtered_along_its_named_axes(lazy, method):
    values = np.random.default_rng(0).random((12, 2, 10))
    image = xr.DataArray(values, dims=("x", "c", "y"), coords={"x": np.arange(12) * 0.5})
    bank = random_bank((3, 5))
    result = sd.convolve(image.chunk(5) if lazy else image, bank, method=method)
    assert result.dims == ("filter", "x", "c", "y")
    assert isinstance(result.data, da.Array) == lazy
    np.testing.assert_array_equal(result.x, image.x)
    assert_matches_scipy(result.values[:, :, 1].transpose(0, 2, 1), values[:, 1].T, bank)


def test_lazy_results_compute_nothing_early_and_do_not_collide():
    def explode(block):
        raise AssertionError("computed")

    huge = da.zeros((2000,) * 3, chunks=1000).map_blocks(explode, meta=np.empty((0, 0, 0)))
    assert sd.convolve(huge, random_bank((3, 3, 3))).shape == (3, 2000, 2000, 2000)
    ones = da.ones((8, 8), chunks=4)
    first, second = da.compute(*(sd.convolve(ones, random_bank((3, 3), seed=s)) for s in (0, 1)))
    assert not np.allclose(first, second)


def test_empty_array():
    assert sd.convolve(np.zeros((0, 5)), random_bank((3, 3))).shape == (3, 0, 5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"array": np.zeros((4, 4, 4))}, "bank is 2D"),
        ({"array": np.zeros((4, 4), complex)}, "real numbers"),
        ({"array": "image.tif"}, "open_image"),
        ({"array": np.ma.zeros((4, 4))}, "masked"),
        ({"bank": np.ones((1, 3, 3))}, "FilterBank"),
        ({"mode": "edge"}, "reflect, constant"),
        ({"method": "fast"}, "direct, fft"),
        ({"threads": 0}, "threads"),
        ({"out": np.zeros((3, 4, 4))}, "float32"),
        ({"out": np.zeros((3, 4, 5), np.float32)}, r"\(3, 4, 4\)"),
        ({"array": da.zeros((4, 4)), "out": np.zeros((3, 4, 4), np.float32)}, "lazy"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(sd.InputError, match=cause):
        sd.convolve(**{"array": np.zeros((4, 4)), "bank": random_bank((3, 3)), **arguments})


def test_out_may_not_hold_the_input():
    out = np.zeros((3, 4, 4), np.float32)
    with pytest.raises(sd.InputError, match="shares memory"):
        sd.convolve(out[0], random_bank((3, 3)), out=out)


@given(cases(), st.data())
def test_fft_equals_scipy_in_any_chunks(case, drawn):
    image, bank, mode = case
    chunks = [drawn.draw(st.integers(max(n // 3, 1), n)) for n in image.shape]
    for array in (image, da.from_array(image, chunks)):
        result = sd.convolve(array, bank, method="fft", mode=mode, cval=3)
        assert_matches_scipy(np.asarray(result), image, bank, mode, 3)


def test_fft_remakes_the_spectra_that_it_has_no_room_for(monkeypatch):
    image, bank = np.random.default_rng(0).random((9, 700)), random_bank((3, 5))
    monkeypatch.setattr(fourier, "_SPECTRA_BYTES", 12_000)
    assert_matches_scipy(sd.convolve(image, bank, method="fft"), image, bank)


def test_fft_of_huge_values_does_not_overflow():
    image, bank = np.full((60, 60), 1e36), random_bank((3, 3))
    assert_matches_scipy(sd.convolve(image, bank, method="fft"), image, bank)


def test_multiplications_are_the_papers():
    bank, shape, n = random_bank((25, 25), rank=25, combined=121), (488, 488), 488**2
    assert sd.count_multiplications(bank.reconstruct(), shape) == 121 * n * 625
    assert sd.count_multiplications(bank.basis, shape) == 25 * n * 50
    assert sd.count_multiplications(bank, shape) == 25 * n * (121 + 50)
    assert sd.count_multiplications(bank, shape, method="fft") == 512**2 * (108 + 363 + 121 * 108)
    assert sd.count_multiplications(bank, (489, 488), method="fft") == 2**19 * (122 * 114 + 363)
    with pytest.raises(sd.InputError, match="2 lengths"):
        sd.count_multiplications(bank, (4, 4, 4))
