"""Fig. 11 of the filter paper: the error of SEP-TD and SEP-COMB against CPU time."""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from benchmarks.common import hardware
from benchmarks.datasets import learned_bank
from sepdask.filters.approximation import SEARCHES, fit_weights

RANKS = {"drive": 25, "diadem": 16}


def trace(filters, rank, method, seed):
    """Seconds so far, and the error if the search ended there, after each of its stages."""
    points, seconds, start = [], 0.0, time.process_time()
    for factors in SEARCHES[method](filters, rank, np.random.default_rng(seed)):
        seconds += time.process_time() - start
        points.append((seconds, fit_weights(filters, factors)[1]))
        start = time.process_time()
    return np.array(points)


def compare(name, bank, n_seeds, axes):
    filters = bank.filters.astype(float) / np.linalg.norm(bank.filters)
    title = f"{name}: {len(bank)} of {'×'.join(map(str, bank.size))}, rank {RANKS[name]}"
    for method in SEARCHES:
        traces = [trace(filters, RANKS[name], method, seed) for seed in range(n_seeds)]
        points, label = np.median(traces, axis=0), f"SEP-{method.upper()}"
        cells = [f"{error:.4f} at {seconds:.2f} s" for seconds, error in points[[0, 4, -1]]]
        print(f"| {title} | {label} |", " | ".join(cells), "|")
        axes.plot(*points.T, "o-", label=label)
    axes.set(title=title, xlabel="CPU seconds", ylabel="Relative error", xlim=(0, None))
    axes.legend(frameon=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the learned banks")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=Path("approximation.png"))
    options = parser.parse_args()
    banks = {name: learned_bank(name, options.cache) for name in RANKS}
    print(f"{hardware()}; one thread, median of {options.seeds} seeds\n")
    print("| bank | method | first stage | fifth | last |\n|---|---|---|---|---|")
    figure = Figure(figsize=(11, 4), layout="constrained")
    with threadpool_limits(1):
        for (name, bank), axes in zip(banks.items(), figure.subplots(1, 2), strict=True):
            compare(name, bank, options.seeds, axes)
    figure.savefig(options.picture, dpi=110)
