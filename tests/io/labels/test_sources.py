"""Crops, ilastik projects and traces, as `train` reads them."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import sepdask as sd
from sepdask.geometry import Region
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.jobs.train.labels import class_names, open_labels

SHAPE, STEPS, ORIGIN = (6, 20, 30), (2.0, 0.5, 0.5), (10.0, -3.0, 7.0)
IMAGE = xr.DataArray(
    np.zeros(SHAPE),
    {
        axis: (axis, origin + step * np.arange(n), {"units": "um"})
        for axis, n, step, origin in zip("zyx", SHAPE, STEPS, ORIGIN, strict=True)
    },
)
VALUES = IMAGE.copy(data=np.random.default_rng(0).integers(3, size=SHAPE))


def opened(images, labels, zero=None, axes=None, voxel_size=None, **options):
    inputs = TrainingImages.open(
        images, None, channel=None, axes=axes, level=None, voxel_size=voxel_size
    )
    return open_labels(inputs, labels, zero=zero, axes=axes, level=None, **options)


def seen(labelling, example=0, frame=0):
    """Each voxel's class, or -1."""
    whole = Region.whole(labelling.examples[example].image.spatial_shape)
    values, counts = labelling.read_region(example, frame, whole)
    return np.where(counts, values.astype(int), -1)


def only(box):
    expected = np.full(SHAPE, -1)
    expected[box] = VALUES.values[box]
    return expected


def spans(length):
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))


@given(st.tuples(*map(spans, SHAPE)))
def test_a_crop_lands_where_it_was_cut_and_nothing_else_is_labelled(box):
    offset = [span.start for span in box]
    assert (seen(opened(IMAGE, VALUES[box])) == only(box)).all()
    assert (seen(opened(IMAGE, VALUES.values[box], offsets=offset)) == only(box)).all()


def test_a_plane_lies_in_its_slice_and_later_strokes_correct_earlier_ones():
    assert (seen(opened(IMAGE, VALUES[4, 2:9])) == only(np.s_[4, 2:9])).all()
    crops, offsets = [np.array([[1, 1, 1]]), np.array([[0, 2]])], [(3, 0, 0), (3, 0, 1)]
    labelling = opened(IMAGE, crops, "unlabelled", offsets=offsets)
    assert seen(labelling)[3, 0, :4].tolist() == [1, 1, 2, -1]


def test_a_crop_of_a_time_series_needs_its_frame():
    series, crop = np.zeros((3, 8, 8)), np.ones((2, 2), int)
    labelling = opened(series, crop, axes="tyx", offsets=(2, 1, 1))
    assert [(seen(labelling, frame=t) == 1).sum() for t in range(3)] == [0, 0, 4]
    with pytest.raises(sd.InputError, match="begins with the frame"):
        opened(series, crop, axes="tyx", offsets=(1, 1))


