"""Labels from Fiji, QuPath and Labkit, as `train` and `evaluate` read them."""

import json

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi, roiwrite
from skimage.draw import polygon2mask

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image, open_aligned
from sepdask.io.labels.shapes import DrawnShape, ShapeReader
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.jobs.train.labels import class_names, open_labels

PLANE, STACK = np.zeros((20, 30)), np.zeros((5, 20, 30))


def opened(images, labels, zero=None, level=None, **options):
    inputs = TrainingImages.open(
        images, None, channel=None, axes=None, level=level, voxel_size=None
    )
    return open_labels(inputs, labels, zero=zero, axes=None, level=level, **options)


def seen(labelling, example=0, frame=0):
    """Each voxel's class, or -1."""
    whole = Region.whole(labelling.examples[example].image.spatial_shape)
    values, counts = labelling.read_region(example, frame, whole)
    return np.where(counts, values.astype(int), -1)


def box(top, left, bottom, right, kind=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=kind, top=top, left=left, bottom=bottom, right=right, **fields)


def ring(top, left, bottom, right):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def feature(rings, name=None, **geometry):
    properties = {"classification": {"name": name}} if name else {}
    geometry = {"type": "Polygon", "coordinates": rings} | geometry
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def saved(path, document):
    path.write_text(json.dumps(document))
    return path


@given(st.integers(0, 10**6), st.integers(1, 19))
def test_an_area_is_the_pixels_whose_centres_are_inside_in_any_blocks(seed, cut):
    points = np.random.default_rng(seed).uniform(-5, 35, (7, 2))
    reader = ShapeReader([DrawnShape("area", [points], "")], [1], (1, 1, 20, 30))
    parts = [reader.read(Region((0, 0, 0, a), (1, 1, 20, b))) for a, b in [(0, cut), (cut, 30)]]
    np.testing.assert_array_equal(
        np.concatenate(parts, -1)[0, 0], polygon2mask((20, 30), points - 0.5)
    )


def test_fijis_shapes(tmp_path):
    def drawn(roi):
        roi.tofile(tmp_path / "a.roi")
        return seen(opened(PLANE, tmp_path / "a.roi", "background")) == 1

    y, x = np.mgrid[:20, :30]
    np.testing.assert_array_equal(drawn(box(2, 3, 8, 20)), (y >= 2) & (y < 8) & (x >= 3) & (x < 20))
    oval = ((y + 0.5 - 9) / 7) ** 2 + ((x + 0.5 - 14) / 11) ** 2 < 1
    np.testing.assert_array_equal(drawn(box(2, 3, 16, 25, ROI_TYPE.OVAL)), oval)
    line = ImagejRoi(roitype=ROI_TYPE.LINE, x1=0, y1=4, x2=29, y2=4, stroke_width=3)
    np.testing.assert_array_equal(drawn(line), abs(y - 4) <= 1)
    points = ImagejRoi.frompoints([[3, 4], [29, 19]])
    points.roitype = ROI_TYPE.POINT
    assert np.argwhere(drawn(points)).tolist() == [[4, 3], [19, 29]]
    path = [0, 2, 2, 1, 12, 2, 1, 12, 12, 1, 2, 12, 4, 0, 4, 4, 1, 8, 4, 1, 8, 8, 1, 4, 8, 4]
    holed = box(2, 2, 12, 12, shape_roi_size=len(path), multi_coordinates=np.array(path, "f4"))
    assert (drawn(holed).sum(), drawn(holed)[5, 5]) == (100 - 16, False)
    turns = np.arange(8) * np.pi / 4
    curve = ImagejRoi.frompoints(10 + 9 * np.column_stack([np.cos(turns), np.sin(turns)]))
    curve.options |= ROI_OPTIONS.SPLINE_FIT
    assert drawn(curve).sum() == pytest.approx(np.pi * 81, rel=0.02)


@pytest.mark.parametrize("where", [{"position": 3}, {"z_position": 3}, {"name": "0003-0005-0011"}])
def test_only_the_planes_that_were_drawn_on_are_labelled(tmp_path, where):
    roiwrite(tmp_path / "RoiSet.zip", [box(2, 3, 8, 20, **where)], name=["a"])
    expected = np.full(STACK.shape, -1)
    expected[2], expected[2, 2:8, 3:20] = 0, 1
    np.testing.assert_array_equal(seen(opened(STACK, tmp_path / "RoiSet.zip")), expected)
    whole = seen(opened(STACK, tmp_path / "RoiSet.zip", "background"))
    np.testing.assert_array_equal(whole, expected == 1)


