import json
from dataclasses import asdict

import numpy as np
import pytest
import zarr
from scipy.ndimage import gaussian_filter
from scipy.special import expit, softmax
from skimage.metrics import variation_of_information
from skimage.morphology import skeletonize
from sklearn import metrics

import sepdask as sd

SHAPE = (9, 20, 24)
RNG = np.random.default_rng(0)
CLASSES = RNG.integers(0, 3, SHAPE)
EACH = softmax(RNG.normal(size=(3, *SHAPE)) + np.moveaxis(np.eye(3)[CLASSES], -1, 0), axis=0)
TRUTH, INSIDE = CLASSES == 1, RNG.random(SHAPE) < 0.7


def assert_partitions(scores, truth, predicted):
    truth, predicted = np.ravel(truth).astype(int), np.ravel(predicted).astype(int)
    information = variation_of_information(truth, predicted).sum()
    assert scores.variation_of_information == pytest.approx(information)
    assert scores.rand_index == pytest.approx(metrics.rand_score(truth, predicted))


def test_partitions_of_all_classes_or_of_one_against_the_rest(client):
    labels = EACH.argmax(axis=0)
    for prediction in (EACH, labels):
        scores = sd.evaluate(prediction, CLASSES, mask=INSIDE, client=client)
        assert_partitions(scores, CLASSES[INSIDE], labels[INSIDE])
        assert scores.best_threshold is None
    assert_partitions(sd.evaluate(EACH, CLASSES, label=1, client=client), TRUTH, labels == 1)


@pytest.mark.parametrize("shift", [-2, 2])  # the bins differ on the two sides of a half
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
def test_the_best_threshold_gives_the_best_f1(client, dtype, shift):
    exact = expit(np.random.default_rng(1).normal(size=SHAPE) + 2 * TRUTH - 1 + shift)
    stored = (np.rint(exact * 255) if dtype is np.uint8 else exact).astype(dtype)
    values = (stored / 255 if dtype is np.uint8 else stored).ravel()
    scores = sd.evaluate(stored, TRUTH, client=client)
    precision, recall, _ = metrics.precision_recall_curve(TRUTH.ravel(), values)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert scores.best_f1 == pytest.approx(best, abs=3e-4)
    expected = metrics.average_precision_score(TRUTH.ravel(), values)
    assert scores.pr_auc == pytest.approx(expected, abs=1e-4)
    cut = sd.evaluate(stored, TRUTH, threshold=scores.best_threshold, client=client)
    chosen = values >= scores.best_threshold
    assert cut.f1 == scores.best_f1 == pytest.approx(metrics.f1_score(TRUTH.ravel(), chosen))
    assert_partitions(cut, TRUTH, chosen)
    assert len(json.dumps(asdict(scores))) < 1000


def test_a_threshold_cuts_the_class_that_is_named(client):
    scores = sd.evaluate(EACH, CLASSES, label=2, threshold=0.2, client=client)
    assert_partitions(scores, CLASSES == 2, EACH[2] >= 0.2)


def test_a_threshold_replaces_an_outputs_labels(client, make_model, tmp_path):
    out = tmp_path / "out.ome.zarr"
    sd.segment(CLASSES * np.float32(50), make_model(classes=(1, 2)), out, client=client)
    stored = zarr.open_array(out / "0")[...] / 255
    cut = np.quantile(stored, 0.8)
    assert_partitions(sd.evaluate(out, TRUTH, threshold=cut, client=client), TRUTH, stored >= cut)


@pytest.mark.parametrize(
    ("prediction", "truth", "threshold", "cause"),
    [
        (EACH[1], TRUTH, 128, "from 0 to 1"),
        (EACH[1], TRUTH, np.nan, "from 0 to 1"),
        (TRUTH, TRUTH, 0.5, "no probabilities"),
        (TRUTH.astype(np.uint8), TRUTH, 0.5, "no probabilities"),
        (EACH, CLASSES, 0.5, "--label"),
    ],
)
def test_thresholds_that_are_refused(client, prediction, truth, threshold, cause):
    with pytest.raises(sd.InputError, match=cause):
        sd.evaluate(prediction, truth, threshold=threshold, client=client)


def whole_cl_dice(found, actual):
    precision, sensitivity = actual[skeletonize(found)].mean(), found[skeletonize(actual)].mean()
    return 2 * precision * sensitivity / (precision + sensitivity)


@pytest.mark.parametrize("shape", [(150, 170), (12, 90, 100)])
def test_cl_dice_in_blocks_equals_that_of_the_whole(client, monkeypatch, shape):
    monkeypatch.setattr("sepdask.jobs.evaluate.connectivity._BLOCK_SIDE", {2: 50, 3: 50})
    rng = np.random.default_rng(2)
    signal, noise = (gaussian_filter(rng.normal(size=shape), 2) for _ in range(2))
    truth = signal > signal.std()
    probability = expit((signal + 0.5 * noise) / signal.std() - 1)
    inside = np.broadcast_to(np.arange(shape[-1]) > 15, shape)
    for prediction, threshold in ((probability, 0.6), ((probability >= 0.6) * 7, None)):
        scores = sd.evaluate(
            prediction, truth * 255, mask=inside, threshold=threshold, cl_dice=True, client=client
        )
        expected = whole_cl_dice((probability >= 0.6) & inside, truth & inside)
        assert scores.cl_dice == pytest.approx(expected)


def test_cl_dice_of_each_class(client):
    values = np.array([2, 5, 9])
    scores = sd.evaluate(EACH, values[CLASSES], cl_dice=True, client=client)
    for index in (1, 2):
        expected = whole_cl_dice(EACH.argmax(axis=0) == index, index == CLASSES)
        assert scores.classes[values[index]].cl_dice == pytest.approx(expected)


def test_cl_dice_warns_of_structures_thicker_than_the_halo(client, monkeypatch):
    monkeypatch.setattr("sepdask.jobs.evaluate.connectivity._BLOCK_SIDE", {2: 50})
    slab = np.pad(np.ones((40, 80), bool), 5)
    with pytest.warns(sd.SepdaskWarning, match="thick"):
        sd.evaluate(slab, slab, cl_dice=True, client=client)


def test_a_mask_that_thinning_erases_has_no_cl_dice(client, monkeypatch):
    monkeypatch.setattr("sepdask.jobs.evaluate.connectivity.skeletonize", np.zeros_like)
    with pytest.warns(sd.SepdaskWarning, match="no skeleton"):
        assert sd.evaluate(TRUTH, TRUTH, cl_dice=True, client=client).cl_dice is None


def test_the_papers_human_observer_on_drive(client, data, monkeypatch):
    monkeypatch.undo()
    folders = [sorted((data / "drive/test" / f"{n}_manual").iterdir()) for n in ("2nd", "1st")]
    scores = [sd.evaluate(*pair, client=client) for pair in zip(*folders, strict=True)]
    row = np.mean([(s.f1, s.variation_of_information, s.rand_index) for s in scores], axis=0)
    assert row == pytest.approx([0.788, 0.380, 0.930], abs=5e-4)
