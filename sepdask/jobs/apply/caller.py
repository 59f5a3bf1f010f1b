"""Calling the user's function on tiles of a block, and checking what it returns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.engine.task import Piece
from sepdask.errors import InputError, JobError
from sepdask.geometry import Region, Shape, round_up


@dataclass(frozen=True)
class Caller:
    """Calls ``function`` on boxes that start at multiples of ``step`` from the origin.

    Their lengths are those in ``fixed_shape`` where it has any, and else multiples of ``step``.
    Where that goes past the image's far edge, the image is mirrored.
    """

    function: Callable[[Any], Any]
    halo: Shape
    step: Shape
    fixed_shape: tuple[int | None, ...]
    tile: Shape
    activation: str | None

    @property
    def reach(self) -> Shape:
        """How far beyond a region its box can lie."""
        return tuple(round_up(h, s) + s - 1 for h, s in zip(self.halo, self.step, strict=True))

    def tiles(self, region: Region) -> Iterator[Region]:
        """Cut ``region`` along a grid that starts at the image's origin."""
        spans = [
            [(max(a, start), min(a + n, stop)) for a in range(start // n * n, stop, n)]
            for start, stop, n in zip(region.start, region.stop, self.tile, strict=True)
        ]
        return (Region(*zip(*tile, strict=True)) for tile in itertools.product(*spans))

    def __call__(self, piece: Piece) -> np.ndarray:
        """Return (channels, *piece.region.shape), from one call of the function."""
        piece = piece.within(self._box(piece))
        lengths = zip(piece.box.shape, self.step, self.fixed_shape, strict=True)
        padding = [(0, (fixed or round_up(n, step)) - n) for n, step, fixed in lengths]
        block = np.pad(piece.data, [(0, 0), *padding], "symmetric")  # a copy, which it may change
        place = f"the block at {piece.corner}, of shape {block.shape[len(block) == 1 :]}"
        try:
            returned = self.function(block[0] if len(block) == 1 else block)
        except Exception as error:
            raise JobError(
                f"The function failed on {place}: {type(error).__name__}: {error}"
            ) from error
        result = _as_channels(returned, block.shape[1:], place)
        return self._activated(result[:, *piece.inner.slices])

    def _box(self, piece: Piece) -> Region:
        margin = np.array(list(map(round_up, self.halo, self.step)))
        start = np.array(piece.region.start) // self.step * self.step - margin
        stop = np.array(list(map(round_up, piece.region.stop, self.step))) + margin
        corners = np.maximum(start, piece.box.start), np.minimum(stop, piece.box.stop)
        return Region(*(tuple(corner.tolist()) for corner in corners))

    def _activated(self, values: np.ndarray) -> np.ndarray:
        if self.activation is None:
            return values
        from scipy.special import expit, softmax

        logits = values.astype(np.float32)
        if self.activation == "sigmoid":
            return expit(logits)
        if len(logits) == 1:
            raise InputError("The result has one channel, so use activation sigmoid, not softmax.")
        return softmax(logits, axis=0)


def _as_channels(returned: Any, shape: Shape, place: str) -> np.ndarray:
    result = np.asarray(returned)
    if result.dtype.kind not in "buif" or result.dtype.itemsize > 8:
        what = f"an array of {result.dtype}" if result.ndim else f"a {type(returned).__name__}"
        raise InputError(f"The function returned {what}, but must return an array of real numbers.")
    if shape not in (result.shape, result.shape[1:]):
        raise InputError(
            f"For {place}, the function returned the shape {result.shape}. It must return the "
            "same spatial shape, perhaps with channels first; the halo is cut off afterwards."
        )
    return result.reshape(-1, *shape)
