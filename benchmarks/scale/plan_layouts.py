"""The speed of `segment` on one volume stored in three ways, with 4 GiB a worker.

A volume that is quick to run has few inner faces, where halos cost most. So the last column
adds the measured cost of the further decoding that the plan for 10,000³ would need.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import sepdask as sd
from benchmarks.common import hardware
from benchmarks.volumes import LAYOUTS, LZ4, logistic_model, write_noisy_volume
from sepdask.cluster.connect import connect
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image

WORKERS = 2


def decode_seconds(source: Path) -> float:
    """For each voxel, on one core."""
    image = as_image(source)
    box = Region.whole(tuple(map(min, image.spatial_shape, (256, 1024, 1024))))
    started = time.perf_counter()
    image.read(box)
    return (time.perf_counter() - started) / box.size


def measure(client, folder: Path, shape, layout) -> tuple[sd.Plan, float, sd.Plan, float]:
    """The plan and voxels a second for ``shape``; then the same, projected, for 10,000³."""
    source, large, model = folder / "in.zarr", folder / "large.zarr", logistic_model()
    write_noisy_volume(source, shape, layout)
    zarr.create_array(large, shape=(10_000,) * 3, dtype="uint16", compressors=LZ4, **layout)
    plan, large_plan = (
        sd.segment(path, model, folder / "out", client=client, dry_run=True)
        for path in (source, large)
    )
    report = sd.segment(source, model, folder / "out", client=client)
    rate = math.prod(shape) / report.seconds
    further = (large_plan.decode_overhead - plan.decode_overhead) * decode_seconds(source)
    return plan, rate, large_plan, 1 / (1 / rate + further / WORKERS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(512, 1024, 1024))
    shape = tuple(parser.parse_args().shape)
    print(f"{hardware()}\n{shape} uint16, {WORKERS} workers\n")
    print("| input | block | decoded | Mvox/s | at 10,000³: decoded | projected Mvox/s |")
    print("|---|---|---|---|---|---|")
    rates = []
    with connect(workers=WORKERS, memory="4GiB") as client:
        with tempfile.TemporaryDirectory() as folder:  # so that every worker loads its kernels
            noise = np.random.default_rng(0).integers(0, 999, (128,) * 3, np.uint16)
            sd.segment(noise, logistic_model(), Path(folder, "out"), block=64, client=client)
        for name, layout in LAYOUTS.items():
            with tempfile.TemporaryDirectory() as folder:
                plan, rate, large, projected = measure(client, Path(folder), shape, layout)
            rates.append((rate, projected))
            print(
                f"| {name} | {'×'.join(map(str, plan.block))} | {plan.decode_overhead:.2f} "
                f"| {rate / 1e6:.0f} | {large.decode_overhead:.2f} | {projected / 1e6:.0f} |",
                flush=True,
            )
    measured, projected = np.min(rates, axis=0) / np.max(rates, axis=0)
    print(f"\nslowest / fastest: {measured:.2f} measured, {projected:.2f} projected")


if __name__ == "__main__":
    main()
