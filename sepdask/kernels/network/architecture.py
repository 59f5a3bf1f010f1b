"""The shape of a network: its stages and scales, where its parameters lie, and how far it sees.

::

    scale 0   bank, stages ---------------------------------(+) stages -> outputs
                   | mean of each cell                       | repeat
    scale 1        stages ---------------(+) stages -> mixing
                      |                   |
    scale 2           stages ------> mixing

The cells that are pooled start at the image's origin. Every stage repeats the edges of its input.
"""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Region, Shape

_SCREENED_SCALE = 2


class StageShape(NamedTuple):
    """One separable filter with odd ``taps`` for each input, then a mixing to ``width`` channels.

    An axis with one tap is not filtered, except the first axis of the first stage.
    """

    width: int
    taps: Shape
    dilations: Shape
    residual: bool = False
    scale: int = 0

    @property
    def reach(self) -> Shape:
        return tuple(n // 2 * step for n, step in zip(self.taps, self.dilations, strict=True))


@dataclass(frozen=True)
class Architecture:
    """``stages`` in the order in which they run. The first has ``n_filters`` for each channel.

    ``pooling[s]`` holds the factors, 1 or 2 for each axis, from scale ``s`` to the next. A ReLU
    follows each stage but the last of each scale. The parameters are one flat float32 array.
    The image is first `compressed` by ``knees``, one for each channel, if there are any.
    """

    n_channels: int
    n_filters: int
    stages: tuple[StageShape, ...]
    pooling: tuple[Shape, ...] = ()
    knees: tuple[float, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.stages[0].taps)

    @property
    def n_outputs(self) -> int:
        return self.stages[-1].width

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self._offsets[-1]

    @property
    def screened_scale(self) -> int:
        """The scale that can tell which of its cells need the finer ones."""
        return min(len(self.pooling), _SCREENED_SCALE)

    @property
    def screened_stage(self) -> int:
        """The last stage of `screened_scale`."""
        return self._runs[-1 - self.screened_scale][-1]

    def n_inputs(self, stage: int) -> int:
        return self.stages[stage - 1].width if stage else self.n_channels * self.n_filters

    def is_rectified(self, stage: int) -> bool:
        return any(later.scale == self.stages[stage].scale for later in self.stages[stage + 1 :])

    def is_u_shaped(self) -> bool:
        """Whether the scales go down one by one and up again, and their sums' widths agree."""
        coarsest, runs = len(self.pooling), self._runs
        scales = [self.stages[run[0]].scale for run in runs]
        return scales == [*range(coarsest), *range(coarsest, -1, -1)] and all(
            self.stages[runs[s][-1]].width == self.n_inputs(runs[-1 - s][0])
            for s in range(coarsest)
        )

    def encoder(self, scale: int) -> range:
        """The stages of a scale that come before the coarser scales; all, for the coarsest."""
        return self._runs[scale]

    def decoder(self, scale: int) -> range:
        """The stages of a scale that come after the coarser scales."""
        return self._runs[-1 - scale] if scale < len(self.pooling) else range(0)

    def reach(self, stages: range) -> Shape:
        """How far a run of stages sees, in voxels of its own scale."""
        return tuple(map(operator.sub, self._reaches[stages.stop], self._reaches[stages.start]))

    def cell(self, scale: int) -> Shape:
        """The image's voxels along each axis of one voxel of a scale."""
        return self._cells[scale]

    def context(self, scale: int, wanted: Region) -> Region:
        """The inputs of a scale on which its outputs in ``wanted`` depend."""
        merged = wanted.padded(self.reach(self.decoder(scale)))
        if scale < len(self.pooling):
            factors = self.pooling[scale]
            merged = refined(self.context(scale + 1, coarsened(merged, factors)), factors)
        return merged.padded(self.reach(self.encoder(scale)))

    @cached_property
    def halo(self) -> Shape:
        """The farthest that any output depends on the image."""
        return _halo(self)

    def multiply_adds(self) -> int:
        """The cost of each voxel, without halos."""
        costs = (
            self.n_inputs(k)
            * (s.width + sum(self.filtered_taps(k)))
            / math.prod(self.cell(s.scale))
            for k, s in enumerate(self.stages)
        )
        return round(sum(costs))

    def factors(self, parameters: np.ndarray, stage: int) -> dict[int, np.ndarray]:
        """For each axis that is filtered, a view (inputs, taps) in the order of correlation."""
        taps = self.filtered_taps(stage)
        block = parameters[self._offsets[2 * stage] : self._offsets[2 * stage + 1]]
        parts = np.split(block.reshape(self.n_inputs(stage), -1), np.cumsum(taps)[:-1], axis=1)
        return {axis: part for axis, part in enumerate(parts) if taps[axis]}

    def mixing(self, parameters: np.ndarray, stage: int) -> np.ndarray:
        """A view (inputs + 1, outputs), whose last row holds the biases."""
        block = parameters[self._offsets[2 * stage + 1] : self._offsets[2 * stage + 2]]
        return block.reshape(-1, self.stages[stage].width)

    def row_by_row(self) -> Architecture:
        """A 2D network as a 3D one whose planes are the rows. Its parameters are the same."""
        stages = (
            s._replace(taps=as_planes(s.taps), dilations=as_planes(s.dilations))
            for s in self.stages
        )
        return replace(self, stages=tuple(stages), pooling=tuple(map(as_planes, self.pooling)))

    def filtered_taps(self, stage: int) -> Shape:
        """A stage's taps along each axis, or 0 where it does not filter."""
        taps = self.stages[stage].taps
        return tuple(n if n > 1 or stage == axis == 0 else 0 for axis, n in enumerate(taps))

    @cached_property
    def _reaches(self) -> list[list[int]]:
        """Of the first n stages together, for each n."""
        return np.cumsum([(0,) * self.ndim, *(s.reach for s in self.stages)], axis=0).tolist()

    @cached_property
    def _cells(self) -> list[Shape]:
        return list(map(tuple, np.cumprod([(1,) * self.ndim, *self.pooling], axis=0).tolist()))

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = (
            (self.n_inputs(k) * sum(self.filtered_taps(k)), (self.n_inputs(k) + 1) * stage.width)
            for k, stage in enumerate(self.stages)
        )
        return [0, *itertools.accumulate(itertools.chain(*sizes))]

    @cached_property
    def _runs(self) -> list[range]:
        groups = itertools.groupby(range(len(self.stages)), lambda k: self.stages[k].scale)
        return [range(run[0], run[-1] + 1) for run in (list(group) for _, group in groups)]


@lru_cache(16)  # as each adapted copy of a model makes its architecture anew
def _halo(network: Architecture) -> Shape:
    halo, ndim = np.zeros(network.ndim, int), network.ndim
    for at in range(max(network.cell(len(network.pooling)))):
        context = network.context(0, Region((at,) * ndim, (at + 1,) * ndim))
        halo = np.maximum(halo, np.subtract(at, context.start))
        halo = np.maximum(halo, np.subtract(context.stop, at + 1))
    return tuple(halo.tolist())


def coarsened(box: Region, factors: Shape) -> Region:
    """The cells of ``factors`` that ``box`` touches."""
    return Region(
        tuple(a // f for a, f in zip(box.start, factors, strict=True)),
        tuple(-(-b // f) for b, f in zip(box.stop, factors, strict=True)),
    )


def refined(cells: Region, factors: Shape) -> Region:
    """The voxels that ``cells`` of ``factors`` cover."""
    return Region(
        tuple(a * f for a, f in zip(cells.start, factors, strict=True)),
        tuple(b * f for b, f in zip(cells.stop, factors, strict=True)),
    )


def as_planes(values: Shape, fill: int = 1) -> Shape:
    """``values`` along three axes, where each row of a 2D image is a plane."""
    return values if len(values) == 3 else (values[0], fill, values[1])


def as_3d(values: Shape, fill: int = 1) -> Shape:
    """``values`` along (z, y, x): a 2D image is one plane."""
    return (fill, *values)[-3:]
