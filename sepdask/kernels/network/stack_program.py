"""Lays out a stack's numbers for the kernel, and owns the scratch space of one thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Shape, round_up
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.pixels import GROUP, OVERRUN
from sepdask.kernels.network.stack import STAGE, Places, run_stack
from sepdask.kernels.network.stack_gradients import GradientPlaces, back_propagate


class StageShape(NamedTuple):
    """Filters with odd ``taps`` on each axis, one for each input, then a mixing to ``width``."""

    width: int
    taps: Shape
    dilations: Shape
    residual: bool = False

    @classmethod
    def undilated(cls, width: int, taps: Shape) -> StageShape:
        return cls(width, taps, (1,) * len(taps))


class Stack:
    """The first stage has ``n_filters`` for each channel; all but the last end in a ReLU.

    Its numbers are one flat array of ``size``, in which widths are padded with zeros.
    """

    def __init__(self, n_channels: int, n_filters: int, shapes: Sequence[StageShape]) -> None:
        self.n_channels, self.n_filters, self.shapes = n_channels, n_filters, tuple(shapes)
        spans = np.array([np.subtract(s.taps, 1) * s.dilations for s in shapes])
        self.halo: Shape = tuple((spans.sum(axis=0) // 2).tolist())
        self.table = np.zeros(len(shapes), STAGE)
        self.table["n_channels"][0], self.table["rectify"][:-1] = n_channels, True
        self.size, width = 0, n_channels * round_up(n_filters, GROUP)
        for row, shape in zip(self.table, shapes, strict=True):
            row["width_in"], row["width_out"] = width, round_up(shape.width, GROUP)
            row["taps"], row["dilations"] = _as_slabs(shape.taps), _as_slabs(shape.dilations)
            row["residual"] = shape.residual
            row["factors"] = [self._reserve(round_up(n, OVERRUN) * width) for n in row["taps"]]
            row["mixing"] = self._reserve((width + 1) * row["width_out"])
            width = int(row["width_out"])
        starts = np.arange(n_channels) * round_up(n_filters, GROUP)
        self._inputs = [np.add.outer(starts, np.arange(n_filters)).ravel()]
        self._inputs += [np.arange(shape.width) for shape in shapes[:-1]]
        # As plain integers, since training asks for these views thousands of times.
        self._rows = [{n: row[n].tolist() for n in STAGE.names or ()} for row in self.table]

    def zeros(self) -> np.ndarray:
        return _aligned(self.size)

    def factors(self, numbers: np.ndarray, stage: int) -> list[np.ndarray]:
        """Views (taps, padded inputs) for each axis, in the order of correlation."""
        row = self._rows[stage]
        axes = (0, 2) if len(self.halo) == 2 else (0, 1, 2)
        return [_view(numbers, row["factors"][a], row["taps"][a], row["width_in"]) for a in axes]

    def mixing(self, numbers: np.ndarray, stage: int) -> np.ndarray:
        """A view (padded inputs + 1, padded outputs), whose last row is the biases."""
        row = self._rows[stage]
        return _view(numbers, row["mixing"], row["width_in"] + 1, row["width_out"])

    def inputs(self, stage: int) -> np.ndarray:
        """Which of the padded inputs are real."""
        return self._inputs[stage]

    def multiply_adds(self) -> int:
        """For each voxel, without halos and padding."""
        return sum(
            len(self.inputs(k)) * (shape.width + sum(n for n in shape.taps if n > 1))
            for k, shape in enumerate(self.shapes)
        )

    def context(self, shape: Shape) -> Shape:
        return tuple(n + 2 * reach for n, reach in zip(shape, self.halo, strict=True))

    def _reserve(self, n_floats: int) -> int:
        self.size += int(n_floats)
        return (self.size - int(n_floats)) * FLOAT_BYTES


class StackWorkspace:
    """Runs a stack on tiles of up to ``shape``: fill ``parameters`` and ``image``, then ``run``."""

    def __init__(self, stack: Stack, shape: Shape, *, keep_all: bool = False) -> None:
        self.stack, self.parameters, self._most = stack, stack.zeros(), shape
        self._arrays: list[np.ndarray] = []  # the kernel gets only their addresses
        self._table = table = stack.table.copy()
        context = np.array(_as_slabs(stack.context(shape)))
        spans = (table["taps"] - 1) * table["dilations"]
        made = context - spans.cumsum(axis=0)
        lines = (made[:, 1] * made[:, 2] + OVERRUN) * table["width_out"] // GROUP
        table["pitch"] = (lines | 1) * GROUP * FLOAT_BYTES  # odd, or slabs compete for cache sets
        table["depth"] = made[:, 0] if keep_all else [*(spans[1:, 0] + 1), 1]
        table["depth"][-1] = 1
        table["ring"] = [self._floats(n // FLOAT_BYTES) for n in table["pitch"] * table["depth"]]
        self._slab_floats = int((made[:, 0] * table["pitch"]).max()) // FLOAT_BYTES
        widest = int(max(table["width_in"].max(), table["width_out"].max()))
        plane = int(context[1] * context[2])
        self._sizes = [(n + OVERRUN) * widest for n in (plane, context[2], context[2])]
        self._image = _aligned((stack.n_channels * int(context[0]) + OVERRUN) * plane + OVERRUN)
        self._offsets = np.zeros((3, table["taps"].max()), np.int64)
        self._places = Places(
            self.parameters.ctypes.data,
            self._image.ctypes.data,
            *map(self._floats, (widest, *self._sizes)),
        )

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in (*self._arrays, self._image))

    def image(self, shape: Shape) -> np.ndarray:
        """The buffer (C, *context) for a tile of ``shape``."""
        context = (self.stack.n_channels, *self.stack.context(shape))
        return self._image[: math.prod(context)].reshape(context)

    def run(self, shape: Shape) -> np.ndarray:
        """The logits (outputs, *shape)."""
        # The kernel works on raw addresses, so nothing else would catch a mismatch.
        if not all(0 < n <= most for n, most in zip(shape, self._most, strict=True)):
            raise ValueError(f"a tile of {shape} does not fit in {self._most}")
        logits = np.empty((self.stack.shapes[-1].width, *shape), np.float32)
        context = _as_slabs(self.stack.context(shape))
        run_stack(self._table, self._places, context, self._offsets, _by_slab(logits))
        return logits

    def _floats(self, count: int) -> int:
        self._arrays.append(_aligned(int(count)))
        return self._arrays[-1].ctypes.data


class GradientWorkspace(StackWorkspace):
    """Also sums the parameters' ``gradient``: ``begin``, then ``run`` and ``add`` by turns."""

    def __init__(self, stack: Stack, shape: Shape) -> None:
        super().__init__(stack, shape, keep_all=True)
        self.gradient, self._transposed = stack.zeros(), stack.zeros()
        slabs = self._slab_floats + self._sizes[1]
        self._gradient_places = GradientPlaces(
            self.gradient.ctypes.data,
            self._transposed.ctypes.data,
            *map(self._floats, (slabs, slabs, *self._sizes)),
        )

    def begin(self) -> None:
        """Call it whenever the parameters have changed."""
        self.gradient[...] = 0
        for k in range(len(self.stack.shapes)):
            weights = self.stack.mixing(self.parameters, k)[:-1]
            self.stack.mixing(self._transposed, k)[:-1].reshape(weights.T.shape)[...] = weights.T

    def add(self, errors: np.ndarray) -> None:
        """``errors`` is the gradient of the loss for the logits that ``run`` last gave."""
        context = _as_slabs(self.stack.context(errors.shape[1:]))
        by_slab = _by_slab(np.ascontiguousarray(errors, np.float32))
        back_propagate(
            self._table, self._places, self._gradient_places, context, self._offsets, by_slab
        )


def _aligned(count: int) -> np.ndarray:
    memory = np.zeros(count + GROUP, np.float32)
    skip = -memory.ctypes.data // FLOAT_BYTES % GROUP
    return memory[skip : skip + count]


def _view(numbers: np.ndarray, at: int, n_rows: int, width: int) -> np.ndarray:
    return numbers[at // FLOAT_BYTES :][: n_rows * width].reshape(n_rows, width)


def _as_slabs(values: Shape) -> Shape:
    """In 2D a slab is a row, so the middle axis is the one that is missing."""
    return tuple(map(int, values if len(values) == 3 else (values[0], 1, values[1])))


def _by_slab(logits: np.ndarray) -> np.ndarray:
    return logits.reshape(*logits.shape[:2], -1)
