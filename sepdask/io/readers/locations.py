"""Find the reader for what is at a path or a URL."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sepdask.errors import InputError, MissingInputError, UnreachableError, UnreadableError
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import read_xml, several_images, unreadable
from sepdask.io.readers.pictures import read_picture
from sepdask.io.readers.raw import read_npy
from sepdask.io.readers.slices import read_slices, slices_in
from sepdask.io.readers.tiff.reader import read_tiff
from sepdask.io.readers.zarr.images import read_zarr, read_zipped_zarr
from sepdask.storage.locations import Location, Url, locate
from sepdask.storage.patterns import WILDCARD
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import is_refusal

_Reader = Callable[[Location, str, int | None], RawImage]  # the file, a path inside it, and a level

_FORMATS = (
    "zarr and OME-Zarr (zipped too), TIFF, HDF5, Imaris, BigDataViewer, .npy, PNG, GIF, JPEG, "
    "and folders of slices"
)
# At a URL, looking at every parent would cost a request each.
_CONTAINER = re.compile(r"\.(h5|hdf5?|ims|xml|zip|ozx|tiff?|btf)$", re.IGNORECASE)


def _read_hdf5(place: Location, inner: str, level: int | None) -> RawImage:
    from sepdask.io.readers.hdf5_layouts import (
        read_hdf5,  # h5py would cost every worker time and memory
    )

    return read_hdf5(place, inner, level)


def _read_xml(place: Location, inner: str, level: int | None) -> RawImage:
    from sepdask.io.readers.hdf5_layouts import read_spim_data

    if place.name.lower().endswith(".companion.ome") and isinstance(place, Path):
        return read_tiff(place, inner)
    if place.name.lower().endswith(".xml") and (root := read_xml(place)).tag == "SpimData":
        return read_spim_data(place, root, inner, level)
    raise _unknown_format(place)


def _one_image(read: Callable[[Location], RawImage]) -> _Reader:
    def reader(place: Location, inner: str, level: int | None) -> RawImage:
        if inner:
            raise MissingInputError(f"{place / inner} does not exist.")
        return read(place)

    return reader


# Files are known by how they begin, not by their names. A new format adds a row.
_FILE_READERS: dict[tuple[bytes, ...], _Reader] = {
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): lambda place, inner, _: read_tiff(place, inner),
    (b"\x89PNG", b"GIF8", b"\xff\xd8\xff"): _one_image(read_picture),
    (b"\x93NUMPY",): _one_image(read_npy),
    (b"\x89HDF",): _read_hdf5,
    (b"PK\3\4",): read_zipped_zarr,
    (b"<?xml", b"\xef\xbb\xbf<?xml", b"<Spim", b"<OME"): _read_xml,
}


def read_location(location: str, level: int | None) -> RawImage:
    location = location.removeprefix("file://")
    if isinstance(path := locate(location), Url):
        return _read_url(path, level)
    if "://" in location:
        return read_zarr(location.rstrip("/"), level)
    path = path.resolve()
    # os.path's tests, as Path's raise where permission is lacking.
    if os.path.isdir(path):  # noqa: PTH112
        return _read_folder(path, level)
    file = next(filter(os.path.isfile, path.parents), path)
    try:
        with file.open("rb") as stream:
            beginning = stream.read(8)
    except (FileNotFoundError, NotADirectoryError):
        if _is_pattern(path):
            return _read_pattern(path)
        raise MissingInputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    if reader := _reader_for(beginning):
        return reader(file, "/".join(path.relative_to(file).parts), level)
    raise _unknown_format(path) if file == path else MissingInputError(f"{path} does not exist.")


def _is_pattern(place: Location) -> bool:
    """Whether it may stand for the slices in a folder that match it."""
    return bool(WILDCARD.search(place.name)) and not (isinstance(place, Url) and place.is_web)


def _read_folder(folder: Path, level: int | None) -> RawImage:
    try:
        return read_zarr(str(folder), level)
    except MissingInputError as error:
        if not (files := slices_in(folder)):
            raise MissingInputError(
                f"{error} Nor does it hold TIFF, PNG, GIF or JPEG slices."
            ) from None
    # Such files say nothing of their own axes, and channels would be taken for slices.
    companions = sorted(path.name for path in folder.glob("[!.]*.companion.ome"))
    if len(companions) > 1:
        raise several_images(folder, companions)
    return read_tiff(folder / companions[0]) if companions else read_slices(str(folder), files)


def _read_pattern(pattern: Location) -> RawImage:
    if not (files := slices_in(pattern.parents[0], pattern.name)):
        raise MissingInputError(f"{pattern} does not exist, and matches no TIFF or picture.")
    return read_slices(str(pattern), files)


def _read_url(url: Url, level: int | None) -> RawImage:
    """A store has no folders, and a web server may answer for one with a page or a refusal."""
    try:
        for file in url.parents[:-1]:
            if _CONTAINER.search(file.name) and (reader := _reader_for(_beginning(file)[0])):
                inner = [part.name for part in (url, *url.parents[: url.parents.index(file)])]
                return reader(file, "/".join(reversed(inner)), level)
        beginning, refusal = _beginning(url)
        if reader := _reader_for(beginning):
            return reader(url, "", level)
        with suppress(MissingInputError):
            return read_zarr(url.text, level)
        if refusal:
            raise unreadable(url, refusal)
        if beginning:
            raise _unknown_format(url)
        if files := _remote_slices(url):
            return read_slices(url.text, files)
        if url.parents and _is_pattern(url):
            return _read_pattern(url)
        raise MissingInputError(f"There is no file, and no zarr array or group, at {url}.")
    except StoreError as error:
        raise unreadable(url, error) from None


def _beginning(url: Url) -> tuple[bytes, StoreError | None]:
    """The first bytes if it is a file, and the server's refusal if it gave one."""
    try:
        return (b"" if url.name.endswith(".zarr") else url.read_range(0, 8)), None
    except EOFError:
        return b"", None
    except OSError as error:
        if not is_refusal(error):
            raise unreadable(url, error) from None
        return b"", error if isinstance(error, StoreError) else None


def _remote_slices(url: Url) -> list[Location]:
    if url.is_web or url.name.endswith(".zarr") or "*" in url.name:
        return []
    try:
        return slices_in(url)
    except UnreachableError:
        raise
    except (UnreadableError, MissingInputError):  # keys that may read need not be allowed to list
        return []


def _reader_for(beginning: bytes) -> _Reader | None:
    readers = (reader for starts, reader in _FILE_READERS.items() if beginning.startswith(starts))
    return next(readers, None)


def _unknown_format(place: Location) -> InputError:
    return InputError(f"{place} is not an image that sepdask reads. It reads {_FORMATS}.")
