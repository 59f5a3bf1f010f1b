"""What a command loads, each in a new process. Imports are most of a small job's time."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr

SCRIPT = """
import gc, sys, time
from sepdask import cli
cli._START_SECONDS = 0
try:
    cli.main()
except SystemExit as ending:
    assert not ending.code
while not gc.isenabled():
    time.sleep(0.01)
print(*sys.modules)
"""


def modules_after(*arguments):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_loads_no_numerical_library():
    loaded = modules_after("--help")
    assert "typer" in loaded
    assert not loaded & {"numpy", "dask", "rich"}


@pytest.mark.parametrize(("name", "write"), [("in.tif", tifffile.imwrite), ("in.zarr", zarr.save)])
def test_segmenting_a_file_loads_only_what_it_needs(make_model, tmp_path, name, write):
    write(tmp_path / name, np.random.default_rng(0).integers(0, 99, (40, 40), np.uint16))
    make_model("yx").save(model := tmp_path / "model")
    loaded = modules_after("segment", tmp_path / name, "--model", model, "--out", tmp_path / "out")
    assert "numba" in loaded
    assert not loaded & {"dask.array", "matplotlib", "pandas", "scipy.fft", "sklearn", "xarray"}
