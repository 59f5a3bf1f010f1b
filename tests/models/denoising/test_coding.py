import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.linear_model import orthogonal_mp

import sepdask as sd
from sepdask.kernels.sparse.factors import transposed
from sepdask.kernels.sparse.pursuit import Responses
from sepdask.models.denoising import coding, dictionaries

METHODS = ["ksvd", "rank1", "kronecker"]


@pytest.fixture(params=["gram", "factored"])
def path(request, monkeypatch):
    if request.param == "factored":
        monkeypatch.setattr(dictionaries, "GRAM_ATOMS", 0)


def as_responses(products):
    """Mixed, shifted and shuffled, so that every part of the recombination counts."""
    products, rng = np.asarray(products, float), np.random.default_rng(0)
    (n, n_atoms), order = products.shape, rng.permutation(len(products))
    weights, means, sums = np.roll(np.eye(n_atoms), 1, 0) / 2, rng.random(n), np.ones(n_atoms) / 8
    values = np.empty((n_atoms, n), np.float32)
    values[:, order] = 4 * weights @ (products + np.outer(means, sums)).T
    return Responses(values, order, transposed(weights.T), means, sums)


def random_dictionary(method, size, counts, rng):
    if method == "ksvd":
        return sd.Dictionary(rng.standard_normal((np.prod(counts), *size)))
    if method == "rank1":
        return sd.RankOneDictionary([rng.standard_normal((np.prod(counts), n)) for n in size])
    return sd.KroneckerDictionary([rng.standard_normal(s) for s in zip(counts, size, strict=True)])


def cosine_dictionary():
    cosines = np.cos(np.outer(np.arange(16), np.arange(8)) * np.pi / 16)
    return sd.KroneckerDictionary([cosines, cosines])


def weights_of(codes, dictionary):
    shape = (len(codes), len(dictionary))
    return csr_array((codes.values, codes.indices, codes.starts), shape).toarray()


def flat(array):
    return array.reshape(len(array), -1).astype(float)


def energies(array):
    return (flat(array) ** 2).sum(axis=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("size", "counts"),
    [((8, 8), (16, 16)), ((5, 3), (3, 270)), ((70, 2), (66, 3)), ((3, 5, 6), (5, 6, 9))],
)
@pytest.mark.parametrize("by_error", [False, True])
def test_codes_match_scikit_learn(path, method, size, counts, by_error):
    rng = np.random.default_rng(0)
    dictionary = random_dictionary(method, size, counts, rng)
    patches = rng.standard_normal((37, *size)).astype(np.float32)
    patches *= np.sqrt(rng.uniform(1, 1.3, 37) / energies(patches)).reshape(-1, *[1] * len(size))
    ours = {"error": 0.85} if by_error else {"sparsity": 6}
    theirs = {"tol": 0.85} if by_error else {"n_nonzero_coefs": 6}
    atoms = flat(dictionary.atoms)
    expected = orthogonal_mp(atoms.T, flat(patches).T, **theirs).T
    codes = dictionary.code(patches, **ours)
    np.testing.assert_allclose(weights_of(codes, dictionary), expected, atol=2e-5)
    np.testing.assert_allclose(flat(dictionary.decode(codes)), expected @ atoms, atol=2e-6)
    products = flat(patches) @ atoms.T
    for known in {}, {"responses": as_responses(products)}:
        arguments = {"error": None} | known | ours
        result = dictionary.coder().approximate(patches, **arguments)
        np.testing.assert_allclose(flat(result), expected @ atoms, atol=2e-6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    method=st.sampled_from(METHODS),
    axes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 7)), min_size=2, max_size=3),
    gram_atoms=st.sampled_from([0, 2048]),
    seed=st.integers(0, 99),
)
def test_error_0_gives_the_least_squares_fit(method, axes, gram_atoms, seed):
    rng, (size, counts) = np.random.default_rng(seed), zip(*axes, strict=True)
    dictionary = random_dictionary(method, size, counts, rng)
    patches, atoms = rng.standard_normal((5, *size)), flat(dictionary.atoms)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dictionaries, "GRAM_ATOMS", gram_atoms)
        left = energies(patches - dictionary.decode(dictionary.code(patches, error=0)))
    # Directions that the atoms barely span may be left out.
    projector = np.linalg.pinv(atoms, rcond=1e-2) @ atoms
    least = energies(flat(patches) - flat(patches) @ projector)
    assert (left <= least + 1e-4 * energies(patches)).all()


def test_the_first_stop_reached_applies(path):
    dictionary, rng = cosine_dictionary(), np.random.default_rng(0)
    patches = rng.standard_normal((200, 8, 8)) * rng.uniform(0, 2, (200, 1, 1))
    unlimited = np.diff(dictionary.code(patches, error=30).starts)
    counts = np.diff(dictionary.code(patches, error=30, sparsity=5).starts)
    assert unlimited.min() == 0 and unlimited.max() > 5
    np.testing.assert_array_equal(counts, np.minimum(unlimited, 5))
    np.testing.assert_array_equal(counts == 0, energies(patches) <= 30)


def test_faint_noise_on_a_bright_patch_stops_at_the_right_error(path):
    dictionary, rng = cosine_dictionary(), np.random.default_rng(0)
    patches = np.round(60_000 + rng.normal(0, 3, (200, 8, 8)))
    left = energies(patches - dictionary.coder().approximate(patches, error=300))
    assert left.min() > 200 and left.max() < 301


def test_duplicate_and_dependent_atoms_are_not_chosen_twice(path):
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((3, 16))
    atoms = np.vstack([basis, basis, -basis, rng.standard_normal((20, 3)) @ basis])
    dictionary, patches = sd.Dictionary(atoms.reshape(-1, 4, 4)), rng.standard_normal((50, 4, 4))
    codes = dictionary.code(patches, sparsity=10)
    assert np.diff(codes.starts).max() == 3
    expected = flat(patches) @ np.linalg.pinv(basis) @ basis
    np.testing.assert_allclose(flat(dictionary.decode(codes)), expected, atol=1e-4)


