from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaozarrs
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

import sepdask as sd
from sepdask.cli import main

LABELS = "labels/segmentation/0"
RNG = np.random.default_rng(0)
IMAGE = RNG.normal(50, 40, (2, 40, 44)).astype(np.float32)
MASKED = {"axes": "tyx", "mask": RNG.random(IMAGE.shape) > 0.2}


def read(out, path="0"):
    return zarr.open_array(out / path, mode="r")[...]


@pytest.mark.parametrize("classes", [(0, 1), (1, 2), (0, 1, 2), (3, 5, 300)])
def test_float_probabilities_give_exactly_a_fresh_run(make_model, tmp_path, classes):
    model, cut = make_model("yx", classes=classes), 0.62
    options = MASKED | {"probabilities": "float32", "uncertainty": True, "region": "3:,5:40"}
    first = sd.segment(IMAGE, model, tmp_path / "first", **options).output
    fresh = sd.segment(IMAGE, replace(model, threshold=cut), tmp_path / "fresh", **options).output
    again = sd.threshold(first, cut, tmp_path / "again", block=32).output
    for path in ("0", LABELS):
        assert read(again, path).tobytes() == read(fresh, path).tobytes()
        assert (read(again, path) != read(first, path)).any()
    ours, theirs = (zarr.open_group(out, mode="r").attrs for out in (again, fresh))
    assert ours["ome"] == theirs["ome"]
    assert ours["sepdask"]["region"] == theirs["sepdask"]["region"]


def test_bytes_differ_only_where_rounding_crosses_the_threshold(make_model, tmp_path):
    model, cut = make_model("yx", classes=(0, 1, 2)), 0.7
    first = sd.segment(IMAGE, model, tmp_path / "first", **MASKED).output
    fresh = sd.segment(IMAGE, model, tmp_path / "fresh", threshold=cut, **MASKED).output
    flags = ["--threshold", str(cut), "--labels-only", "--out", str(tmp_path / "again")]
    with pytest.raises(SystemExit, match="0"):
        main(["threshold", str(first), *flags])
    objects = 1 - model.predict_proba(IMAGE, axes="tyx")[0]
    np.testing.assert_array_equal(read(fresh, LABELS) > 0, (objects >= cut) & MASKED["mask"])
    differs = read(tmp_path / "again") != read(fresh, LABELS)
    assert not (differs & (np.abs(objects - cut) > 1 / 510)).any()
    with pytest.raises(sd.InputError, match="threshold was"):
        sd.segment(IMAGE, model, fresh, threshold=0.6, **MASKED)
    for unfit in (tmp_path / "again", first / "labels/segmentation"):
        with pytest.raises(sd.InputError, match="not an output of segment or apply"):
            sd.threshold(unfit, cut, tmp_path / "no")
    for value in (0, 128, "0.5", True, np.nan):
        with pytest.raises(sd.InputError, match="must be a probability"):
            sd.threshold(first, value, tmp_path / "no")
    assert sd.threshold(first, cut, tmp_path / "no", dry_run=True).shape == IMAGE.shape[1:]
    assert not (tmp_path / "no").exists()


def test_a_viewer_gets_names_and_an_uncertainty_that_peaks_at_the_threshold(make_model, tmp_path):
    model = replace(make_model("yx"), class_names={1: "nucleus"})
    options = MASKED | {"threshold": 0.4, "uncertainty": True}
    out = sd.segment(IMAGE, model, tmp_path / "out.zarr", **options).output
    stored = read(out) / 255
    expected = np.interp(stored[:, 0], [0, 0.4, 1], [0, 1, 0])
    np.testing.assert_allclose(stored[:, 1], expected, atol=1.01 / 510)
    assert not stored[:, 1][~MASKED["mask"]].any()
    yaozarrs.validate_zarr_store(str(out))
    image, _, labels = Reader(parse_url(str(out)))()
    assert image.metadata["channel_names"] == ["nucleus", "uncertainty"]
    assert labels.metadata["properties"][1]["name"] == "nucleus"
    with pytest.raises(sd.InputError, match="cannot be 'none'"):
        sd.segment(IMAGE, model, tmp_path / "no", probabilities="none", **options)


def test_a_tie_between_objects_is_uncertain(make_model):
    decision = make_model(classes=(0, 1, 2)).decision
    voxels = [[0, 0.5, 0.5], [0, 1, 0], [1, 0, 0], [0.5, 0.5, 0], [0, 0.8, 0.2], [0, 0, 0]]
    found = decision.with_uncertainty(np.float32(voxels).T[:, None])[-1, 0]
    np.testing.assert_allclose(found, [1, 0, 0, 1, 0.25, 0])


def test_a_stored_preview_can_still_be_cut_and_scored(tmp_path):
    stored = Path(__file__).parents[2] / "fixtures/preview_v1.ome.zarr"
    out = sd.threshold(stored, 0.9, tmp_path / "out").output
    truth = np.zeros((16, 16), bool)
    truth[4:10, 8:] = read(stored)[0] >= 230
    scores = sd.evaluate(out, truth)
    assert (scores.f1, scores.voxels) == (1, 48)
    channels = zarr.open_group(out, mode="r").attrs["ome"]["omero"]["channels"]
    assert [channel["label"] for channel in channels] == ["spot", "uncertainty"]


@pytest.mark.parametrize("n_classes", [1, 2, 3])
def test_probabilities_from_apply_are_thresholded(tmp_path, n_classes):
    image = np.random.default_rng(0).random((20, 24), np.float32)

    def function(x):
        return [x, np.stack([1 - x, x]), np.stack([1 - x, x / 4, 3 * x / 4])][n_classes - 1]

    sd.apply(image, function, tmp_path / "p", halo=0)
    out = sd.threshold(tmp_path / "p", 0.3, tmp_path / "out").output
    np.testing.assert_array_equal(read(out, LABELS), (image >= 0.3) * max(n_classes - 1, 1))
