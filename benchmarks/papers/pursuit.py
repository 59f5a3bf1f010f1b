"""Orthogonal matching pursuit on one thread, beside scikit-learn and SPAMS.

All code the same 8×8 patches of a noisy photograph with 256 atoms, and all times include the Gram
matrix and the products with the atoms. The peers get their inputs in the layout that they want,
and are credited with the faster of float32 and float64.
"""

import argparse
import time
from functools import partial

import numpy as np
import spams
from PIL import Image
from scipy.sparse import csr_array
from sklearn.linear_model import orthogonal_mp_gram
from threadpoolctl import threadpool_limits

import sepdask as sd
from benchmarks.common import data_folder, hardware

SIGMA, ROUNDS = 20, 5
SLOW_SHARE = 20  # scikit-learn is timed on one patch in this many
STOPS = {
    "4 atoms": {"sparsity": 4},
    "16 atoms": {"sparsity": 16},
    "error 64·(1.15σ)²": {"error": 64 * (1.15 * SIGMA) ** 2},
    "error 64·(0.5σ)²": {"error": 64 * (0.5 * SIGMA) ** 2},
}


def sample(image, count, rng):
    windows = np.lib.stride_tricks.sliding_window_view(image, (8, 8))
    return windows[tuple(rng.integers(n, size=count) for n in windows.shape[:2])]


def scikit_learn(atoms, columns, sparsity=None, error=None):
    energies = None if error is None else np.einsum("ij,ij->j", columns, columns)
    gram, products = atoms.T @ atoms, atoms.T @ columns
    return orthogonal_mp_gram(
        gram, products, n_nonzero_coefs=sparsity, tol=error, norms_squared=energies, copy_Xy=False
    )


def with_spams(atoms, columns, sparsity=None, error=None):
    return spams.omp(columns, atoms, L=sparsity or 64, eps=error or 0.0, numThreads=1)


def fastest(functions, count):
    """The last result, and the fewest microseconds a patch."""
    best = np.inf
    for function in functions * ROUNDS:
        start = time.process_time()
        result = function()
        best = min(best, time.process_time() - start)
    return result, best / count * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patches", type=int, default=10_000)
    count, rng = parser.parse_args().patches, np.random.default_rng(0)
    image = np.asarray(Image.open(data_folder() / "denoise/barbara.png").convert("L"), float)
    patches = sample(image + rng.normal(0, SIGMA, image.shape), count, rng).astype(np.float32)
    cosines = np.cos(np.outer(np.arange(16), np.arange(8)) * np.pi / 16)
    cosines[1:] -= cosines[1:].mean(axis=1, keepdims=True)
    dictionary = sd.Dictionary(sd.KroneckerDictionary([cosines, cosines]).atoms)
    atoms, rows = dictionary.atoms.reshape(256, 64), patches.reshape(count, 64)
    few = count // SLOW_SHARE

    def peer(function, n, stop):
        inputs = [(atoms.T.astype(kind), rows[:n].T.astype(kind)) for kind in ("f4", "f8")]
        return fastest([partial(function, *pair, **stop) for pair in inputs], n)

    def residual(weights):
        n = weights.shape[0]
        return np.sqrt(np.mean((rows[:n] - weights @ atoms.astype(float)) ** 2))

    print(hardware())
    print(
        "| stop | atoms a patch | sepdask, µs a patch | scikit-learn, times as long "
        "| SPAMS, times as long | RMS residual | scikit-learn's / ours | SPAMS's / ours |"
    )
    print("|---" * 8 + "|")
    for name, stop in STOPS.items():
        codes, ours = fastest([partial(dictionary.code, patches, **stop)], count)
        weights = csr_array((codes.values, codes.indices, codes.starts), (count, 256))
        slow, slow_time = peer(scikit_learn, few, stop)
        fast, fast_time = peer(with_spams, count, stop)
        print(
            f"| {name} | {len(codes.values) / count:.1f} | {ours:.2f} | {slow_time / ours:.0f} "
            f"| {fast_time / ours:.1f} | {residual(weights):.2f} "
            f"| {residual(slow.T) / residual(weights[:few]):.4f} "
            f"| {residual(fast.T) / residual(weights):.4f} |"
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
