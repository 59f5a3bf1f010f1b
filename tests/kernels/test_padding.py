import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from sepdask.geometry import Grid, Region
from sepdask.kernels.padding import Padding, find_padding, zeros_are_padding


def filled(padding, data, box):
    return padding.read(lambda region: data[:, *region.slices], box, data.shape[1:])


def test_a_padded_box_is_continued_as_numpy_reflects_it():
    image = np.random.default_rng(0).integers(1, 999, (2, 6, 11, 13), "u2")
    data = np.pad(image, [(0, 0), (5, 5), (9, 9), (9, 9)])
    values, where = filled(Padding((2, 3, 4), (7, 8)), data, Region.whole(data.shape[1:]))
    expected = np.pad(image, [(0, 0), (2, 2), (3, 3), (4, 4)], "symmetric")
    assert np.array_equal(values[:, 3:-3, 6:-6, 5:-5], expected)
    assert values[:, 0, 0, 0].tolist() == [7, 8]
    assert np.array_equal(where, data[0] == 0)


def test_short_runs_and_zeros_of_one_channel_are_not_padding():
    data = np.ones((2, 20, 20))
    data[:, 3:10, 3:10] = data[0, 12:] = 0
    assert find_padding(data) is None


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999), st.integers(0, 5), st.integers(5, 30))
def test_blocks_do_not_show(seed, reach, side):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 9, (1, 3, 50, 60))
    data[0, ndimage.gaussian_filter(rng.normal(size=data.shape[1:]), (0.5, 4, 3)) > 0] = 0
    padding, shape = Padding((1, reach, reach), (4,)), data.shape[1:]
    whole, everywhere = filled(padding, data, Region.whole(shape))
    for box in Grid(shape, (2, side, side)):
        values, where = filled(padding, data, box)
        assert np.array_equal(
            everywhere[box.slices], np.zeros(box.shape) if where is None else where
        )
        assert everywhere[box.slices].all() or np.array_equal(values, whole[:, *box.slices])


@pytest.mark.parametrize(
    "kind", ["padded", "seams", "disc", "no zeros", "clipped", "speckled", "fading"]
)
def test_real_zeros_are_told_from_padding(kind):
    noise, x = np.random.default_rng(0).normal(0, 20, (1, 128, 128)), np.arange(128)
    data = {
        "padded": (300 + noise) * (x < 70),
        "seams": (300 + noise) * (x % 32 > 2) * (x % 32 > 2)[:, None],
        "disc": (300 + noise) * (np.hypot(x - 64, x[:, None] - 64) < 20),
        "speckled": (noise - 2).clip(0),
        "no zeros": 300 + noise,
        "clipped": (noise - 15).clip(0),
        "fading": (noise + 20 * (70 - x)).clip(0),
    }[kind]
    assert zeros_are_padding([data]) == (kind in ("padded", "seams", "disc", "no zeros"))
