from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

import sepdask as sd
from sepdask.models.classifiers.forest import Trees

FIXTURES = Path(__file__).parents[2] / "fixtures/files_v1"


def exported(forest):
    columns = range(forest.n_classes_)
    return Trees.joined([Trees.from_sklearn(tree.tree_, columns) for tree in forest.estimators_])


@settings(max_examples=15)
@given(
    n_features=st.sampled_from([1, 4, 300]),
    n_classes=st.integers(2, 4),
    depth=st.sampled_from([1, 2, 4, None]),
    scale=st.sampled_from([1e-3, 1, 1e6]),
)
def test_predictions_equal_scikit_learn_even_on_the_thresholds(n_features, n_classes, depth, scale):
    rng = np.random.default_rng(0)
    features = (scale * rng.standard_normal((400, n_features))).astype(np.float32)
    forest = RandomForestClassifier(4, max_depth=depth, random_state=0)
    forest.fit(features, rng.integers(n_classes, size=400))
    cuts = np.concatenate([t.tree_.threshold for t in forest.estimators_]).astype(np.float32)
    beside = np.concatenate([cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf)])
    queries = np.vstack([features, rng.choice(beside, (3000, n_features))])
    ours = exported(forest).predict(queries.T)
    np.testing.assert_allclose(ours.T, forest.predict_proba(queries), atol=1e-7)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("child", 0, "leads back"),
        ("child", 10**6, "leads back"),
        ("child", -2, "leads back"),
        ("feature", -1, "features"),
        ("feature", 900, "does not have"),
        ("sizes", 1, "fit their arrays"),
        ("threshold", np.nan, "NaN"),
        ("values", 2, "probabilities"),
    ],
)
def test_trees_that_could_loop_or_stray_are_refused(field, value, cause):
    forest = sd.load(FIXTURES / "forest.model").classifier
    array = getattr(forest.trees, field).copy()
    array[0] = value
    with pytest.raises(sd.InputError, match=cause):
        replace(forest, trees=replace(forest.trees, **{field: array}))


def test_a_version_1_forest_gives_the_same_bits():
    image = (np.arange(6 * 7).reshape(6, 7) * 37 % 101).astype(np.uint8)
    probabilities = sd.load(FIXTURES / "forest.model").predict_proba(image)
    np.testing.assert_array_equal(probabilities, np.load(FIXTURES / "forest_expected.npy"))
