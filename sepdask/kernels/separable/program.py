"""Packs filters and dense layers for the kernel, and cuts regions into tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Grid, Region, Shape, round_up
from sepdask.kernels.separable.deinterleave import SPAN

NUMERICS_VERSION = 1
"""Goes up with any change to the bits that a model gives, so that jobs never mix two versions."""

_TILES = {2: (256, 1024), 3: (32, 128, 256)}
_TILE_FLOATS = 2**21


class Layer(NamedTuple):
    """A dense layer, with or without a ReLU."""

    weights: np.ndarray  # (n_in, n_out)
    biases: np.ndarray  # (n_out,)
    rectify: bool


@dataclass(frozen=True)
class Program:
    """K filters for each of C channels, then dense layers.

    Taps are stored in the order of correlation, with the shapes that ``Layout`` gives.
    """

    size: Shape
    first: np.ndarray | None  # across planes; or all of a non-separable filter
    down: np.ndarray | None
    along: np.ndarray | None
    layers: tuple[Layer, ...]

    @classmethod
    def separable(cls, factors: Sequence[np.ndarray], layers: Sequence[Layer] = ()) -> Program:
        """From one ``(C, K, size_i)`` array for each of two or three axes."""
        taps = [_without_tails(factor[..., ::-1]) for factor in factors]
        size = tuple(factor.shape[-1] for factor in factors)
        first = _for_mixing(taps[0]) if len(size) == 3 else None
        return cls(size, first, taps[-2], taps[-1], tuple(layers))

    @classmethod
    def full(cls, filters: np.ndarray, layers: Sequence[Layer] = ()) -> Program:
        """From non-separable filters ``(C, K, *size)``."""
        taps = _without_tails(filters.reshape(*filters.shape[:2], -1)[..., ::-1])
        return cls(filters.shape[2:], _for_mixing(taps), None, None, tuple(layers))

    @property
    def counts(self) -> Shape:
        """The number of channels, and of filters for each."""
        if self.first is not None:
            return self.first.shape[::2]
        assert self.down is not None
        return self.down.shape[:2]

    @property
    def widths(self) -> Shape:
        """The number of responses, then of each layer's outputs."""
        return (math.prod(self.counts), *(len(layer.biases) for layer in self.layers))

    def context(self, tile: Region) -> Region:
        """The voxels that the outputs in ``tile`` depend on, which may lie outside the image."""
        return Region(
            tuple(a - (n - 1) // 2 for a, n in zip(tile.start, self.size, strict=True)),
            tuple(b + n // 2 for b, n in zip(tile.stop, self.size, strict=True)),
        )


def _without_tails(taps: np.ndarray) -> np.ndarray:
    """Drop taps far below float32 rounding, whose products would be denormal and slow."""
    magnitude = np.abs(taps)
    negligible = magnitude < magnitude.max(axis=-1, keepdims=True) * np.float32(2.0**-40)
    return np.ascontiguousarray(np.where(negligible, 0, taps), dtype=np.float32)


def _for_mixing(taps: np.ndarray) -> np.ndarray:
    """From (C, K, tap) to (C, tap + 1, K), where the last is a bias of 0."""
    return np.pad(taps, [(0, 0), (0, 0), (0, 1)]).transpose(0, 2, 1).copy()


def tiles_of(shape: Shape, *, n_planes: int = 1) -> Grid:
    """Tiles whose rows suit the cache, and of which ``n_planes`` float32 copies stay small."""
    tile = [max(min(n, most), 1) for n, most in zip(shape, _TILES[len(shape)], strict=True)]
    for axis in range(len(shape) - 1):
        while math.prod(tile) * n_planes > _TILE_FLOATS and tile[axis] > SPAN:
            tile[axis] = round_up(tile[axis] // 2, SPAN)
    return Grid(shape, tuple(tile))
