"""Overwriting: the old result outlasts every failure, and no one else's file is touched."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.engine.replacement import finish_swap, remove_output, replacement_of, swap_in
from sepdask.errors import OutputExistsError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.local_folder import LocalFolder

OLD = np.full((8, 8), 7, "u1")
NEW = np.kron(np.eye(2, dtype="u1"), np.ones((4, 4), "u1"))  # two shards have no file
USERS = ["notes.txt", "0/.DS_Store", "0/c/0/9", "0/c/0/0.bak", "a.1f.partial", "sepdask/mine"]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def client():
    with connect() as threads:
        yield threads


@pytest.fixture
def convert(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return lambda image, out="out", **o: sd.convert(image, out, **{"shard": 4} | o, client=client)


def files(folder="out"):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def add_users_files():
    for key in USERS:
        Path("out", key).parent.mkdir(exist_ok=True, parents=True)
        Path("out", key).write_text(key)
    return {key: key.encode() for key in USERS}


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    "versions", [("0.4", "0.4"), ("0.4", "0.5"), ("0.5", "0.4"), ("0.5", "0.5")]
)
def test_other_files_and_nested_outputs_stay(convert, versions):
    convert(OLD, ome_version=versions[0])
    convert(OLD, "out/labels/nested", part="0/2")
    Path("out/labels/nested/0/c/0/0.1f.partial").touch()
    nested = {f"labels/nested/{key}": data for key, data in files("out/labels/nested").items()}
    theirs = add_users_files() | nested
    Path("out/empty").mkdir()
    Path("out/link").symlink_to("nowhere")
    convert(NEW, ome_version=versions[1], overwrite=True)
    convert(NEW, "fresh", ome_version=versions[1])
    assert files() == files("fresh") | theirs
    assert names() == ["fresh", "out"]
    remove_output(OutputFolder.at("out"))
    assert files() == theirs
    assert Path("out/empty").is_dir() and Path("out/link").is_symlink()


def test_files_and_folders_change_places_when_the_axes_change(convert):
    for number, image in enumerate([OLD, np.stack([NEW] * 5), NEW]):
        axes = "zyx"[-image.ndim :]
        convert(image, axes=axes, overwrite=True)
        convert(image, f"fresh{number}", axes=axes)
        assert files() == files(f"fresh{number}")
    remove_output(OutputFolder.at("out"))
    assert not Path("out").exists()


@pytest.mark.parametrize("key", ["0/c/0/2", "0/c/2", "0/c/0/3/notes.txt"])
def test_a_file_in_the_way_is_refused_before_any_work(convert, key):
    convert(OLD)
    Path("out", key).parent.mkdir(exist_ok=True)
    Path("out", key).write_text("mine")
    before = files(".")
    with pytest.raises(OutputExistsError, match=f"{key} is in the way"):
        convert(OLD, shard=2, overwrite=True)
    assert files(".") == before


def test_attributes_and_label_images_that_others_added_stay(convert, make_model, client):
    def segment(image, **options):
        sd.segment(image, make_model("yx"), "out", client=client, **options)

    def check():
        assert zarr.open_group("out").attrs["animal"] == 7
        assert zarr.open_group("out/labels").attrs["ome"]["labels"] == ["segmentation", "mine"]
        assert sd.verify("out", client=client)

    image = np.random.default_rng(0).normal(50, 30, (2, 8, 8))
    segment(image[0])
    zarr.open_group("out").attrs["animal"] = 7
    labels = zarr.open_group("out/labels")
    labels.attrs["ome"] = labels.attrs["ome"] | {"labels": ["segmentation", "mine"]}
    check()
    Path("out/0/c/0/0/0").unlink()
    assert sd.verify("out", repair=True, client=client).repaired
    segment(image[0])
    check()
    segment(image[1], overwrite=True)
    check()


@pytest.mark.parametrize("again", [{"overwrite": True}, {}])
def test_a_stopped_replacement_leaves_the_old_result_and_resumes(convert, monkeypatch, again):
    def stop(*_):
        raise KeyboardInterrupt

    convert(OLD)
    before = files()
    with monkeypatch.context() as patch, pytest.raises(sd.StoppedError, match="still there"):
        patch.setattr("sepdask.engine.target.mark_complete", stop)
        convert(NEW, overwrite=True)
    assert convert(OLD).voxels == 0
    assert files() == before
    assert convert(NEW, **again).voxels == 0
    np.testing.assert_array_equal(sd.open_image("out"), NEW)
    assert names() == ["out"]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_abandoned_replacement_is_removed(convert, is_deleted):
    convert(OLD)
    convert(NEW, ".out.replacement", part="0/2")
    if is_deleted:
        shutil.rmtree("out")
    convert(OLD + 1, overwrite=True)
    np.testing.assert_array_equal(sd.open_image("out"), OLD + 1)
    assert names() == ["out"]


@pytest.mark.parametrize("versions", [("0.5", "0.5"), ("0.4", "0.5"), ("0.5", "0.4")])
def test_a_swap_can_be_killed_at_every_step(convert, monkeypatch, tmp_path, versions):
    convert(OLD, ome_version=versions[0])
    theirs, old = add_users_files(), files()
    convert(NEW, "fresh", ome_version=versions[1])
    expected = files("fresh") | theirs
    for steps in itertools.count():
        out = shutil.copytree("out", tmp_path / str(steps) / "out")
        shutil.copytree("fresh", out.with_name(".out.replacement"))
        left = iter(range(steps))

        def dying(method, left=left):
            def call(*arguments, **options):
                if next(left, None) is None:
                    raise Killed
                return method(*arguments, **options)

            return call

        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, dying(getattr(Path, name)))
            swap_in(LocalFolder(out))
            break
        with suppress(sd.InputError):
            assert (values := sd.open_image(out).values).tolist() in (OLD.tolist(), NEW.tolist())
            assert values[0, 0] == 1 or old.items() <= files(out).items()
        if steps % 16:
            swap_in(LocalFolder(out))
        else:
            assert convert(NEW, out, ome_version=versions[1], overwrite=True).voxels == 0
        assert files(out) == expected
        assert list(out.parent.iterdir()) == [out]
    assert steps > 20


def test_two_runs_can_finish_one_swap(convert, monkeypatch):
    convert(OLD)
    convert(NEW, ".out.replacement")
    expected, move_all = files(".out.replacement"), LocalFolder.move_all

    def move_half_first(source, keys, target):
        monkeypatch.setattr(LocalFolder, "move_all", move_all)
        move_all(source, keys[::2], target)
        finish_swap(target)
        move_all(source, keys, target)

    monkeypatch.setattr(LocalFolder, "move_all", move_half_first)
    swap_in(OutputFolder.at("out"))
    assert (files(), names()) == (expected, ["out"])


def test_a_swap_whose_source_was_deleted_never_ends_as_finished(convert, monkeypatch):
    convert(OLD)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(LocalFolder, "move_all", None)
        convert(NEW, overwrite=True)
    with pytest.raises(sd.InputError, match="being replaced"):
        sd.verify("out", repair=True)
    shutil.rmtree(replacement_of(OutputFolder.at("out")).location)
    with pytest.raises(sd.SepdaskError, match="has gone"):
        convert(NEW, overwrite=True)
    assert not json.loads(files()["zarr.json"])["attributes"]["sepdask"]["complete"]
