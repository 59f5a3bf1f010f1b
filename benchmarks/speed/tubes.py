"""`measure_tubes`, from a stored mask to a branch table: beside peers, and with more volume."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import sepdask as sd
from benchmarks.common import hardware, timed
from benchmarks.phantoms import vessels
from benchmarks.speed.memory import peak_mib
from benchmarks.speed.objects import write_tiled
from sepdask.cluster.connect import connect


def by_sepdask(source, folder):
    report = sd.measure_tubes(source, folder / "out", branches=folder / "ours.csv")
    return report.counts["branches"], report.total.length


def by_skan(source, folder):
    import skan
    from skimage.morphology import skeletonize

    table = skan.summarize(skan.Skeleton(skeletonize(zarr.open(source)[...])), separator="_")
    table.to_csv(folder / "skan.csv")
    return len(table), table["branch_distance"].sum()


def by_kimimaro(source, folder):
    """Trees only, and no table."""
    import kimimaro

    trees = kimimaro.skeletonize(
        zarr.open(source)[...],
        teasar_params={"scale": 1.5, "const": 10, "pdrf_scale": 100000, "pdrf_exponent": 4},
        dust_threshold=0,
        fix_branching=False,
        progress=False,
    ).values()
    return sum(len(t.branches()) + len(t.terminals()) for t in trees), sum(
        t.cable_length() for t in trees
    )


def beside(peer, folder, side):
    """Each runs on a small volume first, so that no time includes imports or compilation."""
    small, source = (
        write_tiled(folder / f"mask{n}", vessels((n,) * 3), (n,) * 3) for n in (96, side)
    )
    print(f"{side}³, of which {zarr.open(source)[...].mean():.1%} is vessels")
    ours = None
    for run in (by_sepdask, peer):
        run(small, Path(tempfile.mkdtemp(dir=folder)))
        results = []
        for _ in range(3 if run is by_sepdask else 1):
            before = time.process_time()
            found, seconds = timed(lambda run=run: run(source, Path(tempfile.mkdtemp(dir=folder))))
            results.append((seconds, time.process_time() - before))
        seconds, cpu = sorted(results)[len(results) // 2]
        ours = ours or seconds
        print(
            f"  {run.__name__[3:]:10}{seconds:7.2f} s{seconds / ours:6.1f}×{cpu:7.2f} s of CPU"
            f"{found[0]:8,} branches, of length {found[1]:,.0f}"
        )


def more_volume(folder, side):
    """Each size has its own driver, so that their peaks are apart."""
    tile = vessels((256, side, side))
    for depth in (512, 5120):
        source = write_tiled(folder / f"deep{depth}", tile, (depth, side, side))
        code = f"from benchmarks.speed.tubes import peaks; peaks({str(source)!r})"
        subprocess.run([sys.executable, "-c", code], check=True)


def peaks(source):
    with connect(workers=2, memory="1GiB") as client:
        options = {"client": client, "block": 256, "overwrite": True}
        files = {"branches": f"{source}.csv", "graph": f"{source}.swc"}
        sd.measure_tubes(vessels((64,) * 3), f"{source}.out", **options, **files)
        before = peak_mib(os.getpid())
        report = sd.measure_tubes(source, f"{source}.out", **options, **files)
        worker = max(map(peak_mib, client.run(os.getpid).values()))
    print(
        f"{np.prod(zarr.open(source).shape):14,} voxels, {report.counts['branches']:7,} branches: "
        f"a worker peaks at {worker:.0f} MiB, and the driver grows from {before:.0f} to "
        f"{peak_mib(os.getpid()):.0f} MiB"
    )


if __name__ == "__main__":
    parts = {
        "skan": lambda *given: beside(by_skan, *given),
        "kimimaro": lambda *given: beside(by_kimimaro, *given),
        "volume": more_volume,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--side", type=int, default=512, help="a multiple of 64")
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), arguments.side)
