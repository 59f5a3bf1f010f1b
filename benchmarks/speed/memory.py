"""Time and peak memory of `segment` as the volume grows, at the same block shape.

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
from sepdask.cluster.connect import connect

BLOCK = (256, 256, 256)
WORKERS, LIMIT = 2, "1GiB"


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def measure(source: Path, out: Path) -> tuple[float, float, float]:
    """The peak MiB of the largest worker and of the driver with its scheduler; and seconds."""
    with connect(workers=WORKERS, memory=LIMIT) as client:
        processes = client.run(os.getpid)
        report = sd.segment(source, logistic_model(), out, block=BLOCK, shard=BLOCK, client=client)
        if client.run(os.getpid) != processes:
            raise SystemExit("A worker was restarted, so it went over its limit.")
        worker = max(map(peak_mib, processes.values()))
        return worker, peak_mib(os.getpid()), report.seconds


def run(shape: tuple[int, int, int]) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.zarr")
        write_noisy_volume(source, shape)
        os.sync()  # or the job would wait behind the writing of its input
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return fresh.submit(measure, source, Path(folder, "out")).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, nargs="+", default=(1, 2, 5, 10))
    sizes = parser.parse_args().gib
    print(hardware())
    print(f"{WORKERS} workers limited to {LIMIT} each, blocks of {BLOCK}\n")
    with tempfile.TemporaryDirectory() as folder:  # compiling would inflate the first peak
        sd.segment(np.ones((16, 16, 16), np.uint16), logistic_model(), Path(folder, "out"))
    print("| GiB | seconds a GiB | worker, MiB | driver, MiB |\n|---|---|---|---|")
    rows = []
    for gib in sizes:
        worker, driver, seconds = run((512 * gib, 1024, 1024))
        rows.append((seconds / gib, worker, driver))
        print("| {} | {:.1f} | {:.0f} | {:.0f} |".format(gib, *rows[-1]), flush=True)
    print("| last / first | {:.2f} | {:.2f} | {:.2f} |".format(*np.divide(rows[-1], rows[0])))


if __name__ == "__main__":
    main()
