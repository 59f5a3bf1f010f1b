import numpy as np
import pytest

import sepdask as sd
from sepdask.filters.approximation import with_unit_norms


def planted(size, count, rank, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.standard_normal((rank, taps)) for taps in size]
    return sd.SeparableBank(factors, rng.standard_normal((count, rank))).reconstruct()


def float32_error(separable, filters):
    """The error of the sum as the kernel takes it, where components that cancel would show."""
    rebuilt = np.tensordot(separable.weights, separable.basis.reconstruct().filters, axes=1)
    assert rebuilt.dtype == np.float32
    return np.linalg.norm((rebuilt - filters).astype(float)) / np.linalg.norm(filters.astype(float))


@pytest.mark.parametrize("size", [(9,), (7, 8), (5, 6, 7), (3, 4, 4, 5), (1, 7, 7)])
@pytest.mark.parametrize("method", ["td", "comb"])
def test_a_bank_of_rank_k_comes_back_at_rank_k(size, method):
    bank = planted(size, count=12, rank=4)
    separable = sd.approximate(bank, rank=4, method=method)
    assert (separable.rank, separable.size, len(separable)) == (4, size, 12)
    assert separable.error < 0.01
    for factor in separable.factors:
        np.testing.assert_allclose(np.linalg.norm(factor, axis=1), 1, rtol=1e-5)


def test_one_filter_is_approximated_as_well_as_by_its_svd():
    taps = np.random.default_rng(1).standard_normal((9, 9))
    strengths = np.linalg.svd(taps, compute_uv=False)
    best = np.linalg.norm(strengths[3:]) / np.linalg.norm(strengths)
    assert sd.approximate(taps[None], rank=3).error == pytest.approx(best, rel=1e-3)


def test_weights_are_least_squares_and_the_error_is_the_true_one():
    filters = np.random.default_rng(2).standard_normal((10, 6, 7)).astype(np.float32)
    separable = sd.approximate(filters, rank=5)
    lost = filters - separable.reconstruct().filters
    assert separable.error == pytest.approx(float32_error(separable, filters), rel=1e-4)
    overlap = np.einsum("jyx,kyx->jk", lost, separable.basis.reconstruct().filters)
    np.testing.assert_allclose(overlap, 0, atol=1e-4)


def awkward_banks():
    one = planted((5, 5, 5), count=1, rank=2).filters
    # Rank 3, yet the limit of tensors of rank 2 whose components grow without bound.
    border = np.zeros((2, 2, 2), np.float32)
    border[0, 0, 1] = border[0, 1, 0] = border[1, 0, 0] = 1
    return {
        "duplicates": (np.repeat(one, 6, axis=0), 6),
        "some zero": (np.concatenate([one, 0 * one]), 4),
        "constant": (np.ones((3, 7, 7), np.float32), 5),
        "more components than taps": (planted((3, 3), count=20, rank=9).filters, 30),
        "border rank": (border, 2),
        "tiny": (one * np.float32(1e-25), 3),
        "huge": (one * np.float32(1e25), 3),
    }


@pytest.mark.parametrize("name", awkward_banks())
@pytest.mark.parametrize("method", ["td", "comb"])
def test_awkward_banks_stay_accurate_in_float32(name, method):
    filters, rank = awkward_banks()[name]
    separable = sd.approximate(filters, rank=rank, method=method)
    assert separable.rank == rank
    assert float32_error(separable, filters) < 0.05
    assert float32_error(separable, filters) == pytest.approx(separable.error, abs=1e-5)
    assert np.abs(separable.weights).max() < 10 * np.linalg.norm(filters.astype(float))


@pytest.mark.parametrize("method", ["td", "comb"])
def test_a_zero_bank_gives_zero_weights(method):
    separable = sd.approximate(np.zeros((3, 5, 5)), rank=2, method=method)
    assert separable.error == 0
    assert not separable.weights.any()


@pytest.mark.parametrize("method", ["td", "comb"])
def test_the_seed_fixes_the_result(method):
    bank = planted((7, 7), count=9, rank=8)
    first, again, other = (
        sd.approximate(bank, rank=5, method=method, seed=seed) for seed in (3, 3, 4)
    )
    np.testing.assert_array_equal(first.weights, again.weights)
    assert not np.array_equal(first.weights, other.weights)


@pytest.mark.parametrize(("shape", "rank"), [((30, 7, 7), 25), ((9, 3, 3, 3), 16), ((1, 3, 5), 3)])
def test_default_rank(shape, rank):
    assert sd.approximate(np.random.default_rng(0).standard_normal(shape)).rank == rank


