"""`label_objects`, zarr to zarr: beside dask-image, with more objects, and with more volume."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from scipy.ndimage import gaussian_filter

import sepdask as sd
from benchmarks.common import best_time, hardware, times_in_turn
from benchmarks.speed.memory import peak_mib
from benchmarks.volumes import CHUNK, LZ4
from sepdask.cluster.connect import connect

SIDE = 512


def write_tiled(path, tile, shape):
    array = zarr.create_array(path, shape=shape, dtype="u1", chunks=CHUNK, compressors=LZ4)
    slab = np.tile(tile, (1, shape[1] // tile.shape[1], shape[2] // tile.shape[2]))
    for start in range(0, shape[0], len(tile)):
        array[start : start + len(tile)] = slab
    return path


def blobs():
    """A tenth of the voxels, in winding objects that continue across the tile's edges."""
    noise = np.random.default_rng(0).standard_normal((128, 256, 256), np.float32)
    field = gaussian_filter(noise, 2.5, mode="wrap")
    return field > np.quantile(field, 0.9)


def by_dask_image(source, out, block):
    from dask_image.ndmeasure import label

    labels, _ = label(da.from_zarr(source, chunks=block))
    target = zarr.create_array(
        out, shape=labels.shape, dtype=labels.dtype, chunks=CHUNK, compressors=LZ4, overwrite=True
    )
    da.store(labels, target, lock=False)


def beside_dask_image(folder):
    source = write_tiled(folder / "blobs", blobs(), (SIDE,) * 3)
    runs = {"sepdask": partial(sd.label_objects, source, folder / "ours", overwrite=True)}
    for block in (256, SIDE):  # 128³ takes it ten times as long as 256³
        runs[f"dask-image, blocks of {block}³"] = partial(
            by_dask_image, source, folder / "peer", block
        )
    count = runs["sepdask"]().objects
    seconds = times_in_turn(runs, 2)
    ours, peer = (zarr.open(folder / name)[200:264].astype(np.int64) for name in ("ours/0", "peer"))
    if not len(np.unique(ours << 32 | peer)) == len(np.unique(ours)) == len(np.unique(peer)):
        raise SystemExit("The partitions differ.")
    print(f"{SIDE}³ with {count:,} objects")
    for name, times in seconds.items():
        print(f"  {name:30}{times.min():6.2f} s{times.min() / seconds['sepdask'].min():6.1f}×")


def more_objects(folder):
    """Single voxels, at random places of a lattice that keeps them apart."""
    for count in (10**5, 10**6, 10**7):
        tile = np.zeros((128, SIDE, SIDE), bool)
        tile[::2, ::2, ::2] = np.random.default_rng(0).random((64, 256, 256)) < count / 256**3
        source = write_tiled(folder / f"specks{count}", tile, (SIDE,) * 3)
        run = partial(sd.label_objects, source, folder / "out", overwrite=True)
        plain, tabled = best_time(run, 2), best_time(partial(run, table=folder / "t.parquet"), 1)
        print(f"{count:12,} objects: {plain:.2f} s, and {tabled:.2f} s with a Parquet table")


def more_volume(folder):
    for depth in (128, 1280):
        source = write_tiled(folder / f"deep{depth}", blobs(), (depth, 1024, 1024))
        with connect(workers=2, memory="1GiB") as client:
            shapes = {"block": (128, 256, 256), "shard": (128, 256, 256)}
            report = sd.label_objects(
                source, folder / "out", overwrite=True, client=client, **shapes
            )
            peak = max(map(peak_mib, client.run(os.getpid).values()))
            plan = sd.label_objects(source, folder / "out", dry_run=True, client=client, **shapes)
        print(
            f"{depth}×1024×1024, {report.objects:,} objects: {report.seconds:.1f} s; a worker "
            f"peaks at {peak:.0f} MiB, of {plan.worker_memory / 2**20:.0f} planned"
        )


if __name__ == "__main__":
    parts = {"peer": beside_dask_image, "objects": more_objects, "volume": more_volume}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print(hardware())
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
