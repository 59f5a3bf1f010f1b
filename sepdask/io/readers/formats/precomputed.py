"""Reader for Neuroglancer's precomputed volumes."""

from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError, MissingInputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import no_level
from sepdask.io.readers.formats.chunked import ChunkedReader
from sepdask.io.readers.formats.libraries import parsing
from sepdask.io.readers.series import Axis, image_with_axes
from sepdask.storage.locations import Location, Url

_OTHER_SUFFIXES = (".br", ".zstd", ".xz", ".bz2")


class PrecomputedReader(ChunkedReader):
    """One scale, with the axes czyx."""

    format_name = "Neuroglancer precomputed"

    def __init__(self, root: Location, info: dict[str, Any], level: int) -> None:
        scale = info["scales"][level]
        self.root, self.prefix = root, f"{scale['key']}/"
        self.is_sharded = bool(scale.get("sharding"))
        self.corner: Shape = tuple(scale.get("voxel_offset", (0, 0, 0))[::-1])
        if self.is_sharded and isinstance(root, Url):
            raise InputError(f"{root} is sharded, and so is read only from a disk. Copy it to one.")
        spec = {"driver": "neuroglancer_precomputed", "scale_index": level}
        super().__init__(root / scale["key"], spec, ("info", info))
        _check_files(self.folder)

    def chunk_name(self, cell: Shape) -> str:
        sides = zip(cell[1:], self.chunks[1:], self.shape[1:], self.corner, strict=True)
        spans = [f"{at + i * n}-{at + min(i * n + n, size)}" for i, n, size, at in sides]
        return "_".join(reversed(spans))

    def _fetch(self, name: str) -> bytes | None:
        content = super()._fetch(name)
        return super()._fetch(f"{name}.gz") if content is None else content  # from CloudVolume

    def read(self, region: Region) -> np.ndarray:
        if not self.is_sharded:
            return super().read(region)
        return self._decode(self._open({}, {"driver": "file", "path": f"{self.root}/"}), region)


def read_precomputed(folder: Location, info: dict[str, Any], level: int) -> RawImage:
    """Read one level of a volume. ``info`` is the content of its file of that name."""
    with parsing(folder / "info"):
        if level >= len(info["scales"]):
            raise no_level(folder, level, range(len(info["scales"])))
        pixels = PrecomputedReader(folder, info, level)
        steps, finest = (info["scales"][i]["resolution"][::-1] for i in (level, 0))
    # The voxels of all levels share their edges, and a voxel's place is that of its centre.
    axes = [
        Axis(letter, step, "nanometer", first * step + (step - fine) / 2)
        for letter, step, fine, first in zip("zyx", steps, finest, pixels.corner, strict=True)
    ]
    return image_with_axes(pixels, folder, [Axis("c"), *axes], has_levels=True, level=level)


def _check_files(folder: Location) -> None:
    """Refuse a level whose chunks would all seem absent, and so read as zeros."""
    if not (folder.is_dir() or (isinstance(folder, Url) and folder.is_web)):
        raise MissingInputError(
            f"{folder} does not exist, but that level keeps its pixels there. "
            "Restore it, or choose another with level= or --level."
        )
    files = folder.iterdir() if isinstance(folder, Path) else ()
    suffix = next((file.suffix for file in files if file.name[0] != "."), "")
    if suffix in _OTHER_SUFFIXES:
        raise InputError(
            f"The chunks in {folder} are compressed as {suffix} files, which sepdask does not "
            "read. Decompress them where they are."
        )
