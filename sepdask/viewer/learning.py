"""Training on strokes, and the prediction for a box, as `segment` would write it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sepdask.cluster.threads import single_threaded
from sepdask.engine.blockwise import TaskRunner
from sepdask.engine.job import Block
from sepdask.engine.output_region import OutputRegion
from sepdask.errors import InputError
from sepdask.filters.designed import gaussian_bank
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.labels.drawings import BACKGROUND_NAMES
from sepdask.jobs.segment.spec import Segment
from sepdask.jobs.segment.task import SegmentTask, segment_task
from sepdask.jobs.train.spec import train
from sepdask.learn.adaptation import intensity_boxes
from sepdask.learn.classifiers.fitting import HIDDEN, as_dense
from sepdask.learn.classifiers.strokes import fit_to_flipped
from sepdask.learn.sampling.samples import Samples
from sepdask.models.features import Features, Normalisation, NotFiniteError
from sepdask.models.intensity.adaptation import Boxes, adapt
from sepdask.models.intensity.profiles import IntensitySample, TrainingProfiles
from sepdask.models.model import Model
from sepdask.viewer.arrays import cached
from sepdask.viewer.strokes import Chunks, Marks, painted_voxels

_SIGMAS = (0.8, 1.6, 3.2, 6.4)  # in the shortest side of a voxel
_MAX_SAMPLES, _MAX_AROUND = 4_000, 20_000
# Of each chunk of strokes: the voxels kept of a class, and those sampled within a margin of them.
_KEPT, _AROUND, _MARGIN = 500, 500, 48


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model, adapted to an image."""

    model: Model
    runner: TaskRunner

    def predict(self, frame: int, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the uncertainty (0 to 255) in a box."""
        ((probabilities, labels, *_),) = self.runner.compute(Block(frame, {0: region}))
        return labels[0], probabilities[-1]


class _Responses(NamedTuple):
    """The features of a sample of ``marks``, by class, and of random voxels around them."""

    marks: Marks
    painted: dict[int, np.ndarray]
    around: np.ndarray


class Learner:
    """Trains on the strokes of one image, which it filters only where they have changed."""

    def __init__(self, image: Image) -> None:
        self.image, self._cached = image, cached(image)
        spacing = image.voxel_size or (1.0,) * len(image.spatial_shape)
        self._bank = gaussian_bank(np.multiply(_SIGMAS, min(spacing)), spacing)
        self._responses: dict[Shape, _Responses] = {}

    def warm_up(self) -> None:
        """Sample the image and load the kernels, while the user is still choosing what to paint."""
        box = Region.whole((1,) * len(self.image.spatial_shape))
        data = np.zeros((self.image.n_channels, *box.shape), self.image.dtype)
        self._features.at(data, box, np.ones(box.shape, bool))
        IntensitySample.of(self._sample, len(data), may_pad=False)

    @single_threaded()
    def quick_model(self, strokes: Chunks, names: Mapping[int, str]) -> Model:
        """A perceptron on Gaussian derivatives. The same strokes give the same model."""
        for cell, marks in strokes.items():
            if cell not in self._responses or self._responses[cell].marks is not marks:
                self._responses[cell] = self._filter(cell, marks)
        found, rng = [self._responses[cell] for cell in sorted(strokes)], np.random.default_rng(0)
        classes = sorted({value for each in found for value in each.painted})
        background = next((v for v in classes if names[v].lower() in BACKGROUND_NAMES), classes[0])
        order = (background, *(value for value in classes if value != background))
        rows = [
            _evenly(
                [each.painted[v] for each in found if v in each.painted],
                _MAX_SAMPLES // len(order),
                rng,
            )
            for v in order
        ]
        targets = np.repeat(np.arange(len(order)), list(map(len, rows)))
        weights, values = 1 / np.bincount(targets)[targets], np.concatenate(rows)
        turned = [Samples(own, targets, weights) for own in self._mirrored(values)]
        around = _evenly([each.around for each in found], _MAX_AROUND, rng)
        brighter = values[targets > 0].mean(axis=0) >= values[targets == 0].mean(axis=0)
        polarities = tuple(np.where(brighter[:: len(self._bank)], 1, -1).tolist())
        model = Model(
            features=self._features,
            classifier=as_dense(*fit_to_flipped(turned, around, HIDDEN, 0), order),
            n_channels=self.image.n_channels,
            channels=tuple(range(self.image.n_channels)),
            classes=tuple(classes),
            background=background,
            threshold=0.5,
            voxel_size=self.image.voxel_size,
            class_names={value: names[value] for value in classes},
            channel_names=self.image.channel_names,
            profiles=TrainingProfiles(((),) * len(polarities), polarities, zeros_are_real=True),
        )
        return self._knowing_the_image(model)

    def network(self, strokes: Path, start: Model | None) -> Model:
        """What `sepdask train` learns from the saved strokes, perhaps going on from ``start``."""
        return self._knowing_the_image(train(self.image, strokes, zero="unlabelled", bank=start))

    def predictor(self, model: Model) -> Predictor:
        task = segment_task(Segment(self._cached, model, "preview", uncertainty=True))
        if isinstance(task, SegmentTask):
            estimates = adapt(model, self._sample, renormalise=None, name=self.image.name).to_json()
        else:  # it resamples the image, and so measures other boxes
            estimates = task.placeholder_estimates()
        task = task.with_estimates(estimates)
        return Predictor(model, TaskRunner(task, OutputRegion.of(self.image)))

    def _knowing_the_image(self, model: Model) -> Model:
        """Record the whole image's intensities, so that `segment` finds no gain in it to undo."""
        known = model.profiles
        assert known is not None
        may_pad = not known.zeros_are_real
        samples = IntensitySample.of(self._sample, len(known.channels), may_pad=may_pad).channels
        channels = tuple(
            (*before, *([sample.profile(polarity)] if len(sample) else []))
            for before, sample, polarity in zip(
                known.channels, samples, known.polarities, strict=True
            )
        )
        return replace(model, profiles=replace(known, channels=channels))

    @cached_property
    def _sample(self) -> Boxes:
        """The very boxes from which `segment` measures the image."""
        return intensity_boxes(self.image, None, range(self.image.n_channels))

    @cached_property
    def _features(self) -> Features:
        if not self._sample:
            raise InputError(f"{self.image.name} seems to be blank, so nothing can be learned.")
        values = np.hstack([data[:, valid] for data, valid in self._sample]).astype(float)
        spread = values.std(axis=1)
        normalisation = Normalisation(np.median(values, axis=1), 1 / np.where(spread, spread, 1))
        return Features(normalisation, (self._bank,) * self.image.n_channels)

    def _filter(self, cell: Shape, marks: Marks) -> _Responses:
        image, rng = self.image, np.random.default_rng(cell)
        shape, frame = image.spatial_shape, cell[0] if "t" in image.axes else 0
        points, values = painted_voxels({cell: marks}, len(cell))
        points = points[:, -len(shape) :]
        box = Region(tuple(points.min(axis=0).tolist()), tuple((points.max(axis=0) + 1).tolist()))
        box = box.grown((0, _MARGIN, _MARGIN)[-len(shape) :], shape)
        outer = box.grown(self._features.halo, shape)
        data = self._cached.read(outer, frame=frame)
        try:
            rows = self._features.at(data, box.relative_to(outer), np.ones(box.shape, bool))
        except NotFiniteError as error:
            raise error.within(image.name, outer.start) from None
        places = np.ravel_multi_index(tuple((points - box.start).T), box.shape)
        painted = {
            value: rows[rng.permutation(places[values == value])[:_KEPT]] for value in marks.classes
        }
        return _Responses(marks, painted, rows[rng.integers(len(rows), size=_AROUND)])

    def _mirrored(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """The features in each mirror image, the plain one first, with y and x also swapped.

        A mirror only changes the signs of derivatives, and a swap their order.
        """
        factors = [np.asarray(factor) for factor in self._bank.factors]
        signs = [np.where((factor * factor[:, ::-1]).sum(axis=1) < 0, -1, 1) for factor in factors]
        orders = [np.arange(len(self._bank))]
        if factors[-1].shape == factors[-2].shape:
            swapped = np.hstack([*factors[:-2], factors[-1], factors[-2]])
            orders.append(np.abs(swapped[:, None] - np.hstack(factors)).sum(axis=2).argmin(axis=1))
        by_channel = values.reshape(len(values), -1, len(self._bank))
        choices = [(np.ones_like(own), own) for own in signs]
        for order, flips in itertools.product(orders, itertools.product(*choices)):
            sign = np.prod(flips, axis=0).astype(np.float32)
            yield (by_channel * sign)[..., order].reshape(values.shape)


def _evenly(parts: list[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """At most ``count`` rows, taken in turns, so that a long stroke does not drown a correction."""
    turns = np.concatenate([np.arange(len(part)) + rng.random() for part in parts])
    return np.concatenate(parts)[np.argsort(turns)[:count]]
