"""Averages a forest's leaves, with no branch that depends on a split.

Most of a voxel's way down a tree leads through a few dozen nodes that many others pass too: the
trunk, which a sample of each batch finds. Vectors take every voxel through all of those nodes.
From there the voxels walk alone, a few steps in each pass over those that have not arrived.
The trunk decides only the speed, never the result.

Nodes lie in pairs of siblings, as uint32 (pair, field, sibling), and a node's number is the index
of its first field. A leaf is its own child, under a limit that nothing passes. Values are compared
as integers, for speed.
"""

import numpy as np
from llvmlite import ir

from sepdask.kernels.codegen.jit import LANES, helper, kernel
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value, emitted

_NEVER_PASSED = 2**32 - 1
_LIMIT, _ROW, _CHILD, _VALUES = 0, 2, 4, 6  # where a node's fields are

_CHUNK = 256  # voxels that walk down a tree together
_PITCH = _CHUNK + 16  # an odd number of cache lines
_BATCH_VALUES = 2**17  # of features, which stay in the second-level cache beside one tree
_SAMPLE, _MOST_TRUNK = 128, 256
_BUSY = 9  # visits by the sample, from which a node is quicker to take in vectors
_VECTORS, _WALKERS, _STEPS_IN_PASS = 8, 4, 3

_U32, _U64 = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_U32, LANES)


