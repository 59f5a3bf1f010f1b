import itertools
import json
import pickle
import shutil
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import sepdask as sd
from sepdask.cli import main
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.inspect.info import info
from sepdask.storage import retries
from sepdask.storage.access import configured
from sepdask.storage.patterns import glob_urls

IMAGE = np.random.default_rng(0).integers(1, 100, (300, 520), np.uint8)
LAYOUTS = {
    "sharded.zarr": {"chunks": (32, 64), "shards": (128, 256)},
    "plain": {"chunks": (100, 200), "zarr_format": 2},
    "odd.zarr": {"chunks": (100, 200), "filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
}


@pytest.fixture(scope="module")
def model(make_model):
    return make_model("yx")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("inputs")
    for name, layout in LAYOUTS.items():
        zarr.create_array(folder / name, data=IMAGE, **layout)
    tifffile.imwrite(folder / "raw.tif", IMAGE)
    tifffile.imwrite(folder / "tiled.tif", IMAGE, tile=(64, 64), compression="zlib")
    Image.fromarray(IMAGE).save(folder / "image.png")
    Image.fromarray((IMAGE > 50).astype(np.uint8)).save(folder / "labels.png")
    sd.segment(IMAGE, model, folder / "out.zarr", shard=256)
    return folder


@pytest.fixture
def inputs(folder, s3, bucket):
    files = (path for path in folder.rglob("*") if path.is_file())
    s3.pipe({f"{bucket}/{path.relative_to(folder)}": path.read_bytes() for path in files})
    return bucket


@pytest.fixture
def public(inputs, s3):
    name = inputs.removeprefix("s3://")
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3.call_s3("put_bucket_policy", Bucket=name, Policy=policy)
    return inputs


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.001, 0.002))


