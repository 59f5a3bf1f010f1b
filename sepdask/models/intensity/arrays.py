"""Samples an array as a job samples a stored image, and adapts a model to it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from sepdask.geometry import Grid, random_boxes
from sepdask.models.intensity.adaptation import Adaptation, Boxes, adapt
from sepdask.models.intensity.profiles import BOX_SHAPE, MAX_TRIES, N_BOXES
from sepdask.overlap import is_dask

if TYPE_CHECKING:
    from sepdask.models.model import Model

_LAZY_TRIES = 4  # times the boxes wanted, as a graph cannot stop when it has enough


def adapt_to_array(model: Model, data: Any, ndim: int, renormalise: bool | None) -> Any:
    """The `Adaptation` to ``data`` (C, [t,] *spatial), with ``ndim`` spatial axes.

    For a dask array it is delayed.
    """
    frames = data if data.ndim == ndim + 2 else data[:, None]
    grid = Grid(frames.shape[2:], BOX_SHAPE[ndim])
    places = random_boxes(grid, MAX_TRIES, n_frames=frames.shape[1])
    if not is_dask(data):
        return _adapt(model, [frames[:, t, *box.slices] for t, box in places], renormalise)
    from dask import delayed

    boxes = [frames[:, t, *box.slices] for t, box in places[: _LAZY_TRIES * N_BOXES[ndim]]]
    return delayed(_adapt)(delayed(model, traverse=False), boxes, renormalise)


def _adapt(model: Model, boxes: list[np.ndarray], renormalise: bool | None) -> Adaptation:
    def sample(channels: list[int]) -> Boxes:
        count = N_BOXES[boxes[0].ndim - 1] if boxes else 0
        return list(itertools.islice(_varied(box[channels] for box in boxes), count))

    def others() -> dict[int, Boxes]:
        return {c: sample([c]) for c in range(model.n_channels) if c not in model.channels}

    read = sample(list(model.channels))
    return adapt(model, read, renormalise=renormalise, name="The array", other_channels=others)


def _varied(boxes: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for data in boxes:
        valid = np.isfinite(data).all(axis=0)
        values = data.reshape(len(data), -1) if valid.all() else data[:, valid]
        if values.size and (values.min(axis=1) < values.max(axis=1)).any():
            yield data, valid
