"""The arguments that learning filters and training share, opened and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepdask.errors import InputError, whole_number
from sepdask.geometry import Shape
from sepdask.io.images import as_companion, as_sources
from sepdask.io.source import Source

# The paper's banks, by the number of spatial axes.
_DEFAULT_COUNT = {2: 121, 3: 49}
_DEFAULT_SIZE = {2: 21, 3: 13}
MAX_FILTERS, MAX_SIZE = 4096, 255


@dataclass(frozen=True)
class TrainingImages:
    """Images with the same spatial axes, a mask or None for each, and the channels to use."""

    sources: list[Source]
    masks: list[Source | None]
    channels: tuple[int, ...]

    @classmethod
    def open(
        cls, images: Any, masks: Any, *, channel: Any, axes: str | None, level: int | None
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
        return cls(
            sources, paired(given, sources, "mask", axes, level), _channels(channel, sources)
        )

    def bank_shape(self, count_name: str, count: Any, size: Any) -> tuple[int, Shape]:
        """The number of filters to learn, and their length on each axis."""
        axes = self.sources[0].spatial_axes
        count = _DEFAULT_COUNT[len(axes)] if count is None else count
        size = _DEFAULT_SIZE[len(axes)] if size is None else size
        lengths = list(size) if np.ndim(size) == 1 else [size] * len(axes)
        if len(lengths) != len(axes):
            raise InputError(
                f"size is {size!r}, but the images have the spatial axes {axes!r}. "
                "Give one length, or one for each axis."
            )
        taps = tuple(whole_number("size", length, maximum=MAX_SIZE) for length in lengths)
        return whole_number(count_name, count, maximum=MAX_FILTERS), taps


def paired(
    given: Any, sources: Sequence[Source], role: str, axes: str | None, level: int | None
) -> list[Source | None]:
    """Open the labels or the mask (``role``) of each image."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if len(items) != len(sources):
        raise InputError(
            f"There are {len(sources)} images but {len(items)} {role.removesuffix('s')}s. "
            "Give one for each image, in the same order."
        )
    return [
        None if item is None else as_companion(item, source, role, axes=axes, level=level)
        for source, item in zip(sources, items, strict=True)
    ]


def _channels(channel: Any, sources: Sequence[Source]) -> tuple[int, ...]:
    counts = sorted({source.n_channels for source in sources})
    if channel is None:
        if len(counts) > 1:
            raise InputError(
                f"The images have {counts} channels. Say which channel to use, or make them alike."
            )
        return tuple(range(counts[0]))
    given = list(channel) if np.ndim(channel) == 1 else [channel]
    channels = tuple(whole_number("channel", c, minimum=0, maximum=counts[0] - 1) for c in given)
    if not channels or len(set(channels)) < len(channels):
        raise InputError(f"channel is {channel!r}, but must name at least one, and each only once.")
    return channels
