import json
from collections import Counter

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import sepdask as sd
from sepdask.cli import main
from sepdask.cluster.resources import Capacity
from sepdask.io.image.opening import as_image
from sepdask.io.readers import pictures
from sepdask.io.readers.tiff import pages as tiff

STACK = np.random.default_rng(0).integers(100, 1000, (2, 6, 40, 50)).astype("uint16")
SPACING = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}


@pytest.fixture
def stack(tmp_path):
    metadata = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "Hülle"]}, **SPACING}
    tifffile.imwrite(tmp_path / "in.ome.tif", STACK, metadata=metadata)
    return tmp_path / "in.ome.tif"


@pytest.mark.parametrize("ome_version", ["0.4", "0.5"])
def test_a_region_of_a_channel_keeps_its_place_and_name(stack, tmp_path, ome_version):
    out = tmp_path / "out.zarr"
    sd.convert(stack, out, channel="Hülle", region="1:4,10:30,:", ome_version=ome_version)
    np.testing.assert_array_equal(zarr.open(out)["0"][:], STACK[1:, 1:4, 10:30])
    found = as_image(out)
    assert (found.axes, found.channel_names) == ("czyx", ("Hülle",))
    assert (found.voxel_size, found.origin["z"], found.origin["y"]) == ((2, 0.5, 0.25), 2, 5)


@pytest.mark.parametrize("dtype", ["bool", "int8", ">i2", "float32"])
def test_values_and_type_are_kept(tmp_path, dtype):
    image = np.random.default_rng(0).integers(-2, 3, (4, 600)).astype(dtype)
    if dtype == "float32":
        image[:2, :8] = np.nan
    sd.convert(image, tmp_path / "out.zarr")
    group = zarr.open(tmp_path / "out.zarr")
    np.testing.assert_array_equal(group["0"][:], image)
    assert group["0"].dtype.name == image.dtype.name
    cells = image.reshape(2, 2, 300, 2)
    coarse = cells.any((1, 3)) if dtype == "bool" else cells.mean((1, 3))
    np.testing.assert_array_equal(group["1"][:], coarse if dtype == "float32" else coarse.round())


def test_no_label_is_invented_or_lost(tmp_path):
    labels = np.zeros((4, 601), "int32")
    labels[1, 1], labels[2:, 10], labels[2:, 11], labels[3, 600] = -7, 100, 300, 9
    sd.convert(labels, tmp_path / "out.zarr", labels=True)
    coarse = zarr.open(tmp_path / "out.zarr")["1"][:]
    assert coarse[coarse != 0].tolist() == [-7, 100, 9]


def test_the_window_leaves_a_hot_pixel_out(tmp_path):
    image = STACK[0].copy()
    image[0, 0, 0] = 60000
    sd.convert(image, tmp_path / "out.zarr")
    (channel,) = zarr.open(tmp_path / "out.zarr").attrs["ome"]["omero"]["channels"]
    assert 100 <= channel["window"]["start"] < 110 < 990 < channel["window"]["end"] < 1000


def write_planes(folder, kind, planes):
    folder.mkdir()
    for z, plane in enumerate(planes):
        if kind == "png":
            Image.fromarray(plane).save(folder / f"{z}.png", compress_level=1)
        else:
            rows = {"strips": 8, "one strip": len(plane)}[kind]
            tifffile.imwrite(folder / f"{z}.tif", plane, compression="zstd", rowsperstrip=rows)
    return folder


@pytest.fixture
def planes(monkeypatch):
    """A stack, and a budget that holds about one of its planes."""
    small = Capacity(threads=2, task_memory=24 * 2**20 + 5 * 2**18 + 2**17)
    for module in ("sepdask.jobs.convert.staging", "sepdask.engine.run"):
        monkeypatch.setattr(f"{module}.planned_capacity", lambda **_: small)
    return np.random.default_rng(0).integers(1, 255, (8, 256, 1024)).astype("uint8")


@pytest.fixture
def decodes(monkeypatch):
    """How often each strip of a TIFF, or each picture, is decoded."""
    counts, read_ranges, frames = Counter(), tiff.read_ranges, pictures._frames

    def counted_ranges(spans):
        counts.update(spans := list(spans))
        return read_ranges(spans)

    def counted_frames(picture, content):
        counts[content] += 1
        return frames(picture, content)

    monkeypatch.setattr(tiff, "read_ranges", counted_ranges)
    monkeypatch.setattr(pictures, "_frames", counted_frames)
    return counts


SHAPES = {"chunk": (8, 32, 128), "shard": (8, 32, 512)}


