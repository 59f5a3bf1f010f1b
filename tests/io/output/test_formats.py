"""An OME-Zarr 0.4 output has the guarantees of a 0.5 one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.cli import main
from sepdask.cluster.connect import connect
from sepdask.engine.planning.layout import LayoutOptions, choose_layout
from sepdask.engine.planning.memory import MemoryModel
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import take_inventory
from sepdask.jobs.denoise import settings as denoise_settings
from sepdask.jobs.inspect.info import info

FIXTURES = Path(__file__).parents[2] / "fixtures"
LABELS = "labels/segmentation"
IMAGE = np.random.default_rng(0).normal(50, 60, (2, 11, 531)).astype(np.float32)
MASK = np.indices(IMAGE.shape[1:])[1] >= 150


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def client():
    with connect() as client:
        yield client


@pytest.fixture(scope="module")
def segment(make_model, client):
    model = replace(make_model("yx", classes=(2, 5, 7)), background=5)

    def run(out="out", **options):
        return sd.segment(IMAGE, model, out, axes="tyx", mask=MASK, client=client, **options)

    return run


@pytest.fixture(scope="module")
def clean(segment, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean") / "out"
    return segment(out, ome_version="0.4", chunk=(11, 135)).output


@pytest.fixture
def out(clean):
    return Path(shutil.copytree(clean, "out"))


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_every_level_has_the_values_of_0_5(segment, clean):
    segment("new")
    old, new = (zarr.open_group(out, mode="r") for out in (clean, "new"))
    assert (old.metadata.zarr_format, new.metadata.zarr_format) == (2, 3)
    assert not list(clean.rglob("zarr.json"))
    assert "sepdask/level1" in dict(old.members(max_depth=None))  # foreign files would warn
    for path in ("0", "1", f"{LABELS}/0", f"{LABELS}/1"):
        np.testing.assert_array_equal(old[path][...], new[path][...], strict=True)
        assert sd.open_image(clean / path).identical(sd.open_image(f"new/{path}"))
    assert not (clean / "0/0/0/0/0").exists()  # outside the mask
    assert old.attrs["sepdask"]["job"] == new.attrs["sepdask"]["job"]


def test_parts_are_unfinished_until_a_run_that_names_no_version(segment, clean, client):
    segment(ome_version="0.4", chunk=(11, 135), part="1/2")
    for path in ("out", "out/0", f"out/{LABELS}", f"out/{LABELS}/1"):
        assert not info(path)["finished"]
        with pytest.raises(sd.InputError, match="not finished"):
            sd.open_image(path)
    found = sd.verify("out", client=client)
    assert (found.finished, found.files_damaged, found.shards - found.shards_pending) == (0, 0, 4)
    assert segment().voxels == IMAGE[0].size
    assert files("out") == files(clean)
    assert info("out")["finished"]


def test_only_overwrite_changes_the_version(segment, out):
    with pytest.raises(sd.InputError, match=r"is OME-Zarr 0\.4, which cannot change to 0\.5"):
        segment(ome_version="0.5")
    segment(overwrite=True)
    assert (out / "zarr.json").exists()
    assert not list(out.rglob(".z*"))
    with pytest.raises(sd.InputError, match=r"is OME-Zarr 0\.5, which cannot change to 0\.4"):
        segment(ome_version="0.4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ome_version": 0.4}, "must be the text"),
        ({"ome_version": "0.3"}, "must be one of"),
        ({"ome_version": "0.4", "chunk": 8, "shard": 16}, "has no shards"),
    ],
)
def test_refusals(segment, options, message):
    with pytest.raises(sd.InputError, match=message):
        segment(**options)
    assert not Path("out").exists()


def test_damage_is_found_and_mended(segment, out, clean, client):
    assert sd.verify(out, client=client)
    lost = [".zattrs", ".zgroup", "1/.zarray", "0/1/0/0/2", "sepdask/level1/0.0"]
    flipped = [f"{LABELS}/0/0/0/1", "sepdask/segment/.zattrs", "0/.zarray"]
    for key in lost:
        (out / key).unlink()
    for key in flipped:
        flip(out / key)
    with pytest.raises(sd.InputError, match=r"\.zattrs is damaged.*--repair"):
        segment()
    assert set(sd.verify(out, repair=True, client=client).damage) == {*lost, *flipped}
    with pytest.raises(sd.InputError, match="not finished"):
        sd.open_image(out / LABELS)
    assert segment().voxels == 2 * 11 * 135
    assert files(out) == files(clean)


def test_the_loss_of_any_metadata_file_is_noticed(out):
    folder = OutputFolder.at(out)
    metadata = {key: content for key, content in files(out).items() if "/.z" in f"/{key}"}
    assert len(metadata) == 22
    for key, content in metadata.items():
        (out / key).unlink()
        inventory = take_inventory(folder)
        assert (inventory.damaged, inventory.repairable) == ({key: "missing"}, True)
        (out / key).write_bytes(content)


def test_a_lost_or_changed_chunk_is_never_read(out):
    (out / "0/1/0/0/2").unlink()
    shutil.copy(out / f"{LABELS}/0/0/0/1", out / f"{LABELS}/0/0/0/2")  # which decodes well
    with pytest.raises(sd.InputError, match=r"0/1/0/0/2 .* missing"):
        sd.open_image(out).load()
    with pytest.raises(sd.InputError, match="not what sepdask wrote"):
        sd.open_image(out / LABELS).load()
    shutil.rmtree(out / "sepdask")  # as the message advises for an edit
    edited = zarr.open_array(out / LABELS / "0", mode="r")
    np.testing.assert_array_equal(sd.open_image(out / LABELS), edited)


def test_the_plan_bounds_the_files_and_their_bytes(segment, clean):
    plan = segment(ome_version="0.4", shard=(11, 135), dry_run=True)
    assert (plan.ome_version, plan.chunk, plan.shard) == ("0.4", (11, 135), (11, 135))
    assert "each a file" in str(plan)
    stored = files(clean)
    assert len(stored) <= plan.output_files <= 1.25 * len(stored)
    assert sum(map(len, stored.values())) <= plan.output_bytes


def test_the_plan_warns_of_a_million_files(make_model):
    image = da.zeros((2**13,) * 2, dtype="uint8", chunks=512)
    plan = sd.segment(image, make_model("yx"), "out", ome_version="0.4", chunk=12, dry_run=True)
    assert "So many files" in str(plan)


@pytest.mark.parametrize(
    ("shape", "written_bytes", "block", "chunk"),
    [
        ((128, 128, 128), 2, None, (64, 64, 64)),
        ((1024, 1024, 1024), 2, None, (128, 128, 128)),
        ((1024, 1024, 1024), 2, (96, 256, 1024), (96, 128, 128)),
        ((1024, 1024, 1024), 256, None, (64, 64, 64)),
        ((10**4, 10**4, 10**4), 2, None, (256, 256, 256)),
    ],
)
def test_default_chunks_keep_files_few_and_small(shape, written_bytes, block, chunk):
    work = MemoryModel(shape, 1, (64,) * 3, (5,) * 3, 1, written_bytes)
    layout = choose_layout(work, LayoutOptions(None, None, block, "0.4"))
    assert layout.chunk == layout.shard == chunk


def test_the_stored_finished_output(client):
    out = FIXTURES / "output_v1_ome04" / "done.zarr"
    assert sd.verify(out, client=client)
    assert info(str(out))["classes"] == [0, 1]
    labels = sd.open_image(out / LABELS)
    np.testing.assert_array_equal(labels, sd.open_image(out)[0] > 127)
    assert sd.evaluate(out, labels.to_numpy(), client=client).auc == 1


def test_the_stored_unfinished_output_resumes_with_its_own_dictionary(monkeypatch):
    shutil.copytree(FIXTURES / "output_v1_ome04" / "unfinished.zarr", "out")
    image = np.load(FIXTURES / "denoise_v1" / "image.npy")
    monkeypatch.setattr(denoise_settings.Settings, "estimate", lambda *_: pytest.fail("learned"))
    assert 0 < sd.denoise(image, out="out", method="kronecker").voxels < image.size
    expected = sd.open_image(FIXTURES / "denoise_v1" / "out.zarr")
    np.testing.assert_array_equal(sd.open_image("out"), expected)


def test_the_flag(make_model, capsys):
    zarr.create_array("in.zarr", data=IMAGE[0])
    make_model("yx").save("model")
    command = "segment in.zarr --model model --out out --ome-version 0.4 --json"
    with pytest.raises(SystemExit) as stopped:
        main(command.split())
    assert stopped.value.code == 0
    assert json.loads(capsys.readouterr().out)["provenance"]["job"]["kind"] == "segment"
    assert json.loads(Path("out/.zattrs").read_text())["multiscales"][0]["version"] == "0.4"
