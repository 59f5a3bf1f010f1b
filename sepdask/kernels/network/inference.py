"""Applies a network to a region of an image, one scale and one tile at a time.

On the way down, each scale runs its encoder over all that the coarser scales need, and keeps only
the pooled result. On the way up, it runs its encoder again and then its decoder, but only around
what is wanted. So the wide halo costs little more than the first stage, and no tensor of the
finest scale is ever stored. Within a tile, each stage keeps a short ring of planes, or in 2D
of rows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from sepdask.geometry import Grid, Region, Shape, round_up
from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.architecture import Architecture, as_planes, coarsened, refined
from sepdask.kernels.network.filtering import apply_filters
from sepdask.kernels.network.mixing import mix
from sepdask.kernels.network.resampling import add_upsampled, copy, downsample, pad
from sepdask.kernels.network.tape import Memory, Tape, Tensor

Reader = Callable[[Region], np.ndarray]
"""Returns the float32 values (C, *box.shape) in a box of one scale."""

# Wide enough to share the cost of a scale's own halo, and narrow enough to stay in cache.
_TILES = {2: (512, 1024), 3: (256, 64, 192)}
_TILE_IN_REACHES = 6
_PROGRAMS_KEPT = 3  # for the first, middle and last tiles of a row


class _Field:
    """The values of one scale in a ``box``. Those that are never written stay 0."""

    def __init__(self, n_channels: int, box: Region) -> None:
        # Vectors are read past the end of a row.
        memory = np.zeros(n_channels * box.size + LANES, np.float32)
        self._values, self._box = memory[:-LANES].reshape(n_channels, *box.shape), box

    def __call__(self, box: Region) -> np.ndarray:
        return self._values[:, *box.relative_to(self._box).slices]


def run_network(
    network: Architecture,
    parameters: np.ndarray,
    read: Reader,
    image: Region,
    wanted: Region,
    is_needed: Callable[[Region], bool],
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield each tile of ``wanted`` that ``is_needed``, with its outputs (n, *tile.shape).

    Boxes are in the coordinates in which pooled cells start at 0. Edges repeat outside ``image``.
    """
    evaluation = _Evaluation(network, parameters, image)
    run = evaluation.prepare(0, read, wanted)
    for tile in filter(is_needed, evaluation.tiles(0, wanted)):
        run(tile, outputs := np.empty((network.n_outputs, *tile.shape), np.float32))
        yield tile, outputs


def stored_bytes(network: Architecture) -> tuple[float, float]:
    """What the coarser scales hold: for each voxel of a region with its halo, and without."""
    scales = range(1, len(network.pooling) + 1)
    widths = [network.n_inputs(network.encoder(s)[0]) / math.prod(network.cell(s)) for s in scales]
    # Every scale's inputs, and the outputs of one.
    return FLOAT_BYTES * sum(widths), FLOAT_BYTES * max(widths, default=0)


def tile_bytes(network: Architecture, shape: Shape) -> int:
    """About the most memory that `run_network` holds for the tiles of a region of ``shape``."""
    tiles = 0
    for scale in range(len(network.pooling) + 1):
        region = coarsened(Region.whole(shape), network.cell(scale))
        tile = Region.whole(tuple(map(min, region.shape, _tile_shape(network, scale))))
        nz, ny, nx = as_planes(tile.padded(_own_reach(network, scale)).shape)
        stages = [k for k, stage in enumerate(network.stages) if stage.scale == scale]
        rings = (min(2 * as_planes(network.stages[k].reach, 0)[0] + 1, nz) for k in stages)
        widths = [network.n_inputs(k) for k in stages]
        planes = _PROGRAMS_KEPT * (sum(map(operator.mul, widths, rings)) + 2 * max(widths))
        planes *= 1 if ny > 1 else 3  # a row has room for one above it and one below
        ends = (network.n_channels + 3 * network.n_outputs) * nz * (scale == 0)
        tiles = max(tiles, (planes + ends) * ny * nx)
    return FLOAT_BYTES * tiles


def _own_reach(network: Architecture, scale: int) -> Shape:
    halves = network.reach(network.encoder(scale)), network.reach(network.decoder(scale))
    return tuple(map(sum, zip(*halves, strict=True)))


def _tile_shape(network: Architecture, scale: int) -> Shape:
    pairs = zip(_TILES[network.ndim], _own_reach(network, scale), strict=True)
    return tuple(max(length, _TILE_IN_REACHES * reach) for length, reach in pairs)


