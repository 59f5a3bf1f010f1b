"""Denoises one channel tile by tile: stabilise the noise, remove it, and transform back."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.sweeps import sweep_on_threads
from sepdask.geometry import Grid, Region, Shape
from sepdask.kernels.constant import is_constant
from sepdask.models.denoising.noise import Noise
from sepdask.models.denoising.patch_coding import Atoms, PatchCoder, patch_coder
from sepdask.models.denoising.refinement import refined_change, refinement_halo

DENOISING_VERSION = 1
"""Goes up with any change to the bits that a denoiser gives for the same settings."""

SCRATCH_BYTES = {2: 64 * 2**20, 3: 80 * 2**20}
"""What a thread holds while it denoises a tile, by the number of axes."""

_TILES = {2: (512, 512), 3: (64, 128, 128)}
# In sigmas. Such values carry no noise in their digits, and their squares would overflow float32.
_HIGHEST = 1e15


@dataclass(frozen=True)
class ChannelData:
    """The ``values`` in ``box`` of an image of ``shape``, and which of them count."""

    values: np.ndarray
    inside: np.ndarray | None
    box: Region
    shape: Shape

    def within(self, box: Region) -> ChannelData:
        slices = box.relative_to(self.box).slices
        inside = None if self.inside is None else self.inside[slices]
        return ChannelData(self.values[slices], inside, box, self.shape)

    def where_finite(self) -> ChannelData:
        finite = np.isfinite(self.values)
        if finite.all():
            return self
        inside = finite if self.inside is None else finite & self.inside
        return ChannelData(self.values, inside, self.box, self.shape)

    def check_finite(self, name: str, leading: dict[str, int]) -> None:
        """Raise if a value that counts is not finite. ``leading`` is its frame and channel."""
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
    """Denoises by sparse coding with ``atoms``; without them, values only change their type.

    ``refine`` adds coarser scales and a Wiener filter.
    """

    noise: Noise
    atoms: Atoms | None
    stride: Shape
    refine: bool

    @property
    def halo(self) -> Shape:
        if self.atoms is None:
            return (0,) * len(self.stride)
        size = tuple(self.atoms.size)
        return refinement_halo(size) if self.refine else tuple(n - 1 for n in size)

    @cached_property
    def _coder(self) -> PatchCoder:
        assert self.atoms is not None
        return patch_coder(self.atoms)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the coder out, as each process makes its own."""
        return {name: value for name, value in vars(self).items() if name != "_coder"}

    def fill(self, data: ChannelData, region: Region, out: np.ndarray, threads: int = 1) -> None:
        """Write the result in ``region`` to ``out``. ``data`` holds that region and its halo."""

        def sweep(tiles: Iterable[Region]) -> None:
            # What overflows, or is NaN, does not count.
            with np.errstate(over="ignore", invalid="ignore"):
                for tile in tiles:
                    self._fill_tile(data, tile.shifted(region.start), out[tile.slices])

        sweep_on_threads(sweep, Grid(region.shape, _TILES[len(region.shape)]), threads)

    def _fill_tile(self, data: ChannelData, tile: Region, out: np.ndarray) -> None:
        own = data.within(tile)
        result, changed = own.values, None
        if self.atoms is not None and (own.inside is None or own.inside.any()):
            context = data.within(tile.grown(self.halo, data.shape))
            is_whole = context.inside is None or context.inside.all()
            # Constant patches equal their means, so nothing changes. Masked ones may be rounded.
            if not (is_whole and is_constant(context.values)):
                change = self._change(context, tile)
                # What has no noise, and so no change, needs no correction of bias either.
                changed = np.abs(change) > 0
                result = np.where(changed, self.noise.restore(own.values, change), own.values)
        if not np.can_cast(own.values.dtype, out.dtype):
            counted = result if own.inside is None else result[own.inside]
            check_range(counted, out.dtype, self.noise, sigmas=3, name="the image")
        _store(own.values, out, True)
        if changed is not None:
            _store(result, out, changed)

    def _change(self, data: ChannelData, tile: Region) -> np.ndarray:
        """What to add to the stabilised values in ``tile``; NaN where they do not count."""
        values = self.noise.stabilise(data.values)
        values[np.abs(values) > _HIGHEST] = np.nan
        if data.inside is not None:
            values[~data.inside] = np.nan
        if self.refine:
            return refined_change(self._coder, self.stride, values, data.box, data.shape, tile)
        return self._coder.change(values, data.box, data.shape, tile, self.stride)


def check_range(
    values: np.ndarray, dtype: np.dtype, noise: Noise, *, sigmas: float, name: str
) -> None:
    """Raise if ``dtype`` would clip ``values`` by more than so many ``sigmas`` of their noise."""
    if not values.size:
        return
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    low, high = float(limits.min), float(limits.max)
    for value in float(values.min()), float(values.max()):
        limit = min(max(value, low), high)
        if abs(value - limit) > sigmas * noise.sigma_at(max(value, limit)) + 0.5:
            raise InputError(
                f"dtype is {dtype.name}, which holds {low:g} to {high:g}, but {name} reaches "
                f"{value:.6g}. Values are never rescaled. Leave dtype out, or give one that holds "
                "them. A job that has begun must then start again (--overwrite)."
            )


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
