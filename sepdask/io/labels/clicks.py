"""Points as labels: an object's core around each, an unlabelled ring, and background beyond."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import KDTree

from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.labels.crops import overlap
from sepdask.io.labels.points import Points

_CORE, _RING = 0.8, 1.5  # as shares of the objects' radius
_NEIGHBOURS = 13
_PROFILES, _PROFILE_LENGTH = 120, {2: 96, 3: 48}


@dataclass(frozen=True, eq=False)
class Clicks:
    """Objects of ``radii`` voxels along each axis, each of which has its own number.

    In each frame, only the box around the points is labelled, or all of it if ``is_complete``.
    """

    points: Points
    radii: np.ndarray
    shape: Shape
    is_complete: bool
    names: Mapping[int, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.points.name

    def boxes(self, *, with_zeros: bool) -> Iterator[tuple[int, Region]]:
        if with_zeros:
            return ((int(frame), self._box(frame)) for frame in np.unique(self.points.frames))
        return (
            (int(self.points.frames[i]), box) for i, box in self._near(Region.whole(self.shape))
        )

    def read(self, region: Region, frame: int) -> tuple[Region, np.ndarray, np.ndarray] | None:
        if frame not in self.points.frames or not (part := overlap(region, self._box(frame))):
            return None
        numbers, nearest = np.zeros(part.shape, np.uint32), np.ones(part.shape, np.float32)
        labelled, (core, ring) = np.ones(part.shape, bool), self._sizes
        for i, box in self._near(part, frame):
            here = box.relative_to(part).slices
            away = list(map(np.subtract, np.ogrid[box.slices], self.points.places[i]))
            in_core, in_ring = (sum(d**2 for d in map(np.divide, away, r)) for r in (core, ring))
            labelled[here] &= in_ring >= 1
            numbers[here][in_core < nearest[here]] = i + 1
            np.minimum(nearest[here], in_core, out=nearest[here])
        return part, numbers, labelled | (numbers != 0)

    @property
    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The radii of the core, which holds at least the nearest voxel, and of the ring."""
        core = np.maximum(_CORE * self.radii, 1.05)
        return core, core * (_RING / _CORE)

    def _box(self, frame: int) -> Region:
        if self.is_complete:
            return Region.whole(self.shape)
        voxels = self.points.voxels[self.points.frames == frame]
        box = Region(tuple(voxels.min(axis=0).tolist()), tuple((voxels.max(axis=0) + 1).tolist()))
        return box.grown(np.ceil(self._sizes[1]).astype(int).tolist(), self.shape)

    def _near(self, region: Region, frame: int | None = None) -> Iterator[tuple[int, Region]]:
        """Yield the objects whose rings reach ``region``, each with its box in that."""
        points, ring = self.points, self._sizes[1]
        starts = np.maximum(np.ceil(points.places - ring), region.start).astype(int)
        stops = np.minimum(np.floor(points.places + ring) + 1, region.stop).astype(int)
        wanted = (starts < stops).all(axis=1) & points.is_object
        for i in np.flatnonzero(wanted if frame is None else wanted & (points.frames == frame)):
            yield int(i), Region(tuple(starts[i].tolist()), tuple(stops[i].tolist()))


def object_radii(clicked: Sequence[tuple[Points, Image]], channels: Sequence[int]) -> np.ndarray:
    """Return, for each axis, how far from a point its contrast has usually fallen to half.

    Where objects touch it hardly falls, so this is at most how far their borders usually are.
    """
    every = [(p, i, image) for p, image in clicked for i in np.flatnonzero(p.is_object)]
    ndim = len(clicked[0][1].spatial_shape)
    length = _PROFILE_LENGTH[ndim]
    chosen = np.random.default_rng(0).permutation(len(every))[:_PROFILES]
    lines = np.full((ndim, len(channels), len(chosen), 2 * length + 1), np.nan)
    for row, (points, i, image) in enumerate(every[n] for n in chosen):
        centre = points.voxels[i].tolist()
        for axis, reach in enumerate(length * np.eye(ndim, dtype=int)):
            box = (
                Region.whole((1,) * ndim).shifted(centre).grown(reach.tolist(), image.spatial_shape)
            )
            line = image.read(box, channels=channels, frame=int(points.frames[i]))
            first = box.start[axis] - centre[axis] + length
            lines[axis, :, row, first : first + box.size] = line.reshape(len(channels), -1)
    lines = np.ma.masked_invalid(lines) - np.ma.masked_invalid(lines[..., length, None])
    both = np.ma.concatenate([lines[..., length:], lines[..., length::-1]], axis=2)
    changes = np.abs(np.ma.median(both, axis=2).filled(0))  # (axes, channels, distances)
    # The channel in which objects stand out most, judged along y and x.
    contrasts = np.quantile(changes[-2:], 0.75, axis=2).mean(axis=0)
    noise = np.ma.median(np.abs(both[-2:, ..., 1]), axis=(0, 2)).filled(0)
    best = np.argmax(contrasts / np.maximum(noise, 1e-3 * contrasts + 1e-30))
    contrast = max(contrasts[best], changes[-2:, best].max() / 2)
    radii = [_crossing(profile, contrast / 2) for profile in changes[:, best]]
    return np.minimum(radii, np.median(np.concatenate([_room(*pair) for pair in clicked]), axis=0))


def _room(points: Points, image: Image) -> np.ndarray:
    """Return the voxels from each point, each way along each axis, until another is nearer."""
    spacing, rooms = np.abs(image.voxel_size or [1.0] * points.places.shape[1]), []
    for frame in np.unique(points.frames[points.is_object]):
        places = points.places[points.is_object & (points.frames == frame)] * spacing
        nearest = KDTree(places).query(places, range(1, min(len(places), _NEIGHBOURS) + 1))[1]
        steps = places[nearest] - places[:, None]
        squares = np.sum(steps**2, axis=-1, keepdims=True)
        for way in (steps, -steps):
            halves = np.divide(squares, 2 * way, out=np.full(way.shape, np.inf), where=way > 0)
            rooms.append(halves.min(axis=1) / spacing)
    return np.concatenate(rooms)


def _crossing(profile: np.ndarray, level: float) -> float:
    """Where ``profile``, which starts at 0, first passes ``level``; or half its top, if lower."""
    level = level if profile.max() > level else profile.max() / 2
    at = int(np.argmax(profile > level))
    return at - (profile[at] - level) / (profile[at] - profile[at - 1]) if at else 1.0
