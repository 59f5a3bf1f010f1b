"""Operations that move voxels: between scales, between tensors, and into a tensor's padding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from sepdask.geometry import Shape
from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.tape import Operands, Operation, Tensor

_INDICES = ir.VectorType(ir.IntType(32), LANES)


def downsample(target: Tensor, source: Tensor, factors: Shape, *, mean: bool) -> Operation:
    """Write the sum or the mean of each cell of ``factors`` (z, y, x), which are 1 or 2."""
    return Operation.of(_downsample, (*factors, mean), target, source)


def add_upsampled(
    target: Tensor, fine: Tensor, coarse: Tensor, factors: Shape, *, mean: bool = False
) -> Operation:
    """``target = fine + coarse``, with each coarse voxel repeated; if ``mean``, shared out."""
    return Operation.of(_add_upsampled, (*factors, mean), target, fine, coarse)


def copy(target: Tensor, source: Tensor, first_plane: int = 0) -> Operation:
    """Fill the voxels of ``target`` from those of ``source``, starting at its ``first_plane``."""
    return Operation.of(_copy, (), target, source, first_plane)


def assign(target: Tensor, source: Tensor | None) -> Operation:
    """Copy whole runs between tensors that are laid out alike, or without a source, write 0."""
    return Operation.of(_assign, [source is not None], target, source or target)


def pad(tensor: Tensor, reach: Shape) -> Operation:
    """Repeat the edges of each plane for ``reach`` (y, x) voxels."""
    return Operation.of(_pad, reach[1:], tensor, reach[0])


def fold(gradient: Tensor, reach: Shape) -> Operation:
    """The transpose of `pad`: add the padding to the edges, and leave it 0."""
    return Operation.of(_fold, reach[1:], gradient, reach[0])


@contextmanager
def _vectors(e: Emitter, tensor: Tensor, step: int = LANES) -> Iterator[list[Value]]:
    """Emit loops over a plane's channels, rows and columns."""
    with (
        e.loop(0, tensor.n_channels) as channel,
        e.loop(0, tensor.ny) as y,
        e.loop(0, tensor.nx, step) as x,
    ):
        yield [channel, y, x]


def _row(e: Emitter, tensor: Tensor, plane: Value, channel: Value, y: Value) -> Value:
    return e.at(e.at(plane, channel, tensor.channel), y, tensor.row)


def _within_row(e: Emitter, value: Value, x: Value, nx: Value) -> Value:
    """``value``, with 0 in the lanes that lie past the row's end."""
    builder = e.builder
    left = builder.trunc(builder.sub(nx, x), _INDICES.element)
    limit = builder.insert_element(_INDICES(None), left, left.type(0))
    limits = builder.shuffle_vector(limit, limit, _INDICES(None))
    inside = builder.icmp_signed("<", _INDICES(list(range(LANES))), limits)
    return builder.select(inside, value, e.zero)


def _scaled(e: Emitter, value: Value, factors: Shape, mean: int) -> Value:
    return e.builder.fmul(value, e.zero.type([1 / math.prod(factors)] * LANES)) if mean else value


def _downsample(e: Emitter, fz: int, fy: int, fx: int, mean: int, row: Value, z: Value) -> None:
    target, source = Operands(e, row).tensors(2)
    plane, planes = target.at(e, z), [source.at(e, e.at(k, z, fz)) for k in range(fz)]
    with _vectors(e, target) as (channel, y, x):
        rows = [_row(e, source, p, channel, e.at(k, y, fy)) for p in planes for k in range(fy)]
        halves = []
        for at in (e.at(half * LANES, x, fx) for half in range(fx)):
            halves.append(e.load(rows[0], at))
            for other in rows[1:]:
                halves[-1] = e.builder.fadd(halves[-1], e.load(other, at))
        total = halves[0]
        if fx == 2:
            even, odd = (e.shuffle(total, halves[1], range(k, 2 * LANES, 2)) for k in (0, 1))
            total = e.builder.fadd(even, odd)
        total = _within_row(e, _scaled(e, total, (fz, fy, fx), mean), x, target.nx)
        e.store(total, _row(e, target, plane, channel, y), x)