def paired_nodes(
    roots: np.ndarray, child: np.ndarray, feature: np.ndarray, limit: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """The table for `average_leaves`. ``child`` counts through all trees, or is negative."""
    is_inner = child >= 0
    pairs = np.vstack([roots[:, None] + [0, 0], child[is_inner, None] + [0, 1]])
    table = np.empty((len(pairs), _VALUES // 2 + len(values), 2), np.uint32)
    limits = np.empty(len(child), np.uint32)
    _to_ordered(limit, limits)
    children = (np.cumsum(is_inner) - 1 + len(roots)) * table[0].size
    own = np.arange(len(pairs))[:, None] * table[0].size + [0, 1]
    table[:, _LIMIT // 2] = np.where(is_inner, limits, _NEVER_PASSED)[pairs]
    table[:, _ROW // 2] = (feature[pairs] + 1) * np.uint32(_PITCH)
    table[:, _CHILD // 2] = np.where(is_inner[pairs], children[pairs], own)
    table[:, _VALUES // 2 :] = values.view(np.uint32)[:, pairs].swapaxes(0, 1)
    return table


@kernel
def _to_ordered(values: np.ndarray, out: np.ndarray) -> None:
    """Unsigned integers that compare as the float32 ``values`` do."""
    for i in range(len(values)):
        bits = np.float32(values[i] + np.float32(0)).view(np.int32)  # adding 0 turns -0 into 0
        out[i] = bits ^ (bits >> 31 | -(2**31))


def _word(e: Emitter, table: Value, index: Value, field: int = 0) -> Value:
    """The address of a uint32."""
    first = e.builder.inttoptr(table, _U32.as_pointer())
    return e.builder.gep(e.builder.gep(first, [e.at(index, 0)]), [_U64(field)])


def _read(e: Emitter, table: Value, index: Value, field: int = 0) -> Value:
    return e.builder.zext(e.builder.load(_word(e, table, index, field)), _U64)


@emitted
def _descend_trunk(e: Emitter, table: Value, trunk: Value, n_trunk: Value, chunk: Value) -> None:
    """Set the first row of ``chunk`` to the node at which each voxel leaves the ``trunk``."""
    b = e.builder

    def splat(address: Value, index: Value, field: int = 0) -> Value:
        return b.bitcast(e.splat(address, e.at(index, field)), _WORDS)

    with e.loop(0, _CHUNK, _VECTORS * LANES) as first:
        places = [e.accumulator(splat(trunk, 0)) for _ in range(_VECTORS)]
        with e.loop(0, n_trunk) as i:
            node = _read(e, trunk, i)
            row = e.at(chunk, e.at(first, _read(e, table, node, _ROW)), FLOAT_BYTES)
            number, limit, child = splat(trunk, i), splat(table, node), splat(table, node, _CHILD)
            for v, place in enumerate(places):
                above = b.icmp_unsigned("<", limit, b.bitcast(e.load(row, v * LANES), _WORDS))
                is_here = b.icmp_unsigned("==", e.total(place), number)
                onward = b.sub(child, b.sext(above, _WORDS))
                b.store(b.select(is_here, onward, e.total(place)), place)
        for v, place in enumerate(places):
            e.store(b.bitcast(e.total(place), e.zero.type), chunk, e.at(first, v * LANES))


@emitted
def _walk(e: Emitter, table: Value, chunk: Value, count: Value, lists: Value) -> None:
    """Move the first row of ``chunk`` on to the leaves. ``lists`` is room for two more rows."""
    b, voxels, nodes = e.builder, lists, e.at(lists, _PITCH * FLOAT_BYTES)
    numbers = e.accumulator(_WORDS(list(range(LANES))))
    with e.loop(0, _PITCH, LANES) as i:
        e.store(e.load(chunk, i), nodes, i)
        e.store(b.bitcast(e.total(numbers), e.zero.type), voxels, i)
        b.store(b.add(e.total(numbers), _WORDS([LANES] * LANES)), numbers)

    def step(i: Value) -> tuple[Value, Value, Value]:
        """A waiting voxel, its node's limit, and its next node."""
        voxel, node = _read(e, voxels, i), _read(e, nodes, i)
        limit = b.load(_word(e, table, node, _LIMIT))
        value = b.load(_word(e, chunk, b.add(voxel, _read(e, table, node, _ROW))))
        above = b.zext(b.icmp_unsigned("<", limit, value), _U32)
        return voxel, limit, b.add(b.load(_word(e, table, node, _CHILD)), above)

    left = e.accumulator(count)
    again, after = b.append_basic_block("again"), b.append_basic_block("arrived")
    b.branch(again)
    b.position_at_end(again)
    count = e.total(left)
    with e.loop(0, _STEPS_IN_PASS - 1), e.loop(0, count, _WALKERS) as i:
        for w, (_, _, child) in enumerate([step(e.at(i, w)) for w in range(_WALKERS)]):
            b.store(child, _word(e, nodes, i, w))
    b.store(_U64(0), left)
    with e.loop(0, count) as i:
        voxel, limit, child = step(i)
        b.store(child, _word(e, chunk, voxel))
        b.store(child, _word(e, nodes, e.total(left)))
        b.store(b.trunc(voxel, _U32), _word(e, voxels, e.total(left)))
        goes_on = b.zext(b.icmp_unsigned("!=", limit, _U32(_NEVER_PASSED)), _U64)
        b.store(b.add(e.total(left), goes_on), left)
    b.cbranch(b.icmp_unsigned("!=", e.total(left), _U64(0)), again, after)
    b.position_at_end(after)


@helper
def _find_trunk(words: np.ndarray, root: int, sample: np.ndarray, trunk: np.ndarray) -> int:
    """List the nodes that many of the ``sample`` pass, parents first, and count them."""
    places, done, count = sample[0], 0, 1
    places[:] = trunk[0] = root
    while done < count <= len(trunk) - 2:
        node = trunk[done]
        limit, child = words[node + _LIMIT], words[node + _CHILD]
        row, n_here, n_above = sample[words[node + _ROW] // _PITCH], np.uint32(0), np.uint32(0)
        for i in range(len(places)):
            is_here, above = places[i] == node, row[i] > limit
            places[i] = np.uint32(child + above) if is_here else places[i]
            n_here, n_above = np.uint32(n_here + is_here), np.uint32(n_above + (is_here & above))
        for side, visits in enumerate((np.uint32(n_here - n_above), n_above)):
            trunk[count] = child + side
            count += (visits >= _BUSY) & (words[child + side] != _NEVER_PASSED)
        done += 1
    return count


@kernel
def average_leaves(table: np.ndarray, n_trees: int, features: np.ndarray, out: np.ndarray) -> None:
    """Fill ``out`` (outputs, n) from ``features`` (features, n) and a table of `paired_nodes`."""
    (n_features, n), words = features.shape, table.ravel()
    values, nodes = words.view(np.float32), np.int64(words.ctypes.data)
    n_chunks = min(max(_BATCH_VALUES // n_features // _CHUNK, 2), n // _CHUNK + 1)
    chunks = np.zeros((n_chunks, 1 + n_features, _PITCH), np.uint32)  # each voxel's node first
    sample, trunk = np.empty((1 + n_features, _SAMPLE), np.uint32), np.empty(_MOST_TRUNK, np.uint32)
    totals, waiting = np.empty((n_chunks, len(out), _CHUNK)), np.empty(2 * _PITCH, np.uint32)
    for first in range(0, n, n_chunks * _CHUNK):
        count = min(n_chunks * _CHUNK, n - first)
        used = -(-count // _CHUNK)
        for feature in range(n_features):
            for c in range(used):
                at = first + c * _CHUNK
                _to_ordered(features[feature, at : at + _CHUNK], chunks[c, 1 + feature])
            for i in range(_SAMPLE):
                at = i * count // _SAMPLE
                sample[1 + feature, i] = chunks[at // _CHUNK, 1 + feature, at % _CHUNK]
        totals[:] = 0
        for tree in range(n_trees):
            n_trunk = _find_trunk(words, tree * table[0].size, sample, trunk)
            for c in range(used):
                chunk, size = np.int64(chunks[c].ctypes.data), min(_CHUNK, count - c * _CHUNK)
                _descend_trunk(nodes, np.int64(trunk.ctypes.data), n_trunk, chunk)
                _walk(nodes, chunk, size, np.int64(waiting.ctypes.data))
                for output in range(len(out)):
                    field = np.uint64(_VALUES + 2 * output)
                    for i in range(np.uint64(size)):
                        totals[c, output, i] += values[chunks[c, 0, i] + field]
        for output in range(len(out)):
            for i in range(count):
                out[output, first + i] = totals[i // _CHUNK, output, i % _CHUNK] / n_trees
    waiting[0] = trunk[0]  # a last use: numba would free an array known only by its address
