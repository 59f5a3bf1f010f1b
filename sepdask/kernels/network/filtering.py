"""Operations that apply one separable filter to each channel of a plane, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sepdask.geometry import Shape, round_up
from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.tape import STEP, VECTORS, Operands, Operation, Tensor


class Filters(NamedTuple):
    """``taps`` and ``dilations`` along z, y and x. An axis with 0 taps is not filtered.

    At ``address``, each filter's taps lie together, axis after axis.
    """

    taps: Shape
    dilations: Shape
    address: int


def apply_filters(filters: Filters, target: Tensor, source: Tensor, lines: Tensor) -> Operation:
    """Filter a padded ``source``; several filters share a channel if ``target`` has more.

    ``lines`` is scratch space of two channels.
    """
    operands = _shared_operands(filters, target, source)
    return Operation.of(_apply, filters.taps, target, source, lines, *operands)


def filter_gradients(
    filters: Filters,
    gradient: Tensor,
    source: Tensor,
    lines: Tensor,
    filtered: Tensor,
    source_gradient: Tensor | None,
    tap_gradients: int,
) -> Operation:
    """Given the ``gradient`` of the filters' output, add to those of the source and the taps.

    It also computes that output again, into ``filtered``. ``lines`` is scratch space of four
    channels that nothing else writes to. Each tap's gradient is a vector of partial sums.
    """
    return Operation.of(
        _differentiate,
        (*filters.taps, source_gradient is not None),
        gradient,
        source,
        lines,
        *_shared_operands(filters, gradient, source),
        filtered.address,
        (source_gradient or source).address - source.address,
        tap_gradients,
    )


def _shared_operands(filters: Filters, target: Tensor, source: Tensor) -> list[int]:
    """The taps, the filters for each channel, the steps between taps, and three spans of floats.

    The spans, as (start, stop), are what is needed of the outputs of the x and y filters, and of
    the inputs of the y filter. Each covers all that the one before reads.
    """
    steps = [filters.dilations[1] * source.row // FLOAT_BYTES, filters.dilations[2]]
    spans = [0, target.run]
    for axis in (2, 1):
        reach = round_up(filters.taps[axis] // 2 * steps[axis - 1], LANES)
        start = spans[-2] - reach
        spans += [start, start + round_up(spans[-1] + reach - start, STEP)]
    fan = target.n_channels // source.n_channels
    return [filters.address, fan, filters.dilations[0], *steps, *spans]


class _Pass(NamedTuple):
    """One axis of one channel's filter."""

    axis: int
    first_tap: Value  # its index among the taps of all filters
    source: Value  # under the middle tap
    sources: list[Value]  # under each tap
    target: Value
    span: Sequence[Value]  # of the target
    source_span: Sequence[Value]


class _Channels:
    """Emits what the forward and the backward operation share."""

    def __init__(self, e: Emitter, taps: Shape, operands: Operands, z: Value) -> None:
        self.e, self.taps, self.z = e, taps, z
        self.output, self.source, self.lines = operands.tensors(3)
        self.weights, self.fan, *self.steps = operands.integers(5)
        self.spans = [operands.integers(2) for _ in range(3)][::-1]
        self.planes = [
            self.source.at(e, e.at(z, tap - taps[0] // 2, self.steps[0]))
            for tap in range(max(taps[0], 1))
        ]

    def passes(self, channel: Value, target: Value) -> list[_Pass]:
        e, axes = self.e, [axis for axis in range(3) if self.taps[axis]]
        shared = e.builder.udiv(channel, self.fan)
        sources = [e.at(plane, shared, self.source.channel) for plane in self.planes]
        source, passes = sources[len(sources) // 2], []
        for axis in axes:
            if axis:
                step, n = e.at(0, self.steps[axis], FLOAT_BYTES), self.taps[axis]
                sources = [e.at(source, tap - n // 2, step) for tap in range(n)]
            line = (
                target if axis == axes[-1] else e.at(self.lines.address, axis, self.lines.channel)
            )
            first = e.at(sum(self.taps[:axis]), channel, sum(self.taps))
            spans = self.spans[axis], self.spans[max(axis - 1, 0)]
            passes.append(_Pass(axis, first, source, sources, line, *spans))
            source = line
        return passes

    def weights_of(self, one: _Pass) -> list[Value]:
        e = self.e
        return [e.splat(self.weights, e.at(one.first_tap, tap)) for tap in range(len(one.sources))]

    def run(self, one: _Pass) -> None:
        e, weights = self.e, self.weights_of(one)
        with e.loop(one.span[0], one.span[1], STEP) as first:
            for at in (e.at(first, vector) for vector in VECTORS):
                total = e.zero
                for weight, source in zip(weights, one.sources, strict=True):
                    total = e.product_sum(weight, e.load(source, at), total)
                e.store(total, one.target, at)


def _apply(e: Emitter, tz: int, ty: int, tx: int, row: Value, z: Value) -> None:
    channels = _Channels(e, (tz, ty, tx), Operands(e, row), z)
    output = channels.output
    plane = output.at(e, z)
    with e.loop(0, output.n_channels) as channel:
        for one in channels.passes(channel, e.at(plane, channel, output.channel)):
            channels.run(one)


def _differentiate(
    e: Emitter, tz: int, ty: int, tx: int, to_source: int, row: Value, z: Value
) -> None:
    operands = Operands(e, row)
    channels = _Channels(e, (tz, ty, tx), operands, z)
    filtered, to_gradient, tap_gradients = operands.integers(3)
    output, lines = channels.output, channels.lines
    with e.loop(0, output.n_channels) as channel:
        passes = channels.passes(channel, e.at(filtered, channel, output.channel))
        for one in passes:
            channels.run(one)
        gradient = output.at(e, z, channel)
        for one in reversed(passes):
            # A line's gradient lies two channels after it.
            is_first = one is passes[0]
            shift = to_gradient if is_first else e.at(0, 2, lines.channel)
            wanted = shift if to_source or not is_first else None
            _transpose(channels, one, gradient, wanted, tap_gradients, adds=is_first)
            gradient = e.at(one.source, shift)


def _transpose(
    channels: _Channels, one: _Pass, gradient: Value, shift: Value, sums_at: Value, *, adds: bool
) -> None:
    """Emit the reverse of a pass. Its source's gradient lies ``shift`` bytes after the source."""
    e, weights = channels.e, channels.weights_of(one)
    taps = range(len(weights))
    places = [e.at(0, e.at(one.first_tap, tap), LANES) for tap in taps]
    sums = [e.accumulator(e.load(sums_at, place)) for place in places]
    if one.axis:  # each input gathers from the outputs that read it
        outputs = [e.at(gradient, e.builder.sub(one.source, under)) for under in one.sources]
        groups = [(one.source, list(zip(taps, outputs, strict=True)))]
    else:  # one plane of outputs scatters to several planes of inputs
        groups = [(source, [(tap, gradient)]) for tap, source in enumerate(one.sources)]
    with e.loop(one.source_span[0], one.source_span[1], STEP) as first:
        for at in (e.at(first, vector) for vector in VECTORS):
            for source, readers in groups:
                value = e.load(source, at)
                total = e.load(e.at(source, shift), at) if adds and shift else e.zero
                for tap, address in readers:
                    incoming = e.load(address, at)
                    e.add_product(sums[tap], incoming, value)
                    total = e.product_sum(weights[tap], incoming, total)
                if shift:
                    e.store(total, e.at(source, shift), at)
    for total, place in zip(sums, places, strict=True):
        e.store(e.total(total), sums_at, place)
