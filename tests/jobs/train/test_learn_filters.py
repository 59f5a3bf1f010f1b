import pickle

import dask.array as da
import numpy as np
import pytest
import zarr
from scipy import ndimage, signal

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.learn.bank import learning as filter_learning
from sepdask.learn.bank.coders import Coders
from sepdask.learn.bank.learning import fade_edges


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


def texture(shape, seed=0):
    noise = np.random.default_rng(seed).standard_normal(shape)
    return ndimage.gaussian_filter(noise, 1).astype(np.float32)


def gabors(size, directions):
    offsets = np.moveaxis(np.indices(size), 0, -1) - (np.array(size) - 1) / 2
    envelope = np.exp(-np.square(offsets / (np.array(size) / 4)).sum(axis=-1) / 2)
    filters = [envelope * np.sin(offsets @ direction) for direction in directions]
    return np.stack([taps / np.linalg.norm(taps) for taps in filters])


def scattered(filters, shape, density):
    rng = np.random.default_rng(0)
    image = 0.01 * rng.standard_normal(shape)
    for taps in filters:
        amplitudes = rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape)
        image += signal.fftconvolve(amplitudes * (rng.random(shape) < density), taps, "same")
    return image


def check_bank(bank, count, size):
    assert bank.filters.shape == (count, *size)
    for taps in bank.filters:
        assert np.linalg.norm(taps) == pytest.approx(1, rel=1e-5)
        assert np.abs(ndimage.center_of_mass(taps**2) - (np.array(size) - 1) / 2).max() < 1


@pytest.mark.parametrize(
    ("planted", "shape", "density"),
    [
        (gabors((9, 9), [(1.3, 0), (0, 1.3), (1, 1), (1, -1)]), (160, 160), 2e-3),
        (gabors((5, 7, 7), [(1.5, 0, 0), (0, 1.2, 1), (0, -1, 1.2)]), (32, 48, 48), 4e-4),
    ],
    ids=["2D", "3D"],
)
def test_planted_filters_are_recovered(client, planted, shape, density):
    count, size = len(planted) + 2, planted.shape[1:]
    image = 100 + scattered(planted, shape, density)
    axes = "zyx"[-len(shape) :]
    bank = sd.learn_filters(image, n_filters=count, size=size, axes=axes, client=client)
    check_bank(bank, count, size)
    assert bank.history[-1] < 0.8 * bank.history[0]
    for taps in planted:
        assert max(np.abs(signal.correlate(taps, found)).max() for found in bank.filters) > 0.97


@pytest.mark.parametrize(
    ("planted", "shape", "density"),
    [
        (gabors((9, 9), [(1.3, 0), (0, 1.3), (0, 2.5)]), (160, 160), 2e-3),
        (gabors((5, 7, 7), [(1.5, 0, 0), (0, 1.3, 0), (0, 0, 1.3)]), (32, 48, 48), 4e-4),
    ],
    ids=["2D", "3D"],
)
def test_planted_separable_filters_are_recovered(client, planted, shape, density, tmp_path):
    count, size = len(planted) + 2, planted.shape[1:]
    image = 100 + scattered(planted, shape, density)
    bank = sd.learn_filters(
        image, n_filters=count, size=size, separable=True, axes="zyx"[-len(shape) :], client=client
    )
    assert isinstance(bank, sd.SeparableBank)
    assert bank.weights is None
    full = bank.reconstruct()
    check_bank(full, count, size)
    for taps in planted:
        assert max(np.abs(signal.correlate(taps, found)).max() for found in full.filters) > 0.95
    assert bank.history[-1] < 0.9 * bank.history[0]
    bank.save(tmp_path / "direct.bank")
    assert sd.load(tmp_path / "direct.bank").history == bank.history


def test_filters_are_near_rank_one_before_they_are_cut(client, monkeypatch):
    shares, improve = [], Coders.improve

    def watched(coders, step):
        shares.append(np.linalg.svd(step.filters, compute_uv=False)[:, 0] ** 2)
        return improve(coders, step)

    monkeypatch.setattr(Coders, "improve", watched)
    oblique = scattered(gabors((9, 9), [(1, 1), (1, -1)]), (96, 96), 2e-3)
    sd.learn_filters(oblique, n_filters=4, size=9, separable=True, client=client)
    assert np.median(shares[8]) < 0.7
    assert np.median(shares[35]) > 0.95
    np.testing.assert_allclose(shares[-1], 1, rtol=1e-5)


def test_only_arrays_the_size_of_the_bank_reach_the_client(client, monkeypatch):
    gathered, gather = [], client.gather

    async def weighed(futures, asynchronous):
        results = await gather(futures, asynchronous=asynchronous)
        gathered.extend(len(pickle.dumps(result)) for result in results)
        return results

    monkeypatch.setattr(client, "gather", weighed)
    bank = sd.learn_filters(texture((200, 200)), n_filters=3, size=7, client=client)
    assert len(gathered) >= 8 * len(bank.history)
    one_patch = 32 * 32 * 4
    assert max(gathered) < 2 * bank.filters.nbytes + 500 < one_patch


def test_a_large_bank_has_more_partitions(client, monkeypatch):
    counts, improve = set(), Coders.improve

    def counted(coders, step):
        counts.add(len(coders.fetch()))
        return improve(coders, step)

    monkeypatch.setattr(Coders, "improve", counted)
    monkeypatch.setattr(filter_learning, "_VOXELS_PER_PARTITION", 100)
    monkeypatch.setattr(filter_learning, "_ITERATIONS", 9)
    sd.learn_filters(texture((80, 80)), n_filters=3, size=5, client=client)
    assert counts == {15}


