"""Brush strokes: sparse in memory, and on disk an OME-Zarr label image that `train` reads."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numcodecs import Zstd
from numpy.typing import ArrayLike

from sepdask.errors import InputError, UnreadableError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.output.ome import class_colour
from sepdask.storage.local import atomic_write, sync_folder
from sepdask.storage.retries import with_retries
from sepdask.viewer.arrays import shown_shape

BACKGROUND = 1
_SIDE = 256  # of a chunk, which lies in one plane
_UNDO_STEPS = 200
_BACKGROUND_COLOUR = [110, 110, 255]


class Marks(NamedTuple):
    """The painted voxels of one chunk: their flat indices and values, and the distinct values."""

    places: np.ndarray
    values: np.ndarray
    classes: list[int]


Chunks = Mapping[Shape, Marks]


class Strokes:
    """The strokes on ``image``, in the folder ``path``, which is made if it is missing.

    `paint` changes only what is shown. `commit` ends a stroke, and syncs it to the disk. ``saved``
    is replaced then, and never modified, so that another thread may read it.
    """

    def __init__(self, path: Path, image: Image) -> None:
        self.path, self.image, self.shape = path, image, shown_shape(image)
        self._chunk = (1,) * (len(self.shape) - 2) + (_SIDE, _SIDE)
        self.names: dict[int, str] = {}
        if (path / "zarr.json").exists():
            self._read_metadata()
        else:
            _write_json(path / "0/zarr.json", self._array_metadata())
            self.rename({BACKGROUND: "background", BACKGROUND + 1: "object"})
        self.saved: Chunks = dict(self._load())
        self._shown = dict(self.saved)
        self._history: deque[Chunks] = deque(maxlen=_UNDO_STEPS)

    def paint(self, points: np.ndarray, value: int) -> None:
        """Give the voxels ``points`` (n, axes) a class, or 0 to erase them. Any may be outside."""
        points = points[((points >= 0) & (points < self.shape)).all(axis=1)]
        for cell, members in _groups(points // self._chunk):
            plane, places = _dense(self._shown.get(cell)), tuple((points[members, -2:] % _SIDE).T)
            if (plane[places] != value).any():
                plane[places] = value
                self._shown[cell] = _sparse(plane)
                if not plane.any():
                    del self._shown[cell]

    def commit(self) -> None:
        """Save what was painted since the last call, as one step for `undo`."""
        before = self.saved
        if self._save():
            self._history.append(before)

    def undo(self) -> None:
        if self._history:
            self._shown = dict(self._history.pop())
            self._save()

    def rename(self, names: Mapping[int, str]) -> None:
        """Set the classes, and save their names."""
        names = {value: name.strip() for value, name in names.items()}
        if "" in names.values() or len({name.casefold() for name in names.values()}) < len(names):
            raise InputError("Each class needs a name, and no two may have the same.")
        _write_json(self.path / "zarr.json", self._group_metadata(names))
        self.names = names

    def draw(self, steps: np.ndarray, box: Region) -> np.ndarray:
        """A box of a level with these ``steps``, in which even the thinnest stroke shows."""
        result, shown = np.zeros(box.shape, np.uint8), dict(self._shown)
        cells = np.array(list(shown), int).reshape(-1, len(self.shape))
        first, last = cells * self._chunk // steps, ((cells + 1) * self._chunk - 1) // steps
        near = map(tuple, cells[((first < box.stop) & (last >= box.start)).all(axis=1)].tolist())
        points, values = painted_voxels({cell: shown[cell] for cell in near}, len(self.shape))
        points = points // steps - box.start
        inside = ((points >= 0) & (points < box.shape)).all(axis=1)
        result[*points[inside].T] = values[inside]
        return result

    def latest(self) -> np.ndarray | None:
        """A painted voxel of the chunk that was saved last."""
        if not self.saved:
            return None
        cell = max(self.saved, key=lambda cell: self._file(cell).stat().st_mtime_ns)
        return painted_voxels({cell: self.saved[cell]}, len(cell))[0][0]

    def _file(self, cell: Shape) -> Path:
        return self.path / "0" / ".".join(map(str, ("c", *cell)))

    def _save(self) -> bool:
        """If the disk fails, what it missed stays shown, and the next call tries it again."""
        cells = {*self.saved, *self._shown}
        changed = [cell for cell in cells if self.saved.get(cell) is not self._shown.get(cell)]
        for cell in changed:
            file = self._file(cell)
            if cell in self._shown:
                _write(file, Zstd(1, checksum=True).encode(_dense(self._shown[cell])))
            else:
                file.unlink(missing_ok=True)
                sync_folder(file.parent)
        self.saved = dict(self._shown)
        return bool(changed)

    def _load(self) -> Iterator[tuple[Shape, Marks]]:
        for file in (self.path / "0").glob("c.*[0-9]"):
            try:
                plane = np.frombuffer(Zstd().decode(file.read_bytes()), np.uint8)
                cell = tuple(map(int, file.name.split(".")[1:]))
                yield cell, _sparse(plane.reshape(_SIDE, _SIDE))
            except (RuntimeError, ValueError):
                raise UnreadableError(
                    f"The strokes in {file} are damaged. Delete that file to go on without them."
                ) from None

    def _read_metadata(self) -> None:
        try:
            array = json.loads((self.path / "0/zarr.json").read_bytes())
            ome = json.loads((self.path / "zarr.json").read_bytes())["attributes"]["ome"]
            self.names = {
                row["label-value"]: row["name"] for row in ome["image-label"]["properties"]
            }
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"The metadata of {self.path} is not valid: {error!r}.") from None
        if tuple(array["shape"]) != self.shape:
            raise InputError(
                f"The strokes in {self.path} were painted on an image of shape "
                f"{tuple(array['shape'])}, but {self.image.name} has {self.shape}. Start another "
                "project for it."
            )

    def _array_metadata(self) -> dict[str, Any]:
        return {
            "node_type": "array",
            "shape": self.shape,
            "data_type": "uint8",
            "fill_value": 0,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self._chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [
                {"name": "bytes"},
                {"name": "zstd", "configuration": {"level": 1, "checksum": True}},
            ],
            "dimension_names": list(self.image.axes.replace("c", "")),
        }

    def _group_metadata(self, names: Mapping[int, str]) -> dict[str, Any]:
        image, letters = self.image, self.image.axes.replace("c", "")
        axes = [
            {"name": a, "type": "time" if a == "t" else "space"}
            | ({"unit": image.units[a]} if a in image.units else {})
            for a in letters
        ]
        transforms = [
            {"type": "scale", "scale": [image.scale.get(a, 1.0) for a in letters]},
            {"type": "translation", "translation": [image.origin.get(a, 0.0) for a in letters]},
        ]
        levels = [{"path": "0", "coordinateTransformations": transforms}]
        legend = {
            "colors": [{"label-value": v, "rgba": [*stroke_colour(v), 255]} for v in names],
            "properties": [{"label-value": v, "name": name} for v, name in names.items()],
        }
        multiscales = [{"name": "strokes", "axes": axes, "datasets": levels}]
        ome = {"version": "0.5", "multiscales": multiscales, "image-label": legend}
        return {"node_type": "group", "attributes": {"ome": ome}}


def stroke_colour(value: int) -> list[int]:
    """A class's RGB. That of an object is the one that `segment` gives it."""
    return _BACKGROUND_COLOUR if value == BACKGROUND else class_colour(value - BACKGROUND - 1)


