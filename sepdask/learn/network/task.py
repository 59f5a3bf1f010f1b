"""What a worker does with a network: some steps of descent, or counting its hits in a crop."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sepdask.geometry import Region
from sepdask.kernels.classify.pointwise import to_probabilities
from sepdask.kernels.network.architecture import Architecture
from sepdask.kernels.network.training import Backpropagation
from sepdask.learn.network.loss import Loss, separation_gradient
from sepdask.learn.network.optimiser import Optimiser, OptimiserState
from sepdask.learn.network.patches import Patches
from sepdask.learn.network.pool import UNLABELLED, held_out
from sepdask.learn.network.scoring import Counts
from sepdask.models.classifiers.network import network_outputs


@dataclass(frozen=True)
class TrainingTask:
    """All that stays the same during training. It reaches each worker once.

    ``whitening`` is the optimiser's, and a step is taken on ``batch`` patches.
    """

    network: Architecture
    whitening: np.ndarray
    patches: Patches
    batch: int
    loss: Loss
    _runs: _ByThread = field(default_factory=lambda: _ByThread(), init=False, compare=False)

    def backpropagation(self, parameters: np.ndarray) -> Backpropagation:
        """This thread's own, which is kept, as making one takes as long as a few steps."""
        if (thread := threading.get_ident()) not in self._runs:
            self._runs[thread] = Backpropagation(
                self.network, self.patches.shape[-self.network.ndim :]
            )
        run = self._runs[thread]
        run.parameters[...] = parameters
        run.take_gradient()  # of a step that was interrupted
        return run


class _ByThread(dict[int, Backpropagation]):
    """A pickled copy starts empty."""

    def __reduce__(self) -> Any:
        return _ByThread, ()


class LocalSteps(NamedTuple):
    """The steps of one replica in one round: one for each learning rate, from number ``first``."""

    parameters: np.ndarray
    state: OptimiserState
    first: int
    learning_rates: list[float]
    is_final: bool
    seed: tuple[int, ...]


def descend(steps: LocalSteps, task: TrainingTask) -> tuple[np.ndarray, OptimiserState]:
    """Return the new parameters and state. The arguments stay, as a task may be run again."""
    rng, state = np.random.default_rng(steps.seed), {k: a.copy() for k, a in steps.state.items()}
    run = task.backpropagation(steps.parameters)
    optimiser = Optimiser(task.network, task.whitening, run.parameters, state)
    for index, learning_rate in enumerate(steps.learning_rates, steps.first):
        total = 0.0
        for _ in range(task.batch):
            image, targets, *separation = task.patches.draw(rng, is_final=steps.is_final)
            if targets.max() == UNLABELLED:  # all of it is held out
                continue
            run.image[...] = image.reshape(run.image.shape)
            run.forward()
            logits = run.outputs.copy().reshape(len(run.outputs), -1)
            n, targets = task.loss.n_logits, targets.ravel()
            errors, weight = task.loss.gradient(logits[:n], targets, state["loss"])
            run.errors[:n] = errors.reshape(n, *run.errors.shape[1:])
            if separation:
                errors = separation_gradient(logits[n:], separation[0].ravel(), targets)
                run.errors[n] = errors.reshape(run.errors.shape[1:])
            run.backward()
            total += weight
        if total:
            optimiser.step(run.take_gradient() / np.float32(total), index, learning_rate)
    return run.parameters.copy(), state


def count_hits(item: tuple[int, np.ndarray, bool], task: TrainingTask) -> np.ndarray:
    """The `Counts` of a crop's trained voxels and of its held-out ones, as one array.

    ``item`` is the crop's index, the parameters, and whether to count only the held-out voxels.
    """
    index, parameters, only_held_out = item
    crop, network, loss = task.patches.pool.crops[index], task.network, task.loss
    weights, leading = crop.weight * loss.class_weights, crop.targets.ndim - network.ndim
    region = Region(crop.box.start[leading:], crop.box.stop[leading:])
    counts = np.array([Counts.of(np.empty((1, 0)), np.empty(0, np.int8), weights)] * 2, float)
    for at in np.ndindex(crop.targets.shape[:leading]):  # each slice, if the network is 2D
        data, known = crop.data[:, *np.add(at, crop.box.start[:leading])], crop.targets[at]
        keep = known < UNLABELLED if only_held_out else known != UNLABELLED
        tiles = network_outputs(network, parameters, task.patches.normalisation, data, region, keep)
        for tile, outputs in tiles:
            to_probabilities(scores := outputs[: loss.n_logits].reshape(loss.n_logits, -1))
            own = known[tile.slices].ravel()
            for total, targets in zip(counts, (own, held_out(own)), strict=True):
                total += Counts.of(scores[:, targets >= 0], targets[targets >= 0], weights)
    return counts
