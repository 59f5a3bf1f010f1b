"""Denoising of arrays, against a plain NumPy and scikit-learn oracle."""

import itertools

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.linear_model import orthogonal_mp

import sepdask as sd
from sepdask.geometry import Region
from sepdask.learn.dictionary.atoms import first_dictionary
from sepdask.models.denoising import denoiser, patch_coding
from sepdask.models.denoising.dictionaries import Dictionary, KroneckerDictionary
from sepdask.models.denoising.noise import GaussianNoise
from sepdask.models.denoising.patch_coding import FilteringCoder


def scene(shape, sigma=5, seed=0):
    """A clean image of about 100 ± 30, and a noisy one."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.standard_normal(shape), 2)
    clean = 100 + 30 * smooth / (smooth.std() or 1)
    return clean, clean + sigma * rng.standard_normal(shape)


def dense(size, seed=0):
    return Dictionary(np.random.default_rng(seed).standard_normal((2 * np.prod(size), *size)))


def bank(size, rank=40, seed=0):
    """Neither symmetric, nor of norm 1, nor of mean 0."""
    rng = np.random.default_rng(seed)
    return sd.SeparableBank([rng.normal(size=(rank, n)) for n in size], rng.normal(size=(60, rank)))


def oracle(image, sigma, atoms, stride):
    size = atoms.shape[1:]
    matrix = atoms.reshape(len(atoms), -1).T.astype(float)
    matrix /= np.linalg.norm(matrix, axis=0)
    error = len(matrix) * (1.15 * sigma) ** 2
    total, count, blend = np.zeros((3, *image.shape))
    starts = [{*range(0, n - p, stride), n - p} for n, p in zip(image.shape, size, strict=True)]
    for corner in itertools.product(*starts):
        box = tuple(slice(a, a + p) for a, p in zip(corner, size, strict=True))
        patch = (image[box] - image[box].mean()).ravel()
        coded = (
            matrix @ orthogonal_mp(matrix, patch, tol=error) if patch @ patch > error else 0 * patch
        )
        total[box] += coded.reshape(size) + image[box].mean()
        count[box] += 1
        blend[box] += min(0.03 * np.sqrt(np.mean(coded**2)) / sigma, 0.15)
    return (blend * image + total) / (blend + count)


@pytest.mark.parametrize("make", [dense, bank])
@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [((14, 17), (4, 5), 1), ((21, 18), (5, 4), 3), ((7, 8, 9), (2, 3, 4), 2)],
)
def test_equals_the_oracle(make, shape, size, stride):
    noisy, atoms = scene(shape)[1], make(size)
    full = atoms.atoms if make is dense else atoms.reconstruct().filters
    result = sd.denoise(noisy, sigma=5, dictionary=atoms, stride=stride, refine=False)
    np.testing.assert_allclose(result, oracle(noisy, 5, full, stride), atol=5e-3)


def test_a_bank_codes_from_its_filters_responses(monkeypatch):
    noisy = scene((20, 20))[1]
    right = sd.denoise(noisy, sigma=5, dictionary=bank((4, 4)))
    filtered = FilteringCoder._responses
    monkeypatch.setattr(
        FilteringCoder, "_responses", lambda *a: (filtered(*a)[0][::-1].copy(), filtered(*a)[1])
    )
    assert np.abs(sd.denoise(noisy, sigma=5, dictionary=bank((4, 4))) - right).max() > 1


@pytest.mark.parametrize("make", [dense, bank])
@pytest.mark.parametrize(("scale", "shift"), [(1, 1e9), (1e-30, 0), (1e30, 0)])
def test_units_do_not_matter(make, scale, shift):
    noisy, atoms = scene((16, 16))[1], make((4, 4))
    moved = sd.denoise(noisy * scale + shift, sigma=5 * scale, dictionary=atoms)
    expected = sd.denoise(noisy, sigma=5, dictionary=atoms)
    np.testing.assert_allclose((moved - shift) / scale, expected, atol=5e-3)


@pytest.mark.parametrize("method", ["ksvd", "rank1", "kronecker"])
def test_learns_and_estimates_by_itself(method):
    clean, noisy = scene((64, 64), sigma=15)
    assert sd.psnr(sd.denoise(noisy, method=method), clean) > sd.psnr(noisy, clean) + 4


@settings(max_examples=12)
@given(st.data())
def test_chunks_and_tiles_never_show(monkeypatch, data):
    ndim = data.draw(st.sampled_from([2, 3]))

    def lengths(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * ndim))

    shape, size = lengths(1, 30 if ndim == 2 else 11), lengths(3, 4)
    noisy = scene(shape)[1]
    options = {
        "sigma": 5,
        "dictionary": data.draw(st.sampled_from([dense, bank]))(size),
        "stride": lengths(1, 3),
        "mask": data.draw(st.sampled_from([None, noisy < 125])),
        "axes": "zyx"[-ndim:],
        "refine": data.draw(st.booleans()),
    }
    whole = sd.denoise(noisy, **options)
    with monkeypatch.context() as patched:
        patched.setitem(denoiser._TILES, ndim, lengths(4, 9))
        patched.setattr(patch_coding, "_BATCH_FLOATS", 1)
        lazy = sd.denoise(da.from_array(noisy, chunks=lengths(2, 12)), **options)
        np.testing.assert_array_equal(lazy.compute(scheduler="synchronous"), whole)


@pytest.mark.parametrize("shape", [(151, 230), (9, 203), (53, 21, 58), (1, 60, 61), (3, 47, 50)])
@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_region_needs_no_more_than_its_halo(shape, size):
    rng, ndim = np.random.default_rng(size), len(shape)
    noisy, inside = scene(shape)[1], rng.random(shape) > 0.001
    noisy[..., 20:45, :19] = 0
    atoms = first_dictionary("ksvd", (size,) * ndim, None)
    subject = denoiser.Denoiser(GaussianNoise(5), atoms, (2,) * ndim, refine=True)
    image, whole = denoiser.ChannelData(noisy, inside, Region.whole(shape), shape), np.empty(shape)
    subject.fill(image, image.box, whole)
    for start in [*rng.integers(shape, size=(8, ndim)), np.subtract(shape, 1)]:
        stop = np.minimum(start + rng.integers(1, 6, ndim), shape)
        region = Region(tuple(start.tolist()), tuple(stop.tolist()))
        part = np.empty(region.shape)
        subject.fill(image.within(region.grown(subject.halo, shape)), region, part)
        np.testing.assert_array_equal(part, whole[region.slices])


def test_skipping_constant_tiles_changes_nothing(monkeypatch):
    image = np.pad(scene((12, 10))[1], [(0, 180), (0, 0)], constant_values=0.1)
    options = {"gain": 1, "offset": 0, "dictionary": dense((4, 4))}
    whole = sd.denoise(image, **options)
    monkeypatch.setitem(denoiser._TILES, 2, (20, 20))
    np.testing.assert_array_equal(sd.denoise(image, **options), whole)


def test_reads_nothing_until_computed():
    def fail(block):
        raise AssertionError("read")

    lazy = da.zeros((200, 200), chunks=100).map_blocks(fail, meta=np.empty((0, 0)))
    assert sd.denoise(lazy, sigma=1, dictionary=dense((4, 4))).chunks == lazy.chunks


@pytest.mark.parametrize("chunks", [None, {"x": 7, "c": 1, "t": 1}])
def test_xarray_keeps_its_order_and_each_channel_has_its_sigma(chunks):
    noisy, atoms = scene((15, 2, 12, 3))[1].astype(np.float32), dense((4, 4))
    array = xr.DataArray(noisy, {"x": np.arange(15) / 2}, ("x", "c", "y", "t"), "name", {"a": 1})
    result = sd.denoise(array.chunk(chunks) if chunks else array, sigma=[3, 6], dictionary=atoms)
    assert (result.chunks is None) == (chunks is None)
    expected = array.copy()
    for c, t in np.ndindex(2, 3):
        expected[:, c, :, t] = sd.denoise(noisy[:, c, :, t].T, sigma=3 + 3 * c, dictionary=atoms).T
    xr.testing.assert_identical(result.compute(), expected)


@pytest.mark.parametrize("noise", [{"sigma": 3}, {"noise": "poisson", "gain": 2, "offset": 0}])
def test_constant_images_stay(noise):
    image = np.full((12, 13), 0.1)
    np.testing.assert_array_equal(sd.denoise(image, **noise), image)
    with pytest.warns(sd.SepdaskWarning, match="No noise was found"):
        np.testing.assert_array_equal(sd.denoise(image), image)


def test_sigma_0_gives_a_copy():
    image = np.arange(2**62, 2**62 + 144).reshape(12, 12)
    result = sd.denoise(image, sigma=0)
    np.testing.assert_array_equal(result, image)
    assert not np.shares_memory(result, image)


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (3, 5), (2, 20, 20)])
@pytest.mark.parametrize("given_size", [None, 6])
def test_images_smaller_than_a_patch(shape, given_size):
    noisy = 50 + np.random.default_rng(0).standard_normal(shape)
    atoms = given_size and KroneckerDictionary([np.eye(given_size)] * len(shape))
    result = sd.denoise(noisy, sigma=1, dictionary=atoms, axes="zyx"[-len(shape) :])
    assert result.shape == shape
    assert result.std() <= 0.6 * noisy.std() and abs(result.mean() - noisy.mean()) < 0.3


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "i4", "u8", "i8", "f2", "f4"])
def test_types_are_kept_and_never_wrap(dtype):
    limits = (np.finfo if "f" in dtype else np.iinfo)(dtype)
    low, high = float(limits.min), float(limits.max) * (1 - 1e-15)
    image = np.where(scene((16, 16))[0] > 100, np.rint(high), low).astype(dtype)
    options = {"sigma": high / 10, "dictionary": dense((4, 4))}
    exact = sd.denoise(image, dtype="float64", **options)
    assert exact.min() < low and exact.max() > high
    result = sd.denoise(image, **options)
    assert result.dtype == np.dtype(dtype).newbyteorder("=")
    tolerance = {"rtol": 1e-3} if "f" in dtype else {"atol": 0.5, "rtol": 1e-12}
    np.testing.assert_allclose(result.astype(float), exact.clip(low, high), **tolerance)


@pytest.mark.parametrize("make", [dense, bank])
def test_nan_is_refused_with_its_place_or_masked(make):
    noisy, options = scene((24, 130))[1].T, {"sigma": 5, "dictionary": make((4, 4))}
    holed, inside = noisy.copy(), np.ones(noisy.shape, bool)
    holed[17, 13:], inside[17, 13:] = np.nan, False
    with pytest.raises(sd.InputError, match="y=17, x=13"):
        sd.denoise(holed, **options)
    with pytest.raises(sd.InputError, match="y=17, x=13"):
        sd.denoise(da.from_array(holed, (8, 24)), **options).compute()
    result = sd.denoise(holed, mask=inside, **options)
    np.testing.assert_array_equal(np.isnan(result), ~inside)
    np.testing.assert_array_equal(result[inside], sd.denoise(noisy, mask=inside, **options)[inside])
    np.testing.assert_array_equal(result[102:], sd.denoise(noisy, **options)[102:])


def test_what_the_atoms_cannot_express_is_kept():
    image = np.zeros((16, 16))
    image[8, 8], image[0, 0] = 1000, -3e38
    result = sd.denoise(image, sigma=1, dictionary=Dictionary(np.ones((1, 4, 4))))
    assert result[8, 8] > 990 and result[0, 0] == -3e38


@pytest.mark.parametrize("photons", [1, 3, 30])
def test_photon_noise_is_removed_without_bias(photons):
    noisy = 100 + 4.0 * np.random.default_rng(0).poisson(photons, (128, 128))
    noisy[:, :8] = 0
    options = {"noise": "poisson", "gain": 4, "offset": 100, "dictionary": dense((6, 6))}
    result = sd.denoise(noisy, **options)
    assert not result[:, :8].any()
    assert (result[:, 8:].mean() - 100) / 4 == pytest.approx(photons, abs=0.08)
    assert result[:, 8:].std() < noisy[:, 8:].std() / 3


def test_stabilising_helps_with_photon_noise():
    clean = np.exp((scene((96, 96))[0] - 100) / 60) * np.geomspace(2, 100, 96)
    noisy = np.random.default_rng(0).poisson(clean).astype(float)
    results = (sd.denoise(noisy, noise=n, method="kronecker") for n in ("auto", "gaussian"))
    with pytest.warns(sd.SepdaskWarning, match="noise='poisson'"):
        stabilised, plain = (np.mean((result - clean) ** 2 / clean) for result in results)
    assert stabilised < 0.8 * plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": -1}, "at least 0"),
        ({"sigma": np.nan}, "at least 0"),
        ({"sigma": "3"}, "at least 0"),
        ({"sigma": [1, 2]}, "one for each channel"),
        ({"method": "svd"}, "Did you mean 'ksvd'"),
        ({"method": "ksvd", "dictionary": dense((4, 4))}, "one was given"),
        ({"dictionary": dense((2, 2, 2))}, "atoms are 3D"),
        ({"dictionary": np.ones((4, 4, 4))}, "is a ndarray"),
        ({"dictionary": sd.SeparableBank(np.zeros((2, 1, 4)))}, "is zero"),
        ({"stride": 9}, "gaps"),
        ({"stride": 0}, "whole number"),
        ({"gain": 2, "noise": "gaussian"}, "noise='poisson'"),
        ({"gain": 2, "offset": 0, "sigma": 1}, "takes no sigma"),
        ({"noise": "poisson", "gain": 2}, "both gain and offset"),
        ({"noise": "poisson", "gain": 0, "offset": 0}, "above 0"),
        ({"dtype": bool}, "needs a dtype"),
        ({"dtype": "wide"}, "needs a dtype"),
        ({"block": 8}, "without out"),
        ({"image": "image.tif"}, "must be an array"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.denoise(**{"image": np.zeros((16, 16))} | options)


def test_a_mask_of_ones_and_twos_is_refused():
    with pytest.raises(sd.InputError, match="but no 0"):
        sd.denoise(np.ones((16, 16)), sigma=1, mask=np.eye(16, dtype="u1") + 1)
