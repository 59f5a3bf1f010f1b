import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import sepdask as sd
from sepdask.batch.faults import Faults
from sepdask.batch.paths import Input
from sepdask.batch.steps import step_table
from sepdask.jobs.declaration.base import declared_jobs

ROOT = Path(__file__).parents[2]


def labels(path):
    return sd.open_image(path / "labels/segmentation").values


def test_version_1_keeps_its_meaning(job, tmp_path):
    shutil.copy(ROOT / "tests/fixtures/job_v1/job.toml", job.file)
    image = job.add("raw/2026/m7/slice.2.ome.tif")
    assert set(job.states().values()) == {"done"}
    clean = sd.open_image(job.path / "clean/m7/slice.2.ome.zarr")
    assert clean.dtype == np.float32 and np.array_equal(clean, image)
    sd.segment(image, job.model, tmp_path / "expected")
    expected = labels(tmp_path / "expected")
    assert 0 < expected.mean() < 1
    assert np.array_equal(sd.open_image(job.path / "rough/slice.2.ome.zarr"), expected)
    final = job.path / "{final}/slice.2.ome.zarr"
    assert np.array_equal(labels(final), expected)
    assert not sd.open_image(final).values[0][expected == 0].any()
    assert set(job.states().values()) == {"finished"}


def test_the_example_in_the_docs(job, tmp_path):
    page = (ROOT / "docs/jobs.md").read_text(encoding="utf-8")
    job.file.write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    image = job.add("raw/a.tif") // 4
    image[14:17] += 100  # an axon
    tifffile.imwrite(job.path / "raw/a.tif", image)
    sd.convert(image[::-1], job.path / "raw/b.ome.zarr")
    mask = job.path / "tissue/a.ome.zarr"
    assert job.states() == {"raw/b.ome.zarr": "done", "raw/a.tif": "done"}, job.errors
    clean = sd.denoise(image)
    assert (job.path / "summary.csv").exists() and not (job.path / "clean/a.ome.zarr").exists()
    sd.segment(clean, job.model, tmp_path / "expected", mask=mask)
    assert np.array_equal(labels(job.path / "axons/a.ome.zarr"), labels(tmp_path / "expected"))


def test_every_fault_is_reported_at_once(job):
    job.add("raw/a.tif")
    job.file.write_text(
        """
        input = "raw/*.tif"
        min_age = 30
        [cluster]
        kind = "slurn"
        [storage]
        secret_key = "hunter2"
        endpoint = "https://me:hunter2@127.0.0.1"
        [[steps]]
        run = "denoise"
        sigmaa = 3
        noise = "poison"
        seed = true
        gain = [1, "2"]
        workers = 4
        mask = "last/{name}.zarr"
        out = "clean/{nme}.zarr"
        [[steps]]
        run = "segment"
        model = "absent.sepdask"
        axes = "zyy"
        chunk = 0
        out = "last/{name}.zarr"
        [[steps]]
        run = "segment"
        mask = "{name.tif"
        out = "./last/{name}.zarr/"
        [[steps]]
        run = "segmnet"
        [[steps]]
        run = "train"
        """
    )
    assert job.run() == 2
    expected = [
        "version is missing",
        "'input' is not a key here. Did you mean 'inputs'?",
        "inputs is missing",
        "min_age is 30",
        "Did you mean 'slurm'?",
        "[storage]: 'secret_key' is not a key",
        "[storage]: endpoint is",
        "step 1: 'sigmaa' is not a key here. Did you mean 'sigma'?",
        "Did you mean 'poisson'?",
        "step 1: seed is True",
        "step 1: gain is '2'",
        "step 1: 'workers' is not a key of a step. The cluster is in [cluster].",
        "Did you mean '{name}'?",
        "step 1: mask is the out of step 2",
        "step 2: model cannot be used",
        "step 2: axes is 'zyy'",
        "step 2: chunk is 0",
        "step 3: model is missing",
        "a brace has no partner",
        "step 3: out is also that of step 2",
        "Did you mean 'segment'?",
        "sepdask train",
    ]
    assert [text for text in expected if text not in job.err] == []
    assert f"has {len(expected)} faults" in job.err
    assert "hunter2" not in job.err
    assert {path.name for path in job.path.iterdir()} == {"raw", "job.toml", "axons.sepdask"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version = 2\nsomething_new = 1", "Upgrade sepdask"),
        (b'version = 1\ninputs = "C:\\data"', "line 2"),
        ("version = 1".encode("utf-16"), "Save it as UTF-8"),
        (b'version = 1\ninputs = []\n[steps]\nrun = "denoise"', "[[steps]]"),
        (None, "does not exist"),
    ],
)
def test_a_file_that_cannot_be_read(job, content, message):
    if content is not None:
        job.file.write_bytes(content)
    assert job.run() == 2
    assert message in job.err


