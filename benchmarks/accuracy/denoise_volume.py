"""Denoising of real nuclei in 3D, beside non-local means and Gaussian blur; and peak memory.

The volume is the DAPI channel of IDR image 6001240, with Gaussian noise of a quarter of the
nuclei's mean. Peers are tuned against the clean volume, for the whole and for the nuclei
separately. Times are for one thread. "tune" fills the cache, so that "compare" only times the
winners.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage
from skimage.restoration import denoise_nl_means

import sepdask as sd
from benchmarks.common import data_folder, hardware, timed
from benchmarks.speed.memory import peak_mib
from benchmarks.volumes import CHUNK, LZ4
from sepdask.cluster.connect import connect
from sepdask.geometry import Grid

GOALS = ("overall", "nuclei")
# Non-local means is too slow to search on the whole volume.
SLAB = slice(104, 128)
QUICK = {"n_patches": 4096, "iterations": 3}
BLOCK = (128, 128, 128)


def volume():
    """The clean volume, the noisy one, the nuclei, and sigma."""
    folder = data_folder() / "formats/ome_zarr_v05/6001240_labels_v0.5.zarr"
    clean = zarr.open_array(folder / "2", mode="r")[1].astype(np.float32)
    nuclei = zarr.open_array(folder / "labels/0/2", mode="r")[0] > 0
    sigma = float(clean[nuclei].mean()) / 4
    noise = np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    return clean, clean + sigma * noise, nuclei, sigma


def scores(result, clean, nuclei):
    return sd.psnr(result, clean), sd.psnr(result, clean, mask=nuclei)


def blur(noisy, sigma, z, xy):
    return ndimage.gaussian_filter(noisy, (z, xy, xy))


def non_local(noisy, sigma, patch, distance, h):
    return denoise_nl_means(noisy, patch, distance, h * sigma, sigma=sigma)


PEERS = {
    "Gaussian blur (σz, σxy)": (
        blur,
        ((0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4), (0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.85, 1)),
        slice(None),
    ),
    "non-local means (patch, distance, h/σ)": (
        non_local,
        ((3, 5, 7), (1, 2, 3, 5), (0.3, 0.45, 0.6, 0.8)),
        SLAB,
    ),
}


def tuned(cache):
    """Each peer's best settings for each goal."""
    if cache is not None and (cache / "peers.json").exists():
        return json.loads((cache / "peers.json").read_text())
    clean, noisy, nuclei, sigma = volume()
    best = {}
    for name, (peer, grid, part) in PEERS.items():
        options = list(itertools.product(*grid))
        found = [scores(peer(noisy[part], sigma, *o), clean[part], nuclei[part]) for o in options]
        best[name] = [options[i] for i in np.argmax(found, axis=0)]
    if cache is not None:
        cache.mkdir(parents=True, exist_ok=True)
        (cache / "peers.json").write_text(json.dumps(best))
    return best


def compare(cache):
    clean, noisy, nuclei, sigma = volume()
    print(f"{hardware()}\n{clean.shape}, σ {sigma:.0f}\n")
    print("| | PSNR | on the nuclei | Mvox/s | with learning |\n|---|---|---|---|---|")

    def row(label, run, learning=0.0):
        result, seconds = timed(run)
        overall, inside = scores(result, clean, nuclei)
        rates = clean.size / 1e6 / seconds, clean.size / 1e6 / (seconds + learning)
        total = f"{rates[1]:.2f}" if learning else ""
        print(f"| {label} | {overall:.2f} | {inside:.2f} | {rates[0]:.2f} | {total} |", flush=True)
        return overall, inside, *rates

    print("| noisy | {:.2f} | {:.2f} | | |".format(*scores(noisy, clean, nuclei)))
    peers = [
        row(f"{name} = {tuple(o)}, best {goal}", partial(PEERS[name][0], noisy, sigma, *o))
        for name, options in tuned(cache).items()
        for goal, o in zip(GOALS, options, strict=True)
    ]
    ours = []
    with connect(workers=1) as client:
        learn = partial(sd.learn_dictionary, sigma=sigma, client=client)
        small = noisy[SLAB]  # to load the compiled code
        sd.denoise(small, sigma=sigma, dictionary=learn(small, **QUICK), stride=4)
        for label, settings, strides in ("default", {}, (1, 2, 3)), ("quick", QUICK, (2,)):
            atoms, seconds = timed(partial(learn, noisy, **settings))
            run = partial(sd.denoise, noisy, sigma=sigma, dictionary=atoms, workers=1)
            for refine, stride in itertools.product((False, True), strides):
                name = f"sepdask, {label} learning, stride {stride}, refine={refine}"
                ours.append(row(name, partial(run, stride=stride, refine=refine), seconds))
    best = np.max(peers, axis=0)
    ahead = np.array([r for r in ours if r[0] > best[0] and r[1] > best[1]])
    if not len(ahead):
        sys.exit("No setting is ahead of every peer on both scores.")
    print("\nThe fastest setting that is ahead of every peer on both scores:")
    for goal, peer in zip(GOALS, peers[-2:], strict=True):
        applied, learned = ahead[:, 2:].max(axis=0) / peer[2]
        print(f"{applied:.1f} times non-local means (best {goal}); {learned:.1f} with learning")


def peaks(source, out):
    with connect(workers=1, memory="1GiB") as client:
        (worker,) = client.run(os.getpid).values()
        report = sd.denoise(source, out=out, stride=3, block=BLOCK, shard=BLOCK, client=client)
        return peak_mib(worker), peak_mib(os.getpid()), report.seconds


def memory(cache):
    """The nuclei repeated, each time with new noise. Sigma is estimated, and atoms are learned."""
    clean, _, _, sigma = volume()
    pattern = np.tile(clean, (1, 2, 2))[64:192, :128, :128]
    rng, found = np.random.default_rng(0), []
    print(f"{hardware()}\n\n| volume | worker, MiB | driver, MiB | seconds |\n|---|---|---|---|")
    for shape in (256, 256, 256), (256, 384, 384), (256, 512, 1280):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "in.zarr")
            array = zarr.create_array(
                source, shape=shape, dtype="u2", chunks=CHUNK, compressors=LZ4
            )
            for region in Grid(shape, BLOCK):
                array[region.slices] = 1000 + pattern + sigma * rng.standard_normal(BLOCK, "f4")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                found.append(fresh.submit(peaks, source, Path(folder, "out")).result())
        print("| {} | {:.0f} | {:.0f} | {:.0f} |".format(shape, *found[-1]), flush=True)
    print("| last / first | {:.2f} | {:.2f} | |".format(*np.divide(found[-1], found[0])))


def main():
    parts = {"tune": lambda cache: print(tuned(cache)), "compare": compare, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' settings")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.cache)


if __name__ == "__main__":
    main()
