"""Forests, scikit-learn's classifiers, and non-separable banks."""

import numpy as np
import pytest
import scipy.ndimage as ndi
import zarr
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import f1_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import sepdask as sd
from sepdask.geometry import Region
from sepdask.kernels.separable.program import Layer
from sepdask.models.features import Features, Normalisation

_SMOOTH = np.exp(-(np.arange(-3, 4) ** 2) / np.array([[0.5], [3.0], [20.0]]))
BANK = sd.SeparableBank([_SMOOTH, _SMOOTH])
VALUES = np.array([5, 9, 2], np.uint8)


def blobs(seed, shape=(80, 80), level=1.2):
    rng = np.random.default_rng(seed)
    field = ndi.gaussian_filter(rng.standard_normal(shape), 3)
    labels = np.select([field > level * field.std(), field < -level * field.std()], [1, 2])
    return 100 * np.choose(labels, [0, 1, -1]) + rng.normal(0, 40, shape), labels


def segmented(image, model, out, **options):
    sd.segment(image, model, out, probabilities="float32", **options)
    return zarr.open(out / "0")[...], zarr.open(out / "labels/segmentation/0")[...]


def test_a_forest_does_not_depend_on_workers_blocks_or_masks(tmp_path):
    (image, labels), (other, truth) = blobs(0), blobs(1)
    model = sd.train(image, labels == 1, bank=BANK, classifier="forest")
    sd.train(image, labels == 1, bank=BANK, classifier="forest", workers=2).save(tmp_path / "m")
    assert sd.load(tmp_path / "m").fingerprint() == model.fingerprint()
    mask = np.indices(other.shape).sum(axis=0) % 7 > 0
    scores, found = segmented(other, tmp_path / "m", tmp_path / "out", block=32, mask=mask)
    np.testing.assert_array_equal(scores[0], model.predict_proba(other)[1] * mask)
    assert f1_score(truth[mask] == 1, found[mask]) > 0.88


def test_a_forest_finds_a_rare_class():
    (image, labels), (other, truth) = (blobs(seed, (300, 300), level=2.3) for seed in (0, 1))
    assert (labels == 1).mean() < 0.02
    model = sd.train(image, labels == 1, bank=BANK, classifier="forest", samples=3000)
    found = model.predict_proba(other)[1] >= model.threshold
    assert f1_score((truth == 1).ravel(), found.ravel()) > 0.83


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("estimator", "can_be_saved"),
    [
        (RandomForestClassifier(10), True),
        (LogisticRegression(), True),
        (MLPClassifier((8,), learning_rate_init=0.02, tol=1e-2), True),
        (HistGradientBoostingClassifier(max_iter=20), False),
        (QuadraticDiscriminantAnalysis(), False),
        (make_pipeline(StandardScaler(), LinearSVC()), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learn_classifiers(tmp_path, estimator, can_be_saved, n_classes):
    (image, labels), (other, truth) = blobs(0), blobs(1)
    values = VALUES if n_classes == 3 else VALUES[[0, 2, 0]]
    model = sd.train(image, values[labels], bank=BANK, classifier=estimator, background=5)
    assert not hasattr(estimator, "classes_")
    _, found = segmented(other, model, tmp_path / "out", block=32)
    assert f1_score(values[truth].ravel(), found.ravel(), average="macro") > 0.85
    assert sd.segment(other, model, tmp_path / "out", probabilities="float32").voxels == 0
    if can_be_saved:
        model.save(tmp_path / "model")
        assert sd.load(tmp_path / "model").fingerprint() == model.fingerprint()
    else:
        with pytest.raises(sd.InputError, match=r"cannot be saved.*pickle"):
            model.save(tmp_path / "model")
        assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    "wrong", [LinearRegression(), MLPClassifier(alpha=-1), RandomForestClassifier, 3]
)
def test_what_is_not_a_classifier_is_refused(wrong):
    image, labels = blobs(0)
    with pytest.raises(sd.InputError, match=r"scikit-learn classifier|cannot be fitted"):
        sd.train(image, labels == 1, bank=BANK, classifier=wrong)


@pytest.mark.parametrize("size", [(4, 5), (3, 2, 5)])
def test_shortcuts_for_non_separable_banks_equal_scipy(size):
    rng, shape = np.random.default_rng(0), (9, 140, 21)[-len(size) :]
    data, filters = rng.random((2, *shape)), rng.standard_normal((2, 6, *size))
    features = Features(Normalisation([0, 0], [1, 1]), tuple(map(sd.FilterBank, filters)))
    expected = np.array([ndi.convolve(data[c], f) for c in (0, 1) for f in filters[c]])
    keep = rng.random(shape) < 0.3
    some = features.at(data, Region.whole(shape), keep)
    np.testing.assert_allclose(some, expected[:, keep].T, atol=1e-4)
    layer = Layer(rng.standard_normal((12, 2)).astype("f4"), np.ones(2, "f4"), rectify=True)
    mixed = np.maximum(np.tensordot(layer.weights.T, expected, 1) + 1, 0)
    for tile, values in features.sweep(data, Region.whole(shape), layers=[layer]):
        np.testing.assert_allclose(values, mixed[:, *tile.slices], atol=1e-4)


def test_progress_tells_the_two_samples_apart(capsys):
    image, labels = blobs(0)
    sd.train(image, labels == 1, bank=BANK, classifier="logistic", progress=True)
    ended = [line.split(":")[0] for line in capsys.readouterr().err.splitlines() if "took" in line]
    assert "Computing features of a second sample" in ended
    assert len(ended) == len(set(ended))
