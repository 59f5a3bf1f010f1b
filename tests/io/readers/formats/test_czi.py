import numpy as np
import pytest

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.io.readers.formats.czi_tiles import decode, subblocks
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


@pytest.mark.parametrize("step", [0, 9, 15])
@pytest.mark.parametrize(
    "compression", ["uncompressed:", "zstd0:", "zstd1:", "zstd1:PreProcess=HiLoByteUnpack"]
)
def test_tiles_that_overlap_or_leave_gaps_are_separate_images(tmp_path, check, step, compression):
    with czi.create_czi(str(path := tmp_path / "a.czi"), compression_options=compression) as file:
        for c, z, tile in np.ndindex(2, 3, 2):
            file.write(VALUES[tile, c, z], (step * tile, 0), {"C": c, "Z": z})
        file.write_metadata(scale_x=5e-7, scale_y=5e-7)
    with pytest.raises(sd.InputError, match=r"holds 0, 1.*a\.czi/mosaic"):
        as_image(path)
    for inner, values in zip(list_images(str(path)), VALUES, strict=True):
        image = check(inner, values, "czyx")
    assert image.origin.get("x", 0) == step / 2
    if step:
        placed = np.zeros((2, 3, 10, 12 + step), "u2")
        placed[..., :12], placed[..., step:] = VALUES
        check(path / "mosaic", placed, "czyx")


def test_a_tile_whose_planes_differ_in_size_is_refused(tmp_path):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for z, tile in np.ndindex(2, 2):
            file.write(VALUES[0, 0, 0, z:], (9 * tile, 0), {"Z": z})
    with pytest.raises(sd.InputError, match="differ in size"):
        as_image(tmp_path / "a.czi/1")


def test_a_tile_in_colour_is_red_green_blue(tmp_path, check):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for tile, rgb in enumerate(VALUES[0]):
            file.write(np.moveaxis(rgb[::-1], 0, -1).copy(), (tile * 9, 0))
    check(tmp_path / "a.czi/0", VALUES[0, 0], "cyx")


def test_a_real_tile_is_decoded_as_the_library_does(data):
    path = data / "formats_field/czi/RGB-multichannel.czi"
    with path.open("rb") as stream, czi.open_czi(str(path)) as file:
        planes = []
        file.enumerate_subblocks(lambda _, tile: not planes.append(tile.coordinate.to_dict()))
        for entry, plane in zip(list(subblocks(stream)), planes, strict=True):
            expected = file.read(plane={"C": plane["C"]})
            assert np.array_equal(decode(stream, entry, (81, 147), expected.dtype), expected)


def test_tiles_that_hide_each_other_are_no_mosaic(tmp_path):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for plane in VALUES[0, 0]:
            file.write(plane)
    with pytest.raises(sd.InputError, match="several tiles at one place"):
        as_image(tmp_path / "a.czi/mosaic")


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