@pytest.mark.parametrize(
    "arguments",
    [
        {"rank": 0},
        {"rank": 2.5},
        {"rank": True},
        {"method": "pca"},
        {"seed": -1},
        {"tolerance": 5},
        {"tolerance": 0},
        {"tolerance": "5%"},
        {"tolerance": float("nan")},
        {"rank": 2, "tolerance": 0.1},
        {"rank": 2, "method": "svd"},
        {"basis": np.ones((2, 3, 3))},
        {"basis": sd.SeparableBank([[[1, 2]], [[1, 2, 3]]])},
    ],
)
def test_bad_arguments_are_refused_by_name(arguments):
    with pytest.raises(sd.InputError, match=next(iter(arguments))):
        sd.approximate(np.ones((2, 3, 3)), **arguments)


@pytest.mark.parametrize(
    ("name", "method"),
    [("oof*size_13", "td"), ("oof*scale_5", "td"), ("proto*", "td"), ("oof*size_13", "comb")],
)
def test_published_banks_come_back_within_five_percent(data, name, method):
    factors, weights = (
        np.loadtxt(next((data / "epfl_filters").glob(f"{name}_{part}_*")))
        for part in ("sep", "weigths")
    )
    bank = sd.SeparableBank(np.split(factors.T, 3, axis=1), weights.T).reconstruct()
    separable = sd.approximate(bank, rank=len(weights), method=method)
    assert float32_error(separable, bank.filters) < 0.05


def test_faint_filters_are_not_lost_unnoticed():
    bank = sd.gaussian_bank([0.7, 5], (1, 1, 1), order=1)
    with pytest.warns(sd.SepdaskWarning, match="fainter filters"):
        sd.approximate(bank, tolerance=0.05)
    assert sd.approximate(bank).rank == len(bank)
    even = with_unit_norms(bank)
    lost = sd.approximate(even, rank=8).reconstruct().filters - even.filters
    assert np.linalg.norm(lost.reshape(8, -1), axis=1).max() < 0.1


def test_svd_keeps_each_filters_first_singular_pair():
    filters = np.random.default_rng(0).standard_normal((5, 6, 9))
    left, values, right = np.linalg.svd(filters)
    separable = sd.approximate(filters, method="svd")
    assert (separable.rank, separable.weights) == (5, None)
    expected = values[:, :1, None] * left[:, :, :1] * right[:, :1]
    np.testing.assert_allclose(separable.reconstruct().filters, expected, atol=1e-5)
    assert separable.error == pytest.approx(np.linalg.norm(values[:, 1:]) / np.linalg.norm(values))


@pytest.mark.parametrize("size", [(7,), (4, 5), (3, 4, 5), (2, 3, 1, 4)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_svd_is_exact_on_separable_zero_duplicate_and_constant_filters(size, scale):
    one = planted(size, count=1, rank=1).filters[0]
    filters = np.array([one, one, -one, 0 * one, np.ones(size)]) * scale
    separable = sd.approximate(filters, method="svd")
    np.testing.assert_allclose(separable.reconstruct().filters, filters, atol=1e-5 * scale)
    assert separable.error < 1e-6


@pytest.mark.parametrize("method", ["td", "comb"])
def test_tolerance_gives_the_least_rank(method):
    bank = planted((5, 6), count=3, rank=6)
    found = sd.approximate(bank, tolerance=0.05, method=method)
    assert found.error <= 0.05 < sd.approximate(bank, rank=found.rank - 1, method=method).error
    assert sd.approximate(np.zeros((2, 3, 3)), tolerance=0.05, method=method).rank == 1


def test_a_fixed_basis_is_kept_and_its_weights_are_recovered():
    rng = np.random.default_rng(0)
    scales = np.array([1e-4, 1, 1e4, 0])  # a weak filter is not a weak direction
    factors = [rng.standard_normal((4, 5)) * scales[:, None], rng.standard_normal((4, 6))]
    weights = np.column_stack([rng.standard_normal((7, 3)) / scales[:3], np.zeros(7)])
    basis = sd.SeparableBank(factors)
    refitted = sd.approximate(sd.SeparableBank(factors, weights), basis=basis)
    np.testing.assert_array_equal(np.hstack(refitted.factors), np.hstack(basis.factors))
    np.testing.assert_allclose(refitted.weights, weights, rtol=1e-4, atol=1e-12)
    assert refitted.error < 1e-6
