"""Average an image into a bounded number of cells, and find the tissue among those."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from numbers import Real
from typing import Any

import numpy as np

from sepdask.engine.job import Block, Job, Stage
from sepdask.engine.packs import Packs
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport
from sepdask.errors import InputError, SepdaskWarning
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.ome import image_attributes
from sepdask.io.output.packs import PACKS_GROUP, PackArray, pack
from sepdask.io.readers.arrays import MemoryReader
from sepdask.jobs.tissue.detection import find_in_channel, with_margin
from sepdask.jobs.tissue.spec import FindTissue
from sepdask.kernels.downsample import highest

_METHOD = 1  # raise it when the same job would give another mask
_CELL_VOXELS, _MAX_CELLS = 64, 2**22  # the least that a cell averages, and the most in a frame
TILE_VOXELS = 2**24
_BYTES_PER_CELL = 64
_MAX_SHARE = 0.9  # beyond it, what is left out is likelier the dimmest tissue than empty space
_KEPT_WHOLE = (
    "No empty space could be told from the tissue, so the mask keeps all of it. If the background "
    "is {other}, give --background {other}; if it is uneven, give --threshold."
)


@dataclass(frozen=True)
class TissueReport(JobReport):
    """``fraction`` is the share of the image that the mask keeps. It is None after a part."""

    fraction: float | None = None

    def description(self) -> dict[str, str]:
        found = {} if self.fraction is None else {"tissue": f"{self.fraction:.1%} of the image"}
        return found | super().description()


def prepare(spec: FindTissue) -> PreparedJob[TissueReport]:
    """Open the level to read, and return the job."""
    out, threshold = spec.destination(), spec.threshold
    is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
    if threshold is not None and not (is_number and math.isfinite(threshold)):
        raise InputError(f"threshold is {threshold!r}, but must be an intensity of the image.")
    finest = cropped(as_image(spec.image, **spec.reading), spec.region)
    voxels = math.prod(finest.spatial_shape)
    cells = min(-(-voxels // _CELL_VOXELS), _MAX_CELLS)
    level, steps = _coarse_level(spec, finest, cells)
    source = with_channels(level, channel_indices(finest, spec.channel))
    sizes = np.abs(steps * (finest.voxel_size or 1))
    cell = _doubled((1,) * len(sizes), sizes, source.spatial_shape, cells)
    like = _coarser(finest, Grid(source.spatial_shape, cell).counts, steps * cell)
    sign = 1 if spec.background == "dark" else -1
    bound = None if threshold is None else sign * float(threshold)
    finder = _Finder(source, cell, sign, math.sqrt(steps.prod()), bound, spec.margin)
    fingerprint = {
        "kind": "tissue",
        "image": out.fingerprint(source, "image"),
        "voxel_size": finest.voxel_size,
        "background": spec.background,
        "threshold": None if threshold is None else float(threshold),
        "margin": spec.margin,
        "method": _METHOD,
    }

    def finish(ran: JobReport) -> TissueReport:
        if not ran.complete:
            return TissueReport(**vars(ran))
        mask = as_image(ran.output)
        whole, frames = Region.whole(mask.spatial_shape), range(mask.n_frames)
        shares = [mask.read(whole, frame=frame).mean() for frame in frames]
        return TissueReport(**vars(ran), fraction=float(np.mean(shares)))

    job = Job(fingerprint, finder.work, partial(finder.build, like, out.pyramid(like)), (source,))
    return out.prepare_with(job, like, finish)


def _coarse_level(spec: FindTissue, finest: Image, cells: int) -> tuple[Image, np.ndarray]:
    """Return the coarsest level that has a voxel for each cell, and its voxel in the finest's."""
    axes = finest.spatial_axes
    if spec.level is not None or spec.region is not None or not finest.stored.has_levels:
        return finest, np.ones(len(axes))
    found = first = as_image(spec.image, axes=spec.axes)
    with suppress(InputError):  # which is how a reader says that there are no more
        for level in count(1):
            coarser = as_image(spec.image, axes=spec.axes, level=level)
            if math.prod(coarser.spatial_shape) < cells:
                break
            found = coarser
    if all(first.scale.get(axis) and found.scale.get(axis) for axis in axes):
        return found, np.array([found.scale[axis] / first.scale[axis] for axis in axes])
    return found, np.divide(first.spatial_shape, found.spatial_shape)


def _doubled(box: Shape, sizes: np.ndarray, shape: Shape, most: int) -> Shape:
    """Double a box's shortest side, for voxels of ``sizes``, until ``most`` cover ``shape``."""
    sides = list(box)
    while len(Grid(shape, tuple(sides))) > most:
        short = [i for i in reversed(range(len(box))) if sides[i] < shape[i]]
        sides[min(short, key=lambda i: sides[i] * sizes[i])] *= 2
    return tuple(sides)


