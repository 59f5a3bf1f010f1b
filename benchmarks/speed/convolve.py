"""``convolve`` on one thread beside OpenCV, PyTorch, scipy.ndimage and FFT.

All write into one preallocated array, and are checked against each other.
"""

import argparse
import itertools
from functools import partial

import cv2
import numpy as np
import scipy.fft
import scipy.ndimage
import torch

import sepdask as sd
from benchmarks.common import best_time, hardware, random_bank, spread, times_in_turn
from sepdask.geometry import Grid

CASES = [((1024, 1024), 25, 21), ((128, 256, 256), 16, 13)]


def with_opencv(image, bank, out, scratch):
    """sepFilter2D on each plane, after one pass down z on the volume seen as a 2D image."""
    for k in range(bank.rank):
        *depth, rows, columns = (factor[k, ::-1].copy() for factor in bank.factors)
        planes, targets = [image], [out[k]]
        if depth:
            flat, flat_scratch = (a.reshape(len(image), -1) for a in (image, scratch))
            for at in range(0, flat.shape[1], 2048):  # in strips, so that its rows stay in cache
                strip = np.s_[:, at : at + 2048]
                one = np.ones(1, np.float32)
                cv2.sepFilter2D(
                    flat[strip],
                    -1,
                    one,
                    depth[0],
                    flat_scratch[strip],
                    borderType=cv2.BORDER_REFLECT,
                )
            planes, targets = scratch, out[k]
        for plane, target in zip(planes, targets, strict=True):
            cv2.sepFilter2D(plane, -1, columns, rows, target, borderType=cv2.BORDER_REFLECT)


def with_ndimage(image, bank, out):
    for k in range(bank.rank):
        source = image
        for axis, factor in enumerate(bank.factors):
            source = scipy.ndimage.convolve1d(source, factor[k], axis, output=out[k])


def with_torch(image, bank, out, tile, channels_last):
    """One grouped convolution for each axis, on tiles."""
    convolve = getattr(torch, f"conv{image.ndim}d")
    layouts = {2: torch.channels_last, 3: torch.channels_last_3d}
    layout = layouts[image.ndim] if channels_last else torch.contiguous_format
    taps = []
    for axis, factor in enumerate(bank.factors):
        shape = [-1 if other == axis else 1 for other in range(image.ndim)]
        flipped = torch.tensor(factor[:, ::-1].copy()).reshape(bank.rank, 1, *shape)
        taps.append(flipped.contiguous(memory_format=layout))
    reach = bank.size[0] // 2
    padded, target = torch.from_numpy(np.pad(image, reach, "symmetric")), torch.from_numpy(out)
    for region in Grid(image.shape, tile):
        values = padded[None, None, *(slice(s.start, s.stop + 2 * reach) for s in region.slices)]
        for weights in taps:
            values = convolve(
                values.contiguous(memory_format=layout), weights, None, 1, 0, 1, values.shape[1]
            )
        target[:, *region.slices] = values[0]


def torch_peer(image, bank, out):
    """The fastest of three tile sizes in two memory layouts."""
    tiles = [(n,) * image.ndim for n in {2: (128, 256, 1024), 3: (32, 64, 128)}[image.ndim]]
    forms = list(itertools.product(tiles, (False, True)))
    part = np.s_[(slice(tiles[-1][0]),) * image.ndim]
    trial = partial(with_torch, image[part], bank, out[:, *part])
    fastest = min(forms, key=lambda form: best_time(partial(trial, *form), 2))
    return partial(with_torch, image, bank, out, *fastest)


def fft_peer(image, bank, out):
    """The filters' spectra are made beforehand, which favours this peer."""
    size = bank.size[0]
    shape = [scipy.fft.next_fast_len(n + size - 1, real=True) for n in image.shape]
    spectra = [scipy.fft.rfftn(f, shape) for f in bank.reconstruct().filters]
    valid = tuple(slice(size - 1, size - 1 + n) for n in image.shape)

    def run():
        spectrum = scipy.fft.rfftn(np.pad(image, size // 2, "symmetric"), shape)
        for target, response in zip(out, spectra, strict=True):
            target[...] = scipy.fft.irfftn(spectrum * response, shape, overwrite_x=True)[valid]

    return run


def compare(shape, rank, size, rounds):
    image = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    bank = random_bank((size,) * len(shape), rank)
    out = np.empty((rank, *shape), np.float32)
    methods = {
        "sepdask": partial(sd.convolve, image, bank, out=out),
        "OpenCV": partial(with_opencv, image, bank, out, np.empty_like(image)),
        "PyTorch": torch_peer(image, bank, out),
        "scipy.ndimage": partial(with_ndimage, image, bank, out),
        "scipy.fft": fft_peer(image, bank, out),
    }
    expected = sd.convolve(image, bank)[-1].copy()
    for method in methods.values():
        out[-1] = 0
        method()
        np.testing.assert_allclose(out[-1], expected, atol=1e-4)
    seconds = times_in_turn(methods, rounds)
    print(f"\n{rank} filters of {size}^{len(shape)} on {shape}; {rounds} rounds")
    print("| | M voxels/s | sepdask is faster by |\n|---|---|---|")
    for name, values in seconds.items():
        ratio = "" if name == "sepdask" else spread(values / seconds["sepdask"])
        print(f"| {name} | {spread(image.size / values / 1e6)} | {ratio} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    print(hardware())
    for case in CASES:
        compare(*case, parser.parse_args().rounds)
