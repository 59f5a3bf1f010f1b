"""Which classes the labels hold and in which blocks, and whether they are fit to train on."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.errors import InputError
from sepdask.learn.sampling.labels import LabelBlock, Labelling
from sepdask.models.limits import MAX_CLASSES


@dataclass(frozen=True)
class LabelIndex:
    """``counts`` is (places, classes). Blocks with nothing labelled are left out."""

    classes: tuple[int, ...]
    places: list[LabelBlock]
    counts: np.ndarray


def take_census(client: Client, labelling: Labelling, *, show: bool) -> LabelIndex:
    """Read the labels once, wherever there can be any, and refuse those unfit to train on."""
    # Painted blocks come first, so that a refusal need not wait for a vast empty volume.
    painted = labelling.places(with_zeros=False)
    others = labelling.places(with_zeros=True) if labelling.zero != "unlabelled" else ()
    places = dict.fromkeys(itertools.chain(painted, others))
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
    return LabelIndex(classes, ordered, np.array([[found[p][c] for c in classes] for p in ordered]))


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
