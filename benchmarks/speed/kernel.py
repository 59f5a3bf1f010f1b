"""The filter kernel on one core, as a share of that core's peak of fused multiply-adds.

A tile is filtered and its responses are summed with weights, as for a logistic model, so they
never leave the cache. Only the filters' multiply-adds for the tile's own voxels are counted:
neither the halo's nor the sum's.
"""

import argparse
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.common import hardware, random_bank, spread
from sepdask.filters.convolution import program_for
from sepdask.geometry import Region
from sepdask.kernels.codegen.jit import LANES, kernel
from sepdask.kernels.codegen.vector import emitted
from sepdask.kernels.separable.program import Layer, tiles_of
from sepdask.kernels.separable.workspace import Workspace

HEADLINE = [((21, 21), 25), ((13, 13, 13), 16)]
SIZES = (5, 9, 13, 17, 21, 25, 31)
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+sse4.2,+avx,+avx2,+fma"}
_SUMS = 12  # more than the FMA units' latency times their number
_PEAK_STEPS = 2_000_000


@emitted
def _only_products(e, address, steps):
    a, b = e.load(address), e.load(address, LANES)
    sums = [e.accumulator(e.load(address, i * LANES)) for i in range(_SUMS)]
    with e.loop(0, steps):
        for total in sums:
            e.add_product(total, a, b)
    for i, total in enumerate(sums):
        e.store(e.total(total), address, i * LANES)


@kernel
def _peak_loop(values, steps):
    _only_products(np.int64(values.ctypes.data), steps)


def peak():
    """Multiply-adds a second, in a loop that does nothing else."""
    values = np.zeros(_SUMS * LANES, np.float32)
    start = time.perf_counter()
    _peak_loop(values, _PEAK_STEPS)
    return _PEAK_STEPS * _SUMS * LANES / (time.perf_counter() - start)


def shares_of_peak(size, rank, rounds):
    """The share in each round, against the peak just before and after; and the voxels a second."""
    rng = np.random.default_rng(0)
    weights = Layer(rng.standard_normal((rank, 1)), np.zeros(1), rectify=False)
    shape = tiles_of((2**20,) * len(size)).cell
    workspace = Workspace(program_for([random_bank(size, rank)], [weights]), shape)
    context = Region.whole(tuple(np.add(shape, size) - 1))
    noise, out = rng.standard_normal((1, *context.shape), np.float32), np.empty((1, *shape), "f4")
    rates, peaks = [], [peak()]
    for _ in range(rounds + 1):
        start = time.perf_counter()
        workspace.run(noise, context, out)
        rates.append(out.size / (time.perf_counter() - start))
        peaks.append(peak())
    rates, peaks = np.array(rates[1:]), np.maximum(peaks[1:-1], peaks[2:])
    return rates * rank * sum(size) / peaks, np.median(rates)


def report(rounds):
    peak()
    print(f"{32 * LANES}-bit vectors: peak {max(peak() for _ in range(20)) / 1e9:.0f} G a second")
    for size, rank in HEADLINE:
        shares, rate = shares_of_peak(size, rank, rounds)
        case = f"{rank} of {size[0]}^{len(size)}"
        print(f"  {case:12}{spread(100 * shares, '.0f')}% of peak, {rate / 1e6:.0f} M voxels/s")
    print(f"  {'size':12}" + "".join(f"{n:6}" for n in SIZES))
    for size, rank in HEADLINE:
        found = [shares_of_peak((n,) * len(size), rank, rounds // 4 + 1)[0] for n in SIZES]
        print(f"  {f'{rank} in {len(size)}D':12}" + "".join(f"{np.median(s):6.0%}" for s in found))


def main(rounds=40):
    report(rounds)
    if LANES > 8:  # the target is chosen when numba is imported
        command = [sys.executable, "-m", "benchmarks.speed.kernel", "--rounds", str(rounds)]
        sys.stdout.flush()
        subprocess.run(command, env=os.environ | AVX2, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    print(hardware())
    main(parser.parse_args().rounds)
