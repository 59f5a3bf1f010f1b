"""Steps on a stack's numbers: Adam for the taps, and for each mixing, Adam along the principal
axes of its gradient (SOAP, by Vyas et al.), which needs far fewer steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sepdask.kernels.network.stack_program import Stack

OptimizerState = dict[str, np.ndarray]

_MOMENTUM, _SLOW = 0.9, 0.98
_STEPS_BETWEEN_AXES = 10
_WEIGHT_DECAY = 1e-2
_TINY = 1e-20  # a dead unit's averages would turn denormal
_BANK_RATE = 0.3


@dataclass(frozen=True)
class Optimiser:
    """``entry`` whitens the bank's responses; ``start`` holds the first numbers."""

    stack: Stack
    entry: np.ndarray
    start: np.ndarray

    def new_memory(self) -> OptimizerState:
        memory: OptimizerState = {
            name: np.zeros(self.stack.size, np.float32) for name in ("mean", "square")
        }
        for k, shape in enumerate(self.stack.shapes):
            for side, n in (("rows", len(self.stack.inputs(k)) + 1), ("columns", shape.width)):
                memory[f"{side}{k}"] = np.zeros((n, n), np.float32)
                memory[f"{side}_axes{k}"] = np.eye(n, dtype=np.float32)
        return memory

    def step(
        self,
        numbers: np.ndarray,
        gradient: np.ndarray,
        memory: OptimizerState,
        index: int,
        rate: float,
    ) -> None:
        """Changes ``numbers`` and ``memory``, and spoils ``gradient``. ``index`` starts at 0."""
        stack, mean, square = self.stack, memory["mean"], memory["square"]
        first, rows = stack.mixing(gradient, 0), [*stack.inputs(0), -1]
        first[rows] = self.entry.T @ first[rows]
        mean += (1 - _MOMENTUM) * (gradient + _TINY - mean)

        # Each mixing is turned onto its axes, so that one Adam serves all the numbers.
        change, places = mean.copy(), []
        for k, shape in enumerate(stack.shapes):
            place = (np.append(stack.inputs(k), -1), slice(shape.width))
            left, right = _axes(stack.mixing(gradient, k)[place], memory, k, index)
            for values in (stack.mixing(gradient, k), stack.mixing(change, k)):
                values[place] = left.T @ values[place] @ right
            places.append((place, left, right))
        square += (1 - _SLOW) * (gradient**2 + _TINY - square)
        change /= np.sqrt(square / (1 - _SLOW ** (index + 1))) + 1e-9

        for k, (place, left, right) in enumerate(places):
            turned, weights = (
                left @ stack.mixing(change, k)[place] @ right.T,
                stack.mixing(numbers, k),
            )
            decay = _WEIGHT_DECAY * weights[place]
            weights[place] -= rate * (decay + (turned if k else self.entry @ turned))
            self._move_taps(numbers, change, k, rate)

    def _move_taps(self, numbers: np.ndarray, change: np.ndarray, k: int, rate: float) -> None:
        views = (self.stack.factors(values, k) for values in (numbers, change, self.start))
        for taps, direction, start in zip(*views, strict=True):
            if len(taps) == 1:
                continue
            if k == 0:
                # Filters keep their sums, or the background's level would swamp the fine detail.
                direction -= direction.mean(axis=0)
                direction *= _BANK_RATE * np.sqrt(np.square(start).mean(axis=0))
            taps -= rate * direction * start.any(axis=0)


def _axes(
    gradient: np.ndarray, memory: OptimizerState, k: int, index: int
) -> tuple[np.ndarray, np.ndarray]:
    for side, matrix in (("rows", gradient), ("columns", gradient.T)):
        moment = memory[f"{side}{k}"]
        moment += (1 - _SLOW) * (matrix @ matrix.T + _TINY - moment)
        if index % _STEPS_BETWEEN_AXES == 0 or index < _STEPS_BETWEEN_AXES:
            memory[f"{side}_axes{k}"] = np.linalg.eigh(moment.astype(float))[1].astype(np.float32)
    return memory[f"rows_axes{k}"], memory[f"columns_axes{k}"]