@pytest.mark.parametrize("kind", ["strips", "one strip", "png"])
def test_planes_are_decoded_once_or_twice(tmp_path, planes, decodes, kind):
    folder, out = write_planes(tmp_path / "in", kind, planes), tmp_path / "out.zarr"
    sd.convert(folder, out, **SHAPES)
    assert len(decodes) == 8 * (32 if kind == "strips" else 1)
    assert max(decodes.values()) <= 2
    np.testing.assert_array_equal(zarr.open(out)["0"][:], planes)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.zarr"]
    plan = sd.convert(folder, tmp_path / "other.zarr", dry_run=True, **SHAPES)
    assert ("staging" in plan.blocks) == (kind != "strips")
    assert plan.decode_overhead == 1


def test_two_stages_resume_after_a_part_and_a_stop(tmp_path, planes, decodes, monkeypatch):
    folder, out = write_planes(tmp_path / "in", "one strip", planes), tmp_path / "out.zarr"
    assert not sd.convert(folder, out, part="0/2", **SHAPES).complete
    assert len(decodes) == 4

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("sepdask.engine.target.mark_complete", interrupt)
        with pytest.raises(sd.StoppedError, match=r"out\.zarr was finished"):
            sd.convert(folder, out, **SHAPES)
    assert sd.convert(folder, out).complete
    assert sd.convert(folder, out).voxels == 0
    assert list(decodes.values()) == [1] * 8
    assert sd.verify(out)
    assert not (tmp_path / "out.zarr.staging").exists()
    np.testing.assert_array_equal(zarr.open(out)["0"][:], planes)


def test_another_folder_is_never_taken_for_staging(tmp_path, planes):
    folder = write_planes(tmp_path / "in", "one strip", planes)
    (tmp_path / "out.staging").mkdir()
    (tmp_path / "out.staging" / "notes").write_text("mine")
    with pytest.raises(sd.InputError, match="not a sepdask output"):
        sd.convert(folder, tmp_path / "out", overwrite=True, **SHAPES)
    sd.convert(planes[0, :8, :8], tmp_path / "out")
    assert (tmp_path / "out.staging" / "notes").exists()


def test_a_plane_beyond_the_budget_is_refused_before_any_work(tmp_path, planes):
    folder = write_planes(tmp_path / "in", "one strip", planes.reshape(2, 1024, 1024))
    with pytest.raises(sd.InputError, match="strips or tiles"):
        sd.convert(folder, tmp_path / "out", **SHAPES)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_region_as_ome_tiff(stack, tmp_path, capsys):
    out = tmp_path / "crop.ome.tiff"
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(stack), "--out", str(out), "--region", "1:4,10:30,8:", "--json"])
    assert json.loads(capsys.readouterr().out)["voxels"] == 3 * 20 * 42
    np.testing.assert_array_equal(tifffile.imread(out), STACK[:, 1:4, 10:30, 8:])
    pixels = tifffile.xml2dict(tifffile.tiffcomment(out))["OME"]["Image"]["Pixels"]
    assert SPACING.items() <= pixels.items()
    assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "Hülle"]
    assert [pixels["Plane"][1][f"Position{axis}"] for axis in "ZYX"] == [4, 5, 2]


def test_a_tiff_is_written_in_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr("sepdask.io.export.tiff._BOX_BYTES", 4096)
    image = np.stack([STACK, STACK[::-1]]).astype("int64") - 500
    stored = zarr.create_array(tmp_path / "in.zarr", data=image, chunks=(1, 2, 4, 32, 32))
    assert sd.convert(stored, tmp_path / "a.ome.tif", axes="tczyx").blocks == 16
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.ome.tif"), image)


def test_a_tiff_replaces_only_our_own_and_only_whole(stack, tmp_path):
    out = tmp_path / "a.ome.tif"
    sd.convert(STACK[0] > 500, out)
    refusals = [
        (STACK[1], out, {}, "--overwrite"),
        (out, out, {"overwrite": True}, "inputs are never"),
        (sd.open_image(out)[1:], out, {"overwrite": True}, "inputs are never"),
        (tmp_path / "a*.tif", out, {"overwrite": True}, "input"),
        (STACK[1], stack, {"overwrite": True}, "not a sepdask output"),
        (STACK[1].astype("int64") << 40, out, {"overwrite": True}, "do not fit"),
        (STACK[1], out, {"part": "0/2"}, "part cannot"),
        (STACK[1], tmp_path / "a.tif", {}, r"\.ome\.tif"),
    ]
    for image, place, options, message in refusals:
        with pytest.raises(sd.InputError, match=message):
            sd.convert(image, place, **options)
    np.testing.assert_array_equal(tifffile.imread(out), STACK[0] > 500)
    assert sorted(tmp_path.iterdir()) == [out, stack]
    sd.convert(STACK[1], out, overwrite=True)
    np.testing.assert_array_equal(tifffile.imread(out), STACK[1])