@contextmanager
def proxy(minio, fault):
    """``fault(request)`` gives a status, "cut" for half a body, "whole" (no Range) or None."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if isinstance(kind := fault(self), int):
                return self.send_error(kind)
            if kind == "whole":
                del self.headers["Range"]
            upstream = HTTPConnection(minio.address)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            content = answer.read()
            upstream.close()
            self.send_response_only(answer.status)
            for header in answer.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.close_connection |= kind == "cut"
            self.wfile.write(content[: len(content) // 2] if kind == "cut" else content)

        do_GET = do_HEAD = do_PUT = do_DELETE = relay

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def read(location):
    return as_image(location).read(Region((7, 30), (290, 511)))[0]


def assert_same(output, expected):
    for inside in ("", "/labels/segmentation"):
        np.testing.assert_array_equal(*(sd.open_image(f"{o}{inside}") for o in (output, expected)))


def command(line):
    with pytest.raises(SystemExit) as ended:
        main(line.split())
    return ended.value.code


def test_every_format_is_read_from_a_store_and_from_the_web(public, minio):
    with proxy(minio, lambda _: "whole") as without_ranges:
        roots = [public, *(public.replace("s3:/", host) for host in (minio.url, without_ranges))]
        for root, name in itertools.product(roots, [*LAYOUTS, "raw.tif", "tiled.tif", "image.png"]):
            np.testing.assert_array_equal(read(f"{root}/{name}"), IMAGE[7:290, 30:511])
    with pytest.raises(sd.InputError, match="There is no file"):
        read(f"{public}/none.tif")
    assert glob_urls(f"{public}/*.tif") == [f"{public}/raw.tif", f"{public}/tiled.tif"]
    assert glob_urls(f"{public}/**/[os]*.zarr") == [
        f"{public}/{name}.zarr" for name in ("odd", "out", "sharded")
    ]
    with pytest.raises(sd.InputError, match="does not exist"):
        glob_urls("s3://no-such-bucket/*.tif")


def test_a_wide_stack_is_read_by_rows(s3, bucket, tmp_path):
    stack = np.random.default_rng(1).integers(0, 2**16, (5, 400, 700)).astype(">u2")
    tifffile.imwrite(tmp_path / "a.tif", stack, byteorder=">", metadata={"axes": "ZYX"})
    s3.pipe(f"{bucket}/a.tif", (tmp_path / "a.tif").read_bytes())
    region = Region((1, 50, 9), (4, 333, 600))
    found = as_image(f"{bucket}/a.tif").read(region)[0]
    np.testing.assert_array_equal(found, stack[region.slices])


def test_train_segment_and_denoise_give_what_they_do_locally(inputs, folder, tmp_path):
    for source, target in ((folder, tmp_path), (inputs, inputs)):
        train = (
            f"train --image {source}/sharded.zarr --labels {source}/labels.png --filters 2 "
            f"--size 3 --rank 2 --samples 1000 --classifier logistic --out {target}/model"
        )
        assert command(train) == 0
        assert command(train) == 2
        image = f"{source}/tiled.tif --mask {source}/labels.png"
        assert command(f"segment {image} --model {target}/model --out {target}/seg") == 0
    assert info(f"{inputs}/model")["sha256"] == info(f"{tmp_path}/model")["sha256"]
    assert_same(f"{inputs}/seg", tmp_path / "seg")
    with pytest.raises(sd.InputError, match="never replaced"):
        sd.load(f"{inputs}/model").save(f"{inputs}/raw.tif")

    small = IMAGE[:40, :40]
    sd.learn_dictionary(small, size=4, n_atoms=16, iterations=1).save(f"{inputs}/atoms")
    for target in (tmp_path, inputs):
        sd.denoise(small, out=f"{target}/clean", sigma=5, dictionary=f"{inputs}/atoms")
    np.testing.assert_array_equal(*(sd.open_image(f"{t}/clean") for t in (tmp_path, inputs)))


def test_each_request_may_meet_an_internal_error(inputs, folder, model, minio, hasty):
    seen = set()

    def fail_once(request):
        is_new = (key := (request.command, request.path)) not in seen
        seen.add(key)
        return 500 if is_new else None

    with proxy(minio, fail_once) as endpoint, configured(endpoint=endpoint):
        sd.segment(f"{inputs}/sharded.zarr", model, f"{inputs}/new", shard=256)
    assert {method for method, _ in seen} >= {"GET", "HEAD", "PUT"}
    assert_same(f"{inputs}/new", folder / "out.zarr")


def test_a_store_without_conditional_puts_is_named(bucket, minio):
    with (
        proxy(minio, lambda request: 501 if request.headers["If-None-Match"] else None) as endpoint,
        configured(endpoint=endpoint),
        pytest.raises(sd.InputError, match="does not support conditional puts"),
    ):
        sd.convert(IMAGE, f"{bucket}/out")


def test_a_restart_midway_changes_nothing(inputs, folder, model, minio, monkeypatch):
    from sepdask.io.output.record import Record

    commit, numbers = Record.commit, itertools.count()
    restart = threading.Timer(2, minio.start)

    def commit_and_stop(*arguments):
        commit(*arguments)
        if next(numbers) == 1:
            minio.stop()
            restart.start()

    # Only patience outlasts the outage.
    monkeypatch.setattr(retries, "PAUSES", (0.01, 1))
    monkeypatch.setattr(Record, "commit", commit_and_stop)
    try:
        sd.segment(f"{inputs}/sharded.zarr", model, f"{inputs}/new", shard=256, block=256)
    finally:
        restart.join()
    assert_same(f"{inputs}/new", folder / "out.zarr")


def test_503s_and_cut_bodies_change_nothing(inputs, folder, model, minio, hasty):
    faults = itertools.cycle([None, None, 503, None, "cut", None, None])
    with proxy(minio, lambda _: next(faults)) as endpoint, configured(endpoint=endpoint):
        sd.segment(f"{inputs}/sharded.zarr", model, f"{inputs}/new", shard=256)
    assert_same(f"{inputs}/new", folder / "out.zarr")
    assert sd.verify(f"{inputs}/new")


@pytest.mark.parametrize("fault", [403, 503, "cut"])
def test_a_chunk_that_keeps_failing_is_never_empty(public, minio, hasty, fault):
    def on_chunks(request):
        return fault if request.path.endswith(("/c/1/1", "/1.1")) else None

    with proxy(minio, on_chunks) as endpoint, configured(endpoint=endpoint):
        for root, name in itertools.product((public, public.replace("s3:/", endpoint)), LAYOUTS):
            with pytest.raises(sd.InputError, match=r"1[./]1.* cannot be read"):
                read(f"{root}/{name}")


def test_what_is_lost_is_told_from_what_is_empty(inputs, s3):
    s3.rm([f"{inputs}/sharded.zarr/c/0/0", f"{inputs}/out.zarr/labels/segmentation/0/c/0/0"])
    assert not read(f"{inputs}/sharded.zarr")[:100, :200].any()
    with pytest.raises(sd.InputError, match="verify --repair"):
        read(f"{inputs}/out.zarr/labels/segmentation")
    for content in (b"", s3.cat_file(f"{inputs}/sharded.zarr/c/0/1")[:-9]):
        s3.pipe(f"{inputs}/sharded.zarr/c/0/1", content)
        with pytest.raises(sd.InputError, match="c/0/1 is damaged"):
            read(f"{inputs}/sharded.zarr")
    opened = [as_image(f"{inputs}/{name}") for name in LAYOUTS]
    s3.rm(inputs, recursive=True)
    for source in opened:
        with pytest.raises(sd.InputError, match="has gone"):
            read(source)


def test_a_changed_input_is_noticed(inputs, s3, model):
    def run():
        return sd.segment(f"{inputs}/plain", model, f"{inputs}/out", shard=256, part="0/6")

    run()
    assert run().blocks_skipped == 1
    s3.copy(f"{inputs}/plain/0.0", f"{inputs}/plain/0.1")
    with pytest.raises(sd.InputError, match="chunk files were rewritten"):
        run()


def test_settings_travel_and_secrets_do_not(public, minio, monkeypatch, hasty):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(sd.InputError, match="access was denied"):
        read(f"{public}/sharded.zarr")
    with configured(anonymous=[public]):
        sent = pickle.dumps(
            (as_image(f"{public}/sharded.zarr"), OutputFolder.at(f"{public}/plain"))
        )
        assert not OutputFolder.at(f"{public}-private/out").url.access.anonymous
    assert b"hunter2" not in sent
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    source, folder = pickle.loads(sent)
    np.testing.assert_array_equal(read(source), IMAGE[7:290, 30:511])
    assert folder.exists(".zarray")
    with pytest.raises(sd.InputError, match="does not answer"):
        read(f"{public}/raw.tif")
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    monkeypatch.setenv("SEPDASK_ANONYMOUS", "1")
    np.testing.assert_array_equal(read(f"{public}/raw.tif"), IMAGE[7:290, 30:511])


def test_containers_and_slices_at_a_url(tmp_path, s3, bucket):
    stack = np.stack([IMAGE, IMAGE + 1, IMAGE + 2])
    np.save(tmp_path / "a.npy", stack)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("in/raw", data=stack, chunks=(1, 64, 64), compression=1)
        file["other"] = IMAGE
    zarr.create_array(tmp_path / "a.zarr", data=stack, chunks=(1, 50, 65), shards=(3, 300, 520))
    shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path, "a.zarr")
    (tmp_path / "slices").mkdir()
    for z, plane in enumerate(stack, 9):
        tifffile.imwrite(tmp_path / f"slices/{z}.tif", plane, compression="zlib")
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    s3.pipe({f"{bucket}/{path.relative_to(tmp_path)}": path.read_bytes() for path in files})
    box = Region((1, 40, 60), (3, 140, 300))
    for name in ("a.npy", "a.h5/in/raw", "a.zip", "a.zip/a.zarr", "slices", "slices/*.tif"):
        source = pickle.loads(pickle.dumps(as_image(f"{bucket}/{name}")))
        np.testing.assert_array_equal(source.read(box)[0], stack[box.slices], err_msg=name)
        assert info(f"{bucket}/{name}")["shape"] == list(stack.shape)
