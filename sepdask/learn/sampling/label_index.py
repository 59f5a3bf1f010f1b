"""Which classes the labels hold and in which blocks, and whether they are fit to train on."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.errors import InputError
from sepdask.learn.sampling.labels import LabelBlock, LabelledBox, Labelling
from sepdask.models.limits import MAX_CLASSES

_MAX_EMPTY_BLOCKS = 256


@dataclass(frozen=True)
class LabelIndex:
    """The labelled blocks, with their ``counts`` of voxels as (places, classes).

    Blocks with nothing labelled are left out.
    Where very many blocks are known to hold only 0, a sample is listed. ``weights`` says how many
    blocks each of those stands for.
    """

    classes: tuple[int, ...]
    places: list[LabelBlock]
    counts: np.ndarray
    weights: dict[LabelBlock, float] = field(default_factory=dict)


def index_labels(client: Client, labelling: Labelling, *, show: bool) -> LabelIndex:
    """Count each block's classes, wherever there can be any. Refuse labels unfit to train on."""
    painted = dict.fromkeys(itertools.chain(*labelling.boxes(with_zeros=False)))
    zeros = [] if labelling.zero == "unlabelled" else list(labelling.boxes(with_zeros=True))
    listed, weights = _blocks_of_zeros(zeros, painted)
    places = dict.fromkeys([*painted, *listed, *weights])
    found: dict[LabelBlock, Counter[int]] = {}
    values: set[int] = set()
    with progress("Reading labels", len(places), show=show) as advance:
        for place, counts in map_unordered(client, _count, places, labelling):
            if counts:
                found[place] = counts
                values.update(counts)
                _check_not_too_many(len(values))
                _check_zero_is_clear(sorted(values), labelling.zero)
            advance(1)
    classes = tuple(sorted(values))
    _check_classes(classes, labelling)
    ordered = sorted(found)
    table = np.array([[found[place][value] for value in classes] for place in ordered])
    return LabelIndex(classes, ordered, table, weights)


def _blocks_of_zeros(
    boxes: Sequence[LabelledBox], painted: Collection[LabelBlock]
) -> tuple[list[LabelBlock], dict[LabelBlock, float]]:
    """Return the blocks that hold only 0: all of small boxes, a weighted sample of vast ones."""
    vast = [box for box in boxes if len(box) > 8]
    ends = np.cumsum([0, *map(len, vast)])
    if ends[-1] <= 2 * (len(painted) + _MAX_EMPTY_BLOCKS):
        return list(itertools.chain(*boxes)), {}
    numbers = np.random.default_rng(0).choice(ends[-1], _MAX_EMPTY_BLOCKS, replace=False)
    owners = np.searchsorted(ends, numbers, side="right") - 1
    drawn = (vast[i][int(number - ends[i])] for i, number in zip(owners, numbers, strict=True))
    weights = {place: ends[-1] / len(numbers) for place in drawn if place not in painted}
    return [place for box in boxes if len(box) <= 8 for place in box], weights


def _count(place: LabelBlock, labelling: Labelling) -> Counter[int]:
    values, counts = labelling.read(place)
    kept = values[counts]
    nonzero, numbers = np.unique(kept[kept != 0], return_counts=True)
    _check_not_too_many(len(nonzero))
    found = dict(zip(map(int, nonzero), numbers.tolist(), strict=True))
    return +Counter({**found, 0: len(kept) - int(numbers.sum())})


def _check_not_too_many(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"The labels hold more than {MAX_CLASSES} different values, which is the limit for "
            "classes. If each object has its own number, say zero='instances' (--zero instances). "
            "Otherwise check that they are not the image, and were not smoothed or saved as JPEG."
        )


def _check_classes(classes: tuple[int, ...], labelling: Labelling) -> None:
    if len(classes) < 2:
        masked = any(example.mask is not None for example in labelling.examples)
        held = f"a single class, {classes[0]}" if classes else "no class"
        besides = ", besides the unlabelled 0" if labelling.zero == "unlabelled" else ""
        raise InputError(
            f"The labels hold {held}{besides}{', inside the mask' if masked else ''}. Training "
            "needs at least two classes: label some background and some foreground."
        )


def _check_zero_is_clear(classes: Sequence[int], zero: str | None) -> None:
    if zero is None and classes[0] == 0 and len(classes) > 2:
        shown = ", ".join(map(str, classes[1:7])) + (", ..." if len(classes) > 7 else "")
        raise InputError(
            f"The labels hold several non-zero values ({shown}), so 0 could mean three things. "
            "Say which with zero= (--zero): 'unlabelled' for brush strokes, 'background' if every "
            "voxel has a class, or 'instances' if each object has its own number."
        )
