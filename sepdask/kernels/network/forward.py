"""The operation that runs a stage on a plane, and the steps that make a network of it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sepdask.geometry import Shape, round_up
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.architecture import Architecture, as_3d
from sepdask.kernels.network.filtering import Filters, RowFilter, scratch_floats
from sepdask.kernels.network.mixing import N_SUMS, Mixing, mix_row
from sepdask.kernels.network.packing import PackedParameters, input_width
from sepdask.kernels.network.program import Operation, Step
from sepdask.kernels.network.resampling import add_upsampled, pool_row
from sepdask.kernels.network.tensors import Operands, Tensor, aligned_zeros, cell_of, least, padded

_STRIP_FLOATS = 768  # in a row of a strip, so that the rows in use fit the first cache
_NO_REACH = (0, 0, 0)


class Pipeline(NamedTuple):
    """What is done to each row while it is in the cache, in this order. Each part is optional."""

    filters: Filters
    mixing: Mixing | None = None
    added: Shape | None = None  # the factors to a coarser tensor, which is added
    pooled: Shape | None = None  # the factors to one that gets the cells' means
    sums: bool = False  # their sums instead
    prefetches: bool = False  # for planes that are too large for the caches

    @property
    def strip(self) -> int:
        """The length of the rows."""
        width = max(self.filters.width, self.mixing.width if self.mixing else 0)
        return max(round_up(_STRIP_FLOATS // width, N_SUMS), 2 * N_SUMS)


def run_pipeline(
    pipeline: Pipeline,
    target: Tensor,
    source: Tensor,
    *,
    residual: Tensor | None = None,
    coarse: Tensor | None = None,
    addresses: tuple[int, int, int] = (0, 0, 0),
) -> Operation:
    """``coarse`` is added, or pooled into. ``addresses`` are of the matrix, taps and scratch."""
    return Operation(
        _run, pipeline, (target, source, residual or source, coarse or source, *addresses)
    )


def _run(e: Emitter, pipeline: Pipeline, addresses: Value, tensors: Value, z: Value) -> None:
    operands, filters, mixing = Operands(e, addresses, tensors), pipeline.filters, pipeline.mixing
    target, source, residual, coarse = (operands.view() for _ in range(4))
    matrix, taps, scratch = (operands.integer() for _ in range(3))
    width, factors = mixing.width if mixing else filters.width, pipeline.added or pipeline.pooled
    row_filter = RowFilter(filters, source, z, taps, scratch, pipeline.strip)
    planes = target.plane_at(z), residual.plane_at(z)
    coarse_plane = coarse.plane_at(cell_of(e, z, factors[0] if factors else 1))

    def expected(y: Value, x: Value) -> list[tuple[Value, int]]:
        rows = [(row, filters.source_bytes) for row in row_filter.rows(e.at(y, 1))]
        rows.append((target.row_at(planes[0], e.at(y, 1)), width * FLOAT_BYTES))
        return [(e.at(row, x, n_bytes), n_bytes) for row, n_bytes in rows]

    with target.along(2, pipeline.strip) as start:
        stop = least(e, e.at(start, pipeline.strip), target.stop[2])
        with e.loop(e.at(target.start[1], -2 * filters.reach[1]), target.stop[1]) as y:
            row, written = row_filter.rows(y)[0], target.row_at(planes[0], y)
            inputs = e.at(row, start, filters.source_bytes)
            if any(filters.taps):
                inputs = row_filter.row(y, start, stop)
            with e.builder.if_then(e.builder.icmp_signed(">=", y, target.start[1])):
                if mixing:
                    others = (residual.row_at(planes[1], y), written)
                    rows = [inputs, *(e.at(one, start, width * FLOAT_BYTES) for one in others)]
                    ahead = expected(y, start) if pipeline.prefetches else []
                    mix_row(
                        e, mixing, filters.width, matrix, rows, e.builder.sub(stop, start), ahead
                    )
                    row = written
                if factors:
                    cells = coarse.row_at(coarse_plane, cell_of(e, y, factors[1]))
                if pipeline.added:
                    add_upsampled(e, width, pipeline.added[2], (written, row, cells), start, stop)
                if pooled := pipeline.pooled:
                    weight = 1 if pipeline.sums else 1 / math.prod(pooled)
                    pool_row(target, width, pooled, weight, (cells, row), (z, y, start, stop))


class Forward:
    """Records the ``steps`` that run parts of a network, and owns the memory that they name."""

    def __init__(
        self, network: Architecture, parameters: PackedParameters, *, prefetches: bool = False
    ) -> None:
        self.steps: list[Step] = []
        self.ends: dict[int, tuple[Tensor, Tensor]] = {}  # each stage's source and target
        self._network, self._parameters, self._prefetches = network, parameters, prefetches
        filters = [filters_of(network, k) for k in range(len(network.stages))]
        needed = (scratch_floats(own, Pipeline(own).strip) for own in filters)
        self._scratch: np.ndarray = aligned_zeros(2 * max(needed))

    def stages(
        self,
        stages: range,
        values: Tensor,
        *,
        added: Tensor | None = None,
        pooled: Tensor | None = None,
    ) -> Tensor:
        """Record ``stages``. To the last one's result a coarser tensor is ``added``, or it is
        ``pooled`` into one."""
        network = self._network
        for k in stages:
            shape, places = network.stages[k], self._parameters.addresses(k)
            mixing = Mixing(padded(shape.width), shape.residual, network.is_rectified(k))
            pipeline = Pipeline(filters_of(network, k), mixing, prefetches=self._prefetches)
            coarse = (added, pooled) if k == stages[-1] else (None, None)
            addresses = (places.matrix, places.taps, self._scratch.ctypes.data)
            self.ends[k] = values, self.step(pipeline, values, *coarse, addresses)
            values = self.ends[k][1]
        return values

    def step(
        self,
        pipeline: Pipeline,
        source: Tensor,
        added: Tensor | None,
        pooled: Tensor | None = None,
        addresses: tuple[int, int, int] = (0, 0, 0),
    ) -> Tensor:
        target = Tensor(pipeline.mixing.width if pipeline.mixing else source.width, source.cell)
        reads, writes = {source: pipeline.filters.reach}, [target]
        if added:
            pipeline = pipeline._replace(added=factors_between(source, added))
            reads[added] = _NO_REACH
        if pooled:
            pipeline = pipeline._replace(pooled=factors_between(source, pooled))
            writes.append(pooled)
        operation = run_pipeline(
            pipeline, target, source, coarse=added or pooled, addresses=addresses
        )
        self.steps.append(Step([operation], reads, writes))
        return target

    def encoder(self, scale: int, values: Tensor) -> tuple[Tensor, Tensor]:
        """Record the way down from a scale. Return its values, and those pooled."""
        network = self._network
        width = padded(network.stages[network.encoder(scale)[-1]].width)
        pooled = Tensor(width, as_3d(network.cell(scale + 1)))
        return self.stages(network.encoder(scale), values, pooled=pooled), pooled

    def decoder(self, scale: int, skipped: Tensor, coarse: Tensor) -> Tensor:
        """Record the way up through a scale, from its encoder's values and the coarser output."""
        merged = self.step(Pipeline(Filters(skipped.width)), skipped, coarse)
        return self.stages(self._network.decoder(scale), merged)

    def scales(self, scale: int, values: Tensor) -> Tensor:
        """Record a scale with all the coarser ones."""
        if scale == len(self._network.pooling):
            return self.stages(self._network.encoder(scale), values)
        skipped, pooled = self.encoder(scale, values)
        return self.decoder(scale, skipped, self.scales(scale + 1, pooled))


def filters_of(network: Architecture, stage: int) -> Filters:
    taps, dilations = network.filtered_taps(stage), network.stages[stage].dilations
    fan = 0 if stage else padded(network.n_filters)
    return Filters(input_width(network, stage), as_3d(taps, 0), as_3d(dilations), fan)


def factors_between(fine: Tensor, coarse: Tensor) -> Shape:
    return tuple(c // f for f, c in zip(fine.cell, coarse.cell, strict=True))