def even_cells(box: Region, largest: Shape) -> list[Region]:
    """``box`` cut into cells of about one size, since a sliver would pay for a whole halo."""
    counts = Grid(box.shape, largest).counts
    # Even lengths meet the pooled cells alike, so that they can share a program.
    pairs = zip(box.shape, counts, strict=True)
    cell = tuple(round_up(max(-(-n // max(count, 1)), 1), 2) for n, count in pairs)
    return [part.shifted(box.start) for part in Grid(box.shape, cell)]


class _Evaluation:
    def __init__(self, network: Architecture, parameters: np.ndarray, image: Region) -> None:
        self._network, self._image = network, image
        self._program = lru_cache(_PROGRAMS_KEPT)(
            partial(_Program, network.row_by_row(), parameters)
        )
        self._factors = [*network.pooling, (1,) * network.ndim]

    def tiles(self, scale: int, box: Region) -> list[Region]:
        return even_cells(box, _tile_shape(self._network, scale))

    def prepare(
        self, scale: int, read: Reader, wanted: Region
    ) -> Callable[[Region, np.ndarray], None]:
        """Run the coarser scales. Return a function that writes this scale's outputs in a tile."""
        network, factors, coarse = self._network, self._factors[scale], None
        reach = _own_reach(network, scale)
        if scale < len(network.pooling):
            merged = wanted.padded(network.reach(network.decoder(scale)))
            needed = self._inside(scale + 1, coarsened(merged, factors))
            run_coarser = self.prepare(scale + 1, self._pooled(scale, read, needed), needed)
            width = network.stages[network.encoder(scale)[-1]].width
            coarse = _Field(width, coarsened(wanted.padded(reach), factors))
            for tile in self.tiles(scale + 1, needed):
                run_coarser(tile, coarse(tile))

        def run(tile: Region, out: np.ndarray) -> None:
            box = self._aligned(scale, tile.padded(reach))
            added = coarse(coarsened(box, factors)) if coarse else None
            self._program(scale, box.shape, True).run(read(box), added, tile.relative_to(box), out)

        return run

    def _pooled(self, scale: int, read: Reader, needed: Region) -> _Field:
        """The inputs of the next coarser scale, for its outputs in ``needed``."""
        network, factors = self._network, self._factors[scale]
        encoder, context = network.encoder(scale), network.context(scale + 1, needed)
        pooled = _Field(network.stages[encoder[-1]].width, self._aligned(scale + 1, context))
        reach, cells = network.reach(encoder), self._inside(scale + 1, context)
        largest = coarsened(Region.whole(_tile_shape(network, scale)), factors).shape
        for tile in even_cells(cells, largest):
            box = self._aligned(scale, refined(tile, factors).padded(reach))
            part = tile.relative_to(coarsened(box, factors))
            self._program(scale, box.shape, False).run(read(box), None, part, pooled(tile))
        return pooled

    def _inside(self, scale: int, box: Region) -> Region:
        image = coarsened(self._image, self._network.cell(scale))
        return Region(
            tuple(map(max, box.start, image.start)), tuple(map(min, box.stop, image.stop))
        )

    def _aligned(self, scale: int, box: Region) -> Region:
        """``box`` within the image, starting where a pooled cell does."""
        factors = self._factors[scale]
        return self._inside(
            scale, Region(refined(coarsened(box, factors), factors).start, box.stop)
        )


class _Program:
    """One scale on a box of ``shape``: its encoder, and then its decoder or else the pooling."""

    def __init__(
        self, network: Architecture, parameters: np.ndarray, scale: int, shape: Shape, decodes: bool
    ) -> None:
        memory = self._memory = Memory()
        encoder, decoder = network.encoder(scale), network.decoder(scale) if decodes else range(0)
        self._factors = factors = (*network.pooling, (1, 1, 1))[scale]
        shape, padding, stages = as_planes(shape), network.padding(scale), [*encoder, *decoder]
        reaches = [network.stages[k].reach for k in stages]
        depths = [*(2 * reach[0] + 1 for reach in reaches), factors[0]]
        n_channels = network.n_inputs(stages[0]) if scale else network.n_channels
        self._input = values = memory.tensor(n_channels, shape, padding, depths[0])
        lines = memory.tensor(2, shape, padding, 1)
        scratch = memory.tensor(max(map(network.n_inputs, stages)), shape, padding, 1)
        # The copies in and out, and the addition, get their operands when a tile is run.
        operations, lag = [copy(values, values)], 0
        for k, reach, depth in zip(stages, reaches, depths[1:], strict=True):
            stage, mixed = network.stages[k], values
            if decoder and k == decoder[0]:
                self._addition = (len(operations), values, lag)
                operations.append(copy(values, values))
            if filters := network.filters(parameters, k):
                mixed = scratch._replace(n_channels=network.n_inputs(k))
                operations.append(pad(values, reach[1:]).delayed(lag))
                lag += reach[0]
                operations.append(apply_filters(filters, mixed, values, lines).delayed(lag))
            output = memory.tensor(stage.width, shape, padding, depth)
            weights, skipped = network.mixing(parameters, k), values if stage.residual else None
            mixing = mix(
                output, mixed, weights.ctypes.data, skipped, rectify=network.is_rectified(k)
            )
            operations.append(mixing.delayed(lag))
            values = output
        self._stride = 1 if decodes else factors[0]
        if not decodes:
            cells = coarsened(Region.whole(shape), factors).shape
            pooled = memory.tensor(values.n_channels, cells, (0, 0), 1)
            if shape[1] % factors[1] or shape[2] % factors[2]:
                operations.append(pad(values, (1, 1)).delayed(lag))
            lag += factors[0] - 1
            operations.append(
                downsample(pooled, values, factors, mean=True).delayed(lag, factors[0])
            )
            values = pooled
        self._output, self._lag, self._tape = values, lag, Tape([*operations, copy(values, values)])

    def run(
        self, inputs: np.ndarray, coarse: np.ndarray | None, part: Region, out: np.ndarray
    ) -> None:
        """Write a ``part`` of the output to ``out``. ``coarse`` is the coarser scale's output."""
        part = Region(as_planes(part.start, 0), as_planes(part.stop))
        self._tape[0] = copy(self._input, _described(inputs))
        if coarse is not None:
            index, values, lag = self._addition
            addition = add_upsampled(values, values, _described(coarse), self._factors)
            self._tape[index] = addition.delayed(lag)
        written = copy(_described(out), self._output.cropped(part), part.start[0])
        self._tape[-1] = written.delayed(self._lag + self._stride * part.start[0], self._stride)
        self._tape.run()


def _described(array: np.ndarray) -> Tensor:
    return Tensor.of(array if array.ndim == 4 else array[:, :, None])