def test_a_roi_without_a_plane_needs_one(tmp_path):
    box(2, 3, 8, 20).tofile(tmp_path / "a.roi")
    with pytest.raises(sd.InputError, match=r"which plane.*offsets="):
        opened(STACK, tmp_path / "a.roi")
    assert (seen(opened(STACK, tmp_path / "a.roi", offsets=(4, 0, 0)))[4] == 1).sum() == 6 * 17


def test_names_and_groups_are_classes(tmp_path):
    names = ["cell-1", "Background", "cell 2", "axon"]
    rois = [box(0, 5 * i, 5, 5 * i + 5, name=name) for i, name in enumerate(names)]
    roiwrite(tmp_path / "a.zip", rois)
    labelling = opened(PLANE, tmp_path / "a.zip")
    assert seen(labelling)[0, ::5].tolist() == [3, 1, 3, 2, -1, -1]
    assert class_names(None, labelling, [1, 2, 3]) == {1: "Background", 2: "axon", 3: "cell"}
    assert seen(opened(PLANE, tmp_path / "a.zip", "background"))[0, ::5].tolist() == [
        2,
        0,
        2,
        1,
        0,
        0,
    ]
    assert seen(opened(PLANE, tmp_path / "a.zip", names={7: "axon"}))[0, 15] == 7
    roiwrite(
        tmp_path / "b.zip", [box(0, 0, 5, 5, group=4, name="1"), box(0, 5, 5, 9, group=2, name="2")]
    )
    assert seen(opened(PLANE, tmp_path / "b.zip", "background"))[0, :15:5].tolist() == [4, 2, 0]


def test_several_files_for_one_image_do_not_hide_each_other(tmp_path):
    for left in (0, 10):
        box(0, left, 5, left + 5).tofile(tmp_path / f"{left}.roi")
    assert seen(opened(PLANE, sorted(tmp_path.iterdir()))).sum() == 50


def test_an_overlay(tmp_path):
    rois = [box(2, 3, 8, 20, position=2), box(18, 0, 19, 9, name="|SB|")]
    fields = {"axes": "ZYX", "Overlays": [roi.tobytes() for roi in rois]}
    tifffile.imwrite(path := tmp_path / "a.tif", STACK.astype("u1"), imagej=True, metadata=fields)
    for labelling in (opened(path, path), opened(STACK, path / "overlay")):
        assert (seen(labelling) == 1).sum(axis=(1, 2)).tolist() == [0, 102, 0, 0, 0]


def test_qupaths_classes_holes_and_planes(tmp_path):
    inner = feature([ring(2, 2, 4, 4)], "Tumor", plane={"c": -1, "z": 3, "t": 0})
    outer = feature([ring(0, 0, 10, 10), ring(6, 6, 8, 8)], "Stroma", plane={"z": 3})
    first = saved(tmp_path / "a.geojson", {"type": "FeatureCollection", "features": [inner, outer]})
    second = saved(tmp_path / "b.json", [feature([ring(0, 0, 1, 1)], "Tumor")])
    labelling = opened([STACK, STACK], [first, second], "background")
    expected = np.zeros(STACK.shape)
    expected[3, :10, :10], expected[3, 2:4, 2:4], expected[3, 6:8, 6:8] = 1, 2, 0
    np.testing.assert_array_equal(seen(labelling), expected)
    assert seen(labelling, 1)[0, 0, 0] == 2
    assert class_names(None, labelling, [0, 1, 2]) == {1: "Stroma", 2: "Tumor"}