def test_nearly_equal_atoms_give_codes_that_mean_what_they_should(path):
    rng = np.random.default_rng(0)
    bumps = np.exp(-(((np.arange(8) - np.linspace(0, 7, 20)[:, None]) / 3) ** 2))
    dictionary, patches = sd.KroneckerDictionary([bumps, bumps]), rng.standard_normal((200, 8, 8))
    decoded = dictionary.decode(dictionary.code(patches, error=0))
    direct = dictionary.coder().approximate(patches, error=0)
    assert (energies(decoded - direct) < 1e-3 * energies(patches)).all()
    few = dictionary.coder().approximate(patches, error=0, sparsity=10)
    assert (energies(patches - decoded) < energies(patches - few)).all()


def test_zero_exact_and_absent_patches(path):
    dictionary = cosine_dictionary()
    patches = np.stack([np.zeros((8, 8)), 7 * dictionary.atoms[37], np.full((8, 8), 255)])
    codes = dictionary.code(patches, error=0)
    assert (codes.starts.tolist(), codes.indices.tolist()) == ([0, 0, 1, 2], [37, 0])
    np.testing.assert_allclose(codes.values, [7, 8 * 255], rtol=1e-6)
    assert dictionary.decode(dictionary.code(patches[:0], error=0)).shape == (0, 8, 8)
    assert dictionary.coder().approximate(patches[:0], error=0).shape == (0, 8, 8)


@pytest.mark.parametrize("method", METHODS)
def test_a_patch_has_the_same_bits_in_any_batch_thread_or_copy(path, method, monkeypatch):
    rng = np.random.default_rng(0)
    dictionary = random_dictionary(method, (3, 4, 5), (4, 5, 6), rng)
    patches = rng.standard_normal((101, 3, 4, 5)) * rng.uniform(0, 2, (101, 1, 1, 1))
    coder = dictionary.coder()
    whole, codes = coder.approximate(patches, error=20), coder.code(patches, error=20)
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda patch: coder.approximate(patch[None], error=20), patches))
    np.testing.assert_array_equal(np.concatenate(alone), whole)
    for other in copy.deepcopy(dictionary.coder()), pickle.loads(pickle.dumps(dictionary.coder())):
        np.testing.assert_array_equal(other.approximate(patches[::-1], error=20)[::-1], whole)
    monkeypatch.setattr(coding, "_ENTRIES", 7 * 60)
    np.testing.assert_equal(vars(coder.code(patches, error=20)), vars(codes))


def test_given_correlations_are_what_chooses_the_atom():
    coder = sd.Dictionary(np.eye(4).reshape(4, 2, 2)).coder()
    given = as_responses([[0, 0, 2, 0]])
    result = coder.approximate([[[4, 3], [2, 1]]], error=0, sparsity=1, responses=given)
    assert result.tolist() == [[[0, 0], [2, 0]]]


@pytest.mark.parametrize(("method", "counts"), [("rank1", (128, 128)), ("kronecker", (4096, 4096))])
def test_large_dictionaries_are_never_written_out(method, counts):
    dictionary = random_dictionary(method, (32, 32), counts, np.random.default_rng(0))
    chosen = [len(dictionary) - 1, 12345]
    patches = dictionary.decode(coding.Codes(np.array([0, 2]), np.array(chosen), np.array([9, 1])))
    cosine_dictionary().code(np.ones((1, 8, 8)), sparsity=1)  # compiling takes memory too
    tracemalloc.start()
    codes = dictionary.code(patches, sparsity=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert codes.indices.tolist() == chosen
    assert peak < 3 * sum(factor.nbytes for factor in dictionary.factors)


@pytest.mark.parametrize(
    ("patches", "arguments", "cause"),
    [
        (np.ones((2, 8, 8)), {"error": None}, "Give sparsity, error or both"),
        (np.ones((2, 8, 8)), {"error": -1}, "error is -1"),
        (np.ones((2, 8, 8)), {"error": np.nan}, "error is nan"),
        (np.ones((2, 8, 8)), {"sparsity": 0}, "sparsity is 0"),
        (np.ones((8, 8)), {}, r"must be \(n, 8, 8\)"),
        (np.ones((2, 8, 8), complex), {}, "real numbers"),
        ([np.ones((8, 8)), np.full((8, 8), np.nan)], {}, "Patch 1 holds NaN"),
        (np.full((1, 8, 8), 1e30), {}, "overflow"),
        (np.ones((2, 8, 8)), {"responses": as_responses(np.full((2, 256), np.nan))}, "NaN"),
    ],
)
def test_bad_arguments_are_refused(patches, arguments, cause):
    with pytest.raises(sd.InputError, match=cause):
        cosine_dictionary().coder().approximate(patches, **{"error": 1} | arguments)


def test_a_refused_patch_does_not_spoil_the_next_call():
    rng = np.random.default_rng(0)
    dictionary, patches = random_dictionary("ksvd", (3, 3), (20,), rng), rng.random((3, 3, 3))
    arguments = {"error": 0.1, "responses": as_responses(flat(patches) @ flat(dictionary.atoms).T)}
    coder = dictionary.coder()
    expected = coder.approximate(patches, **arguments)
    with pytest.raises(sd.InputError):
        coder.approximate([patches[0], np.full((3, 3), np.inf)], error=0.1)
    coder.approximate(patches[:1], error=0.1)
    np.testing.assert_array_equal(coder.approximate(patches, **arguments), expected)
