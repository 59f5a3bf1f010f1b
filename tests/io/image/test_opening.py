import json
import pickle

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.axes import standard_unit
from sepdask.io.image.opening import as_image, as_sources, open_aligned


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)


@pytest.fixture
def stored(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=numbered(6, 7, 8), chunks=(2, 3, 4))
    return tmp_path / "a.zarr"


@given(order=st.permutations("tczyx"), wrap=st.sampled_from([np.asarray, da.from_array]))
def test_any_axis_order_reads_as_canonical(order, wrap):
    canonical = numbered(2, 3, 4, 5, 6)
    array = canonical.transpose(["tczyx".index(axis) for axis in order])
    source = as_image(wrap(array), axes="".join(order))
    part = source.read(Region((1, 0, 2), (3, 5, 4)), channels=[2, 0], frame=1)
    np.testing.assert_array_equal(part, canonical[1, [2, 0], 1:3, :, 2:4])
    np.testing.assert_array_equal(sd.open_image(source), canonical)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((5, 6), "yx"), ((4, 5, 3), "zyx"), ((1, 5, 6), "zyx"), ((40, 50, 3), "cyx")],
)
def test_undeclared_axes(shape, axes):
    assert as_image(np.zeros(shape)).axes == axes


@pytest.mark.parametrize(
    ("item", "options", "cause"),
    [
        (np.zeros((2, 3, 4, 5)), {}, "--axes"),
        (np.zeros(5), {}, "at least two axes"),
        (np.zeros((0, 5)), {}, "empty"),
        (np.zeros((4, 5), complex), {}, "real numbers"),
        (np.zeros((4, 5)), {"axes": "zyx"}, "one letter for each"),
        (np.zeros((4, 5)), {"axes": "xx"}, "different letters"),
        (np.zeros((4, 5)), {"level": 1}, "no pyramid"),
        (np.zeros((4, 5)), {"level": -1}, "whole number"),
        (np.ma.zeros((4, 5)), {}, "masked array"),
        (xr.DataArray(np.zeros((4, 5)), dims=("x", "row")), {}, "--axes"),
        ({"a": 1}, {}, "dict is not an image"),
        ([], {}, "empty"),
    ],
)
def test_refusals_name_the_cause(item, options, cause):
    with pytest.raises(sd.InputError, match=cause):
        as_sources(item, **options)


def test_missing_and_foreign_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        sd.open_image(tmp_path / "nothing.tif")
    with pytest.raises(sd.InputError, match="no zarr array or group"):
        sd.open_image(tmp_path)
    (tmp_path / "text.tif").write_text("not pixels")
    with pytest.raises(sd.InputError, match="not an image"):
        sd.open_image(tmp_path / "text.tif")


def test_a_region_outside_the_image_is_refused(stored):
    with pytest.raises(sd.InputError, match="outside"):
        as_image(stored).read(Region((-1, 0, 0), (2, 2, 2)))


def test_only_an_unmodified_image_is_the_stored_one(stored):
    image = sd.open_image(stored)
    assert as_image(image).fingerprint() == as_image(stored).fingerprint()
    edited = image.copy()
    edited[0] = 0
    respaced = image.assign_coords(x=np.arange(8) * 0.5)
    for derived in (image + 1, image[::-1], image.rename(x="y", y="x"), edited, respaced):
        assert as_image(derived).location is None
        np.testing.assert_array_equal(sd.open_image(derived), derived.transpose("z", "y", "x"))


@pytest.mark.parametrize("key", [np.s_[2], np.s_[1:5:2, ::-1, 3], np.s_[3:3], np.s_[:, [4, 1]]])
def test_lazy_slicing(stored, key):
    np.testing.assert_array_equal(sd.open_image(stored)[key], numbered(6, 7, 8)[key])


def test_fingerprints_follow_the_pixels(stored):
    before = as_image(stored).fingerprint()
    assert (
        json.loads(json.dumps(before)) == pickle.loads(pickle.dumps(as_image(stored))).fingerprint()
    )
    zarr.open_array(stored)[5, 6, 7] = 1
    assert as_image(stored).fingerprint() != before
    array = numbered(3, 4, 5)
    assert as_image(array).fingerprint() == as_image(np.asfortranarray(array)).fingerprint()
    assert as_image(array).fingerprint() != as_image(array[::-1]).fingerprint()


def test_xarray_coordinates_give_the_voxel_size():
    coords = {
        "y": ("y", 100 + 330 * np.arange(4), {"units": "nm"}),
        "x": ("x", 0.33 * np.arange(5), {"units": "µm"}),
    }
    source = as_image(xr.DataArray(np.zeros((5, 4)), dims=("x", "y"), coords=coords))
    assert source.voxel_size == pytest.approx((0.33, 0.33))
    assert source.origin == {"y": 100, "x": 0}


@pytest.mark.parametrize("spelling", ["um", "µm", "μm", "Microns", "micrometre", "\\u00B5m"])
def test_spellings_of_micrometre(spelling):
    assert standard_unit(spelling) == "micrometer"


def test_labels_take_the_axes_of_their_image_as_far_as_they_fit():
    image = as_image(np.zeros((5, 4, 3, 2)), axes="xyzc")
    assert open_aligned(np.zeros((5, 4, 3)), image, "labels", axes="xyzc").axes == "zyx"
    with pytest.raises(sd.InputError, match=r"labels.*\(3, 4, 6\).*\(3, 4, 5\)"):
        open_aligned(np.zeros((3, 4, 6)), image, "labels")
