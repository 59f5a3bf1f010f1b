"""Files that hold several images, images that span several files, and other software's files."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.readers import files
from sepdask.jobs.inspect.info import info

VALUES = np.random.default_rng(0).integers(0, 2**16, (2, 6, 10, 12), np.uint16)


def write_image(group, values=VALUES, **options):
    axes = [{"name": axis} for axis in "czyx"]
    group.create_array("0", data=values, chunks=(1, 3, 5, 6), **options)
    group.attrs["ome"] = {
        "multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}],
        "omero": {"channels": [{"label": "DAPI"}, {"label": "GFP"}]},
    }


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("wrapped", [False, True])
def test_zipped(tmp_path, method, wrapped):
    store, path = tmp_path / "a.zarr", tmp_path / "a.zip"
    write_image(zarr.create_group(store), shards=(1, 6, 10, 12))
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in store.rglob("*"):
            archive.write(file, file.relative_to(tmp_path if wrapped else store))
        archive.writestr("__MACOSX/._zarr.json", "")
    source, box = pickle.loads(pickle.dumps(as_image(path))), Region((1, 2, 3), (3, 4, 8))
    np.testing.assert_array_equal(source.read(box), VALUES[:, *box.slices])
    np.testing.assert_array_equal(sd.open_image(path / "0"), VALUES)
    assert info(str(path))["channel_names"] == ["DAPI", "GFP"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(path)


def test_a_plate_lists_its_fields(tmp_path):
    wells = [{"path": "A/1"}, {"path": "B/3"}]
    plate = zarr.create_group(tmp_path, attributes={"ome": {"plate": {"wells": wells}}})
    for n, well in enumerate(wells):
        fields = {"ome": {"well": {"images": [{"path": "0"}]}}}
        write_image(
            plate.create_group(well["path"], attributes=fields).create_group("0"), VALUES + n
        )
        if n == 0:
            np.testing.assert_array_equal(sd.open_image(tmp_path), VALUES)
    with pytest.raises(sd.InputError, match=r"A/1/0, B/3/0\. Add the one"):
        as_image(tmp_path)
    np.testing.assert_array_equal(sd.open_image(tmp_path / "B/3"), VALUES + 1)


@pytest.mark.parametrize("inner", ["", "raw"])
def test_coordinates_that_xarray_wrote(tmp_path, inner):
    coords = {
        axis: xr.Variable(axis, 5 + step * np.arange(n), {"units": "Microns"})
        for axis, step, n in zip("zyx", (2, 0.5, 0.5), VALUES.shape[1:], strict=True)
    }
    array = xr.DataArray(VALUES, coords | {"channel": ["a", "b"]}, ("channel", *"zyx"), "raw")
    array.transpose("x", "channel", "z", "y").to_zarr(tmp_path, zarr_format=2)
    source = as_image(tmp_path / inner)
    np.testing.assert_array_equal(sd.open_image(source), VALUES)
    assert (source.voxel_size, source.channel_names) == ((2, 0.5, 0.5), ("a", "b"))
    assert source.origin == dict.fromkeys("zyx", 5)
    assert source.fingerprint()["scale"] == {"z": 2, "y": 0.5, "x": 0.5}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [">i2", "<f4", "?"])
def test_npy(tmp_path, order, dtype):
    values = (VALUES[0] % 3 - 1.0).astype(dtype, order=order)
    np.save(tmp_path / "a.npy", values)
    box = Region((1, 2, 3), (3, 4, 8))
    np.testing.assert_array_equal(as_image(tmp_path / "a.npy").read(box)[0], values[box.slices])
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    with pytest.raises(sd.InputError, match="damaged"):
        as_image(tmp_path / "a.npy")


def test_undeclared_axes_of_length_one_are_padding_only_at_the_ends():
    for padded in (VALUES[0][None, None], VALUES[0][None, ..., None]):
        np.testing.assert_array_equal(sd.open_image(padded), VALUES[0])
    with pytest.raises(sd.InputError, match="--axes"):
        as_image(VALUES[:, :1])


def test_one_of_a_tiffs_images(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for n, stack in enumerate(VALUES, 1):
            metadata = {"axes": "ZYX"} | {f"PhysicalSize{axis}": n for axis in "ZYX"}
            writer.write(stack, compression="zlib", metadata=metadata)
    with pytest.raises(sd.InputError, match=r"2 images.*a\.ome\.tif/0"):
        as_image(tmp_path / "a.ome.tif")
    np.testing.assert_array_equal(sd.open_image(tmp_path / "a.ome.tif/1"), VALUES[1])
    assert as_image(tmp_path / "a.ome.tif/1").voxel_size == (2, 2, 2)


@pytest.mark.parametrize("name", ["c0.ome.tif", "c1.ome.tif", "a.companion.ome", ""])
def test_an_ome_tiff_of_several_files(tmp_path, name):
    planes = "".join(
        f'<TiffData FirstC="{c}" FirstZ="{z}" IFD="{z}" PlaneCount="1">'
        f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c, z in np.ndindex(2, 6)
    )

    def xml(uuid):
        return (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{uuid}"><Image ID="Image:0"><Pixels DimensionOrder="XYZCT" '
            'Type="uint16" SizeX="12" SizeY="10" SizeZ="6" SizeC="2" SizeT="1">'
            f'<Channel Name="DAPI"/><Channel Name="GFP"/>{planes}</Pixels></Image></OME>'
        )

    if "companion" in name:
        (tmp_path / name).write_text(xml(9))
    for c, stack in enumerate(VALUES):
        description = "" if "companion" in name else xml(c)
        tifffile.imwrite(tmp_path / f"c{c}.ome.tif", stack, description=description, metadata=None)
    np.testing.assert_array_equal(sd.open_image(tmp_path / name), VALUES)
    assert as_image(tmp_path).channel_names == ("DAPI", "GFP")
    lost = "c0.ome.tif" if name == "c1.ome.tif" else "c1.ome.tif"
    broken = shutil.copytree(
        tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns(lost, "copy")
    )
    with pytest.raises(sd.InputError, match=f"{lost} is missing"):
        as_image(broken / name)


@pytest.mark.parametrize("unit", ["um", "micron", "Microns", "\\u00B5m", "micrometres"])
def test_imagej_units_and_origin(tmp_path, unit):
    metadata = {"axes": "ZYX", "unit": unit, "spacing": 2, "xorigin": -100}
    tifffile.imwrite(
        tmp_path / "a.tif", VALUES[0], imagej=True, resolution=(2, 2), metadata=metadata
    )
    source = as_image(tmp_path / "a.tif")
    assert (source.units["x"], source.voxel_size) == ("micrometer", (2, 0.5, 0.5))
    assert (source.origin, source.fingerprint()["origin"]) == ({"x": 50}, {"x": 50})


def test_a_coarse_mask_fits_at_the_images_origin(tmp_path):
    metadata = {"axes": "ZYX"} | {f"PhysicalSize{axis}": 1 for axis in "ZYX"}
    metadata["Plane"] = {"PositionX": [2] * 6, "PositionXUnit": ["mm"] * 6}
    tifffile.imwrite(tmp_path / "a.ome.tif", VALUES[0], metadata=metadata)
    image = as_image(tmp_path / "a.ome.tif")
    assert image.origin == {"x": 2000}
    coords = {
        axis: xr.Variable(axis, image.origin.get(axis, 0) + 0.5 + 2 * np.arange(n), {"units": "um"})
        for axis, n in zip("zyx", (3, 5, 6), strict=True)
    }
    mask = xr.DataArray(np.ones((3, 5, 6)), coords, tuple("zyx"))
    assert open_aligned(mask, image, "mask").spatial_shape == (6, 10, 12)


def test_oversized_metadata_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_METADATA", 1000)
    bulk = "x" * 1001
    zarr.create_array(tmp_path / "a.zarr", data=VALUES[0], attributes={"bulk": bulk})
    shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path / "a.zarr")
    tifffile.imwrite(tmp_path / "a.tif", VALUES[0], description=bulk)
    (tmp_path / "a.xml").write_text(f"<SpimData>{bulk}</SpimData>")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=VALUES[0]).attrs["axistags"] = json.dumps(bulk)
    for path in tmp_path.iterdir():
        for describe in (as_image, info):
            with pytest.raises(sd.InputError, match="of metadata, but the limit"):
                describe(str(path))


def public_images():
    """Each image's path, with its pixels as another library reads them."""
    root = Path(os.environ["SEPDASK_DATA"]) / "formats"
    for path in root.glob("*_tiff/*.tif"):
        yield path, None, tifffile.imread(path)
    for path in root.glob("ilastik/inputdata/*.h5"):
        with h5py.File(path) as file:
            yield path, None, next(iter(file.values()))[...]
    for path in root.glob("*/*.zip"):
        with zarr.storage.ZipStore(path) as store:
            for level, array in zarr.open_group(store, mode="r").arrays():
                yield path, int(level), array[...]
    for path in {p.parent for name in (".zattrs", "zarr.json") for p in root.rglob(name)}:
        node = zarr.open(path, mode="r")
        for multiscale in node.attrs.get("ome", node.attrs).get("multiscales", ()):
            for level, dataset in enumerate(multiscale["datasets"]):
                if (key := str(dataset["path"])) in node:
                    yield path, level, node[key][...]


@pytest.mark.skipif("SEPDASK_DATA" not in os.environ, reason="set SEPDASK_DATA to the public data")
def test_every_public_image_has_the_pixels_that_its_own_library_gives():
    images = list(public_images())
    assert len(images) > 30
    for path, level, expected in images:
        source = as_image(path, level=level)
        kept = [source.positions[axis] for axis in source.axes]
        image = sd.open_image(source)
        expected = np.moveaxis(expected, kept, range(len(kept))).reshape(image.shape)
        np.testing.assert_array_equal(image, expected, err_msg=str(path))
        assert info(str(path))["axes"] if not level else source.stored.level == level
