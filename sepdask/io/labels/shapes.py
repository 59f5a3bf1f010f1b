"""Areas, lines and points that were drawn on an image, as a label image filled in on demand."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sepdask.errors import MissingInputError
from sepdask.geometry import Region, Shape
from sepdask.io.readers.files import unreadable
from sepdask.storage.locations import locate

_MADE_UP_NAME = re.compile(
    r"[\W\d_]*|F\d+-C\d+|[0-9a-f]{8}(-[0-9a-f]+){4}|roi[\W\d_]*", re.IGNORECASE
)
_NUMBERED_CLASS = re.compile(r"(class|label|group|type)[\W_]*\d+", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class DrawnShape:
    """A shape in one plane. ``paths`` hold (y, x), where pixel ``i`` reaches from i to i + 1.

    An area's paths are its outlines and its holes. ``z`` and ``t`` are None if it does not say.
    """

    kind: Literal["area", "line", "points"]
    paths: Sequence[np.ndarray]
    label: str | int  # its class's name or number; "" if it has none
    z: int | None = None
    t: int | None = None
    width: float = 1.0  # of a line

    def bounds(self) -> np.ndarray:
        """Return the first pixel that it may touch and the one beyond the last: (2, 2)."""
        points, reach = np.concatenate(self.paths), self.width / 2 * (self.kind == "line")
        return np.floor([points.min(axis=0) - reach, points.max(axis=0) + reach + 1]).astype(int)

    def covers(self, start: np.ndarray, shape: Shape) -> np.ndarray:
        """Return which pixels of a box it covers."""
        paths = [path - start for path in self.paths]
        if self.kind == "area":
            return _inside(paths, shape)
        found = np.zeros(shape, bool)
        for path in paths:
            pixels = np.floor(path).astype(int)
            found[tuple(pixels[((pixels >= 0) & (pixels < shape)).all(axis=1)].T)] = True
            for a, b in itertools.pairwise(path - 0.5 if self.kind == "line" else ()):
                _draw_segment(found, a, b, max(self.width, 1) / 2)
        return found


def _inside(rings: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """Return the pixels whose centres have an odd number of edges to their left."""
    a = np.concatenate(rings)
    b = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    rows = np.clip(np.ceil(np.sort([a[:, 0], b[:, 0]], axis=0) - 0.5), 0, shape[0]).astype(int)
    counts = rows[1] - rows[0]
    edge = np.repeat(np.arange(len(a)), counts)
    row = np.arange(len(edge)) - (np.cumsum(counts) - counts - rows[0])[edge]
    a, b = a[edge], b[edge]
    x = a[:, 1] + (row + 0.5 - a[:, 0]) * (b[:, 1] - a[:, 1]) / (b[:, 0] - a[:, 0])
    # Rounded, so that a centre on an edge falls to the same side in every block.
    column = np.clip(np.floor(np.round(x, 6) + 0.5), 0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, column), True)
    return np.logical_xor.accumulate(crossings[:, :-1], axis=1)


def _draw_segment(out: np.ndarray, a: np.ndarray, b: np.ndarray, radius: float) -> None:
    start = np.clip(np.ceil(np.minimum(a, b) - radius), 0, out.shape).astype(int)
    stop = np.clip(np.floor(np.maximum(a, b) + radius) + 1, start, out.shape).astype(int)
    box = tuple(map(slice, start, stop))
    y, x = (index - at for index, at in zip(np.ogrid[box], a, strict=True))
    dy, dx = b - a
    along = np.clip((y * dy + x * dx) / (dy**2 + dx**2 or 1), 0, 1)
    out[box] |= (y - along * dy) ** 2 + (x - along * dx) ** 2 <= radius**2 + 1e-6


class ShapeReader:
    """A (t, z, y, x) array in which each shape has its value, and later ones cover earlier ones."""

    def __init__(
        self, shapes: Sequence[DrawnShape], values: Sequence[int], shape: Shape, fill: int = 0
    ) -> None:
        self.shapes, self.values, self.shape, self.fill = shapes, values, shape, fill
        self.dtype = np.min_scalar_type(max(fill, *values))
        self.chunks: Shape = (1, 1, 1, 1)
        corners = np.zeros((len(shapes), 2, 4), int)
        for box, each in zip(corners, shapes, strict=True):
            box[:, :2] = np.add([each.t or 0, each.z or 0], [[0], [1]])
            box[:, 2:] = each.bounds()
        self.corners = np.clip(corners, 0, shape)

    def boxes(self, ndim: int) -> list[tuple[int, Region]]:
        """Return each shape's frame, and its box along the last ``ndim`` axes."""
        within = self.corners[(self.corners[:, 0] < self.corners[:, 1]).all(axis=1)].tolist()
        return [(a[0], Region(tuple(a[-ndim:]), tuple(b[-ndim:]))) for a, b in within]

    def read(self, region: Region) -> np.ndarray:
        out = np.full(region.shape, self.fill, self.dtype)
        corners = np.clip(self.corners, region.start, region.stop)
        for number in np.flatnonzero((corners[:, 0] < corners[:, 1]).all(axis=1)).tolist():
            start, stop = corners[number]
            part = out[tuple(map(slice, start - region.start, stop - region.start))][0, 0]
            part[self.shapes[number].covers(start[2:], part.shape)] = self.values[number]
        return out

    def fingerprint(self) -> dict[str, Any]:
        digest = hashlib.sha256(repr((self.values, self.corners.tolist())).encode())
        for path in (path for each in self.shapes for path in each.paths):
            digest.update(path.tobytes())
        return {"shapes": digest.hexdigest()}


def class_in_name(name: str) -> str:
    """Return the class that a shape's name gives: "cell" for "cell-12", and "" for "0012-0345"."""
    name = name.strip()
    if numbered := _NUMBERED_CLASS.match(name):
        return numbered[0]
    if _MADE_UP_NAME.fullmatch(name):
        return ""
    # The digits of a short name, such as CA1 or CD31, are part of it.
    return re.sub(r"([-_ #]+\d+|(?<=[a-z]{3})\d+)+$", "", name)


def read_label_file(name: str) -> bytes:
    """Return the contents of a file of labels, which is at a path or a URL."""
    try:
        return locate(name).read_bytes()
    except FileNotFoundError:
        raise MissingInputError(f"{name} does not exist.") from None
    except OSError as error:
        raise unreadable(name, error) from None
