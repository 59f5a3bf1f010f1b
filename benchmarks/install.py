"""Install sepdask as a user would, in a new environment, and run its demo outside the checkout.

python -m benchmarks.install [wheel] [git]

The git route installs the last commit, not the working tree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from benchmarks.common import hardware

CHECKOUT = Path(__file__).resolve().parents[1]
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
LEAST_F1 = 0.8


def run(folder: Path, *command: str | Path) -> str:
    """Run in ``folder``, with nothing that could lead back to the checkout or a warm cache."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment["NUMBA_CACHE_DIR"] = str(folder / "numba-cache")
    return subprocess.run(
        command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def wheel(python: Path, folder: Path) -> str:
    run(folder, python, *PIP, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    return str(next(folder.glob("sepdask-*.whl")))


def git(python: Path, folder: Path) -> str:
    return f"git+{CHECKOUT.as_uri()}"


ROUTES = {"wheel": wheel, "git": git}


def check(route: str, folder: Path) -> None:
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv/bin/python"
    run(folder, python, *PIP, "install", ROUTES[route](python, folder))
    home = Path(run(folder, python, "-c", "import sepdask; print(sepdask.__file__)").strip())
    if not home.resolve().is_relative_to(folder):
        sys.exit(f"{route}: sepdask was imported from {home}, not from the new environment")
    started = time.perf_counter()
    result = json.loads(run(folder, folder / "venv/bin/sepdask", "demo", "--json"))
    seconds, f1 = time.perf_counter() - started, result["scores"]["f1"]
    print(f"{route}: the demo took {seconds:.0f} s from a cold start, with F1 {f1:.3f}")
    if f1 < LEAST_F1 or not (folder / result["picture"]).is_file():
        sys.exit(f"{route}: the demo must reach F1 {LEAST_F1} and save its picture")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", default=list(ROUTES), metavar="wheel|git")
    routes = parser.parse_args().routes
    if unknown := set(routes) - ROUTES.keys():
        parser.error(f"unknown route: {', '.join(unknown)}")
    print(hardware())
    for route in routes:
        with tempfile.TemporaryDirectory() as folder:
            check(route, Path(folder).resolve())


if __name__ == "__main__":
    main()