def _coarser(image: Image, counts: Shape, factors: np.ndarray) -> Image:
    """Return an empty image over the same field, whose voxels are larger by ``factors``."""
    stored = image.stored
    shape, scale, origin = list(stored.pixels.shape), dict(stored.scale), dict(stored.origin)
    for axis, length, factor in zip(image.spatial_axes, counts, factors.tolist(), strict=True):
        i, step = image.positions[axis], image.scale.get(axis, 1.0)
        shape[i], scale[i] = length, step * factor
        origin[i] = origin.get(i, 0.0) + (factor - 1) / 2 * step
    pixels = MemoryReader(np.broadcast_to(np.uint8(0), shape))
    return image.like(replace(stored, pixels=pixels, scale=scale, origin=origin))


@dataclass(frozen=True)
class _Finder:
    """``sign`` makes tissue bright. ``noise_gain`` undoes the averaging of a coarse level."""

    source: Image
    cell: Shape
    sign: int
    noise_gain: float
    threshold: float | None
    margin: int

    @property
    def work(self) -> MemoryModel:
        shape = Grid(self.source.spatial_shape, self.cell).counts
        scratch = (_BYTES_PER_CELL + 8 * self.source.n_channels) * math.prod(shape)
        return MemoryModel(
            shape, self.source.n_frames, shape, (0,) * len(shape), 0, 1, scratch_bytes=scratch
        )

    def build(
        self, like: Image, pyramid: Pyramid, layout: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        source = self.source
        frames, shape = source.n_frames, source.spatial_shape
        tile = _doubled(
            self.cell, np.ones(len(shape)), shape, -(-2 * math.prod(shape) // TILE_VOXELS)
        )
        packs = PackArray.named("means", frames, shape, replace(layout, chunk=tile, shard=tile))
        reading = MemoryModel.of(
            TimingSample(source, lambda sample: replace(self, source=sample).average),
            None,
            None,
            channels=range(source.n_channels),
            halo=(0,) * len(shape),
            written_bytes=4,  # while a channel of a tile is added up
        )
        averaging = Stage("means", (packs,), reading, self.average, title="Averaging")
        axes = source.axes.replace("c", "")
        mask = OutputArray("0", np.dtype("u1"), axes, frames, 1, like.spatial_shape, layout)
        find = partial(self.find, Packs(pyramid.folder, averaging.record))
        finding = Stage("tissue", (mask,), self.work, find, is_reduction=True)
        groups = {"": image_attributes(mask, like, pyramid.steps, "tissue"), PACKS_GROUP: {}}
        return [averaging, *pyramid.stages(finding, [[highest]])], groups

    def average(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Yield for each tile its cells' means, and their noise along one row."""
        data = self.source.read(block.region, frame=block.frame)
        rows = tuple(slice(None, None, side) for side in self.cell[:-1])
        for tile in block.shards.values():
            means, noise = [], []
            for values in data[:, *tile.relative_to(block.region).slices]:
                if values.dtype.kind == "f":
                    values = np.nan_to_num(values, posinf=0, neginf=0)
                means.append(_means(values, self.cell))
                row = values[rows].astype(np.float32)
                steps = np.abs(np.diff(row, prepend=row[..., [min(1, row.shape[-1] - 1)]]))
                noise.append(_means(steps, (*[1] * len(rows), self.cell[-1])))
            yield [pack({"means": np.array(means), "noise": np.array(noise)})]

    def find(self, packs: Packs, block: Block) -> Iterator[list[np.ndarray]]:
        """Yield the shards of one frame's mask."""
        shape, numbers = self.work.shape, packs.of_frame(block.frame)
        means, noise = np.empty((2, self.source.n_channels, *shape), np.float32)
        for number, found in zip(numbers, packs.each(numbers), strict=True):
            tile = packs.record.shards.locate(number)[1]
            box = Region(*(Grid(corner, self.cell).counts for corner in (tile.start, tile.stop)))
            means[:, *box.slices], noise[:, *box.slices] = found["means"], found["noise"]
        pairs = zip(self.sign * means, self.noise_gain * noise, strict=True)
        tissue = np.any([find_in_channel(*pair, self.threshold) for pair in pairs], axis=0)
        tissue = with_margin(tissue, self.margin)
        if not 0 < tissue.mean() < _MAX_SHARE:
            other = "bright" if self.sign > 0 else "dark"
            warnings.warn(_KEPT_WHOLE.format(other=other), SepdaskWarning, stacklevel=2)
            tissue[...] = True
        for shard in block.shards.values():
            yield [tissue[None, *shard.slices].astype(np.uint8)]


def _means(values: np.ndarray, cell: Shape) -> np.ndarray:
    """Average over cells. Those at the far edges may be short."""
    for axis, side in enumerate(cell):
        moved = np.moveaxis(values, axis, 0)
        total = moved[::side].astype(np.float32)
        for offset in range(1, min(side, len(moved))):
            total[: len(moved[offset::side])] += moved[offset::side]
        total[:-1] /= side
        total[-1] /= (len(moved) - 1) % side + 1
        values = np.moveaxis(total, 0, axis)
    return values
