"""Scores on labels that a classifier has not seen, nor any voxel near them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.geometry import Region, Shape
from sepdask.kernels.padding import read_filled
from sepdask.learn.classifiers.fitting import fit_classifier
from sepdask.learn.sampling.label_index import LabelIndex
from sepdask.learn.sampling.labels import LabelBlock, Labelling
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.features import NotFiniteError
from sepdask.models.intensity.adaptation import Adaptation
from sepdask.models.model import Model

N_FOLDS = 3
# Others have settings that a model does not keep, or take too long.
REFITTED = ("mlp", "logistic", "forest")
MAX_BLOCKS = 1024
_MIN_VOXELS = 10  # of each class, to fit to

# For each block and axis: (classes, length), the labelled voxels at each index along that axis.
Profiles = dict[LabelBlock, list[np.ndarray]]


class Agreement(NamedTuple):
    f1: float | None
    precision: float | None
    recall: float | None
    voxels: int


@dataclass(frozen=True)
class Confusion:
    """``counts[labelled, predicted]``, in the order of the model's classes."""

    counts: np.ndarray

    def of_classes(self, indices: Sequence[int]) -> Agreement:
        """Those classes together. A hit needs the very class that was labelled."""
        rows = list(indices)
        hits = int(self.counts.diagonal()[rows].sum())
        labelled, found = int(self.counts[rows].sum()), int(self.counts[:, rows].sum())
        pairs = ((2 * hits, labelled + found), (hits, found), (hits, labelled))
        f1, precision, recall = (a / b if b else None for a, b in pairs)
        return Agreement(f1, precision, recall, labelled)


@dataclass(frozen=True)
class Slab:
    """A range along one axis. Images of one shape share it, as they may show the same field."""

    axis: int
    spans: dict[Shape, tuple[int, int]]

    def holds(self, labelling: Labelling, place: LabelBlock, gap: int) -> np.ndarray:
        """For each index of a block along the axis, whether it is within ``gap`` of the slab."""
        start, stop = self.spans[labelling.examples[place.example].image.spatial_shape]
        region = labelling.region(place)
        indices = np.arange(region.start[self.axis], region.stop[self.axis])
        return (indices >= start - gap) & (indices < stop + gap) & (start < stop)


@dataclass(frozen=True, kw_only=True)
class _Fold(Labelling):
    """The labels in a slab; or with a ``gap``, those further than that from it."""

    slab: Slab
    gap: int | None

    def read(self, place: LabelBlock) -> tuple[np.ndarray, np.ndarray]:
        values, counts = super().read(place)
        shape = [-1 if axis == self.slab.axis else 1 for axis in range(values.ndim)]
        return values, counts & self._kept(place).reshape(shape)

    def label_index(self, profiles: Profiles, classes: tuple[int, ...]) -> LabelIndex:
        axis = self.slab.axis
        counts = {p: along[axis][:, self._kept(p)].sum(axis=1) for p, along in profiles.items()}
        places = [place for place in counts if counts[place].any()]
        table = np.array([counts[place] for place in places]).reshape(-1, len(classes))
        return LabelIndex(classes, places, table)

    def _kept(self, place: LabelBlock) -> np.ndarray:
        near = self.slab.holds(self, place, self.gap or 0)
        return near if self.gap is None else ~near


def gap_for(model: Model) -> int:
    """So wide that no voxel lies under the filters of both a fitted and a scored one."""
    return 2 * max(model.halo)


def take_profiles(
    client: Client,
    labelling: Labelling,
    label_index: LabelIndex,
    classes: tuple[int, ...],
    seed: int,
) -> Profiles:
    """Of the labelled blocks, or of MAX_BLOCKS of them at random."""
    chosen = np.random.default_rng(seed).permutation(len(label_index.places))[:MAX_BLOCKS]
    places = sorted(label_index.places[i] for i in chosen)
    found = dict(map_unordered(client, _profile, places, labelling, classes))
    return {place: found[place] for place in places}


def choose_slabs(labelling: Labelling, profiles: Profiles, model: Model) -> list[Slab]:
    """Along the axis that leaves the most of every class to fit to. Empty if none leaves any."""
    totals = sum(along[0].sum(axis=1) for along in profiles.values())
    best, best_share = [], 0.0
    for axis in range(len(model.halo)):
        slabs = _even_slabs(labelling, profiles, axis, 1 / np.maximum(totals, 1))
        folds = (_Fold(**vars(labelling), slab=slab, gap=gap_for(model)) for slab in slabs)
        left = np.array([f.label_index(profiles, model.classes).counts.sum(axis=0) for f in folds])
        if left.min() >= _MIN_VOXELS and (share := (left / totals).min()) > best_share:
            best, best_share = slabs, share
    return best


