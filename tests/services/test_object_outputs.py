import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sepdask as sd
from sepdask.cluster.connect import connect
from sepdask.io.output.object_folder import ObjectFolder
from sepdask.jobs.inspect.info import info

IMAGE = np.random.default_rng(0).integers(0, 100, (300, 520), np.uint8)


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def model(make_model):
    return make_model("yx")


@pytest.fixture(scope="module")
def local(model, tmp_path_factory):
    out = sd.segment(IMAGE, model, tmp_path_factory.mktemp("local") / "out", shard=256).output
    return {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}


def files(s3, url):
    root = url.removeprefix("s3://")
    return {path[len(root) + 1 :]: s3.cat_file(path) for path in s3.find(root)}


def test_parts_that_start_together_give_the_local_bytes(model, local, s3, bucket, monkeypatch):
    out, together, create = f"{bucket}/out", threading.Barrier(3, timeout=60), ObjectFolder.create
    won = []

    def create_together(*arguments, **options):
        together.wait()
        won.append(create(*arguments, **options))
        return won[-1]

    def run(number):
        sd.segment(IMAGE, model, out, shard=256, part=f"{number}/4", client=client)

    monkeypatch.setattr(ObjectFolder, "create", create_together)
    with connect() as client, ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert sum(won) <= 1
    assert not info(out)["finished"]
    with pytest.raises(sd.InputError, match="not finished"):
        sd.open_image(out)
    report = sd.segment(IMAGE, model, out)
    assert report.output == out and report.voxels < IMAGE.size / 4
    assert files(s3, out) == local
    assert info(f"{out}/labels/segmentation")["finished"]
    assert sd.segment(IMAGE, model, out).voxels == 0


def test_damage_is_found_and_mended(model, local, s3, bucket):
    out = f"{bucket}/out"
    sd.segment(IMAGE, model, out, shard=256)
    assert sd.verify(out)
    s3.rm(f"{out}/0/c/0/0/0")
    s3.pipe(f"{out}/0/c/0/1/1", b"short")
    s3.pipe(f"{out}/0/zarr.json", b"{}")
    assert set(sd.verify(out, repair=True).damage) == {"0/c/0/0/0", "0/c/0/1/1", "0/zarr.json"}
    assert 0 < sd.segment(IMAGE, model, out).voxels < IMAGE.size
    assert files(s3, out) == local


@pytest.mark.parametrize("steps", [1, 4])
def test_a_run_killed_while_creating_is_resumed(model, local, s3, bucket, monkeypatch, steps):
    out, write, left = f"{bucket}/out", ObjectFolder._write_if_absent, iter(range(steps))

    def dying(*arguments):
        if next(left, None) is None:
            raise Killed
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ObjectFolder, "_write_if_absent", dying)
        sd.segment(IMAGE, model, out, shard=256)
    sd.segment(IMAGE, model, out)
    assert files(s3, out) == local


@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_killed_while_replacing_loses_nothing(model, local, s3, bucket, monkeypatch, steps):
    out, copy, left = f"{bucket}/out", ObjectFolder._copy, iter(range(steps))

    def dying(*arguments):
        if next(left, None) is None:
            raise Killed
        copy(*arguments)

    sd.segment(IMAGE[::-1], model, out, shard=128)
    s3.pipe(f"{out}/labels/proofread/strokes", b"mine")
    with pytest.raises(sd.InputError, match="another job"):
        sd.segment(IMAGE, model, out)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ObjectFolder, "_copy", dying)
        sd.segment(IMAGE, model, out, shard=256, overwrite=True)
    with pytest.raises(sd.InputError):
        sd.open_image(f"{out}/labels/segmentation")
    assert sd.segment(IMAGE, model, out, shard=256, overwrite=True).voxels == 0
    assert files(s3, out) == local | {"labels/proofread/strokes": b"mine"}
    assert len(s3.ls(bucket)) == 1


def test_what_is_not_an_output_is_left_alone(model, s3, bucket):
    s3.pipe(f"{bucket}/mine/notes.txt", b"notes")
    refusals = {
        f"{bucket}/mine": "not a sepdask output",
        f"{bucket}/mine/notes.txt": "not a sepdask output",
        bucket: "Give a bucket and a name",
        "s3://no-such-bucket/out": "does not exist",
        "https://127.0.0.1/out": "cannot be written to",
    }
    for out, reason in refusals.items():
        with pytest.raises(sd.InputError, match=reason):
            sd.segment(IMAGE, model, out, overwrite=True)
    with pytest.raises(sd.InputError, match="contains the image"):
        sd.segment(f"{bucket}/out/image.zarr", model, f"{bucket}/out")
    sd.segment(IMAGE, model, f"{bucket}/planned", dry_run=True)
    assert files(s3, bucket) == {"mine/notes.txt": b"notes"}


def test_a_graph_and_its_branches_go_to_a_store_but_over_no_other_file(s3, bucket, tmp_path):
    mask, names = np.pad(np.ones((3, 40), bool), 4), {"graph": "g.swc", "branches": "b.csv"}
    for folder in (tmp_path, f"{bucket}/graphs"):
        sd.measure_tubes(mask, tmp_path / "out", **{k: f"{folder}/{n}" for k, n in names.items()})
    stored = files(s3, f"{bucket}/graphs")
    assert stored == {name: (tmp_path / name).read_bytes() for name in names.values()}
    with pytest.raises(sd.InputError, match="never replaced"):
        sd.measure_tubes(mask, tmp_path / "other", graph=f"{bucket}/graphs/g.swc")


def test_objects_and_tubes_give_the_local_bytes_and_tables(s3, bucket, tmp_path):
    mask = np.zeros(IMAGE.shape, bool)
    mask[100:105], mask[200:, 254:259] = True, True
    for job in (sd.label_objects, sd.measure_tubes):
        name, tables = job.__name__, [tmp_path / f"{job.__name__}{i}.csv" for i in range(2)]
        out = job(mask, tmp_path / name, shard=256, table=tables[0]).output
        job(mask, f"{bucket}/{name}", shard=256, table=tables[1])
        here = {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}
        assert files(s3, f"{bucket}/{name}") == here
        assert tables[0].read_text() == tables[1].read_text()
