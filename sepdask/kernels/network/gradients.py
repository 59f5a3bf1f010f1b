"""Operations that find the gradients of a stage's ReLU, matrix and filters, for one plane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sepdask.geometry import Shape
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.filtering import Filters, weighted_sum
from sepdask.kernels.network.mixing import (
    N_SUMS,
    add_outer_product,
    largest_divisor,
    output_vectors,
)
from sepdask.kernels.network.program import Operation
from sepdask.kernels.network.resampling import coarse_row
from sepdask.kernels.network.tensors import (
    Operands,
    Tensor,
    View,
    cell_of,
    constant,
    for_width,
    greatest,
)


class Gate(NamedTuple):
    width: int
    is_rectified: bool
    pooled: Shape | None  # the factors, if the stage's output was also pooled


class AxisFilter(NamedTuple):
    """One axis of ``filters``."""

    filters: Filters
    axis: int
    is_residual: bool = False


def gate(
    variant: Gate, gated: Tensor, gradient: Tensor, output: Tensor, of_pooled: Tensor, sums: int
) -> Operation:
    """Write the gradient before the ReLU that gave ``output``, and add it to the biases' sums."""
    return Operation(_gate, variant, (gated, gradient, output, of_pooled, sums))


def matrix_gradient(gradient: Tensor, inputs: Tensor, sums: int) -> Operation:
    """Add ``inputs.T @ gradient`` to the matrix at ``sums``."""
    return Operation(_outer_products, (inputs.width, gradient.width), (gradient, inputs, sums))


def filter_along(variant: AxisFilter, target: Tensor, source: Tensor, taps: int) -> Operation:
    return Operation(_filter_along, variant, (target, source, taps))


def filter_gradients(
    variant: AxisFilter,
    of_source: Tensor,
    gradient: Tensor,
    source: Tensor,
    residual: Tensor,
    addresses: tuple[int, int, int],
) -> Operation:
    """The reverse of `filter_along`. ``addresses`` are of the taps, of their gradients' sums, and
    of zeros from twice the reach before a row to as far after it. An image gets no gradient."""
    return Operation(_transpose, variant, (of_source, gradient, source, residual, *addresses))


def _add_to(e: Emitter, value: Value, address: Value, floats: Value) -> None:
    e.store(e.builder.fadd(e.load(address, floats), value), address, floats)


def _gate(e: Emitter, variant: Gate, addresses: Value, tensors: Value, z: Value) -> None:
    operands, builder = Operands(e, addresses, tensors), e.builder
    *views, of_pooled = (operands.view() for _ in range(4))
    sums, e, (width, is_rectified, pooled) = (
        operands.integer(),
        for_width(e, variant.width),
        variant,
    )
    planes = [view.plane_at(z) for view in views]
    with views[0].along(1) as y, e.loop(0, width, e.lanes) as channel:
        gated, gradient, output = (v.row_at(p, y) for v, p in zip(views, planes, strict=True))
        cells, total = pooled and coarse_row(of_pooled, pooled, z, y), e.accumulator(e.zero)
        with views[0].along(2) as x:
            value = e.load(gradient, at := e.at(channel, x, width))
            if pooled:
                shared = e.load(cells, e.at(channel, cell_of(e, x, pooled[2]), width))
                value = e.product_sum(constant(e, 1 / math.prod(pooled)), shared, value)
            if is_rectified:
                is_open = builder.fcmp_ordered(">", e.load(output, at), e.zero)
                value = builder.select(is_open, value, e.zero)
            e.store(value, gated, at)
            builder.store(builder.fadd(e.total(total), value), total)
        _add_to(e, e.total(total), sums, channel)


