"""Averages a forest's leaves, with no branch that depends on a split.

A few neighbouring voxels walk down a tree in step, so that the CPU overlaps their loads. A node's
second child follows its first. A leaf is its own child under a threshold that nothing passes, so
voxels that have arrived just wait for the others. Values are compared as integers, for speed.
"""

import numpy as np
from llvmlite import ir

from sepdask.kernels.codegen.jit import kernel
from sepdask.kernels.codegen.vector import Emitter, Value, emitted

NEVER_PASSED = 2**32 - 1

_WALKERS = 10  # as many as there are registers to spare
_STEPS_UNCHECKED = 3
_BATCH_VALUES = 2**17  # of features, which stay in the second-level cache beside one tree
_U32, _U64 = ir.IntType(32), ir.IntType(64)


@kernel
def to_ordered(values: np.ndarray, out: np.ndarray) -> None:
    """Unsigned integers that compare as the float32 ``values`` do."""
    for i in range(len(values)):
        bits = np.float32(values[i] + np.float32(0)).view(np.int32)  # adding 0 turns -0 into 0
        out[i] = bits ^ (bits >> 31 | -(2**31))


def offsets_of(features: np.ndarray) -> np.ndarray:
    """Where each of ``features`` starts among one group's values."""
    return (features * _WALKERS).astype(np.uint32)


@emitted
def _walk(
    e: Emitter, limits: Value, offsets: Value, children: Value, group: Value, leaves: Value
) -> None:
    """Store the leaf of each voxel in ``group``, which is (features, walkers)."""
    b = e.builder

    def element(table: Value, index: Value, extra: int = 0) -> Value:
        return b.gep(b.gep(b.inttoptr(table, _U32.as_pointer()), [index]), [_U64(extra)])

    def read(table: Value, index: Value, extra: int = 0) -> Value:
        return b.load(element(table, index, extra))

    places = [e.accumulator(_U64(0)) for _ in range(_WALKERS)]
    body, after = b.append_basic_block("walk"), b.append_basic_block("arrived")
    b.branch(body)
    b.position_at_end(body)
    nodes = [b.load(place) for place in places]
    for _ in range(_STEPS_UNCHECKED):
        for walker, node in enumerate(nodes):
            value = read(group, b.zext(read(offsets, node), _U64), walker)
            above = b.zext(b.icmp_unsigned("<", read(limits, node), value), _U32)
            nodes[walker] = b.zext(b.add(read(children, node), above), _U64)
    all_bits = _U32(NEVER_PASSED)
    for place, node in zip(places, nodes, strict=True):
        b.store(node, place)
        all_bits = b.and_(all_bits, read(limits, node))
    b.cbranch(b.icmp_unsigned("==", all_bits, _U32(NEVER_PASSED)), after, body)
    b.position_at_end(after)
    for walker, node in enumerate(nodes):
        b.store(b.trunc(node, _U32), element(leaves, _U64(walker)))


@kernel
def average_leaves(
    nodes: np.ndarray, starts: np.ndarray, values: np.ndarray, features: np.ndarray, out: np.ndarray
) -> None:
    """Fill ``out`` (outputs, n) from ``features`` (features, n) and ``values`` (outputs, nodes).

    ``nodes`` is uint32 (3, nodes): ordered thresholds, features' offsets, and first children.
    """
    n_features, n = features.shape
    n_trees, n_groups = len(starts) - 1, max(_BATCH_VALUES // n_features // _WALKERS, 32)
    batch = n_groups * _WALKERS
    groups = np.empty((n_groups, n_features, _WALKERS), np.uint32)
    ordered, leaves = np.zeros(batch, np.uint32), np.empty(batch, np.uint32)
    totals = np.empty((len(out), batch))
    first_group, first_leaf = np.int64(groups.ctypes.data), np.int64(leaves.ctypes.data)
    for first in range(0, n, batch):
        count = min(batch, n - first)
        used = -(-count // _WALKERS)
        for feature in range(n_features):
            to_ordered(features[feature, first : first + count], ordered)
            for g in range(used):
                for walker in range(_WALKERS):
                    groups[g, feature, walker] = ordered[g * _WALKERS + walker]
        totals[:] = 0
        for tree in range(n_trees):
            limits = np.int64(nodes.ctypes.data) + 4 * starts[tree]
            offsets, children = limits + nodes.strides[0], limits + 2 * nodes.strides[0]
            for g in range(used):
                group = first_group + g * groups.strides[0]
                _walk(limits, offsets, children, group, first_leaf + 4 * _WALKERS * g)
            for output in range(len(out)):
                own, total = values[output, starts[tree] :], totals[output]
                for voxel in range(np.uint64(count)):
                    total[voxel] += own[leaves[voxel]]
        for output in range(len(out)):
            for voxel in range(count):
                out[output, first + voxel] = totals[output, voxel] / n_trees
    groups[0, 0, 0] = 0  # a last use: numba would free an array known only by its address
