"""How nearly two dictionaries hold the same atoms."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from sepdask.errors import InputError
from sepdask.models.denoising.dictionaries import AnyDictionary

_MAX_PAIRS = 2**26


def dictionary_similarity(a: AnyDictionary | ArrayLike, b: AnyDictionary | ArrayLike) -> float:
    """SIM: the mean absolute cosine between each atom of ``a`` and its own partner in ``b``.

    Partners are chosen to make it largest, so it is 1 if ``b`` holds all the atoms of ``a``, in
    any order, sign and scale. An atom that is left without one counts as 0. Each argument is a
    dictionary, or an array of atoms along its first axis.
    """
    first, second = (_checked(name, value) for name, value in (("a", a), ("b", b)))
    if len(first) * len(second) > _MAX_PAIRS:
        raise InputError(
            f"a and b have {len(first)} and {len(second)} atoms, which make more than "
            f"{_MAX_PAIRS} pairs. Compare smaller dictionaries, or their factors axis by axis."
        )
    ours, theirs = (d if isinstance(d, np.ndarray) else d.atoms for d in (first, second))
    if ours.shape[1:] != theirs.shape[1:]:
        raise InputError(
            f"The atoms of a are {ours.shape[1:]} and those of b are {theirs.shape[1:]}, "
            "but they must have the same size."
        )
    cosines = np.abs(_directions("a", ours) @ _directions("b", theirs).T)
    matched = cosines[linear_sum_assignment(cosines, maximize=True)]
    return min(float(matched.sum()) / len(ours), 1.0)


def _checked(name: str, value: AnyDictionary | ArrayLike) -> AnyDictionary | np.ndarray:
    """Check an argument. A structured dictionary is not yet expanded, as it may be huge."""
    if isinstance(value, AnyDictionary):
        return value
    try:
        atoms = np.asarray(value)
    except ValueError:
        atoms = np.empty(0)
    if atoms.dtype.kind not in "buif" or atoms.ndim < 2 or not atoms.size:
        raise InputError(f"{name} must be a dictionary, or an array of shape (atoms, *size).")
    return atoms


def _directions(name: str, atoms: np.ndarray) -> np.ndarray:
    flat = atoms.reshape(len(atoms), -1).astype(float)
    norms = np.linalg.norm(flat, axis=1, keepdims=True)
    if not (np.isfinite(norms) & (norms > 0)).all():
        raise InputError(f"{name} has an atom that is zero or not finite. Leave that atom out.")
    return flat / norms
