"""Serves images and neuroglancer's own page to one user, on loopback.

Every path begins with a random token, which only the terminal shows. Requests name layers by
number and never files, so nothing but what was opened can be read.
"""

from __future__ import annotations

import gzip
import json
import mimetypes
import re
import secrets
import sys
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError, SepdaskError
from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.viewer.arrays import cached, is_costly, shown_shape
from sepdask.viewer.graphs import GRAPH_COLOUR, Graph
from sepdask.viewer.sources import Layer, Placement

_LOOPBACK = "127.0.0.1"
_VIEW_PIXELS = 800
_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_CHUNK = re.compile(r"(\d+)/(\.zarray|\d+(?:\.\d+)*)")
# The page may talk to this server alone, and must not tell another where it is.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_SHADER = """\
#uicontrol invlerp level(range=[{}, {}])
#uicontrol vec3 colour color(default="#{}")
void main() {{ emitRGB(colour * level()); }}
"""


class WebServer(ThreadingHTTPServer):
    """Call ``serve_forever``, and open `url`. Each layer is a virtual OME-Zarr, in any format."""

    allow_reuse_address = sys.platform != "win32"  # where it would let another take the port

    def __init__(self, layers: Sequence[Layer | Graph], port: int = 0) -> None:
        folder = Path(str(distribution("neuroglancer").locate_file("neuroglancer/static/client")))
        self.client = {file.name: file for file in folder.iterdir() if file.is_file()}
        self.layers, self.token = layers, secrets.token_urlsafe(24)
        self.levels = [list(map(cached, getattr(layer, "levels", ()))) for layer in layers]
        self.closing = threading.Event()
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except OSError as error:
            raise InputError(
                f"Port {port} cannot be used: {error.strerror}. Choose another, or leave it out."
            ) from None

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.server_port}/{self.token}/v/sepdask/"

    def server_close(self) -> None:
        self.closing.set()
        super().server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # the browser often cancels
            super().handle_error(request, client_address)

    def state(self, host: str) -> dict[str, Any]:
        """Neuroglancer's first state, for a browser that knows this server as ``host``."""
        first, layers = self.layers[0], []
        for number, layer in enumerate(self.layers):
            kind = "precomputed" if isinstance(layer, Graph) else "zarr2"
            source = f"{kind}://http://{host}/{self.token}/data/{number}/"
            layers.append({"name": layer.name, "source": source, **_display(layer)})
        dimensions = _dimensions(first.placement, reverse=True)
        state: dict[str, Any] = {"layers": layers, "dimensions": dimensions}
        if isinstance(first, Layer):
            shape = shown_shape(first.levels[0])
            middle = np.floor_divide(shape, 2)
            if first.sample and is_costly(first.levels[-1]):
                middle[-len(first.sample.start) :] = first.sample.start
            corner = np.divide(first.placement.origin, first.placement.scale)
            state |= {"position": (corner + middle)[::-1].tolist(), "layout": "xy"}
            if not is_costly(first.levels[-1]):
                state["crossSectionScale"] = max(max(shape[-2:]) / _VIEW_PIXELS, 1)
        plain = {"showAxisLines": False, "showDefaultAnnotations": False}
        return state | plain | {"crossSectionBackgroundColor": "#000000"}

    def data(self, number: int, key: str) -> bytes | None:
        """A file of a layer's virtual store."""
        layer, levels = self.layers[number], self.levels[number]
        if isinstance(layer, Graph):
            return _graph_file(layer, key)
        if key in (".zgroup", ".zattrs"):
            return _json({"zarr_format": 2} if key == ".zgroup" else _multiscales(layer))
        if not (found := _CHUNK.fullmatch(key)) or int(found[1]) >= len(levels):
            return None
        level = levels[int(found[1])]
        shape, chunk, dtype = shown_shape(level), _chunk_of(level), _served_type(layer)
        if found[2] == ".zarray":
            array = {"shape": shape, "chunks": chunk, "dtype": dtype.str, "order": "C"}
            codecs = {"compressor": {"id": "gzip", "level": 1}, "filters": None, "fill_value": 0}
            return _json({"zarr_format": 2, **array, **codecs})
        cell = list(map(int, found[2].split(".")))
        start = tuple(index * side for index, side in zip(cell, chunk, strict=False))
        if len(cell) != len(shape) or any(a >= n for a, n in zip(start, shape, strict=True)):
            return None
        stop, ndim = (
            tuple(np.minimum(np.add(start, chunk), shape).tolist()),
            len(level.spatial_shape),
        )
        box, frame = Region(start[-ndim:], stop[-ndim:]), start[0] * (len(shape) > ndim)
        values = np.zeros(chunk[-ndim:], dtype)
        values[Region.whole(box.shape).slices] = level.read(
            box, channels=[layer.channel], frame=frame
        )[0]
        return gzip.compress(values.tobytes(), 1)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 60

    def do_GET(self) -> None:
        match self._parts():
            case None:
                self._send(None, status=HTTPStatus.FORBIDDEN)
            case ["v", "sepdask", name] if file := self.server.client.get(name or "index.html"):
                # Not the system's table, which on Windows may call a script plain text.
                self._send(file.read_bytes(), mimetypes.MimeTypes().guess_type(file.name)[0])
            case ["events", "sepdask"]:
                self._send_state()
            case ["data", number, *key] if number in map(str, range(len(self.server.layers))):
                try:
                    self._send(self.server.data(int(number), "/".join(key)))
                except SepdaskError as error:
                    print(f"Error: {error}", file=sys.stderr)
                    self._send(None, status=HTTPStatus.INTERNAL_SERVER_ERROR)
            case _:
                self._send(None)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        """The page reports each change of its state, of which nothing is kept."""
        length = self.headers.get("Content-Length", "0")
        if self._parts() != ["state", "sepdask"] or not length.isdecimal():
            return self._send(None, status=HTTPStatus.FORBIDDEN)
        self.rfile.read(int(length))
        self._send(_json({"g": "1"}), "application/json")

    def log_message(self, *_: Any) -> None:
        """Nothing is logged, as each path holds the token."""

    def _parts(self) -> list[str] | None:
        """The path after the token, or None if the request may not be answered."""
        token, *parts = self.path.partition("?")[0].removeprefix("/").split("/")
        is_known = secrets.compare_digest(token.encode(), self.server.token.encode())
        return parts if is_known and _HOST.fullmatch(self.headers.get("Host", "")) else None

    def _send_state(self) -> None:
        """A stream of one event. It stays open, or the page would say that it is disconnected."""
        self._begin(HTTPStatus.OK, {"Content-Type": "text/event-stream"})
        is_new = not re.search("[?&]gs=[^&]", self.path)
        event = {"k": "s", "g": "1", "s": self.server.state(self.headers["Host"])}
        self.wfile.write(b"data: " + _json(event) + b"\n\n" if is_new else b":\n\n")
        while not self.server.closing.wait(20):
            self.wfile.write(b":\n\n")

    def _send(
        self, body: bytes | None, kind: str | None = None, status: HTTPStatus = HTTPStatus.NOT_FOUND
    ) -> None:
        """Send ``body``, or if there is none, ``status``."""
        headers = {"Content-Type": kind or "application/octet-stream"}
        headers["Content-Length"] = str(len(body or b""))
        self._begin(status if body is None else HTTPStatus.OK, headers)
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def _begin(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()


def _display(layer: Layer | Graph) -> dict[str, Any]:
    if isinstance(layer, Graph):
        return {"type": "annotation", "annotationColor": f"#{GRAPH_COLOUR}"}
    if layer.kind != "labels":
        return {
            "type": "image",
            "shader": _SHADER.format(*layer.limits, layer.colour),
            "blend": "additive" if layer.kind == "overlay" else "default",
            "opacity": layer.opacity,
            "visible": layer.visible,
        }
    colours = {str(value): f"#{colour}" for value, colour in layer.colours.items()}
    return {"type": "segmentation", "segments": list(colours), "segmentColors": colours}


def _dimensions(placement: Placement, *, reverse: bool = False) -> dict[str, Any]:
    unit = "um" if placement.in_micrometres else ""
    steps = list(zip(placement.axes, placement.scale, strict=True))[:: -1 if reverse else 1]
    return {axis: [step, "" if axis == "t" else unit] for axis, step in steps}


def _multiscales(layer: Layer) -> dict[str, Any]:
    place, finest, datasets = layer.placement, np.array(shown_shape(layer.levels[0])), []
    for number, level in enumerate(layer.levels):
        factors = np.rint(finest / shown_shape(level))
        if level.scale and layer.levels[0].scale:
            factors = np.divide(Placement.of(level).scale, Placement.of(layer.levels[0]).scale)
        transforms = [
            {"type": "scale", "scale": (factors * place.scale).tolist()},
            {"type": "translation", "translation": place.world((factors - 1) / 2).tolist()},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    space = {"type": "space"} | ({"unit": "micrometer"} if place.in_micrometres else {})
    axes = [{"name": a, **({"type": "time"} if a == "t" else space)} for a in place.axes]
    return {"multiscales": [{"version": "0.4", "axes": axes, "datasets": datasets}]}


def _chunk_of(image: Image) -> tuple[int, ...]:
    """Thin, as a slice is what is looked at, and all of it goes through SSH."""
    depth = (min(image.spatial_chunks[0], 8),) * ("z" in image.axes)
    return (1,) * ("t" in image.axes) + depth + (256, 256)


def _served_type(layer: Layer) -> np.dtype:
    """The nearest type that neuroglancer can show."""
    dtype = layer.levels[0].dtype
    if layer.kind == "labels" or dtype.kind == "b":
        return np.dtype(f"<u{dtype.itemsize}")
    return np.dtype("<f4") if dtype.kind == "f" or dtype.itemsize > 4 else dtype.newbyteorder("<")


def _graph_file(graph: Graph, key: str) -> bytes | None:
    """A file of neuroglancer's format for annotations, with all the lines in one cell."""
    lines = (graph.placement.world(graph.lines) / graph.placement.scale).astype("<f4")
    ndim, low, high = lines.shape[-1], lines.min(axis=(0, 1)) - 1, lines.max(axis=(0, 1)) + 1
    if key == "all/" + "_".join("0" * ndim):
        ids = np.arange(len(lines), dtype="<u8")
        return len(lines).to_bytes(8, "little") + lines.tobytes() + ids.tobytes()
    cell = {"grid_shape": [1] * ndim, "chunk_size": (high - low).tolist(), "limit": 1}
    info = {
        "@type": "neuroglancer_annotations_v1",
        "annotation_type": "line" if lines.shape[1] == 2 else "point",
        "dimensions": _dimensions(graph.placement),
        "lower_bound": low.tolist(),
        "upper_bound": high.tolist(),
        "properties": [],
        "relationships": [],
        "by_id": {"key": "by_id"},
        "spatial": [{"key": "all", **cell}],
    }
    return _json(info) if key == "info" else None


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()
