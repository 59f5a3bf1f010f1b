"""Logistic regression and the multi-layer perceptron, which run inside the filter kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, frozen_array
from sepdask.geometry import Region
from sepdask.kernels.classify.pointwise import to_rough_probabilities
from sepdask.kernels.separable.program import Layer
from sepdask.models.features import Features

MAX_LAYERS = 32


@dataclass(frozen=True, eq=False)
class DenseClassifier:
    """Layers ``x @ weights + biases`` with a ReLU between them. One layer is logistic regression.

    The last layer gives a logit for each class; for two, only that of the foreground.
    """

    weights: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]

    def __post_init__(self) -> None:
        weights = tuple(frozen_array("a layer's weights", w, ndim=2) for w in self.weights)
        biases = tuple(frozen_array("a layer's biases", b, ndim=1) for b in self.biases)
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "biases", biases)
        if not 1 <= len(weights) <= MAX_LAYERS:
            raise InputError(f"the classifier has {len(weights)} layers, not 1 to {MAX_LAYERS}")
        outputs = [w.shape[1] for w in weights]
        if outputs != [len(b) for b in biases] or outputs[:-1] != [len(w) for w in weights[1:]]:
            raise InputError("the classifier's layers do not fit one another")

    @property
    def name(self) -> str:
        return "logistic" if len(self.weights) == 1 else "mlp"

    @property
    def n_inputs(self) -> int:
        return len(self.weights[0])

    @property
    def n_outputs(self) -> int:
        return len(self.biases[-1])

    def sweep(
        self,
        features: Features,
        data: np.ndarray,
        region: Region,
        keep: np.ndarray | None,
        negligible: float = 0,
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """As ``Features.sweep``, but yields probabilities. ``negligible`` ones may be 0."""
        pairs = enumerate(zip(self.weights, self.biases, strict=True), start=1)
        layers = [Layer(w, b, rectify=n < len(self.weights)) for n, (w, b) in pairs]
        for tile, values in features.sweep(data, region, layers=layers, keep=keep):
            to_rough_probabilities(values.reshape(len(values), -1), negligible)
            yield tile, values

    def to_archive(self) -> Archive:
        arrays = {f"weights{i}": w for i, w in enumerate(self.weights)}
        arrays |= {f"biases{i}": b for i, b in enumerate(self.biases)}
        return Archive("dense", {"n_layers": len(self.weights)}, arrays)

    @classmethod
    def from_archive(cls, archive: Archive) -> DenseClassifier:
        layers = range(archive.meta["n_layers"])
        return cls(
            tuple(archive.arrays[f"weights{i}"] for i in layers),
            tuple(archive.arrays[f"biases{i}"] for i in layers),
        )
