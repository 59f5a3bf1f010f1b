"""Applies a network to a region of an image.

One program streams through the region and its wide halo, plane by plane: down from the image, and
up again to the screened scale. It keeps only rings, so memory does not grow with the depth. A
second program then runs the finer scales, in small tiles, and only where they are needed. In 3D it
computes their encoders again, which is quicker than storing them. In 2D, the planes are the rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Grid, Region, Shape, round_up
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.architecture import Architecture, as_planes, coarsened
from sepdask.kernels.network.compression import curves
from sepdask.kernels.network.ends import normalise, write_planar
from sepdask.kernels.network.filtering import Filters
from sepdask.kernels.network.forward import Forward, Pipeline
from sepdask.kernels.network.mixing import Mixing
from sepdask.kernels.network.packing import PackedParameters
from sepdask.kernels.network.program import Boxes, Program, rescaled
from sepdask.kernels.network.tensors import Tensor, aligned_zeros, padded
from sepdask.kernels.network.tiles import cover, fill_others

# Wide enough to share the cost of a tile's halo, and narrow enough to stay in the second cache.
_TILES = {2: (128, 1, 256), 3: (32, 32, 64)}
_TILE_IN_REACHES = 6
_TILES_IN_BAND = 2  # along y
_MIN_SHARE = 0.3
_MOST_JOINED_WEIGHTS = 256
_ONE = (1, 1, 1)


class Screen(NamedTuple):
    """Tells from the inputs of `Architecture.screened_stage` which cells may hold anything.

    Each row of ``weights`` ends with a bias, and gives a score. A cell with only negative
    scores gets the outputs ``fill``.
    """

    weights: np.ndarray
    fill: np.ndarray


class Voxels(NamedTuple):
    """A readable part of an image, (C, *spatial), that starts at ``origin``. The image starts at 0,
    and ends with it. ``scaling`` (C, 2) holds each channel's offset and scale."""

    data: np.ndarray
    origin: Shape
    scaling: np.ndarray


