"""Draws labelled voxels and computes their features, on the workers.

Each sample's weight is the inverse of its chance of being drawn. So rare classes and hard voxels
can be drawn more often, and weighted sums still estimate sums over all labelled voxels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from distributed import Client

from sepdask.engine.mapping import map_unordered
from sepdask.engine.progress import progress
from sepdask.filters.convolution import convolve
from sepdask.geometry import Region
from sepdask.io.source import read_mask
from sepdask.learn.labels import Census, Labelling, Place
from sepdask.models.features import Features, Normalisation, NotFiniteError
from sepdask.models.model import INTENSITY_QUANTILES, Classifier

Result = TypeVar("Result")

_MOST_BLOCKS = 256
_HARD_SHARE = 0.7
_INTENSITY_SAMPLES = 2**19
_SURROUNDINGS = {2: 256, 3: 64}  # voxels around the labels that stand for the image
_MOST_COVERED_BY_STROKES = 0.25


@dataclass(frozen=True)
class Samples:
    """``targets`` index the classes, which are ordered so that the background is 0."""

    features: np.ndarray  # (n, n_features) float32
    targets: np.ndarray  # (n,)
    weights: np.ndarray  # (n,)

    @classmethod
    def joined(cls, parts: Sequence[Samples]) -> Samples:
        return cls(
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.targets for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | np.ndarray) -> Samples:
        return Samples(self.features[rows], self.targets[rows], self.weights[rows])

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        """Arrays can arrive misaligned, on which NumPy is slow and rounds differently."""
        vars(self).update({name: np.require(a, requirements="A") for name, a in state.items()})

    def __sizeof__(self) -> int:
        """Dask runs a task where most bytes of its inputs are, so this keeps samples put."""
        return self.features.nbytes

    @property
    def class_totals(self) -> np.ndarray:
        return np.bincount(self.targets, self.weights)


@dataclass(frozen=True)
class _Reader:
    """What a worker needs in order to read a block's classes and its image."""

    labelling: Labelling
    channels: tuple[int, ...]
    classes: tuple[int, ...]

    def targets(self, place: Place) -> np.ndarray:
        """Each voxel's index among the classes, or -1."""
        values, counts = self.labelling.read(place)
        targets = np.full(values.shape, -1, np.int8)
        for index, value in enumerate(self.classes):
            if value <= values.max():
                targets[(values == value) & counts] = index
        return targets

    def surroundings(self, place: Place, targets: np.ndarray) -> tuple[Region, np.ndarray]:
        """A generous box in the block around its labels, and where the mask keeps that."""
        margin, block = _SURROUNDINGS[targets.ndim], self.labelling.region(place)
        box = _bounding_box(targets >= 0).grown((margin,) * targets.ndim, block.shape)
        mask = self.labelling.examples[place.example].mask
        return box, read_mask(mask, box.shifted(block.start), place.frame)


@dataclass(frozen=True)
class _FeatureReader(_Reader):
    """Also filters the image. The judge is an earlier fit, whose errors show what is hard."""

    features: Features
    judge: Classifier | None

    @contextmanager
    def _around(
        self, place: Place, wanted: np.ndarray
    ) -> Iterator[tuple[Region, tuple[np.ndarray, Region, np.ndarray]]]:
        """The box around ``wanted`` in the block; and the data, region and keep to filter it."""
        image, box = self.labelling.examples[place.example].image, _bounding_box(wanted)
        inner = box.shifted(self.labelling.region(place).start)
        outer = inner.grown(self.features.halo, image.spatial_shape)
        data = image.read(outer, channels=self.channels, frame=place.frame)
        try:
            yield box, (data, inner.relative_to(outer), wanted[box.slices])
        except NotFiniteError as error:
            raise error.within(
                image.name, outer.start, place.frame if image.n_frames > 1 else None
            ) from None

    def responses(self, place: Place, wanted: np.ndarray) -> np.ndarray:
        if not wanted.any():
            return np.empty((0, len(self.features)), np.float32)
        with self._around(place, wanted) as (_, arguments):
            return self.features.at(*arguments)

    def errors(self, place: Place, targets: np.ndarray) -> np.ndarray:
        """The probability that the judge gives to classes other than each voxel's own."""
        errors = np.zeros(targets.shape, np.float32)
        if self.judge is None:
            return errors
        with self._around(place, targets >= 0) as (box, arguments):
            for tile, scores in self.judge.sweep(self.features, *arguments):
                part = tile.shifted(box.start).slices
                own = targets[part]
                if len(scores) == 1:
                    errors[part] = np.abs(own - scores[0])
                else:
                    rows = np.argsort(np.argsort(self.classes))[own]
                    errors[part] = 1 - np.take_along_axis(scores, rows[None], axis=0)[0]
        return errors


