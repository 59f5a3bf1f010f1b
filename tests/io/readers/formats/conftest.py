import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import sepdask as sd
from sepdask.geometry import Region
from sepdask.io.image.opening import as_image


@pytest.fixture
def check():
    """Assert that a path reads as ``expected``: whole, and by regions from threads once pickled."""

    def check(path, expected, dims, **options):
        whole = sd.open_image(path, **options)
        assert ("".join(whole.dims), whole.dtype.name) == (dims, expected.dtype.name)
        np.testing.assert_array_equal(whole, expected)
        image, rng = pickle.loads(pickle.dumps(as_image(path, **options))), np.random.default_rng(0)
        padded = expected.reshape(image.n_frames, image.n_channels, *image.spatial_shape)

        def compare(ends, channel, frame):
            box = Region(tuple(ends[0].tolist()), tuple((ends[1] + 1).tolist()))
            found = image.read(box, channels=[channel], frame=frame)
            np.testing.assert_array_equal(found[0], padded[frame, channel][box.slices])

        ends = np.sort(rng.integers(0, image.spatial_shape, (6, 2, padded.ndim - 2)), axis=1)
        picks = (rng.integers(0, n, 6).tolist() for n in (image.n_channels, image.n_frames))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(compare, ends, *picks))
        return image

    return check


@pytest.fixture
def web(tmp_path):
    """The URL of ``tmp_path`` on a web server of this test's own."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not (file := tmp_path / self.path[1:]).is_file():
                return self.send_error(404)
            content, asked = file.read_bytes(), self.headers["Range"]
            first, last = map(int, asked[6:].split("-")) if asked else (0, len(content))
            part = content[first : last + 1]
            self.send_response(206 if asked else 200)
            self.send_header(
                "Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}"
            )
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            self.wfile.write(part)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128  # a connection that finds the queue full waits a second

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
