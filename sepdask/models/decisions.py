"""Computes labels and their uncertainty from stored probabilities."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sepdask.geometry import Region
from sepdask.kernels.classify.pointwise import decide, to_bytes
from sepdask.kernels.separable.program import tiles_of

_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Decision:
    """How probabilities give labels. They are (C, *spatial), and all 0 outside a mask."""

    classes: tuple[int, ...]
    background: int
    threshold: float

    @property
    def output_classes(self) -> tuple[int, ...]:
        """The classes whose probabilities are stored."""
        if len(self.classes) > 2:
            return self.classes
        return tuple(value for value in self.classes if value != self.background)

    @property
    def label_dtype(self) -> np.dtype:
        return np.min_scalar_type(self.classes[-1])

    def relabel(self, probabilities: np.ndarray, before: np.ndarray) -> np.ndarray:
        """The labels at this threshold, given those (``before``) at another."""
        values = np.array(self.classes, self.label_dtype)
        background = self.classes.index(self.background)
        labels = np.empty(before.shape, self.label_dtype)
        for tile, scores in _by_tile(probabilities):
            old, new = before[tile.slices].ravel(), np.empty(tile.size, self.label_dtype)
            decide(scores, values, background, np.float32(self.threshold), new)
            # Rounding can tie two classes, but the old label was chosen before it.
            np.copyto(new, old, where=(new != self.background) & (old != self.background))
            if 0 not in self.classes:
                new[old == 0] = 0
            elif len(scores) > 1:
                new[~scores.any(axis=0)] = 0
            labels[tile.slices] = new.reshape(tile.shape)
        return labels

    def with_uncertainty(self, probabilities: np.ndarray) -> np.ndarray:
        """One more channel: 1 where the label is about to change, and 0 where it is certain."""
        result = np.empty((len(probabilities) + 1, *probabilities.shape[1:]), probabilities.dtype)
        result[:-1] = probabilities
        for tile, scores in _by_tile(probabilities):
            doubt = self._uncertainty(scores)
            if result.dtype == np.uint8:
                to_bytes(doubt, rounded := np.empty(tile.size, np.uint8))
                doubt = rounded
            result[-1][tile.slices] = doubt.reshape(tile.shape)
        return result

    def _uncertainty(self, scores: np.ndarray) -> np.ndarray:
        threshold, background = np.float32(self.threshold), self.classes.index(self.background)
        objects = scores[0] if len(scores) == 1 else 1 - scores[background]
        is_object = objects >= threshold
        doubt = np.where(is_object, 1 - objects, objects)
        doubt /= np.where(is_object, max(1 - threshold, _TINY), threshold)
        if len(scores) > 1:
            second, best = np.partition(np.delete(scores, background, 0), -2, axis=0)[-2:]
            np.maximum(doubt, second / np.maximum(best, _TINY), out=doubt, where=is_object)
        return doubt


def _by_tile(probabilities: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
    """Yield each tile's probabilities as float32 (C, n), so that the whole is never copied."""
    for tile in tiles_of(probabilities.shape[1:], n_planes=len(probabilities)):
        scores = np.array(probabilities[:, *tile.slices], np.float32, order="C")
        if probabilities.dtype == np.uint8:
            scores /= np.float32(255)
        yield tile, scores.reshape(len(scores), -1)
