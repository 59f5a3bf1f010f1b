"""What every job that writes an output promises. A new job adds one entry to `JOBS`."""

import errno
import json
import os
import shutil
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.errors import JobError, OutputExistsError
from sepdask.io.output.arrays import OutputArray
from sepdask.io.output.local_folder import LocalFolder
from sepdask.io.output.record import Record
from sepdask.jobs.declaration.base import declared_jobs
from sepdask.jobs.declaration.writing import WritingJob
from sepdask.jobs.inspect.info import info
from sepdask.jobs.measure.tubes import tracing
from sepdask.jobs.tissue import job as tissue
from sepdask.models.denoising.dictionaries import KroneckerDictionary

pytestmark = pytest.mark.filterwarnings("ignore::sepdask.errors.SepdaskWarning")

# Long enough for a second level, and so for a later stage.
GREY = np.random.default_rng(0).normal(50, 30, (16, 520)).astype("f4")
MASK = np.zeros(GREY.shape, "u1")
MASK[3:6, 10:500], MASK[10:13, 100:300] = 1, 1
SHARD = (16, 136)
BANK = sd.SeparableBank([[[1.0, 2, 1]], [[-1.0, 0, 1]]])
ATOMS = KroneckerDictionary([[[1, 1], [1, -1]]] * 2)


@dataclass
class Case:
    """``sd.NAME(image, out=..., **options)``. Adding ``other`` makes it another job.

    An ``image`` that is a dict holds the options with which `segment` makes it.
    """

    image: np.ndarray | dict
    options: dict
    other: dict


JOBS = {
    "segment": Case(GREY, {"model": "../model"}, {"threshold": 0.9}),
    "threshold": Case({"model": "../model"}, {"threshold": 0.4}, {"threshold": 0.6}),
    "denoise": Case(GREY, {"sigma": 20, "dictionary": ATOMS}, {"sigma": 30}),
    "apply": Case(GREY, {"model": np.negative, "halo": 1}, {"halo": 2}),
    "convert": Case(GREY, {}, {"region": ":,:500"}),
    "write_features": Case(GREY, {"bank": BANK}, {"region": ":,:500"}),
    "label_objects": Case(MASK, {}, {"min_size": 700}),
    "find_tissue": Case(GREY + 200 * MASK, {"shard": (4, 17)}, {"margin": 0}),
    "measure_tubes": Case(MASK, {}, {"max_radius": 5}),
}


def files(folder="out"):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def is_finished(out="out"):
    return Path(out).exists() and info(out)["finished"]


@pytest.fixture(scope="module")
def client():
    with connect() as threads, pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        patch.setitem(tracing.TILE_SIDE, 2, SHARD[1])  # so that tubes have as many tiles as shards
        patch.setattr(tissue, "TILE_VOXELS", 2**12)
        yield threads


@dataclass
class Job:
    """A job on the input ``../in.zarr``, whose uninterrupted run is in ``../clean``."""

    name: str
    client: object

    def __call__(self, out="out", image="../in.zarr", **options):
        given = {"shard": SHARD, "client": self.client} | JOBS[self.name].options | options
        return getattr(sd, self.name)(image, out=out, **given)

    def other(self, **options):
        return self(**JOBS[self.name].other, **options)

    def own_input(self):
        """Return the job on a copy of its input, and one chunk file of that."""
        copy = shutil.copytree("../in.zarr", Path("in.zarr"))
        chunks = (copy / "0/c" if (copy / "0").exists() else copy / "c").rglob("*")
        return partial(self, image="in.zarr"), sorted(filter(Path.is_file, chunks))[1]

    def verify(self, **options):
        return sd.verify("out", client=self.client, **options)


@pytest.fixture(scope="module", params=JOBS)
def prepared(request, client, make_model, tmp_path_factory):
    folder, job = tmp_path_factory.mktemp(request.param), Job(request.param, client)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        (folder / "setup").mkdir()
        patch.chdir(folder / "setup")
        make_model("yx").save("../model")
        if isinstance(image := JOBS[job.name].image, dict):
            sd.segment(GREY, out="../in.zarr", shard=SHARD, client=client, **image)
        else:
            zarr.create_array("../in.zarr", data=image, chunks=SHARD)
        job("../clean")
    return folder, job


@pytest.fixture
def job(prepared, tmp_path, monkeypatch):
    folder, job = prepared
    (folder / tmp_path.name).mkdir()
    monkeypatch.chdir(folder / tmp_path.name)
    return job


@pytest.fixture
def stopping(monkeypatch):
    """Run a job on a disk that fills up once it has stored some shards."""

    def run(job, after):
        commit, left = Record.commit, iter(range(after))

        def commit_some(*arguments):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            commit(*arguments)

        with monkeypatch.context() as patch, pytest.raises(JobError, match=r"out.*No space left"):
            patch.setattr(Record, "commit", commit_some)
            job(block=SHARD)

    return run


def test_every_job_is_here():
    assert {s.function_name for s in declared_jobs() if issubclass(s, WritingJob)} == set(JOBS)


def test_a_failed_run_resumes_to_the_same_bytes(job, stopping):
    stopping(job, after=2)
    with pytest.raises(sd.InputError, match="not finished"):
        sd.open_image("out")
    assert 0 < job(block=(16, 272)).voxels < GREY.size
    assert files() == files("../clean")