def test_labels_and_outlines_at_a_level(tmp_path):
    labels = np.zeros((1100, 1100), "u1")
    labels[64:128, 256:384] = 1
    sd.convert(labels, path := tmp_path / "a.zarr", voxel_size=(1, 1))
    outline = saved(tmp_path / "a.geojson", feature([ring(64, 256, 128, 384)]))
    np.testing.assert_array_equal(seen(opened(path, outline, level=2)), labels[::4, ::4])
    np.testing.assert_array_equal(seen(opened(labels[::4, ::4], path)), labels[::4, ::4])
    assert sd.evaluate(labels[::4, ::4], path).f1 == 1
    sd.convert(path, tmp_path / "b.zarr", level=1)
    np.testing.assert_array_equal(
        seen(opened(path, tmp_path / "b.zarr", level=2)), labels[::4, ::4]
    )
    np.testing.assert_array_equal(seen(opened(tmp_path / "b.zarr", path)), labels[::2, ::2])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.geojson",
            '{"type": "Polygon", "coordinates": [[[0, 0], [5',
            "cannot be read as QuPath",
        ),
        ("a.geojson", '{"type": "Polygon"}', "lacks 'coordinates'"),
        ("a.geojson", '{"type": "Point", "coordinates": [NaN, 1]}', "not a pixel"),
        ("a.geojson", '{"type": "Point", "coordinates": [90, 1]}', "1 of the 1 shapes .* outside"),
        ("a.geojson", '{"features": []}', "no outline"),
        ("a.labeling", '{"interval": {"min": [0, 0], "max": [19, 29]}}', "20 × 30"),
        ("a.roi", "Iout", "damaged"),
    ],
)
def test_bad_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(sd.InputError, match=message):
        opened(PLANE, tmp_path / name)


def test_labkit_strokes_train_and_score(tmp_path):
    image = np.random.default_rng(0).normal(size=STACK.shape).astype("f4")
    image[:, :, 15:] += 9
    strokes = {
        name: [[x, y, z] for x in xs for y in range(20) for z in (1, 3)]
        for name, xs in [("cell", (20, 25)), ("background", (4, 9))]
    }
    interval = {"min": [0, 0, 0], "max": [29, 19, 4]}
    path = saved(tmp_path / "a.labeling", {"interval": interval, "labels": strokes})
    bank = sd.gaussian_bank([1], (1, 1, 1), order=1)
    model = sd.train(image, path, bank=bank, classifier="logistic")
    assert (model.class_names, model.background) == ({1: "cell", 2: "background"}, 2)
    sd.segment(image, model, tmp_path / "out.zarr")
    assert sd.evaluate(tmp_path / "out.zarr", path).f1 == 1
    found = np.zeros(STACK.shape, "u1")
    found[1, :, 12:] = 1
    assert sd.evaluate(found, path).f1 == pytest.approx(2 / 3)
    assert (
        sd.evaluate(
            found, path, mask=np.broadcast_to(np.arange(5)[:, None, None] < 2, STACK.shape)
        ).f1
        == 1
    )
    outlines = saved(tmp_path / "a.geojson", feature([ring(0, 12, 20, 30)], plane={"z": 1}))
    assert sd.evaluate(found, outlines).f1 == 1


def test_real_files(data):
    files = data / "formats_field"
    leaf = seen(opened(files / "labkit/leaf.tif", files / "labkit/leaf.tif.labeling"))
    assert ((leaf == 1).sum(), (leaf == 2).sum(), leaf[106, 415]) == (197, 219, 1)
    outline = ImagejRoi.fromfile(files / "roi/freehand.roi").coordinates()[:, ::-1]
    expected = polygon2mask((80, 200), outline - [0.5, 0.5 - 1e-4])  # ImageJ keeps right edges
    np.testing.assert_array_equal(
        seen(opened(np.zeros((80, 200)), files / "roi/freehand.roi")), expected
    )
    strokes = opened(files / "ilastik/5t2d1c.h5", files / "ilastik/pc-oc-133.ilp")
    assert [(seen(strokes) == value).sum() for value in (1, 2)] == [13, 11]


def test_a_drawing_is_a_mask(tmp_path):
    image = np.random.default_rng(0).normal(100, 10, STACK.shape).astype("f4")
    hole = box(4, 6, 6, 9, name="background", position=3)
    roiwrite(tmp_path / "RoiSet.zip", [box(2, 3, 12, 20, name="brain"), hole])
    inside = np.zeros(STACK.shape, bool)
    inside[:, 2:12, 3:20], inside[2, 4:6, 6:9] = True, False
    sd.apply(image, np.negative, tmp_path / "out", halo=0, mask=tmp_path / "RoiSet.zip")
    np.testing.assert_array_equal(sd.open_image(tmp_path / "out"), -image * inside)
    outline = saved(tmp_path / "a.geojson", feature([ring(2, 3, 12, 20)]))
    mask = open_aligned(outline, as_image(PLANE), "mask")
    np.testing.assert_array_equal(mask.read(Region.whole(PLANE.shape))[0], inside[0])
