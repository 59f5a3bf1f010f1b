import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import zoom

from sepdask.geometry import Region
from sepdask.kernels.resize import Resize

VALUES = np.random.default_rng(0).random((12, 18), np.float32)


def whole(resize, values=VALUES):
    box = Region.whole(resize.shape)
    return resize.interpolate(values[resize.source_box(box).slices], box)


def test_shrinking_averages_areas_and_enlarging_is_linear():
    means = VALUES.repeat(2, axis=1).reshape(4, 3, 12, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(whole(Resize.of(VALUES.shape, (3, 1.5))), means, atol=1e-6)
    linear = zoom(VALUES, (2, 2.5), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(whole(Resize.of(VALUES.shape, (0.5, 0.4))), linear, atol=1e-6)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.tuples(*[st.sampled_from([0.3, 0.5, 1.0, 1.7, 2.0, 4.0])] * 2), st.data())
def test_a_box_has_the_bits_of_the_whole_and_needs_only_what_is_said(steps, data):
    resize = Resize.of(VALUES.shape, steps)
    start = tuple(data.draw(st.integers(0, n - 1)) for n in resize.shape)
    stop = tuple(data.draw(st.integers(a + 1, n)) for a, n in zip(start, resize.shape, strict=True))
    box = Region(start, stop)
    wanted = np.random.default_rng(1).random(box.shape) < 0.3
    source = np.where(resize.needed(wanted, box), VALUES[resize.source_box(box).slices], np.nan)
    expected = whole(resize)[box.slices]
    np.testing.assert_array_equal(resize.interpolate(source, box)[wanted], expected[wanted])


def test_labels_take_the_middle_voxel_or_else_any_that_is_labelled():
    values, known = np.arange(9)[None], np.array([[1, 1, 1, 0, 0, 1, 0, 0, 0]], bool)
    found, is_found = Resize.of((1, 9), (1, 3)).nearest(values, known, Region.whole((1, 3)))
    assert (found[0, :2].tolist(), is_found[0].tolist()) == ([1, 5], [True, True, False])
