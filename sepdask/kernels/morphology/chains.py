"""Walks on graphs that are lists of edges."""

import numpy as np

from sepdask.kernels.codegen.jit import helper, kernel


@kernel
def find_beside(keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each offset and each of the sorted ``keys``, the index of their sum, or else -1."""
    found = np.empty((len(offsets), len(keys)), np.int64)
    for row, offset in enumerate(offsets):
        at = 0
        for i, key in enumerate(keys):
            while at < len(keys) - 1 and keys[at] < key + offset:
                at += 1
            found[row, i] = at if keys[at] == key + offset else -1
    return found


def find_chains(edges: np.ndarray, is_stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order ``edges`` (m, 2) into chains that pass only through nodes with two edges.

    A chain also ends at a node that ``is_stop``, and a ring ends where it began. Return the steps
    in order, each an index into ``edges.ravel()`` of the end that it leaves from, and where each
    chain begins among them, with their total last.
    """
    ends = edges.ravel()
    order = np.argsort(ends, kind="stable")
    passes = (np.bincount(ends, minlength=len(is_stop)) == 2) & ~is_stop
    first, second = order[passes[ends[order]]].reshape(-1, 2).T
    onward = np.full(len(ends), -1)
    onward[first], onward[second] = second, first
    return _walk(onward, np.concatenate([order[onward[order] < 0], first]))


@kernel
def _walk(onward: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = len(onward) // 2
    steps, bounds = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    is_used, taken, chains = np.zeros(count, np.bool_), 0, 0
    for step in starts:
        while step >= 0 and not is_used[step >> 1]:
            is_used[step >> 1], steps[taken], taken = True, step, taken + 1
            step = onward[step ^ 1]
        if taken > bounds[chains]:
            chains += 1
            bounds[chains] = taken
    return steps, bounds[: chains + 1].copy()


@helper
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def spanning_edges(edges: np.ndarray, n_nodes: int) -> np.ndarray:
    """Whether each edge, taken in order, joins nodes that the earlier ones do not."""
    parents, joins = np.arange(n_nodes), np.empty(len(edges), np.bool_)
    for i in range(len(edges)):
        a, b = _root(parents, edges[i, 0]), _root(parents, edges[i, 1])
        joins[i], parents[max(a, b)] = a != b, min(a, b)
    return joins


@kernel
def merge_close(
    edges: np.ndarray, reaches: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the ends of each edge in turn, if their groups' centres are within its reach.

    Return each node's group, as its first member, and the group's mean of ``places``, whose first
    three columns are coordinates.
    """
    parents, sums, counts = np.arange(len(places)), places.copy(), np.ones(len(places))
    for i in range(len(edges)):
        a, b = _root(parents, edges[i, 0]), _root(parents, edges[i, 1])
        a, b, square = min(a, b), max(a, b), 0.0
        for axis in range(3):
            square += (sums[a, axis] / counts[a] - sums[b, axis] / counts[b]) ** 2
        if a != b and square <= reaches[i] ** 2:
            parents[b] = a
            counts[a] += counts[b]
            for axis in range(places.shape[1]):
                sums[a, axis] += sums[b, axis]
    for node in range(len(places)):  # a parent comes first, so it already holds its root
        root = parents[node] = parents[parents[node]]
        for axis in range(places.shape[1]):
            sums[node, axis] = sums[root, axis] / (counts[root] if root == node else 1)
    return parents, sums
