"""Each kind of job's planned memory and time, against those of a new worker that runs it.

The peak is Linux's own high-water mark of resident memory, so no brief peak is missed.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import zarr

import sepdask as sd
from benchmarks.common import hardware, random_model, with_network
from benchmarks.speed.memory import peak_mib
from benchmarks.volumes import LZ4
from sepdask.cluster.connect import connect
from sepdask.models.classifiers.forest import LEAF, ForestClassifier, Trees
from sepdask.models.classifiers.projection import Projection

MEAN, SIGMA = 2000, 300


def dense(size, hidden=()):
    return random_model(size, 16, hidden, offset=MEAN, scale=1 / SIGMA)


def forest(size, n_trees=40, depth=15):
    """Full trees of random splits, in 42 MB."""
    rng, n = np.random.default_rng(0), 2 ** (depth + 1) - 1
    child = np.where(np.arange(n) < n // 2, 2 * np.arange(n) + 1, LEAF)
    trees = Trees(
        np.full(n_trees, n, np.int32),
        rng.integers(0, 16, n_trees * n, np.int32),
        rng.standard_normal(n_trees * n, np.float32),
        np.tile(child, n_trees).astype(np.int32),
        rng.random((1, n_trees * n), np.float32),
    )
    unchanged = Projection(np.eye(16, dtype=np.float32), np.zeros(16, np.float32))
    return replace(dense(size), classifier=ForestClassifier(unchanged, trees))


def segmenting(model, **fixed):
    return lambda image, out, **options: sd.segment(image, model(), out, **fixed, **options)


def denoising(size):
    atoms = np.random.default_rng(0).standard_normal((128, *size))
    atoms /= np.linalg.norm(atoms.reshape(128, -1), axis=1).reshape(-1, *[1] * len(size))
    fixed = {"sigma": SIGMA, "dictionary": sd.Dictionary(atoms)}
    return lambda image, out, **options: sd.denoise(image, out=out, **fixed, **options)


FLAT, CUBE = (21, 21), (13, 13, 13)
CASES = {
    "2D mlp": (segmenting(lambda: dense(FLAT, (32, 16))), (8192, 8192), (512, 512)),
    "3D mlp": (segmenting(lambda: dense(CUBE, (32, 16))), (256, 512, 512), (64, 64, 64)),
    "3D logistic": (segmenting(lambda: dense(CUBE)), (512, 512, 512), (64, 64, 64)),
    "3D logistic, float32, 256³ chunks": (
        segmenting(lambda: dense(CUBE), probabilities="float32", shard=256),
        (256, 512, 512),
        (256, 256, 256),
    ),
    "2D deep": (segmenting(lambda: with_network(dense(FLAT), "deep")), (4096, 4096), (512, 512)),
    "3D deep": (segmenting(lambda: with_network(dense(CUBE), "deep")), (256,) * 3, (64, 64, 64)),
    "2D forest": (segmenting(lambda: forest(FLAT)), (1024, 1024), (512, 512)),
    "3D forest": (segmenting(lambda: forest(CUBE)), (64, 128, 128), (64, 64, 64)),
    "2D denoising": (denoising((8, 8)), (1024, 2048), (512, 512)),
    "3D denoising": (denoising((6, 6, 6)), (128, 192, 192), (64, 64, 64)),
}


def write_noise(path, shape, chunks):
    array = zarr.create_array(path, shape=shape, dtype="uint16", chunks=chunks, compressors=LZ4)
    slab = np.random.default_rng(0).normal(MEAN, SIGMA, (chunks[0], *shape[1:])).astype("u2")
    for start in range(0, shape[0], chunks[0]):
        array[start : start + chunks[0]] = slab


def measure(job, folder):
    """The plan, and the worker's peak MiB and CPU seconds."""
    with connect(workers=1, memory="2GiB") as client:
        # The dry run comes first, so that the worker finds its kernels compiled.
        plan = job(folder / "in.zarr", folder / "out", client=client, dry_run=True)
        [pid] = client.run(os.getpid).values()
        before = sum(psutil.Process(pid).cpu_times()[:2])
        job(folder / "in.zarr", folder / "out", client=client)
        return plan, peak_mib(pid), sum(psutil.Process(pid).cpu_times()[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases with this in their names")
    only = parser.parse_args().only
    print(hardware(), "\n")
    print("| job | block | planned MiB | measured MiB | ratio | planned CPU s | measured CPU s |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for name, (job, shape, chunks) in CASES.items():
        if only not in name:
            continue
        with tempfile.TemporaryDirectory() as folder:
            write_noise(Path(folder, "in.zarr"), shape, chunks)
            plan, peak, seconds = measure(job, Path(folder))
        planned = plan.worker_memory / 2**20
        ratios.append(peak / planned)
        print(
            f"| {name} | {'×'.join(map(str, plan.block))} | {planned:.0f} | {peak:.0f} "
            f"| {ratios[-1]:.2f} | {3600 * plan.core_hours:.1f} | {seconds:.1f} |",
            flush=True,
        )
    if not all(0.5 < ratio < 1 for ratio in ratios):
        sys.exit("A peak is not between half of the plan's figure and all of it.")


if __name__ == "__main__":
    main()
