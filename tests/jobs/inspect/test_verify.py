import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from distributed import Client

import sepdask as sd
from sepdask.cluster.local import thread_cluster
from sepdask.io.output.local_folder import LocalFolder
from sepdask.io.output.metadata_copy import copy_document
from sepdask.io.output.record import Record

FIXTURES = Path(__file__).parents[2] / "fixtures"


def contents(out):
    return {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def client():
    with thread_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def job(make_model, client):
    """Two frames, with 5, 3 and 2 shards to a frame in the levels. The first is masked out."""
    image = np.random.default_rng(0).integers(0, 100, (2, 6, 1100), np.uint8)
    mask = np.broadcast_to(np.arange(1100) >= 255, (6, 1100))
    model, layout = make_model("yx"), {"chunk": (3, 85), "shard": (6, 255)}
    return lambda out: sd.segment(image, model, out, mask=mask, axes="tyx", client=client, **layout)


@pytest.fixture(scope="module")
def clean(job, tmp_path_factory):
    return job(tmp_path_factory.mktemp("clean") / "out.zarr").output


@pytest.fixture
def out(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "out.zarr")


@pytest.fixture
def verify(client):
    return lambda out, **options: sd.verify(out, client=client, **options)


def test_a_whole_output_passes_and_is_not_touched(out, clean, verify):
    found = verify(out, repair=True)
    assert found
    assert (found.shards, found.damage, found.repaired) == (20, {}, False)
    assert contents(out) == contents(clean)


def test_repair_makes_again_only_the_damage_and_what_came_from_it(out, clean, job, verify):
    (out / "0/c/1/0/0/3").write_bytes(b"x")
    assert not verify(out)
    sd.open_image(out)  # without repair, nothing is marked
    found = verify(out, repair=True)
    assert (list(found.damage), found.shards_dropped) == (["0/c/1/0/0/3"], 3)
    dropped = {"sepdask/segment/c.8.0.0", "sepdask/level1/c.4.0.0", "sepdask/level2/c.2.0.0"}
    assert contents(clean).keys() - contents(out).keys() == dropped
    for image in (out, out / "labels/segmentation"):
        with pytest.raises(sd.InputError, match="not finished"):
            sd.open_image(image)
    pending = verify(out)
    assert (pending.ok, pending.shards_pending, pending.damage) == (False, 3, {})
    assert job(out).voxels == 6 * 255
    assert contents(out) == contents(clean)


@pytest.mark.parametrize(
    ("key", "harm", "problem"),
    [
        ("1/c/0/0/0/1", lambda b: b[:-1], "were written"),
        ("labels/segmentation/2/c/0/0/0", lambda b: bytes([b[0] ^ 1]) + b[1:], "checksum"),
        ("0/c/0/0/0/0", lambda b: b"", "there is no file"),
        ("0/c/0/0/0/4", None, "missing"),
        ("sepdask/segment/c.1.0.0", lambda b: bytes([b[0] ^ 1]) + b[1:], "damaged"),
        ("sepdask/level1/c.0.0.0", None, "missing"),
        ("zarr.json", None, "missing"),
        ("zarr.json", lambda b: b.replace(b"2.0", b"3.0"), "damaged"),
        ("zarr.json", lambda b: b.replace(b'"format_version": 1', b'"format_version": 3'), "dam"),
        ("0/zarr.json", lambda b: b.replace(b"1100", b"1000"), "damaged"),
        ("labels/zarr.json", lambda b: b"[1]", "damaged"),
        ("labels/segmentation/zarr.json", None, "missing"),
        ("sepdask/level1/zarr.json", lambda b: b[:50], "damaged"),
        ("sepdask/zarr.json", lambda b: b.replace(b"1100", b"1000"), "damaged"),
    ],
)
def test_damage_is_found_and_mended(out, clean, job, verify, key, harm, problem):
    if harm is None:
        (out / key).unlink()
    else:
        (out / key).write_bytes(harm(contents(out).get(key)))
    found = verify(out, repair=True)
    assert list(found.damage) == [key]
    assert problem in found.damage[key]
    job(out)
    assert contents(out) == contents(clean)


@pytest.mark.parametrize("steps", range(7))
def test_a_repair_that_is_cut_short_hides_nothing(out, clean, job, verify, monkeypatch, steps):
    (out / "0/c/0/0/0/2").unlink()
    left = iter(range(steps))

    def dying(method):
        def call(*arguments):
            if next(left, None) is None:
                raise SystemExit
            method(*arguments)

        return call

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LocalFolder, "delete", dying(LocalFolder.delete))
        patch.setattr(LocalFolder, "write", dying(LocalFolder.write))
        verify(out, repair=True)
        raise SystemExit
    if contents(clean).keys() - contents(out).keys() != {"0/c/0/0/0/2"}:
        with pytest.raises(sd.InputError, match="not finished"):
            sd.open_image(out)
    assert not verify(out, repair=True)
    job(out)
    assert contents(out) == contents(clean)


def test_metadata_lost_with_its_copy_is_beyond_repair(out, verify):
    for key in ("sepdask/zarr.json", "1/zarr.json"):
        (out / key).unlink()
    before = contents(out)
    found = verify(out, repair=True)
    assert list(found.damage) == ["1/zarr.json", "sepdask/zarr.json"]
    assert (found.repairable, found.repaired, contents(out)) == (False, False, before)


def test_a_copy_cannot_send_a_repair_outside_the_output(out, verify):
    documents = json.loads((out / "sepdask/zarr.json").read_text())["attributes"]["copy"]
    forged = copy_document(
        documents | {"../zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": {}}}
    )
    (out / "sepdask/zarr.json").write_text(json.dumps(forged))
    assert list(verify(out, repair=True).damage) == ["sepdask/zarr.json"]
    assert list(out.parent.iterdir()) == [out]


def test_what_is_not_an_output_is_refused(out, clean, verify, tmp_path):
    for place in (tmp_path, out / "labels/segmentation", out / "zarr.json"):
        with pytest.raises(sd.InputError, match="not a sepdask output"):
            verify(place, repair=True)
    with pytest.raises(FileNotFoundError):
        verify(tmp_path / "absent")
    assert contents(out) == contents(clean)


def test_stored_outputs_verify(verify):
    assert verify(FIXTURES / "output_v1_done.zarr")
    assert verify(FIXTURES / "denoise_v1/out.zarr")
    found = verify(FIXTURES / "output_v1_unfinished.zarr")
    assert (found.ok, found.shards, found.shards_pending, found.damage) == (False, 2, 1, {})


def test_a_stored_copy_of_the_metadata_restores_it(verify, tmp_path):
    stored = FIXTURES / "output_v1_copy.zarr"
    assert verify(stored)
    out = shutil.copytree(stored, tmp_path / "out.zarr")
    (out / "1/zarr.json").unlink()
    assert verify(out, repair=True).damage == {"1/zarr.json": "missing"}
    assert contents(out)["1/zarr.json"] == contents(stored)["1/zarr.json"]


def test_only_the_shards_that_exist_are_visited(verify, client, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "in", shape=(40960,) * 3, chunks=(256,) * 3, dtype="u2")
    out = sd.convert(
        tmp_path / "in", tmp_path / "out", shard=256, part=f"7/{160**3}", client=client
    ).output
    entry, visited = Record.entry, []
    monkeypatch.setattr(Record, "entry", lambda *a: (visited.append(a[2]), entry(*a))[1])
    found = verify(out)
    assert (visited, found.shards - found.shards_pending, found.damage) == ([7], 1, {})
    assert found.shards > 160**3
