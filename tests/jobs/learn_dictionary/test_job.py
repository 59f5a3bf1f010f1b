import dask.array as da
import numpy as np
import pytest
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.io.image.opening import as_sources
from sepdask.learn.dictionary.learning import METHODS, fit_dictionary
from sepdask.learn.dictionary.samples import PatchCriteria, sample_partitions

QUICK = {"n_patches": 4500, "iterations": 3}


def texture(shape, seed=0):
    """Oblique structure with a standard deviation of about 30, and noise of 5."""
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.standard_normal(shape), 1.5)
    smooth += np.roll(smooth, 2, axis=tuple(range(len(shape))))
    return 100 + 30 * smooth / smooth.std() + rng.normal(0, 5, shape)


def fit(image, client=None, **options):
    sources = as_sources(image, axes=None, level=None)
    options = {"method": "ksvd", "sigma": 5.0, "seed": 0} | QUICK | options
    return fit_dictionary(client, sources, [None] * len(sources), channels=[0], **options)


def sample(image, count, sigma=0.0, mask=None, size=(3, 3)):
    masks = [None] if mask is None else as_sources(mask, axes=None, level=None)
    wanted = PatchCriteria(size, sigma, np.prod(size) * (1.15 * sigma) ** 2, None)
    sources, rng = as_sources(image, axes=None, level=None), np.random.default_rng(0)
    return np.concatenate(
        sample_partitions(
            None, sources, masks, channels=[0], criteria=wanted, count=count, rng=rng
        ).gather()
    )


@pytest.fixture(scope="module")
def threads():
    with connect() as client:
        yield client


@pytest.mark.parametrize("shape", [(80, 90), (3, 40, 40)])
@pytest.mark.parametrize("method", METHODS)
def test_learning_makes_codes_sparser(method, shape, threads, tmp_path):
    dictionary = sd.learn_dictionary(texture(shape), method=method, client=threads, **QUICK)
    assert (dictionary.method, len(dictionary), dictionary.size) == (
        (method, 256, (8, 8)) if len(shape) == 2 else (method, 245, (3, 5, 5))
    )
    assert dictionary.history[-1] < 0.97 * dictionary.history[0]
    dictionary.save(tmp_path / "a.dictionary")
    np.testing.assert_array_equal(sd.load(tmp_path / "a.dictionary").atoms, dictionary.atoms)
    assert sd.plot_bank(dictionary).axes[0].get_title() == f"{len(dictionary)} atoms"


def test_the_result_depends_on_the_seed_and_not_on_the_cluster(threads):
    images = [texture((70, 70), seed) for seed in range(2)]
    with connect(workers=2) as processes:
        for method in METHODS:
            for update in "exact", "summed":
                here = fit(images, method=method, update=update)
                for client in threads, processes:
                    there = fit(images, client, method=method, update=update)
                    np.testing.assert_array_equal(there.atoms, here.atoms)
                    assert there.history == here.history
    assert not np.array_equal(fit(images, seed=1).atoms, fit(images).atoms)


def test_stored_and_lazy_images_give_the_same(threads, tmp_path):
    image = texture((60, 70)).astype(np.uint16)
    zarr.save_array(tmp_path / "a.zarr", image)
    for other in tmp_path / "a.zarr", da.from_array(image, chunks=32):
        learned = sd.learn_dictionary(other, sigma=5, client=threads, **QUICK)
        np.testing.assert_array_equal(learned.atoms, fit(image).atoms)


def test_a_huge_volume_is_only_sampled():
    plane = texture((2048, 2048)).astype(np.uint8)
    volume = np.broadcast_to(plane, (2**18, *plane.shape))  # a terabyte
    assert len(sample(volume, 50, size=(2, 3, 3))) == 50


def test_every_usable_patch_is_sampled_once_less_its_mean():
    image = np.random.default_rng(0).normal(1e9, 1, (12, 14))
    image[2, 3], image[9, 9] = np.nan, np.inf
    mask = np.ones(image.shape, np.uint8)
    mask[:, 12:] = 0
    windows = np.lib.stride_tricks.sliding_window_view(image[:, :12], (3, 3)).reshape(-1, 9)
    windows = windows[np.isfinite(windows).all(axis=1)]
    expected = windows - windows.mean(axis=1, keepdims=True)
    patches = sample(image, 1000, mask=mask).reshape(-1, 9)
    np.testing.assert_allclose(np.sort(patches, axis=0), np.sort(expected, axis=0), atol=1e-5)


def test_patches_above_the_noise_are_found_in_an_empty_image():
    image = np.random.default_rng(0).normal(0, 1, (600, 600))
    image[100:130, 200:230] += texture((30, 30))
    assert (sample(image, 500, sigma=1.0, size=(8, 8)).std(axis=(1, 2)) > 3).mean() > 0.7


def test_a_small_specimen_in_a_huge_store_is_found(tmp_path):
    field = zarr.create_array(tmp_path / "a", shape=(2**20, 2**20), chunks=(2048, 2048), dtype="f4")
    field[9000:9050, 9000:9050] = texture((50, 50))
    assert sd.learn_dictionary(tmp_path / "a", sparsity=2, size=4, iterations=1).history


def test_a_transform_comes_first():
    image = texture((50, 50))
    np.testing.assert_array_equal(fit(image, transform=np.square).atoms, fit(image**2).atoms)


@pytest.mark.parametrize("value", [0.0, 0.1, np.nan, 1e-25 * np.arange(20)])
def test_an_image_without_structure_is_refused(value, threads):
    with pytest.raises(sd.InputError, match="nothing to learn from"):
        sd.learn_dictionary(np.full((20, 20), value), client=threads)


@pytest.mark.parametrize("update", ["exact", "summed"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(3, 5), (1, 30), (9, 10), (2, 3, 20)])
@pytest.mark.parametrize("sigma", [0.0, 2.0])
def test_small_images_with_fewer_patches_than_atoms(method, update, shape, sigma):
    image = np.random.default_rng(0).normal(0, 20, shape)
    dictionary = fit(image, method=method, update=update, sigma=sigma)
    assert dictionary.size == tuple(np.minimum(shape, 8 if len(shape) == 2 else 5))
    assert dictionary.history[-1] <= dictionary.history[0]


@pytest.mark.parametrize(("method", "n_atoms"), [("ksvd", 1), ("rank1", 37), ("kronecker", 60)])
def test_chosen_counts_and_sparsity(method, n_atoms, threads):
    options = {"n_atoms": n_atoms, "size": (4, 6), "sparsity": 1, "client": threads}
    dictionary = sd.learn_dictionary(texture((40, 40)), method=method, **options, **QUICK)
    assert (len(dictionary), dictionary.size) == (n_atoms, (4, 6))
    assert dictionary.history[-1] < dictionary.history[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "svd"}, "Did you mean 'ksvd'"),
        ({"update": "fast"}, "exact, summed"),
        ({"size": 21}, "size that fits"),
        ({"size": 1}, "2 to 4096 voxels"),
        ({"size": (4, 4, 4)}, "one for each axis"),
        ({"sigma": -1}, "at least 0"),
        ({"sigma": np.nan}, "at least 0"),
        ({"sparsity": 65}, "from 1 to 64"),
        ({"iterations": 0}, "iterations"),
        ({"method": "kronecker", "n_atoms": 101}, "Try 121"),
        ({"update": "summed", "n_atoms": 5000}, "update='exact'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sd.InputError, match=message):
        sd.learn_dictionary(np.ones((20, 20)), **options)
