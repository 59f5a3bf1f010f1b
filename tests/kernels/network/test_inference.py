from dataclasses import replace

import numpy as np
import pytest

from sepdask.geometry import Region
from sepdask.kernels.network import inference
from sepdask.kernels.network.compression import compressed
from tests.kernels.network.reference import random_network, reference


def outputs(network, parameters, image, wanted):
    out = np.full((network.n_outputs, *image.shape[1:]), np.nan, np.float32)
    voxels = inference.Voxels(image, (0,) * network.ndim, np.array([[0, 1]] * len(image)))
    tiles = inference.run_network(network, parameters, voxels, wanted)
    for tile, values in tiles:
        out[:, *tile.slices] = values
    return out[:, *wanted.slices]


@pytest.mark.parametrize(
    ("shape", "n_scales"),
    [
        ((1, 1), 3),
        ((33, 47), 1),
        ((131, 150), 3),
        ((1, 2, 3), 3),
        ((11, 21, 30), 3),
        ((61, 9, 66), 2),
    ],
)
def test_any_region_in_any_tiles_has_the_bits_of_the_whole(shape, n_scales, monkeypatch):
    rng = np.random.default_rng(shape)
    network, parameters = random_network(rng, len(shape), n_scales)
    image = rng.normal(size=(2, *shape)).astype(np.float32)
    whole, expected = (
        outputs(network, parameters, image, Region.whole(shape)),
        reference(network, parameters, image),
    )
    np.testing.assert_allclose(whole, expected, atol=1e-4 * np.abs(expected).max())
    monkeypatch.setattr(inference, "_TILES", {2: (7, 1, 13), 3: (5, 7, 13)})
    monkeypatch.setattr(inference, "_TILE_IN_REACHES", 1)
    for _ in range(6):
        start = rng.integers(shape)
        wanted = Region(tuple(start.tolist()), tuple((rng.integers(start, shape) + 1).tolist()))
        # Nothing beyond the halo may matter.
        spoilt, near = np.full_like(image, 1e4), wanted.grown(network.halo, shape).slices
        spoilt[:, *near] = image[:, *near]
        found = outputs(network, parameters, spoilt, wanted)
        np.testing.assert_array_equal(found, whole[:, *wanted.slices])


@pytest.mark.parametrize("shape", [(37, 50), (9, 14, 43)])
def test_knees_compress_as_the_formula_says_and_alike_in_training(shape):
    rng, knees = np.random.default_rng(0), np.array([0.1, 2.0])
    plain, parameters = random_network(rng, len(shape), 2)
    network = replace(plain, knees=tuple(knees.tolist()))
    image = rng.normal(0, 5, (2, *shape)).astype(np.float32)

    def curve(values):
        return np.sign(values) * ((1 + np.abs(values.T) / knees) ** 0.25 - 1).T

    by_formula = curve(image) * 1.5 / curve(np.full_like(image, 1.5))
    np.testing.assert_allclose(compressed(image, network.knees), by_formula, atol=1e-5)
    found = outputs(network, parameters, image, Region.whole(shape))
    expected = outputs(plain, parameters, compressed(image, network.knees), Region.whole(shape))
    np.testing.assert_array_equal(found, expected)
