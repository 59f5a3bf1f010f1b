import numpy as np
import pytest

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.io.readers.locations import list_images

czi = pytest.importorskip("pylibCZIrw.czi")

VALUES = np.random.default_rng(0).integers(1, 2**16, (2, 2, 3, 10, 12), np.uint16)


def write(path, scenes, *, lost=(), first_z=0, **options):
    """Each scene is tczyx, in two tiles side by side. ``lost`` are t, c, z and the tile."""
    with czi.create_czi(str(path), **options) as file:
        for scene, values in enumerate(scenes):
            for t, c, z, tile in np.ndindex(*values.shape[:3], 2):
                if (t, c, z, tile) not in lost:
                    part = np.split(values[t, c, z], 2, axis=1)[tile]
                    where = (-4 + 5 * scene + tile * part.shape[1], 2)
                    file.write(part, where, {"T": t, "C": c, "Z": z + first_z}, scene=scene)
        names = {0: "DAPI", 1: "GFP"}
        file.write_metadata(channel_names=names, scale_x=5e-7, scale_y=5e-7, scale_z=2e-6)
    return path


@pytest.mark.parametrize("options", [{"first_z": 4}, {"compression_options": "zstd1:"}])
def test_overlapping_scenes_are_separate_images(tmp_path, check, options):
    scenes = VALUES, VALUES[..., :6, :8] // 2
    path = write(tmp_path / "a.czi", scenes, **options)
    with pytest.raises(sd.InputError, match=r"holds 0, 1.*a\.czi/0"):
        as_image(path)
    for inner, values in zip(list_images(str(path)), scenes, strict=True):
        image = check(inner, values, "tczyx")
    assert (image.voxel_size, image.channel_names) == ((2, 0.5, 0.5), ("DAPI", "GFP"))
    assert (image.origin["y"], image.origin["x"]) == (1, 0.5)


def test_colour_is_red_green_blue(tmp_path, check):
    rgb = np.moveaxis(VALUES[:1, :1], 2, -1)[:, :, None]
    check(write(tmp_path / "a.czi", [rgb[..., ::-1].copy()]), VALUES[0, 0], "cyx")


@pytest.mark.parametrize("lost", [[(1, 0, 1, 1)], [(1, 1, 2, 0), (1, 1, 2, 1)]])
def test_absent_tiles_and_planes_are_refused_or_left_out_on_request(tmp_path, check, lost):
    path = write(tmp_path / "a.czi", [VALUES], lost=lost)
    with pytest.raises(sd.InputError, match=r"of its 12 planes.*a\.czi/partial"):
        as_image(path)
    check(path / "partial", VALUES[:1], "tczyx")


def test_tiles_that_hide_each_other_are_refused(tmp_path):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for plane in VALUES[0, 0]:
            file.write(plane)
    with pytest.raises(sd.InputError, match="several tiles at one place"):
        as_image(tmp_path / "a.czi")


@pytest.mark.parametrize("kept", [0.2, 0.6, 0.95])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kept):
    path = write(tmp_path / "a.czi", [VALUES])
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(path)


def test_a_region_reads_only_its_tiles(tmp_path):
    counters = getattr(pytest.importorskip("psutil").Process(), "io_counters", None)
    if not (counters and getattr(counters(), "read_chars", 0)):
        pytest.skip("this system does not count the bytes that a process reads")
    values = np.arange(64, dtype="u2").reshape(1, 1, -1, 1, 1) + np.zeros((256, 256), "u2")
    path = write(tmp_path / "a.czi", [values])
    sd.open_image(path)[0, :8, :8].load()  # which imports what it needs
    before = counters().read_chars
    assert sd.open_image(path)[30:32, :8, :8].values[:, 0, 0].tolist() == [30, 31]
    assert values[0, 0, 0].nbytes <= counters().read_chars - before < values.nbytes / 10
