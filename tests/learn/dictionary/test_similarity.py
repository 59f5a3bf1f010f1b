import itertools

import numpy as np
import pytest

import sepdask as sd


def test_it_is_the_best_of_all_permutations():
    a, b = (sd.Dictionary(atoms) for atoms in np.random.default_rng(0).normal(size=(2, 6, 2, 2)))
    cosines = np.abs(np.einsum("iyx,jyx->ij", a.atoms, b.atoms))
    best = max(np.trace(cosines[:, order]) for order in itertools.permutations(range(6))) / 6
    assert best < cosines.max(axis=1).mean() - 0.01  # so that the nearest atoms would not do
    assert sd.dictionary_similarity(a, b) == pytest.approx(best)


def test_order_sign_and_scale_do_not_count_but_missing_atoms_do():
    dictionary = sd.KroneckerDictionary(np.random.default_rng(0).normal(size=(2, 4, 5)))
    assert sd.dictionary_similarity(dictionary, -3 * dictionary.atoms[::-1]) == pytest.approx(1)
    assert sd.dictionary_similarity(dictionary, dictionary.atoms[:4]) == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.ones((3, 2, 3)), "same size"),
        (np.zeros((3, 2, 2)), "zero or not finite"),
        ("atoms.dictionary", "must be a dictionary"),
        (sd.KroneckerDictionary(np.ones((2, 8192, 2))), "pairs"),
    ],
)
def test_refusals(other, message):
    with pytest.raises(sd.InputError, match=message):
        sd.dictionary_similarity(np.ones((3, 2, 2)), other)
