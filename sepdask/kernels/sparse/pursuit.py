"""Orthogonal matching pursuit, by Gram-Schmidt on the chosen atoms.

The residual itself is kept. Subtracting each atom's gain from the patch's energy would be cheaper,
but in float32 it loses the noise of a bright 16-bit patch. With a Gram matrix, the products of the
residual with all atoms follow it by the same row operations; without, each step searches afresh.
"""

from typing import NamedTuple

import numpy as np

from sepdask.kernels.codegen.copies import copy_floats
from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.sparse.factors import Factors, Rows, best_atom, row_at, write_atom
from sepdask.kernels.sparse.rows import add_rows, dot, largest, multiply, read, write

BATCH = 32
"""Patches whose products with the atoms are computed together."""

_DEPENDENT = 1e-7  # squared distance of an atom from the span of those chosen
_ROUNDING = 1e-13  # of a patch's energy: an atom that gains less is fitting rounding errors


class Tables(NamedTuple):
    """What is computed once for a dictionary. ``gram`` has address 0 if there is none."""

    factors: Factors
    columns: tuple[Rows, ...]
    gram: Rows


class Space(NamedTuple):
    """One thread's buffers. Row k of the last three belongs to the k-th atom chosen."""

    search: tuple[Rows, ...]
    residuals: Rows  # BATCH patches
    products: Rows  # of each residual with all atoms
    scalars: Rows  # each direction's squared norm, and minus its coefficient
    directions: Rows  # the atom's part that is orthogonal to the earlier ones
    direction_products: Rows  # of the direction with all atoms
    weights: Rows  # direction = atom + weights @ earlier directions


class Responses(NamedTuple):
    """Patch i's products with the atoms, as ``values[:, places[i]] @ weights - means[i] * sums``.

    ``values`` (filters, places) and ``weights`` are float32, and the latter has `padded_rows`.
    """

    values: np.ndarray
    places: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    sums: np.ndarray


@kernel
def gram_matrix(tables: Tables) -> None:
    """Fill ``tables.gram`` for dense atoms, whose rows are padded to whole groups."""
    atoms, columns, n = tables.factors.rows[2], tables.columns[2], tables.factors.n_atoms
    multiply(
        tables.gram.address,
        atoms.address,
        atoms.pitch,
        n,
        columns.address,
        columns.pitch,
        tables.factors.n_values,
        n,
    )


@kernel
def pursue(
    tables: Tables,
    space: Space,
    patches: Rows,
    n_patches: int,
    responses: Responses,
    sparsity: int,
    error: float,
    approximations: Rows,
    counts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> int:
    """Write ``approximations``, or if that has address 0, the codes. Both start as zeros.

    ``responses`` are used if they have any filters. Returns a patch whose energy or products
    are not finite, or -1.
    """
    n_values, n_atoms = tables.factors.n_values, tables.factors.n_atoms
    residuals, products, columns = space.residuals, space.products, tables.columns[2]
    queue = np.empty(BATCH, np.int64)
    gathered = np.zeros((BATCH, len(responses.values)), np.float32)
    patch = filled = 0
    while patch < n_patches:
        queued = 0
        while patch < n_patches and queued < BATCH:
            residual = row_at(residuals, queued)
            copy_floats(row_at(patches, patch), residual, n_values)
            energy = dot(residual, residual, n_values)
            if not energy < np.inf:
                return patch
            if energy > error:
                queue[queued] = patch
                queued += 1
            patch += 1
        if tables.gram.address and len(responses.values):
            _recombine(responses, queue[:queued], gathered, products)
            for slot in range(queued):
                row = row_at(products, slot)
                if not abs(read(row, largest(row, n_atoms))) < np.inf:
                    return queue[slot]
        elif tables.gram.address:
            multiply(
                products.address,
                residuals.address,
                residuals.pitch,
                queued,
                columns.address,
                columns.pitch,
                n_values,
                n_atoms,
            )
        for slot in range(queued):
            count = _choose_atoms(tables, space, slot, sparsity, error, indices, filled)
            if approximations.address:
                source, target = row_at(patches, queue[slot]), row_at(approximations, queue[slot])
                residual = row_at(residuals, slot)
                for i in range(n_values):
                    write(target, i, read(source, i) - read(residual, i))
            else:
                _solve(space, count, values, filled)
                counts[queue[slot]] = count
                filled += count
    return -1


@helper
def _recombine(given: Responses, patches: np.ndarray, gathered: np.ndarray, out: Rows) -> None:
    """Only the few responses are regrouped by patch, and only for patches that need coding."""
    values, weights, sums, count = given.values, given.weights, given.sums, len(patches)
    for k in range(len(values)):
        for slot in range(count):
            gathered[slot, k] = values[k, np.uint64(given.places[patches[slot]])]
    left, right = np.int64(gathered.ctypes.data), np.int64(weights.ctypes.data)
    multiply(
        out.address, left, gathered.strides[0], count, right, out.pitch, len(values), len(sums)
    )
    for slot in range(count):
        row, mean = row_at(out, slot), given.means[patches[slot]]
        for atom in range(len(sums)):
            write(row, atom, np.float32(read(row, atom) - mean * sums[atom]))


@helper
def _choose_atoms(
    tables: Tables,
    space: Space,
    slot: int,
    sparsity: int,
    error: float,
    indices: np.ndarray,
    first: int,
) -> int:
    """Reduce one of the residuals, list the atoms from ``indices[first]``, and count them."""
    factors, gram = tables.factors, tables.gram
    m, n, step = factors.n_values, factors.n_atoms, FLOAT_BYTES
    residual, products = row_at(space.residuals, slot), row_at(space.products, slot)
    norms, coefficients = row_at(space.scalars, 0), row_at(space.scalars, 1)
    directions, seen = space.directions, space.direction_products
    negligible = _ROUNDING * dot(residual, residual, m)
    for k in range(sparsity):
        direction, weights = row_at(directions, k), row_at(space.weights, k)
        if gram.address:
            atom = largest(products, n)
            source = row_at(factors.rows[2], atom)
            for i in range(k):
                write(weights, i, -read(row_at(seen, i), atom) / read(norms, i))
        else:
            atom, source = best_atom(factors, tables.columns, residual, space.search), direction
            write_atom(factors, atom, source)
            for i in range(k):
                write(weights, i, -dot(row_at(directions, i), source, m) / read(norms, i))
        add_rows(direction, source, directions.address, directions.pitch, weights, step, k, m)
        norm, product = dot(direction, direction, m), dot(direction, residual, m)
        if norm <= _DEPENDENT or product * (product / norm) <= negligible:
            return k
        indices[first + k] = atom
        write(norms, k, norm)
        write(coefficients, k, -product / norm)
        add_rows(residual, residual, direction, 0, coefficients + k * step, 0, 1, m)
        if k + 1 == sparsity or dot(residual, residual, m) <= error:
            return k + 1
        if gram.address:
            row = row_at(seen, k)
            add_rows(row, row_at(gram, atom), seen.address, seen.pitch, weights, step, k, n)
            add_rows(products, products, row, 0, coefficients + k * step, 0, 1, n)
    return 0


@helper
def _solve(space: Space, count: int, values: np.ndarray, first: int) -> None:
    """Turn the coefficients of the directions into those of the atoms."""
    for k in range(count - 1, -1, -1):
        total = -np.float64(read(row_at(space.scalars, 1), k))
        for later in range(k + 1, count):
            total += np.float64(read(row_at(space.weights, later), k)) * values[first + later]
        values[first + k] = total