def test_a_finished_job_does_nothing_and_another_is_refused(job, monkeypatch):
    monkeypatch.setattr(LocalFolder, "write", None)
    report = job("../clean")
    assert (report.complete, report.voxels, report.blocks_skipped) == (True, 0, report.blocks)
    with pytest.raises(OutputExistsError, match=r"another job.*--overwrite"):
        job.other(out="../clean")


def test_parts_in_any_order_and_a_last_run_give_the_same_bytes(job):
    reports = [job(part=part) for part in ("1/2", "0/2", "1/2")]
    assert [(r.complete, r.voxels > 0) for r in reports] == [(False, True)] * 2 + [(False, False)]
    assert not is_finished()
    assert job().voxels == 0
    assert files() == files("../clean")


def test_a_dry_run_writes_nothing(job):
    before = sorted(Path("..").rglob("*"))
    assert job("new/out", dry_run=True).shape == GREY.shape
    assert job.other(out="../clean", overwrite=True, dry_run=True).output_bytes > 0
    assert sorted(Path("..").rglob("*")) == before


def test_an_input_that_changed_between_runs_is_refused(job):
    job, chunk = job.own_input()
    job(part="0/2")
    before = files()
    chunk.write_bytes(chunk.with_name("2").read_bytes())
    with pytest.raises(OutputExistsError, match="changed"):
        job()
    assert files() == before


def test_an_input_that_vanishes_during_the_run_gives_no_finished_output(job, monkeypatch):
    job, chunk = job.own_input()
    commit = Record.commit
    monkeypatch.setattr(Record, "commit", lambda *a: (chunk.unlink(missing_ok=True), commit(*a)))
    with pytest.raises(sd.SepdaskError):
        job(block=SHARD)
    assert not is_finished()


def test_overwrite_keeps_the_old_result_and_the_users_files(job, stopping):
    job.other()
    mine = {"labels/proofread/strokes": b"weeks of work", "0/notes.partial": b"notes"}
    for key, content in mine.items():
        Path("out", key).parent.mkdir(parents=True, exist_ok=True)
        Path("out", key).write_bytes(content)
    before = files()
    stopping(partial(job, overwrite=True), after=2)
    assert files() == before
    assert 0 < job(overwrite=True).voxels < GREY.size
    assert files() == files("../clean") | mine
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_bad_places_are_refused_with_nothing_written(job):
    Path("mine").mkdir()
    Path("mine/notes").touch()
    Path("loop").symlink_to("loop")
    named = ["a.tif", "a.TIFF", "a.swc", "a.Csv", "a.h5", "a.nii.gz", "a.png/", "a.zarr.zip"]
    refusals = dict.fromkeys(named, r"ome\.zarr") | {
        "mine": "not a sepdask output",
        "mine/notes/out": "cannot be created",
        "../in.zarr": "inputs are never changed",
        "../in.zarr/out": "inputs are never changed",
        "loop/out": "loop",
        "~no-such-user/out": "no such user",
    }
    before = sorted(Path("..").rglob("*"))
    for out, reason in refusals.items():
        with pytest.raises(sd.InputError, match=reason):
            job(out, overwrite=True)
    for image, reason in {"loop": "loop", "~no-such-user/in.zarr": "no such user"}.items():
        with pytest.raises(sd.InputError, match=reason):
            job(image=image)
    assert sorted(Path("..").rglob("*")) == before


def test_a_damaged_chunk_of_the_input_is_named_and_the_job_resumes(job):
    job, chunk = job.own_input()
    whole, status = chunk.read_bytes(), chunk.stat()

    def store(content):
        chunk.write_bytes(content)
        os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))

    store(bytes(len(whole)))
    with pytest.raises(sd.SepdaskError, match=f"{chunk.as_posix()} is damaged"):
        job()
    assert not is_finished()
    store(whole)
    job()
    assert files("out/0") == files("../clean/0")


def test_a_damaged_shard_of_the_output_is_found_and_made_again(job):
    shutil.copytree("../clean", "out")
    key = min(key for key in files() if key.startswith("0/c/"))
    Path("out", key).write_bytes(files()[key][::-1])
    with pytest.raises(sd.SepdaskError, match="damaged"):
        sd.open_image("out").compute()
    assert list(job.verify(repair=True).damage) == [key]
    job()
    assert files() == files("../clean")


def test_doubts_are_kept_with_the_output(job, monkeypatch):
    encode, create = OutputArray.encode, LocalFolder.create

    def doubting(method, text):
        def call(*arguments):
            warnings.warn(text, sd.SepdaskWarning, stacklevel=1)
            return method(*arguments)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(LocalFolder, "create", doubting(create, "From the driver."))
        assert "From the driver." in job(part="0/2").doubts
        patch.setattr(OutputArray, "encode", doubting(encode, "A worker's."))
        doubts = job().doubts
    assert {"From the driver.", "A worker's."} <= set(doubts)
    assert job().doubts == doubts == tuple(info("out")["doubts"])
    assert json.loads(files()["zarr.json"])["attributes"]["sepdask"]["doubts"] == list(doubts)
    assert files().keys() == files("../clean").keys()
