"""Peak memory of `segment` on a volume, and on one eight times larger, at the same block shape.

Each run has a new driver and new workers. The figures are Linux's own
high-water marks of resident memory, so no brief peak is missed.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import sepdask as sd
from benchmarks.common import hardware
from benchmarks.volumes import logistic_model, write_noisy_volume
from sepdask.engine.cluster import connect

BLOCK = (256, 256, 256)
WORKERS, LIMIT = 2, "1GiB"


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def measure(source: Path, out: Path) -> tuple[float, float, float]:
    """The peak MiB of the largest worker and of the driver with its scheduler; and the rate."""
    with connect(workers=WORKERS, memory=LIMIT) as client:
        processes = client.run(os.getpid)
        report = sd.segment(source, logistic_model(), out, block=BLOCK, shard=BLOCK, client=client)
        if client.run(os.getpid) != processes:
            raise SystemExit("A worker was restarted, so it went over its limit.")
        worker = max(map(peak_mib, processes.values()))
        return worker, peak_mib(os.getpid()), report.voxels_per_second


def run(shape: tuple[int, int, int]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.zarr")
        write_noisy_volume(source, shape)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            worker, driver, rate = fresh.submit(measure, source, Path(folder, "out")).result()
    print(
        f"{2 * np.prod(shape) / 2**30:5.2f} GiB {shape!s:20} worker {worker:4.0f} MiB, "
        f"driver {driver:4.0f} MiB, {rate / 1e6:.0f} Mvox/s"
    )
    return worker, driver


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=(512, 512, 1024), help="of the smaller volume"
    )
    shape = tuple(parser.parse_args().shape)
    print(hardware())
    print(f"{WORKERS} workers limited to {LIMIT} each, blocks of {BLOCK}")
    with tempfile.TemporaryDirectory() as folder:  # compiling would inflate the first peak
        sd.segment(np.ones((16, 16, 16), np.uint16), logistic_model(), Path(folder, "out"))
    small, large = run(shape), run(tuple(2 * n for n in shape))
    print(f"larger / smaller: worker {large[0] / small[0]:.2f}, driver {large[1] / small[1]:.2f}")


if __name__ == "__main__":
    main()