@pytest.mark.parametrize("voxel_size", [None, (9, 9, 9)])
def test_an_ome_crop_is_placed_by_its_translation_and_names_its_classes(tmp_path, voxel_size):
    box = np.s_[1:3, 4:9, 10:30]
    transforms = [
        {"type": "scale", "scale": [2000, 500, 500]},
        {"type": "translation", "translation": [12000, -1000, 12000]},
    ]
    multiscale = {
        "axes": [{"name": axis, "type": "space", "unit": "nanometer"} for axis in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": transforms}],
    }
    rows = [{"label-value": 1, "name": "axon"}, {"label-value": 9, "name": "absent"}]
    ome = {"multiscales": [multiscale], "image-label": {"properties": rows}}
    group = zarr.create_group(tmp_path / "crop.zarr", attributes={"ome": ome})
    group.create_array("0", data=VALUES.values[box])
    labelling = opened(IMAGE, tmp_path / "crop.zarr", voxel_size=voxel_size)
    assert (seen(labelling) == only(box)).all()
    assert class_names({2: "soma"}, labelling, (0, 1, 2)) == {1: "axon", 2: "soma"}


@pytest.mark.parametrize(
    ("labels", "offsets", "cause"),
    [
        (VALUES.values[:2], None, "If they are a crop"),
        (VALUES[:, ::2, ::2], None, "voxels are not those"),
        (VALUES[:2].assign_coords(z=[11.0, 13.0]), None, "voxels are not those"),
        (VALUES[:2].assign_coords(z=[8.0, 10.0]), None, "goes outside"),
        (VALUES.values[:2], (5, 0, 0), "goes outside"),
        (VALUES.values[:2], (0, 0), "along each of z, y, x"),
        (VALUES.values[:2], (0.5, 0, 0), "whole number"),
        ([VALUES, VALUES], [None], "2 labels but 1 offsets"),
    ],
)
def test_a_crop_that_has_no_clear_place_is_refused(labels, offsets, cause):
    with pytest.raises(sd.InputError, match=cause):
        opened(IMAGE, labels, offsets=offsets)


@pytest.fixture
def project(tmp_path):
    """Two lanes, stored as xyzc and zyxc, each with a stroke of three voxels along x."""
    with h5py.File(tmp_path / "p.ilp", "w") as file:
        file["PixelClassification/LabelNames"] = [b"cell", b"Background"]
        lanes = [("a", "xyzc", "[7:10,4:5,2:3,0:1]"), ("b", "zyxc", "[0:1,4:5,7:10,0:1]")]
        for i, (name, axes, where) in enumerate(lanes):
            raw = file.create_group(f"Input Data/infos/lane{i:04}/Raw Data")
            raw["axistags"] = json.dumps({"axes": [{"key": axis} for axis in axes]})
            raw["nickname"] = name
            raw["shape"] = [IMAGE.sizes.get(axis, 1) for axis in axes]
            key = f"PixelClassification/LabelSets/labels{i:03}/block0000"
            file[key] = np.uint8([1, 0, 2]).reshape([3 if a == "x" else 1 for a in axes])
            file[key].attrs["blockSlice"] = where
    return tmp_path / "p.ilp"


def test_lanes_go_to_their_images_in_any_axis_order(project):
    labelling = opened([IMAGE, IMAGE], project)
    for found, z in [
        (seen(labelling, 0), 2),
        (seen(labelling, 1), 0),
        (seen(opened(IMAGE, f"{project}/lane1")), 0),
    ]:
        assert np.argwhere(found >= 0).tolist() == [[z, 4, 7], [z, 4, 9]]
        assert found[found >= 0].tolist() == [1, 2]
    assert class_names(None, labelling, (1, 2)) == {1: "cell", 2: "Background"}


def test_a_project_that_does_not_match_its_images_is_refused(project, tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", IMAGE.values)
    for images, cause in [
        (IMAGE, r"lane0 \(a\), lane1 \(b\)"),
        ([IMAGE, IMAGE[:, :10]], "do not fit"),
        ([tmp_path / "b.npy", tmp_path / "a.npy"], "would get the strokes on a"),
    ]:
        with pytest.raises(sd.InputError, match=cause):
            opened(images, project)
    project.write_bytes(b"not HDF5")
    with pytest.raises(sd.InputError, match="cannot be read as an ilastik"):
        opened(IMAGE, project)


@pytest.mark.parametrize("name", ["2d3c", "3d1c"])
def test_real_projects_agree_with_the_predictions_that_ilastik_made(data, name):
    folder = data / "formats/ilastik"
    with h5py.File(folder / f"inputdata/{name}_Probabilities.h5") as file:
        predicted = next(iter(file.values()))[()].argmax(axis=-1) + 1
    found = seen(opened(np.zeros(predicted.shape), folder / f"PixelClassification{name}.ilp"))
    assert set(found.ravel()) == {-1, 1, 2}
    assert (found == predicted)[found > 0].mean() > 0.95


def test_a_trace_is_a_tube_in_either_unit_with_background_only_near_it(tmp_path):
    (tmp_path / "v.swc").write_text("# comment\n1 2 5 10 3 4 -1\n2 2 25 10 3 4 1\n")
    (tmp_path / "m.swc").write_text("1 2 9.5 2 16 2 -1\n2 2 19.5 2 16 2 1\n")
    z, y, x = np.indices(SHAPE)
    tube = (4 * (z - 3)) ** 2 + (y - 10) ** 2 + (x - x.clip(5, 25)) ** 2 <= 16
    for file, units in [("v.swc", "voxels"), ("m.swc", "micrometres")]:
        assert (seen(opened(IMAGE, tmp_path / file, trace_units=units)) == tube).all()
    for zero, far in [(None, -1), ("background", 0)]:
        found = seen(opened(np.zeros((6, 100, 30)), tmp_path / "v.swc", zero))
        assert found[3, [10, 40, 99], 15].tolist() == [1, 0, far]


@pytest.mark.parametrize(
    ("text", "units", "cause"),
    [
        ("1 2 5 5 3 1 -1", None, "voxels or micrometres"),
        ("1 2 500 5 3 1 -1", "voxels", "100% of the nodes"),
        ("1 2 5 5 3 1 7", "voxels", "no node 7"),
        ("1 2 5 5", "voxels", "cannot be read as SWC"),
        ("", "voxels", "cannot be read as SWC"),
        ("1 2 5 5 3 1 -1\n" * 2, "voxels", "repeated"),
    ],
)
def test_bad_traces_are_refused(tmp_path, text, units, cause):
    (tmp_path / "t.swc").write_text(text)
    with pytest.raises(sd.InputError, match=cause):
        opened(IMAGE, tmp_path / "t.swc", trace_units=units)


def test_a_real_trace_gives_the_mask_that_was_computed_from_it(data):
    folder = data / "diadem_op"
    options = {"voxel_size": (3.03, 1, 1), "trace_units": "voxels", "offsets": (0, -1.5, -1.5)}
    found = seen(opened(folder / "OP_6.tif", folder / "OP_6.swc", **options)) == 1
    mask = tifffile.imread(folder / "OP_6_mask.tif") != 0
    assert (found & mask).sum() / (found | mask).sum() > 0.97


def test_a_trace_that_is_largely_outside_needs_an_offset(tmp_path):
    (tmp_path / "t.swc").write_text("1 2 5 5 0 1 -1\n2 2 500 5 0 1 1")
    with pytest.raises(sd.InputError, match=r"50% of the nodes.*--offset"):
        opened(np.zeros((20, 30)), tmp_path / "t.swc")
    assert (seen(opened(np.zeros((20, 30)), tmp_path / "t.swc", offsets=(0, 0)))[5, 5:] == 1).all()
