"""Atoms kept as factors: writing one out, and finding the one that best matches a patch.

Every dictionary has three factors here. A 2D one gets a first factor of ones, and a dense one is
the Kronecker product of two such factors and its flattened atoms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepdask.kernels.codegen.copies import copy_floats
from sepdask.kernels.codegen.jit import helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.sparse.rows import (
    BLOCK,
    largest,
    padded_rows,
    read,
    sum_products,
    sum_rows,
    write,
)

_CHUNK = 4 * BLOCK  # atoms whose correlations exist at one time
_MARGIN = 1.001  # covers the rounding of a bound


class Rows(NamedTuple):
    """Where a matrix is, and the bytes from each of its rows to the next."""

    address: int
    pitch: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Rows":
        return cls(array.ctypes.data, array.shape[1] * FLOAT_BYTES)


class Factors(NamedTuple):
    """The factors, ``(counts[i], size[i])`` each. A rank-one atom takes the same row of all."""

    rank_one: bool
    n_atoms: int
    n_values: int
    counts: tuple[int, ...]
    size: tuple[int, ...]
    rows: tuple[Rows, ...]

    @classmethod
    def of(cls, factors: Sequence[np.ndarray], rank_one: bool) -> "Factors":
        counts, size = zip(*(factor.shape for factor in factors), strict=True)
        n_atoms = counts[0] if rank_one else math.prod(counts)
        return cls(rank_one, n_atoms, math.prod(size), counts, size, tuple(map(Rows.of, factors)))


def three_factors(factors: Sequence[np.ndarray], rank_one: bool) -> list[np.ndarray]:
    """The factors, after as many leading ones of length 1 as make three."""
    ones = np.ones((len(factors[0]) if rank_one else 1, 1), np.float32)
    return [ones] * (3 - len(factors)) + list(factors)


def transposed(factor: np.ndarray) -> np.ndarray:
    """A factor's transpose, in padded rows."""
    columns = padded_rows(factor.shape[1], len(factor))
    columns[:, : len(factor)] = factor.T
    return columns


def search_space(factors: Factors) -> list[np.ndarray]:
    """The three buffers of ``best_atom``."""
    depth, height, width = factors.size
    if factors.rank_one:
        return [padded_rows(n_rows, _CHUNK) for n_rows in (depth, height, 1)]
    lines = padded_rows(width + 1, factors.counts[1])
    return [padded_rows(1, height * width), lines, padded_rows(1, _CHUNK)]


@helper
def row_at(rows: Rows, index: int) -> int:
    return rows.address + index * rows.pitch


@helper
def write_atom(factors: Factors, index: int, target: int) -> None:
    depth, height, width = factors.size
    z = y = x = index
    if not factors.rank_one:
        y, x = divmod(index, factors.counts[2])
        z, y = divmod(y, factors.counts[1])
    first, second = row_at(factors.rows[0], z), row_at(factors.rows[1], y)
    last = row_at(factors.rows[2], x)
    for k in range(depth):
        for j in range(height):
            scale = read(first, k) * read(second, j)
            if scale == 1:  # as in every dense atom
                copy_floats(last, target, width)
            else:
                for i in range(width):
                    write(target, i, scale * read(last, i))
            target += width * FLOAT_BYTES


@helper
def best_atom(
    factors: Factors, columns: tuple[Rows, ...], patch: int, space: tuple[Rows, ...]
) -> int:
    """The first atom whose product with ``patch`` is largest. ``columns`` are ``transposed``."""
    if factors.rank_one:
        return _best_rank_one(factors, columns, patch, space)
    return _best_kronecker(factors, columns, patch, space)


@helper
def _best_rank_one(
    factors: Factors, columns: tuple[Rows, ...], patch: int, space: tuple[Rows, ...]
) -> int:
    (depth, height, width), (planes, lines, products) = factors.size, space
    best, peak = 0, np.float32(0)
    for start in range(0, factors.n_atoms, _CHUNK):
        n, at = min(_CHUNK, factors.n_atoms - start), start * FLOAT_BYTES
        z, y, x = columns[0].address + at, columns[1].address + at, columns[2].address + at
        pitch = columns[0].pitch
        for k in range(depth):
            for j in range(height):
                line = patch + (k * height + j) * width * FLOAT_BYTES
                sum_rows(row_at(lines, j), 0, x, pitch, line, FLOAT_BYTES, width, n)
            sum_products(row_at(planes, k), y, pitch, lines.address, lines.pitch, height, n)
        sum_products(products.address, z, pitch, planes.address, planes.pitch, depth, n)
        found = largest(products.address, n)
        if abs(read(products.address, found)) > peak:
            best, peak = start + found, abs(read(products.address, found))
    return best


@helper
def _best_kronecker(
    factors: Factors, columns: tuple[Rows, ...], patch: int, space: tuple[Rows, ...]
) -> int:
    """The best atom of a Kronecker dictionary, found by contracting one axis at a time.

    No product of a line with a unit vector exceeds the line's norm, so most lines are skipped.
    """
    (depth, height, width), (n_z, n_y, n_x) = factors.size, factors.counts
    plane, lines, products = space[0].address, space[1], space[2].address
    ys, xs, norms, area = columns[1], columns[2], row_at(lines, width), height * width
    best, peak = 0, np.float32(0)
    for z in range(n_z):
        weights = row_at(factors.rows[0], z)
        sum_rows(plane, 0, patch, area * FLOAT_BYTES, weights, FLOAT_BYTES, depth, area)
        for i in range(width):
            column, stride = plane + i * FLOAT_BYTES, width * FLOAT_BYTES
            sum_rows(row_at(lines, i), 0, ys.address, ys.pitch, column, stride, height, n_y)
        sum_products(norms, lines.address, lines.pitch, lines.address, lines.pitch, width, n_y)
        for y in range(n_y):
            if read(norms, y) * _MARGIN <= peak * peak:
                continue
            line = lines.address + y * FLOAT_BYTES
            for start in range(0, n_x, _CHUNK):
                n, chunk = min(_CHUNK, n_x - start), xs.address + start * FLOAT_BYTES
                sum_rows(products, 0, chunk, xs.pitch, line, lines.pitch, width, n)
                found = largest(products, n)
                if abs(read(products, found)) > peak:
                    best, peak = (z * n_y + y) * n_x + start + found, abs(read(products, found))
    return best


@kernel
def sum_atoms(
    factors: Factors,
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    atom: int,
    target: Rows,
) -> None:
    """Add each code's weighted atoms to its row of ``target``. ``atom`` is room for one."""
    for patch in range(len(starts) - 1):
        row = row_at(target, patch)
        for entry in range(starts[patch], starts[patch + 1]):
            write_atom(factors, indices[entry], atom)
            value = values[entry]
            for i in range(factors.n_values):
                write(row, i, read(row, i) + value * read(atom, i))
