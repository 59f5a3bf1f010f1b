"""From a bank and labels to a deep classifier and its threshold."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from threadpoolctl import threadpool_limits

from sepdask.errors import InputError, check_bool, whole_number
from sepdask.filters.archive import StrPath
from sepdask.geometry import Shape
from sepdask.kernels.network.stack_program import Stack
from sepdask.learn.checkpoint import checkpoint_path
from sepdask.learn.classifiers.fitting import Fitted, best_threshold
from sepdask.learn.network.design import DESIGNS, Design, entry_whitening, starting_numbers
from sepdask.learn.network.optimiser import Optimiser
from sepdask.learn.network.patches import Augmentation, Patches
from sepdask.learn.network.pool import gather_pool
from sepdask.learn.network.rounds import Schedule, trainer
from sepdask.learn.network.state import DeepCheckpoint
from sepdask.learn.network.task import TrainingTask
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.classifiers.deep import bank_taps, unpack
from sepdask.models.features import Features

MAX_REPLICAS = 256
_DEFAULT_REPLICAS = 2
_WHITENING_SAMPLES = 20_000
_ALIKE = 1.1  # the most by which the spacings of y and x may differ, for them to be swapped


@dataclass(frozen=True)
class DeepOptions:
    """The arguments of `train` that only a deep classifier takes."""

    steps: int | None = None
    minutes: float | None = None
    replicas: int | None = None
    augment: bool = True
    checkpoint: StrPath | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            object.__setattr__(self, "steps", whole_number("steps", self.steps))
        if self.replicas is not None:
            replicas = whole_number("replicas", self.replicas, maximum=MAX_REPLICAS)
            object.__setattr__(self, "replicas", replicas)
        is_number = isinstance(self.minutes, Real) and not isinstance(self.minutes, bool)
        if self.minutes is not None and not (is_number and 0 < self.minutes < math.inf):
            raise InputError(f"minutes is {self.minutes!r}, but must be a number above 0.")
        object.__setattr__(self, "augment", check_bool("augment", self.augment))
        if self.checkpoint is not None:
            checkpoint_path(self.checkpoint)


def fit_deep(
    sampler: Sampler, features: Features, spacing: Sequence[float], options: DeepOptions, seed: int
) -> tuple[Features, Fitted]:
    """Also returns the ``features`` as they were tuned. ``spacing`` is along their axes."""
    bank, n_classes = features.banks[0], len(sampler.classes)
    design = DESIGNS[bank.ndim]
    shapes = design.shapes(bank.size, spacing, 1 if n_classes == 2 else n_classes)
    stack = Stack(len(features.banks), len(bank), shapes)
    lesson = prepare_lesson(sampler, features, stack, design, spacing, options.augment, seed)
    schedule = Schedule(
        options.steps or design.steps(sampler.n_labelled),
        options.minutes and 60 * float(options.minutes),
        design.rate,
        options.replicas or _DEFAULT_REPLICAS,
        seed,
    )
    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = DeepCheckpoint(options.checkpoint, _fingerprint(lesson, schedule, features))
        checkpoint.load()  # which refuses another run's, before the workers get the pool
    with trainer(sampler.client, lesson, schedule) as running:
        numbers = running.train(checkpoint, "Training", show=sampler.show).kept.copy()
        threshold, precision = best_threshold(running.scores(numbers))
    if n_classes > 2:
        last = stack.mixing(numbers, len(shapes) - 1)
        last[:, :n_classes] = last[:, np.argsort(sampler.classes)]
    banks, classifier = unpack(stack, numbers)
    # The best threshold for strokes would suit the painter's habits, not the image.
    fitted = Fitted(classifier, 0.5 if sampler.has_strokes() else threshold, precision)
    return replace(features, banks=banks), fitted


def prepare_lesson(
    sampler: Sampler,
    features: Features,
    stack: Stack,
    design: Design,
    spacing: Sequence[float],
    augment: bool,
    seed: int,
) -> TrainingTask:
    rng, n_classes = np.random.default_rng(seed), len(sampler.classes)
    on_slices = len(sampler.reader.labelling.examples[0].image.spatial_axes) > len(stack.halo)
    halo, cell = (0,) * on_slices + stack.halo, (1,) * on_slices + design.patch
    pool = gather_pool(sampler, halo, cell, rng)
    quotas = np.full(n_classes, _WHITENING_SAMPLES / n_classes)
    drawn = sampler.draw(features.one_slice_deep() if on_slices else features, quotas, None)
    with threadpool_limits(1):
        entry = entry_whitening(drawn.features)
        start = starting_numbers(stack, features, entry, rng)

    largest = np.max([crop.targets.shape for crop in pool.crops], axis=0)
    largest[-2:] = largest[-2:].max()
    shape: Shape = tuple(np.minimum(cell, largest).tolist())
    augmentation = None
    if augment:
        alike = max(spacing[-2:]) <= _ALIKE * min(spacing[-2:]) and halo[-2] == halo[-1]
        augmentation = Augmentation(bool(alike), *sampler.backgrounds(features.normalisation))
    counts = pool.class_counts
    # Strokes say nothing of how common each class is.
    weights = counts.mean() / counts if sampler.has_strokes() else np.ones(n_classes)
    patches = Patches(pool, features.normalisation, shape, halo, augmentation)
    return TrainingTask(patches, Optimiser(stack, entry, start), design.batch, weights)


def _fingerprint(lesson: TrainingTask, schedule: Schedule, features: Features) -> dict[str, object]:
    def digest(value: object) -> str:
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    # Rounded, as another CPU may compute a bank's last bits otherwise.
    taps = [np.rint(1e3 * factor).astype(int).tolist() for factor in bank_taps(features)]
    return {
        "the labelled data": lesson.patches.pool.digest(),
        "the first bank": digest(taps),
        "the stack": digest(list(map(tuple, lesson.optimiser.stack.shapes))),
        "minutes": schedule.seconds and schedule.seconds / 60,
        "augment": lesson.patches.augmentation is not None,
        "steps": schedule.steps,
        "replicas": schedule.replicas,
        "seed": schedule.seed,
    }
