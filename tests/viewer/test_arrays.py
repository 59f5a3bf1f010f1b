import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from sepdask import SepdaskWarning
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.viewer import arrays

VALUES = np.random.default_rng(0).integers(1, 2**16, (2, 2, 5, 9, 11), np.uint16)


@given(basic_indices((2, 5, 9, 11), allow_ellipsis=False), st.integers(0, 1))
def test_a_channel_is_indexed_as_in_numpy(key, channel):
    (level,) = arrays.pyramid([as_image(VALUES, axes="tczyx")], channel)
    np.testing.assert_array_equal(level[key], VALUES[:, channel][key], strict=True)


def test_coarse_levels_show_the_slab_that_holds_each_slice():
    fine = np.broadcast_to(np.arange(7, dtype="u1")[:, None, None], (7, 1200, 8))
    levels = [as_image(fine[::n, ::n, ::n], axes="zyx") for n in (1, 2)]
    _, coarse, skipping, thumbnail = arrays.pyramid(levels, 0)
    assert coarse[:, 0, 0].tolist() == skipping[:, 0, 0].tolist() == [0, 0, 2, 2, 4, 4, 6]
    assert thumbnail.shape == (4, 150, 1)


@pytest.fixture
def without_pyramid(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_PLANE_VOXELS", 1000)
    monkeypatch.setattr(arrays, "_CELL_VOXELS", 300**2)
    values = np.random.default_rng(0).integers(1, 255, (1001, 900), np.uint8)
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(101, 99))
    return values, arrays.pyramid([as_image(tmp_path / "a.zarr")], 0)


def test_levels_are_made_by_skipping_voxels(without_pyramid, monkeypatch):
    values, levels = without_pyramid
    monkeypatch.setattr(arrays, "_VOXELS_A_SECOND", 1)
    monkeypatch.setattr(arrays, "_MAX_SECONDS", 1000)
    for step, level in zip((1, 2, 4), levels, strict=True):
        np.testing.assert_array_equal(level[7:, 3:], values[::step, ::step][7:, 3:])


def test_a_view_that_would_take_too_long_shows_its_middle_and_says_so(without_pyramid, monkeypatch):
    values, levels = without_pyramid
    monkeypatch.setattr(arrays, "_MAX_SECONDS", -1)
    with pytest.warns(SepdaskWarning, match="sepdask convert"):
        shown = np.asarray(levels[1])
    assert shown[250, 225] == values[500, 450] and not shown[0].any()


def test_the_cache_reads_a_chunk_once_and_forgets_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_CACHE_BYTES", 250)
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((30, 10), "u1"), chunks=(10, 10))
    image, reads = as_image(tmp_path / "a.zarr"), []
    read = image.stored.pixels.read
    monkeypatch.setattr(image.stored.pixels, "read", lambda box: reads.append(box) or read(box))
    cached = arrays.cached(image)
    for row in (0, 5, 10, 3, 20, 9, 10):
        assert cached.read(Region((row, 0), (row + 1, 4))).shape == (1, 1, 4)
    assert [box.start[0] for box in reads] == [0, 10, 20, 10]
