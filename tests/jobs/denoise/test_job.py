"""Denoising into OME-Zarr."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaozarrs
import zarr

import sepdask as sd
from sepdask.cli import main
from sepdask.engine import options as run_options
from sepdask.jobs.denoise import settings as denoise_settings
from sepdask.models.denoising.dictionaries import KroneckerDictionary

FIXTURE = Path(__file__).parents[2] / "fixtures" / "denoise_v1"
RAMP = 200 + 90 * np.sin(np.arange(72) / 2) * np.cos(np.arange(60) / 3)[:, None]
PLANE = np.random.default_rng(0).normal(RAMP, 8).astype(np.uint16)
HAAR = KroneckerDictionary([[[1, 1], [1, -1]]] * 3)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("in.zarr", data=PLANE, chunks=(16, 16))


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def interrupt(out):
    """Make a finished output look as it did before its last two shards."""
    for entry in sorted(Path(out, "sepdask/denoise").glob("c.*"))[-2:]:
        entry.unlink()
    for shard in sorted(Path(out, "0/c").glob("*/*"))[-2:]:
        shard.unlink()
    root = Path(out, "zarr.json")
    root.write_text(root.read_text().replace('"complete": true', '"complete": false'))


def forbid(monkeypatch, module, *names):
    for name in names:
        monkeypatch.setattr(module, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran"))


@pytest.mark.parametrize("block", [(3, 5, 7), (9, 4, 100)])
def test_blocks_never_show(block):
    image = np.random.default_rng(0).normal(RAMP[:12, :14], 8, (2, 2, 9, 12, 14)).astype("f4")
    mask = RAMP[None, :12, :14].repeat(9, 0) > 150
    options = {"sigma": [8, 0], "dictionary": HAAR, "axes": "tczyx", "mask": mask}
    sd.denoise(image, out="out", block=block, **options)
    yaozarrs.validate_zarr_store("out")
    assert sd.open_image("out").dims == tuple("tczyx")
    np.testing.assert_array_equal(zarr.open_array("out/0")[:], sd.denoise(image, **options))


def test_real_workers_learn_and_write_what_threads_return():
    sd.denoise("in.zarr", out="out", block=32, workers=2, method="kronecker")
    expected = sd.denoise(sd.open_image("in.zarr"), method="kronecker").compute()
    np.testing.assert_array_equal(zarr.open_array("out/0")[:], expected)
    assert sd.psnr(expected, RAMP) > sd.psnr(PLANE, RAMP) + 3


def test_resuming_neither_estimates_nor_learns_again(monkeypatch):
    sd.denoise("in.zarr", out="out", shard=32)
    finished = files("out")
    interrupt("out")
    forbid(monkeypatch, denoise_settings, "fit_dictionary", "choose_noise")
    assert 0 < sd.denoise("in.zarr", out="out").voxels < PLANE.size
    assert files("out") == finished
    forbid(monkeypatch, run_options, "connect")
    assert sd.denoise("in.zarr", out="out").voxels == 0


def test_other_jobs_and_damaged_findings_are_refused(monkeypatch):
    sd.denoise("in.zarr", out="out", sigma=0)
    forbid(monkeypatch, denoise_settings, "fit_dictionary", "choose_noise")
    others = {"sigma": 3}, {"stride": 2}, {"dtype": "f4"}, {"refine": False}, {"sigma": None}
    for options in others:
        with pytest.raises(sd.InputError, match="another job"):
            sd.denoise("in.zarr", out="out", **{"sigma": 0} | options)
    stored = Path("out/sepdask/findings/zarr.json")
    stored.write_text(stored.read_text().replace("0.0", "1.0"))
    with pytest.raises(sd.InputError, match="its stored estimates"):
        sd.denoise("in.zarr", out="out", sigma=0)
    assert sd.denoise("in.zarr", out="out", sigma=0, overwrite=True).voxels == PLANE.size
    with pytest.raises(sd.InputError, match="inputs are never changed"):
        sd.denoise("in.zarr", out="in.zarr", overwrite=True)
    Path("file").touch()
    with pytest.raises(sd.InputError, match="cannot be created"):
        sd.denoise("in.zarr", out="file/out")


def test_nan_in_a_stored_image_is_named():
    image = np.stack([RAMP, RAMP])
    image[1, 20, 33] = np.nan
    zarr.create_array("nan.zarr", data=image)
    with pytest.raises(sd.InputError, match="c=1, y=20, x=33"):
        sd.denoise("nan.zarr", out="out", sigma=0, axes="cyx", block=32)


def test_an_output_of_version_1_opens_and_resumes():
    shutil.copytree(FIXTURE / "out.zarr", "out")
    stored = sd.open_image("out").to_numpy()
    assert not sd.denoise(np.load(FIXTURE / "image.npy"), out="out", method="kronecker").voxels
    interrupt("out")
    assert sd.denoise(np.load(FIXTURE / "image.npy"), out="out", method="kronecker").voxels
    np.testing.assert_array_equal(sd.open_image("out"), stored)


def test_command(capsys):
    atoms = KroneckerDictionary([[[1, 1], [1, -1]]] * 2)
    atoms.save("atoms")
    flags = "--dictionary atoms --stride 2,1 --noise poisson --gain 0.3 --offset 0 --dtype float32"
    with pytest.raises(SystemExit) as stopped:
        main(f"denoise in.zarr --out out {flags} --json".split())
    assert stopped.value.code == 0
    assert json.loads(capsys.readouterr().out)["noise"] == [{"gain": 0.3, "offset": 0}]
    options = {"noise": "poisson", "gain": 0.3, "offset": 0, "dtype": "f4", "stride": (2, 1)}
    expected = sd.denoise(PLANE, dictionary=atoms, **options)
    np.testing.assert_array_equal(sd.open_image("out"), expected)