def refit_and_score(
    client: Client,
    labelling: Labelling,
    profiles: Profiles,
    model: Model,
    slabs: Sequence[Slab],
    adaptations: Sequence[Adaptation],
    *,
    seed: int,
    show: bool,
) -> Iterator[Confusion]:
    """Score each slab by a classifier and a threshold that were fitted away from it."""
    for slab in slabs:
        rest = _Fold(**vars(labelling), slab=slab, gap=gap_for(model))
        sampler = Sampler(
            client,
            rest,
            rest.label_index(profiles, model.classes),
            channels=model.channels,
            background=model.background,
            seed=seed,
            show=show,
        )
        fitted = fit_classifier(model.classifier.name, sampler, model.features, None, seed)
        refitted = replace(model, classifier=fitted.classifier, threshold=fitted.threshold)
        inside = replace(rest, gap=None)
        # It was fitted to the images as they are, so only their padding is dealt with.
        plain = [replace(a, normalisation=model.features.normalisation) for a in adaptations]
        yield score(
            client, inside, inside.label_index(profiles, model.classes).places, refitted, plain
        )


def score(
    client: Client,
    labelling: Labelling,
    places: Sequence[LabelBlock],
    model: Model,
    adaptations: Sequence[Adaptation],
) -> Confusion:
    """Compare the labels with the model, as adapted to each example's image."""
    counts = np.zeros((len(model.classes),) * 2, np.int64)
    for _, part in map_unordered(client, _confusion, places, labelling, model, adaptations):
        counts += part
    return Confusion(counts)


def predict(
    model: Model,
    adaptation: Adaptation,
    labelling: Labelling,
    place: LabelBlock,
    region: Region,
    keep: np.ndarray,
) -> np.ndarray:
    """The classes in ``region`` of the place's image, where ``keep`` is true."""
    image = labelling.examples[place.example].image
    outer = region.grown(model.halo, image.spatial_shape)
    read = partial(image.read, channels=model.channels, frame=place.frame)
    data, is_padding = read_filled(adaptation.padding(model.halo), read, outer, image.spatial_shape)
    inner, adapted = region.relative_to(outer), model.adapted(adaptation)
    try:
        labels = adapted.classify(data, inner, probabilities="none", keep=keep, origin=outer.start)[
            1
        ]
    except NotFiniteError as error:
        frame = place.frame if image.n_frames > 1 else None
        raise error.within(image.name, outer.start, frame) from None
    if is_padding is not None:
        labels[is_padding[inner.slices]] = model.background
    return labels


def _even_slabs(
    labelling: Labelling, profiles: Profiles, axis: int, weights: np.ndarray
) -> list[Slab]:
    totals: dict[Shape, np.ndarray] = {}
    for place, along in profiles.items():
        shape = labelling.examples[place.example].image.spatial_shape
        total = totals.setdefault(shape, np.zeros(shape[axis]))
        total[labelling.region(place).slices[axis]] += weights @ along[axis]
    cuts = {}
    for shape, total in totals.items():
        middles = total.cumsum() - total / 2
        inner = np.searchsorted(middles, total.sum() * np.arange(1, N_FOLDS) / N_FOLDS)
        cuts[shape] = [0, *inner.tolist(), shape[axis]]
    return [
        Slab(axis, {shape: (at[i], at[i + 1]) for shape, at in cuts.items()})
        for i in range(N_FOLDS)
    ]


def _profile(place: LabelBlock, labelling: Labelling, classes: tuple[int, ...]) -> list[np.ndarray]:
    values, counts = labelling.read(place)
    which = np.searchsorted(classes, values[counts])
    return [
        np.bincount(which * n + at, minlength=len(classes) * n).reshape(-1, n)
        for at, n in zip(np.nonzero(counts), counts.shape, strict=True)
    ]


def _confusion(
    place: LabelBlock, labelling: Labelling, model: Model, adaptations: Sequence[Adaptation]
) -> np.ndarray:
    values, counts = labelling.read(place)
    found = predict(
        model, adaptations[place.example], labelling, place, labelling.region(place), counts
    )
    labelled, predicted = (np.searchsorted(model.classes, v[counts]) for v in (values, found))
    n = len(model.classes)
    return np.bincount(labelled * n + predicted, minlength=n * n).reshape(n, n)
