"""Labelled voxels with their features and weights, which every classifier is fitted to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Samples:
    """``targets`` index the classes, which are ordered so that the background is 0."""

    features: np.ndarray  # (n, n_features) float32
    targets: np.ndarray  # (n,)
    weights: np.ndarray  # (n,)

    @classmethod
    def joined(cls, parts: Sequence[Samples]) -> Samples:
        return cls(
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.targets for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: slice | np.ndarray) -> Samples:
        return Samples(self.features[rows], self.targets[rows], self.weights[rows])

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        """Align the unpickled arrays, as NumPy is slow on others and rounds differently."""
        vars(self).update({name: np.require(a, requirements="A") for name, a in state.items()})

    def __sizeof__(self) -> int:
        """The size in bytes, from which Dask knows to run tasks where the samples are."""
        return self.features.nbytes

    @property
    def class_totals(self) -> np.ndarray:
        return np.bincount(self.targets, self.weights)
