"""Averages a forest's leaves, without a branch that depends on the data.

A node is a threshold and a link: the place of its first child, and the feature that it tests.
The second child follows the first. A leaf links to itself under an infinite threshold, so a
voxel can take several steps before anyone asks whether it has arrived.
"""

import numpy as np
from numpy import uint32 as u32
from numpy import uint64 as u64

from sepdask.kernels.jit import helper, kernel

FEATURE_BITS = 12
MAX_FEATURES, MAX_TREE_NODES = 2**FEATURE_BITS, 2 ** (32 - FEATURE_BITS)
NODE = np.dtype([("threshold", np.float32), ("link", np.uint32)])

_BATCH_FLOATS = 2**16  # of features, which stay in the second-level cache beside one tree


@helper
def _step(tree: np.ndarray, rows: np.ndarray, row: u64, at: u64) -> u64:
    link = u64(tree[at]["link"])
    value = rows[row + (link & u64(MAX_FEATURES - 1))]
    return (link >> u64(FEATURE_BITS)) + u64(value > tree[at]["threshold"])


@helper
def _find_leaves(
    tree: np.ndarray, rows: np.ndarray, width: u64, walking: np.ndarray, places: np.ndarray
) -> None:
    """The voxels' walks are independent, so the CPU overlaps their waits for memory."""
    count = u64(len(places))
    for i in range(count):
        walking[i], places[i] = i, 0
    while count:
        still = u64(0)
        for i in range(count):
            voxel = u64(walking[i])
            row = voxel * width
            at = _step(tree, rows, row, _step(tree, rows, row, u64(places[voxel])))
            places[voxel] = _step(tree, rows, row, at)
        for i in range(count):
            voxel = u64(walking[i])
            at = u64(places[voxel])
            walking[still] = voxel
            still += u64(u64(tree[at]["link"]) >> u64(FEATURE_BITS) != at)
        count = still


@kernel
def average_leaves(
    nodes: np.ndarray, starts: np.ndarray, values: np.ndarray, features: np.ndarray, out: np.ndarray
) -> None:
    """Fill ``out`` (outputs, n) from ``features`` (features, n) and ``values`` (outputs, nodes)."""
    n_features, n = features.shape
    width, n_trees = n_features | 1, len(starts) - 1
    batch = max(_BATCH_FLOATS // width, 256)
    rows = np.empty(batch * width, np.float32)
    walking, places = np.empty(batch, u32), np.empty(batch, u32)
    totals = np.empty((len(out), batch))
    for first in range(0, n, batch):
        count = min(batch, n - first)
        for feature in range(n_features):
            for voxel in range(count):
                rows[voxel * width + feature] = features[feature, first + voxel]
        totals[:] = 0
        for tree in range(n_trees):
            start, stop = starts[tree], starts[tree + 1]
            _find_leaves(nodes[start:stop], rows, u64(width), walking, places[:count])
            for output in range(len(out)):
                leaves, total = values[output, start:stop], totals[output]
                for voxel in range(u64(count)):
                    total[voxel] += leaves[places[voxel]]
        for output in range(len(out)):
            for voxel in range(count):
                out[output, first + voxel] = totals[output, voxel] / n_trees
