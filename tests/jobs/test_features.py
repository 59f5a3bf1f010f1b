import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

import sepdask as sd
from sepdask.cli import main

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.integers(0, 100, (2, 9, 20, 24)).astype("uint8")
BANK = sd.SeparableBank([RANDOM.normal(size=(2, n)) for n in (3, 4, 5)], RANDOM.normal(size=(3, 2)))


def responses(channel, bank):
    filters = bank.reconstruct().filters.astype(float)
    shape = (1,) * (channel.ndim - bank.ndim) + bank.size
    return [ndimage.convolve(channel.astype(float), f.reshape(shape)) for f in filters]


def test_responses_are_scipys_and_a_region_is_part_of_them(tmp_path):
    sd.write_features(IMAGE, BANK, tmp_path / "all", axes="czyx", shard=(9, 10, 12))
    full = zarr.open(tmp_path / "all")["0"][:]
    np.testing.assert_allclose(full, [r for c in IMAGE for r in responses(c, BANK)], atol=0.01)
    np.testing.assert_array_equal(full[:3], sd.convolve(IMAGE[0], BANK))
    options = {"channel": 1, "region": "4:5,3:,:17", "voxel_size": (2, 1, 1), "ome_version": "0.4"}
    sd.write_features(IMAGE, BANK, tmp_path / "box", axes="czyx", **options)
    np.testing.assert_array_equal(zarr.open(tmp_path / "box")["0"][:], full[3:, 4:5, 3:, :17])
    assert sd.open_image(tmp_path / "box").z.values.tolist() == [8]
    with pytest.raises(sd.InputError, match="another job"):
        sd.write_features(IMAGE, BANK.basis, tmp_path / "all", axes="czyx")


def test_a_2d_model_gives_normalised_responses_slice_by_slice(tmp_path, make_model):
    model, image = make_model("yx"), IMAGE.astype("float32")
    image[1, 2, 3, 4] = np.nan
    sd.write_features(image, model, tmp_path / "out", axes="tzyx")
    expected = [responses((frame - 50) * 0.03, model.features.banks[0]) for frame in image]
    np.testing.assert_allclose(zarr.open(tmp_path / "out")["0"][:], expected, atol=1e-4)


def test_what_does_not_fit_is_refused(tmp_path, make_model):
    with pytest.raises(sd.InputError, match="3D"):
        sd.write_features(IMAGE[0, 0], BANK, tmp_path / "out")
    with pytest.raises(sd.InputError, match="--channel"):
        sd.write_features(IMAGE, make_model(), tmp_path / "out", axes="czyx")
    with pytest.raises(sd.InputError, match="folder of OME-Zarr"):
        sd.write_features(IMAGE[0], BANK, tmp_path / "out.ome.tif")
    assert not any(tmp_path.iterdir())


def test_a_model_checks_channel_names_and_spacing(tmp_path, make_model):
    model = replace(make_model(n_channels=2), channel_names=("a", "b"), voxel_size=(1, 1, 1))
    image, out = tmp_path / "in.ome.tif", tmp_path / "out"
    tifffile.imwrite(image, IMAGE, metadata={"axes": "CZYX", "Channel": {"Name": ["b", "a"]}})
    with pytest.raises(sd.InputError, match="--channel"):
        sd.write_features(image, model, out)
    with pytest.raises(sd.InputError, match="voxels of 3 x 3 x 3"):
        sd.write_features(image, model, out, channel=["a", "b"], voxel_size=(3, 3, 3))
    with pytest.warns(sd.SepdaskWarning, match="voxels of 3 x 3 x 3"):
        sd.write_features(
            image, model, out, channel=["a", "b"], voxel_size=(3, 3, 3), renormalise=False
        )
    expected = responses((IMAGE[1] - 50.0) * 0.03, model.features.banks[0])
    np.testing.assert_allclose(zarr.open(out)["0"][:4], expected, atol=1e-4)


def test_an_output_of_version_1_resumes(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "features_v1.zarr"
    out = shutil.copytree(fixture, tmp_path / "out")
    image = np.arange(24, dtype="uint8").reshape(4, 6) ** 2
    bank = sd.SeparableBank([[[1.0, 2, 1]], [[1.0, 0, -1]]])
    assert sd.write_features(image, bank, out).voxels == 12
    np.testing.assert_allclose(zarr.open(out)["0"][:], responses(image, bank), atol=1e-3)
    assert sd.verify(out)


def test_many_filters_get_small_shards(tmp_path):
    bank = sd.SeparableBank([np.ones((64, 3))] * 2)
    stored = zarr.create_array(tmp_path / "in", shape=(2**15,) * 2, dtype="u1", chunks=(512, 512))
    plan = sd.write_features(stored, bank, tmp_path / "out", dry_run=True)
    assert np.prod(plan.shard) * 64 * 4 <= 128 * 2**20


def test_the_command_and_the_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("a.tif", IMAGE[0])
    BANK.save("bank.npz")
    with pytest.raises(SystemExit, match="0"):
        main(["features", "a.tif", "--bank", "bank.npz", "--out", "f.zarr", "--json"])
    assert json.loads(capsys.readouterr().out)["complete"]
    (tmp_path / "job.toml").write_text(
        'version = 1\ninputs = "a.tif"\n[[steps]]\nrun = "convert"\nout = "out/{name}.zarr"\n'
        '[[steps]]\nrun = "features"\nbank = "bank.npz"\nout = "out/{name}-f.zarr"\n'
    )
    with pytest.raises(SystemExit, match="0"):
        main(["run", "job.toml"])
    np.testing.assert_array_equal(zarr.open("out/a-f.zarr")["0"][:], zarr.open("f.zarr")["0"][:])
