"""Lengths and radii against known tubes, across block shapes, and beside the OP stacks' traces."""

import argparse
import tempfile

import numpy as np

import sepdask as sd
from benchmarks.common import data_folder, hardware, timed
from benchmarks.phantoms import tube

SPACINGS = ((1, 1, 1), (2, 1, 1), (3, 1, 1))
HEADINGS = ((0, 0, 1), (1, 0, 0), (0, 1, 1), (1, 1, 1), (1, 0, 5), (2, 3, 7), (5, 1, 2))
RADII, LENGTH = (2, 3.5, 8), 150
OP_SPACING = (3.03, 1, 1)


def measure(mask, spacing, **options):
    with tempfile.TemporaryDirectory() as folder:
        return sd.measure_tubes(mask, f"{folder}/out", voxel_size=spacing, **options).total


def straight(heading, radius, spacing, seed=0):
    """With round ends, at a random offset from the grid."""
    along = LENGTH * np.array(heading) / np.linalg.norm(heading)
    start = radius + 6 + np.random.default_rng(seed).random(3) * spacing
    shape = np.ceil((along + 2 * start) / spacing).astype(int)
    return tube(shape, start, start + along, radius, spacing)


def known_tubes():
    print(
        "| voxel | radius | error of length | of radius | of the voxels' own volume, as a radius |"
    )
    print("|---|---|---|---|---|")
    for spacing in SPACINGS:
        for radius in RADII:
            errors = []
            for seed, heading in enumerate(HEADINGS):
                found = measure(straight(heading, radius, spacing, seed), spacing)
                volume = np.pi * radius**2 * (LENGTH + 4 / 3 * radius)
                drawn = (found.tube_volume / volume) ** 0.5
                errors.append((found.length / LENGTH, found.mean_radius / radius, drawn))
            spans = (f"{min(e) - 1:+.1%} to {max(e) - 1:+.1%}" for e in zip(*errors, strict=True))
            print(f"| {'×'.join(map(str, spacing))} | {radius} | {' | '.join(spans)} |", flush=True)


def across_blocks():
    rng, shape, spacing = np.random.default_rng(0), (64, 192, 192), (2, 1, 1)
    mask = np.zeros(shape, bool)
    for radius in rng.uniform(1.5, 7, 30):
        mask |= tube(shape, *rng.uniform(0, (128, 192, 192), (2, 3)), radius, spacing)
    print("\n30 crossing tubes")
    for block in (shape, (32, 64, 64), (13, 192, 50), (64, 37, 41)):
        found = measure(mask, spacing, shard=block, block=block, max_radius=12)
        print(f"{block!s:16}{found.length:9.2f}{found.mean_radius:8.4f}{found.branch_points:5}")


def beside_traces():
    print("\n| stack | length | the trace's | ratio | branch points | the trace's | seconds |")
    print("|---|---|---|---|---|---|---|")
    for number in range(1, 10):
        stem = data_folder() / f"diadem_op/OP_{number}"
        nodes = np.loadtxt(f"{stem}.swc")
        places = dict(zip(nodes[:, 0], nodes[:, 4:1:-1] * OP_SPACING, strict=True))
        edges = nodes[nodes[:, 6] > 0][:, [0, 6]]
        traced = sum(np.linalg.norm(places[child] - places[parent]) for child, parent in edges)
        forks = (np.unique(edges, return_counts=True)[1] > 2).sum()
        found, seconds = timed(lambda stem=stem: measure(f"{stem}_mask.tif", OP_SPACING))
        print(
            f"| OP_{number} | {found.length:,.0f} | {traced:,.0f} | {found.length / traced:.2f} "
            f"| {found.branch_points} | {forks} | {seconds:.1f} |"
        )


if __name__ == "__main__":
    parts = {"known": known_tubes, "blocks": across_blocks, "traces": beside_traces}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print(hardware())
    for name in parser.parse_args().only:
        parts[name]()
