"""Break jobs and their outputs, and check that each ends bit for bit as a clean one does.

python -m benchmarks.faults --faults 100
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import tifffile

import sepdask as sd
from benchmarks.common import hardware, random_model
from benchmarks.faults import damage as fault_damage
from benchmarks.faults.rig import FOR_EVER, Child, Cluster, Disk, enter_mount_namespace
from sepdask.errors import JobError

RUNNING = (
    "driver killed",
    "worker killed",
    "disk full",
    "write error passing",
    "write error lasting",
)
KINDS = (*RUNNING, *fault_damage.KINDS)
_SHAPE, _LEVELS = (127, 1100), 3
_CHUNKS, _TILING = {"0.5": 32, "0.4": 64}, {"shard": 64, "block": (64, 128)}
_DAMAGES_AN_OUTPUT = 4


def make_jobs(folder, version):
    """Each is a function of the output and the cluster. Their left edges give shards of zeros."""
    rng = np.random.default_rng(0)
    image = rng.integers(20, 80, _SHAPE, np.uint8)
    image[:, :300] = 0
    paths = folder / "image.tif", folder / "mask.tif"
    for path, values in zip(paths, (image, np.sign(image)), strict=True):
        tifffile.imwrite(path, values)
    model = random_model((5, 5), 4, offset=50, scale=0.05)
    atoms = rng.standard_normal((24, 4, 4))
    dictionary = sd.Dictionary(atoms / np.linalg.norm(atoms, axis=(1, 2), keepdims=True))
    common = {"mask": paths[1], "ome_version": version, "chunk": _CHUNKS[version], **_TILING}
    denoising = {"sigma": 12, "dictionary": dictionary, "stride": 3, **common}
    return {
        "segment": lambda out, **where: sd.segment(paths[0], model, out, **common, **where),
        "denoise": lambda out, **where: sd.denoise(paths[0], out=out, **denoising, **where),
    }


def contents(out):
    return {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}


def entries(out):
    return sum(1 for _ in out.glob("sepdask/*/*.0"))


class Campaign:
    def __init__(self, faults, seed, scratch, disk, version):
        self.rng, self.disk = random.Random(seed), disk
        kinds = list(itertools.islice(itertools.cycle(KINDS), faults))
        self.rng.shuffle(kinds)
        self.running = [kind for kind in kinds if kind in RUNNING]
        self.stored = [kind for kind in kinds if kind not in RUNNING]
        self.table, self.levels, self.failures = defaultdict(Counter), defaultdict(Counter), []
        self.outputs = self.missed = 0
        self.jobs, self.clean = make_jobs(scratch, version), {}
        # In this process, so that those forked from it have every kernel loaded.
        for name, job in self.jobs.items():
            job(scratch / f"{name}.zarr")
            self.clean[name] = contents(scratch / f"{name}.zarr")
        self.shards = entries(scratch / "segment.zarr")
        self.cluster = Cluster(scratch)

    def run(self):
        for name in itertools.cycle(self.jobs):
            if not (self.running or self.stored):
                return
            if self.outputs > 20 + 4 * sum(row["struck"] for row in self.table.values()):
                sys.exit(f"These faults never strike: {self.running + self.stored}")
            self.outputs += 1
            out = self.disk.path / f"{self.outputs}.zarr"
            self.interrupt(name, out)
            self.damage(name, out)
            shutil.rmtree(out, ignore_errors=True)

    def expect(self, holds, what):
        if not holds:
            self.failures.append(f"Output {self.outputs}: {what}")
        return bool(holds)

    def start(self, name, out, *, on_cluster=None):
        """Off the cluster, the driver has its own threads, whose writes a kill cuts short."""
        on_cluster = self.rng.random() < 0.5 if on_cluster is None else on_cluster
        where = {"scheduler": self.cluster.address} if on_cluster else {}
        return Child(lambda _: self.jobs[name](out, **where))

    def verify(self, out, **options):
        found = Child(lambda _: sd.verify(out, scheduler=self.cluster.address, **options)).result()
        if isinstance(found, Exception):
            raise found
        return found

    def finish(self, name, out, kinds):
        """Rerun the job, and credit ``kinds`` if every file is then as in the clean output."""
        result = self.start(name, out).result()
        self.expect(not isinstance(result, Exception), f"after {kinds}, a rerun gave {result!r}")
        found, clean = contents(out), self.clean[name]
        differing = sorted(key for key in found | clean if found.get(key) != clean.get(key))
        equal = self.expect(not differing, f"after {kinds}, these differ: {differing[:5]}")
        self.expect(self.verify(out).ok, f"after {kinds}, verify does not pass the output")
        for kind in kinds:
            self.table[kind]["equal"] += equal

    def interrupt(self, name, out):
        """Strike one run after another, for as long as the output has work left."""
        struck = []
        while self.running and entries(out) < self.shards - 8:
            if self.strike(name, out, self.running[-1]):
                struck.append(self.running.pop())
                self.table[struck[-1]]["struck"] += 1
                found = self.verify(out)
                self.expect(not found.damage, f"{struck[-1]} left damage: {found.damage}")
                self.expect(not found.ok or entries(out) == self.shards, "verify passed too soon")
            else:
                self.missed += 1
        self.finish(name, out, struck)

    def strike(self, name, out, kind):
        """Whether the fault met the job after it had written a shard, and before its last."""
        moment = self.rng.randrange(entries(out) + 1, self.shards - 1)
        driver = self.start(name, out, on_cluster=True if kind == "worker killed" else None)
        driver.wait_until(lambda: entries(out) >= moment)
        time.sleep(self.rng.uniform(0, 0.003))
        if kind == "driver killed":
            return driver.kill() and entries(out) < self.shards
        if kind == "worker killed":
            self.cluster.kill_worker(self.rng.randrange(2))
            struck = entries(out) < self.shards
            self.cluster.replace_worker()
            result = driver.result()
        elif kind == "write error passing":
            with self.disk.failing(self.rng.randint(1, 3)):
                result, struck = driver.result(), self.disk.errors_raised > 0
        else:
            with self.disk.full() if kind == "disk full" else self.disk.failing(FOR_EVER):
                result = driver.result()
            if struck := isinstance(result, Exception):
                cause = "No space left" if kind == "disk full" else "Input/output error"
                named = isinstance(result, JobError) and cause in str(result)
                self.expect(named, f"{kind} gave {result!r}")
            return struck
        self.expect(not isinstance(result, Exception), f"{kind} ended the job: {result!r}")
        return struck

    def damage(self, name, out):
        done = {}
        for kind in self.stored[-_DAMAGES_AN_OUTPUT:]:
            level = (self.table[kind]["struck"] + KINDS.index(kind)) % _LEVELS
            if key := fault_damage.damage(out, self.clean[name], kind, level, self.rng, done):
                done[key] = kind
                self.stored.remove(kind)
                self.table[kind]["struck"] += 1
                self.levels[kind][fault_damage.level_of(key)] += 1
        if not done:
            return
        found = self.verify(out, repair=True)
        self.expect(found.damage.keys() == done.keys(), f"{done} was found as {found.damage}")
        for key, kind in done.items():
            self.table[kind]["found"] += key in found.damage
        self.expect(found.shards_dropped <= _LEVELS * len(done), "the repair dropped too much")
        self.finish(name, out, list(done.values()))

    def lines(self):
        yield "| fault | struck | pyramid levels | found by `verify` | final output equal |"
        yield "|---|---:|---|---:|---:|"
        for kind in filter(self.table.__contains__, KINDS):
            row = self.table[kind]
            levels = ", ".join(str(n) for n in range(_LEVELS) if self.levels[kind][n])
            found = "" if kind in RUNNING else row["found"]
            yield f"| {kind} | {row['struck']} | {levels} | {found} | {row['equal']} |"
        total = sum(self.table.values(), Counter())
        damages = sum(sum(levels.values()) for levels in self.levels.values())
        yield f"| all | {total['struck']} | | {total['found']} of {damages} | {total['equal']} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=len(KINDS), help="by default, each kind once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ome-version", choices=list(_CHUNKS), default="0.5")
    arguments = parser.parse_args()
    enter_mount_namespace(tempfile.gettempdir())
    warnings.simplefilter("ignore", sd.SepdaskWarning)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, closing(Disk(Path(scratch, "disk"))) as disk:
        campaign = Campaign(
            arguments.faults, arguments.seed, Path(scratch), disk, arguments.ome_version
        )
        with closing(campaign.cluster):
            campaign.run()
    print(*campaign.lines(), sep="\n")
    print(
        f"\nSeed {arguments.seed}: {campaign.outputs} outputs of {campaign.shards} shards, in "
        f"{time.perf_counter() - started:.0f} s. {campaign.missed} faults came too late, and were "
        f"tried again. The full disk was {'a real tmpfs' if disk.is_real else 'injected ENOSPC'}."
        f"\n{hardware()}"
    )
    sys.exit("\n".join(campaign.failures) or None)


if __name__ == "__main__":
    main()
