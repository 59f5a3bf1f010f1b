import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import sepdask as sd


class Signed(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("?token=1"):
            return super().do_GET()
        return self.send_error(403)

    def log_message(self, *_):
        pass


def test_an_output_at_a_signed_url_is_scored_as_on_disk(tmp_path, make_model, client):
    pytest.importorskip("aiohttp")
    image = np.random.default_rng(0).uniform(0, 100, (40, 40)).astype(np.float32)
    out = sd.segment(image, make_model("yx"), tmp_path / "out.zarr", client=client).output
    expected = sd.evaluate(out, image > 50, client=client)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/out.zarr?token=1"
            assert sd.evaluate(url, image > 50, client=client) == expected
            assert sd.evaluate(out, url, client=client).f1 == 1
        finally:
            server.shutdown()
