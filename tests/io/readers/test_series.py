"""Axes that are none of t, c, z, y and x, and the versions and transformations of OME-Zarr."""

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import sepdask as sd
from sepdask.io.image.opening import as_image
from sepdask.io.readers.locations import list_images

VALUES = np.random.default_rng(0).integers(0, 2**16, (3, 6, 8), np.uint16)
PLANE = [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
DEPTH = {"name": "z", "type": "space", "unit": "nanometer"}


def write_ome(path, version="0.5", transforms=(), **multiscale):
    datasets = [{"path": "0", "coordinateTransformations": list(transforms)}]
    ome = {"version": version, "multiscales": [multiscale | {"datasets": datasets}]}
    zarr.create_group(path, attributes={"ome": ome}).create_array("0", data=VALUES)
    return path


def stored_as(kind, path, name):
    dims = (name, "y", "x")
    if kind == "ome":
        return write_ome(path, axes=[{"name": "z", "type": name}, *PLANE])
    if kind == "zarr":
        zarr.create_array(path, data=VALUES, dimension_names=dims)
    else:
        with h5py.File(path, "w") as file:
            file["raw"] = VALUES
            for dim, label in zip(file["raw"].dims, dims, strict=True):
                dim.label = label
    return path


@pytest.mark.parametrize("kind", ["ome", "zarr", "hdf5"])
@pytest.mark.parametrize("name", ["position", "tile", "angle"])
def test_positions_are_separate_images(tmp_path, kind, name):
    path = stored_as(kind, tmp_path / "a", name)
    with pytest.raises(sd.InputError, match=f"3 along {name}") as refusal:
        as_image(path)
    suggested = str(refusal.value).partition("as in ")[2].partition(";")[0]
    np.testing.assert_array_equal(sd.open_image(suggested), VALUES[0])
    np.testing.assert_array_equal([sd.open_image(p) for p in list_images(str(path))], VALUES)
    assert sd.open_image(path, axes="zyx").shape == VALUES.shape


@pytest.mark.parametrize("kind", ["ome", "zarr", "hdf5", "xarray"])
@pytest.mark.parametrize(
    ("name", "letter"), [("lifetime", "c"), ("Wavelength", "c"), ("frame", "t"), ("depth", "z")]
)
def test_what_other_names_mean(tmp_path, kind, name, letter):
    array = xr.DataArray(VALUES, dims=(name, "y", "x"))
    image = sd.open_image(array if kind == "xarray" else stored_as(kind, tmp_path / "a", name))
    assert image.dims == (letter, "y", "x")


def test_xarray_dimensions():
    assert sd.open_image(xr.DataArray(VALUES)).dims == tuple("zyx")
    assert sd.open_image(xr.DataArray(VALUES, dims=("pln", "row", "col"))).dims == tuple("zyx")
    assert sd.open_image(xr.DataArray(VALUES, dims=("y", "x", "rgb"))).shape == (8, 3, 6)
    with pytest.raises(sd.InputError, match="8 along tile"):
        sd.open_image(xr.DataArray(VALUES, dims=("rows", "columns", "tile")))
    with pytest.raises(sd.InputError, match=r"3 along position\. Select one"):
        sd.open_image(xr.DataArray(VALUES, dims=("position", "row", "col")))


def system(name):
    return {"name": name, "axes": [DEPTH, *PLANE]}


@pytest.mark.parametrize("refer", [str, lambda name: {"name": name}])
@pytest.mark.parametrize("has_units", [True, False])
def test_ome_zarr_06(tmp_path, refer, has_units):
    moves = [{"type": "scale", "scale": [4, 3, 2]}, {"type": "translation", "translation": [5] * 3}]
    own = {"type": "sequence", "transformations": moves, "output": refer("own")}
    affine = [[2, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]]
    onward = {"type": "affine", "affine": affine, "input": refer("own"), "output": refer("stage")}
    systems = [system("stage"), system("own")]
    if not has_units:
        systems[1]["axes"] = [{"name": name, "type": "space"} for name in "zyx"]
    path = write_ome(
        tmp_path, "0.6rc0", [own], coordinateSystems=systems, coordinateTransformations=[onward]
    )
    image = as_image(path)
    step, start = (4, 5) if has_units else (8, 11)
    assert image.scale == {"z": step, "y": 3, "x": 2}
    assert image.origin == {"z": start, "y": 5, "x": 5}
    assert image.units == dict.fromkeys("zyx", "nanometer")


@pytest.mark.parametrize(
    ("version", "transform", "named"),
    [
        ("0.7", {"type": "identity"}, "OME-Zarr 0.7"),
        ("0.10", {"type": "identity"}, "OME-Zarr 0.10"),
        ("0.6", {"type": "mapAxis", "mapAxis": [2, 1, 0]}, "mapAxis"),
        ("0.6", {"type": "affine", "affine": np.eye(3, 4)[::-1].tolist()}, "affine"),
        ("0.6", {"type": "scale", "path": "scales"}, "scale' that is stored as an array"),
    ],
)
def test_unknown_versions_and_transformations(tmp_path, version, transform, named):
    path = write_ome(tmp_path, version, [transform], coordinateSystems=[system("own")])
    with pytest.raises(sd.InputError, match=named) as refusal:
        as_image(path)
    np.testing.assert_array_equal(sd.open_image(str(refusal.value).split()[-1]), VALUES)


def test_every_field_of_a_large_plate_is_listed(tmp_path):
    wells = [f"A/{n}" for n in range(23)]
    attributes = {"ome": {"plate": {"wells": [{"path": well} for well in wells]}}}
    plate = zarr.create_group(tmp_path, attributes=attributes)
    for well in wells:
        plate.create_group(well, attributes={"ome": {"well": {"images": [{"path": "0"}]}}})
        write_ome(tmp_path / well / "0", axes=[DEPTH, *PLANE])
    assert list_images(str(tmp_path)) == [f"{tmp_path}/{well}/0" for well in wells]
    for single in (f"{tmp_path}/A/3/0", f"{tmp_path}/absent"):
        assert list_images(single) == [single]
