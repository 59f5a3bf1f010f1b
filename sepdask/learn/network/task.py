"""What a worker does with a stack: some steps of descent, or a score on the held-out cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sepdask.kernels.classify.pointwise import to_probabilities
from sepdask.kernels.network.stack_program import GradientWorkspace, StackWorkspace
from sepdask.learn.network.optimiser import Optimiser, OptimizerState
from sepdask.learn.network.patches import Patches
from sepdask.learn.sampling.samples import Samples

_WARM_UP_STEPS = 50
_NEGLIGIBLE = 1e-6  # smaller errors would turn denormal on their way back


class LocalSteps(NamedTuple):
    """What a replica does in one round. Patches are mirrored only if ``turn``."""

    steps: range
    rate: float
    turn: bool
    seed: tuple[int, ...]


@dataclass(frozen=True)
class TrainingTask:
    """Reaches each worker once. The logits are in the order of the targets."""

    patches: Patches
    optimiser: Optimiser
    batch: int
    class_weights: np.ndarray

    def descend(
        self, numbers: np.ndarray, memory: OptimizerState, leg: LocalSteps
    ) -> tuple[np.ndarray, OptimizerState]:
        """Changes none of its arguments, as a task may be run again."""
        stack, rng = self.optimiser.stack, np.random.default_rng(leg.seed)
        shape = self.patches.shape[-len(stack.halo) :]
        workspace, memory = (
            GradientWorkspace(stack, shape),
            {k: a.copy() for k, a in memory.items()},
        )
        workspace.parameters[...] = numbers
        weights = np.append(self.class_weights, 0).astype(np.float32)
        for index in leg.steps:
            workspace.begin()
            total = 0.0
            for _ in range(self.batch):
                targets = self.patches.draw(workspace.image(shape), leg.turn, rng).ravel()
                errors = _errors(_probabilities(workspace.run(shape)), targets)
                errors *= (np.abs(errors) > _NEGLIGIBLE) * (counted := weights[targets])
                workspace.add(errors.reshape(-1, *shape))
                total += float(counted.sum())
            warmth = min((index + 1) / _WARM_UP_STEPS, 1)
            gradient = workspace.gradient / np.float32(total)
            self.optimiser.step(workspace.parameters, gradient, memory, index, warmth * leg.rate)
        return workspace.parameters.copy(), memory

    def loss(self, numbers: np.ndarray, checks: range) -> np.ndarray:
        """The weighted sums of the probabilities' squared errors, and of the weights."""
        sums = np.zeros(2)
        for some in self._scored(numbers, checks):
            weights = some.weights * self.class_weights[some.targets]
            squares = np.square(_errors(some.features.T, some.targets)).sum(axis=0)
            sums += squares @ weights, weights.sum()
        return sums

    def samples(self, numbers: np.ndarray, checks: range) -> Samples:
        """Their features are the classes' probabilities."""
        return Samples.joined(list(self._scored(numbers, checks)))

    def _scored(self, numbers: np.ndarray, checks: range) -> Iterator[Samples]:
        stack = self.optimiser.stack
        chosen = [self.patches.pool.checks[index] for index in checks]
        shapes = [targets.shape[-len(stack.halo) :] for _, targets in chosen]
        workspace = StackWorkspace(stack, tuple(np.max(shapes, axis=0).tolist()))
        workspace.parameters[...] = numbers
        for (cell, targets), shape in zip(chosen, shapes, strict=True):
            self.patches.fill(workspace.image(shape), cell.crop, cell.region)
            scores = _probabilities(workspace.run(shape))[:, targets.ravel() >= 0]
            if len(scores) == 1:
                scores = np.concatenate([1 - scores, scores])
            weights = np.full(scores.shape[1], cell.weight, np.float32)
            yield Samples(scores.T, targets[targets >= 0], weights)


def _probabilities(logits: np.ndarray) -> np.ndarray:
    to_probabilities(flat := logits.reshape(len(logits), -1))
    return flat


def _errors(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Which is also the gradient of the cross-entropy for the logits."""
    classes = np.arange(len(probabilities)) + (len(probabilities) == 1)
    return probabilities - (targets == classes[:, None])
