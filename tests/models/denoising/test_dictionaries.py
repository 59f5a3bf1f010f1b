from pathlib import Path

import numpy as np
import pytest

import sepdask as sd
from sepdask.filters.archive import Archive
from sepdask.models.denoising.coding import Codes

FIXTURES = Path(__file__).parents[2] / "fixtures/files_v1"


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def examples():
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((6, n)) for n in (2, 3, 4)]
    a, b, c = map(unit, factors)
    rank_one = np.einsum("nz,ny,nx->nzyx", a, b, c)
    kronecker = np.einsum("iz,jy,kx->ijkzyx", a, b, c).reshape(-1, 2, 3, 4)
    return [
        (sd.Dictionary(rank_one * 5, history=[2, 1]), rank_one),
        (sd.RankOneDictionary(factors, history=[2, 1]), rank_one),
        (sd.KroneckerDictionary(factors, history=[2, 1]), kronecker),
    ]


@pytest.mark.parametrize(("dictionary", "atoms"), examples())
def test_atoms_have_norm_1_are_in_c_order_and_cannot_change(dictionary, atoms):
    assert (len(dictionary), dictionary.size, dictionary.ndim) == (len(atoms), (2, 3, 4), 3)
    assert dictionary.atoms.dtype == np.float32
    np.testing.assert_allclose(dictionary.atoms, atoms, atol=1e-6)
    with pytest.raises(ValueError, match="read-only"):
        dictionary.atoms[0] = 0
    with pytest.raises(AttributeError):
        dictionary.history = ()


@pytest.mark.parametrize("dictionary", [dictionary for dictionary, _ in examples()])
def test_a_saved_dictionary_loads_with_the_same_bits(dictionary, tmp_path):
    dictionary.save(tmp_path / "file")
    loaded = sd.load(tmp_path / "file")
    assert (type(loaded), loaded.history) == (type(dictionary), (2.0, 1.0))
    assert loaded.to_archive().to_bytes() == (tmp_path / "file").read_bytes()


@pytest.mark.parametrize(("method", "n_atoms"), [("ksvd", 2), ("rank1", 2), ("kronecker", 4)])
def test_version_1_files_open(method, n_atoms):
    dictionary = sd.load(FIXTURES / f"{method}.dictionary")
    assert (dictionary.method, len(dictionary), dictionary.history) == (method, n_atoms, (2.0, 1.0))
    np.testing.assert_allclose(dictionary.atoms[-1], [[0, 0.6, 0], [0, 0.8, 0]], atol=1e-7)


def test_an_unknown_method_is_refused(tmp_path):
    Archive("dictionary", {"method": "tucker", "history": []}, {}).save(tmp_path / "file")
    with pytest.raises(sd.InputError, match="'tucker', is unknown"):
        sd.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("kind", "argument", "cause"),
    [
        (sd.Dictionary, np.ones((4, 4)), "2D or 3D"),
        (sd.Dictionary, [np.ones((2, 2)), np.zeros((2, 2))], r"atoms\[1\] is zero"),
        (sd.Dictionary, np.full((1, 2, 2), np.nan), "NaN"),
        (sd.RankOneDictionary, [np.ones((2, 3)), np.ones((3, 3))], "the same N"),
        (sd.KroneckerDictionary, [np.ones((2, 3))], "one for each axis"),
        (sd.KroneckerDictionary, [np.ones((2, 3)), np.ones(3)], "needs 2 axes"),
    ],
)
def test_bad_atoms_are_refused(kind, argument, cause):
    with pytest.raises(sd.InputError, match=cause):
        kind(argument)


@pytest.mark.parametrize(
    ("starts", "indices", "cause"),
    [
        ([0, 1], [4], "has 4"),
        ([0, 1], [-1], "has 4"),
        ([0, 2], [1], "rise"),
        ([0, 3, 1], [1], "rise"),
    ],
)
def test_codes_of_another_dictionary_are_refused(starts, indices, cause):
    codes = Codes(np.array(starts), np.array(indices), np.ones(1))
    with pytest.raises(sd.InputError, match=cause):
        sd.Dictionary(np.eye(4).reshape(4, 2, 2)).decode(codes)