def run_network(
    network: Architecture,
    parameters: np.ndarray,
    voxels: Voxels,
    wanted: Region,
    keep: np.ndarray | None = None,
    screen: Screen | None = None,
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield parts of ``wanted`` with their outputs (n, *part.shape).

    Where ``keep``, which has the shape of ``wanted``, is false, outputs are missing or arbitrary.
    """
    data = voxels.data if network.ndim == 3 else voxels.data[:, :, None]
    scaling = np.ascontiguousarray(voxels.scaling, np.float32)
    if network.knees:
        scaling = np.hstack([scaling, curves(network.knees)])
    evaluation = _Evaluation(network, data.dtype, scaling, screen)
    evaluation.parameters.pack(parameters)
    wanted = Region(as_planes(wanted.start, 0), as_planes(wanted.stop))
    keep = None if keep is None else keep.reshape(wanted.shape)
    for part, values in evaluation.run(data, as_planes(voxels.origin, 0), wanted, keep):
        if network.ndim == 2:
            part, values = Region(part.start[::2], part.stop[::2]), values[:, :, 0]
        yield part, values


def working_bytes(network: Architecture, shape: Shape) -> int:
    """About the most memory that `run_network` takes for a region of ``shape``."""
    # Rings stop growing with the first axis, and a planner asks about many shapes.
    return _working_bytes(network, (min(shape[0], 2 * _TILES[network.ndim][0]), *shape[1:]))


@lru_cache(1024)
def _working_bytes(network: Architecture, shape: Shape) -> int:
    return _unused_evaluation(network).n_bytes(Region.whole(as_planes(shape)))


@lru_cache(4)
def _unused_evaluation(network: Architecture) -> _Evaluation:
    return _Evaluation(network, np.dtype(np.float32), np.zeros((network.n_channels, 2)), None)


def even_cells(box: Region, largest: Shape) -> list[Region]:
    """``box`` cut into cells of about one size, since a sliver would pay for a whole halo."""
    pairs = zip(box.shape, Grid(box.shape, largest).counts, strict=True)
    cell = tuple(max(-(-n // max(count, 1)), 1) for n, count in pairs)
    return [part.shifted(box.start) for part in Grid(box.shape, cell)]


def _as_boxes(box: Region) -> np.ndarray:
    return np.array([[box.start, box.stop]])


class _Evaluation:
    """The two programs of a network, and the tensors that pass from one to the other."""

    def __init__(
        self, network: Architecture, dtype: np.dtype, scaling: np.ndarray, screen: Screen | None
    ) -> None:
        ndim, network = network.ndim, network.row_by_row()
        self.parameters, self._screen = PackedParameters(network), screen
        self._data = Tensor(network.n_channels, _ONE, is_planar=True)
        self._out = Tensor(network.n_outputs, _ONE, is_planar=True, array=np.empty(0))
        coarse, fine = (Forward(network, self.parameters, prefetches=p) for p in (True, False))
        self._recorders, top = (coarse, fine), network.screened_scale

        def image(recorder: Forward) -> Tensor:
            floats = Tensor(network.n_channels, _ONE, is_planar=True)
            recorder.steps.append(normalise(floats, self._data, dtype, scaling))
            return floats

        if top == 0:
            values = fine.scales(0, image(fine))
        else:
            inputs, skipped = [image(coarse)], []
            for scale in range(top):
                encoded, pooled = coarse.encoder(scale, inputs[-1])
                encoded.is_stored = ndim == 2
                inputs.append(pooled)
                skipped.append(encoded)
            values = coarse.scales(top, inputs[-1])
            for scale in reversed(range(top)):
                if skipped[scale].is_stored:
                    values = fine.decoder(scale, skipped[scale], values)
                else:
                    source = inputs[scale] if scale else image(fine)
                    merged = fine.stages(network.encoder(scale), source, added=values)
                    values = fine.stages(network.decoder(scale), merged)
        self._write_outputs(fine, network)
        self._fine = Program(fine.steps, {self._out: (0, 0)})
        self._scores = screen and self._score(
            coarse, coarse.ends[network.screened_stage][0], screen
        )

        self._cell = network.cell(top) if top else (4, 4 if ndim == 3 else 1, 4)
        near = self._fine.boxes({self._out: _as_boxes(Region.whole(self._cell))}, None)
        self._shared = [t for step in coarse.steps for t in step.writes if t in near]
        self._reach = np.max([-box[0, 0] * t.cell for t, box in near.items()], axis=0)
        lengths = np.maximum(_TILES[ndim], _TILE_IN_REACHES * self._reach).tolist()
        self._tile = tuple(map(round_up, lengths, self._cell))
        self._band_rows = _TILES_IN_BAND * self._tile[1]
        # The tiles of a slab are run when the first program has passed it, with their reach.
        margins = {t: -int(near[t][0, 0, 0]) * t.cell[0] for t in self._shared}
        margins |= {self._scores: 0} if self._scores else {}
        times = {t: (-margin, margin + self._tile[0] - 1) for t, margin in margins.items()}
        self._coarse = Program(coarse.steps, times)

    def _write_outputs(self, fine: Forward, network: Architecture) -> None:
        """A last stage with few outputs would leave most lanes idle, so it joins their copying."""
        last = len(network.stages) - 1
        (source, values), mixed_by = fine.ends[last], None
        is_plain = not (any(network.filtered_taps(last)) or network.stages[last].residual)
        if is_plain and network.n_outputs * source.width <= _MOST_JOINED_WEIGHTS:
            fine.steps.pop()
            values, mixed_by = source, (self.parameters.addresses(last).matrix, values.width)
        fine.steps.append(write_planar(self._out, values, mixed_by))

    def _score(self, coarse: Forward, inputs: Tensor, screen: Screen) -> Tensor:
        (n_scores, length), width = screen.weights.shape, padded(len(screen.weights))
        self._weights = aligned_zeros((inputs.width + 1) * width).reshape(-1, width)
        self._weights[[*range(length - 1), -1], :n_scores] = screen.weights.T
        pipeline = Pipeline(Filters(inputs.width), Mixing(width))
        return coarse.step(pipeline, inputs, None, addresses=(self._weights.ctypes.data, 0, 0))

    def _largest_boxes(self, wanted: Region, image: Shape | None) -> tuple[Boxes, Boxes]:
        """Of the first program, and of any tile of the second."""
        whole = self._fine.boxes({self._out: _as_boxes(wanted)}, image)
        needed = {t: whole[t] for t in self._shared}
        if self._scores:
            needed[self._scores] = rescaled(whole[self._out], _ONE, self._cell)
        cells = coarsened(wanted, self._cell).shape
        tile = Region.whole(tuple(np.minimum(self._tile, np.multiply(cells, self._cell))))
        return self._coarse.boxes(needed, image), self._fine.boxes(
            {self._out: _as_boxes(tile)}, None
        )

    def n_bytes(self, wanted: Region) -> int:
        coarse, tile = self._largest_boxes(wanted, None)
        band = math.prod(map(min, wanted.shape, (self._tile[0], self._band_rows, wanted.shape[2])))
        outputs = 2 * FLOAT_BYTES * self._out.width * band
        return self._coarse.n_bytes(coarse) + self._fine.n_bytes(tile) + outputs

    def run(
        self, data: np.ndarray, origin: Shape, wanted: Region, keep: np.ndarray | None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        image = Region.whole(data.shape[1:]).shifted(origin).stop
        self._data.array, self._data.corner = np.moveaxis(data, 0, -1), origin
        whole, tile = self._largest_boxes(wanted, image)
        self._coarse.allocate(whole)
        self._fine.allocate(tile)
        table, time = self._coarse.table(whole) if whole else None, -(2**62)
        for slab in self._cut(wanted, 0, self._tile[0]):
            if table is not None:
                self._coarse.run(table, time, time := round_up(slab.stop[0], self._cell[0]))
            for band in self._cut(slab, 1, self._band_rows):
                cells = coarsened(band, self._cell)
                needed = np.ones(cells.shape, bool)
                if keep is not None:
                    needed = self._any_in_cells(keep[band.relative_to(wanted).slices], band)
                    if not needed.any():
                        continue
                if self._scores:
                    needed &= self._may_hold(cells, whole[self._scores][0, 0])
                yield band, self._outputs(band, needed, whole, image)

    def _cut(self, box: Region, axis: int, length: int) -> Iterator[Region]:
        """``box`` in parts of up to ``length`` along an axis, which share no cell."""
        first = box.start[axis] // self._cell[axis] * self._cell[axis]
        for at in range(first, box.stop[axis], length):
            start, stop = list(box.start), list(box.stop)
            start[axis], stop[axis] = max(at, start[axis]), min(at + length, stop[axis])
            yield Region(tuple(start), tuple(stop))

    def _any_in_cells(self, keep: np.ndarray, band: Region) -> np.ndarray:
        for axis, (start, step) in enumerate(zip(band.start, self._cell, strict=True)):
            if step > 1:
                before, after = start % step, -(start + keep.shape[axis]) % step
                whole = np.pad(keep.swapaxes(0, axis), [(before, after), (0, 0), (0, 0)])
                keep = np.any([whole[k::step] for k in range(step)], axis=0).swapaxes(0, axis)
        return np.ascontiguousarray(keep)

    def _may_hold(self, cells: Region, corner: np.ndarray) -> np.ndarray:
        assert self._screen and self._scores and self._scores.array is not None
        ring, (_, y, x) = self._scores.array, cells.shifted((-corner).tolist()).slices
        planes = np.arange(cells.start[0], cells.stop[0]) % len(ring)
        return ~(ring[planes, y, x, : len(self._screen.weights)].max(axis=-1) < 0)

    def _outputs(self, band: Region, needed: np.ndarray, whole: Boxes, image: Shape) -> np.ndarray:
        values = np.empty((self._out.width, *band.shape), np.float32)
        cell, tiles = np.array(self._cell), np.empty((needed.size, 2, 3), np.int64)
        margin = np.maximum(self._reach, 1) / cell
        if count := cover(needed, self._tile // cell, margin, _MIN_SHARE, tiles):
            tiles = (tiles[:count] + band.start // cell) * cell
            self._out.array, self._out.corner = np.moveaxis(values, 0, -1), band.start
            boxes = self._fine.boxes({self._out: tiles.clip(band.start, band.stop)}, image)
            self._fine.run(self._fine.table(boxes | {t: whole[t] for t in self._shared}))
        if not needed.all():
            fill = self._screen.fill if self._screen else np.zeros(len(values))
            fill_others(values, needed, cell, band.start % cell, fill.astype(np.float32))
        return values
