"""The user's labels, read as classes a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Grid, Region, Shape
from sepdask.io.image.image import Image, read_mask
from sepdask.io.labels.crops import Crop, LabelSource
from sepdask.models.model import MAX_CLASS_VALUE

ZERO_MEANINGS = ("background", "unlabelled", "instances")
_BLOCK_VOXELS = 2**21


@dataclass(frozen=True)
class Example:
    """An image with its labels, and perhaps a mask outside which they are ignored.

    Voxels outside all the labels are unlabelled. Where several label a voxel, the last one counts.
    If the image has zero padding, that is ignored too, and ``fill`` is its background by channel.
    """

    image: Image
    labels: Sequence[LabelSource]
    mask: Image | None
    fill: tuple[float, ...] | None = None


@dataclass(frozen=True, order=True)
class LabelBlock:
    """Cell ``number`` of the grid of blocks over one frame of one example."""

    example: int
    frame: int
    number: int


@dataclass(frozen=True)
class LabelledBox:
    """A box of ``cells`` in a grid of ``counts`` blocks, as a sequence of those blocks."""

    example: int
    frame: int
    cells: Region
    counts: Shape

    def __len__(self) -> int:
        return self.cells.size

    def __getitem__(self, index: int) -> LabelBlock:
        cell = np.add(self.cells.start, np.unravel_index(index, self.cells.shape))
        number = int(np.ravel_multi_index(tuple(cell), self.counts))
        return LabelBlock(self.example, self.frame, number)

    def __iter__(self) -> Iterator[LabelBlock]:
        return (self[index] for index in range(len(self)))


@dataclass(frozen=True)
class Labelling:
    """Examples, and what 0 means in their labels (None if the user has not said)."""

    examples: Sequence[Example]
    zero: str | None

    @property
    def all_labels(self) -> list[LabelSource]:
        return [source for example in self.examples for source in example.labels]

    @property
    def has_gaps(self) -> bool:
        """Whether some 0 in the labels means that nothing was painted."""
        brushed = (isinstance(p, Crop) and p.is_brushed for p in self.all_labels)
        return self.zero == "unlabelled" or any(brushed)

    @property
    def is_dense(self) -> bool:
        """Whether each image comes with a label image of its own size, all of which counts."""
        return not self.has_gaps and all(
            isinstance(source, Crop) and source.box.shape == example.image.spatial_shape
            for example in self.examples
            for source in example.labels
        )

    def boxes(self, *, with_zeros: bool) -> Iterator[LabelledBox]:
        """Boxes that may hold a value besides 0, or ``with_zeros`` any. They may overlap."""
        for index, example in enumerate(self.examples):
            grid = self.grid(index)
            for source in example.labels:
                for frame, box in source.boxes(with_zeros=with_zeros):
                    first = np.floor_divide(box.start, grid.cell)
                    stop = -np.floor_divide(np.negative(box.stop), grid.cell)
                    cells = Region(tuple(first.tolist()), tuple(stop.tolist()))
                    yield LabelledBox(index, frame, cells, grid.counts)

    def grid(self, example: int) -> Grid:
        source = self.examples[example].image
        return Grid(source.spatial_shape, _block_shape(source.spatial_shape))

    def region(self, place: LabelBlock) -> Region:
        return self.grid(place.example)[place.number]

    def read(self, place: LabelBlock) -> tuple[np.ndarray, np.ndarray]:
        """Return the block's class values, and where it is labelled."""
        return self.read_region(place.example, place.frame, self.region(place))

    def read_region(
        self, example: int, frame: int, region: Region, *, as_ids: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the class values in a region of an example's image, and where it is labelled.

        Instances are all of class 1, unless they are read ``as_ids``.
        """
        classes, labelled = np.zeros(region.shape, np.uint8), np.zeros(region.shape, bool)
        inside = read_mask(self.examples[example].mask, region, frame)
        for source in self.examples[example].labels if inside.any() else ():
            if (found := source.read(region, frame)) is None:
                continue
            part, values, given = found
            here = part.relative_to(region).slices
            given = given & inside[here]
            if self.zero == "unlabelled":
                given &= values != 0
            if as_ids:
                values = np.where(given, values, 0).astype(np.uint64)
            else:
                values = self._as_classes(values, given, source.name)
            classes = classes.astype(np.promote_types(classes.dtype, values.dtype), copy=False)
            np.copyto(classes[here], values, where=given)
            labelled[here] |= given
        return classes, labelled

    def _as_classes(self, values: np.ndarray, given: np.ndarray, name: str) -> np.ndarray:
        is_plain = values.dtype.kind in "bu" and values.dtype.itemsize <= 4
        if not is_plain:
            _check_values(values[given], name, self.zero)
        if self.zero == "instances" or values.dtype == bool:
            return (values != 0).view(np.uint8)
        return values if is_plain else np.where(given, values, 0).astype(np.uint32)


def _block_shape(shape: Shape) -> Shape:
    """A block shape that is about a cube. It ignores the chunks, so that the model does too."""
    block = list(shape)
    while math.prod(block) > _BLOCK_VOXELS:
        axis = block.index(max(block))
        block[axis] = 1 << (block[axis] - 1).bit_length() - 1
    return tuple(block)


def _check_values(values: np.ndarray, name: str, zero: str | None) -> None:
    numbers = values.astype(np.float64)
    largest = np.finfo(float).max if zero == "instances" else MAX_CLASS_VALUE
    wrong = ~((numbers >= 0) & (numbers <= largest) & (numbers == np.floor(numbers)))
    if wrong.any():
        raise InputError(
            f"The labels ({name}) hold the value {values[wrong][0]}, but classes are whole "
            f"numbers from 0 to {MAX_CLASS_VALUE}. Renumber them, or exclude it with a mask."
        )
