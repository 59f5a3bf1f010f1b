"""`view --web`, with real requests to its own server on loopback."""

import http.client
import re
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import tensorstore
import tifffile
from PIL import ImageGrab
from scipy import ndimage

import sepdask as sd
from sepdask.viewer.reader import open_all
from sepdask.viewer.web import WebServer

# It can reach no host but the test's own server.
CHROMIUM = """--no-sandbox --test-type --no-first-run --no-proxy-server
--disable-background-networking --disable-component-update --enable-unsafe-swiftshader
--window-position=0,0 --window-size=700,500"""


@pytest.fixture(scope="module", autouse=True)
def extra():
    if not any(Path(folder, "neuroglancer").is_dir() for folder in sys.path):
        pytest.skip("needs the extra 'web'")


@pytest.fixture(scope="module")
def server(extra, balls, tmp_path_factory):
    mask = tmp_path_factory.mktemp("web") / "truth.tif"
    tifffile.imwrite(mask, balls[1].astype("i2"), metadata={"axes": "ZYX"})
    with WebServer(open_all([str(balls[0]), str(mask)], {})) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def status_of(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request(method, path, headers=headers)
        with connection.getresponse() as response:
            return response.status
    finally:
        connection.close()


def test_any_format_is_served_as_ome_zarr_in_its_place(server, balls):
    base = f"http://127.0.0.1:{server.server_port}/{server.token}/data"
    for level in (0, 1):
        served, stored = (sd.open_image(p, level=level) for p in (f"{base}/0", balls[0]))
        for name in "zyx":
            np.testing.assert_allclose(served[name], stored[name])
        np.testing.assert_array_equal(served, stored)
    store = tensorstore.open({"driver": "zarr", "kvstore": f"{base}/1/0/"}).result()
    np.testing.assert_array_equal(store.read().result(), balls[1])


def test_nothing_is_served_without_the_token(server):
    port, token = server.server_port, server.token
    for path in ("v/sepdask/", "data/0/.zattrs", "data/0/0/0.0.0", "events/sepdask"):
        assert status_of(port, f"/{token}/{path}") == 200
        for other in ("", f"/{token[:-1]}", f"/{token}x", "/%C3%A4"):
            assert status_of(port, f"{other}/{path}") == 403
        assert status_of(port, f"/{token}/{path}", Host="another-name.invalid") == 403
    assert status_of(port, "/state/sepdask", "POST") == 403
    for path in ("v/sepdask/../__init__.py", "data/0/../x", "data/2/.zattrs", "data/0/0/9.0.0"):
        assert status_of(port, f"/{token}/{path}") == 404


def test_the_command_listens_on_loopback_and_only_prints_the_token(balls, tmp_path):
    words = [sys.executable, "-m", "sepdask", "view", balls[0], "--web", "--log", tmp_path / "log"]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            url = urlsplit(next(line for line in child.stdout if "http://" in line).strip())
            assert status_of(url.port, url.path) == 200
            process, token = psutil.Process(child.pid), url.path.split("/")[1]
            listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
            assert listening == [("127.0.0.1", url.port)] and not process.children()
            assert re.fullmatch(r"[\w-]{32}", token)
            assert token not in str([process.cmdline(), process.environ()])
        finally:
            child.terminate()
        assert token not in child.stderr.read() + (tmp_path / "log").read_text()


def test_a_port_that_is_taken_is_refused(server, balls, run):
    status, _, error = run("view", balls[0], "--web", "--port", server.server_port)
    assert status == 2 and "Choose another" in error


def test_neuroglancer_draws_a_region_and_a_graph_on_the_image(on_desktop, balls, tmp_path):
    mask = sd.open_image(balls[0]).copy(data=balls[1].astype("u1"))
    sd.convert(mask[:, 64:, 128:], part := tmp_path / "part.ome.zarr", labels=True)
    (graph := tmp_path / "a.swc").write_text("1 0 32 32 6 1 -1\n2 0 96 32 6 1 1\n")
    layers = open_all([str(balls[0]), str(part), str(graph)], {})
    layers[1] = replace(layers[1], colours={1: "FF0000"})
    with WebServer(layers) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        words = [
            "chromium",
            *CHROMIUM.split(),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            f"--user-data-dir={tmp_path}/b",
            f"--app={server.url}",
        ]
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as browser:
            try:
                grey, red, cyan = drawn(tmp_path / "screen.png")
            finally:
                browser.terminate()
                server.shutdown()
    # The last of the six balls has the label, and the graph joins the first two.
    assert len(grey) == 5 and len(red) == 1
    assert red[0] == pytest.approx(grey.max(axis=0), abs=2)
    assert cyan.mean(axis=0) == pytest.approx(
        grey[np.argsort(grey.sum(axis=1))[0]] + (0, (red[0, 1] - grey[:, 1].min()) / 4), abs=4
    )


def drawn(path):
    """The centres of the bright grey balls and of the red ones, and the cyan pixels."""

    def balls_in(mask):
        pieces, count = ndimage.label(ndimage.binary_opening(mask, np.ones((7, 7))))
        return np.array(ndimage.center_of_mass(mask, pieces, range(1, count + 1)))

    for _ in range(40):
        time.sleep(1)
        (screen := ImageGrab.grab((0, 0, 700, 500))).save(path)
        r, g, b = np.moveaxis(np.asarray(screen, int)[100:440, 180:520], -1, 0)
        cyan = (b > r + 150) & (g > r + 120)
        found = balls_in((b > 150) & (r == b) | cyan), balls_in(r > b + 60), np.argwhere(cyan)
        if all(map(len, found)):
            break
    return found
