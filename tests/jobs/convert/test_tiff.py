import numpy as np
import pytest
import tifffile
import zarr

import sepdask as sd
from sepdask.io.export.tiff import _write_box, _write_empty
from sepdask.io.image.opening import as_image


def pixels_of(path):
    return tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]


@pytest.mark.parametrize(
    ("axes", "shape", "dtype"),
    [
        ("yxc", (4, 5, 3), "uint8"),
        ("zyx", (2, 5, 3), ">i2"),
        ("zyx", (3, 5, 1), "int8"),
        ("czyx", (2, 3, 1, 1), "uint64"),
        ("tyx", (3, 1, 4), "float16"),
        ("xczty", (2, 3, 4, 5, 6), "float64"),
    ],
)
def test_any_shape_order_and_type(tmp_path, axes, shape, dtype):
    image = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    sd.convert(image, out := tmp_path / "a.ome.tif", axes=axes)
    expected = image.transpose([axes.index(a) for a in "tczyx" if a in axes])
    np.testing.assert_array_equal(tifffile.imread(out).squeeze(), expected.squeeze())
    sizes = {a: pixels_of(out)[f"Size{a.upper()}"] for a in "tczyx"}
    assert sizes == dict.fromkeys("tczyx", 1) | dict(zip(axes, shape, strict=True))


def test_a_spacing_is_neither_lost_nor_invented(tmp_path):
    image, out = np.ones((2, 5, 6), "uint8"), tmp_path / "a.ome.tif"
    metadata = {"axes": "ZYX", "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    tifffile.imwrite(tmp_path / "in.ome.tif", image, metadata=metadata)
    sd.convert(tmp_path / "in.ome.tif", tmp_path / "in.zarr")
    for name in ("in.ome.tif", "in.zarr"):
        sd.convert(tmp_path / name, out, overwrite=True)
        assert [pixels_of(out).get(f"PhysicalSize{a}") for a in "ZYX"] == [None, 0.5, 0.25]

    group = zarr.open_group(tmp_path / "in.zarr")
    ome = group.attrs["ome"]
    for axis in ome["multiscales"][0]["axes"]:
        axis.pop("unit", None)
    group.attrs["ome"] = ome
    sd.convert(tmp_path / "in.zarr", out, overwrite=True)
    found = pixels_of(out)
    assert (found["PhysicalSizeX"], found["PhysicalSizeXUnit"]) == (0.25, "reference frame")
    assert as_image(out).units.get("x") != "micrometer"


def test_a_channels_name_stays_text(tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["a", '<b> & "c"']}}
    tifffile.imwrite(tmp_path / "in.ome.tif", np.ones((2, 5, 6), "uint8"), metadata=metadata)
    sd.convert(tmp_path / "in.ome.tif", tmp_path / "a.ome.tif", channel=1)
    assert pixels_of(tmp_path / "a.ome.tif")["Channel"]["Name"] == '<b> & "c"'


@pytest.mark.parametrize(("depth", "is_big"), [(1023, False), (1024, True)])
def test_bigtiff_begins_at_4_gib(tmp_path, depth, is_big):
    """The file is sparse, as only its last row is written."""
    path, shape = tmp_path / "a.ome.tif", (1, 1, depth, 2048, 2048)
    image = as_image(np.ones((2, 2, 2), "uint8"))
    offset = _write_empty(path, image, shape, image.dtype)
    with path.open("r+b") as file:
        row = np.full((1, 1, 1, 1, 2048), 7, "uint8")
        _write_box(file, offset, shape, (0, 0, depth - 1, 2047, 0), row)
    with tifffile.TiffFile(path) as file:
        assert (file.is_bigtiff, file.series[0].shape) == (is_big, shape[2:])
        assert file.pages[depth - 1].asarray()[-2:, -1].tolist() == [0, 7]
    path.unlink()
