"""From labels to a trained network, its threshold and its score."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from threadpoolctl import threadpool_limits

from sepdask.cluster.executor import Executor
from sepdask.errors import InputError, whole_number
from sepdask.filters.archive import StrPath
from sepdask.filters.banks import Bank
from sepdask.kernels.network.architecture import Architecture
from sepdask.kernels.network.compression import compressed
from sepdask.learn.checkpoint import checkpoint_path
from sepdask.learn.classifiers.fitting import Fitted
from sepdask.learn.network.augmentation import Augmentation, hazes, knees, robust_normalisation
from sepdask.learn.network.design import PRESETS, Preset
from sepdask.learn.network.guessed_labels import has_few_strokes, with_guesses
from sepdask.learn.network.initialisation import bank_whitening, random_parameters
from sepdask.learn.network.loss import Loss
from sepdask.learn.network.patches import Patches
from sepdask.learn.network.pool import Pool, gather_pool
from sepdask.learn.network.priors import prior_shifts
from sepdask.learn.network.rounds import NetworkCheckpoint, Schedule, Trainer
from sepdask.learn.network.scoring import Counts
from sepdask.learn.network.skipping import fit_screen
from sepdask.learn.network.task import TrainingTask
from sepdask.learn.sampling.sampler import Sampler
from sepdask.models.classifiers.network import NetworkClassifier, bank_taps
from sepdask.models.features import Features, Normalisation
from sepdask.models.held_out_score import HeldOutScore
from sepdask.models.instances import SEPARATION
from sepdask.models.model import Model

MAX_REPLICAS = 256

_DEFAULT_REPLICAS = 2
_MARGINS = {2: 32, 3: 16}  # of image around the labels
_WHITENING_PATCHES, _WHITENING_SIDE = 12, {2: 40, 3: 12}
_ALIKE = 1.1  # the most by which the spacings of y and x may differ, for them to be swapped
_RAREST_SHARE = 0.05
_QUIET_BACKGROUND = 0.5  # a knee below which stray light would stand out as an object
_LARGE_OBJECT = 16  # a mean chord, in voxels; blurring or interpolating would harm smaller ones
_TURNED_STEPS = 3  # times as many, as there are three times the views to learn from
_MIN_TURNED_SIDE = 48  # or a turned patch would lie mostly outside the image
_STROKE_WORTH = 30  # a painted voxel is trained on as long as this many of dense labels
_ENOUGH_FOR_FEW_STROKES = 600  # steps, up to which they get twice as many
_STROKE_AUGMENTATION = 0.3  # more would drown the faint edges that few strokes show
_RETRAINING_STEPS, _RETRAINING_RATE = 70, 0.3


@dataclass(frozen=True)
class NetworkOptions:
    """The arguments of `train` that only a network takes."""

    steps: int | None = None
    minutes: float | None = None
    replicas: int | None = None
    augment: bool = True
    checkpoint: StrPath | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            whole_number("steps", self.steps)
        if self.replicas is not None:
            whole_number("replicas", self.replicas, maximum=MAX_REPLICAS)
        is_number = isinstance(self.minutes, Real) and not isinstance(self.minutes, bool)
        if self.minutes is not None and not (is_number and 0 < self.minutes < math.inf):
            raise InputError(f"minutes is {self.minutes!r}, but must be a number above 0.")
        if self.checkpoint is not None:
            checkpoint_path(self.checkpoint)


def fit_network(
    sampler: Sampler,
    name: str,
    start: tuple[Bank, ...] | Model,
    spacing: Sequence[float],
    options: NetworkOptions,
    seed: int,
) -> tuple[Features, Fitted]:
    """Train the preset ``name`` from a bank for each channel, or go on from a model's network.

    ``spacing`` is along the network's axes. The features that are returned hold the tuned banks.
    """
    preset, rng = PRESETS[name, len(spacing)], np.random.default_rng(seed)
    n_axes = len(sampler.reader.labelling.examples[0].image.spatial_axes)
    margin = (0,) * (n_axes - len(spacing)) + (_MARGINS[len(spacing)],) * len(spacing)
    pool, has_strokes = gather_pool(sampler, margin, rng), sampler.has_strokes()
    # A network that has seen dense labels knows better than any guess.
    is_naive = not isinstance(start, Model) or bool(getattr(start.classifier, "prior_shifts", ()))
    if has_strokes and is_naive and has_few_strokes(pool):
        pool = with_guesses(pool, sampler, spacing, rng)
    steps = preset.steps(sampler.n_labelled * (_STROKE_WORTH if has_strokes else 1))
    if options.augment and not has_strokes and _can_turn(sampler, pool, spacing):
        steps = round(steps * _TURNED_STEPS)
    if has_strokes:
        steps = max(steps, min(2 * steps, _ENOUGH_FOR_FEW_STROKES))
        preset = replace(preset, patch_voxels=preset.patch_voxels // 3)
    if has_strokes and isinstance(start, Model):
        steps, preset = _RETRAINING_STEPS, replace(preset, step_voxels=2 * preset.patch_voxels)
    steps = options.steps or steps
    learning_rate = preset.rate_for(steps) * (_RETRAINING_RATE if isinstance(start, Model) else 1)
    with threadpool_limits(1):
        task, parameters = _prepare(sampler, pool, preset, start, spacing, options.augment, rng)
    seconds, replicas = options.minutes and 60 * options.minutes, options.replicas
    schedule = Schedule(steps, seconds, learning_rate, replicas or _DEFAULT_REPLICAS, seed)
    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = NetworkCheckpoint(options.checkpoint, _fingerprint(task, schedule, start))
        checkpoint.load()  # which refuses another run's, before the workers get the pool

    with Executor(sampler.client, task) as executor:
        # The best threshold for strokes would suit the painter's habits, not the image.
        trainer = Trainer(executor, task, schedule, 0.5 if has_strokes else None)
        state = trainer.train(parameters, checkpoint, show=sampler.show)
        threshold = trainer.threshold
        if threshold is None:
            threshold = Counts(*np.sum(trainer.counts(state.parameters), axis=0)).best_threshold()

    parameters, n_logits = state.parameters.copy(), task.loss.n_logits
    shifts = prior_shifts(task, parameters, rng) if has_strokes else np.zeros(0)
    last = task.network.mixing(parameters, len(task.network.stages) - 1)
    last[-1, : len(shifts)] += shifts
    with threadpool_limits(1):
        screen = fit_screen(task, parameters, threshold, steps, rng)
    if n_logits > 1:  # as a model has its logits
        order = np.argsort(sampler.classes)
        last[:, :n_logits], shifts = last[:, order], shifts[order] if has_strokes else shifts
    extra = _extra_outputs(pool)
    banks, classifier = NetworkClassifier.from_parameters(task.network, parameters, name, extra)
    classifier = replace(classifier, prior_shifts=tuple(shifts.tolist()), screen=screen)
    fitted = Fitted(classifier, threshold, state.held_out and HeldOutScore(*state.held_out))
    return Features(task.patches.normalisation, banks), fitted


def _can_turn(sampler: Sampler, pool: Pool, spacing: Sequence[float]) -> bool:
    """Whether z may be swapped with y and x. Where no spacing is declared, it may be blurred."""
    is_declared = all(example.image.voxel_size for example in sampler.reader.labelling.examples)
    is_thick = len(spacing) == 3 and min(pool.extent) >= _MIN_TURNED_SIDE
    return is_declared and is_thick and max(spacing) <= _ALIKE * min(spacing)


def _extra_outputs(pool: Pool) -> tuple[str, ...]:
    return () if pool.crops[0].separation is None else (SEPARATION,)


def _prepare(
    sampler: Sampler,
    pool: Pool,
    preset: Preset,
    start: tuple[Bank, ...] | Model,
    spacing: Sequence[float],
    augment: bool,
    rng: np.random.Generator,
) -> tuple[TrainingTask, np.ndarray]:
    """The task for the workers, and the parameters to start from."""
    ndim, has_strokes = len(spacing), sampler.has_strokes()
    totals, extent = pool.counts.sum(axis=0), pool.extent[-ndim:]
    # Strokes say nothing of how common each class is, nor of how large objects are.
    weights = totals.mean() / totals if has_strokes else np.ones(len(totals))
    loss = Loss(weights.astype(np.float32), 0.0 if has_strokes else 1.0)
    normalisation, extra = robust_normalisation(pool), _extra_outputs(pool)
    if isinstance(start, Model):
        network, parameters = _continued(start, sampler.classes, loss.n_logits, extra)
        banks = start.features.banks
        normalisation = _kept_if_near(start.features.normalisation, normalisation)
    else:
        banks, size = start, None if has_strokes else pool.object_size
        first = (len(banks), len(banks[0]), banks[0].size)
        network = preset.architecture(first, loss.n_logits + len(extra), spacing, extent, size)
        network = replace(network, knees=knees(pool, normalisation))

    shape, batch = preset.patches(network, extent, math.inf if has_strokes else totals.sum())
    shape = (1,) * (len(pool.extent) - ndim) + shape
    if not pool.is_guessed and not isinstance(start, Model):  # which may have seen any label
        pool = pool.with_held_out_cells(shape, rng)
    augmentation = None
    if augment:
        is_alike = bool(max(spacing[-2:]) <= _ALIKE * min(spacing[-2:]))
        strength = _STROKE_AUGMENTATION if has_strokes else 1.0
        augmentation = Augmentation.of(
            pool, normalisation, shape, transposes=is_alike, strength=strength, rng=rng
        )
        is_large = not has_strokes and pool.object_size > _LARGE_OBJECT
        augmentation = replace(augmentation, distorts=is_large)
        if not has_strokes and 0 < max(network.knees, default=0) < _QUIET_BACKGROUND:
            augmentation = replace(augmentation, hazes=hazes(shape, spacing, rng))
        if not has_strokes and _can_turn(sampler, pool, spacing):
            augmentation = replace(augmentation, turns=True, zooms=is_large)
    share = 1 / len(totals) if has_strokes else 1 / 3
    patches, taps = Patches(pool, normalisation, shape, share, augmentation), bank_taps(banks)

    small = tuple(min(n, _WHITENING_SIDE[ndim]) for n in shape)
    samples = replace(patches, shape=small, augmentation=None)
    images = (samples.draw(rng, is_final=True)[0] for _ in range(_WHITENING_PATCHES))
    inputs = (compressed(image.reshape(-1, *small[-ndim:]), network.knees) for image in images)
    whitening = bank_whitening(taps, inputs)
    if not isinstance(start, Model):
        parameters = random_parameters(network, taps, whitening, rng)
        # Starting from the classes' shares spares the first steps learning that objects are rare.
        shares = np.log(np.maximum(totals * weights / (totals @ weights), _RAREST_SHARE))
        biases = network.mixing(parameters, len(network.stages) - 1)[-1]
        biases[: loss.n_logits] = (shares - shares[0])[-loss.n_logits :]
        biases[loss.n_logits :] = shares[-1] - 1
    return TrainingTask(network, whitening, patches, batch, loss), parameters


def _continued(
    model: Model, classes: Sequence[int], n_logits: int, extra: tuple[str, ...]
) -> tuple[Architecture, np.ndarray]:
    """A model's network with logits for ``classes``. Those of classes that it lacks start at 0."""
    classifier = model.classifier
    assert isinstance(classifier, NetworkClassifier)
    last, shifts = classifier.stages[-1], classifier.prior_shifts
    last = replace(last, biases=last.biases - np.pad(shifts, (0, len(last.biases) - len(shifts))))
    if len(classes) == len(model.classes) == 2:  # a mask has 0 and 1, and strokes have 1 and 2
        classes = (model.background, *model.output_classes)
    names = (*model.output_classes, *classifier.extra_outputs)
    known = dict(zip(names, np.vstack([last.weights, last.biases]).T, strict=True))
    none = np.zeros(len(last.weights) + 1)
    logits = np.transpose([known.get(name, none) for name in (*classes, *extra)])
    if n_logits == 1:
        logits = np.hstack([logits[:, 1:2] - logits[:, :1], logits[:, 2:]])
    stages = (*classifier.stages[:-1], replace(last, weights=logits[:-1], biases=logits[-1]))
    classifier = replace(
        classifier, stages=stages, prior_shifts=(), extra_outputs=extra, screen=None
    )
    return classifier.architecture(model.features), classifier.parameters(model.features)


def _kept_if_near(old: Normalisation, new: Normalisation) -> Normalisation:
    """The normalisation that a network is used to, unless the images are clearly different."""
    gains, shifts = np.abs(np.log2(new.scale / old.scale)), np.abs(new.offset - old.offset)
    return old if (gains < 1).all() and (shifts * old.scale < 1).all() else new


def _fingerprint(
    task: TrainingTask, schedule: Schedule, start: tuple[Bank, ...] | Model
) -> dict[str, object]:
    def digest(value: object) -> str:
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    if isinstance(start, Model):
        first = start.fingerprint()[:16]
    else:  # rounded, as another CPU may compute a bank's last bits otherwise
        first = digest([np.rint(1e3 * factor).astype(int).tolist() for factor in bank_taps(start)])
    return {
        "the labelled data": task.patches.pool.digest(),
        "the first bank": first,
        "the network": digest(task.network),
        "minutes": schedule.seconds and schedule.seconds / 60,
        "augment": task.patches.augmentation is not None,
        "steps": schedule.steps,
        "replicas": schedule.replicas,
        "seed": schedule.seed,
    }
