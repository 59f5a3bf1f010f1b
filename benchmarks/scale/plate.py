"""A job file on a plate of small images, beside one on a single image of as many voxels."""

import argparse
import contextlib
import io
import math
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

import sepdask as sd
from benchmarks.common import hardware
from sepdask.cli import main as sepdask
from sepdask.jobs.demo.phantom import vessel_phantom

JOB = """version = 1
inputs = "{kind}/*.tif"
min_age = "0s"
[cluster]
{cluster}
[[steps]]
run = "segment"
model = "model.sepdask"
out = "out/{{name}}.ome.zarr"
"""


def run(folder, kind, workers):
    """Seconds by the clock, and of this process's CPU."""
    cluster = f"workers = {workers}" if workers else ""
    (job := folder / f"{kind}.toml").write_text(JOB.format(kind=kind, cluster=cluster))
    started = np.array([time.perf_counter(), time.process_time()])
    quiet = io.StringIO()
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        try:
            sepdask(["run", str(job)])
        except SystemExit as ending:
            assert not ending.code, quiet.getvalue()
    seconds = [time.perf_counter(), time.process_time()] - started
    shutil.rmtree(folder / "out")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wells", type=int, default=384)
    parser.add_argument("--side", type=int, default=2048, help="Of a well: a camera's frame.")
    parser.add_argument("--workers", type=int, default=0, help="Processes; by default threads.")
    options = parser.parse_args()
    wells, side = options.wells, options.side
    volume, truth = vessel_phantom((16, 256, 256), seed=1)
    field = np.block([list(row) for row in volume.reshape(4, 4, 256, 256)])
    field = np.tile(field, (math.ceil(side / 1024),) * 2)[:side, :side]
    rows = max(n for n in range(1, math.isqrt(wells) + 1) if wells % n == 0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = sd.train(volume, truth, per_slice=True, steps=100)
        model.save(folder / "model.sepdask")
        images = {f"plate/{n}.tif": field for n in range(wells)} | {"warm/0.tif": field}
        images["large/0.tif"] = np.tile(field, (rows, wells // rows))
        for path, image in images.items():
            (folder / path).parent.mkdir(exist_ok=True)
            tifffile.imwrite(folder / path, image, tile=(512, 512))
        del images, image
        _, plate, large = (
            run(folder, kind, options.workers) for kind in ("warm", "plate", "large")
        )
    print(hardware())
    print(f"{wells} images of {side}²: {plate[0]:.1f} s. One large image: {large[0]:.1f} s")
    print(f"The plate has {large[0] / plate[0]:.0%} of the large image's voxels a second.")
    if not options.workers:
        print(f"By CPU time: {plate[1]:.1f} s and {large[1]:.1f} s, so {large[1] / plate[1]:.0%}.")


if __name__ == "__main__":
    main()
