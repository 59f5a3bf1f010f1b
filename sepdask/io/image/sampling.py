"""A seeded sample of an image's boxes, for anything that is estimated from an image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.errors import UnreadableError
from sepdask.geometry import Grid, Region, Shape, random_boxes
from sepdask.io.image.image import Image, read_mask
from sepdask.io.image.lazy import grouped_chunks
from sepdask.io.labels.stores import stored_boxes
from sepdask.io.readers.files import cells_in


@dataclass(frozen=True)
class SampledBox:
    """``data`` is (channels, *region.shape). ``valid`` is where it is finite and in the mask."""

    frame: int
    region: Region
    data: np.ndarray
    valid: np.ndarray


def sample_boxes(
    image: Image,
    box: Shape,
    *,
    mask: Image | None = None,
    channels: Sequence[int] | None = None,
    tries: int = 1024,
    seed: int = 0,
    is_sparse: bool = False,
) -> Iterator[SampledBox]:
    """Lazily yield random boxes that are not constant inside the mask.

    First ``tries`` boxes from anywhere are read. Then as many are read where a zarr store has
    chunk files, which finds a small specimen in a huge empty field. An image that ``is_sparse``
    skips the first step if it can. Unreadable boxes are left out, as the job itself reports them.
    """
    for frame, region in _candidates(image, box, mask, tries, seed, is_sparse):
        try:
            valid = read_mask(mask, region, frame)
            if not valid.any():
                continue
            data = image.read(region, channels=channels, frame=frame)
        except UnreadableError:
            continue
        if data.dtype.kind == "f":
            valid = valid & np.isfinite(data).all(axis=0)
        values = data.reshape(len(data), -1) if valid.all() else data[:, valid]
        if values.size and (values.min(axis=1) < values.max(axis=1)).any():
            yield SampledBox(frame, region, data, valid)


def is_empty_mask(mask: Image) -> bool:
    """Whether nothing is inside the mask. Reading stops at the first voxel that is."""
    grid = Grid(mask.spatial_shape, grouped_chunks([mask], 2**18))

    def boxes() -> Iterator[tuple[int, Region]]:
        # A specimen seldom begins in the first corner, so a few random boxes are tried first.
        yield from (first := random_boxes(grid, 16, n_frames=mask.n_frames))
        if len(first) < mask.n_frames * len(grid):
            stored = stored_boxes(mask)
            every = ((frame, box) for frame in range(mask.n_frames) for box in grid)
            yield from every if stored is None else stored

    try:
        return not any(read_mask(mask, box, frame).any() for frame, box in boxes())
    except UnreadableError:  # the job goes on past a damaged chunk, and names it
        return False


def occupied_boxes(image: Image, box: Shape, count: int, seed: int = 0) -> list[tuple[int, Region]]:
    """Up to ``count`` random (frame, box) pairs where a zarr store has chunk files, if known."""
    grid, stored = Grid(image.spatial_shape, box), stored_boxes(image, exact=False) or ()
    cells = {(frame, *cell) for frame, chunk in stored for cell in cells_in(chunk, box)}
    # Ordered by a hash of the place, which unlike a shuffle does not depend on the chunks.
    chosen = sorted(cells, key=lambda cell: hash((*cell, seed)))[:count]
    return [(frame, grid[int(np.ravel_multi_index(cell, grid.counts))]) for frame, *cell in chosen]


def _candidates(
    image: Image, box: Shape, mask: Image | None, tries: int, seed: int, is_sparse: bool
) -> Iterator[tuple[int, Region]]:
    grid = Grid(image.spatial_shape, box)
    first = random_boxes(grid, tries, n_frames=image.n_frames, seed=seed)
    is_all = len(first) == image.n_frames * len(grid)
    if is_sparse and not is_all:
        yield from occupied_boxes(image, box, tries, seed) or first
        return
    yield from first
    if not is_all:
        seen, in_mask = set(first), mask and occupied_boxes(mask, box, tries, seed)
        occupied = in_mask or occupied_boxes(image, box, tries, seed)
        yield from (place for place in occupied if place not in seen)
