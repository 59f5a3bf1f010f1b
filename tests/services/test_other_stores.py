"""gs:// and az://, against the emulators that .ci/install-services installs."""

import base64
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import fsspec
import numpy as np
import pytest
import tifffile
import zarr

import sepdask as sd
from sepdask.storage.patterns import glob_urls

IMAGE = np.random.default_rng(0).integers(1, 100, (300, 520), np.uint8)


@contextmanager
def serving(line):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(line.format(port).split(), stdout=subprocess.DEVNULL)
    try:
        for _ in range(300):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def az(monkeypatch):
    key = base64.b64encode(b"not-a-secret").decode()
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"tester:{key}")
    flags = "--inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent"
    with serving(f"azurite-blob {flags} --blobHost 127.0.0.1 --blobPort {{}}") as server:
        monkeypatch.setenv(
            "AZURE_STORAGE_CONNECTION_STRING",
            f"AccountName=tester;AccountKey={key};BlobEndpoint={server}/tester",
        )
        store = fsspec.filesystem("az", skip_instance_cache=True)
        store.mkdir("bucket")
        yield store


@pytest.fixture
def gs(monkeypatch):
    monkeypatch.setenv("SEPDASK_ANONYMOUS", "gs://bucket")
    flags = "--in-memory --quiet --default-bucket bucket"
    with serving(f"gcp-storage-emulator start {flags} --host 127.0.0.1 --port {{}}") as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server)
        yield fsspec.filesystem("gs", token="anon")


@pytest.mark.parametrize(
    "root", ["az://bucket", "abfs://bucket@tester.dfs.core.windows.net", "gs://bucket"]
)
def test_a_job_runs_from_the_store_to_the_store(root, request, make_model, tmp_path):
    store, model = request.getfixturevalue("gs" if root[0] == "g" else "az"), make_model("yx")
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(64, 64), shards=(256, 256))
    tifffile.imwrite(tmp_path / "mask.tif", IMAGE // 20)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        store.pipe_file(f"bucket/{path.relative_to(tmp_path)}", path.read_bytes())
    model.save(f"{root}/model")
    assert glob_urls(f"{root}/*.zarr") == [f"{root}/in.zarr"]
    for place in (tmp_path, root):
        arguments = (f"{place}/in.zarr", f"{root}/model", f"{place}/out")
        for overwrite in (False, True):
            sd.segment(*arguments, mask=f"{place}/mask.tif", shard=256, overwrite=overwrite)
        assert sd.segment(*arguments, mask=f"{place}/mask.tif").voxels == 0
    np.testing.assert_array_equal(*(sd.open_image(f"{place}/out") for place in (tmp_path, root)))
    assert sd.verify(f"{root}/out")

    # Zeros have no files, so any that an overwrite leaves behind show as old pixels.
    sd.convert(IMAGE, f"{root}/copy", shard=256)
    sd.convert(0 * IMAGE, f"{root}/copy", shard=256, overwrite=True)
    assert not store.find("bucket/copy/0/c")
    assert not np.asarray(sd.open_image(f"{root}/copy")).any()
    with pytest.raises(sd.InputError, match="input"):
        sd.convert(f"{root}/copy", f"{root.partition('@')[0]}/copy", overwrite=True)
