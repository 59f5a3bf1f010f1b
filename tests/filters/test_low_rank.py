import numpy as np
import pytest
import tensorly
from tensorly.decomposition import parafac

from sepdask.filters.low_rank import outer_products, rank_one_factors, shrink


def test_shrinking_soft_thresholds_singular_values():
    filters = np.random.default_rng(0).standard_normal((4, 7, 5))
    left, values, right = np.linalg.svd(filters, full_matrices=False)
    expected = left * (values - 1.5).clip(0)[:, None] @ right
    np.testing.assert_allclose(shrink(filters, 1.5), expected, atol=1e-9)


def test_shrinking_a_volume_keeps_only_its_strong_separable_term():
    filters = np.zeros((2, 3, 4, 5))
    filters[0, 0, 1, 2], filters[0, 1, 2, 3] = 3, 0.9
    expected = np.zeros_like(filters)
    expected[0, 0, 1, 2] = 2
    np.testing.assert_allclose(shrink(filters, 1), expected, atol=1e-9)


def test_rank_one_factors_are_as_close_as_tensorlys():
    filters = np.random.default_rng(0).standard_normal((5, 4, 5, 6))
    for taps, ours in zip(filters, outer_products(rank_one_factors(filters)), strict=True):
        theirs = tensorly.cp_to_tensor(parafac(taps, 1))
        assert np.linalg.norm(taps - ours) <= np.linalg.norm(taps - theirs) * 1.0001


def test_a_filter_orthogonal_to_its_leading_singular_vectors_is_not_lost():
    filters = np.zeros((1, 2, 2, 2))
    filters[0, 0, 0, 1] = filters[0, 0, 1, 0] = filters[0, 1, 0, 0] = 1
    kept = outer_products(rank_one_factors(filters))
    assert np.linalg.norm(kept) >= 1
    assert np.vdot(kept, filters - kept) == pytest.approx(0, abs=1e-9)
