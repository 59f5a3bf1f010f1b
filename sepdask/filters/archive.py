"""The file that holds a bank or a model: a zip of ``meta.json`` and ``.npy`` arrays, no pickle."""

from __future__ import annotations

import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError, MissingInputError, OutputExistsError
from sepdask.storage.local import atomic_write, file_destination, format_suffix, real_path
from sepdask.storage.locations import Location, Url, locate
from sepdask.storage.retries import StoreError

FORMAT_VERSION = 2  # the newest that can be read
MAX_BYTES = 4 * 2**30
MAX_META_BYTES = 16 * 2**20

StrPath = str | os.PathLike[str]


class LimitError(InputError):
    """A saved value exceeds a documented limit. Its file is not damaged."""


@dataclass(frozen=True)
class Archive:
    """What a file holds: the ``kind`` of value, its JSON fields and its arrays.

    ``version`` is the oldest format that has this kind, so that older readers still open the rest.
    """

    kind: str
    meta: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]
    version: int = 1

    @classmethod
    def of_parts(cls, kind: str, meta: Mapping[str, Any], parts: Mapping[str, Archive]) -> Archive:
        """A value made of other values, each kept under its name."""
        fields, arrays = dict(meta), {}
        for name, part in parts.items():
            fields[name] = {"kind": part.kind, **part.meta}
            arrays.update({f"{name}/{key}": array for key, array in part.arrays.items()})
        return cls(kind, fields, arrays, max((part.version for part in parts.values()), default=1))

    def part(self, name: str) -> Archive:
        fields, prefix = dict(self.meta[name]), f"{name}/"
        arrays = {k.removeprefix(prefix): a for k, a in self.arrays.items() if k.startswith(prefix)}
        return Archive(fields.pop("kind"), fields, arrays)

    def to_bytes(self) -> bytes:
        """The file's bytes, which depend on nothing but the content."""
        header = {"format": "sepdask", "version": self.version, "kind": self.kind, **self.meta}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr(_member("meta.json"), json.dumps(header, indent=1, sort_keys=True))
            for name, array in sorted(self.arrays.items()):
                with file.open(_member(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, np.ascontiguousarray(array), allow_pickle=False)
        return buffer.getvalue()

    def save(self, path: StrPath) -> None:
        """Write the file in one step, so that a failure leaves any earlier one whole."""
        target = located(path)
        _check_size("The file would have", sum(a.nbytes for a in self.arrays.values()), MAX_BYTES)
        check_saving(target)
        if isinstance(target, Url):
            with _store_errors(f"Cannot save to {target}"):
                return target.write_bytes(self.to_bytes())
        with atomic_write(real_path(target)) as draft:
            draft.write_bytes(self.to_bytes())


def check_saving(target: Location) -> None:
    """Refuse a place where a sepdask file cannot or must not be saved. Writes nothing."""
    suffix = format_suffix(target.name)
    if isinstance(target, Url):
        _check_url(target)
    else:
        _refuse_foreign(file_destination(target, "file"))
    if suffix not in (None, ".zip", ".npz") and not target.exists():
        raise InputError(
            f"Cannot save to {target}: it would be named like a {suffix} file, and not be one. "
            "End the name in .sepdask."
        )


def _check_url(target: Url) -> None:
    if target.is_web or not target.parents:
        raise InputError(
            f"Cannot save to {target}. Give a path, or a bucket and a name in it after s3://, "
            "gs:// or az://."
        )
    with _store_errors(f"Cannot save to {target}"):
        if target.is_dir():
            raise InputError(f"Cannot save to {target}: it is a folder. Give a file name.")
        _refuse_foreign(target)
        with suppress(StoreError):  # keys that are good for a prefix may not be for the bucket
            if not target.parents[-1].exists():
                raise InputError(f"Cannot save to {target}: its bucket does not exist.")


def _refuse_foreign(target: Location) -> None:
    if target.exists() and not may_be_replaced(target):
        raise OutputExistsError(
            f"{target} exists and is not a sepdask file, so it is never replaced. "
            "Choose another name."
        )


def located(path: StrPath) -> Location:
    place = locate(path)
    if isinstance(place, Path) and re.match(r"(?!file:)\w{2,}://", os.fspath(path)):
        raise InputError(f"{path} must be a path, or begin with s3://, gs://, az:// or https://.")
    return place


@contextmanager
def _store_errors(what: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise InputError(f"{what}: {error.strerror}.") from None


_STORED_IN_1980 = b"\0\0\0\0\x21\0"  # the method, time and date in a zip's header


def may_be_replaced(path: Location) -> bool:
    """Whether the file is empty or a sepdask archive, even a truncated one."""
    with path.open("rb") as file:
        start = file.read(39)
    return not start or (start[:2], start[8:14], start[30:]) == (
        b"PK",
        _STORED_IN_1980,
        b"meta.json",
    )


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)  # dated 1980, so equal values give equal files
    member.create_system = 3
    member.external_attr = 0o644 << 16
    return member


class _NewerFormatError(InputError):
    pass


@contextmanager
def open_archive(path: StrPath) -> Iterator[Archive]:
    """Read an archive. Errors in it, or inside the ``with`` block, become InputError."""
    source = located(path)
    content = _download(source) if isinstance(source, Url) else source
    if content is None or (isinstance(content, Path) and not content.is_file()):
        raise MissingInputError(f"There is no file at {source}. Check the path.")
    try:
        yield _read(content, source)
    except _NewerFormatError:
        raise
    except LimitError as error:
        raise LimitError(f"{source} is refused. {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if isinstance(error, PermissionError):
            raise InputError(f"Cannot read {source}: permission denied.") from error
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{source} is damaged, or is not a sepdask file: {cause}. "
            "Copy it again from where it was saved, or train again."
        ) from error


def _download(url: Url) -> io.BytesIO | None:
    with _store_errors(f"Cannot read {url}"), suppress(FileNotFoundError):
        if (size := url.stamp()[0]) > MAX_BYTES:
            raise InputError(f"{url} has {size:,} bytes, so it is not a sepdask file.")
        return io.BytesIO(url.read_bytes())
    return None


def _read(content: Path | io.BytesIO, source: Location) -> Archive:
    with zipfile.ZipFile(content) as file:
        _check_size("It unpacks to", sum(member.file_size for member in file.infolist()), MAX_BYTES)
        _check_size("Its description has", file.getinfo("meta.json").file_size, MAX_META_BYTES)
        meta = json.loads(file.read("meta.json"))
        if meta.pop("format") != "sepdask":
            raise ValueError("it names another format")
        version = meta.pop("version")
        if version > FORMAT_VERSION:
            raise _NewerFormatError(
                f"{source} has format version {version}, and this sepdask reads up to "
                f"{FORMAT_VERSION}. Upgrade sepdask."
            )
        names = [name for name in file.namelist() if name.endswith(".npy")]
        # Reading a member to its end is what checks its CRC.
        arrays = {name.removesuffix(".npy"): _array(file.read(name)) for name in names}
    return Archive(meta.pop("kind"), meta, arrays)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(
            f"{what} {size:,} bytes, and the limit is {limit:,}. Check that it is the right file, "
            "or train a smaller model."
        )


def _array(content: bytes) -> np.ndarray:
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError("an array's header does not match its size")
    return np.load(io.BytesIO(content), allow_pickle=False)


def frozen_array(name: str, values: Any, *, ndim: int | None = None) -> np.ndarray:
    """A read-only float32 copy of ``values``, which must be real, finite and not empty."""
    try:
        given = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be one array, but its parts differ in shape.") from error
    if given.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {given.dtype}.")
    if given.size == 0 or (ndim is not None and given.ndim != ndim):
        rule = "must not be empty" if ndim is None else f"needs {ndim} axes, none of them empty"
        raise InputError(f"{name} has shape {given.shape}, but {rule}.")
    with np.errstate(over="ignore"):
        array = np.array(given, dtype=np.float32, order="C")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity, but must be finite in float32.")
    array.flags.writeable = False
    return array
