"""Draws labelled voxels and computes their features, on the workers.

Each sample's weight is the inverse of its chance of being drawn. So rare classes and hard voxels
can be drawn more often, and weighted sums still estimate sums over all labelled voxels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.cluster.progress import progress
from sepdask.filters.convolution import convolve
from sepdask.learn.sampling.label_index import LabelIndex
from sepdask.learn.sampling.labels import LabelBlock, Labelling
from sepdask.learn.sampling.readers import BlockReader, FeatureReader
from sepdask.learn.sampling.samples import Samples
from sepdask.learn.sampling.surveys import block_coverage, block_moments, block_zero_runs
from sepdask.models.features import Features, Normalisation, NotFiniteError
from sepdask.models.model import Classifier

Result = TypeVar("Result")

_MAX_BLOCKS = 256
_HARD_SHARE = 0.7
_MAX_COVERED_BY_STROKES = 0.25


class Sampler:
    """Draws from the labelled blocks, or from a random part of them if there are very many."""

    def __init__(
        self,
        client: Client,
        labelling: Labelling,
        index: LabelIndex,
        *,
        channels: tuple[int, ...],
        background: int,
        seed: int,
        show: bool,
    ) -> None:
        self.client, self.show, self._rng = client, show, np.random.default_rng(seed)
        self.classes = (background, *(c for c in index.classes if c != background))
        self.reader = BlockReader(labelling, channels, self.classes)
        counts = index.counts[:, [index.classes.index(value) for value in self.classes]]
        weights = np.array([index.weights.get(place, 1.0) for place in index.places])
        chances = block_chances(counts * weights[:, None], _MAX_BLOCKS)
        chosen = np.flatnonzero(self._rng.random(len(counts)) < chances)
        self.chances = {index.places[i]: float(chances[i] / weights[i]) for i in chosen}
        self.counts = counts[chosen]
        self.zeros_are_real = self._ignore_padding()
        self.totals = (self.counts / np.array([*self.chances.values()])[:, None]).sum(axis=0)

    def _ignore_padding(self) -> bool:
        """Ignore labels in zero padding from now on; or return True if zeros are real values."""
        labelling, places = self.reader.labelling, list(self.chances)
        runs = self.map("Looking for padding", block_zero_runs, self.reader)
        fills: dict[int, tuple[float, ...] | None] = {}
        for example in {place.example for place, run in zip(places, runs, strict=True) if run}:
            own = [r for p, r in zip(places, runs, strict=True) if r and p.example == example]
            sizes = [run.n_others + 1e-9 for run in own]
            mean = np.average([run.mean for run in own], axis=0, weights=sizes)
            is_padded = np.average([run.are_padding for run in own], weights=sizes) > 0.5
            fills[example] = tuple(mean.tolist()) if is_padded else None
        left = self.counts.copy()
        for row, place, run in zip(left, places, runs, strict=True):
            if run and fills[place.example]:
                row -= run.counts
        before, after = self.counts.sum(axis=0), left.sum(axis=0)
        # Where the background was masked out, little but objects would be left.
        is_masked = after[0] < min(before[0] / 2, after[1:].sum()) or not after.all()
        if is_masked or 2 * list(fills.values()).count(None) > len({p.example for p in places}):
            return True
        examples = [replace(e, fill=fills.get(i)) for i, e in enumerate(labelling.examples)]
        self.reader = replace(self.reader, labelling=replace(labelling, examples=examples))
        self.chances = {
            p: self.chances[p] for p, row in zip(places, left, strict=True) if row.any()
        }
        self.counts = left[left.any(axis=1)]
        return False

    def normalisation(self) -> Normalisation:
        """The normalisation that gives mean 0 and variance 1, counting every class equally."""
        count, *sums = self._moments.sum(axis=0)
        mean, square = (sums / np.maximum(count, 1e-9)).mean(axis=1)
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        return Normalisation(mean, 1 / np.where(spread > 1e-7 * np.abs(mean) + 1e-30, spread, 1))

    @property
    def n_labelled(self) -> float:
        return float(self.totals.sum())

    def has_strokes(self) -> bool:
        """Whether little is labelled, and objects mostly end where nothing is labelled."""
        if not self.reader.labelling.has_gaps:
            return False
        labelled, around, met, unmet = self._coverage
        return bool(labelled < _MAX_COVERED_BY_STROKES * around and met < unmet)

    def draw_around(self, features: Features, count: int) -> np.ndarray:
        """The responses at about ``count`` random voxels around the labels, labelled or not."""
        reader = FeatureReader(**vars(self.reader), features=features, judge=None)
        chance, seed = count / self._coverage[1], int(self._rng.integers(2**63))
        return np.concatenate(self.map("Sampling the image", _around, reader, chance, seed))

    @cached_property
    def _coverage(self) -> np.ndarray:
        return np.sum(self.map("Measuring the labels", block_coverage, self.reader), axis=0)

    def polarities(self) -> tuple[int, ...]:
        """For each channel, -1 if the objects are clearly darker than the background, or else 1."""
        count, total, square = self._moments.sum(axis=0)
        count = np.maximum(count, 1e-9)
        ground, objects = total[0] / count[0], total[1:].sum(axis=0) / count[1:].sum(axis=0)
        spread = np.sqrt(np.maximum(square[0] / count[0] - ground**2, 0))
        return tuple(np.where(objects < ground - 0.05 * spread, -1, 1).tolist())

    def draw(
        self,
        features: Features,
        quotas: np.ndarray,
        judge: Classifier | None,
        label: str = "Computing features",
    ) -> Samples:
        """Draw up to about ``quotas[k]`` voxels of class k, mostly where ``judge`` is wrong."""
        reader = FeatureReader(
            self.reader.labelling, self.reader.channels, self.classes, features, judge
        )
        even, hard = quotas / self.totals, np.zeros(len(quotas))
        if judge is not None:
            sums = self.map("Finding hard voxels", _error_sums, reader)
            errors = np.reciprocal(list(self.chances.values())) @ np.array(sums)
            hard = _HARD_SHARE * quotas / np.maximum(errors, 1e-6)
            even = np.where(even >= 1, even, (1 - _HARD_SHARE) * even)
        plan = _Plan(self.chances, even, hard, int(self._rng.integers(2**63)))
        samples = Samples.joined(self.map(label, _draw, reader, plan))
        self._vary_brightness(samples.features, features)
        return samples

    @cached_property
    def _moments(self) -> np.ndarray:
        """(examples, 3, classes, channels), as from `block_moments`."""
        parts = self.map("Measuring intensities", block_moments, self.reader)
        moments = np.zeros((len(self.reader.labelling.examples), *parts[0].shape))
        for (place, chance), part in zip(self.chances.items(), parts, strict=True):
            moments[place.example] += part / chance
        return moments

    def backgrounds(self, normalisation: Normalisation) -> tuple[np.ndarray, np.ndarray]:
        """For each channel, the mean and the spread of the images' normalised backgrounds."""
        counts, sums = self._moments[:, 0, 0].T, self._moments[:, 1, 0].T
        means = [s[n > 0] / n[n > 0] if n.any() else [0] for s, n in zip(sums, counts, strict=True)]
        mean, spread = np.transpose([(np.mean(values), np.std(values)) for values in means])
        return (mean - normalisation.offset) * normalisation.scale, spread * normalisation.scale

    def _vary_brightness(self, values: np.ndarray, features: Features) -> None:
        """Offset each sample's channels as much as the images' backgrounds differ.

        Otherwise a classifier tells the training images apart by their tint, and fails on others.
        """
        n_images = (self._moments[:, 0, 0] > 0).sum(axis=0)
        spreads = self.backgrounds(features.normalisation)[1]
        for channel, columns in enumerate(np.split(values, len(features.banks), axis=1)):
            if n_images[channel] > 1:
                shifts = self._rng.normal(0, spreads[channel], len(values))
                ones = np.ones((1,) * len(features.halo))
                columns += np.outer(shifts, convolve(ones, features.banks[channel]))

    def map(
        self,
        label: str,
        function: Callable[..., Result],
        *shared: Any,
        places: Sequence[Any] | None = None,
    ) -> list[Result]:
        """Call ``function(place, *shared)`` on the workers, and return the results in order."""
        places, results = list(self.chances) if places is None else places, {}
        with progress(label, len(places), show=self.show) as advance:
            for place, result in map_unordered(self.client, function, places, *shared):
                results[place] = result
                advance(1)
        return [results[place] for place in places]


