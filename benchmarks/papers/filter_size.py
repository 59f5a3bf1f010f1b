"""Figs. 4 and 5 of the filter paper: multiplications and measured time against filter size."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import sepdask as sd
from benchmarks.common import hardware, random_bank, times_in_turn

N_FILTERS, RANK = 121, 25
CASES = [((488, 488), (3, 5, 9, 13, 17, 21, 25)), ((50, 114, 114), (3, 5, 7, 9, 11, 13, 15))]


def strategies(size):
    """The paper's name for each, with its bank and the method that applies it."""
    basis = random_bank(size, RANK)
    weights = np.random.default_rng(1).standard_normal((N_FILTERS, RANK))
    combined = sd.SeparableBank(basis.factors, weights)
    full = combined.reconstruct()
    return {
        "NON-SEP": (full, "direct"),
        "NON-SEP-FFT": (full, "fft"),
        "SEP": (combined, "direct"),
        "SEP*": (basis, "direct"),
    }


def measure(shape, size, rounds, threads):
    """Multiplications for each voxel, and milliseconds, by strategy."""
    image = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    out = np.ones((N_FILTERS, *shape), np.float32)
    results, calls = {}, {}
    for name, (bank, method) in strategies((size,) * len(shape)).items():
        convolve = partial(sd.convolve, bank=bank, method=method, threads=threads)
        convolve(image[(slice(4),) * len(shape)])  # compiles the kernel
        calls[name] = partial(convolve, image, out=out[: len(bank)])
        results[name] = [sd.count_multiplications(bank, shape, method=method) / image.size]
    for name, seconds in times_in_turn(calls, rounds).items():
        results[name].append(1000 * seconds.min())
    return results


def report(shape, rows, panels):
    title = f"{'×'.join(map(str, shape))}, J = {N_FILTERS}, K = {RANK}"
    names = list(next(iter(rows.values())))
    print(f"\n{title}: multiplications a voxel / milliseconds\n")
    print("| size |", " | ".join(names), "|\n" + "|---" * (len(names) + 1) + "|")
    for size, row in rows.items():
        print(f"| {size} |", " | ".join(f"{n:,.0f} / {t:,.1f}" for n, t in row.values()), "|")
    for column, label in enumerate(["Multiplications a voxel", "Milliseconds"]):
        axes = panels[column]
        for name in names:
            axes.semilogy(
                list(rows), [row[name][column] for row in rows.values()], "o-", label=name
            )
        axes.set(title=title, xlabel="Filter size", ylabel=label, xticks=list(rows))
        axes.legend(frameon=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--picture", type=Path, default=Path("filter_size.png"))
    options = parser.parse_args()
    print(f"{hardware()}; threads: {options.threads}; best of {options.rounds}")
    figure = Figure(figsize=(11, 8), layout="constrained")
    for (shape, sizes), panels in zip(CASES, figure.subplots(2, 2).T, strict=True):
        rows = {size: measure(shape, size, options.rounds, options.threads) for size in sizes}
        report(shape, rows, panels)
    figure.savefig(options.picture, dpi=110)
