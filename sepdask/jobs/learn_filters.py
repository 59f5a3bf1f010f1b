"""Learn a bank of filters from images, without labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sepdask.engine.cluster import connect
from sepdask.errors import InputError, whole_number
from sepdask.filters.banks import FilterBank
from sepdask.geometry import Shape
from sepdask.io.images import as_companion, as_sources
from sepdask.io.source import Source
from sepdask.learn.filter_learning import learn_bank

if TYPE_CHECKING:
    from distributed import Client

# The paper's banks, by the number of spatial axes.
_DEFAULT_COUNT = {2: 121, 3: 49}
_DEFAULT_SIZE = {2: 21, 3: 13}


def learn_filters(
    images: Any,
    *,
    n_filters: int | None = None,
    size: int | Sequence[int] | None = None,
    masks: Any = None,
    channel: int | Sequence[int] | None = None,
    axes: str | None = None,
    level: int | None = None,
    seed: int = 0,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> FilterBank:
    """Learn filters by convolutional sparse coding of patches sampled from ``images``.

    ``images`` and ``masks`` are one item or a list, paired in order; an item is a path, a URL or
    an array of any size. Only voxels where the mask is not zero are used. ``size`` is one length
    or one for each spatial axis; the default bank is 121 of 21² in 2D and 49 of 13³ in 3D.
    Every ``channel`` (by default all) gives patches to the same bank.

    The filters are centred, have norm 1 and come most used first. The bank's ``history`` is the
    objective at each iteration.
    """
    sources = as_sources(images, axes=axes, level=level)
    spatial_axes = _shared_spatial_axes(sources)
    ndim = len(spatial_axes)
    count = whole_number("n_filters", _DEFAULT_COUNT[ndim] if n_filters is None else n_filters)
    taps = filter_size(_DEFAULT_SIZE[ndim] if size is None else size, spatial_axes)
    channels = chosen_channels(channel, sources)
    paired = _paired_masks(masks, sources, axes, level)
    seed = whole_number("seed", seed, minimum=0)
    with connect(client, workers=workers, scheduler=scheduler, memory=memory) as cluster:
        return learn_bank(
            cluster,
            sources,
            paired,
            channels=channels,
            n_filters=count,
            size=taps,
            seed=seed,
            progress=progress,
        )


def filter_size(size: Any, spatial_axes: str) -> Shape:
    """The user's ``size`` as one length for each axis."""
    lengths = list(size) if np.ndim(size) == 1 else [size] * len(spatial_axes)
    if len(lengths) != len(spatial_axes):
        raise InputError(
            f"size is {size!r}, but the images have the spatial axes {spatial_axes!r}. "
            "Give one length, or one for each axis."
        )
    return tuple(whole_number("size", length) for length in lengths)


def chosen_channels(channel: Any, sources: Sequence[Source]) -> tuple[int, ...]:
    """The user's ``channel`` as indices that every image has."""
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


def _shared_spatial_axes(sources: Sequence[Source]) -> str:
    for source in sources:
        if source.spatial_axes != sources[0].spatial_axes:
            raise InputError(
                f"{source.name} has the spatial axes {source.spatial_axes!r}, but "
                f"{sources[0].name} has {sources[0].spatial_axes!r}. "
                "Learn one bank from the 2D images and another from the 3D ones."
            )
    return sources[0].spatial_axes


def _paired_masks(
    masks: Any, sources: Sequence[Source], axes: str | None, level: int | None
) -> list[Source | None]:
    if masks is None:
        return [None] * len(sources)
    items = list(masks) if isinstance(masks, list | tuple) else [masks]
    if len(items) != len(sources):
        raise InputError(
            f"There are {len(sources)} images but {len(items)} masks. "
            "Give one mask for each image, in the same order."
        )
    paired: list[Source | None] = []
    for source, item in zip(sources, items, strict=True):
        mask = None if item is None else as_companion(item, source, "mask", axes=axes, level=level)
        if mask is not None and mask.n_frames not in (1, source.n_frames):
            raise InputError(
                f"The mask ({mask.name}) has {mask.n_frames} frames, but {source.name} has "
                f"{source.n_frames}. Give a mask with one frame, or with as many."
            )
        paired.append(mask)
    return paired
