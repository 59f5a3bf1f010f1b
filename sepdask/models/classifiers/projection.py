"""Linear projections of the responses, for classifiers that run outside the filter kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.archive import frozen_array
from sepdask.geometry import Region
from sepdask.kernels.separable.program import Layer
from sepdask.models.features import Features


@dataclass(frozen=True, eq=False)
class Projection:
    """``responses @ weights + biases``."""

    weights: np.ndarray
    biases: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", frozen_array("a projection", self.weights, ndim=2))
        object.__setattr__(self, "biases", frozen_array("its biases", self.biases, ndim=1))
        if self.weights.shape[1] != len(self.biases):
            raise InputError("a projection's weights and biases do not fit one another")

    def __call__(self, responses: np.ndarray) -> np.ndarray:
        return responses @ self.weights + self.biases

    def sweep(
        self,
        features: Features,
        data: np.ndarray,
        region: Region,
        keep: np.ndarray | None,
        predict: Callable[[np.ndarray], np.ndarray],
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """As ``Features.sweep``, through ``predict``: (projections, n) to (outputs, n)."""
        layer = Layer(self.weights, self.biases, rectify=False)
        for tile, values in features.sweep(data, region, layers=[layer], keep=keep):
            flat = values.reshape(len(values), -1)
            if keep is None or (wanted := keep[tile.slices].ravel()).all():
                scores = predict(flat)
            else:
                some = predict(flat.compress(wanted, axis=1))
                scores = np.zeros((len(some), tile.size), np.float32)
                scores[:, wanted] = some
            yield tile, scores.reshape(-1, *tile.shape)
