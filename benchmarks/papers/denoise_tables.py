"""Denoising of the classic images: the dictionary paper's Table I and the filter paper's Table 4.

Each dictionary is learned from the noisy image, with the papers' exact updates. The noise is
neither rounded nor clipped. "times" is the cost of the separable filters beside the dense atoms.
Those use the papers' method alone. "defaults" gives `denoise` sigma, or only the image.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import sepdask as sd
from benchmarks.common import data_folder, hardware, times_in_turn
from benchmarks.volumes import vessels

# By sigma: the PSNR and then the SSIM of K-SVD, 2D_SSM, SeDiL, S and NS.
TABLE_1 = {
    "boat": {
        5: ((37.24, 37.01, 37.00, 37.08, 37.17), (0.940, 0.938, 0.937, 0.939, 0.943)),
        10: ((33.64, 32.13, 32.85, 33.47, 33.61), (0.883, 0.875, 0.870, 0.874, 0.886)),
        20: ((30.37, 29.83, 29.22, 30.19, 30.43), (0.804, 0.784, 0.772, 0.786, 0.805)),
        30: ((28.40, 27.63, 26.86, 28.12, 28.51), (0.743, 0.720, 0.697, 0.722, 0.749)),
        60: ((25.03, 24.25, 24.07, 24.92, 25.14), (0.623, 0.596, 0.591, 0.618, 0.627)),
    },
    "barbara": {
        5: ((37.94, 37.02, 37.82, 37.60, 38.13), (0.963, 0.938, 0.962, 0.962, 0.971)),
        10: ((34.10, 33.01, 33.62, 34.03, 34.19), (0.931, 0.907, 0.926, 0.930, 0.932)),
        20: ((30.32, 28.89, 29.45, 30.27, 30.35), (0.870, 0.827, 0.853, 0.869, 0.881)),
        30: ((27.92, 27.02, 26.16, 27.94, 27.93), (0.806, 0.781, 0.757, 0.804, 0.815)),
        60: ((23.59, 23.16, 23.06, 23.64, 23.84), (0.638, 0.613, 0.612, 0.638, 0.650)),
    },
}
COLUMNS = {"ksvd": 0, "kronecker": 3, "rank1": 4}

IMAGES = ("barbara", "boat", "house", "peppers")
NOISY, DENSE = (22.11, 22.11, 22.13, 22.11), (30.87, 30.39, 33.36, 32.34)
# By method, rank, and whether the separable filters are Barbara's.
TABLE_4 = {
    ("comb", 25, False): (30.10, 30.30, 33.04, 32.08),
    ("td", 25, False): (30.21, 30.33, 33.18, 32.23),
    ("comb", 36, False): (30.76, 30.38, 33.23, 32.27),
    ("td", 36, False): (30.79, 30.39, 33.27, 32.10),
    ("comb", 49, False): (30.86, 30.40, 33.30, 32.30),
    ("td", 49, False): (30.87, 30.40, 33.33, 32.31),
    ("comb", 64, False): (30.87, 30.39, 33.35, 32.33),
    ("td", 64, False): (30.87, 30.39, 33.35, 32.33),
    ("comb", 36, True): (None, 30.01, 31.76, 31.83),
    ("td", 36, True): (None, 30.02, 31.71, 31.82),
    ("comb", 64, True): (None, 30.04, 31.97, 31.93),
    ("td", 64, True): (None, 30.05, 31.96, 31.93),
}
MAX_BELOW, MAX_EXTRA_LOSS = 0.15, 0.05
# The dictionary paper states its 10,000 patches; the filter paper follows Elad and Aharon.
PATCHES_1, PATCHES_4 = 10_000, 62_001
ITERATIONS = 20
as_in_the_papers = partial(sd.denoise, refine=False)


def pair(name, sigma):
    clean = np.asarray(Image.open(data_folder() / "denoise" / f"{name}.png").convert("L"))
    return clean, clean + sigma * np.random.default_rng(0).standard_normal(clean.shape)


def cached(cache, name, make):
    if cache is None:
        return make()
    cache.mkdir(parents=True, exist_ok=True)
    if not (cache / name).exists():
        make().save(cache / name)
    return sd.load(cache / name)


def learned(cache, name, sigma, method, n_patches):
    settings = {"n_atoms": 256, "size": 8, "update": "exact", "iterations": ITERATIONS}
    learn = partial(sd.learn_dictionary, pair(name, sigma)[1], method=method, sigma=sigma)
    key = f"{name}-{sigma}-{method}-{n_patches}"
    return cached(cache, key, partial(learn, n_patches=n_patches, **settings))


def separable(cache, name, dictionary, method, rank):
    search = partial(sd.approximate, dictionary.atoms, method=method, rank=rank)
    return cached(cache, f"{name}-{method}-{rank}", search)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def table_1(cache):
    print("PSNR / SSIM: ours (the paper's). 2D_SSM and SeDiL are quoted.\n")
    header("image", "σ", "noisy", "K-SVD", "S (kronecker)", "NS (rank1)", "2D_SSM", "SeDiL")
    misses = []
    for name, by_sigma in TABLE_1.items():
        for sigma, (psnrs, ssims) in by_sigma.items():
            clean, noisy = pair(name, sigma)
            paper = [f"{p:.2f} / {s:.3f}" for p, s in zip(psnrs, ssims, strict=True)]
            cells = []
            for method, column in COLUMNS.items():
                dictionary = learned(cache, name, sigma, method, PATCHES_1)
                result = as_in_the_papers(noisy, sigma=sigma, dictionary=dictionary).clip(0, 255)
                psnr = sd.psnr(result, clean)
                cells.append(f"{psnr:.2f} / {sd.ssim(result, clean):.3f} ({paper[column]})")
                if (below := psnrs[column] - psnr) > MAX_BELOW:
                    misses.append(f"{name}, σ {sigma}, {method}: {below:.2f} dB below")
            row(name, sigma, f"{sd.psnr(noisy, clean):.2f}", *cells, paper[1], paper[2])
    return misses


def table_4(cache):
    pairs = {name: pair(name, 20) for name in IMAGES}
    dense = {name: learned(cache, name, 20, "ksvd", PATCHES_4) for name in IMAGES}

    def score(name, dictionary):
        clean, noisy = pairs[name]
        return sd.psnr(as_in_the_papers(noisy, sigma=20, dictionary=dictionary).clip(0, 255), clean)

    def show(label, ours, paper):
        cells = (f"{a:.2f} ({b:.2f})" if b else "–" for a, b in zip(ours, paper, strict=True))
        row(label, *cells)

    print("PSNR at σ 20: ours (the paper's). The paper's Peppers is probably another image.\n")
    header("", *IMAGES)
    show("noisy", [sd.psnr(noisy, clean) for clean, noisy in pairs.values()], NOISY)
    full = [score(name, dense[name]) for name in IMAGES]
    show("K-SVD(256)", full, DENSE)
    judged = range(len(IMAGES) - 1)
    below = {IMAGES[i]: DENSE[i] - full[i] for i in judged}
    misses = [f"{name}, K-SVD: {d:.2f} dB below" for name, d in below.items() if d > MAX_BELOW]
    for (method, rank, borrowed), paper in TABLE_4.items():
        label = f"SEP-{method.upper()}({rank})" + "-Barbara" * borrowed
        ours = []
        for name, quoted in zip(IMAGES, paper, strict=True):
            owner = "barbara" if borrowed else name
            bank = separable(cache, owner, dense[owner], method, rank)
            if borrowed:
                bank = sd.approximate(dense[name].atoms, basis=bank.basis)
            ours.append(quoted and score(name, bank))
        show(label, ours, paper)
        for i in judged if rank < 64 and not borrowed else ():
            if (extra := full[i] - ours[i] - (DENSE[i] - paper[i])) > MAX_EXTRA_LOSS:
                misses.append(f"{IMAGES[i]}, {label}: loses {extra:.2f} dB more than the paper's")
    return misses


def defaults(cache):
    header("image", "σ", "σ given", "σ estimated", "the paper's K-SVD")
    misses = []
    for name, by_sigma in TABLE_1.items():
        for sigma in 5, 20, 60:
            (clean, noisy), paper = pair(name, sigma), by_sigma[sigma][0][0]
            results = (sd.denoise(noisy, sigma=given).clip(0, 255) for given in (sigma, None))
            psnr, blind = (sd.psnr(result, clean) for result in results)
            row(name, sigma, f"{psnr:.2f}", f"{blind:.2f}", f"{paper:.2f}")
            if paper - psnr > MAX_BELOW:
                misses.append(f"{name}, σ {sigma}: {paper - psnr:.2f} dB below")
    return misses


def times(cache):
    """Larger and 3D atoms are quickly learned, since only the time is of interest."""
    noisy = pair("barbara", 20)[1]
    dense = learned(cache, "barbara", 20, "ksvd", PATCHES_4)
    print(f"One thread; {hardware()}\n")
    header("atoms", "", "multiplications a pixel to correlate", "seconds", "times as fast")
    _time(noisy, 20, dense, {k: separable(cache, "barbara", dense, "td", k) for k in (25, 36, 64)})
    volume = vessels((32, 96, 96), seed=0)[0].astype(float)
    for image, size, n_atoms, ranks in (noisy, 16, 1024, (49, 144)), (volume, 6, 512, (49, 144)):
        sigma = 20 if image is noisy else np.diff(image).std() / 2
        quickly = {"n_patches": 8192, "iterations": 3, "sigma": sigma}
        dense = sd.learn_dictionary(image, size=size, n_atoms=n_atoms, **quickly)
        _time(image, sigma, dense, {k: sd.approximate(dense.atoms, rank=k) for k in ranks})
    return []


def _time(noisy, sigma, dense, banks):
    banks = {f"SEP-TD({rank})": bank for rank, bank in banks.items()}
    runs = {
        label: partial(as_in_the_papers, noisy, sigma=sigma, dictionary=atoms, stride=1, workers=1)
        for label, atoms in ({"K-SVD": dense} | banks).items()
    }
    seconds = {label: found.min() for label, found in times_in_turn(runs, 3).items()}
    for label, bank in ({"K-SVD": sd.FilterBank(dense.atoms)} | banks).items():
        count, ratio = sd.count_multiplications(bank, (1,) * noisy.ndim), seconds["K-SVD"]
        atoms = f"{len(dense)} of {'×'.join(map(str, dense.size))}"
        row(atoms, label, f"{count:,}", f"{seconds[label]:.3f}", f"{ratio / seconds[label]:.2f}")


def main():
    parts = {"1": table_1, "4": table_4, "defaults": defaults, "times": times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cache", type=Path, help="a folder that keeps dictionaries and banks")
    arguments = parser.parse_args()
    if misses := parts[arguments.part](arguments.cache):
        sys.exit("\nShort of the paper:\n" + "\n".join(misses))


if __name__ == "__main__":
    main()