class Sampler:
    """Draws from the blocks of a census; from a random part of them if there are very many."""

    def __init__(
        self,
        client: Client,
        labelling: Labelling,
        census: Census,
        *,
        channels: tuple[int, ...],
        background: int,
        seed: int,
        show: bool,
    ) -> None:
        self.client, self.show, self._rng = client, show, np.random.default_rng(seed)
        self.classes = (background, *(c for c in census.classes if c != background))
        self._reader = _Reader(labelling, channels, self.classes)
        counts = census.counts[:, [census.classes.index(value) for value in self.classes]]
        chances = np.ones(len(counts))
        if len(counts) > _MOST_BLOCKS:
            chances = np.minimum(_MOST_BLOCKS * (counts / counts.sum(axis=0)).mean(axis=1), 1)
            chances[counts.argmax(axis=0)] = 1  # so that no class is lost
        chosen = np.flatnonzero(self._rng.random(len(counts)) < chances)
        self._chances = {census.places[i]: float(chances[i]) for i in chosen}
        self._totals = (counts[chosen] / chances[chosen, None]).sum(axis=0)

    def normalisation(self) -> Normalisation:
        """Gives each channel mean 0 and variance 1, counting every class equally."""
        count, *sums = self._moments.sum(axis=0)
        mean, square = (sums / np.maximum(count, 1e-9)).mean(axis=1)
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        return Normalisation(mean, 1 / np.where(spread > 1e-7 * np.abs(mean) + 1e-30, spread, 1))

    @property
    def n_labelled(self) -> float:
        return float(self._totals.sum())

    def has_strokes(self) -> bool:
        """Whether little is labelled, and objects mostly end where nothing is labelled."""
        if not self._reader.labelling.has_gaps:
            return False
        labelled, around, met, unmet = self._coverage
        return bool(labelled < _MOST_COVERED_BY_STROKES * around and met < unmet)

    def draw_around(self, features: Features, count: int) -> np.ndarray:
        """The responses at about ``count`` random voxels around the labels, labelled or not."""
        reader = _FeatureReader(**vars(self._reader), features=features, judge=None)
        chance, seed = count / self._coverage[1], int(self._rng.integers(2**63))
        return np.concatenate(self._map("Sampling the image", _around, reader, chance, seed))

    @cached_property
    def _coverage(self) -> np.ndarray:
        return np.sum(self._map("Measuring the labels", _block_coverage, self._reader), axis=0)

    def intensities(self) -> tuple[tuple[float, ...], ...] | None:
        """Each channel's INTENSITY_QUANTILES, around the labels."""
        chance = _INTENSITY_SAMPLES / self._coverage[1]
        parts = self._map("Sampling intensities", _some_values, self._reader, chance)
        values = np.concatenate(parts, axis=1)
        if not values.size:
            return None
        return tuple(map(tuple, np.quantile(values, INTENSITY_QUANTILES, axis=1).T.tolist()))

    def draw(self, features: Features, quotas: np.ndarray, judge: Classifier | None) -> Samples:
        """About ``quotas[k]`` voxels of each class, or all it has; mostly those ``judge`` fails."""
        reader = _FeatureReader(
            self._reader.labelling, self._reader.channels, self.classes, features, judge
        )
        even, hard = quotas / self._totals, np.zeros(len(quotas))
        if judge is not None:
            sums = self._map("Finding hard voxels", _error_sums, reader)
            errors = np.reciprocal(list(self._chances.values())) @ np.array(sums)
            hard = _HARD_SHARE * quotas / np.maximum(errors, 1e-6)
            even = np.where(even >= 1, even, (1 - _HARD_SHARE) * even)
        plan = _Plan(self._chances, even, hard, int(self._rng.integers(2**63)))
        samples = Samples.joined(self._map("Computing features", _draw, reader, plan))
        self._vary_brightness(samples.features, features)
        return samples

    @cached_property
    def _moments(self) -> np.ndarray:
        """(examples, 3, classes, channels), as from `_block_moments`."""
        parts = self._map("Measuring intensities", _block_moments, self._reader)
        moments = np.zeros((len(self._reader.labelling.examples), *parts[0].shape))
        for (place, chance), part in zip(self._chances.items(), parts, strict=True):
            moments[place.example] += part / chance
        return moments

    def _vary_brightness(self, values: np.ndarray, features: Features) -> None:
        """Offset each sample's channels as much as the images' backgrounds differ.

        Otherwise a classifier tells the training images apart by their tint, and fails on others.
        """
        counts, sums = self._moments[:, 0, 0], self._moments[:, 1, 0]
        for channel, columns in enumerate(np.split(values, len(features.banks), axis=1)):
            seen = counts[:, channel] > 0
            if seen.sum() > 1:
                spread = np.std(sums[seen, channel] / counts[seen, channel])
                shifts = self._rng.normal(
                    0, spread * features.normalisation.scale[channel], len(values)
                )
                ones = np.ones((1,) * len(features.halo))
                columns += np.outer(shifts, convolve(ones, features.banks[channel]))

    def _map(self, label: str, function: Callable[..., Result], *shared: Any) -> list[Result]:
        """Results in the order of the places, whichever worker finished first."""
        results = {}
        with progress(label, len(self._chances), show=self.show) as advance:
            for place, result in map_unordered(self.client, function, self._chances, *shared):
                results[place] = result
                advance(1)
        return [results[place] for place in self._chances]


