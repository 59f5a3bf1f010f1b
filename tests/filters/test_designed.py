import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import xarray as xr
from skimage.filters import gabor_kernel

import sepdask as sd


def places(size, spacing):
    return np.stack(
        np.meshgrid(
            *[(np.arange(n) - n // 2) * h for n, h in zip(size, spacing, strict=True)],
            indexing="ij",
        )
    )


def at_middle(bank, image):
    """The responses at the middle of an image of the bank's size."""
    filters = (bank if isinstance(bank, sd.FilterBank) else bank.reconstruct()).filters
    return np.tensordot(filters, np.flip(image), image.ndim)


def test_gaussian_derivatives_are_scipys_times_sigma_to_the_order():
    image = np.random.default_rng(0).random((30, 40))
    responses = sd.convolve(image, sd.gaussian_bank([1, 1.5], (0.5, 0.25)))
    orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]
    for sigma, found in zip([1, 1.5], responses.reshape(2, 6, 30, 40), strict=True):
        sigmas = np.array([sigma / 0.5, sigma / 0.25])
        expected = [
            ndi.gaussian_filter(image, sigmas, n, truncate=6) * (sigmas**n).prod() for n in orders
        ]
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_gaussian_derivatives_stay_right_when_slices_are_thicker_than_sigma():
    bank = sd.gaussian_bank(0.5, (5, 0.25, 0.25), order=4)
    z, y, x = places(bank.size, (5, 0.25, 0.25))
    responses = at_middle(bank, 7 + 2 * z + 3 * z**2 + 4 * y * x)
    np.testing.assert_allclose(responses[:10], [7, 1, 0, 0, 1.5, 0, 0, 0, 1, 0], atol=1e-3)


def test_gabor_filters_are_scikit_images():
    bank = sd.gabor_bank(4, (0.5, 0.5), n_orientations=4)
    theirs = gabor_kernel(1 / 8, theta=0)
    assert (len(bank), bank.size) == (8, theirs.shape)
    np.testing.assert_allclose(
        bank.filters[1], theirs.imag / np.linalg.norm(theirs.imag), atol=1e-5
    )
    np.testing.assert_allclose(
        bank.filters[0], theirs.real / np.linalg.norm(theirs.real), atol=1e-3
    )
    np.testing.assert_allclose(bank.filters[5], bank.filters[1].T, atol=1e-6)
    np.testing.assert_allclose(bank.filters.sum(axis=(1, 2)), 0, atol=1e-5)


def test_gabor_filters_in_3d_have_their_wavelength_in_physical_units():
    spacing = (2, 1, 0.5)
    filters = sd.gabor_bank(8, spacing, n_orientations=3).filters
    frequencies = np.stack(np.meshgrid(*[np.fft.fftfreq(64, h) for h in spacing], indexing="ij"))
    for even, odd in filters.reshape(3, 2, *filters.shape[1:]):
        peak = np.abs(np.fft.fftn(even + 1j * odd, (64,) * 3, (0, 1, 2))).argmax()
        assert np.linalg.norm(frequencies.reshape(3, -1)[:, peak]) == pytest.approx(1 / 8, rel=0.1)


@pytest.mark.parametrize("spacing", [(1, 0.5), (3, 1, 1)])
def test_flux_of_a_quadratic_is_its_hessian_times_radius_over_ndim(spacing):
    ndim, bank = len(spacing), sd.flux_bank([2, 3], spacing)
    hessian = np.cov(np.random.default_rng(0).standard_normal((ndim, 5)))
    grid = places(bank.size, spacing)
    image = 5 + grid[0] + np.einsum("i...,ij,j...", grid, hessian, grid) / 2
    expected = np.outer([2, 3], hessian[np.triu_indices(ndim)]) / ndim
    np.testing.assert_allclose(at_middle(bank, image), expected.ravel(), atol=1e-4)


def test_flux_is_the_integral_around_a_circle():
    bank, (ky, kx) = sd.flux_bank(3, (0.25, 0.25), sigma=0.5), (0.5, 0.7)
    y, x = places(bank.size, (0.25, 0.25))
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    ny, nx = np.sin(angles), np.cos(angles)
    slope = -np.sin(3 * (ky * ny + kx * nx)) * np.exp(-(ky**2 + kx**2) * 0.5**2 / 2)
    expected = [np.mean(slope * k * n) for k, n in [(ky, ny), (ky, nx), (kx, nx)]]
    np.testing.assert_allclose(at_middle(bank, np.cos(ky * y + kx * x)), expected, rtol=0.01)


@pytest.mark.parametrize("shape", [(20, 300), (6, 14, 110)])
def test_oriented_flux_is_from_the_eigenvalues_at_the_best_radius(shape):
    ndim, image = len(shape), np.random.default_rng(0).random(shape)
    spacing = (2, 1, 1)[:ndim]
    entries = sd.convolve(image, sd.flux_bank([1, 2], spacing)).reshape(2, -1, *shape)
    matrices = np.zeros((2, *shape, ndim, ndim))
    matrices[..., *np.triu_indices(ndim)] = np.moveaxis(entries, 1, -1)
    expected = -np.linalg.eigvalsh(matrices, "U")[..., :-1].sum(axis=-1).min(axis=0)
    for array, dark in [(image, False), (-image, True), (da.from_array(image, 50), False)]:
        found = sd.oriented_flux(array, [1, 2], voxel_size=spacing, dark=dark, threads=2)
        assert isinstance(found, type(array))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_oriented_flux_peaks_on_a_tubes_axis_at_its_radius():
    z, y, _ = places((15, 31, 3), (2, 1, 1))
    tube = np.hypot(z, y) <= 4.5
    by_radius = [sd.oriented_flux(tube, r, voxel_size=(2, 1, 1))[..., 1] for r in (2, 4.5, 8)]
    assert np.unravel_index(np.argmax(by_radius), (3, 15, 31)) == (1, 7, 15)
    assert not sd.oriented_flux(0 * tube, 2).any()


def test_oriented_flux_follows_named_axes():
    values = np.random.default_rng(0).random((12, 2, 10))
    image = xr.DataArray(values, dims=("x", "c", "y"), coords={"c": ["a", "b"]})
    found = sd.oriented_flux(image, 2)
    assert (found.dims, list(found.coords)) == (image.dims, ["c"])
    np.testing.assert_allclose(found.sel(c="b").T, sd.oriented_flux(values[:, 1].T, 2), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (sd.gaussian_bank, ([], (1, 1)), "sigmas"),
        (sd.gaussian_bank, (1, 0.5), "voxel_size"),
        (sd.gaussian_bank, (1, None), "voxel_size"),
        (sd.gaussian_bank, (500, (0.5, 0.5, 0.5)), "unit of voxel_size"),
        (sd.gabor_bank, (4, (3, 1, 1)), "longer than 6"),
        (sd.flux_bank, ([1, -1], (1, 1)), "radii"),
        (sd.flux_bank, ("big", (1, 1)), "radii"),
        (sd.oriented_flux, (np.zeros(5), 1), "2D or 3D"),
    ],
)
def test_refusals(function, arguments, cause):
    with pytest.raises(sd.InputError, match=cause):
        function(*arguments)