def _add_upsampled(e: Emitter, fz: int, fy: int, fx: int, mean: int, row: Value, z: Value) -> None:
    target, fine, coarse = Operands(e, row).tensors(3)

    def divided(index: Value, factor: int) -> Value:
        return e.builder.udiv(index, index.type(factor))

    planes = target.at(e, z), fine.at(e, z), coarse.at(e, divided(z, fz))
    with _vectors(e, target) as (channel, y, x):
        values = e.load(_row(e, coarse, planes[2], channel, divided(y, fy)), divided(x, fx))
        values = e.shuffle(values, values, (lane // fx for lane in range(LANES)))
        values = _within_row(e, _scaled(e, values, (fz, fy, fx), mean), x, target.nx)
        total = e.builder.fadd(e.load(_row(e, fine, planes[1], channel, y), x), values)
        e.store(total, _row(e, target, planes[0], channel, y), x)


def _copy(e: Emitter, row: Value, z: Value) -> None:
    operands = Operands(e, row)
    target, source = operands.tensors(2)
    to, start = target.at(e, z), source.at(e, e.at(z, *operands.integers(1)))
    with e.loop(0, target.n_channels) as channel, e.loop(0, target.ny) as y:
        e.copy(_row(e, source, start, channel, y), _row(e, target, to, channel, y), target.nx)


def _assign(e: Emitter, copies: int, row: Value, z: Value) -> None:
    target, source = Operands(e, row).tensors(2)
    with e.loop(0, target.n_channels) as channel:
        to, start = target.at(e, z, channel), source.at(e, z, channel)
        with e.loop(0, target.run, LANES) as at:
            e.store(e.load(start, at) if copies else e.zero, to, at)


@contextmanager
def _edges(e: Emitter, tensor: Tensor, plane: Value, reach: int) -> Iterator[list[list[Value]]]:
    """Emit a loop over rows. Yield each end's address, followed by those of its padding."""
    with e.loop(0, tensor.ny) as y:
        first = e.at(plane, y, tensor.row)
        last = e.at(first, e.at(tensor.nx, -1), FLOAT_BYTES)
        sides = ((first, -FLOAT_BYTES), (last, FLOAT_BYTES))
        yield [[e.at(end, k, step) for k in range(reach + 1)] for end, step in sides]


@contextmanager
def _outer_rows(
    e: Emitter, tensor: Tensor, plane: Value, reach: tuple[Value, int]
) -> Iterator[list[tuple[Value, Value]]]:
    """Emit a loop over the rows of padding. Yield (edge row, padding row) for both sides."""
    top = e.at(plane, -reach[1], FLOAT_BYTES)
    bottom = e.at(top, e.at(tensor.ny, -1), tensor.row)
    with e.loop(1, e.at(reach[0], 1)) as k:
        above = e.at(top, e.builder.neg(k), tensor.row)
        yield [(top, above), (bottom, e.at(bottom, k, tensor.row))]


def _pad(e: Emitter, x_reach: int, row: Value, z: Value) -> None:
    operands = Operands(e, row)
    (tensor,), (y_reach,) = operands.tensors(1), operands.integers(1)
    with e.loop(0, tensor.n_channels) as channel:
        plane = tensor.at(e, z, channel)
        with _edges(e, tensor, plane, x_reach) as sides:
            for edge, *padding in sides:
                value = e.splat(edge)
                for place in padding:
                    e.store_first(value, place)
        with _outer_rows(e, tensor, plane, (y_reach, x_reach)) as pairs:
            for edge, place in pairs:
                e.copy(edge, place, e.at(tensor.nx, 2 * x_reach))


def _fold(e: Emitter, x_reach: int, row: Value, z: Value) -> None:
    operands = Operands(e, row)
    (tensor,), (y_reach,) = operands.tensors(1), operands.integers(1)

    def move(place: Value, edge: Value, x: Value = 0) -> None:
        e.store_first(e.builder.fadd(e.splat(edge, x), e.splat(place, x)), edge, x)
        e.store_first(e.zero, place, x)

    with e.loop(0, tensor.n_channels) as channel:
        plane = tensor.at(e, z, channel)
        with (
            _outer_rows(e, tensor, plane, (y_reach, x_reach)) as pairs,
            e.loop(0, e.at(tensor.nx, 2 * x_reach)) as x,
        ):
            for edge, place in pairs:
                move(place, edge, x)
        with _edges(e, tensor, plane, x_reach) as sides:
            for edge, *padding in sides:
                for place in padding:
                    move(place, edge)
