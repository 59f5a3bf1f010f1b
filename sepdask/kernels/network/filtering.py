"""Emits one separable filter for each channel, along all its axes in one loop over a row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sepdask.geometry import Shape
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.tensors import GROUP, View, for_width, holds_pairs, least, twice


class Filters(NamedTuple):
    """``taps`` and ``dilations`` along z, y and x. An axis with 0 taps is not filtered.

    If ``fan`` is not 0, the source is a planar image, and that many filters share each channel.
    """

    width: int
    taps: Shape = (0, 0, 0)
    dilations: Shape = (1, 1, 1)
    fan: int = 0

    @property
    def reach(self) -> Shape:
        return tuple(n // 2 * step for n, step in zip(self.taps, self.dilations, strict=True))

    @property
    def source_bytes(self) -> int:
        """From one voxel of the source to the next."""
        return FLOAT_BYTES * (1 if self.fan else self.width)

    def offsets(self, axis: int) -> range:
        """Of the voxels under the taps."""
        return range(-self.reach[axis], self.reach[axis] + 1, self.dilations[axis])

    def tap_places(self, e: Emitter, axis: int, channel: Value) -> list[Value]:
        """Of an axis's taps for the vector at ``channel``, in floats."""
        first = sum(self.taps[:axis])
        return [e.at(channel, first + k, self.width) for k in range(self.taps[axis])]

    def channel_bytes(self, e: Emitter, source: View, channel: Value) -> Value:
        """From a voxel of the source to what the vector at ``channel`` reads of it."""
        if self.fan:
            return e.at(0, e.builder.udiv(channel, channel.type(self.fan)), source.channel)
        return e.at(0, channel, FLOAT_BYTES)

    def load(self, e: Emitter, address: Value) -> Value:
        return e.splat(address) if self.fan else e.load(address)


def weighted_sum(e: Emitter, weights: Sequence[Value], values: Sequence[Value]) -> Value:
    total = e.builder.fmul(weights[0], values[0])
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = e.product_sum(weight, value, total)
    return total


def scratch_floats(filters: Filters, length: int) -> int:
    """For rows of up to ``length`` voxels: the filtered row, and a ring of rows before y."""
    return (2 * filters.reach[1] + 1) * _row_floats(filters, length)


def _row_floats(filters: Filters, length: int) -> int:
    return (length + 2 * filters.reach[2] + 2) * filters.width


