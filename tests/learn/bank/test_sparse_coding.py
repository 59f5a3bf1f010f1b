import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from sklearn.linear_model import Lasso

from sepdask.learn.bank.preparation import Patch
from sepdask.learn.bank.sparse_coding import CodingStep, Partition, improve


def problem(shape, size, seed, count=3):
    rng = np.random.default_rng(seed)
    filters = rng.standard_normal((count, *size))
    filters = np.stack([taps / np.linalg.norm(taps) for taps in filters]).astype(np.float32)
    valid = rng.random(shape) < 0.9
    return Patch((2 * rng.standard_normal(shape) * valid).astype(np.float32), valid, 1.0), filters


def step(filters, *, search=True, shifts=None):
    shifts = np.zeros((len(filters), filters.ndim - 1), int) if shifts is None else shifts
    return CodingStep(filters, shifts, np.zeros(len(filters), bool), search)


def feature_maps(code, count, shape):
    maps = np.zeros((count, *shape))
    np.add.at(maps, (code.filters, *code.places.T), code.amplitudes)
    return maps


def picture(maps, filters):
    full = sum(signal.fftconvolve(m, f.astype(float)) for m, f in zip(maps, filters, strict=True))
    sides = zip(maps.shape[1:], filters.shape[1:], strict=True)
    return full[tuple(slice(taps // 2, taps // 2 + n) for n, taps in sides)]


def objective(patch, maps, filters):
    residual = patch.valid * (patch.values - picture(maps, filters))
    return np.square(residual).sum() / 2 + np.abs(maps).sum()


flat = st.tuples(*[st.tuples(st.integers(1, 20), st.integers(1, 19))] * 2)
deep = st.tuples(*[st.tuples(st.integers(1, 7), st.integers(1, 5))] * 3)


@given(flat | deep, st.integers(0, 99))
def test_the_sums_are_scipys_objective_and_its_gradient(axes, seed):
    shape, size = zip(*axes, strict=True)
    patch, filters = problem(shape, size, seed)
    coded = improve(improve(Partition.uncoded([patch]), step(filters)), step(filters))
    maps = feature_maps(coded.codes[0], len(filters), shape)
    assert coded.sums.objective == pytest.approx(objective(patch, maps, filters), rel=1e-4)
    np.testing.assert_allclose(coded.sums.usage, [np.square(m).sum() for m in maps], rtol=1e-4)

    # The objective is quadratic in the filters, so a central difference is exact.
    change = np.random.default_rng(seed + 1).standard_normal(filters.shape)
    slope = (
        objective(patch, maps, filters + change) - objective(patch, maps, filters - change)
    ) / 2
    assert -np.sum(coded.sums.descent * change) == pytest.approx(slope, rel=1e-3, abs=1e-2)


@pytest.mark.parametrize(("shape", "size"), [((12, 11), (5, 4)), ((2, 7, 6), (5, 3, 4))])
def test_codes_reach_the_minimum_that_scikit_learn_finds(shape, size):
    patch, filters = problem(shape, size, seed=0)
    impulses = np.eye(len(filters) * patch.values.size).reshape(-1, len(filters), *shape)
    design = np.stack([picture(maps, filters)[patch.valid] for maps in impulses], axis=1)
    lasso = Lasso(1 / len(design), fit_intercept=False, tol=1e-8, max_iter=100_000)
    best = lasso.fit(design, patch.values[patch.valid].astype(float)).coef_

    partition, history = Partition.uncoded([patch]), []
    for _ in range(60):
        partition = improve(partition, step(filters))
        history.append(partition.sums.objective)
    assert np.diff(history).max() < 1e-3
    minimum = objective(patch, best.reshape(-1, *shape), filters)
    assert history[-1] == pytest.approx(minimum, rel=1e-3)


def test_atoms_follow_a_filter_that_is_shifted():
    filters = np.zeros((1, 7, 7), np.float32)
    filters[0, 1:3, 2:4] = 0.5
    values = np.zeros((16, 16), np.float32)
    values[6:8, 8:10] = 10
    coded = improve(Partition.uncoded([Patch(values, values >= 0, 1.0)]), step(filters))
    moved = step(np.roll(filters, (2, -1), (1, 2)), search=False, shifts=np.array([[2, -1]]))
    assert improve(coded, moved).sums.objective == pytest.approx(coded.sums.objective, rel=0.01)
    assert coded.sums.objective < 25  # 200 with no atoms


def test_a_step_can_be_repeated():
    patch, filters = problem((14, 14), (5, 5), seed=1)
    coded = improve(Partition.uncoded([patch]), step(filters))
    first, second = (improve(coded, step(filters)).sums for _ in range(2))
    assert first.objective == second.objective
    np.testing.assert_array_equal(first.descent, second.descent)
