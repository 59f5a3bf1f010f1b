"""Find and paint the pieces of each shard. They are found anew, which is quicker than storage."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.engine.job import Block
from sepdask.engine.packs import Packs
from sepdask.errors import JobError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.output.packs import pack
from sepdask.jobs.measure.selection import Selection
from sepdask.kernels.morphology.components import Pieces

SEEDS, HOLES, OBJECTS = "seeds", "holes", "objects"


@dataclass(frozen=True)
class Round:
    """One pass of labelling. It keeps components whose weight is from ``least`` to ``most``.

    The weight counts voxels over the high threshold, touches of the image's edge, or voxels.
    """

    name: str
    connectivity: int
    least: int
    most: float = math.inf


def rounds_for(selection: Selection, connectivity: int, min_size: int, fill: bool) -> list[Round]:
    rounds = [Round(SEEDS, connectivity, 1)] if selection.hysteresis else []
    if fill:
        rounds.append(Round(HOLES, 1, 0, 0))
    return [*rounds, Round(OBJECTS, connectivity, min_size)]


def in_3d(region: Region) -> Region:
    return Region((0, *region.start)[-3:], (1, *region.stop)[-3:])


@dataclass(frozen=True)
class Finder:
    """Finds the pieces of the last of ``rounds``. ``merges`` are the finished rounds' results."""

    selection: Selection
    intensity: Image | None
    rounds: tuple[Round, ...]
    merges: tuple[Packs, ...]

    def describe(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Yield a pack of each shard's faces and its pieces' sums, in image coordinates (zyx)."""
        kind, light = self.rounds[-1].name, None
        if self.intensity is not None and kind == OBJECTS:
            light = self.intensity.read(block.region, frame=block.frame)
        whole = in_3d(Region.whole(self.selection.source.spatial_shape))
        for number, values, objects, pieces in self._shards(block):
            shard = block.shards[number]
            corner = np.array(in_3d(shard).start)
            voxels, starts, stops, moments = pieces.geometry()
            first = np.ravel_multi_index(tuple((pieces.first_voxels + corner).T), whole.stop)
            found = {
                "first": first,
                "class": pieces.values.astype(np.int64),
                **_faces(pieces, len(shard.shape)),
            }
            if kind == SEEDS and self.selection.hysteresis:
                strong = self.selection.reaching(values, self.selection.hysteresis[1])
                found["weight"] = pieces.sums(strong).astype(np.int64)
            elif kind == HOLES:
                at_edge = (starts + corner == 0) | (stops + corner == whole.stop)
                found["weight"] = at_edge[:, -len(shard.shape) :].sum(axis=1)
                found["around"] = _extreme_classes(objects)
            else:
                found |= {"weight": voxels, "start": starts + corner, "stop": stops + corner}
                found["moments"] = moments + voxels[:, None] * corner
            if light is not None:
                channels = light[:, *shard.relative_to(block.region).slices]
                found["light"] = np.column_stack([pieces.sums(channel) for channel in channels])
            yield [pack(found)]

    def paint(self, dtype: np.dtype, block: Block) -> Iterator[list[np.ndarray]]:
        merged = self.merges[-1].each(block.shards)
        for (number, _, _, pieces), found in zip(self._shards(block), merged, strict=True):
            ids = pieces.paint(_of_each(pieces, found["ids"]).astype(dtype))
            yield [ids.reshape(1, *block.shards[number].shape)]

    def _shards(self, block: Block) -> Iterator[tuple[int, np.ndarray, np.ndarray, Pieces]]:
        """Yield each shard's number, values, objects before this round, and this round's pieces."""
        data = self.selection.read(block.region, block.frame)
        for number, shard in block.shards.items():
            values = data[shard.relative_to(block.region).slices].reshape(in_3d(shard).shape)
            objects = self.selection.objects(values)
            for earlier, merge in zip(self.rounds[:-1], self.merges, strict=False):
                pieces, found = _pieces(objects, earlier), merge[number]
                kept = pieces.paint((_of_each(pieces, found["ids"]) > 0).view(np.uint8))
                if earlier.name == SEEDS:
                    objects = kept
                elif len(around := found["around"]):
                    objects = np.where(kept, around.astype(objects.dtype)[0], objects)
            yield number, values, objects, _pieces(objects, self.rounds[-1])


def _pieces(objects: np.ndarray, kind: Round) -> Pieces:
    return Pieces(
        (objects == 0).view(np.uint8) if kind.name == HOLES else objects, kind.connectivity
    )


def _of_each(pieces: Pieces, ids: np.ndarray) -> np.ndarray:
    if len(ids) != len(pieces):
        raise JobError(
            "The segmentation changed while its objects were being found. "
            "Run the job again with --overwrite (overwrite=True)."
        )
    return ids


def _faces(pieces: Pieces, ndim: int) -> dict[str, np.ndarray]:
    """The first and last plane along each axis, with the pieces counted from 1."""

    def plane(axis: int, index: int) -> np.ndarray:
        shape: Shape = (*pieces.shape[:axis], 1, *pieces.shape[axis + 1 :])
        return pieces.paint(
            numbers, Region.whole(shape).shifted(index * np.eye(3, dtype=int)[axis])
        )

    numbers = np.arange(1, len(pieces) + 1, dtype=np.uint32)
    axes = range(3 - ndim, 3)
    ends = {f"low{axis}": plane(axis, 0) for axis in axes}
    return ends | {f"high{axis}": plane(axis, pieces.shape[axis] - 1) for axis in axes}


def _extreme_classes(objects: np.ndarray) -> np.ndarray:
    present = objects[objects != 0]
    extremes = [present.min(), present.max()] if present.size else []
    return np.array(extremes, objects.dtype).astype(np.int64)
