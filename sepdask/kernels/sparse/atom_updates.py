"""Updates of a dictionary's atoms, in float64 and in a fixed order of operations.

Patches and atoms are flat. ``places[axis, i]`` is the position along ``axis`` of element ``i``.
A free atom is a rank-one atom with a single axis, so K-SVD and Algorithm 1 share their code.
"""

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel

# Alternation ends when a pass moves a vector of norm 1 by less than this, squared.
_CONVERGED = 1e-5
_MAX_PASSES = 12
_MAX_RALS_PASSES = 4
# RALS's pull towards the last value, relative to the curvature of the error.
_PULL = 1e-3


@helper
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # Four sums hide the latency of addition.
    s0 = s1 = s2 = s3 = 0.0
    for quad in range(len(a) // 4):
        i = np.uint64(4 * quad)
        j, k, n = i + np.uint64(1), i + np.uint64(2), i + np.uint64(3)
        s0 += a[i] * b[i]
        s1 += a[j] * b[j]
        s2 += a[k] * b[k]
        s3 += a[n] * b[n]
    for rest in range(len(a) // 4 * 4, len(a)):
        s0 += a[rest] * b[rest]
    return (s0 + s1) + (s2 + s3)


@helper
def _add(target: np.ndarray, scale: float, vector: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] += scale * vector[i]


@helper
def _expand(factors: np.ndarray, places: np.ndarray, atom: np.ndarray) -> None:
    for i in range(len(atom)):
        value = 1.0
        for axis in range(len(places)):
            value *= factors[axis, places[axis, i]]
        atom[i] = value


@helper
def _align(factors: np.ndarray, places: np.ndarray, target: np.ndarray) -> float:
    """Turn each unit factor in turn towards ``target``; return how far they moved, squared."""
    moved = 0.0
    for axis in range(len(places)):
        best = np.zeros(factors.shape[1])
        for i in range(len(target)):
            value = target[i]
            for other in range(len(places)):
                if other != axis:
                    value *= factors[other, places[other, i]]
            best[places[axis, i]] += value
        norm = np.sqrt(_dot(best, best))
        if norm > 0:
            for i in range(len(best)):
                moved += (best[i] / norm - factors[axis, i]) ** 2
                factors[axis, i] = best[i] / norm
    return moved


@kernel
def update_atoms(
    factors: np.ndarray,
    places: np.ndarray,
    residuals: np.ndarray,
    starts: np.ndarray,
    users: np.ndarray,
    values: np.ndarray,
) -> None:
    """Refit each atom with its coefficients, by a rank-one CP decomposition of what it explains.

    ``factors`` is (atoms, axes, longest axis). Atom ``j`` has ``values[starts[j]:starts[j + 1]]``
    in the patches ``users[...]``. Factors, values and residuals are updated in place.
    """
    atom, target = np.empty(places.shape[1]), np.empty(places.shape[1])
    for j in range(len(factors)):
        _expand(factors[j], places, atom)
        target[:] = 0
        for use in range(starts[j], starts[j + 1]):
            _add(residuals[users[use]], values[use], atom)
            _add(target, values[use], residuals[users[use]])
        for _ in range(_MAX_PASSES):
            moved = _align(factors[j], places, target)
            _expand(factors[j], places, atom)
            target[:] = 0
            for use in range(starts[j], starts[j + 1]):
                values[use] = _dot(residuals[users[use]], atom)
                _add(target, values[use], residuals[users[use]])
            if moved < _CONVERGED:
                break
        for use in range(starts[j], starts[j + 1]):
            _add(residuals[users[use]], -values[use], atom)


@kernel
def sum_products(
    patches: np.ndarray,
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    gram: np.ndarray,
    cross: np.ndarray,
) -> None:
    """Add XᵀX to ``gram`` and XᵀY to ``cross``, for the codes X of the patches Y."""
    for patch in range(len(patches)):
        for a in range(starts[patch], starts[patch + 1]):
            value = np.float64(values[a])
            _add(cross[indices[a]], value, patches[patch])
            for b in range(starts[patch], starts[patch + 1]):
                gram[indices[a], indices[b]] += value * values[b]


@kernel
def fit_atoms(
    factors: np.ndarray, places: np.ndarray, gram: np.ndarray, cross: np.ndarray, sweeps: int
) -> None:
    """Refit each atom for fixed codes, from `sum_products`. Its first factor takes its new norm."""
    atoms, target = np.empty(cross.shape), np.empty(cross.shape[1])
    norms = np.ones(len(factors))
    for j in range(len(factors)):
        _expand(factors[j], places, atoms[j])
    for step in range(sweeps * len(factors)):
        j = step % len(factors)
        if gram[j, j] == 0:
            continue
        target[:] = 0
        _add(target, 1.0, cross[j])
        for other in range(len(factors)):
            share = gram[j, other] * norms[other]
            if other != j and share != 0:
                for i in range(len(target)):
                    target[i] -= share * atoms[other, i]
        _align(factors[j], places, target)
        _expand(factors[j], places, atoms[j])
        norms[j] = _dot(target, atoms[j]) / gram[j, j]
    for j in range(len(factors)):
        for i in range(factors.shape[2]):
            factors[j, 0, i] *= norms[j]


@helper
def _refit_factor(
    factor: np.ndarray,
    spread: np.ndarray,
    axis: int,
    places: np.ndarray,
    residuals: np.ndarray,
    uses: np.ndarray,
    users: np.ndarray,
    picks: np.ndarray,
    values: np.ndarray,
) -> float:
    """Eqs. 6 and 7 for one factor and the coefficients ``uses``; return its move, squared."""
    # The loops index whole arrays, as taking a row costs more here than its arithmetic.
    length, a, b = places.shape[1], (axis + 1) % 3, (axis + 2) % 3
    weight, slope, curvature = np.zeros(length), np.zeros(length), np.zeros(length)
    for n in range(len(uses)):
        patch, value, p, q = users[uses[n]], values[uses[n]], picks[uses[n], a], picks[uses[n], b]
        for i in range(length):
            weight[i] += value * spread[a, p, i] * spread[b, q, i]
        if n + 1 == len(uses) or users[uses[n + 1]] != patch:
            for i in range(length):
                slope[i] += residuals[patch, i] * weight[i]
                curvature[i] += weight[i] * weight[i]
                weight[i] = 0
    step, bend = np.zeros(len(factor)), np.zeros(len(factor))
    for i in range(length):
        step[places[axis, i]] += slope[i]
        bend[places[axis, i]] += curvature[i]
    if bend[0] == 0:
        return 0.0
    for i in range(len(factor)):
        step[i] /= bend[0] * (1 + _PULL)
        factor[i] += step[i]
    norm = np.sqrt(_dot(factor, factor))
    for i in range(len(factor)):
        factor[i] /= norm
    own, change = spread[axis, picks[uses[0], axis]], np.empty(length)
    for i in range(length):
        own[i], change[i] = factor[places[axis, i]], step[places[axis, i]]

    atom, first = np.empty(length), 0
    for n in range(len(uses)):
        patch, value, p, q = users[uses[n]], values[uses[n]], picks[uses[n], a], picks[uses[n], b]
        for i in range(length):
            residuals[patch, i] -= value * change[i] * spread[a, p, i] * spread[b, q, i]
        if n + 1 < len(uses) and users[uses[n + 1]] == patch:
            continue
        residual = residuals[patch]
        for use in uses[first : n + 1]:
            p, q = picks[use, a], picks[use, b]
            for i in range(length):
                atom[i] = own[i] * spread[a, p, i] * spread[b, q, i]
            gain = _dot(residual, atom) / (1 + _PULL)
            values[use] = values[use] * norm + gain
            _add(residual, -gain, atom)
        first = n + 1
    return _dot(step, step)


@kernel
def update_kronecker(
    factors: np.ndarray,
    places: np.ndarray,
    residuals: np.ndarray,
    starts: np.ndarray,
    uses: np.ndarray,
    users: np.ndarray,
    picks: np.ndarray,
    values: np.ndarray,
) -> None:
    """Algorithm 2: refit factor ``j`` of every axis, with the coefficients that use them, by RALS.

    ``factors`` is (axes, most factors, longest axis). Coefficient ``c`` belongs to the patch
    ``users[c]`` and the three factors ``picks[c]``, the last being 0 in 2D. Those that use factor
    ``j`` of an axis are ``uses[axis, starts[axis, j]:starts[axis, j + 1]]``, in order of patch.
    """
    n_axes, count, _ = factors.shape
    # Each factor repeated over a whole patch, so that every loop runs along a flat patch.
    spread = np.ones((3, count, places.shape[1]))
    for axis in range(n_axes):
        for j in range(count):
            for i in range(places.shape[1]):
                spread[axis, j, i] = factors[axis, j, places[axis, i]]
    for j in range(count):
        for _ in range(_MAX_RALS_PASSES):
            moved = 0.0
            for axis in range(n_axes):
                own = uses[axis, starts[axis, j] : starts[axis, j + 1]]
                moved += _refit_factor(
                    factors[axis, j], spread, axis, places, residuals, own, users, picks, values
                )
            if moved < _CONVERGED:
                break
