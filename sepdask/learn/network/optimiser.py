"""Adam for the taps, and SOAP (Vyas et al.) for the mixings.

SOAP is Adam along the principal axes of each matrix's gradient. It needs far fewer steps, and
spares the network any normalisation layers.
"""

from __future__ import annotations

import numpy as np

from sepdask.kernels.network.architecture import Architecture

OptimiserState = dict[str, np.ndarray]

_MOMENTUM, _SECOND_MOMENTUM = 0.9, 0.98
_FIRST_STEPS, _STEPS_BETWEEN_AXES = 5, 20
_WEIGHT_DECAY = 1e-2
_BANK_RATE = 0.3
_MAX_NORM_RATIO, _NORM_MOMENTUM = 2.0, 0.95
_TINY = 1e-20  # a dead unit's averages would turn denormal


def new_state(network: Architecture) -> OptimiserState:
    state: OptimiserState = {"norm": np.zeros(1, np.float32)}
    state |= {name: np.zeros(network.size, np.float32) for name in ("mean", "square")}
    for k, stage in enumerate(network.stages):
        for side, n in (("rows", network.n_inputs(k) + 1), ("columns", stage.width)):
            state[f"{side}{k}"] = np.zeros((n, n), np.float32)
            state[f"{side}_axes{k}"] = np.eye(n, dtype=np.float32)
    return state


class Optimiser:
    """Updates ``parameters`` and ``state`` in place.

    The first mixing moves as if the bank's responses had been whitened by ``whitening``.
    """

    def __init__(
        self,
        network: Architecture,
        whitening: np.ndarray,
        parameters: np.ndarray,
        state: OptimiserState,
    ) -> None:
        self._whitening, self._parameters, self._state = whitening, parameters, state
        self._gradient, self._change, self._decay = np.zeros((3, network.size), np.float32)
        stages = range(len(network.stages))
        self._gradients = [network.mixing(self._gradient, k) for k in stages]
        self._changes = [network.mixing(self._change, k) for k in stages]
        for k in stages:
            network.mixing(self._decay, k)[:-1] = _WEIGHT_DECAY
        taps, changes = (network.factors(a, 0).values() for a in (parameters, self._change))
        rates = (_BANK_RATE * np.sqrt(np.square(own).mean(axis=1, keepdims=True)) for own in taps)
        self._bank = list(zip(changes, rates, strict=True))

    def step(self, gradient: np.ndarray, index: int, learning_rate: float) -> None:
        """Take step number ``index``, which counts from 0."""
        mean, square, change = self._state["mean"], self._state["square"], self._change
        self._gradient[...] = gradient
        self._gradients[0][...] = self._whitening.T @ self._gradients[0]
        self._clip()
        mean += (1 - _MOMENTUM) * (self._gradient + _TINY - mean)
        change[...] = mean

        # Each mixing is rotated onto its axes, so that one Adam serves all the parameters.
        axes = [self._principal_axes(k, index) for k in range(len(self._changes))]
        for (left, right), *matrices in zip(axes, self._gradients, self._changes, strict=True):
            for matrix in matrices:
                np.dot(left.T @ matrix, right, out=matrix)
        square += (1 - _SECOND_MOMENTUM) * (np.square(self._gradient) + _TINY - square)
        change /= np.sqrt(square / (1 - _SECOND_MOMENTUM ** (index + 1))) + 1e-9
        for (left, right), matrix in zip(axes, self._changes, strict=True):
            np.dot(left @ matrix, right.T, out=matrix)

        self._changes[0][...] = self._whitening @ self._changes[0]
        for taps, rate in self._bank:
            # The filters keep their sums, or the background's level would swamp fine detail.
            taps -= taps.mean(axis=1, keepdims=True)
            taps *= rate
        self._parameters -= np.float32(learning_rate) * (change + self._decay * self._parameters)

    def _clip(self) -> None:
        """Shorten a gradient that is much longer than the recent ones."""
        usual, norm = self._state["norm"], float(np.linalg.norm(self._gradient))
        if usual[0] and norm > (limit := _MAX_NORM_RATIO * float(usual[0])):
            self._gradient *= limit / norm
            norm = limit
        usual += (1 - _NORM_MOMENTUM if usual[0] else 1) * (norm - usual)

    def _principal_axes(self, stage: int, index: int) -> list[np.ndarray]:
        gradient, state = self._gradients[stage], self._state
        for side, matrix in (("rows", gradient), ("columns", gradient.T)):
            moment = state[f"{side}{stage}"]
            moment += (1 - _SECOND_MOMENTUM) * (matrix @ matrix.T + _TINY - moment)
            if index < _FIRST_STEPS or index % _STEPS_BETWEEN_AXES == 0:
                state[f"{side}_axes{stage}"][...] = np.linalg.eigh(moment)[1]
        return [state[f"rows_axes{stage}"], state[f"columns_axes{stage}"]]
