from dataclasses import replace

import numpy as np
import pytest
import yaozarrs
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.io.output.formats import ome_attributes

IMAGE = ndimage.gaussian_filter(np.random.default_rng(0).normal(50, 200, (24, 600)), 2)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connect() as client, client.as_current():
        yield client


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def segmented(tmp_path_factory, make_model):
    path = tmp_path_factory.mktemp("segmented") / "seg"
    model = make_model("yx", classes=(2, 5, 7))
    sd.segment(IMAGE, replace(model, class_names={5: "axon"}), path)
    return path


def ome(path):
    return ome_attributes(zarr.open_group(path, mode="r").attrs)


@pytest.mark.parametrize(
    "options",
    [{}, {"ome_version": "0.4"}, {"region": "3:20,50:590"}, {"level": 1}, {"channel": [2, 0]}],
)
def test_a_segmentation_keeps_its_labels_and_colours(segmented, options):
    sd.convert(segmented, "copy", **options)
    place = {key: options[key] for key in options.keys() & {"region", "level"}}
    box = np.s_[3:20, 50:590] if "region" in options else ...
    expected = sd.open_image(segmented / "labels/segmentation", level=options.get("level"))[box]
    found = sd.open_image("copy/labels/segmentation")
    assert found.equals(expected)
    colours = [channel["color"] for channel in ome(segmented)["omero"]["channels"]]
    kept = [channel["color"] for channel in ome("copy")["omero"]["channels"]]
    assert kept == [colours[i] for i in options.get("channel", range(3))]
    assert ome("copy/labels/segmentation")["image-label"]["properties"][0]["name"] == "axon"
    yaozarrs.validate_zarr_store("copy")
    assert sd.verify("copy")
    labels = "copy"
    if "channel" in options:
        with pytest.raises(sd.InputError, match="must have one"):
            sd.label_objects("copy", "a")
        labels = "copy/labels/segmentation"
    count = sd.label_objects(segmented, "b", **place).objects
    assert sd.label_objects(labels, "a").objects == count > 0


def test_coarser_levels_of_labels_invent_no_class(segmented):
    sd.convert(segmented, "copy")
    sd.convert(segmented / "labels/segmentation", "alone")
    expected = sd.open_image(segmented / "labels/segmentation", level=1)
    for path in ("copy/labels/segmentation", "alone"):
        np.testing.assert_array_equal(sd.open_image(path, level=1), expected)


def test_label_images_are_copied_through_staging_too(segmented, monkeypatch):
    monkeypatch.setattr("sepdask.jobs.convert.staging._direct_block", lambda *_: None)
    assert sd.convert(segmented, "copy", dry_run=True).core_hours > 0
    sd.convert(segmented, "copy")
    labels = [sd.open_image(f"{path}/labels/segmentation") for path in ("copy", segmented)]
    np.testing.assert_array_equal(*labels)


def test_coarser_labels_are_stretched_and_unfit_ones_are_reported():
    cells = np.arange(12 * 300, dtype="u2").reshape(12, 300) // 20
    sd.convert(IMAGE, "image")
    zarr.create_group("image/labels").attrs["ome"] = {"labels": ["cells", "other"]}
    for name, values in {"cells": cells, "other": np.ones((30, 7), "u1")}.items():
        group = zarr.create_group(f"image/labels/{name}")
        group.create_array("0", data=values)
        axes = [{"name": axis, "type": "space"} for axis in "yx"]
        group.attrs["ome"] = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    with pytest.warns(sd.SepdaskWarning, match="'other'.*not copied"):
        sd.convert("image", "copy")
    np.testing.assert_array_equal(
        sd.open_image("copy/labels/cells"), cells.repeat(2, 0).repeat(2, 1)
    )


def test_real_labels_are_taken_from_the_level_that_fits(data):
    image = data / "formats/ome_zarr_v05/6001240_labels_v0.5.zarr"
    sd.convert(image, "copy", channel=1)
    expected = sd.open_image(image / "labels/0", level=2)
    np.testing.assert_array_equal(sd.open_image("copy/labels/0"), expected)
    colour = ome(image)["omero"]["channels"][1]["color"]
    assert ome("copy")["omero"]["channels"][0]["color"] == colour
    with pytest.raises(sd.InputError, match="copy/labels/0"):
        sd.label_objects("copy", "out")
