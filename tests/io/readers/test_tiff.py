import pickle

import numpy as np
import pytest
import tifffile

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

VALUES = np.random.default_rng(0).integers(0, 4000, (6, 37, 50), dtype=np.uint16)
LAYOUTS = {
    "contiguous": {},
    "big-endian": {"byteorder": ">"},
    "strips": {"compression": "lzw", "rowsperstrip": 5, "predictor": True, "byteorder": ">"},
    "tiles": {"tile": (16, 32), "compression": "zlib", "bigtiff": True},
    "raw tiles": {"tile": (16, 16)},
    "cubes": {"tile": (4, 16, 16), "volumetric": True},
    "bare pages": {"metadata": None, "compression": "zstd"},
    "one header": {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_regions_of_a_stack(tmp_path, layout):
    tifffile.imwrite(tmp_path / "a.TIF", VALUES, **LAYOUTS[layout])
    source = pickle.loads(pickle.dumps(as_image(tmp_path / "a.TIF")))
    for region in (Region.whole(VALUES.shape), Region((1, 14, 17), (5, 37, 35))):
        np.testing.assert_array_equal(source.read(region)[0], VALUES[region.slices])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_truncated_file_is_refused(tmp_path, layout):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, VALUES, **LAYOUTS[layout])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(sd.InputError, match="damaged"):
        sd.open_image(path)


def test_only_the_tiles_that_are_needed_are_decoded(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, VALUES, **LAYOUTS["tiles"])
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[1])
        file.write(b"broken")
    source = as_image(path)
    assert source.spatial_chunks == (1, 16, 32)
    np.testing.assert_array_equal(source.read(Region.whole((6, 37, 32)))[0], VALUES[..., :32])
    with pytest.raises(sd.InputError, match="damaged"):
        source.read(Region.whole(VALUES.shape))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", [False, True])
def test_colour_is_a_channel_axis(tmp_path, compression, planar):
    colour = VALUES[:3] if planar else np.moveaxis(VALUES[:3], 0, -1)
    config = "separate" if planar else "contig"
    tifffile.imwrite(
        tmp_path / "a.tif", colour, photometric="rgb", planarconfig=config, compression=compression
    )
    image = sd.open_image(tmp_path / "a.tif")
    assert image.dims == ("c", "y", "x")
    np.testing.assert_array_equal(image, VALUES[:3])


@pytest.mark.parametrize("depth", [3, 4])
def test_a_thin_stack_that_tifffile_stored_as_colour_planes_can_be_named(tmp_path, depth):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[:depth], photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.tif", axes="zyx"), VALUES[:depth])


def test_a_stack_appended_plane_by_plane(tmp_path):
    for plane in VALUES:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.tif"), VALUES)
    tifffile.imwrite(tmp_path / "a.tif", VALUES[0, :9], append=True)
    with pytest.raises(sd.InputError, match="7 images"):
        sd.open_image(tmp_path / "a.tif")


def test_one_bit_mask(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VALUES > 2000)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.tif"), VALUES > 2000)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (4, 2), "metadata": {"spacing": 3, "unit": "micron"}},
        {
            "ome": True,
            "compression": "zlib",
            "metadata": {
                "PhysicalSizeZ": 3,
                "PhysicalSizeY": 0.5,
                "PhysicalSizeX": 250,
                "PhysicalSizeXUnit": "nm",
            },
        },
    ],
)
def test_declared_axes_and_voxel_size(tmp_path, options):
    stack = VALUES.reshape(3, 2, 37, 50)
    options = options | {"metadata": options["metadata"] | {"axes": "ZCYX"}}
    tifffile.imwrite(tmp_path / "a.tif", stack, **options)
    source = as_image(tmp_path / "a.tif")
    assert source.axes == "czyx"
    assert source.voxel_size == pytest.approx((3, 0.5, 0.25))
    np.testing.assert_array_equal(sd.open_image(source), stack.swapaxes(0, 1))


def test_four_undeclared_axes_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VALUES.reshape(3, 2, 37, 50))
    with pytest.raises(sd.InputError, match="--axes"):
        sd.open_image(tmp_path / "a.tif")


def test_files_from_other_software(data):
    paths = [*data.glob("formats/*_tiff/*.tif"), data / "drive/test/images/01_test.tif"]
    assert len(paths) > 5
    for path in paths:
        with tifffile.TiffFile(path) as file:
            dims = file.series[0].axes.replace("S", "C").lower()
            np.testing.assert_array_equal(sd.open_image(path).transpose(*dims), file.asarray())
