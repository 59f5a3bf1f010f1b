"""A network's parameters as its operations read them: channels last, and padded with zeros."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.architecture import Architecture
from sepdask.kernels.network.tensors import aligned_zeros, padded


class Places(NamedTuple):
    """Where a stage's parameters lie, in bytes. Each matrix is followed by a row of biases."""

    taps: int  # (taps of all the axes, inputs)
    matrix: int  # (inputs, outputs)
    transposed: int  # (outputs, inputs), with biases of 0


class PackedParameters:
    def __init__(self, network: Architecture) -> None:
        self._sources, self._places, self._own = _layout(network)
        self.values = aligned_zeros(len(self._sources))

    def pack(self, parameters: np.ndarray) -> None:
        np.append(np.float32(0), parameters).take(self._sources, out=self.values, mode="clip")

    def unpacked(self) -> np.ndarray:
        return self.values[self._own]

    def addresses(self, stage: int) -> Places:
        return Places(*(self.values.ctypes.data + offset for offset in self._places[stage]))


def input_width(network: Architecture, stage: int) -> int:
    """With padding. In the first stage, the filters of each channel start a new vector."""
    if stage:
        return padded(network.n_inputs(stage))
    return network.n_channels * padded(network.n_filters)


@lru_cache(16)
def _layout(network: Architecture) -> tuple[np.ndarray, list[Places], np.ndarray]:
    """For each packed value, its parameter's number from 1, or 0; each stage's places; and for
    each parameter, its first packed value."""
    numbers, blocks = np.arange(1, network.size + 1), []
    for k, stage in enumerate(network.stages):
        n_in, inputs = input_width(network, k), np.arange(network.n_inputs(k))
        if k == 0:
            inputs += inputs // network.n_filters * (-network.n_filters % padded(1))
        own = np.hstack([np.zeros((len(inputs), 0), int), *network.factors(numbers, k).values()])
        taps = np.zeros((own.shape[1], n_in), int)
        taps[:, inputs] = own.T
        matrix = np.zeros((n_in + 1, padded(stage.width)), int)
        matrix[[*inputs, n_in], : stage.width] = network.mixing(numbers, k)
        blocks += [taps, matrix, np.vstack([matrix[:-1].T, np.zeros(n_in, int)])]
    offsets = FLOAT_BYTES * np.cumsum([0, *(block.size for block in blocks[:-1])])
    sources = np.concatenate([block.ravel() for block in blocks])
    own = np.unique(np.append(sources, 0), return_index=True)[1][1:]
    return sources, [Places(*row) for row in offsets.reshape(-1, 3).tolist()], own
