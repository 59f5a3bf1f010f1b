"""Real servers, which `make test-services` runs in a network namespace with only loopback."""

import os
import socket
import subprocess
import time
import urllib.request
import uuid

import pytest


@pytest.fixture(scope="session", autouse=True)
def _loopback_only():
    if not os.environ.get("SEPDASK_SERVICES"):
        pytest.skip("needs real servers: see `make test-services`")
    assert "lo" in dict(socket.if_nameindex()).values()
    routes = subprocess.run(["ip", "route"], capture_output=True, text=True, check=True).stdout
    assert not routes, "These tests must run in a network namespace of their own."


class Minio:
    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url, self.folder = f"http://{self.address}", folder

    def start(self):
        settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(self.folder)}
        keys = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "not-a-secret"}
        self.process = subprocess.Popen(
            ["minio", "server", "--quiet", "--address", self.address, self.folder / "data"],
            env=os.environ | settings | keys,
            stdout=subprocess.DEVNULL,
        )
        for _ in range(300):
            try:
                urllib.request.urlopen(f"{self.url}/minio/health/cluster").close()
                return
            except OSError:
                time.sleep(0.1)
        raise TimeoutError("MinIO did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server.start()
        yield server
        server.stop()


@pytest.fixture
def s3(minio):
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    name = f"b{uuid.uuid4().hex}"
    s3.mkdir(name)
    return f"s3://{name}"
