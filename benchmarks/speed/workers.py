"""`segment` from zarr to zarr, on two single-threaded worker processes against one.

Both clusters are started and have run the job before it is timed, so starting Python and loading
kernels are not counted; the first job on each, which does count them, is shown apart. The rest is:
planning, creating the output, every pyramid level, syncing, and the driver and its scheduler, which
share the machine with the workers. The clusters take turns, and the ratio is of the median times.
"""

import argparse
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import zarr

import sepdask as sd
from benchmarks.common import hardware, timed
from benchmarks.volumes import logistic_model, write_noisy_volume
from sepdask.cluster.connect import connect

COUNTS, TARGET = (1, 2), 1.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=256, help="planes of 1024 × 1024")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scratch", help="where to write; the temporary folder by default")
    arguments = parser.parse_args()
    shape, model = (arguments.depth, 1024, 1024), logistic_model()
    with ExitStack() as opened:
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory(dir=arguments.scratch)))
        write_noisy_volume(folder / "in.zarr", shape)

        def run(count):
            """The seconds of one job, and the driver's CPU seconds."""
            out = folder / f"out{count}"
            shutil.rmtree(out, ignore_errors=True)
            before, started = time.process_time(), time.perf_counter()
            report = sd.segment(folder / "in.zarr", model, out, client=clients[count])
            if report.blocks_skipped or report.voxels != np.prod(shape):
                raise SystemExit(f"The job was not the one intended: {report}")
            return time.perf_counter() - started, time.process_time() - before

        corner = zarr.open_array(folder / "in.zarr", mode="r")[:16, :64, :64]
        sd.segment(corner, model, folder / "compiled")
        clients, cold = {}, {}
        for count in COUNTS:
            clients[count], start = timed(lambda n=count: opened.enter_context(connect(workers=n)))
            cold[count] = start + run(count)[0]
        rounds = [[run(count) for count in COUNTS] for _ in range(arguments.rounds)]
        one, two = (zarr.open_array(folder / f"out{count}/0") for count in COUNTS)
        if not all(
            np.array_equal(one[:, z : z + 64], two[:, z : z + 64]) for z in range(0, shape[0], 64)
        ):
            raise SystemExit("The results differ.")
    seconds, driver = np.median(rounds, axis=0).T
    print(f"{hardware()}; {' × '.join(map(str, shape))} uint16, median of {arguments.rounds}\n")
    print("| workers | seconds | Mvoxels/s | the driver's CPU seconds | seconds with start-up |")
    print("|---|---|---|---|---|")
    for count, taken, cpu in zip(COUNTS, seconds, driver, strict=True):
        rate = np.prod(shape) / taken / 1e6
        print(f"| {count} | {taken:.2f} | {rate:.0f} | {cpu:.2f} | {cold[count]:.2f} |")
    print(
        f"\nTwo workers against one: {seconds[0] / seconds[1]:.2f} times (wanted: {TARGET}), "
        f"or {cold[1] / cold[2]:.2f} with start-up."
    )


if __name__ == "__main__":
    main()
