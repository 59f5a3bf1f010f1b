"""Reader for HDF5 datasets, with the axes and spacing that ilastik and Fiji attach to them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from sepdask.errors import InputError, MissingInputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.axes import standard_unit
from sepdask.io.image.axis_names import standard_names
from sepdask.io.image.image import RawImage
from sepdask.io.readers.arrays import text_of
from sepdask.io.readers.files import check_metadata_size, damaged, several_images
from sepdask.io.readers.raw import FileReader
from sepdask.storage.locations import Location, Url, file_stamp

_LONGEST_SHORT_AXIS = 4


class HdfReader(FileReader):
    """Reads one dataset or, given a table of their names, one for each frame and channel.

    ``shape`` cuts padding off each dataset, and ``dtype`` reinterprets its bits.
    """

    def __init__(
        self,
        path: Location,
        file: h5py.File,
        names: str | Sequence[Sequence[str]],
        shape: Shape | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(path)
        self.names = np.array(names, object)
        datasets = [file[name] for name in self.names.flat]
        first = datasets[0]
        for name, dataset in zip(self.names.flat, datasets, strict=True):
            if (dataset.shape, dataset.dtype) != (first.shape, first.dtype):
                raise InputError(
                    f"{path / name} is {dataset.shape} {dataset.dtype}, but {first.name} is "
                    f"{first.shape} {first.dtype}. Add one dataset to the path to read it alone."
                )
            _check_filters(path, dataset)
            self.stamps |= {other: file_stamp(other) for other in _other_files(path, dataset)}
        if shape and any(n > stored for n, stored in zip(shape, first.shape, strict=True)):
            raise damaged(path, f"{first.name} is {first.shape}, for an image of {shape}")
        self.shape: Shape = (*self.names.shape, *(shape or first.shape))
        self.stored_dtype = first.dtype.newbyteorder("=")
        self.dtype: np.dtype = np.dtype(dtype or self.stored_dtype)
        self.chunks: Shape = (1,) * self.names.ndim + (first.chunks or (1,) * first.ndim)

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        out = np.empty(region.shape, self.stored_dtype)
        outer = self.names.ndim
        wanted: Any = (*region.slices[:outer], ...)
        with opened(self.path) as file:
            for index, name in np.ndenumerate(self.names[wanted]):
                if out.size:
                    file[name].read_direct(out[index], region.slices[outer:])
        return out.view(self.dtype)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"dataset": self.names.flat[0], "datasets": self.names.size}


@contextmanager
def opened(path: Location) -> Iterator[h5py.File]:
    """Open the file, and report any failure to read it as damage."""
    try:
        with (
            path.open() if isinstance(path, Url) else nullcontext(path) as stream,
            _open_file(stream) as file,
        ):
            yield file
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:  # h5py gives one fault many types
        raise damaged(path, error) from None


def _open_file(stream: Any) -> h5py.File:
    _load_plugins()
    try:
        return h5py.File(stream, "r", locking=False)  # many cluster file systems have no locks
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(stream, "r")  # this process already has it open, with a lock


@cache
def _load_plugins() -> None:
    with suppress(ImportError):
        import_module("hdf5plugin")


def read_dataset(path: Location, file: h5py.File, inner: str) -> RawImage:
    """Read the dataset at ``inner``, or the only image under it."""
    node = file.get(inner or "/")
    if node is None:
        raise MissingInputError(
            f"{path} has no dataset {inner}. It holds {', '.join(_images(file)[:20]) or 'none'}."
        )
    if isinstance(node, h5py.Group):
        images = _images(node)
        if len(images) != 1:
            raise several_images(path / inner, images)
        inner = f"{inner}/{images[0]}".lstrip("/")
        node = file[inner]
    names, scale, units = _axes(path, node)
    location = str(path / inner)
    return RawImage(HdfReader(path, file, inner), location, location, names, scale, units=units)


def attribute(path: Location, node: Any, name: str) -> str:
    """Return an attribute as text, or "" if it is absent. Imaris stores arrays of characters."""
    value = node.attrs.get(name, "")
    if isinstance(value, np.ndarray):
        value = b"".join(value.ravel().tolist()) if value.dtype.kind == "S" else value.item()
    check_metadata_size(f"The attribute {name} in {path}", len(text := text_of(value)))
    return text.strip("\0 ")


def _images(group: h5py.Group) -> list[str]:
    found: list[str] = []

    def note(name: str, _: Any) -> None:
        node = group.get(name)
        if isinstance(node, h5py.Dataset) and node.ndim >= 2 and node.dtype.kind in "buif":
            found.append(name)

    group.visititems_links(note)
    return found


def _axes(
    path: Location, dataset: h5py.Dataset
) -> tuple[list[str | None] | None, dict[int, float], dict[int, str]]:
    names = [dim.label or None for dim in dataset.dims]
    scale, units = {}, {}
    if text := attribute(path, dataset, "axistags"):
        tags = json.loads(text)["axes"]
        if len(tags) != dataset.ndim:  # left over from another shape; --axes must then say
            return ["?"] * dataset.ndim, {}, {}
        names = [tag["key"] for tag in tags]
        scale = {
            i: float(t["resolution"]) for i, t in enumerate(tags) if t.get("resolution", 0) > 0
        }
    if text := attribute(path, dataset, "axis_units"):  # from ilastik, by the axes' keys
        named = json.loads(text) or {}
        units = {i: unit for i in scale if (unit := standard_unit(named.get(names[i])))}
    names = standard_names(names, dataset.shape)
    steps = np.ravel(dataset.attrs.get("element_size_um", ())).tolist()
    if steps and all(step > 0 for step in steps):
        by_axis = dict(zip("xyz", reversed(steps), strict=False))
        for i, letter in enumerate(names if any(names) else _spatial_guess(dataset.shape)):
            if letter in by_axis:
                scale[i], units[i] = float(f"{by_axis[letter]:.7g}"), "micrometer"
    return names if any(names) else None, scale, units


def _spatial_guess(shape: Shape) -> list[str | None]:
    """Guess which unnamed axes are z, y and x: the last ones, before any short channel axis."""
    is_last_channels = len(shape) > 2 and shape[-1] <= _LONGEST_SHORT_AXIS
    return [*[None] * len(shape), *"zyx", *[None] * is_last_channels][-len(shape) :]


def _check_filters(path: Location, dataset: h5py.Dataset) -> None:
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{path} is compressed with the HDF5 filter {code} {text_of(name)[:40]}. "
                "Run 'pip install hdf5plugin', here and for every worker."
            )


def _other_files(path: Location, dataset: h5py.Dataset) -> list[Path]:
    """Return the files that hold the pixels. HDF5 itself would read a lost one as zeros."""
    names = {part.file_name for part in dataset.virtual_sources()} if dataset.is_virtual else set()
    names -= {"."}
    raw_parts = dataset.external or ()  # which HDF5 looks for in the working folder
    if isinstance(path, Url):
        if names or raw_parts:
            raise InputError(f"{path} keeps its pixels in other files. Copy them all to a disk.")
        return []
    home = Path(dataset.file.filename)
    files = [home, *(home.parent / name for name in sorted(names))]
    for file in files:
        if not file.exists():
            raise damaged(path, f"its part {file} is missing")
    left = dataset.nbytes
    for name, offset, size in raw_parts:
        files.append(file := Path(name).absolute())
        if file.stat().st_size < offset + min(size, left):
            raise damaged(path, f"its part {file} is cut short")
        left -= min(size, left)
    return files