def painted_voxels(chunks: Chunks, ndim: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices (n, ndim) of all painted voxels, and their classes."""
    points, values = [np.empty((0, ndim), np.int32)], [np.empty(0, np.uint8)]
    for cell, marks in sorted(chunks.items()):
        own = np.tile(np.array(cell, np.int32), (len(marks.places), 1))
        own[:, -2:] = own[:, -2:] * _SIDE + np.transpose(np.divmod(marks.places, _SIDE))
        points.append(own)
        values.append(marks.values)
    return np.concatenate(points), np.concatenate(values)


def digest_of(chunks: Chunks, names: Mapping[int, str]) -> str:
    """Equal for equal strokes and names."""
    digest = hashlib.sha256(json.dumps(names).encode())
    for cell, marks in sorted(chunks.items()):
        digest.update(repr(cell).encode() + marks.places.tobytes() + marks.values.tobytes())
    return digest.hexdigest()


def _groups(rows: np.ndarray) -> Iterator[tuple[Shape, np.ndarray]]:
    """Each distinct row of whole numbers from 0, and the indices of the rows that equal it."""
    if len(rows):
        numbers = np.ravel_multi_index(tuple(rows.T), rows.max(axis=0) + 1)
        order = np.argsort(numbers, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            yield tuple(rows[members[0]].tolist()), members


def swept(start: np.ndarray, stop: np.ndarray, radii: ArrayLike) -> np.ndarray:
    """The voxels (n, axes) under an ellipse with these ``radii``, moved in a straight line."""
    lengths = np.maximum(radii, 0.5)
    reach = np.floor(lengths).astype(int)
    offsets = np.indices(2 * reach + 1).reshape(len(reach), -1).T - reach
    offsets = offsets[np.square(offsets / lengths).sum(axis=1) <= 1]
    count = int(np.max(np.abs(stop - start) / np.maximum(lengths / 4, 1))) + 2
    centres = np.rint(np.linspace(start, stop, count)).astype(int)
    return (centres[:, None] + offsets).reshape(-1, len(reach))


def _dense(marks: Marks | None) -> np.ndarray:
    plane = np.zeros((_SIDE, _SIDE), np.uint8)
    if marks is not None:
        plane.flat[marks.places] = marks.values
    return plane


def _sparse(plane: np.ndarray) -> Marks:
    places = np.flatnonzero(plane)
    values = plane.flat[places]
    return Marks(places.astype("<u2"), values, np.flatnonzero(np.bincount(values)).tolist())


def _write_json(path: Path, node: Mapping[str, Any]) -> None:
    _write(path, json.dumps({"zarr_format": 3, **node}, indent=2).encode())


def _write(path: Path, content: bytes) -> None:
    def write() -> None:
        with atomic_write(path) as draft:
            draft.write_bytes(content)

    with_retries(write)  # on Windows, training may have the old file open