def block_chances(counts: np.ndarray, most: float) -> np.ndarray:
    """Probabilities that choose about ``most`` blocks, from ``counts`` (blocks, classes)."""
    if len(counts) <= most:
        return np.ones(len(counts))
    chances = np.minimum(most * (counts / counts.sum(axis=0)).mean(axis=1), 1)
    chances[counts.argmax(axis=0)] = 1  # so that no class is lost
    return chances


@dataclass(frozen=True)
class _Plan:
    """A voxel of class k is drawn with the chance ``even[k] + hard[k] * error``."""

    block_chances: dict[LabelBlock, float]
    even: np.ndarray
    hard: np.ndarray
    seed: int


def _around(place: LabelBlock, reader: FeatureReader, chance: float, seed: int) -> np.ndarray:
    targets = reader.targets(place)
    box, inside = reader.surroundings(place, targets)
    rng = np.random.default_rng([seed, place.example, place.frame, place.number])
    wanted = np.zeros(targets.shape, bool)
    wanted[box.slices] = inside & (rng.random(box.shape, np.float32) < chance)
    try:
        return reader.responses(place, wanted)
    except NotFiniteError:  # which is no fault where nothing is labelled
        return np.empty((0, len(reader.features)), np.float32)


def _error_sums(place: LabelBlock, reader: FeatureReader) -> np.ndarray:
    targets = reader.targets(place)
    errors = reader.errors(place, targets)
    return np.bincount(targets.ravel() + 1, errors.ravel(), len(reader.classes) + 1)[1:]


def _draw(place: LabelBlock, reader: FeatureReader, plan: _Plan) -> Samples:
    targets, block_chance = reader.targets(place), plan.block_chances[place]
    even, hard = (np.append(rate / block_chance, 0).astype("f4") for rate in (plan.even, plan.hard))
    chances = even[targets]
    if reader.judge is not None:
        chances += hard[targets] * reader.errors(place, targets)
    rng = np.random.default_rng([plan.seed, place.example, place.frame, place.number])
    drawn = rng.random(targets.shape) < chances
    weights = 1 / (block_chance * np.minimum(chances[drawn], 1).astype(float))
    return Samples(reader.responses(place, drawn), targets[drawn], weights)
