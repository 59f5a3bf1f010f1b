"""The dry run of a 10,000³ uint16 store that has only metadata, from the command line.

Time and peak memory are those of the whole new process, with its imports.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import sepdask as sd
from benchmarks.common import hardware
from benchmarks.volumes import LAYOUTS, LZ4, logistic_model

CUBE = (10_000,) * 3
STORES = {name: (CUBE, layout) for name, layout in LAYOUTS.items()} | {
    "whole 8192² planes": ((10_000, 8192, 8192), {"chunks": (1, 8192, 8192)})
}


def dry_run(source: Path, model: Path, out: Path) -> tuple[dict, float, float]:
    """The plan, the seconds and the peak MB."""
    command = [sys.executable, "-m", "sepdask", "segment", source, "--model", model, "--out", out]
    started = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--memory", "4GiB", "--dry-run", "--json"], stdout=subprocess.PIPE
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status or out.exists():
        sys.exit("The dry run failed, or wrote something.")
    return json.loads(printed), time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    print(hardware(), "\n")
    print("| input | seconds | peak MB | output files | stages | block | decoded | core-hours |")
    print("|---|---|---|---|---|---|---|---|")
    advice = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        logistic_model().save(folder / "model")
        # Fills numba's cache, as any earlier job would have.
        sd.segment(np.arange(4096, dtype="u2").reshape(16, 16, 16), folder / "model", folder / "w")
        for number, (name, (shape, layout)) in enumerate(STORES.items()):
            source = folder / f"{number}.zarr"
            zarr.create_array(source, shape=shape, dtype="uint16", compressors=LZ4, **layout)
            plan, seconds, peak = dry_run(source, folder / "model", folder / "out")
            print(
                f"| {name} | {seconds:.1f} | {peak:.0f} | {plan['output_files']:,} "
                f"| {len(plan['blocks'])} | {'×'.join(map(str, plan['block']))} "
                f"| {plan['decode_overhead']:.2f} | {plan['core_hours']:.1f} |"
            )
            advice += [f"{name}: {line}" for line in plan["advice"] if "convert" in line]
    print("", *advice, sep="\n")


if __name__ == "__main__":
    main()
