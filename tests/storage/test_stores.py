"""Each library's errors, as it really raises them, and what sepdask takes them to mean."""

import errno
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import sepdask as sd
from sepdask.errors import InputError, without_credentials
from sepdask.storage import retries
from sepdask.storage.locations import locate
from sepdask.storage.retries import StoreError, is_transient
from sepdask.storage.stores import classify, is_refusal

MEANINGS = {
    **dict.fromkeys([408, 429, 500, 502, 503, 504, 522], "transient"),
    **dict.fromkeys([400, 401, 403, 501], "refused"),
    404: "absent",
    507: "failed",
}
S3_CODES = {
    400: "InvalidRequest",
    401: "InvalidAccessKeyId",
    403: "AccessDenied",
    404: "NoSuchKey",
    408: "RequestTimeout",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
}


def s3_error(status, code=None):
    errors = pytest.importorskip("s3fs.errors")
    from botocore.exceptions import ClientError

    error = {"Code": code or S3_CODES.get(status, str(status)), "Message": "text"}
    response = {"Error": error, "ResponseMetadata": {"HTTPStatusCode": status}}
    return errors.translate_boto_error(ClientError(response, "GetObject"))


def gcs_error(status):
    return pytest.importorskip("gcsfs.retry").HttpError({"code": status, "message": "text"})


def azure_error(status):
    error = pytest.importorskip("azure.core.exceptions").HttpResponseError("text")
    error.status_code = status
    return error


def web_error(status):
    aiohttp = pytest.importorskip("aiohttp")
    request = aiohttp.RequestInfo("http://me:hunter2@host/a?key=hunter2", "GET", {})
    return aiohttp.ClientResponseError(request, (), status=status)


def meaning(error):
    found = classify(error)
    assert "hunter2" not in str(found)
    if isinstance(found, FileNotFoundError):
        return "absent"
    if is_transient(found):
        return "transient"
    return "refused" if is_refusal(StoreError(found.errno, found.strerror)) else "failed"


@pytest.mark.parametrize("make", [s3_error, gcs_error, azure_error, web_error])
def test_a_status_means_the_same_in_every_store(make):
    assert {status: meaning(make(status)) for status in MEANINGS} == MEANINGS


def test_s3_errors_with_no_body_are_known_by_their_status():
    found = [meaning(s3_error(status, str(status))) for status in (403, 404, 500, 503)]
    assert found == ["refused", "absent", "transient", "transient"]


@pytest.mark.parametrize("error", [ConnectionResetError(), TimeoutError(), EOFError()])
def test_a_broken_connection_is_transient(error):
    assert meaning(error) == "transient"


def test_a_full_or_forbidden_disk_is_not_retried():
    numbers = (errno.ENOSPC, errno.EACCES, errno.ESTALE)
    assert [is_transient(OSError(number, "")) for number in numbers] == [False, False, True]


@pytest.mark.parametrize(
    "url",
    [
        "az://box/a/b",
        "abfs://box@lab.dfs.core.windows.net/a/b",
        "abfss://box@lab.blob.core.windows.net/a/b",
        "abfs://lab.dfs.core.windows.net/box/a/b",
    ],
)
def test_each_spelling_of_an_azure_url_has_the_path_that_adlfs_lists(url):
    adlfs = pytest.importorskip("adlfs")
    assert locate(url).path == adlfs.AzureBlobFileSystem._strip_protocol(url) == "box/a/b"
    assert without_credentials(url) == url


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@b/a", "gs://id:x/hunter2@b/a", "az://hunter2@b/a"]
)
def test_a_password_in_an_object_url_is_refused_unseen(url):
    for use in (sd.open_image, partial(sd.convert, np.ones((4, 4), "u1"))):
        with pytest.raises(InputError, match="password") as refusal:
            use(url)
        assert "hunter2" not in str(refusal.value)


@contextmanager
def serving(folder, failing, status):
    """A web server that answers ``status`` for the metadata in the folder ``failing``."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            fails = self.path == f"{failing}/zarr.json"
            self.send_error(status) if fails else super().do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_an_output_is_not_read_unless_it_is_seen_to_be_finished(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(retries, "PAUSES", (0.001,))
    image = np.ones((64, 64), "u1")
    sd.convert(image, tmp_path / "half", chunk=32, shard=32, part="0/2")
    for status in (400, 403, 500, 501):
        with (
            serving(tmp_path, "/half", status) as root,
            pytest.raises(InputError, match="finished"),
        ):
            sd.open_image(f"{root}/half/0")
    (tmp_path / "half/zarr.json").write_text("{")
    with pytest.raises(InputError, match="finished"):
        sd.open_image(tmp_path / "half/0")

    sd.convert(image, tmp_path / "whole")
    with serving(tmp_path, "", 403) as root:  # permission may end at the image
        np.testing.assert_array_equal(sd.open_image(f"{root}/whole/0"), image)
