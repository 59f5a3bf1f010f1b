"""The images, masks and channels that every learner is given, opened and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError, whole_number
from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.io.image.label_values import refuse_mask_without_zero
from sepdask.io.image.opening import as_sources, open_aligned
from sepdask.io.image.views import channel_indices
from sepdask.learn.bank.checkpoint import size_in_checkpoint

# The paper's banks, by the number of spatial axes.
_DEFAULT_COUNT = {2: 121, 3: 49}
_DEFAULT_SIZE = {2: 21, 3: 13}
_SHORTEST_DEFAULT = 3
MAX_FILTERS, MAX_SIZE = 4096, 255


@dataclass(frozen=True)
class TrainingImages:
    """Images with the same spatial axes, a mask or None for each, and the channels to use."""

    sources: list[Image]
    masks: list[Image | None]
    channels: tuple[int, ...]
    declared: list[Image]  # the sources with their own spacing, whatever was given

    @classmethod
    def open(
        cls,
        images: Any,
        masks: Any,
        *,
        channel: Any,
        axes: str | None,
        level: int | None,
        voxel_size: Sequence[float] | None = None,
    ) -> TrainingImages:
        sources = as_sources(images, axes=axes, level=level)
        for source in sources:
            if source.spatial_axes != sources[0].spatial_axes:
                raise InputError(
                    f"{source.name} has the spatial axes {source.spatial_axes!r}, but "
                    f"{sources[0].name} has {sources[0].spatial_axes!r}. "
                    "Learn from the 2D images and from the 3D ones separately."
                )
        given = [None] * len(sources) if masks is None else masks
        spaced = [s if voxel_size is None else s.with_voxel_size(voxel_size) for s in sources]
        opened = paired(given, sources, "mask", axes, level)
        return cls(spaced, opened, _channels(channel, sources), sources)

    @property
    def voxel_sizes(self) -> np.ndarray:
        """The voxel sizes (images, axes) of the images that declare one."""
        return np.array([s.voxel_size for s in self.sources if s.voxel_size is not None])

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """The channels' names, or None if the images have none or disagree."""
        names = {source.channel_names for source in self.sources} - {None}
        return names.pop() if len(names) == 1 else None

    def bank_shape(
        self,
        count_name: str,
        count: Any,
        size: Any,
        *,
        per_slice: bool = False,
        checkpoint: Any = None,
        longest: int | None = None,
    ) -> tuple[int, Shape]:
        """The number of filters to learn, and their length on each axis."""
        axes = "yx" if per_slice else self.sources[0].spatial_axes
        count = _DEFAULT_COUNT[len(axes)] if count is None else count
        size = self._default_size(len(axes), longest, checkpoint) if size is None else size
        lengths = list(size) if np.ndim(size) == 1 else [size] * len(axes)
        if len(lengths) != len(axes):
            raise InputError(
                f"size is {size!r}, but the images have the spatial axes {axes!r}. "
                "Give one length, or one for each axis."
            )
        taps = tuple(whole_number("size", length, maximum=MAX_SIZE) for length in lengths)
        return whole_number(count_name, count, maximum=MAX_FILTERS), taps

    def _default_size(self, ndim: int, longest: int | None, checkpoint: Any) -> Shape:
        """``longest`` or the paper's length on the finest axis, and about as far on the rest."""
        longest, sizes = longest or _DEFAULT_SIZE[ndim], self.voxel_sizes
        cube = (longest,) * ndim
        if not len(sizes) or not (sizes > 0).all() or size_in_checkpoint(checkpoint) == cube:
            return cube
        spacing = np.median(sizes, axis=0)[-ndim:]
        halves = np.floor(longest * spacing.min() / spacing / 2).astype(int).tolist()
        return tuple(max(2 * half + 1, _SHORTEST_DEFAULT) for half in halves)


def paired(
    given: Any, sources: Sequence[Image], role: str, axes: str | None, level: int | None
) -> list[Image | None]:
    """Open the labels or the mask (``role``) of each image."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if len(items) != len(sources):
        raise InputError(
            f"There are {len(sources)} images but {len(items)} {role.removesuffix('s')}s. "
            "Give one for each image, in the same order."
        )
    opened = [
        None if item is None else open_aligned(item, source, role, axes=axes, level=level)
        for source, item in zip(sources, items, strict=True)
    ]
    for mask in opened if role == "mask" else ():
        refuse_mask_without_zero(mask)
    return opened


def _channels(channel: Any, sources: Sequence[Image]) -> tuple[int, ...]:
    counts = sorted({source.n_channels for source in sources})
    if channel is None:
        if len(counts) > 1:
            raise InputError(
                f"The images have {counts} channels. Say which channel to use, or make them alike."
            )
        return tuple(range(counts[0]))
    found = {channel_indices(source, channel) for source in sources}
    if len(found) > 1:
        raise InputError(
            f"channel is {channel!r}, which is {' or '.join(str(list(f)) for f in sorted(found))} "
            "depending on the image. One model takes images with their channels in one order."
        )
    return found.pop()
