"""Packs: files of named arrays, in which a stage keeps intermediate results for each shard."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numcodecs import blosc

from sepdask.geometry import Shape
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.formats import Documents, Format

PACKS_GROUP = "sepdask/packs"
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class PackArray(OutputArray):
    """A Zarr group with a file for each shard. Its values are what `pack` returns."""

    @classmethod
    def named(cls, name: str, n_frames: int, shape: Shape, layout: ShardLayout) -> "PackArray":
        return cls(f"{PACKS_GROUP}/{name}", np.dtype(np.uint8), "", n_frames, 0, shape, layout)

    @classmethod
    def stored(cls, path: str, form: Format, document: object) -> "PackArray":
        grid = form.attributes(document)
        layout = ShardLayout(tuple(grid["chunk"]), tuple(grid["shard"]), form)
        return cls.named(path.rpartition("/")[2], grid["frames"], tuple(grid["shape"]), layout)

    def documents(self) -> Documents:
        shapes = {
            "shape": self.spatial_shape,
            "chunk": self.layout.chunk,
            "shard": self.layout.shard,
        }
        grid = {name: list(shape) for name, shape in shapes.items()}
        return self.layout.form.group(self.path, grid | {"frames": self.n_frames})

    def key(self, number: int) -> str:
        return f"{self.path}/{number}"

    def encode(self, number: int, values: np.ndarray) -> list[bytes]:
        return [values.tobytes()]


def pack(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a pack's bytes: the length of a JSON index, the index, and the compressed arrays."""
    index, parts = {}, []
    for name, array in arrays.items():
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel()
        parts.append(blosc.compress(flat, b"lz4", 5, blosc.SHUFFLE) if flat.size else b"")
        index[name] = (flat.dtype.str, array.shape, len(parts[-1]))
    header = json.dumps(index).encode()
    length = len(header).to_bytes(_LENGTH_BYTES, "little")
    return np.frombuffer(b"".join([length, header, *parts]), np.uint8)


class Pack(Mapping[str, np.ndarray]):
    """The arrays of a file that the caller has checked. Each is decoded when it is asked for."""

    def __init__(self, stored: bytes) -> None:
        at = _LENGTH_BYTES + int.from_bytes(stored[:_LENGTH_BYTES], "little")
        self._parts = {}
        for name, (dtype, shape, size) in json.loads(stored[_LENGTH_BYTES:at]).items():
            self._parts[name] = (dtype, shape, memoryview(stored)[at : at + size])
            at += size

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape, part = self._parts[name]
        return np.frombuffer(blosc.decompress(part) if part else b"", dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)
