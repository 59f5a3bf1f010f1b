"""The time to start: `sepdask --help`, and `sepdask segment` on 512², first and then again.

The second install is a copy on a read-only mount, which needs ``unshare``.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

import sepdask as sd
from benchmarks.common import hardware, random_model, spread, timed, times_in_turn

_MAIN = [sys.executable, "-c", "from sepdask.cli import main; main()"]
_MOUNT = 'mount --bind -o ro "$0" "$0" && test ! -w "$0" && exec "$@"'


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def measure(name, prefix, install, work, rounds):
    cache = work / f"cache of {name}"
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(install)}
    options = {"cwd": work, "env": environment, "check": True, "capture_output": True}
    segment = ["segment", "in.tif", "--model", "m.sepdask", "--out", "out.zarr", "--overwrite"]
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "sepdask --help": [*_MAIN, "--help"],
        "sepdask segment": _MAIN + segment,
    }
    runs = {key: partial(subprocess.run, prefix + c, **options) for key, c in commands.items()}
    _, first = timed(runs["sepdask segment"])
    compiled = stamps(cache)
    seconds = times_in_turn(runs, rounds)
    if not compiled or stamps(cache) != compiled:
        sys.exit(f"{name}: a later run compiled something.")
    print(f"{name}: the first segment took {first:.1f} s, and later ones compiled nothing")
    for key, values in seconds.items():
        print(f"  {key:18}{spread(values, '.2f')} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        work, install = Path(name), Path(name, "install")
        shutil.copytree(Path(sd.__file__).parent, install / "sepdask")
        compileall.compile_dir(install, quiet=1)  # as pip does
        noise = np.random.default_rng(0).integers(0, 4096, (512, 512), np.uint16)
        tifffile.imwrite(work / "in.tif", noise)
        random_model((21, 21), 25, (32, 16), 2048, 1e-3).save(work / "m.sepdask")
        measure("writable", [], install, work, rounds)
        read_only = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, str(install)]
        if not shutil.which("unshare") or subprocess.run([*read_only, "true"]).returncode:
            print("read-only: not measured, as no read-only mount can be made here")
        else:
            measure("read-only", read_only, install, work, rounds)


if __name__ == "__main__":
    main()
