import numpy as np
import pytest
import xarray as xr
import zarr
from scipy.special import softmax
from sklearn import metrics

import sepdask as sd

SHAPE = (9, 20, 24)
RNG = np.random.default_rng(0)
CLASSES = RNG.integers(0, 3, SHAPE)
EACH = softmax(RNG.normal(size=(3, *SHAPE)) + np.moveaxis(np.eye(3)[CLASSES], -1, 0), axis=0)
TRUTH, FOREGROUND = CLASSES == 1, EACH[1].astype(np.float32)
INSIDE = RNG.random(SHAPE) < 0.7


def assert_scores(scores, truth, predicted, probabilities):
    truth, predicted = np.ravel(truth), np.ravel(predicted)
    expected = metrics.precision_recall_fscore_support(truth, predicted, average="binary")[:3]
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx(expected)
    if probabilities is None:
        assert scores.auc is None
    else:
        auc = metrics.roc_auc_score(truth, np.ravel(probabilities))
        assert scores.auc == pytest.approx(auc, abs=1e-5)


@pytest.mark.parametrize(
    ("prediction", "probabilities"),
    [
        (FOREGROUND, FOREGROUND),
        (np.stack([1 - FOREGROUND, FOREGROUND]), FOREGROUND),
        (np.rint(FOREGROUND * 255).astype(np.uint8), np.rint(FOREGROUND * 255)),
        (FOREGROUND >= 0.5, None),
        ((FOREGROUND >= 0.5) * np.int16(7), None),
    ],
)
@pytest.mark.parametrize("value", [1, 255, 255.0])
def test_two_classes_inside_a_mask(client, prediction, probabilities, value):
    scores = sd.evaluate(prediction, TRUTH * value, mask=INSIDE, client=client)
    inside = None if probabilities is None else probabilities[INSIDE]
    assert_scores(scores, TRUTH[INSIDE], FOREGROUND[INSIDE] >= 0.5, inside)
    assert scores.voxels == INSIDE.sum()


def test_a_bare_stack_of_two_planes_against_a_plane_is_classes(client):
    plane = FOREGROUND[0]
    scores = sd.evaluate(np.stack([1 - plane, plane]), TRUTH[0], client=client)
    assert_scores(scores, TRUTH[0], plane > 0.5, plane)


def test_several_classes_keep_their_values(client):
    values = np.array([2, 5, 9])
    named = xr.DataArray(EACH, dims=("class", "z", "y", "x"), coords={"class": values})
    for prediction in (EACH, named, named[::-1]):
        scores = sd.evaluate(prediction, values[CLASSES], client=client)
        assert list(scores.classes) == [5, 9]
        for index in (1, 2):
            chosen = EACH.argmax(axis=0) == index
            assert_scores(scores.classes[values[index]], index == CLASSES, chosen, EACH[index])
        assert scores.f1 == pytest.approx((scores.classes[5].f1 + scores.classes[9].f1) / 2)


def test_one_class_of_several_against_a_mask(client):
    labels = EACH.argmax(axis=0)
    scores = sd.evaluate(labels, TRUTH * 255, label=1, client=client)
    assert_scores(scores, TRUTH, labels == 1, None)


@pytest.mark.parametrize("prediction", [EACH[2], EACH[2] >= 0.5])
def test_a_foreground_stands_for_the_class_that_is_scored(client, prediction):
    probabilities = None if prediction.dtype == bool else prediction
    for truth, label in ((CLASSES, 2), (1 + (CLASSES == 2), None)):
        scores = sd.evaluate(prediction, truth, label=label, client=client)
        assert_scores(scores, CLASSES == 2, EACH[2] >= 0.5, probabilities)


def test_an_empty_prediction_scores_zero(client):
    assert sd.evaluate(np.zeros(SHAPE, np.uint8), TRUTH * 255, client=client).f1 == 0


def test_every_frame_counts(client):
    scores = sd.evaluate(FOREGROUND, TRUTH, axes="tyx", mask=INSIDE[0], client=client)
    inside = FOREGROUND[:, INSIDE[0]]
    assert_scores(scores, TRUTH[:, INSIDE[0]], inside >= 0.5, inside)


@pytest.mark.parametrize("probabilities", ["uint8", "float32", "none"])
def test_an_output_is_scored_as_written(client, make_model, tmp_path, probabilities):
    out = tmp_path / "out.ome.zarr"
    image = np.random.default_rng(1).normal(50, 40, SHAPE).astype(np.float32)
    sd.segment(image, make_model(classes=(1, 2)), out, probabilities=probabilities, client=client)
    labels = out if probabilities == "none" else out / "labels/segmentation"
    written = zarr.open_array(labels / "0")[...] == 2
    assert 0 < written.mean() < 1
    stored = None if probabilities == "none" else zarr.open_array(out / "0")[...]
    for prediction in (out, sd.open_image(out)):
        assert_scores(sd.evaluate(prediction, TRUTH * 255, client=client), TRUTH, written, stored)
    assert_scores(sd.evaluate(labels, TRUTH + 1, client=client), TRUTH, written, None)


def test_worker_processes_give_the_same_scores(client, tmp_path):
    zarr.create_array(tmp_path / "p.zarr", data=FOREGROUND, chunks=(4, 8, 8))
    expected = sd.evaluate(FOREGROUND, TRUTH, client=client)
    assert sd.evaluate(tmp_path / "p.zarr", TRUTH, workers=2) == expected


@pytest.mark.parametrize(
    ("prediction", "truth", "options", "cause"),
    [
        (FOREGROUND, TRUTH[1:], {}, "shape of the truth"),
        (FOREGROUND, TRUTH, {"mask": INSIDE[0]}, "shape of the mask"),
        (FOREGROUND, TRUTH, {"mask": np.zeros(SHAPE)}, "0 everywhere"),
        (FOREGROUND * 3, TRUTH, {}, "from 0 to 1"),
        (np.where(INSIDE, FOREGROUND, np.nan), TRUTH, {}, "nan"),
        (TRUTH, FOREGROUND, {}, "first argument"),
        (TRUTH, np.arange(TRUTH.size).reshape(SHAPE), {}, "too many"),
        (CLASSES, TRUTH * 255, {}, "--label"),
        (FOREGROUND, CLASSES, {}, "--label"),
        (CLASSES, CLASSES, {"label": 4}, "label is 4"),
        (EACH, TRUTH * 255, {}, "3 classes"),
        (TRUTH * 0, TRUTH * 0, {}, "all background"),
    ],
)
def test_refusals_name_the_cause(client, prediction, truth, options, cause):
    with pytest.raises(sd.InputError, match=cause):
        sd.evaluate(prediction, truth, client=client, **options)


def test_a_region_is_scored_as_its_crop():
    prediction, truth, mask = np.random.default_rng(0).random((3, 20, 30))
    found = sd.evaluate(prediction, truth > 0.5, mask=mask > 0.2, region="3:17,5:")
    box = np.s_[3:17, 5:]
    assert found == sd.evaluate(prediction[box], truth[box] > 0.5, mask=mask[box] > 0.2)


def test_numbered_objects_are_not_scored_as_classes():
    objects = np.arange(6, dtype="u1").repeat(4) * np.ones((4, 1), "u1")
    with pytest.raises(sd.InputError, match="number objects"):
        sd.evaluate((objects > 0).astype("u1"), objects)
