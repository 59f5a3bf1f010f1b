"""Files from other programs, against the libraries that usually read them."""

from zipfile import ZipFile

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import sepdask as sd
from sepdask.io.image.opening import as_image


def images_in(folder):
    """The location of each image, with its pixels in stored order."""
    yield from ((path, tifffile.imread(path)) for path in folder.glob("*.tif"))
    for path in folder.rglob("*.h5"):
        with h5py.File(path) as file:
            file.visit((names := []).append)
            yield from ((path / n, file[n][:]) for n in names if isinstance(file[n], h5py.Dataset))
    for path in folder.glob("*.zip"):
        with zarr.storage.ZipStore(path) as store, ZipFile(path) as archive:
            inner = [n for n in archive.namelist() if n.endswith((".zattrs", "zarr.json"))]
            root = min(inner, key=len).rpartition("/")[0]
            yield path, finest(zarr.open_group(store, path=root, mode="r"))
    for metadata in (*folder.rglob(".zattrs"), *folder.rglob("zarr.json")):
        if '"multiscales"' in metadata.read_text():
            yield metadata.parent, finest(zarr.open_group(metadata.parent, mode="r"))


def finest(group):
    (scales, *_) = group.attrs.get("ome", group.attrs)["multiscales"]
    return group[str(scales["datasets"][0]["path"])][:]


@pytest.mark.parametrize(
    "kind", ["hcs", "ilastik", "imagej_tiff", "ome_tiff", "ome_zarr_v04", "ome_zarr_v05"]
)
def test_every_image_converts_with_equal_pixels(data, tmp_path, kind):
    for number, (place, pixels) in enumerate(images_in(data / "formats" / kind)):
        source, out = as_image(place), tmp_path / str(number)
        sd.convert(place, out)
        stored = pixels.reshape([source.sizes[axis] for axis in source.stored_axes])
        expected = stored.transpose([source.stored_axes.index(axis) for axis in source.axes])
        np.testing.assert_array_equal(zarr.open(out)["0"][:], expected, strict=True)
        copy = as_image(out)
        assert (copy.voxel_size, copy.channel_names) == (source.voxel_size, source.channel_names)
    assert any(tmp_path.iterdir())