def test_heavy_noise_is_not_memorised(client):
    lines = np.zeros((96, 96))
    lines[8::24], lines[:, 8::24] = 1, 1
    noise = np.random.default_rng(0).standard_normal(lines.shape)
    image = 6 * ndimage.gaussian_filter(lines, 1.5) + noise
    filters = sd.learn_filters(image, n_filters=12, size=11, client=client).filters
    smoothness = (filters[:, 1:, :] * filters[:, :-1, :]).sum(axis=(1, 2))
    assert smoothness.min() > 0.4  # 0 for white noise


def test_the_seed_fixes_the_result_whatever_the_workers(client):
    def learn(seed, **cluster):
        images = [texture((40, 50)), texture((33, 20), seed=1)]
        return sd.learn_filters(images, n_filters=4, size=(4, 5), seed=seed, **cluster)

    threads, processes = learn(1, client=client), learn(1, workers=2)
    check_bank(threads, 4, (4, 5))
    np.testing.assert_array_equal(threads.filters, processes.filters)
    assert threads.history == processes.history
    assert learn(2, client=client).history != threads.history


def test_a_terabyte_is_sampled_not_loaded(client, tmp_path):
    content = (1000 + 100 * texture((128, 128, 128))).astype(np.uint16)

    def chunk(block_id=None):
        (tmp_path / str(block_id)).touch()
        return content

    chunks = ((128,) * 64,) * 3
    volume = da.map_blocks(chunk, chunks=chunks, dtype=np.uint16, meta=content[:0, :0, :0])
    bank = sd.learn_filters(volume, n_filters=2, size=3, axes="zyx", client=client)
    check_bank(bank, 2, (3, 3, 3))
    assert volume.nbytes == 2**40
    assert 1 < len(list(tmp_path.iterdir())) <= 32


def test_a_stored_stack_thinner_than_the_filter(client, tmp_path):
    stack = zarr.create_array(tmp_path / "thin.zarr", data=texture((2, 30, 30)), chunks=(1, 16, 16))
    bank = sd.learn_filters(stack, n_filters=3, size=7, axes="zyx", client=client)
    check_bank(bank, 3, (7, 7, 7))
    assert bank.history[-1] < bank.history[0]


@pytest.mark.parametrize("kind", ["constant", "hot pixel", "nan", "masked"])
def test_nothing_to_learn_from_is_refused(client, kind):
    image = np.full((40, 40), np.nan if kind == "nan" else 0.0)
    image[7, 7] += 65535 * (kind == "hot pixel")
    image, mask = (texture((40, 40)), image) if kind == "masked" else (image, None)
    with pytest.raises(sd.InputError, match=r"no filters can be learned|0 everywhere"):
        sd.learn_filters(image, masks=mask, n_filters=3, size=5, client=client)


def test_a_small_specimen_in_a_huge_empty_store_is_found(client, tmp_path):
    store = zarr.create_array(tmp_path / "a", shape=(10**6, 10**6), chunks=(512, 512), dtype="f4")
    store[5120:5184, 5120:5184] = texture((64, 64))
    bank = sd.learn_filters(tmp_path / "a", n_filters=3, size=5, client=client)
    assert bank.history[-1] < bank.history[0]


def test_more_filters_than_there_is_to_learn(client):
    image = np.zeros((12, 12), bool)
    image[4:6, 5:8] = True
    check_bank(sd.learn_filters(image, n_filters=20, size=5, client=client), 20, (5, 5))


def test_focusing_draws_filters_to_their_middle():
    (taps,) = fade_edges(sd.FilterBank(np.ones((1, 10, 21)))).filters
    assert np.linalg.norm(taps) == pytest.approx(1)
    np.testing.assert_allclose(taps, taps[::-1, ::-1])
    assert taps[5, 10] > 10 * taps[5, 0] > 0


FLAT = np.zeros((20, 20))


@pytest.mark.parametrize(
    ("images", "arguments", "message"),
    [
        ([], {}, "empty"),
        (FLAT, {"n_filters": 0}, "n_filters is 0"),
        (FLAT, {"size": 2.5}, "size is 2.5"),
        (FLAT, {"size": "55"}, "size is '55'"),
        (FLAT, {"size": (3, 3, 3)}, "one for each axis"),
        (FLAT, {"seed": -1}, "seed is -1"),
        (FLAT, {"separable": "no"}, "separable is 'no'"),
        (FLAT, {"checkpoint": True}, "checkpoint is True"),
        (FLAT, {"checkpoint": f"{__file__}/file"}, "cannot be created"),
        (FLAT, {"channel": 1}, "has no channel 1"),
        (FLAT, {"channel": []}, "at least one"),
        (FLAT, {"channel": [0, 0]}, "only once"),
        (FLAT, {"masks": FLAT[1:]}, "shape of the mask"),
        ([FLAT, FLAT], {"masks": FLAT}, "2 images but 1 masks"),
        ([FLAT, np.zeros((9, 20, 20))], {}, "spatial axes"),
        ([np.zeros((2, 9, 9)), np.zeros((3, 9, 9))], {"axes": "cyx"}, "which channel"),
        (np.zeros((3, 9, 9)), {"axes": "tyx", "masks": np.ones((2, 9, 9))}, "2 frames"),
    ],
)
def test_bad_arguments_are_refused(images, arguments, message):
    with pytest.raises(sd.InputError, match=message):
        sd.learn_filters(images, **arguments)
