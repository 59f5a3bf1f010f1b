import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from sepdask.jobs.evaluate.metrics import Histogram, area_under_roc, probability_bins


def auc_in_parts(truth, probabilities, parts):
    bins = probability_bins(probabilities)
    return area_under_roc(
        *(
            Histogram.merged(map(Histogram.of, np.array_split(bins[chosen], parts)))
            for chosen in (truth, ~truth)
        )
    )


@given(
    seed=st.integers(0, 99),
    sharpness=st.sampled_from([0.05, 1, 10, 100]),
    parts=st.integers(1, 5),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
)
def test_auc_equals_scikit_learn(seed, sharpness, parts, dtype):
    rng = np.random.default_rng(seed)
    truth = rng.random(5000) < 0.2
    probabilities = expit(sharpness * (rng.normal(size=5000) + truth - 0.5)).astype(dtype)
    expected = roc_auc_score(truth, probabilities.astype(float))
    assert auc_in_parts(truth, probabilities, parts) == pytest.approx(expected, abs=2e-5)
    levels = np.rint(probabilities * 255).astype(np.uint8)
    assert auc_in_parts(truth, levels, parts) == pytest.approx(
        roc_auc_score(truth, levels), abs=1e-12
    )


def test_auc_of_a_petavoxel_does_not_overflow():
    many = np.array([10**15, 10**15])
    assert (
        area_under_roc(Histogram(np.array([1, 2]), many), Histogram(np.array([0, 1]), many))
        == 0.875
    )


def test_auc_needs_both_classes():
    assert area_under_roc(Histogram(), Histogram.of(np.arange(3))) is None
