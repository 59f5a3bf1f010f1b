"""Learning filters beside SPORCO, on one core: python -m benchmarks.papers.learn_sporco

Both minimise Eq. 1 with λ = 1 on the same prepared DRIVE patches, from the same first filters.
Times are CPU seconds, and ours include Dask's scheduler. Scoring is not timed.
"""

import argparse
import time

import numpy as np
import sporco.fft
from distributed import Client
from scipy import fft
from sporco.dictlrn.cbpdndlmd import ConvBPDNMaskDictLearn
from sporco.pgm.backtrack import BacktrackRobust

from benchmarks.common import hardware
from benchmarks.datasets import drive
from sepdask.cluster.local import thread_cluster
from sepdask.jobs.train.inputs import TrainingImages
from sepdask.learn.bank.coders import Coders
from sepdask.learn.bank.learning import first_state, iterate
from sepdask.learn.bank.patches import sample_patches

FILTERS, SIZE, PATCHES, PATCH = 32, (11, 11), 32, (59, 59)
# SPORCO's convolutions wrap. A masked margin of half a filter makes them equal to ours.
CANVAS = (64, 64)


def drive_patches(client):
    split = drive("training")
    inputs = TrainingImages.open(split.images, split.masks, channel=1, axes=None, level=None)
    return sample_patches(
        client,
        inputs.sources,
        inputs.masks,
        channels=inputs.channels,
        size=SIZE,
        shape=PATCH,
        count=PATCHES,
        partitions=8,
        rng=np.random.default_rng(0),
    )


def on_canvases(arrays):
    padding = [(0, 0), *((0, full - side) for full, side in zip(CANVAS, PATCH, strict=True))]
    return np.pad(np.stack(arrays), padding).astype(np.float32)


def objective(values, valid, filters, maps):
    """Eq. 1 for (J, *SIZE) filters and (patches, J, *CANVAS) maps, by neither side's code."""
    assert np.linalg.norm(filters, axis=(1, 2)).max() < 1.001
    spectra = fft.rfft2(maps.astype(float)) * fft.rfft2(filters.astype(float), CANVAS)
    residual = valid * (values - fft.irfft2(spectra.sum(axis=1), CANVAS))
    return np.square(residual).sum() / 2 + np.abs(maps).sum(dtype=float)


def dense_maps(partitions):
    codes = [code for partition in partitions for code in partition.codes]
    maps = np.zeros((len(codes), FILTERS, *CANVAS), np.float32)
    for patch, code in zip(maps, codes, strict=True):
        corners = (code.places - np.array(SIZE) // 2) % CANVAS
        np.add.at(patch, (code.filters, *corners.T), code.amplitudes)
    return maps


def sepdask_steps(coders, state):
    """Yields the seconds of each iteration, its filters and its maps."""
    while True:
        filters, start = state.descent.filters, time.process_time()
        iterate(state, coders)
        yield time.process_time() - start, filters, dense_maps(coders.fetch())


def sporco_steps(first, values, valid):
    """FISTA with backtracking: the best that was tried of it, ADMM, consensus ADMM and mixtures."""
    sporco.fft.pyfftw_threads = 1
    methods = {"xmethod": "pgm", "dmethod": "pgm"}
    settings = {
        "MaxMainIter": 5,
        "CBPDN": {"L": 20, "Backtrack": BacktrackRobust()},
        "CCMOD": {"L": 6.25 * PATCHES, "Backtrack": BacktrackRobust()},
    }
    first, values, valid = (np.moveaxis(a, 0, -1).copy() for a in (first, values, valid))

    def new_learner():
        options = ConvBPDNMaskDictLearn.Options(settings, **methods)
        mask = valid[:, :, None, :, None]
        return ConvBPDNMaskDictLearn(first, values, 1.0, mask, options, **methods)

    new_learner().solve()  # so that FFTW has made its plans
    for part in ("CBPDN", "CCMOD"):
        settings[part]["Backtrack"] = BacktrackRobust()
    learner = new_learner()
    while True:
        start = time.process_time()
        learner.solve()
        seconds = time.process_time() - start
        filters = np.moveaxis(learner.getdict().squeeze(), -1, 0)
        yield seconds, filters, learner.getcoef().squeeze().transpose(2, 3, 0, 1)


def trace(steps, values, valid, is_done):
    """(seconds so far, objective) after each step."""
    curve, total = [], 0.0
    for seconds, filters, maps in steps:
        total += seconds
        curve.append((total, objective(values, valid, filters, maps)))
        if is_done(*curve[-1]):
            return curve


def seconds_to(target, curve):
    return next((seconds for seconds, value in curve if value <= target), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="how long SPORCO runs")
    budget = parser.parse_args().seconds
    with thread_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
        groups = drive_patches(client)
        patches = [patch for group in groups.gather() for patch in group]
        values = on_canvases([patch.values for patch in patches])
        valid = on_canvases([patch.valid for patch in patches])
        warm, coders = (Coders.of_patches(groups) for _ in range(2))
        iterate(first_state(warm, FILTERS, SIZE, np.random.default_rng(0)), warm)
        state = first_state(coders, FILTERS, SIZE, np.random.default_rng(0))
        first, steps = state.descent.filters, sepdask_steps(coders, state)
        ours = trace(steps, values, valid, lambda *_: state.finished)
        spent, default = ours[-1]
        peer = sporco_steps(first, values, valid)
        theirs = trace(peer, values, valid, lambda seconds, _: seconds >= budget)
        best = min(value for _, value in theirs)
        more = trace(steps, values, valid, lambda t, value: value <= best or t >= budget / 2)
        ours += [(spent + seconds, value) for seconds, value in more]

    print(f"{FILTERS} filters of {SIZE}, {len(patches)} patches of {PATCH}. {hardware()}\n")
    print("| objective | value | sepdask, s | SPORCO, s | ratio |\n|---|---|---|---|---|")
    targets = {"where learn_filters stops": default, f"SPORCO's lowest in {budget:g} s": best}
    for name, target in targets.items():
        times = [seconds_to(target, curve) for curve in (ours, theirs)]
        cells = [
            f"not in {curve[-1][0]:.1f} ({min(v for _, v in curve):.1f})"
            if t is None
            else f"{t:.1f}"
            for t, curve in zip(times, (ours, theirs), strict=True)
        ]
        ratio = "" if None in times else f"{times[0] / times[1]:.2f}"
        print(f"| {name} | {target:.1f} | {' | '.join(cells)} | {ratio} |")


if __name__ == "__main__":
    main()
