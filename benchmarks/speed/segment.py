"""`segment`, zarr to zarr, beside what its users run today, on the same store and cores.

sepdask's time includes starting its cluster, its pyramids, and syncing its files to disk. The
map_overlap peer writes probabilities and labels at full resolution only. The forest peer runs on
parts that are already in memory, without a halo, and writes nothing.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from dask.system import CPU_COUNT

import sepdask as sd
from benchmarks.common import hardware, spread, timed, times_in_turn
from benchmarks.peers.ilastik import ForestPeer
from benchmarks.peers.map_overlap import check_agreement, peer_segment
from benchmarks.speed.shares import seconds_by_part, without_computing
from benchmarks.volumes import (
    LZ4,
    SHARDED,
    ZSTD,
    logistic_model,
    mlp_model,
    vessels,
    write_noisy_volume,
)

_PART = 128


def forest_on_parts(forest, source):
    """A run of one part for each core, and its voxels."""
    part = zarr.open_array(source, mode="r")[:_PART, :_PART, :_PART]

    def run():
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(partial(forest.scores, threads=1), [part] * CPU_COUNT))

    return run, CPU_COUNT * part.size


def compare(folder, voxels, forest, rounds):
    """The slow peer runs once, between two halves of the other runs' rounds."""
    source, out = folder / "in.zarr", folder / "ours"
    segment = partial(sd.segment, source, out=out, overwrite=True)
    on_parts, part_voxels = forest_on_parts(forest, source)
    runs = {
        "mlp model": partial(segment, mlp_model()),
        "scikit-image + forest": on_parts,
        "only reading and writing": partial(without_computing, partial(segment, logistic_model())),
        "logistic model": partial(segment, logistic_model()),
    }
    before = times_in_turn(runs, rounds // 2)
    _, overlap = timed(partial(peer_segment, source, logistic_model(), folder / "peer", CPU_COUNT))
    os.sync()
    after = times_in_turn(runs, rounds - rounds // 2)
    seconds = {name: np.append(before[name], after[name]) for name in runs}
    seconds["scikit-image + forest"] *= voxels / part_voxels
    seconds["map_overlap"] = np.array([overlap])
    print("| | M voxels/s |\n|---|---|")
    for name, values in seconds.items():
        print(f"| {name} | {spread(voxels / values / 1e6, '.3g')} |")
    for slow, fast in [
        ("map_overlap", "logistic model"),
        ("scikit-image + forest", "mlp model"),
        ("logistic model", "only reading and writing"),
        ("mlp model", "only reading and writing"),
    ]:
        print(f"{slow} takes {spread(seconds[slow] / seconds[fast])} times as long as {fast}")
    print(check_agreement(out, folder / "peer"))

    logistic, mlp = (seconds_by_part(runs[n]) for n in ("logistic model", "mlp model"))
    # The kernel runs filters and layers as one. The logistic model's time there is the filters'.
    mlp["classify"] += mlp["filter"] - logistic["filter"]
    mlp["filter"] = logistic["filter"]
    for name, parts in {"logistic": logistic, "mlp": mlp}.items():
        shares = ", ".join(f"{part} {t / sum(parts.values()):.0%}" for part, t in parts.items())
        print(f"CPU time, {name} model: {shares}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="a multiple of 256")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    image, mask = vessels((64, 128, 128), seed=0)
    forest = ForestPeer.train([image], [mask])
    for codec in LZ4, ZSTD:
        print(f"\n{options.size}³ uint16 in blosc-{codec.cname.value}, 16 filters of 13³")
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            layout = SHARDED | {"compressors": codec}
            write_noisy_volume(folder / "in.zarr", (options.size,) * 3, layout)
            sd.segment(image, mlp_model(), folder / "ours")  # loads the kernels
            os.sync()
            compare(folder, options.size**3, forest, options.rounds)


if __name__ == "__main__":
    main()
