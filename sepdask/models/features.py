"""From voxels to filter responses: a normalisation, then one bank for each channel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, frozen_array
from sepdask.filters.banks import (
    Bank,
    FilterBank,
    bank_from_archive,
    bank_to_archive,
    one_slice_deep,
)
from sepdask.filters.convolution import check_bank, program_for
from sepdask.geometry import Grid, Region, Shape
from sepdask.kernels.borders import fold, gather
from sepdask.kernels.separable.load_rows import read_box
from sepdask.kernels.separable.program import Layer, tiles_of
from sepdask.kernels.separable.workspace import Workspace

_WINDOWS_AT_ONCE = 1024


class NotFiniteError(InputError):
    """The image holds NaN or infinity at ``position``, within reach of a voxel that is wanted."""

    def __init__(self, position: Shape, name: str = "the image", frame: int | None = None) -> None:
        super().__init__(position, name, frame)
        self.position, self.name, self.frame = position, name, frame

    def within(self, name: str, origin: Shape, frame: int | None = None) -> NotFiniteError:
        """The same error, for data that was cut from an image at ``origin``."""
        return NotFiniteError(tuple(np.add(self.position, origin).tolist()), name, frame)

    def __str__(self) -> str:
        place = {} if self.frame is None else {"t": self.frame}
        place |= dict(zip("zyx"[-len(self.position) :], self.position, strict=True))
        where = ", ".join(f"{axis}={index}" for axis, index in place.items())
        return (
            f"There is NaN or infinity in {self.name} at {where}. Replace such values, or give a "
            "mask that stays beyond the filters' reach from them. A job that has begun "
            "must then start again (--overwrite)."
        )


@dataclass(frozen=True, eq=False)
class Normalisation:
    """``(x - offset) * scale``, with one of each for every channel."""

    offset: np.ndarray
    scale: np.ndarray

    def __post_init__(self) -> None:
        for name in ("offset", "scale"):
            object.__setattr__(self, name, frozen_array(name, getattr(self, name), ndim=1))
        if self.offset.shape != self.scale.shape or (self.scale <= 0).any():
            raise InputError("a normalisation needs an offset and a positive scale per channel")

    @property
    def scaling(self) -> np.ndarray:
        """(C, 2), as the kernels take it."""
        return np.stack([self.offset, self.scale], axis=1)


@dataclass(frozen=True, eq=False)
class Features:
    """The responses of every channel to its bank, channel by channel."""

    normalisation: Normalisation
    banks: tuple[Bank, ...]

    def __post_init__(self) -> None:
        if len(self.banks) != len(self.normalisation.offset):
            raise InputError("there must be one bank for each normalised channel")
        for bank in self.banks:
            check_bank(bank)
        layouts = {
            tuple((name, array.shape) for name, array in bank_to_archive(bank).arrays.items())
            for bank in self.banks
        }
        if len(layouts) != 1:
            raise InputError("the channels' banks must be of one kind and shape")

    def __len__(self) -> int:
        return sum(len(bank) for bank in self.banks)

    @property
    def halo(self) -> Shape:
        return tuple(n // 2 for n in self.banks[0].size)

    def one_slice_deep(self) -> Features:
        return Features(self.normalisation, tuple(map(one_slice_deep, self.banks)))

    def sweep(
        self,
        data: np.ndarray,
        region: Region,
        *,
        layers: Sequence[Layer] = (),
        keep: np.ndarray | None = None,
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield tiles of ``region`` with their responses, or the outputs of ``layers`` on those.

        ``data`` is (C, *spatial), and is reflected at its edges. Tiles are relative to ``region``,
        and those with nothing to ``keep`` are left out. The array, (n, *tile.shape), is reused.
        """
        program = program_for(*_narrowed(self.banks, layers))
        n_outputs = program.widths[-1]
        tiles = tiles_of(region.shape, n_planes=max(n_outputs, len(data)))
        workspace = Workspace(program, tiles.cell)
        buffer = np.empty(n_outputs * tiles[0].size, np.float32)
        scaling = self.normalisation.scaling
        for tile, wanted in wanted_tiles(tiles, keep):
            values = buffer[: n_outputs * tile.size].reshape(n_outputs, *tile.shape)
            context = program.context(tile.shifted(region.start))
            if not workspace.run(data, context, values, scaling=scaling):
                refuse_if_reached(data, context, program.size, wanted)
            yield tile, values

    def at(self, data: np.ndarray, region: Region, keep: np.ndarray) -> np.ndarray:
        """The responses (n, features) at the voxels of ``region`` to ``keep``, in C order."""
        order = np.cumsum(keep).reshape(keep.shape) - 1
        out = np.empty((int(keep.sum()), len(self)), np.float32)
        if not isinstance(self.banks[0], FilterBank):
            for tile, values in self.sweep(data, region, keep=keep):
                here = keep[tile.slices]
                out[order[tile.slices][here]] = values[:, here].T
            return out
        # Non-separable filters are too slow to run everywhere for the sake of a few voxels.
        program = program_for(self.banks)
        taps = np.asarray(program.first)[:, :-1]
        for tile, wanted in wanted_tiles(tiles_of(region.shape, n_planes=len(data)), keep):
            context = program.context(tile.shifted(region.start))
            padded = np.empty((len(data), *context.shape), np.float32)
            self._fill(data, context, program.size, wanted, padded)
            windows = sliding_window_view(padded, (1, *program.size))
            places = np.argwhere(keep[tile.slices])
            for some in np.array_split(places, -(-len(places) // _WINDOWS_AT_ONCE)):
                patches = windows[:, *some.T].reshape(len(data), len(some), -1)
                out[order[tile.slices][*some.T]] = np.hstack(list(patches @ taps))
        return out

    def fill(
        self,
        data: np.ndarray,
        region: Region,
        halo: Shape,
        wanted: np.ndarray | None,
        out: np.ndarray,
    ) -> None:
        """Write ``region`` and its ``halo``, normalised, into the contiguous ``out`` (C, ...)."""
        self._fill(data, region.padded(halo), tuple(2 * n + 1 for n in halo), wanted, out)

    def _fill(
        self,
        data: np.ndarray,
        context: Region,
        size: Shape,
        wanted: np.ndarray | None,
        out: np.ndarray,
    ) -> None:
        if not read_box(data, context, self.normalisation.scaling, out):
            refuse_if_reached(data, context, size, wanted)

    def to_archive(self) -> Archive:
        arrays = {"offset": self.normalisation.offset, "scale": self.normalisation.scale}
        parts = {f"bank{c}": bank_to_archive(bank) for c, bank in enumerate(self.banks)}
        parts["normalisation"] = Archive("linear", {}, arrays)
        return Archive.of_parts("banks", {"n_banks": len(self.banks)}, parts)

    @classmethod
    def from_archive(cls, archive: Archive) -> Features:
        stored = archive.part("normalisation")
        if (archive.kind, stored.kind) != ("banks", "linear"):
            raise InputError(f"its features are of an unknown kind, {archive.kind} {stored.kind}")
        banks = (
            bank_from_archive(archive.part(f"bank{c}")) for c in range(archive.meta["n_banks"])
        )
        return cls(Normalisation(stored.arrays["offset"], stored.arrays["scale"]), tuple(banks))


def wanted_tiles(
    tiles: Grid, keep: np.ndarray | None
) -> Iterator[tuple[Region, np.ndarray | None]]:
    """Each tile with something to keep, and its part of ``keep``."""
    for tile in tiles:
        wanted = None if keep is None else keep[tile.slices]
        if wanted is None or wanted.any():
            yield tile, wanted


def _narrowed(
    banks: Sequence[Bank], layers: Sequence[Layer]
) -> tuple[Sequence[Bank], Sequence[Layer]]:
    """Fold the first layer into non-separable filters, where that leaves fewer of them."""
    plain = [bank.filters for bank in banks if isinstance(bank, FilterBank)]
    if not plain or not layers or len(layers[0].biases) >= len(plain[0]):
        return banks, layers
    first = layers[0]
    folded = [
        # Summed one by one, as BLAS would give different bits on different CPUs.
        FilterBank(sum(map(np.multiply.outer, weights.astype(float), filters)))
        for weights, filters in zip(np.split(first.weights, len(plain)), plain, strict=True)
    ]
    add_channels = np.tile(np.eye(len(first.biases), dtype=np.float32), (len(plain), 1))
    return folded, [first._replace(weights=add_channels), *layers[1:]]


def refuse_if_reached(
    data: np.ndarray, context: Region, size: Shape, wanted: np.ndarray | None
) -> None:
    """Raise if a window of ``size`` around a wanted voxel holds NaN or infinity."""
    from scipy.ndimage import maximum_filter

    values = np.empty((len(data), *context.shape), np.float32)
    gather(data, context, values)
    bad = ~np.isfinite(values).all(axis=0)
    if wanted is not None:
        placed = np.pad(wanted, [(n // 2, (n - 1) // 2) for n in size])
        bad &= maximum_filter(placed, size, mode="constant", origin=[n % 2 - 1 for n in size])
    if bad.any():
        index = np.add(np.unravel_index(bad.argmax(), bad.shape), context.start)
        folded = (fold(i, n, "reflect") for i, n in zip(index, data.shape[1:], strict=True))
        raise NotFiniteError(tuple(map(int, folded)))
