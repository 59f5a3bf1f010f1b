import os
import shutil
import time

import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.batch.arrival import last_change
from sepdask.batch.inputs import find_inputs
from sepdask.batch.reading import read_job_file


def found(job):
    inputs = find_inputs(read_job_file(job.file)).inputs
    return {name.location.removeprefix(f"{job.path}/"): problem for name, problem in inputs.items()}


def test_patterns_skip_what_is_hidden_or_inside_a_store(job):
    wanted = ["raw/a.tif", "raw/deep/er/b.tif"]
    for name in [*wanted, "raw/._a.tif", "raw/.trash/c.tif", "raw/d.zarr/0/e.tif"]:
        job.add(name)
    (job.path / "raw/deep/loop").symlink_to(job.path / "raw")
    job.write(["raw/**/*.tif", "./raw/deep/../a.tif", "raw/?.tif"])
    assert found(job) == dict.fromkeys(wanted)


def test_a_name_that_exists_is_not_a_pattern(job, monkeypatch):
    for name in ("well [2].tif", "well 2.tif", "run [1]/a.tif", "b7.tif"):
        job.add(name)
    monkeypatch.setenv("HOME", str(job.path))
    job.write(["well [2].tif", "run [1]/*.tif", "~/b[0-9].tif"])
    assert list(found(job)) == ["well [2].tif", "run [1]/a.tif", "b7.tif"]


def test_both_spellings_of_an_accent_match(job):
    names = ["raw/Hu\u0308lle 1.tif", "raw/H\u00fclle 2.tif"]
    for name in names:
        job.add(name)
    job.write("raw/H\u00fclle*.tif")
    assert list(found(job)) == names


def test_a_pattern_that_matches_nothing(job):
    job.add("raw/a.tif")
    job.write(["raw/*.tiff", "raw/*.tif", "gone.tif"])
    assert job.states() == {"raw/a.tif": "done", "gone.tif": "failed", "raw/*.tiff": "failed"}
    assert "matches nothing" in job.errors["raw/*.tiff"]
    job.write("unmounted/*.tif")
    assert job.run() == 2
    assert "unmounted/*.tif: It matches nothing" in job.err


def test_inputs_with_one_output_are_both_refused(job):
    for name in ("m1/a.tif", "m2/a.tif", "m2/b.tif"):
        job.add(name)
    job.write("m*/*.tif")
    assert job.states() == {"m1/a.tif": "failed", "m2/a.tif": "failed", "m2/b.tif": "done"}
    assert "m2/a.tif" in job.errors["m1/a.tif"]
    assert [path.name for path in (job.path / "out").iterdir()] == ["b.ome.zarr"]
    job.write("m*/*.tif", out="out/{parent}-{name}.zarr")
    assert not any(found(job).values())


def test_an_output_inside_another(job):
    job.add("raw/a.tif")
    job.write(more=job.SEGMENT + 'out = "out/{name}.ome.zarr/more.zarr"')
    assert "would be inside" in found(job)["raw/a.tif"]


def test_outputs_and_masks_beside_the_inputs_are_not_inputs(job):
    for name in ("raw/a.tif", "raw/a_mask.tif", "raw/b.tif", "raw/b_mask.tif"):
        job.add(name)
    job.write("raw/*", out="raw/{name}_seg.zarr", more='mask = "raw/{name}_mask.tif"')
    assert job.states() == {"raw/a.tif": "done", "raw/b.tif": "done"}
    (job.path / "raw/b.tif").unlink()
    (job.path / "raw/b_mask.tif").unlink()
    assert job.states() == {"raw/a.tif": "finished"}


def test_another_jobs_outputs_are_inputs(job):
    job.add("raw/a.tif")
    job.write()
    assert job.run() == 0
    job.write("out/*.ome.zarr", out="{name}.ome.zarr")
    assert found(job) == {"out/a.ome.zarr": None}


def test_a_young_input_waits(job, monkeypatch):
    job.add("raw/a.tif")
    os.utime(job.path / "raw/a.tif", (0, 0))  # as a copy that keeps times does
    job.write(top='min_age = "30 minutes"')
    assert job.states() == {"raw/a.tif": "waiting"}
    assert not (job.path / "out").exists()
    later = time.time() + 1801
    with monkeypatch.context() as patch:
        patch.setattr("sepdask.batch.runner.time", type("Clock", (), {"time": lambda: later}))
        assert job.states() == {"raw/a.tif": "done"}


def test_a_store_is_as_young_as_its_newest_file(job):
    job.add("a.zarr/0/c/0")
    time.sleep(0.05)
    shutil.copy(job.path / "axons.sepdask", job.path / "a.zarr/0/c/0")
    written = (job.path / "a.zarr/0/c/0").stat().st_ctime
    assert last_change(str(job.path / "a.zarr")) == written


def test_a_folder_that_cannot_be_read_is_listed(job):
    job.add("raw/a.tif")
    (job.path / "loop").symlink_to("loop")
    job.write(["raw/*.tif", "loop/*.tif"])
    assert "cannot be listed" in found(job)["loop/*.tif"]


@pytest.mark.parametrize(
    ("files", "pattern"),
    [("raw/m1/{}.tif", "raw/*/{red,green}.tif"), ("raw/m1_{}.tif", "raw/*_{red,green}.tif")],
)
def test_channels_in_separate_files_are_one_input(job, files, pattern):
    channels = [job.add(files.format(name), seed) for seed, name in enumerate(["red", "green"])]
    steps = '[[steps]]\nrun = "convert"\nout = "{name}.zarr"'
    job.file.write_text(f'version = 1\ninputs = "{pattern}"\n{steps}')
    assert job.states() == {files.format("{red,green}"): "done"}
    assert np.array_equal(sd.open_image(job.path / "m1.zarr"), channels)


def test_a_pattern_may_ask_for_stopped_acquisitions(job):
    job.add("raw/a.tif")
    job.write("raw/*.tif/partial")
    assert found(job) == {"raw/a.tif/partial": None}


def test_an_empty_group_that_a_viewer_left_hides_no_input(job):
    job.add("study/raw/a.tif")
    zarr.open_group(job.path / "study")
    job.write("**/*.tif")
    assert job.states("--dry-run") == {"study/raw/a.tif": "new"}
