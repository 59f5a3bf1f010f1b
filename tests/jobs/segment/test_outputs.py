"""What `segment` does to the place that it is told to write to."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import zlib
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.errors import JobError, OutputExistsError
from sepdask.io.output.arrays import OutputArray
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.record import Record
from sepdask.io.output.state import find_resumable

IMAGE = np.random.default_rng(0).normal(50, 60, (16, 24, 32)).astype(np.float32)
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(autouse=True)
def inputs(make_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("data/in.zarr", data=IMAGE, chunks=(8, 8, 8))
    make_model().save("model")


def files(folder="."):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def segment(image="data/in.zarr", model="model", out="out", **options):
    return sd.segment(image, model, out, **options)


def refused(message, error=sd.InputError, **arguments):
    before = files(), sorted(Path().rglob("*"))
    with pytest.raises(error, match=message):
        segment(**arguments)
    assert (files(), sorted(Path().rglob("*"))) == before


def test_inputs_that_do_not_fit_are_refused(make_model):
    refused("channel", model=make_model(n_channels=3))
    refused("spatial axes yx", image=np.zeros((24, 32)))
    refused(r"mask.*\(16, 24, 31\)", mask=np.ones((16, 24, 31), bool))
    refused("probabilities is 'float64'", probabilities="float64")
    refused("workers is -1", workers=-1)
    refused("cannot be written to", out="memory://bucket/out")
    Path("notes.txt").touch()
    refused("cannot be created", out="notes.txt/out")
    Path("model").write_bytes(Path("model").read_bytes()[:-30])
    refused("model")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("data/in.zarr", "is the image"),
        ("data/../data/in.zarr/", "is the image"),
        ("link/in.zarr", "is the image"),
        ("data", "contains the image"),
        ("link", "contains the image"),
        ("link/in.zarr/labels/new", "lies inside the image"),
        ("model", "is the model"),
    ],
)
def test_the_output_must_be_apart_from_the_inputs(out, message, overwrite):
    Path("link").symlink_to("data")
    refused(message, out=out, overwrite=overwrite)


def test_an_output_is_not_replaced_while_it_feeds_the_job():
    segment()
    shutil.copy("model", "out/model")
    Path("out/link").symlink_to(Path("data/in.zarr").resolve())
    labels = "out/labels/segmentation"
    refused("contains the model", model="out/model", overwrite=True)
    refused("contains the mask", mask=labels, overwrite=True)
    refused("contains the image", image="out/link", overwrite=True)
    refused("is the image", image=sd.open_image("out"), overwrite=True)
    refused("is the image", image=sd.open_image("out")[0] * 2, overwrite=True)
    refused("the mask", mask=da.from_zarr(f"{labels}/0") > 0, overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_only_a_sepdask_output_is_ever_replaced(overwrite):
    zarr.create_group("group.zarr")
    Path("notes").mkdir()
    Path("notes/zarr.json").write_text("[")
    segment()
    for out in ("group.zarr", "notes", "notes/zarr.json", "out/labels/segmentation"):
        refused("not a sepdask output", OutputExistsError, out=out, overwrite=overwrite)


def test_another_jobs_output_is_refused_with_the_difference(make_model):
    segment(shard=8)
    refused("its model was", OutputExistsError, model=make_model(seed=1))
    refused("its mask was not given", OutputExistsError, mask=IMAGE > 0)
    refused("probabilities was 'uint8' and is now 'none'", probabilities="none")
    refused(r"shard of \(8, 8, 8\)", shard=16)
    zarr.open_array("data/in.zarr")[0] = 1
    refused("its image pixels", OutputExistsError)


def test_a_lazy_array_resumes_only_while_its_files_are_unchanged():
    segment(da.from_zarr("data/in.zarr") * 2)
    assert segment(da.from_zarr("data/in.zarr") * 2).voxels == 0
    refused("its image", image=da.from_zarr("data/in.zarr") * 3)
    zarr.open_array("data/in.zarr")[0] = 1
    refused("its image pixels", image=da.from_zarr("data/in.zarr") * 2)


def test_the_record_has_each_shards_length_and_checksum():
    mask = np.ones(IMAGE.shape, bool)
    mask[8:] = False
    segment(shard=(8, 24, 16), mask=mask)
    record = zarr.open_array("out/sepdask/segment", mode="r")[...]
    for x in range(2):
        paths = (f"out/0/c/0/0/0/{x}", f"out/labels/segmentation/0/c/0/0/{x}")
        shards = [Path(path).read_bytes() for path in paths]
        assert record[x].tolist() == [[len(data), zlib.crc32(data)] for data in shards]
    assert not record[2:].any()
    assert not Path("out/0/c/0/1").exists()


def test_a_rerun_computes_only_unrecorded_shards_with_any_block():
    segment(shard=8)
    finished = files("out")
    root = json.loads(finished["zarr.json"])
    root["attributes"]["sepdask"]["complete"] = False
    Path("out/zarr.json").write_text(json.dumps(root))
    Path("out/sepdask/segment/c.0.0.0").unlink()
    Path("out/0/c/0/0/0/0").write_bytes(b"cut short")
    Path("out/0/c/0/0/0/0.1234.partial").touch()
    Path("out/sepdask/segment/c.5.0.0").write_bytes(b"")
    report = segment(block=(8, 20, 16))
    assert (report.block, report.voxels) == ((8, 16, 16), 2 * 8**3)
    assert report.blocks - report.blocks_skipped == 1
    assert files("out") == finished


def test_a_task_does_not_write_into_an_output_that_replaced_its_own(make_model):
    segment(out="other", model=make_model(seed=1))
    theirs = files("other")

    def swap(block):
        shutil.rmtree("out")
        Path("other").rename("out")
        return block

    with pytest.raises(JobError, match="Another job"):
        segment(da.from_array(IMAGE).map_blocks(swap, meta=IMAGE[:0]))
    assert files("out") == theirs


@pytest.mark.parametrize(("stop", "workers"), [(signal.SIGTERM, 1), (signal.SIGKILL, None)])
def test_a_stopped_job_resumes_to_the_same_bytes(stop, workers):
    script = f"""
        import signal, sys
        import sepdask as sd
        from sepdask.errors import StoppedError
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sd.segment("data/in.zarr", "model", "out", block=(4, 4, 8), workers={workers})
        except StoppedError:
            sys.exit(75)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as job:
        while not any(Path("out/sepdask/segment").glob("c.*.0")) and job.poll() is None:
            time.sleep(0.002)
        os.killpg(job.pid, stop)  # to its own group, as a terminal or a batch system does
        errors = job.communicate()[1]
    assert job.returncode == (-stop if stop == signal.SIGKILL else 75), errors
    assert b"Traceback" not in errors
    for image in ("out", "out/labels/segmentation"):
        with pytest.raises(sd.InputError, match="not finished"):
            sd.open_image(image)
    assert 0 < segment().voxels < IMAGE.size
    segment(shard=(4, 4, 8), out="clean")
    assert files("out") == files("clean")


def test_version_1_outputs_are_still_understood():
    finished, unfinished = (FIXTURES / f"output_v1_{name}.zarr" for name in ("done", "unfinished"))
    assert sd.open_image(finished).shape == (1, 4, 6)
    labels = sd.open_image(finished / "labels/segmentation")
    np.testing.assert_array_equal(labels, sd.open_image(finished)[0] > 127)
    with pytest.raises(sd.InputError, match="not finished"):
        sd.open_image(unfinished)
    for path, done in ((finished, [True, True]), (unfinished, [True, False])):
        folder = OutputFolder.at(path)
        stamp = find_resumable(
            folder, folder.read_json("zarr.json")["attributes"]["sepdask"]["job"]
        )
        array = OutputArray("0", np.dtype("uint8"), "cyx", 1, 1, (4, 6), stamp.layout)
        assert stamp.complete == all(done)
        assert Record("segment", (array, array)).finished(folder).tolist() == done


def test_a_newer_format_is_not_resumed():
    segment()
    root = zarr.open_group("out")
    root.attrs["sepdask"] = root.attrs["sepdask"] | {"format_version": 2}
    refused("format 2")
