"""Emits the moves between a row and the next coarser scale. Factors (z, y, x) are 1 or 2."""

from __future__ import annotations

from sepdask.geometry import Shape
from sepdask.kernels.codegen.vector import Emitter, Value
from sepdask.kernels.network.tensors import (
    View,
    cell_of,
    constant,
    for_width,
    holds_pairs,
    least,
    twice,
)


def coarse_row(coarse: View, factors: Shape, z: Value, y: Value) -> Value:
    plane = coarse.plane_at(cell_of(coarse.e, z, factors[0]))
    return coarse.row_at(plane, cell_of(coarse.e, y, factors[1]))


def add_upsampled(
    e: Emitter, width: int, factor: int, rows: tuple[Value, Value, Value], start: Value, stop: Value
) -> None:
    """``target = fine + coarse``, with each coarse voxel repeated. ``rows`` has those three."""
    whole, e, (target, fine, coarse) = e, for_width(e, width), rows

    def one_by_one(start: Value, stop: Value) -> None:
        with e.loop(start, stop) as x:
            for channel in range(0, width, e.lanes):
                at, above = e.at(channel, x, width), e.at(channel, cell_of(e, x, factor), width)
                e.store(e.builder.fadd(e.load(fine, at), e.load(coarse, above)), target, at)

    if not (holds_pairs(width) and factor == 2):
        one_by_one(start, stop)
        return
    first, last = cell_of(e, e.at(start, 1), 2), cell_of(e, stop, 2)
    one_by_one(start, e.at(0, first, 2))
    with e.loop(first, last) as cell:
        at, above = e.at(0, cell, 2 * width), twice(whole, e.load(coarse, e.at(0, cell, width)))
        whole.store(e.builder.fadd(whole.load(fine, at), above), target, at)
    one_by_one(e.at(0, last, 2), stop)


def pool_row(
    box: View,
    width: int,
    factors: Shape,
    weight: float,
    rows: tuple[Value, Value],
    place: tuple[Value, Value, Value, Value],
) -> None:
    """Add ``weight`` times a row to its cells. ``rows`` are the cells' and its own, and ``place``
    is its z, y, first x and last x + 1.

    The ``box`` is whole cells, except at the image's edge, where its last voxel counts twice.
    """
    e, (cells, row), (start, stop) = for_width(box.e, width), rows, place[2:]
    builder, scale, odd = e.builder, constant(e, weight), e.at(0, 0)
    for axis, index in enumerate(place[:2]):
        if factors[axis] == 2:
            odd = builder.or_(odd, builder.and_(index, index.type(1)))
            is_alone = builder.icmp_signed("==", builder.or_(index, index.type(1)), box.stop[axis])
            scale = builder.select(is_alone, builder.fadd(scale, scale), scale)

    def run(*, is_first: bool) -> None:
        with e.loop(start, stop, factors[2]) as x:
            for channel in range(0, width, e.lanes):
                value = e.load(row, e.at(channel, x, width))
                if factors[2] == 2:
                    second = least(e, e.at(x, 1), e.at(stop, -1))
                    value = builder.fadd(value, e.load(row, e.at(channel, second, width)))
                at = e.at(channel, cell_of(e, x, factors[2]), width)
                e.store(
                    e.product_sum(scale, value, e.zero if is_first else e.load(cells, at)),
                    cells,
                    at,
                )

    with builder.if_else(builder.icmp_signed("==", odd, odd.type(0))) as (first, later):
        with first:
            run(is_first=True)
        with later:
            run(is_first=False)
