import os
import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest

import sepdask as sd
from sepdask.cluster.launch.spec import LocalSpec
from sepdask.engine import run as engine
from sepdask.engine.prepared import PreparedJob
from sepdask.errors import JobError

DENOISE = '[[steps]]\nrun = "denoise"\nsigma = 0\nshard = 16\nout = "clean/{name}.zarr"'


@pytest.fixture
def starts(monkeypatch):
    """A note of each cluster that is started."""
    noted, real = [], LocalSpec.started
    monkeypatch.setattr(LocalSpec, "started", lambda spec: noted.append(spec) or real(spec))
    return noted


@pytest.fixture
def after_segment(monkeypatch):
    """Have something happen each time that segment has run on the cluster."""

    def arrange(action):
        def run(job, client=None):
            result = real(job, client)
            if client is not None:
                action({"image": job.folder.name.replace(".ome.zarr", ".tif"), "client": client})
            return result

        monkeypatch.setattr(PreparedJob, "run", run)

    real = PreparedJob.run
    return arrange


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_nights_over_a_growing_folder(job, starts, tmp_path):
    images = {"a": job.add("raw/a.tif", 1), "c": job.add("raw/c.tif", 2)}
    (job.path / "raw/b.tif").write_bytes((job.path / "raw/a.tif").read_bytes()[:20])
    job.write(top=DENOISE)
    assert job.states() == {"raw/a.tif": "done", "raw/b.tif": "failed", "raw/c.tif": "done"}
    assert len(starts) == 1
    before = files(job.path)
    assert job.run() == 1
    assert "raw/b.tif" in job.out and "raw/a.tif" not in job.out
    assert job.out.endswith("Inputs: 2 finished before, 1 failed\n")
    assert len(starts) == 1 and files(job.path) == before
    images["b"] = job.add("raw/b.tif", 3)
    assert job.states() == {"raw/a.tif": "finished", "raw/b.tif": "done", "raw/c.tif": "finished"}
    for name, image in images.items():
        sd.segment(image, job.model, tmp_path / name)
        made = sd.open_image(job.path / f"out/{name}.ome.zarr")
        assert np.array_equal(made, sd.open_image(tmp_path / name))


def test_parts_and_dry_runs(job, starts):
    image = job.add("raw/a.tif")
    job.write(top=DENOISE)
    before = files(job.path)
    assert job.states("--dry-run") == {"raw/a.tif": "new"}
    assert [step["plan"]["shape"] for step in job.result["inputs"][0]["steps"]] == [[32, 48]] * 2
    assert not starts and files(job.path) == before
    assert job.run("--part", "3/3") == 2
    voxels = []
    for flags in (["--part", "0/3"], ["--part", "2/3"]):
        assert job.states(*flags) == {"raw/a.tif": "unfinished"}
        voxels.append(job.result["inputs"][0]["steps"][0]["report"]["voxels"])
    assert not (job.path / "out").exists()
    assert job.run("--dry-run") == 0
    assert job.out.startswith("unfinished") and "core-hours" in job.out
    assert job.states() == {"raw/a.tif": "done"}
    voxels.append(job.result["inputs"][0]["steps"][0]["report"]["voxels"])
    assert voxels == [image.size // 3] * 3
    assert np.array_equal(sd.open_image(job.path / "clean/a.zarr"), image)
    assert job.states("--part", "1/3") == job.states("--dry-run") == {"raw/a.tif": "finished"}


@pytest.mark.parametrize("change", ["input", "model"])
def test_a_change_is_stale_until_it_is_redone(job, starts, make_model, tmp_path, change):
    image = job.add("raw/a.tif")
    job.write(top=DENOISE)
    assert job.run() == 0
    if change == "input":
        image = job.add("raw/a.tif", 1)
    else:
        make_model("yx", seed=1).save(job.path / "axons.sepdask")
    before = files(job.path)
    assert job.states("--dry-run") == job.states() == {"raw/a.tif": "stale"}
    assert "--redo" in job.errors["raw/a.tif"] and "overwrite" not in job.errors["raw/a.tif"]
    assert job.states("--dry-run", "--redo") == {"raw/a.tif": "unfinished"}
    assert len(starts) == 1 and files(job.path) == before
    assert job.states("--redo") == {"raw/a.tif": "done"}
    sd.segment(image, job.path / "axons.sepdask", tmp_path / "expected")
    made = sd.open_image(job.path / "out/a.ome.zarr")
    assert np.array_equal(made, sd.open_image(tmp_path / "expected"))


def test_an_intermediate_that_was_deleted_leaves_the_result_finished(job):
    job.add("raw/a.tif")
    job.write(top=DENOISE)
    assert job.run() == 0
    shutil.rmtree(job.path / "clean")
    assert job.states() == {"raw/a.tif": "finished"}
    job.add("raw/a.tif", 1)
    assert job.states() == {"raw/a.tif": "stale"}


def test_an_input_that_changes_while_it_is_read(job, monkeypatch):
    job.add("raw/a.tif")
    job.write()
    real = engine.map_unordered
    monkeypatch.setattr(
        engine, "map_unordered", lambda *a: job.add("raw/a.tif", 1) is None or real(*a)
    )
    assert job.states() == {"raw/a.tif": "failed"}
    assert "changed" in job.errors["raw/a.tif"]


def test_an_unexpected_error_stops_one_input_and_shows_no_secret(job, after_segment):
    def fail(keywords):
        if keywords["image"].endswith("a.tif"):
            raise KeyError("at https://me:hunter2@host/a?token=hunter2")

    job.add("raw/a.tif")
    job.add("raw/b.tif")
    job.write()
    after_segment(fail)
    assert job.states() == {"raw/a.tif": "failed", "raw/b.tif": "done"}
    assert "KeyError" in job.out and "hunter2" not in job.out + job.err


@pytest.mark.parametrize("becomes", ["itself", "another error", "nothing"])
def test_sigterm_ends_the_whole_run(job, after_segment, monkeypatch, becomes):
    def terminate(keywords):
        if keywords["image"].endswith("a.tif"):
            with suppress(*[KeyboardInterrupt] * (becomes != "itself")):
                os.kill(os.getpid(), signal.SIGTERM)
                signal.pause()
            if becomes == "another error":
                raise SystemError

    job.add("raw/a.tif")
    job.add("raw/b.tif")
    job.write()
    after_segment(terminate)
    assert job.run() == 75
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert job.states() == {"raw/a.tif": "finished", "raw/b.tif": "done"}


def test_a_cluster_that_cannot_start_is_tried_once(job, monkeypatch):
    def refuse(spec):
        tries.append(spec)
        raise JobError("The queue is closed.")

    tries = []
    monkeypatch.setattr(LocalSpec, "started", refuse)
    job.add("raw/a.tif")
    job.add("raw/b.tif")
    job.write()
    assert (job.run(), len(tries)) == (1, 1)
    assert job.err == "Error: The queue is closed.\n"


def test_a_lost_cluster_is_not_waited_for_again(job, after_segment):
    def lose(keywords):
        keywords["client"].close()
        raise JobError("No workers.")

    job.add("raw/a.tif")
    job.add("raw/b.tif")
    job.write()
    after_segment(lose)
    assert job.states() == {"raw/a.tif": "failed", "raw/b.tif": "failed"}
    assert "not tried" in job.errors["raw/b.tif"]
