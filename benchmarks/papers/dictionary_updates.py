"""Exact beside summed updates of a dictionary: python -m benchmarks.papers.dictionary_updates"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import sepdask as sd
from benchmarks.common import data_folder, hardware, timed
from sepdask.cluster.connect import connect
from sepdask.learn.dictionary.atoms import first_dictionary
from sepdask.learn.dictionary.learning import METHODS

SIGMA, SPARSITY = 20, 4


def scores(dictionary, patches):
    """The RMS error with a few atoms, and the atoms that reach the noise."""
    rebuilt = dictionary.decode(dictionary.code(patches, sparsity=SPARSITY))
    codes = dictionary.code(patches, error=64 * (1.15 * SIGMA) ** 2)
    error = np.sqrt(np.mean(np.square(patches - rebuilt), dtype=float))
    return f"{error:.3f} | {len(codes.values) / len(patches):.3f}"


def main():
    clean = np.array(Image.open(data_folder() / "denoise" / "barbara.png"), float)
    noisy, other = clean + np.random.default_rng(0).normal(0, SIGMA, (2, *clean.shape))
    patches = sliding_window_view(other, (8, 8))[::3, ::3].reshape(-1, 8, 8)
    patches = patches - patches.mean(axis=(1, 2), keepdims=True)

    print(f"Barbara, sigma {SIGMA}, defaults; scored with fresh noise. {hardware()}\n")
    print(f"| method | update | RMS error, {SPARSITY} atoms | atoms to reach the noise | seconds |")
    print("|---" * 5 + "|")
    print(f"| DCT | none | {scores(first_dictionary('ksvd', (8, 8), None), patches)} | |")
    with connect() as client:
        for method in METHODS:
            for update in "exact", "summed":
                options = {"method": method, "update": update, "sigma": SIGMA, "client": client}
                sd.learn_dictionary(noisy, n_patches=10, iterations=1, **options)  # compiles
                learned, seconds = timed(lambda o=options: sd.learn_dictionary(noisy, **o))
                print(f"| {method} | {update} | {scores(learned, patches)} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