class RowFilter:
    """Filters plane ``z`` of ``source``, in rows of up to ``length`` voxels.

    Each row of the source is filtered along z once, and kept in a ring for the filter along y. The
    sums along x stay in registers.
    """

    def __init__(
        self, filters: Filters, source: View, z: Value, taps: Value, scratch: Value, length: int
    ) -> None:
        e = self.e = for_width(source.e, filters.fan or filters.width)
        self.filters, self.source, self.taps, self.scratch = filters, source, taps, scratch
        self.planes = [source.plane_at(source.nearest(0, e.at(z, k))) for k in filters.offsets(0)]
        self.row_bytes = FLOAT_BYTES * _row_floats(filters, length)

    def rows(self, y: Value) -> list[Value]:
        """The rows of the source that are first needed for row ``y``."""
        newest = self.source.nearest(1, self.e.at(y, self.filters.reach[1]))
        return [self.source.row_at(plane, newest) for plane in self.planes]

    def row(self, y: Value, start: Value, stop: Value) -> Value:
        """Emit the filter of row ``y``, and return the address of the result for x = ``start``.

        It is right once the ``2 * reach`` rows before it have been given.
        """
        e, filters, reach = self.e, self.filters, self.filters.reach
        rows, n_kept = self.rows(y), 2 * reach[1]
        ring = [
            e.at(
                self.scratch,
                e.at(e.builder.urem(e.at(y, n_kept + k), y.type(n_kept)), 1),
                self.row_bytes,
            )
            for k in range(0, n_kept, filters.dilations[1])
        ]
        first, end = e.at(start, -reach[2]), e.at(stop, reach[2])
        if holds_pairs(filters.width) and filters.dilations[2] == 1:
            self._in_pairs(rows, ring, first, end)
        else:
            self._one_by_one(rows, ring, first, end)
        return e.at(self.scratch, 2 * reach[2] * filters.width * FLOAT_BYTES)

    def _one_by_one(self, rows: list[Value], ring: list[Value], first: Value, end: Value) -> None:
        e, filters = self.e, self.filters
        with e.loop(0, filters.width, e.lanes) as channel, e.loop(0, filters.dilations[2]) as phase:
            along_z, along_y, along_x = self._taps(channel)
            offset = filters.channel_bytes(e, self.source, channel)
            sums = [e.accumulator(e.zero) for _ in along_x[1:]]
            with e.loop(e.at(first, phase), end, filters.dilations[2]) as x:
                under = e.at(offset, self.source.nearest(2, x), filters.source_bytes)
                place = e.at(channel, e.builder.sub(x, first), filters.width)
                values = [filters.load(e, e.at(row, under)) for row in rows]
                value = _across_rows(e, (along_z, along_y), values, ring, place)
                e.store(_slide(e, along_x, sums, value) if along_x else value, self.scratch, place)

    def _in_pairs(self, rows: list[Value], ring: list[Value], first: Value, end: Value) -> None:
        """The same sums, for two voxels in each vector."""
        e, filters = Emitter(self.e.builder), self.filters
        along_z, along_y, along_x = ([twice(e, tap) for tap in taps] for taps in self._taps(0))
        earlier = [e.accumulator(e.zero) for _ in range(filters.reach[2])]

        def load_at_edge(row: Value, x: Value) -> Value:
            both = (self.source.nearest(2, e.at(x, k)) for k in (0, 1))
            left, right = (filters.load(self.e, e.at(row, at, filters.source_bytes)) for at in both)
            return e.shuffle(left, right, range(e.lanes))

        def load_inside(row: Value, x: Value) -> Value:
            if not filters.fan:
                return e.load(row, e.at(0, x, GROUP))
            two = Emitter(e.builder, 2).load(row, x)
            return e.shuffle(two, two, [lane // GROUP for lane in range(e.lanes)])

        x = e.accumulator(first)
        ends = (self.source.start[2], e.at(self.source.stop[2], -1), end)
        for stop, load in zip(ends, (load_at_edge, load_inside, load_at_edge), strict=True):
            with e.loop(e.total(x), least(e, stop, end), 2) as at:
                place = e.at(0, e.builder.sub(at, first), GROUP)
                values = [load(row, at) for row in rows]
                value = _across_rows(e, (along_z, along_y), values, ring, place)
                e.store(_slide_pair(e, along_x, earlier, value), self.scratch, place)
                e.builder.store(e.at(at, 2), x)

    def _taps(self, channel: Value) -> list[list[Value]]:
        places = (self.filters.tap_places(self.e, axis, channel) for axis in range(3))
        return [[self.e.load(self.taps, at) for at in own] for own in places]


def _across_rows(
    e: Emitter, taps: Sequence[list[Value]], values: list[Value], ring: list[Value], place: Value
) -> Value:
    """Filter ``values`` along z, keep the result in the ``ring``, and filter that along y."""
    along_z, along_y = taps
    value = weighted_sum(e, along_z, values) if along_z else values[0]
    if not along_y:
        return value
    values = [*(e.load(row, place) for row in ring), value]
    if ring:
        e.store(value, ring[0], place)
    return weighted_sum(e, along_y, values)


def _slide(e: Emitter, weights: Sequence[Value], sums: Sequence[Value], value: Value) -> Value:
    """Add ``value`` to each unfinished sum that it belongs to, and return the one that it ends."""
    pairs = zip(weights[1:], sums, strict=True)
    totals = [e.builder.fmul(weights[0], value)]
    totals += [e.product_sum(weight, value, e.total(before)) for weight, before in pairs]
    for total, kept in zip(totals, sums, strict=False):
        e.builder.store(total, kept)
    return totals[-1]


def _slide_pair(e: Emitter, weights: Sequence[Value], earlier: list[Value], pair: Value) -> Value:
    """The sums that end with each voxel of ``pair``, which then joins the ``earlier`` ones."""
    pairs = [*map(e.total, earlier), pair]
    window = pairs[:1]
    for kept, before, after in zip(earlier, pairs, pairs[1:], strict=False):
        window += [e.shuffle(before, after, range(GROUP, GROUP + e.lanes)), after]
        e.builder.store(after, kept)
    return weighted_sum(e, weights, window) if weights else pair
