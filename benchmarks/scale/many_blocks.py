"""The engine's own cost: a job of many tiny blocks, against one of a tenth as many.

Each block is one task, and one synced shard with its entry in the record. Each job has a new
driver, which also holds the scheduler. Memory is Linux's own high-water mark.
The workers have many threads, so that the scheduler has as many tasks in hand as on a cluster.
Dask's logs are as short as on the clusters that sepdask starts.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask
import numpy as np
import zarr
from distributed import Client, LocalCluster

import sepdask as sd
from benchmarks.common import hardware, random_model
from benchmarks.speed.memory import peak_mib
from sepdask.cluster.local import SHORT_LOGS

SIDE, ACROSS, WORKERS = 4, 100, 2
ALLOWED_MIB = 50


def measure(blocks: int, threads: int, folder: Path) -> tuple[float, float, float]:
    """The driver's peak MiB, the blocks a second, and the driver's CPU seconds for each."""
    model = random_model((3, 3), 2)
    shape = (blocks // ACROSS * SIDE, ACROSS * SIDE)
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    zarr.create_array(folder / "in.zarr", data=values, chunks=(64, 64), compressors=None)
    sizes = {"n_workers": WORKERS, "threads_per_worker": threads // WORKERS, "memory_limit": 0}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        dask.config.set({"distributed.worker.profile.enabled": False} | SHORT_LOGS),
        LocalCluster(**sizes, **local, scheduler_kwargs={"dashboard": False}) as cluster,
        Client(cluster) as client,
    ):
        options = {"block": SIDE, "probabilities": "none", "client": client}
        sd.segment(values[: 4 * SIDE, : 4 * SIDE], model, folder / "warm", **options)
        before = time.process_time()
        report = sd.segment(folder / "in.zarr", model, folder / "out", **options)
        cpu = time.process_time() - before
    if report.blocks < blocks or report.blocks_skipped or not report.complete:
        raise SystemExit(f"The job was not the one intended: {report}")
    return peak_mib(os.getpid()), report.blocks / report.seconds, cpu / report.blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=100_000, help="in the larger job")
    parser.add_argument("--threads", type=int, default=32, help="of all the workers")
    parser.add_argument("--scratch", help="where to write; the temporary folder by default")
    arguments = parser.parse_args()
    print(f"{hardware()}; {arguments.threads} worker threads, blocks of {SIDE} × {SIDE}\n")
    print("| blocks | driver and scheduler, peak MiB | blocks a second | their CPU ms a block |")
    print("|---|---|---|---|")
    peaks = []
    for blocks in (arguments.blocks // 10, arguments.blocks):
        with (
            tempfile.TemporaryDirectory(dir=arguments.scratch) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            peak, rate, cpu = fresh.submit(
                measure, blocks, arguments.threads, Path(folder)
            ).result()
        print(f"| {blocks:,} | {peak:.0f} | {rate:.0f} | {1e3 * cpu:.2f} |", flush=True)
        peaks.append(peak)
    print(f"\nGrowth: {peaks[1] - peaks[0]:.1f} MiB (allowed: {ALLOWED_MIB}).")
    print(
        f"A driver with its scheduler, half busy on one core, hands out {0.5 / cpu:.0f} blocks a "
        "second. It feeds that many cores for each second that a block takes."
    )


if __name__ == "__main__":
    main()
