"""`segment` of noisy vessels, zarr to zarr, beside what its users run today, on the same cores.

sepdask's time includes starting its cluster, its pyramids, and syncing its files to disk. The
map_overlap peer runs on a part, and writes no pyramids. The forest peer runs on parts that are
already in memory, without a halo, and writes nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tensorstore as ts
import zarr
from dask.system import CPU_COUNT

import sepdask as sd
from benchmarks.common import hardware, spread, timed, times_in_turn
from benchmarks.peers.ilastik import ForestPeer
from benchmarks.peers.map_overlap import check_agreement, peer_segment
from benchmarks.speed.shares import seconds_by_part
from benchmarks.vessel_store import (
    PATTERN,
    cached_model,
    cached_volume,
    link_repeats,
    training_pair,
    vessel_mask,
)

_FOREST_PART, _OVERLAP_PART = 128, (256, 512, 512)
_RELEASE = """
import sys, time, numpy as np, sepdask as sd
from pathlib import Path
pair, model, source, out = map(Path, sys.argv[1:])
if not model.exists():
    sd.train(*np.load(pair).values(), zero="background").save(model)
sd.segment(np.load(pair)["arr_0"][:16], model, out, overwrite=True)  # loads the kernels
started = time.perf_counter()
sd.segment(source, model, out, overwrite=True)
print(time.perf_counter() - started)
"""
RATIOS = [
    ("sepdask 0.1, default", "default"),
    ("default", "tensorstore copy"),
    ("nothing skipped", "default"),
    ("ilastik recipe", "nothing skipped"),
    ("map_overlap", "logistic"),
]


def copy(source, out):
    """With the same chunks, shards and codecs."""
    original = ts.open({"driver": "zarr3", "kvstore": f"file://{source}"}).result()
    spec = {"driver": "zarr3", "kvstore": f"file://{out}"}
    target = ts.open(spec, schema=original.schema, create=True, delete_existing=True).result()
    target.write(original).result()


def by_release(checkout, cache, source, out):
    """The seconds of the default model that the sepdask in ``checkout`` trains."""
    np.savez(pair := out.with_suffix(".npz"), *training_pair())
    command = [sys.executable, "-c", _RELEASE, pair, cache / "release.model", source, out]
    return float(subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, check=True).stdout)


def by_forest(source):
    """Seconds a voxel, with one part for each core."""
    image, mask = training_pair((64, 128, 128))
    forest = ForestPeer.train([image], [mask])
    part = zarr.open_array(source, mode="r")[(slice(_FOREST_PART),) * 3]
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        run = partial(pool.map, partial(forest.scores, threads=1), [part] * CPU_COUNT)
        return timed(lambda: list(run()))[1] / (CPU_COUNT * part.size)


def by_map_overlap(source, model, folder):
    """Seconds a voxel."""
    link_repeats(source, part := folder / "part.zarr", _OVERLAP_PART)
    _, seconds = timed(partial(peer_segment, part, sd.load(model), folder / "peer", CPU_COUNT))
    sd.segment(part, model, folder / "part.ome.zarr", renormalise=False)
    print(f"map_overlap: {check_agreement(folder / 'part.ome.zarr', folder / 'peer')}")
    return seconds / np.prod(_OVERLAP_PART)


def f1_of(out):
    found, truth = zarr.open(out / "labels/segmentation/0")[*map(slice, PATTERN)], vessel_mask()
    return 2 * np.count_nonzero(found * truth) / (np.count_nonzero(found) + truth.sum())


def compare(folder, cache, options):
    source, voxels = cached_volume(cache, options.size), options.size**3
    default, logistic = (cached_model(cache, name) for name in ("default", "logistic"))
    segment = partial(sd.segment, overwrite=True)
    jobs = {
        "default": partial(segment, model=default),
        "nothing skipped": partial(segment, model=default, skip_background=False),
        "logistic": partial(segment, model=logistic),
    }
    for name, job in jobs.items():
        job(training_pair()[0][:32], out=folder / name)  # loads the kernels
    runs = {name: partial(job, source, out=folder / name) for name, job in jobs.items()}
    runs["tensorstore copy"] = partial(copy, source, folder / "copy")
    seconds = times_in_turn(runs, options.rounds)
    os.sync()
    if options.release:
        release = by_release(options.release, cache, source, folder / "release")
        seconds["sepdask 0.1, default"] = np.array([release])
    seconds["map_overlap"] = np.array([voxels * by_map_overlap(source, logistic, folder)])
    seconds["ilastik recipe"] = np.array([voxels * by_forest(source)])
    print("| | M voxels/s | F1 |\n|---|---|---|")
    for name, values in seconds.items():
        out = folder / ("release" if "0.1" in name else name)
        f1 = f"{f1_of(out):.4f}" if out.exists() else ""
        print(f"| {name} | {spread(voxels / values / 1e6, '.3g')} | {f1} |")
    for slow, fast in RATIOS:
        if slow in seconds:
            print(f"{slow} takes {spread(seconds[slow] / seconds[fast])} times as long as {fast}")
    for name in "default", "logistic":
        parts = seconds_by_part(runs[name])
        shares = ", ".join(f"{part} {t / sum(parts.values()):.0%}" for part, t in parts.items())
        print(f"CPU time, {name}: {shares}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="a multiple of 256, from 512")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keep the volume and the models here")
    parser.add_argument("--release", type=Path, help="a checkout of sepdask 0.1, to compare with")
    options = parser.parse_args()
    print(hardware())
    # Beside the cache, as the part is made of hard links.
    with tempfile.TemporaryDirectory(dir=options.cache) as name:
        compare(Path(name).resolve(), Path(options.cache or name).resolve(), options)


if __name__ == "__main__":
    main()
