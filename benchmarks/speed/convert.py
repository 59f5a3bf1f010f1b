"""`convert` on stitched planes with one small worker, beside tifffile decoding them once.

Peak memory is Linux's own high-water mark of the worker.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import tifffile

import sepdask as sd
from benchmarks.common import hardware, timed
from benchmarks.speed.memory import peak_mib
from sepdask.cluster.connect import connect


def write_planes(folder, count, side, rows):
    folder.mkdir()
    tile = np.random.default_rng(0).poisson(100, (side, side // 8)).astype("uint16")
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "rowsperstrip": rows}
    tifffile.imwrite(first := folder / "0.tif", np.tile(tile, 8), **options)
    for z in range(1, count):
        os.link(first, folder / f"{z}.tif")


def measure(folder, out, memory):
    with connect(workers=1, memory=memory) as client:
        (pid,) = client.run(os.getpid).values()
        plan = sd.convert(folder, out, client=client, dry_run=True)
        seconds = sd.convert(folder, out, client=client).seconds
        return plan, seconds, peak_mib(pid)  # which fails if the worker was restarted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planes", type=int, default=8)
    parser.add_argument("--side", type=int, default=8192)
    parser.add_argument("--memory", default="1280MiB")
    given = parser.parse_args()
    print(hardware())
    print(f"{given.planes} planes of {given.side}², uint16, deflate; one worker, {given.memory}\n")
    print("| a plane is | stages | planned decodes | peak MiB | planned MiB | s | × decoding |")
    print("|---|---|---|---|---|---|---|")
    for name, rows in {"strips of 16 rows": 16, "one strip": given.side}.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder, out = Path(scratch, "in"), Path(scratch, "out")
            write_planes(folder, given.planes, given.side, rows)
            plane, decoding = timed(lambda f=folder: tifffile.imread(f / "0.tif", maxworkers=1))
            plan, seconds, peak = measure(folder, out, given.memory)
            if not np.array_equal(sd.open_image(out)[-1, -64:], plane[-64:]):
                raise SystemExit("The output differs from the input.")
        print(
            f"| {name} | {1 + ('staging' in plan.blocks)} | {plan.decode_overhead:.2f} "
            f"| {peak:.0f} | {plan.worker_memory / 2**20:.0f} | {seconds:.1f} "
            f"| {seconds / decoding / given.planes:.1f} |"
        )


if __name__ == "__main__":
    main()
