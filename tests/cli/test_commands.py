import json
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from sklearn.metrics import f1_score

import sepdask as sd
from sepdask.cli import main
from sepdask.errors import JobError, StoppedError
from sepdask.jobs.demo.job import DemoResult
from sepdask.jobs.demo.phantom import vessel_phantom

TRAIN = "train --image image.tif --labels labels.tif --filters 4 --size 5 --rank 4"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in a folder with an image and its labels; give status, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    image, labels = vessel_phantom((24, 48, 48), seed=0)
    tifffile.imwrite("image.tif", image)
    tifffile.imwrite("labels.tif", labels * 255)

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        return stopped.value.code, *capsys.readouterr()

    return run


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sepdask", "segment", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--probabilities" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "dask", "zarr", "numba"}


def test_version(run):
    assert run("--version") == (0, f"sepdask {sd.__version__}\n", "")


def test_train_segment_evaluate(run):
    status, out, _ = run(f"{TRAIN} --classifier logistic --out model --json")
    assert (status, json.loads(out)["classes"]) == (0, [0, 255])
    status, out, _ = run("segment image.tif --model model --out o.zarr --block 16,32,32 --json")
    assert (status, json.loads(out)["blocks"]) == (0, 8)
    assert "already done" in run("segment image.tif --model model --out o.zarr --block 16,32,32")[1]
    written = zarr.open_array("o.zarr/labels/segmentation/0")[...].ravel()
    f1 = f1_score(tifffile.imread("labels.tif").ravel(), written, pos_label=255)
    assert f1 > 0.5
    scores = json.loads(run("evaluate o.zarr --truth labels.tif --json")[1])
    assert scores["f1"] == pytest.approx(f1)
    assert f"F1 {f1:.4f}  AUC {scores['auc']:.4f}" in run("evaluate o.zarr --truth labels.tif")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{TRAIN} --out notes.txt/model", "cannot be created"),
        (f"{TRAIN} --out .", "a folder"),
        (f"{TRAIN} --out labels.tif --overwrite", "is the input"),
        (f"{TRAIN} --out notes.txt --overwrite", "not a sepdask file"),
        (f"{TRAIN} --out model", "--overwrite"),
        (f"{TRAIN} --out new --classifier tree", "tree"),
        (f"{TRAIN} --out new --image image.tif", "labels"),
        ("segment image.tif --model notes.txt --out o.zarr", "notes.txt"),
        ("segment image.tif --model model --out o.zarr --block 8x8", "--block is '8x8'"),
        ("segment '[bold]gone.tif' --model model --out o.zarr", "[bold]gone.tif does not exist"),
        ("evaluate labels.tif --truth labels.tif --workers 0", "workers is 0"),
        ("evaluate labels.tif", "--truth"),
        ("demo notes.txt", "cannot write"),
    ],
)
def test_a_refusal_is_status_2_and_changes_nothing(run, make_model, line, cause):
    make_model().save("model")
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("error", "status", "line"),
    [(JobError("It broke."), 1, "Error: It broke."), (StoppedError("Stopped."), 75, "Stopped.")],
)
def test_warnings_and_failures_are_plain_lines(run, monkeypatch, error, status, line):
    def fail(*_, **__):
        warnings.warn("Look out.", sd.SepdaskWarning, stacklevel=1)
        raise error

    monkeypatch.setattr("sepdask.jobs.evaluate.job.run", fail)
    assert run("evaluate a --truth b") == (status, "", f"Warning: Look out.\n{line}\n")


def test_train_takes_channels_with_commas_and_a_background_by_its_name(run, make_model):
    make_model().save("bank")
    colours = np.stack([tifffile.imread("image.tif") + c for c in range(4)])
    tifffile.imwrite("colours.ome.tif", colours, metadata={"axes": "CZYX"})
    status, out, err = run(
        "train --image colours.ome.tif --labels labels.tif --bank bank --classifier logistic "
        "--channel 0,2 --channel 3 --names 0=tissue,255=bg --out model --json"
    )
    assert status == 0, err
    assert (json.loads(out)["channels"], json.loads(out)["background"]) == ([0, 2, 3], 255)


def test_convert_reports_its_rate_for_either_format(run):
    to_tiff, to_zarr = (
        json.loads(run(f"convert image.tif --out o.ome.{end} --json")[1]) for end in ("tif", "zarr")
    )
    assert to_tiff.keys() == to_zarr.keys() - {"provenance"}
    assert to_tiff["voxels_per_second"] == to_tiff["voxels"] / to_tiff["seconds"]


def test_the_demo_rounds_its_threshold_only_for_people(run, monkeypatch):
    truth = tifffile.imread("labels.tif") > 0
    scores = sd.evaluate(0.7 * np.random.default_rng(0).random(truth.shape) + 0.3 * truth, truth)
    result = DemoResult(scores, 1e6, 1, Path("model"), Path("out"), Path("picture"))
    monkeypatch.setattr("sepdask.jobs.demo.job.run_demo", lambda *_, **__: result)
    assert re.search(r"at threshold 0\.\d{3}\n", run("demo")[1])
    assert json.loads(run("demo --json")[1])["scores"]["best_threshold"] == scores.best_threshold


def test_too_little_memory_gives_no_traceback(run, monkeypatch):
    monkeypatch.setattr("sepdask.jobs.inspect.info.info", lambda *_, **__: np.empty(2**60, "u1"))
    status, _, errors = run("info image.tif")
    assert (status, errors.count("\n")) == (1, 1)
    assert "Out of memory. Unable to allocate" in errors
