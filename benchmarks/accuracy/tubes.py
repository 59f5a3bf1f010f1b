"""Lengths and radii against known tubes, and on the OP stacks beside their traces."""

import argparse
import tempfile

import numpy as np
import pandas as pd
import tifffile
import zarr
from scipy.ndimage import binary_dilation, label

import sepdask as sd
from benchmarks.common import data_folder, hardware
from benchmarks.phantoms import tube
from sepdask.cluster.connect import connect

SPACINGS = ((1, 1, 1), (2, 1, 1), (3, 1, 1))
HEADINGS = ((0, 0, 1), (1, 0, 0), (0, 1, 1), (1, 1, 1), (1, 0, 5), (2, 3, 7), (5, 1, 2))
RADII, LENGTH = (2, 3.5, 8), 150
OP_SPACING = (3.03, 1, 1)


def measure(mask, spacing, **options):
    with tempfile.TemporaryDirectory() as folder:
        return sd.measure_tubes(mask, f"{folder}/out", voxel_size=spacing, **options)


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
                found = measure(straight(heading, radius, spacing, seed), spacing).total
                volume = np.pi * radius**2 * (LENGTH + 4 / 3 * radius)
                drawn = (found.tube_volume / volume) ** 0.5
                errors.append((found.length / LENGTH, found.mean_radius / radius, drawn))
            spans = (f"{min(e) - 1:+.1%} to {max(e) - 1:+.1%}" for e in zip(*errors, strict=True))
            print(f"| {'×'.join(map(str, spacing))} | {radius} | {' | '.join(spans)} |", flush=True)


def length_of(swc, spacing=1):
    nodes = np.loadtxt(swc)
    places = dict(zip(nodes[:, 0], nodes[:, 4:1:-1] * spacing, strict=True))
    edges = nodes[nodes[:, 6] > 0][:, [0, 6]]
    forks = (np.unique(edges, return_counts=True)[1] > 2).sum()
    return sum(np.linalg.norm(places[child] - places[parent]) for child, parent in edges), forks


def beside_traces():
    import morphio

    print("\n| stack | total | SWC | branch table | the trace's | branch points | the trace's |")
    print("|---|---|---|---|---|---|---|")
    for number in range(1, 10):
        stem = data_folder() / f"diadem_op/OP_{number}"
        traced, forks = length_of(f"{stem}.swc", OP_SPACING)
        with tempfile.TemporaryDirectory() as folder:
            files = {"graph": f"{folder}/g.swc", "branches": f"{folder}/b.csv"}
            total = measure(f"{stem}_mask.tif", OP_SPACING, **files).total
            quiet = morphio.WarningHandlerCollector()  # as there is no soma
            sections = morphio.Morphology(files["graph"], warning_handler=quiet).iter()
            loaded = sum(np.linalg.norm(np.diff(s.points, axis=0), axis=1).sum() for s in sections)
            tabled = pd.read_csv(files["branches"]).length.sum()
        print(
            f"| OP_{number} | {total.length:,.1f} | {loaded:,.1f} | {tabled:,.1f} | {traced:,.0f} "
            f"| {total.branch_points} | {forks} |"
        )


def bridging(model, gap, stacks=(1, 6, 9, 4)):
    """The last stack is the test. What is within two pixels of the trace's mask is on it."""
    print(
        "\n| stack | pieces | bridged | on the trace | bridged | bridges' length | on the trace |"
    )
    print("|---|---|---|---|---|---|---|")
    for number in stacks:
        stem = data_folder() / f"diadem_op/OP_{number}"
        near = binary_dilation(tifffile.imread(f"{stem}_mask.tif"), np.ones((3, 5, 5)))
        with tempfile.TemporaryDirectory() as folder:
            sd.segment(f"{stem}.tif", model, f"{folder}/labels")
            results = [
                traced_pieces(f"{folder}/labels", near, bridge=bridge) for bridge in (None, gap)
            ]
        (before, on_trace, plain, _), (after, joined, lines, added) = results
        true = near[(lines > 0) & (plain == 0)].mean() if added else 1
        pieces = f"{before} | {after} | {on_trace} | {joined}"
        print(f"| OP_{number} | {pieces} | {added:.0f} | {true:.0%} |")


def traced_pieces(labels, near, **options):
    """All the pieces, those that touch ``near``, the centrelines, and the bridges' length."""
    with tempfile.TemporaryDirectory() as folder:
        out, table = f"{folder}/out", f"{folder}/b.csv"
        report = sd.measure_tubes(labels, out, voxel_size=OP_SPACING, branches=table, **options)
        lines, added = zarr.open(f"{out}/0")[...], pd.read_csv(table).bridged_length.sum()
    pieces = label(lines, np.ones((3, 3, 3)))[0]
    return report.counts["pieces"], len(np.unique(pieces[near & (lines > 0)])), lines, added


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["known", "traces", "bridging"])
    parser.add_argument("--model", help="for bridging: a model trained on OP_1, OP_6 and OP_9")
    parser.add_argument("--gap", type=float, default=15)
    given = parser.parse_args()
    parts = {"known": known_tubes, "traces": beside_traces}
    if given.model:
        parts["bridging"] = lambda: bridging(given.model, given.gap)
    print(hardware())
    with connect() as client, client.as_current():
        for name in given.only or parts:
            parts[name]()
