"""A forest whose trees split on linear projections of the filter responses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.filters.archive import Archive, frozen_array
from sepdask.geometry import Region
from sepdask.kernels.classify.trees import average_leaves, paired_nodes
from sepdask.models.classifiers.projection import Projection
from sepdask.models.features import Features

LEAF = -1
_MAX_FEATURES = 2**22


@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of trees with these ``sizes``, one tree after another.

    A voxel whose ``feature`` is above ``threshold`` goes to node ``child + 1`` of the same tree,
    and any other to ``child``. At a ``LEAF``, it gets the probabilities in ``values``.
    """

    sizes: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    child: np.ndarray
    values: np.ndarray  # (outputs, nodes)

    @classmethod
    def from_sklearn(cls, tree: Any, columns: Sequence[int]) -> Trees:
        """From a fitted estimator's ``tree_``, keeping the probabilities of ``columns``."""
        left, right = tree.children_left, tree.children_right
        levels = [np.zeros(1, int)]
        while len(inner := levels[-1][left[levels[-1]] >= 0]):
            levels.append(np.stack([left[inner], right[inner]], axis=1).ravel())
        order = np.concatenate(levels)
        is_leaf = left[order] < 0
        exact = np.where(is_leaf, 0, tree.threshold[order])
        rounded = exact.astype(np.float32)
        # Rounded down, a threshold splits float32 values just where the exact one does.
        threshold = np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded)
        shares = tree.value[order, 0] / tree.value[order, 0].sum(axis=1, keepdims=True)
        return cls(
            np.array([len(order)], np.int32),
            np.where(is_leaf, 0, tree.feature[order]).astype(np.int32),
            threshold,
            np.where(is_leaf, LEAF, np.argsort(order)[left[order]]).astype(np.int32),
            shares[:, list(columns)].T.astype(np.float32),
        )

    @classmethod
    def joined(cls, parts: Sequence[Trees]) -> Trees:
        columns = zip(*(part.arrays().values() for part in parts), strict=True)
        return cls(*(np.concatenate(column, axis=-1) for column in columns))

    def __post_init__(self) -> None:
        """Refuse trees with a cycle or an index out of range, as the kernel checks neither."""
        object.__setattr__(self, "threshold", frozen_array("thresholds", self.threshold, ndim=1))
        object.__setattr__(self, "values", frozen_array("leaves", self.values, ndim=2))
        sizes, feature, child = self.sizes, self.feature, self.child
        if any(a.dtype != np.int32 or a.ndim != 1 or not a.size for a in (sizes, feature, child)):
            raise InputError("the forest's indices must be lists of int32")
        lengths = {len(feature), len(child), len(self.threshold), self.values.shape[1]}
        if lengths != {sizes.sum()} or sizes.min() < 1:
            raise InputError("the trees must fit their arrays")
        leads_down = (child > self._places()) & (child < np.repeat(sizes, sizes) - 1)
        if not (leads_down | (child == LEAF)).all():
            raise InputError("a node of the forest leads back up its tree, or out of it")
        if not 0 <= feature.min() <= feature.max() < _MAX_FEATURES:
            raise InputError(f"the forest's features must be numbered below {_MAX_FEATURES}")
        if not 0 <= self.values.min() <= self.values.max() <= 1:
            raise InputError("the forest's leaves must hold probabilities")

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def n_features(self) -> int:
        return int(self.feature.max()) + 1

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The mean of the leaves, (outputs, n), for finite float32 ``features`` (features, n)."""
        if len(features) < self.n_features:
            raise ValueError(f"the trees read {self.n_features} features, not {len(features)}")
        out = np.empty((len(self.values), features.shape[1]), np.float32)
        average_leaves(self._nodes, len(self.sizes), np.ascontiguousarray(features), out)
        return out

    def _places(self) -> np.ndarray:
        """Each node's index within its own tree."""
        starts = np.cumsum(self.sizes) - self.sizes
        return np.arange(len(self.child)) - np.repeat(starts, self.sizes)

    @cached_property
    def _nodes(self) -> np.ndarray:
        roots = np.cumsum(self.sizes) - self.sizes
        child = np.where(self.child == LEAF, LEAF, self.child + np.repeat(roots, self.sizes))
        return paired_nodes(roots, child, self.feature, self.threshold, self.values)


@dataclass(frozen=True, eq=False)
class ForestClassifier:
    projection: Projection
    trees: Trees

    name = "forest"

    def __post_init__(self) -> None:
        if self.trees.n_features > len(self.projection.biases):
            raise InputError("the forest splits on a projection that it does not have")

    @property
    def n_inputs(self) -> int:
        return len(self.projection.weights)

    @property
    def n_outputs(self) -> int:
        return len(self.trees.values)

    def sweep(
        self, features: Features, data: np.ndarray, region: Region, keep: np.ndarray | None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        return self.projection.sweep(features, data, region, keep, self.trees.predict)

    def to_archive(self) -> Archive:
        arrays = {"weights": self.projection.weights, "biases": self.projection.biases}
        return Archive("forest", {}, arrays | self.trees.arrays())

    @classmethod
    def from_archive(cls, archive: Archive) -> ForestClassifier:
        arrays = dict(archive.arrays)
        return cls(Projection(arrays.pop("weights"), arrays.pop("biases")), Trees(**arrays))
