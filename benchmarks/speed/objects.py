"""`label_objects`, zarr to zarr: beside its peers, and with ten times the objects and volume."""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import scipy.ndimage as ndi
import zarr

import sepdask as sd
from benchmarks.common import hardware, timed, times_in_turn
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
    field = ndi.gaussian_filter(noise, 2.5, mode="wrap")
    return field > np.quantile(field, 0.9)


def nuclei(shape=(128, 256, 256)):
    """Balls with radii of 5 to 8, a fifth of the voxels, many of which touch. And their number."""
    rng, mask, count = np.random.default_rng(0), np.zeros(shape, bool), 0
    away = np.linalg.norm(np.indices((17, 17, 17)) - 8, axis=0)
    for cell in np.ndindex(*np.floor_divide(shape, 16)):
        if rng.random() < 0.75:
            corner = 16 * np.array(cell) + rng.integers(-3, 4, 3)
            box = np.ix_(*((np.arange(17) + at) % n for at, n in zip(corner, shape, strict=True)))
            mask[box] |= away <= rng.uniform(5, 8)
            count += 1
    return mask, count


def by_dask_image(source, out):
    from dask_image.ndmeasure import label

    labels, _ = label(da.from_zarr(source, chunks=256))
    target = zarr.create_array(
        out, shape=labels.shape, dtype=labels.dtype, chunks=CHUNK, compressors=LZ4, overwrite=True
    )
    da.store(labels, target, lock=False)


def by_cc3d(source, out):
    import cc3d
    import tensorstore as ts

    mask = ts.open({"driver": "zarr3", "kvstore": f"file://{source}"}).result().read().result()
    labels = cc3d.connected_components(mask, connectivity=6, out_dtype=np.uint32)
    zarr.create_array(
        out, shape=mask.shape, dtype="u4", chunks=CHUNK, compressors=LZ4, overwrite=True
    )
    ts.open({"driver": "zarr3", "kvstore": f"file://{out}"}).result().write(labels).result()


def by_watershed(mask):
    """The usual recipe, with a maximum filter for the seeds as that is the quickest."""
    from skimage.segmentation import watershed

    distance = ndi.distance_transform_edt(mask)
    seeds, _ = ndi.label((ndi.maximum_filter(distance, 7) == distance) & mask, np.ones((3, 3, 3)))
    return watershed(-distance, seeds, mask=mask)


def components(folder, peer=by_cc3d, name="tensorstore and connected-components-3d, in memory"):
    source = write_tiled(folder / "blobs", blobs(), (SIDE,) * 3)
    runs = {"sepdask": partial(sd.label_objects, source, folder / "ours", overwrite=True)}
    runs[name] = partial(peer, source, folder / "peer")
    count = runs["sepdask"]().objects
    seconds = times_in_turn(runs, 3 if peer is by_cc3d else 1)
    ours, theirs = (
        zarr.open(folder / each)[200:232].astype(np.int64) for each in ("ours/0", "peer")
    )
    if not len(np.unique(ours << 32 | theirs)) == len(np.unique(ours)) == len(np.unique(theirs)):
        raise SystemExit("The partitions differ.")
    print(f"Components of {SIDE}³ with {count:,} objects")
    for label, times in seconds.items():
        print(f"  {label:52}{times.min():6.2f} s{times.min() / seconds['sepdask'].min():6.1f}×")


def splitting(folder):
    tile, count = nuclei()
    source = write_tiled(folder / "nuclei", tile, (256, SIDE, SIDE))
    run = partial(sd.label_objects, source, folder / "ours", split="shape", overwrite=True)
    found, ours = run().objects, times_in_turn({"sepdask": run}, 2)["sepdask"].min()
    labels, theirs = timed(partial(by_watershed, zarr.open(source)[...] != 0))
    print(f"Splitting 256×{SIDE}×{SIDE} with {8 * count:,} balls, some cut by the edges")
    print(f"  sepdask, zarr to zarr: {ours:.2f} s, {found:,} objects")
    print(f"  SciPy and scikit-image, in memory: {theirs:.2f} s, {labels.max():,} objects")
    print(f"  {theirs / ours:.1f} times as fast")


def split_on_workers(source, out):
    """Objects, seconds, and a worker's peak and planned MiB."""
    with connect(workers=2, memory="1GiB") as client:
        shapes = {"block": (128, 256, 256), "shard": (128, 256, 256)}
        run = partial(sd.label_objects, source, out, split="shape", client=client, **shapes)
        run(region=":125,:256,:512")  # which loads the kernels
        report, seconds = timed(partial(run, overwrite=True))
        peak = max(map(peak_mib, client.run(os.getpid).values()))
        return report.objects, seconds, peak, run(dry_run=True).worker_memory / 2**20


def scaling(folder):
    """Small crosses on a lattice that the shards cut, with new workers for each size."""
    tile = np.zeros((125, 5, 5), bool)
    tile[2::5, 2, 2] = True
    tile, rows = ndi.binary_dilation(tile), []
    for depth in (125, 1250):
        source = write_tiled(folder / f"deep{depth}", tile, (depth, 1000, 1000))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            rows.append(fresh.submit(split_on_workers, source, folder / f"out{depth}").result())
        print(
            "{}×1000×1000, split into {:,} objects: {:.1f} s; a worker peaks at {:.0f} MiB, of "
            "{:.0f} planned".format(depth, *rows[-1])
        )
    print("Ratios: {1:.1f} in time, {2:.2f} in memory".format(*np.divide(rows[1], rows[0])))


if __name__ == "__main__":
    parts = {"components": components, "splitting": splitting, "scaling": scaling}
    parts["dask-image"] = partial(components, peer=by_dask_image, name="dask-image, blocks of 256³")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print(hardware())
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
