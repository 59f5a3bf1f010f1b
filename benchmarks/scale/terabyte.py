"""A real terabyte: `segment`, killed and resumed, then `verify`, checks, and `objects`.

The input is a zarr whose shards are hard links to those of 1024³ noisy vessels, so it is read from
the page cache. Each job is a command in a process of its own. If this is stopped, run it again:
it goes on where it was, and FOLDER/report.json keeps the figures. Linux only.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import sepdask as sd
from benchmarks.common import hardware
from benchmarks.scale.repeats import check_one_repeat, check_repeats
from benchmarks.vessel_store import MODELS, cached_model, cached_volume, link_repeats
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import take_inventory

_PERIOD = 1024
# The stage, and the share of its shards, at which `segment` is killed.
_KILLS = (("segment", 0.15), ("segment", 0.6), ("level1", 0.4))


class Report:
    """The figures so far, which are saved after each step."""

    def __init__(self, path: Path, settings: dict) -> None:
        self.path = path
        self.found = json.loads(path.read_text()) if path.exists() else {"settings": settings}
        if self.found["settings"] != settings:
            sys.exit(f"{path.parent} holds a run of {self.found['settings']}. Choose another.")

    def keep(self, name: str, value) -> None:
        self.found[name] = value
        (draft := self.path.with_suffix(".draft")).write_text(json.dumps(self.found, indent=1))
        draft.replace(self.path)
        print(f"{time.strftime('%X')} {name}: {value}", flush=True)

    def once(self, name: str, step) -> None:
        if name not in self.found:
            self.keep(name, step())

    def command(self, name: str, *arguments, kill_when=None) -> None:
        """Run `sepdask NAME` to its end, or until ``kill_when()``, and keep what it took."""
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "sepdask", name, *map(str, arguments)])
        ended = 0, 0, None
        try:
            while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
                if kill_when and kill_when():
                    break
                time.sleep(0.1)
        finally:
            if not ended[0]:
                os.kill(child.pid, signal.SIGKILL)
                ended = os.wait4(child.pid, 0)
            child.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
            run = {
                "status": child.returncode,
                "cpu": round(usage.ru_utime + usage.ru_stime, 1),
                "wall": round(time.perf_counter() - started, 1),
                "peak_mib": usage.ru_maxrss // 1024,
            }
            self.keep(f"{name} runs", [*self.found.get(f"{name} runs", []), run])
        if child.returncode != (-signal.SIGKILL if kill_when else 0):
            sys.exit(f"{name} ended with the status {child.returncode}.")

    def totals(self, name: str) -> dict:
        runs = self.found[f"{name} runs"]
        sums = {key: round(sum(run[key] for run in runs), 1) for key in ("cpu", "wall")}
        return sums | {"runs": len(runs), "peak_mib": max(run["peak_mib"] for run in runs)}


def shape_of(n_bytes: float) -> tuple[int, int, int]:
    """About a cube of uint16, of whole repeats along y and x."""
    side = _PERIOD * max(round((n_bytes / 2) ** (1 / 3) / _PERIOD), 1)
    return math.ceil(n_bytes / 2 / side**2), side, side


def has_done(out: Path, stage: str, share: float):
    """Return a test of whether the shard that far into a stage is recorded."""
    entries = {}

    def test() -> bool:
        if not entries and (inventory := out.exists() and take_inventory(OutputFolder.at(out))):
            entries.update({r.stage: r.key(int(share * len(r.shards))) for r in inventory.records})
        return bool(entries) and (out / entries[stage]).exists()

    return test


def files_of(out: Path) -> dict:
    sizes = [path.stat().st_size for path in out.rglob("*") if path.is_file()]
    return {"files": len(sizes), "bytes": sum(sizes)}


def planned(job, *arguments, **options) -> dict:
    plan = job(*arguments, dry_run=True, **options)
    return {
        "cpu": round(3600 * plan.core_hours, 1),
        "peak_mib": plan.worker_memory // 2**20,
        "files": plan.output_files,
        "block": plan.block,
        "shard": plan.shard,
    }


def segment(report: Report, source: Path, model: Path, out: Path, probabilities: str) -> None:
    options = {"probabilities": probabilities}
    report.once("segment plan", lambda: planned(sd.segment, source, model, out, **options))
    arguments = source, "--model", model, "--out", out, "--probabilities", probabilities

    def killed(stage: str, share: float) -> str:
        report.command("segment", *arguments, kill_when=has_done(out, stage, share))
        return "SIGKILL"

    for kill in _KILLS:
        report.once("kill at {1:.0%} of {0}".format(*kill), lambda kill=kill: killed(*kill))
    if "segment" not in report.found:
        report.command("segment", *arguments)
        report.keep("segment", report.totals("segment") | files_of(out))
    if "verify" not in report.found:
        report.command("verify", out)
        report.keep("verify", report.totals("verify"))
    report.once("equal repeats", lambda: check_repeats(out, _PERIOD))
    report.once("one repeat", lambda: check_one_repeat(source, model, out, _PERIOD))


def objects(report: Report, segmented: Path, out: Path, depth: int) -> None:
    options = {"region": f":{depth},:,:", "split": "none"}
    report.once("objects plan", lambda: planned(sd.label_objects, segmented, out, **options))
    if "objects" not in report.found:
        flags = [text for name, value in options.items() for text in (f"--{name}", value)]
        report.command("objects", segmented, "--out", out, *flags)
        done = sd.label_objects(segmented, out, **options)  # which only reads the totals
        if not sd.verify(out):
            sys.exit(f"{out} is damaged.")
        found = {"depth": depth, "objects": done.objects}
        report.keep("objects", report.totals("objects") | files_of(out) | found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the links, the outputs and the report")
    parser.add_argument("--cache", type=Path, help="for the vessels and models; on the same disk")
    parser.add_argument("--bytes", type=float, default=1e12, help="of input; at least 1.2e10")
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--probabilities", choices=("none", "uint8"), default="none")
    parser.add_argument("--objects", type=float, default=1, help="the share of the depth, or 0")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which ends the running job too
    folder, cache = options.folder, options.cache or options.folder
    folder.mkdir(parents=True, exist_ok=True)
    print(hardware(), f"with {len(os.sched_getaffinity(0))} cores to use")
    settings = {name: getattr(options, name) for name in ("bytes", "model", "probabilities")}
    report, shape = Report(folder / "report.json", settings), shape_of(options.bytes)
    source, out = folder / "in.zarr", folder / "segmented.ome.zarr"
    report.once("shape", lambda: link_repeats(cached_volume(cache), source, shape) or shape)
    segment(report, source, cached_model(cache, options.model), out, options.probabilities)
    if options.objects:
        objects(report, out, folder / "objects.ome.zarr", round(options.objects * shape[0]))
    print("\n| job | | measured | planned | planned / measured |\n|---|---|---|---|---|")
    for job in filter(report.found.__contains__, ("segment", "objects")):
        for name in ("cpu", "peak_mib", "files"):
            real, plan = report.found[job][name], report.found[f"{job} plan"][name]
            print(f"| {job} | {name} | {real:,} | {plan:,} | {plan / real:.2f} |")


if __name__ == "__main__":
    main()
