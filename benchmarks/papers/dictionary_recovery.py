"""Recovering a known dictionary, and the paper's Table II.

As in the paper, learning starts from Gaussian atoms, the updates are exact, and no mean is removed.
"""

import argparse

import numpy as np

import sepdask as sd
from sepdask.cluster.executor import Partitions
from sepdask.learn.dictionary.learning import METHODS, refine
from sepdask.learn.dictionary.partitions import Coding

# (m/n, k/n): the paper's SIM for K-SVD, NS and S, which is the order of METHODS.
PAPER = {
    (0.1, 0.1): (0.92, 0.94, 0.94),
    (0.2, 0.1): (0.89, 0.91, 0.90),
    (0.2, 0.2): (0.87, 0.88, 0.87),
    (0.3, 0.1): (0.86, 0.90, 0.88),
    (0.3, 0.2): (0.81, 0.83, 0.83),
    (0.3, 0.3): (0.76, 0.80, 0.79),
    (0.4, 0.1): (0.85, 0.87, 0.85),
    (0.4, 0.2): (0.79, 0.83, 0.81),
    (0.4, 0.3): (0.77, 0.78, 0.77),
    (0.4, 0.4): (0.73, 0.75, 0.75),
    (0.5, 0.1): (0.82, 0.84, 0.83),
    (0.5, 0.2): (0.77, 0.80, 0.79),
    (0.5, 0.3): (0.75, 0.76, 0.76),
    (0.5, 0.4): (0.71, 0.75, 0.73),
}
N_ATOMS, N_FACTORS = 256, 16


def gaussian(method, side, rng):
    if method == "ksvd":
        return sd.Dictionary(rng.standard_normal((N_ATOMS, side, side)))
    if method == "rank1":
        return sd.RankOneDictionary(rng.standard_normal((2, N_ATOMS, side)))
    return sd.KroneckerDictionary(rng.standard_normal((2, N_FACTORS, side)))


def recover(side, sparsity, n_samples, iterations, seed, update="exact"):
    """For each method, the SIM to the truth of the learned dictionary and of its random start."""
    rng = np.random.default_rng(seed)
    truth = gaussian("kronecker", side, rng)
    signs = np.zeros((n_samples, N_ATOMS))
    signs[:, :sparsity] = rng.choice([-1, 1], (n_samples, sparsity))
    patches = np.tensordot(rng.permuted(signs, axis=1), truth.atoms, 1).astype(np.float32)
    scores = []
    for method in METHODS:
        start = gaussian(method, side, rng)
        coding = Coding(start, sparsity, None)
        learned = refine(Partitions(None, [patches]), coding, update=update, iterations=iterations)
        scores.append([sd.dictionary_similarity(truth, d) for d in (learned, start)])
    return scores


def table_two(iterations):
    print(f"Table II: 1,000 samples, {iterations} iterations. SIM as ours / random / paper's.\n")
    print("| m/n | k/n | patch | k | ksvd | rank1 (NS) | kronecker (S) |\n" + "|---" * 7 + "|")
    for (m_share, k_share), quoted in PAPER.items():
        side = round(np.sqrt(m_share * N_ATOMS))
        sparsity = min(round(k_share * N_ATOMS), side**2)
        scores = zip(recover(side, sparsity, 1000, iterations, seed=0), quoted, strict=True)
        cells = " | ".join(f"{a:.2f} / {b:.2f} / {paper:.2f}" for (a, b), paper in scores)
        print(f"| {m_share} | {k_share} | {side}² | {sparsity} | {cells} |", flush=True)


def identifiable(iterations):
    print(f"11² patches, 3 non-zeros, 10,000 samples, {iterations} iterations. SIM (random).\n")
    print("| update | seed | ksvd | rank1 | kronecker |\n" + "|---" * 5 + "|")
    for update in "exact", "summed":
        for seed in range(2):
            scores = recover(11, 3, 10_000, iterations, seed, update)
            cells = " | ".join(f"{learned:.3f} ({start:.2f})" for learned, start in scores)
            print(f"| {update} | {seed} | {cells} |", flush=True)


def main():
    cases = {"table2": (table_two, 8), "identifiable": (identifiable, 40)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--iterations", type=int)
    options = parser.parse_args()
    run, iterations = cases[options.case]
    run(options.iterations or iterations)


if __name__ == "__main__":
    main()
