"""Peak memory of pursuit against the number of atoms: Fig. 2 of the dictionary paper.

A new process makes a random dictionary and codes patches with it. The figure is the rise of
Linux's high-water mark of resident memory over all of that, so the dictionary is included.
"""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import sepdask as sd
from benchmarks.common import hardware, timed
from benchmarks.speed.memory import peak_mib

SIDE, SPARSITY, PATCHES = 16, 8, 4
POWERS = (8, 10, 12, 14, 16, 18, 20, 22, 24)
LAST_POWER = {"ksvd": 18, "rank1": 20, "kronecker": 24}


def random_dictionary(method, n_atoms, rng):
    if method == "ksvd":
        return sd.Dictionary(rng.standard_normal((n_atoms, SIDE, SIDE), np.float32))
    if method == "rank1":
        return sd.RankOneDictionary(rng.standard_normal((2, n_atoms, SIDE), np.float32))
    return sd.KroneckerDictionary(rng.standard_normal((2, math.isqrt(n_atoms), SIDE), np.float32))


def run(method, n_atoms):
    """Seconds a patch."""
    rng = np.random.default_rng(0)
    dictionary = random_dictionary(method, n_atoms, rng)
    patches, coder = rng.standard_normal((PATCHES, SIDE, SIDE)), dictionary.coder()
    codes, seconds = timed(lambda: coder.code(patches, sparsity=SPARSITY))
    if len(codes.values) != PATCHES * SPARSITY:
        raise SystemExit("The pursuit stopped early.")
    return seconds / PATCHES


def measure(method, n_atoms):
    run(method, 4 * SPARSITY)  # maps the code, which would count as a rise
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = peak_mib(os.getpid())
    seconds = run(method, n_atoms)
    return peak_mib(os.getpid()) - before, seconds


def main():
    run("ksvd", 4 * SPARSITY)  # compiles once for all
    print(hardware())
    print(f"{SIDE}×{SIDE} patches, {SPARSITY} atoms each: peak MiB (ms a patch)")
    print(f"| atoms | {' | '.join(LAST_POWER)} |\n|---|---|---|---|")
    for power in POWERS:
        cells = []
        for method, last in LAST_POWER.items():
            if power > last:
                cells.append("")
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                mib, seconds = fresh.submit(measure, method, 2**power).result()
            cells.append(f"{mib:.1f} ({seconds * 1e3:.2f})")
        print(f"| 2^{power} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