def test_bom_crlf_and_odd_names(job):
    names = ["raw/Hülle µm.tif", "raw/{name} {0}.tif", "raw/~[a].tif"]
    for name in names:
        job.add(name)
    job.write(out="résultat/{name}.zarr")
    job.file.write_bytes(b"\xef\xbb\xbf" + job.file.read_bytes().replace(b"\n", b"\r\n"))
    assert job.states() == dict.fromkeys(names, "done")
    made = {path.name for path in (job.path / "résultat").iterdir()}
    assert made == {"Hülle µm.zarr", "{name} {0}.zarr", "~[a].zarr"}


@pytest.mark.parametrize(
    "spec", [job for job in declared_jobs() if job.command and not job.not_a_step]
)
def test_every_keyword_of_a_step_is_checked(spec):
    table, faults = step_table(spec), Faults()
    given = {key: [[]] for key in table.model_fields}
    assert faults.validated(table, given, context=(Path(), {})) is None
    assert [fault.split()[0] for fault in faults] == list(given)


@pytest.mark.parametrize(
    ("location", "name", "parent"),
    [
        ("/d/m7/slice.2.OME.TIFF", "slice.2", "m7"),
        ("/d/m7/brain.ome.zarr", "brain", "m7"),
        ("/d/m7/../brain.nii.gz", "brain", "d"),
        ("/d/m7/stopped.tif/partial", "stopped", "m7"),
        ("/d/scan.01", "scan.01", "d"),
        ("s3://bucket/a.zarr", "a", "bucket"),
        ("https://me:secret@host/a.zarr?token=x/y", "a", "host"),
    ],
)
def test_placeholders(location, name, parent):
    assert (
        Input(location).placeholders().items()
        >= {"name": name, "parent": parent, "input": location}.items()
    )


def test_a_later_step_is_refused_before_the_first_is_run(job):
    (job.path / "raw").mkdir()
    channels = np.zeros((6, 16, 16), np.uint8)
    tifffile.imwrite(job.path / "raw/a.tif", channels, metadata={"axes": "CYX"})
    first = '[[steps]]\nrun = "denoise"\nsigma = 0\nout = "clean/{name}.zarr"'
    job.write(top=first)
    assert job.states() == {"raw/a.tif": "failed"}
    assert "model" in job.errors["raw/a.tif"]
    assert not (job.path / "clean").exists()


def test_a_url_with_one_slash_is_not_taken_for_a_folder(job):
    job.add("raw/a.tif")
    job.write(out="s3:/lab/{name}.zarr")
    assert job.run() == 2
    assert "Did you mean 's3://lab/{name}.zarr'?" in job.err


def test_each_unknown_key_of_the_cluster_is_a_fault(job):
    job.write(top='[cluster]\nworker = 2\nmemroy = "1GiB"')
    assert job.run() == 2
    assert all(text in job.err for text in ("2 faults", "mean 'workers'", "mean 'memory'"))
