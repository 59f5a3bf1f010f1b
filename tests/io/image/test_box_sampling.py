import numpy as np
import zarr

from sepdask.geometry import Grid, random_boxes
from sepdask.io.image.opening import as_image
from sepdask.io.image.sampling import sample_boxes


def test_random_boxes_cover_every_frame_once():
    grid = Grid((10, 7), (4, 4))
    boxes = random_boxes(grid, 99, n_frames=2)
    assert len(boxes) == 12
    assert set(boxes) == {(frame, cell) for frame in range(2) for cell in grid}


def test_constant_masked_and_nan_boxes_are_left_out():
    data = np.random.default_rng(0).normal(size=(8, 32))
    data[:, :8], data[:, 8:16] = 5, np.nan
    mask = as_image(np.broadcast_to(np.arange(32) < 28, data.shape))
    found = {b.region.start[1]: b for b in sample_boxes(as_image(data), (8, 8), mask=mask)}
    assert {x: box.valid.sum() for x, box in found.items()} == {16: 64, 24: 32}
    assert np.array_equal(found[16].data[0], data[:, 16:24])


def test_a_small_specimen_in_a_huge_store_is_found_whatever_the_chunks(tmp_path):
    found = []
    for side in (32, 64):
        path = tmp_path / f"{side}.zarr"
        store = zarr.create_array(path, shape=(2**16, 2**16), chunks=(side, side), dtype="u1")
        store[640:704, 960:992] = np.random.default_rng(0).integers(9, size=(64, 32))
        found.append([box.region for box in sample_boxes(as_image(path), (32, 32), tries=8)])
    assert len(found[0]) == 2
    assert found[0] == found[1]
