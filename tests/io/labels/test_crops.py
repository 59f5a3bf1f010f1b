import numpy as np
import pytest

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.labels.crops import open_crop


@pytest.mark.parametrize("rows", [30, 530], ids=["one level", "a pyramid of its own"])
@pytest.mark.parametrize("offset", [None, (10, 2)])
def test_a_crop_painted_at_a_coarser_level_is_read_as_painted(tmp_path, rows, offset):
    plane = np.random.default_rng(0).integers(0, 2, (1100, 24), np.uint8)
    whole = sd.convert(sd.open_image(plane, voxel_size=(0.5, 0.5)), tmp_path / "image").output
    painted = sd.open_image(whole, level=1)[10 : 10 + rows, 2:]
    stored = sd.convert(painted, tmp_path / "crop").output
    image = as_image(whole, level=1)
    crop = open_crop(stored, image, image, offset, axes=None, level=1)
    assert crop.box == Region((10, 2), (10 + rows, 12))
    np.testing.assert_array_equal(crop.read(crop.box, 0)[1], painted)
    assert open_crop(whole, image, image, None, axes=None, level=1).box.shape == (550, 12)
