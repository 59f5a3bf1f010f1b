"""Elad and Aharon's denoising of one channel: code overlapping patches, and average them.

Patches start at multiples of the stride from the image's origin, and a last one ends at its edge::

    image    |--------------------|
    patches  [######]  [######]
                  [######] [######]
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.sweeps import share
from sepdask.geometry import Grid, Region, Shape
from sepdask.kernels.constant import is_constant
from sepdask.kernels.sparse.averaging import add_patches, cut_patches
from sepdask.models.denoising.noise import Noise
from sepdask.models.denoising.patch_coding import Atoms, PatchCoder, patch_coder

DENOISING_VERSION = 1
"""Goes up with any change to the bits that a denoiser gives."""

_TILES = {2: (256, 256), 3: (64, 128, 128)}
_BATCH_FLOATS = 2**18
# The noisy image's weight beside a coded patch's, for each sigma of that patch's contrast, and at
# most. Elad and Aharon's 30 / sigma beside 64 patches suits only a range of 0 to 255.
_BLEND, _MAX_BLEND = 0.03, 0.15
# In sigmas. More than this is structure that the atoms cannot express, not noise.
_MAX_CHANGE = 2.0
# In sigmas. Such values carry no noise in their digits, and their squares would overflow float32.
_HIGHEST = 1e15


@dataclass(frozen=True)
class Piece:
    """The ``values`` in ``box`` of an image of ``shape``, and which of them count."""

    values: np.ndarray
    inside: np.ndarray | None
    box: Region
    shape: Shape

    def within(self, box: Region) -> Piece:
        slices = box.relative_to(self.box).slices
        inside = None if self.inside is None else self.inside[slices]
        return Piece(self.values[slices], inside, box, self.shape)

    def where_finite(self) -> Piece:
        finite = np.isfinite(self.values)
        if finite.all():
            return self
        inside = finite if self.inside is None else finite & self.inside
        return Piece(self.values, inside, self.box, self.shape)

    def refuse_not_finite(self, name: str, leading: dict[str, int]) -> None:
        """``leading`` is the frame and channel, for the message."""
        if self.values.dtype.kind != "f":
            return
        for tile in Grid(self.box.shape, _TILES[len(self.shape)]):
            part = self.within(tile.shifted(self.box.start))
            wrong = ~np.isfinite(part.values)
            if part.inside is not None:
                wrong &= part.inside
            if wrong.any():
                position = np.add(np.unravel_index(wrong.argmax(), wrong.shape), part.box.start)
                place = leading | dict(zip("zyx"[-len(position) :], position, strict=True))
                where = ", ".join(f"{axis}={index}" for axis, index in place.items())
                raise InputError(
                    f"There is NaN or infinity in {name} at {where}. Replace such values, give "
                    "a mask that is 0 there, or leave them as they are with --skip-nan "
                    "(skip_nan=True). A job that has begun must then start again (--overwrite)."
                )


@dataclass(frozen=True)
class Denoiser:
    """Without ``atoms``, as for a channel that has no noise, values only change their type."""

    noise: Noise
    atoms: Atoms | None
    stride: Shape

    @property
    def halo(self) -> Shape:
        return tuple(n - 1 for n in self.atoms.size) if self.atoms else (0,) * len(self.stride)

    @cached_property
    def _coder(self) -> PatchCoder:
        assert self.atoms is not None
        return patch_coder(self.atoms)

    def __getstate__(self) -> dict[str, Any]:
        """Each process makes its own coder."""
        return {name: value for name, value in vars(self).items() if name != "_coder"}

    def fill(self, piece: Piece, region: Region, out: np.ndarray, threads: int = 1) -> None:
        """Write the result in ``region`` to ``out``. ``piece`` holds that region and its halo."""

        def sweep(tiles: Iterable[Region]) -> None:
            # What overflows, or is NaN, does not count.
            with np.errstate(over="ignore", invalid="ignore"):
                for tile in tiles:
                    self._fill_tile(piece, tile.shifted(region.start), out[tile.slices])

        share(sweep, Grid(region.shape, _TILES[len(region.shape)]), threads)

    def _fill_tile(self, piece: Piece, tile: Region, out: np.ndarray) -> None:
        own = piece.within(tile)
        _store(own.values, out, True)
        if self.atoms is None or (own.inside is not None and not own.inside.any()):
            return
        context = piece.within(tile.grown(self.halo, piece.shape))
        # Its patches are exactly their means, which nothing changes. Masked ones may be rounded.
        if is_constant(context.values) and (context.inside is None or context.inside.all()):
            return
        change = self._change(context, tile)
        # Constant areas have no noise, so they need no correction of bias either.
        _store(self.noise.restore(own.values, change), out, np.abs(change) > 0)

    def _change(self, piece: Piece, tile: Region) -> np.ndarray:
        """What to add to the stabilised values in ``tile``; NaN where they do not count."""
        size = self._coder.size
        values = self.noise.stabilise(piece.values)
        values[np.abs(values) > _HIGHEST] = np.nan
        if piece.inside is not None:
            values[~piece.inside] = np.nan
        # Past the edge of an image that is smaller than a patch, nothing counts.
        short = [(0, max(p - n, 0)) for p, n in zip(size, piece.shape, strict=True)]
        values = np.ascontiguousarray(np.pad(values, short, constant_values=np.nan))
        axes = zip(tile.start, tile.stop, piece.shape, size, self.stride, strict=True)
        starts = [_starts(*axis) - a for axis, a in zip(axes, piece.box.start, strict=True)]
        changes, weights = np.zeros((2, *values.shape), np.float32)
        for batch in self._batches(starts):
            ranges = [along[span] for along, span in zip(starts, batch.slices, strict=True)]
            corners = np.stack(np.meshgrid(*ranges, indexing="ij"), -1).reshape(-1, len(size))
            self._add_batch(values, corners, changes, weights)
        own = tile.relative_to(piece.box).slices
        return np.where(np.isnan(values[own]), np.float32("nan"), changes[own] / weights[own])

    def _batches(self, starts: list[np.ndarray]) -> Grid:
        """Whole rows of patches from one plane, which keeps them in C order."""
        counts = tuple(map(len, starts))
        rows = max(_BATCH_FLOATS // (max(math.prod(self._coder.size), 256) * counts[-1]), 1)
        return Grid(counts, (1, rows, counts[-1])[-len(counts) :])

    def _add_batch(
        self, values: np.ndarray, corners: np.ndarray, changes: np.ndarray, weights: np.ndarray
    ) -> None:
        size, count = self._coder.size, len(corners)
        in_3d = np.zeros((count, 3), np.int64)
        in_3d[:, -len(size) :] = corners
        patches = np.empty((count, *(1, *size)[-3:]), np.float32)
        means, scales = np.empty((2, count))
        volume = (-1, *values.shape[-2:])
        cut_patches(values.reshape(volume), in_3d, patches, means, scales)
        coded = self._coder(patches.reshape(count, *size), values, corners, means, scales == 1)
        coded = np.ascontiguousarray(coded, np.float32).reshape(patches.shape)
        rule = (_BLEND, _MAX_BLEND, _MAX_CHANGE)
        sums = changes.reshape(volume), weights.reshape(volume)
        add_patches(patches, coded, scales, in_3d, rule, *sums)


def _starts(start: int, stop: int, length: int, size: int, stride: int) -> np.ndarray:
    """Along one axis, where the patches begin that overlap ``start:stop``."""
    last = max(length - size, 0)
    first = -(-max(start - size + 1, 0) // stride) * stride
    starts = np.arange(first, min(stop, last), stride)
    return np.append(starts, last) if last < stop else starts


def _store(values: np.ndarray, out: np.ndarray, where: np.ndarray | bool) -> None:
    """Convert to the type of ``out``: rounded and clipped, never wrapped."""
    if values.dtype != out.dtype:
        values = values.astype(float, copy=False)
        if out.dtype.kind == "f":
            most = float(np.finfo(out.dtype).max)
            values = np.where(np.isinf(values), values, values.clip(-most, most))
        else:
            limits = np.iinfo(out.dtype)
            most = float(limits.max) if limits.bits < 64 else math.nextafter(limits.max, 0)
            values = np.rint(np.nan_to_num(values)).clip(limits.min, most)
    np.copyto(out, values, casting="unsafe", where=where)