def _outer_products(
    e: Emitter, widths: tuple[int, int], addresses: Value, tensors: Value, z: Value
) -> None:
    operands, (n_in, n_out) = Operands(e, addresses, tensors), widths
    gradient, inputs, matrix = operands.view(), operands.view(), operands.integer()
    e, planes = for_width(e, n_out), (gradient.plane_at(z), inputs.plane_at(z))
    n_vectors = output_vectors(e, n_out)
    n_rows = largest_divisor(n_in, N_SUMS // n_vectors)
    with (
        gradient.along(1) as y,
        e.loop(0, n_out, n_vectors * e.lanes) as left,
        e.loop(0, n_in, n_rows) as top,
    ):
        columns = [e.at(left, k * e.lanes) for k in range(n_vectors)]
        rows = [e.at(top, k) for k in range(n_rows)]
        sums = [[e.accumulator(e.zero) for _ in columns] for _ in rows]
        with gradient.along(2) as x:
            vectors = [e.load(gradient.row_at(planes[0], y), e.at(c, x, n_out)) for c in columns]
            voxel = e.at(inputs.row_at(planes[1], y), x, n_in * FLOAT_BYTES)
            add_outer_product(e, sums, [e.at(voxel, row, FLOAT_BYTES) for row in rows], vectors)
        for row, totals in zip(rows, sums, strict=True):
            for column, total in zip(columns, totals, strict=True):
                _add_to(e, e.total(total), matrix, e.at(column, row, n_out))


def _moved(place: list[Value], axis: int, index: Value) -> list[Value]:
    return [index if k == axis else own for k, own in enumerate(place)]


def _voxel(view: View, place: list[Value], voxel_bytes: int) -> Value:
    return view.e.at(view.row_at(view.plane_at(place[0]), place[1]), place[2], voxel_bytes)


def _filter_along(
    e: Emitter, variant: AxisFilter, addresses: Value, tensors: Value, z: Value
) -> None:
    operands, (filters, axis, _) = Operands(e, addresses, tensors), variant
    target, source, taps = operands.view(), operands.view(), operands.integer()
    e = for_width(e, filters.fan or filters.width)
    with target.along(1) as y, e.loop(0, filters.width, e.lanes) as channel:
        weights = [e.load(taps, at) for at in filters.tap_places(e, axis, channel)]
        offset = filters.channel_bytes(e, source, channel)
        with target.along(2) as x:
            place = [z, y, x]
            under = (source.nearest(axis, e.at(place[axis], k)) for k in filters.offsets(axis))
            voxels = (_voxel(source, _moved(place, axis, i), filters.source_bytes) for i in under)
            total = weighted_sum(e, weights, [filters.load(e, e.at(v, offset)) for v in voxels])
            e.store(total, _voxel(target, place, filters.width * FLOAT_BYTES), channel)


@contextmanager
def _with_edges(box: View, axis: int, reach: int, z: Value) -> Iterator[Value]:
    """Emit a loop along ``axis``, and ``reach`` past the box. Along z it is only over plane ``z``,
    and the places past the box that repeat that plane."""
    e = box.e
    start, stop = e.at(box.start[axis], -reach), e.at(box.stop[axis], reach)
    if axis == 0:
        after = e.at(z, 1)
        start = e.builder.select(e.builder.icmp_signed("==", z, box.start[0]), start, z)
        stop = e.builder.select(e.builder.icmp_signed("==", after, box.stop[0]), stop, after)
    with e.loop(start, stop) as index:
        yield index


def _transpose(e: Emitter, variant: AxisFilter, addresses: Value, tensors: Value, z: Value) -> None:
    """Each place that the filter read gathers from the outputs that read it. One past the edge
    adds its gradient to the edge's."""
    operands, (filters, axis, is_residual) = Operands(e, addresses, tensors), variant
    of_source, gradient, source, residual = (operands.view() for _ in range(4))
    taps, tap_sums, zeros = (operands.integer() for _ in range(3))
    e, builder = for_width(e, filters.fan or filters.width), e.builder
    reach = [filters.reach[k] * (k == axis) for k in range(3)]

    def is_between(index: Value, margin: int) -> Value:
        is_after = builder.icmp_signed(">=", index, e.at(of_source.start[axis], margin))
        return builder.and_(is_after, builder.icmp_signed("<", index, of_source.stop[axis]))

    def row(view: View, place: list[Value]) -> Value:
        return view.row_at(view.plane_at(place[0]), place[1])

    def gather(place: list[Value], *, is_inner: bool) -> None:
        index = place[axis]
        real = place if is_inner else _moved(place, axis, of_source.nearest(axis, index))
        value = filters.load(e, e.at(_voxel(source, real, filters.source_bytes), offset))
        own, before = row(of_source, real), row(residual, real) if is_residual else zeros
        if not is_inner:
            outermost = e.at(of_source.start[axis], -reach[axis])
            is_new = builder.or_(builder.icmp_signed("==", index, outermost), is_between(index, 1))
            before = builder.select(is_new, before, own)
        total = e.load(before, at := e.at(channel, real[2], filters.width))
        for k, weight, tap_sum in zip(filters.offsets(axis), weights, sums, strict=True):
            reader = _moved(place, axis, e.at(index, -k))
            address = row(gradient, reader)
            if not is_inner:
                address = builder.select(is_between(reader[axis], 0), address, zeros)
            incoming = e.load(address, e.at(channel, reader[2], filters.width))
            e.add_product(tap_sum, incoming, value)
            total = e.product_sum(weight, incoming, total)
        if not filters.fan:
            e.store(total, own, at)

    # Along x, the middle of a row needs no checks.
    start, stop = of_source.start[2], of_source.stop[2]
    middle = e.at(start, max(reach[2], 1))
    cuts = [
        e.at(start, -reach[2]),
        middle,
        greatest(e, middle, e.at(stop, -reach[2])),
        e.at(stop, reach[2]),
    ]
    cuts = cuts if axis == 2 else [start, stop]
    with (
        _with_edges(of_source, 0, reach[0], z) as plane,
        _with_edges(of_source, 1, reach[1], z) as y,
        e.loop(0, filters.width, e.lanes) as channel,
    ):
        places = filters.tap_places(e, axis, channel)
        weights, sums = [e.load(taps, at) for at in places], [e.accumulator(e.zero) for _ in places]
        offset = filters.channel_bytes(e, source, channel)
        for k, (first, last) in enumerate(itertools.pairwise(cuts)):
            with e.loop(first, last) as x:
                gather([plane, y, x], is_inner=k == 1)
        for at, total in zip(places, sums, strict=True):
            _add_to(e, e.total(total), tap_sums, at)