@dataclass(frozen=True)
class _Plan:
    """A voxel of class k is drawn with the chance ``even[k] + hard[k] * error``."""

    block_chances: dict[Place, float]
    even: np.ndarray
    hard: np.ndarray
    seed: int


def _block_moments(place: Place, reader: _Reader) -> np.ndarray:
    """(3, classes, channels): the count, sum and sum of squares of finite values."""
    targets = reader.targets(place)
    box = _bounding_box(targets >= 0)
    image = reader.labelling.examples[place.example].image
    region = box.shifted(reader.labelling.region(place).start)
    data = image.read(region, channels=reader.channels, frame=place.frame)
    moments = np.zeros((3, len(reader.classes), len(data)))
    for index, channel in np.ndindex(moments.shape[1:]):
        values = data[channel][targets[box.slices] == index].astype(np.float64)
        values = values[np.abs(values) <= np.finfo(np.float32).max]
        moments[:, index, channel] = len(values), values.sum(), np.square(values).sum()
    return moments


def _block_coverage(place: Place, reader: _Reader) -> tuple[int, int, int, int]:
    """The voxels that are labelled, and that surround those; and within slices, the objects'
    edges that meet another class, and that meet nothing."""
    targets = reader.targets(place)
    box, inside = reader.surroundings(place, targets)
    met = unmet = 0
    for plane in (targets[box.slices], targets[box.slices].swapaxes(-1, -2)):
        low, high = (pick(plane[..., 1:], plane[..., :-1]) for pick in (np.minimum, np.maximum))
        met += int(((low >= 0) & (low < high)).sum())
        unmet += int(((low < 0) & (high > 0)).sum())
    return int((targets >= 0).sum()), int(inside.sum()), met, unmet


def _around(place: Place, reader: _FeatureReader, chance: float, seed: int) -> np.ndarray:
    targets = reader.targets(place)
    box, inside = reader.surroundings(place, targets)
    rng = np.random.default_rng([seed, place.example, place.frame, place.number])
    wanted = np.zeros(targets.shape, bool)
    wanted[box.slices] = inside & (rng.random(box.shape, np.float32) < chance)
    try:
        return reader.responses(place, wanted)
    except NotFiniteError:  # which is no fault where nothing is labelled
        return np.empty((0, len(reader.features)), np.float32)


def _some_values(place: Place, reader: _Reader, chance: float) -> np.ndarray:
    """(channels, n): random finite voxels around the labels."""
    box, chosen = reader.surroundings(place, reader.targets(place))
    region = box.shifted(reader.labelling.region(place).start)
    image = reader.labelling.examples[place.example].image
    data = image.read(region, channels=reader.channels, frame=place.frame)
    chosen &= np.random.default_rng(place.number).random(box.shape, np.float32) < chance
    values = data[:, chosen].astype(np.float64)
    return values[:, np.isfinite(values).all(axis=0)]


def _error_sums(place: Place, reader: _FeatureReader) -> np.ndarray:
    targets = reader.targets(place)
    errors = reader.errors(place, targets)
    return np.bincount(targets.ravel() + 1, errors.ravel(), len(reader.classes) + 1)[1:]


def _draw(place: Place, reader: _FeatureReader, plan: _Plan) -> Samples:
    targets, block_chance = reader.targets(place), plan.block_chances[place]
    even, hard = (np.append(rate / block_chance, 0).astype("f4") for rate in (plan.even, plan.hard))
    chances = even[targets]
    if reader.judge is not None:
        chances += hard[targets] * reader.errors(place, targets)
    rng = np.random.default_rng([plan.seed, place.example, place.frame, place.number])
    drawn = rng.random(targets.shape) < chances
    weights = 1 / (block_chance * np.minimum(chances[drawn], 1).astype(float))
    return Samples(reader.responses(place, drawn), targets[drawn], weights)


def _bounding_box(wanted: np.ndarray) -> Region:
    axes = range(wanted.ndim)
    hits = [np.flatnonzero(wanted.any(axis=tuple(a for a in axes if a != axis))) for axis in axes]
    return Region(tuple(int(h[0]) for h in hits), tuple(int(h[-1]) + 1 for h in hits))
