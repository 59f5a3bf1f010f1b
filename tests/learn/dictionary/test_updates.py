import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import sepdask as sd
from sepdask.cluster.executor import Partitions
from sepdask.learn.dictionary.atoms import first_dictionary, replace_idle
from sepdask.learn.dictionary.learning import METHODS, refine
from sepdask.learn.dictionary.partitions import Coding
from sepdask.learn.dictionary.updates import (
    Products,
    assemble,
    exact_update,
    factors_of,
    summed_update,
)
from sepdask.models.denoising.dictionaries import Codes

SIZES = st.sampled_from([(4, 5), (1, 6), (3, 2, 4), (1, 3, 3)])


def random_dictionary(method, size, rng, counts=(3, 5, 2)):
    if method == "ksvd":
        return sd.Dictionary(rng.standard_normal((12, *size)))
    if method == "rank1":
        return sd.RankOneDictionary([rng.standard_normal((12, n)) for n in size])
    shapes = zip(counts, size, strict=False)
    return sd.KroneckerDictionary([rng.standard_normal(shape) for shape in shapes])


def residuals_of(method, factors, patches, codes, values):
    """By dense algebra, and without scaling the atoms."""
    if method == "kronecker":
        atoms = functools.reduce(np.kron, factors)
    else:
        atoms = np.array([functools.reduce(np.kron, rows) for rows in zip(*factors, strict=True)])
    matrix = sparse.csr_array((values, codes.indices, codes.starts), (len(patches), len(atoms)))
    return patches.reshape(len(patches), -1) - matrix @ atoms


def problem(method, size, n_patches, seed):
    rng = np.random.default_rng(seed)
    dictionary = random_dictionary(method, size, rng)
    patches = rng.standard_normal((n_patches, *size)).astype(np.float32)
    return dictionary, patches, dictionary.code(patches, sparsity=3)


@pytest.mark.parametrize("method", METHODS)
@given(SIZES, st.integers(1, 60), st.integers(0, 1000))
def test_no_exact_update_raises_the_error(method, size, n_patches, seed):
    dictionary, patches, codes = problem(method, size, n_patches, seed)
    residuals = residuals_of(method, factors_of(dictionary), patches, codes, codes.values)
    before = np.square(residuals).sum()
    factors, values = exact_update(dictionary, codes, residuals)
    after = residuals_of(method, factors, patches, codes, values)
    np.testing.assert_allclose(residuals, after, atol=1e-5 * max(np.abs(codes.values).max(), 1))
    assert np.square(after).sum() < before


@pytest.mark.parametrize("method", METHODS)
@given(SIZES, st.integers(1, 60), st.integers(0, 1000))
def test_no_summed_update_raises_the_error(method, size, n_patches, seed):
    dictionary, patches, codes = problem(method, size, n_patches, seed)
    factors = summed_update(dictionary, Products.of(patches, codes, len(dictionary)))
    before, after = (
        np.square(residuals_of(method, f, patches, codes, codes.values)).sum()
        for f in (factors_of(dictionary), factors)
    )
    assert after < before


@pytest.mark.parametrize("method", METHODS)
def test_updating_any_single_atom_lowers_the_error(method):
    dictionary, patches, codes = problem(method, (4, 5), 80, seed=0)
    residuals = residuals_of(method, factors_of(dictionary), patches, codes, codes.values)
    for atom in np.unique(codes.indices):
        own = codes.indices == atom
        starts = np.concatenate([[0], np.cumsum(own)])[codes.starts]
        after = residuals.copy()
        exact_update(dictionary, Codes(starts, codes.indices[own], codes.values[own]), after)
        assert np.square(after).sum() < np.square(residuals).sum()


def test_the_ksvd_update_is_the_leading_singular_pair():
    rng = np.random.default_rng(0)
    patches = rng.standard_normal((50, 12)) + np.outer(rng.normal(0, 2, 50), rng.normal(size=12))
    patches = patches.reshape(50, 3, 4).astype(np.float32)
    dictionary = sd.Dictionary(rng.standard_normal((1, 3, 4)))
    codes = dictionary.code(patches, sparsity=1)
    residuals = residuals_of("ksvd", factors_of(dictionary), patches, codes, codes.values)
    (atoms,), values = exact_update(dictionary, codes, residuals)
    left, singular, right = np.linalg.svd(patches.reshape(50, 12))
    expected = singular[0] * np.outer(left[:, 0], right[0])
    np.testing.assert_allclose(np.outer(values, atoms[0]), expected, atol=1e-2)


@pytest.mark.parametrize("method", METHODS)
def test_unused_and_duplicated_atoms_are_replaced(method):
    factors = factors_of(first_dictionary(method, (4, 4), 16))
    usage = np.full(16, 9)
    if method == "kronecker":
        usage[4:8], usage[12:], factors[0][3] = 0, 1, factors[0][2]
    else:
        usage[1], usage[3] = 0, 1
        for factor in factors:
            factor[3] = factor[2]
    spares = np.array([np.outer(*pair) for pair in np.random.default_rng(0).normal(size=(5, 2, 4))])
    old = assemble(method, (4, 4), factors)
    new = assemble(method, (4, 4), replace_idle(method, factors, usage, spares))
    changed = np.abs(new.atoms - old.atoms).max(axis=(1, 2)) > 1e-5
    np.testing.assert_array_equal(changed, usage < 9)
    if method != "kronecker":
        assert sd.dictionary_similarity(spares[:2], new) == pytest.approx(1)


@pytest.mark.parametrize("update", ["exact", "summed"])
@pytest.mark.parametrize("method", METHODS)
def test_a_known_dictionary_is_recovered(method, update):
    rng = np.random.default_rng(1)
    truth, start = (random_dictionary(method, (7, 8), rng) for _ in range(2))
    picks = rng.integers(len(truth), size=(1500, 2))
    patches = np.einsum("pk,pkyx->pyx", rng.normal(size=picks.shape), truth.atoms[picks])
    parts = np.split(patches.astype(np.float32), 3)
    learned = refine(Partitions(None, parts), Coding(start, 2, None), update=update, iterations=30)
    assert sd.dictionary_similarity(truth, start) < 0.6
    assert sd.dictionary_similarity(truth, learned) > 0.9
