"""PSNR on real fluorescence images (FMD and W2S) against the means of many frames.

Each W2S image was stretched to 8 bits on its own, so a result is fitted to the clean image by a
gain and an offset before it is scored. The Gaussian blur gets the best width for each set.
"""

import argparse
import sys
from functools import partial

import numpy as np
import tifffile
from scipy import ndimage

import sepdask as sd
from benchmarks.common import data_folder

TARGETS = {"fmd": 36.7, "w2s": 32.4}
BLURS = (0.75, 1, 1.25, 1.5, 2)


def mean_psnr(name, method):
    scores = []
    for path in sorted((data_folder() / "noisy_pairs" / name).glob("*_noisy.tif")):
        clean = tifffile.imread(path.with_name(path.name.replace("_noisy", "_clean")))
        result = np.asarray(method(tifffile.imread(path)), float)
        if name == "w2s":
            result = np.polyval(np.polyfit(result.ravel(), clean.ravel(), 1), result)
        scores.append(sd.psnr(result, clean))
    return np.mean(scores)


def show(label, method):
    scores = {name: method(name) for name in TARGETS}
    print(f"| {label} | {' | '.join(f'{score:.2f}' for score in scores.values())} |", flush=True)
    return scores


def best_blur(name):
    blurs = (partial(ndimage.gaussian_filter, sigma=sigma, output=float) for sigma in BLURS)
    return max(mean_psnr(name, blur) for blur in blurs)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| PSNR, dB | FMD | W2S |\n|---|---|---|")
    show("noisy", partial(mean_psnr, method=np.asarray))
    show("Gaussian blur", best_blur)
    scores = show("`denoise`", partial(mean_psnr, method=sd.denoise))
    if short := [name for name, target in TARGETS.items() if scores[name] < target]:
        sys.exit(f"Short of the target on {' and '.join(short)}: {TARGETS}")


if __name__ == "__main__":
    main()
