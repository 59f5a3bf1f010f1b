"""The two-stage route, forced on a tiny image, and conversions that earlier versions began."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.io.image.opening import as_image

FIXTURE = Path(__file__).parents[2] / "fixtures" / "convert_v1"
FRAMES = np.arange(96, dtype="int16").reshape(2, 2, 4, 6) - 9


@pytest.fixture
def staged(monkeypatch, tmp_path):
    monkeypatch.setattr("sepdask.jobs.convert.staging._direct_block", lambda *_: None)
    return tmp_path / "out"


def convert(out, **options):
    return sd.convert(FRAMES, out, axes="tcyx", **options)


def check(out):
    np.testing.assert_array_equal(zarr.open(out)["0"][:], FRAMES)
    assert sd.verify(out)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(("version", "zarr_format"), [("0.4", 2), ("0.5", 3)])
def test_the_layout_outlasts_the_first_stage_and_a_repair(staged, version, zarr_format):
    convert(staged, part="1/2", ome_version=version, chunk=(2, 3), shard=(2, 3))
    convert(staged, part="0/2")
    convert(staged)
    array = zarr.open(staged)["0"]
    assert (array.metadata.zarr_format, array.chunks[-2:]) == (zarr_format, (2, 3))
    check(staged)
    (staged / ("0/1/0/1/1" if version == "0.4" else "0/c/1/0/1/1")).write_bytes(b"junk")
    assert sd.verify(staged, repair=True).shards_dropped == 1
    assert convert(staged).voxels == 6
    check(staged)


def test_damaged_staging_is_named_and_can_be_repaired(staged):
    convert(staged, part="0/2")
    Path(f"{staged}.staging/0/c/0/0/0/0").write_bytes(b"junk")
    with pytest.raises(sd.SepdaskError, match=r"out\.staging"):
        convert(staged)
    assert sd.verify(f"{staged}.staging", repair=True).repaired
    convert(staged)
    check(staged)


def test_overwrite_spares_an_output_with_the_name_of_the_staging(staged):
    other = f"{staged}.staging"
    sd.write_features(FRAMES[0, 0], sd.SeparableBank([[[1.0]], [[1.0]]]), other)
    with pytest.raises(sd.InputError, match="temporary files"):
        convert(staged, overwrite=True)
    np.testing.assert_array_equal(zarr.open(other)["0"][0], FRAMES[0, 0])


@pytest.mark.parametrize("name", ["direct", "staged.staging"])
def test_a_conversion_of_version_1_resumes(tmp_path, name):
    shutil.copytree(FIXTURE / name, tmp_path / name)
    out = tmp_path / name.removesuffix(".staging")
    assert convert(out).blocks_skipped == 1
    check(out)
    assert as_image(out).axes == "tcyx"
    assert (out / ".zgroup").exists() == (name != "direct")
