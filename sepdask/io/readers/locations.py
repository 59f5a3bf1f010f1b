"""Find the reader for what is at a path or a URL."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sepdask.errors import InputError, MissingInputError, UnreadableError
from sepdask.io.image.image import RawImage
from sepdask.io.readers.bigdataviewer import description_beside
from sepdask.io.readers.channels import (
    brace_words,
    expand_braces,
    stack_channels,
)
from sepdask.io.readers.files import SeveralImagesError, unreadable
from sepdask.io.readers.folders import (
    Read,
    is_pattern,
    read_other_folder,
    read_part_of_slices,
    read_pattern,
)
from sepdask.io.readers.formats.n5 import is_n5, read_n5_views
from sepdask.io.readers.series import PARTIAL, count_images, pick_image
from sepdask.io.readers.signatures import SIGNATURE_LENGTH, reader_for, unknown_format
from sepdask.io.readers.zarr.images import read_zarr
from sepdask.storage.local import real_path, with_slashes
from sepdask.storage.locations import Url, locate
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import is_refusal

# At a URL, looking at every parent would cost a request each.
_CONTAINER = re.compile(r"\.(h5|hdf5?|ims|xml|zip|ozx|tiff?|btf|lsm|nd2|czi|lif)$", re.IGNORECASE)
_NUMBERED = re.compile(rf"(?P<parent>.+)/(?P<number>\d+)(?P<rest>(/{PARTIAL})?)/*(?P<query>\?.*)?")


def read_location(location: str, level: int | None) -> RawImage:
    """Open what is at a path or URL, which may end in the number of one position or tile."""
    location = with_slashes(location.removeprefix("file://"))
    try:
        stored = _read(location, level)
    except MissingInputError:
        if paths := expand_braces(location):
            parts = [read_location(path, level) for path in paths]
            return stack_channels(location, parts, brace_words(location))
        if picked := read_part_of_slices(location) or _read_numbered(location, level):
            return picked
        raise
    if count_images(stored) > 1:  # in such an OME-Zarr, a number means an image and not a level
        return _read_numbered(location, level, only_of=stored.location) or stored
    return stored


def list_images(location: str) -> list[str]:
    """Return the path of each image at a path or URL: its positions, scenes, tiles or fields.

    A single image gives ``[location]``. So does what cannot be read, which tells why when opened.
    """
    return _list_images(location, None)


def _list_images(location: str, outer_refusal: str | None) -> list[str]:
    try:
        count = count_images(read_location(location, None))
    except SeveralImagesError as error:
        if str(error) == outer_refusal:  # adding a name did not help
            return [location]
        paths = (_inside(location, name) for name in error.names)
        return [found for path in paths for found in _list_images(path, str(error))]
    except InputError:
        return [location]
    return [_inside(location, str(n)) for n in range(count)] if count > 1 else [location]


def _inside(location: str, name: str) -> str:
    place = locate(location)
    return str(place / name) if isinstance(place, Url) else f"{location.rstrip('/')}/{name}"


def _read_numbered(location: str, level: int | None, only_of: str | None = None) -> RawImage | None:
    """Open ``parent/N`` as image N of the parent, if that has an axis of positions or the like."""
    if not (found := _NUMBERED.fullmatch(location)):
        return None
    parent = locate(found["parent"] + found["rest"] + (found["query"] or ""))
    try:
        whole = read_location(str(parent), level)
    except SeveralImagesError as error:
        if not (only_of is None and is_n5(parent) and found["number"] in error.names):
            return None
        return read_n5_views(
            parent, description_beside(parent), parent, found["number"], level or 0
        )
    except MissingInputError:
        return None
    except InputError:
        if only_of or parent.is_dir():  # a file's fault explains the failure, but not a folder's
            return None
        raise
    if count_images(whole) == 1 or only_of not in (None, whole.location):
        return None
    return pick_image(whole, int(found["number"]), _inside(whole.name, found["number"]))


def _at_level(level: int | None) -> Read:
    return lambda entry: read_location(str(entry), level)


def _read(location: str, level: int | None) -> RawImage:
    if isinstance(path := locate(location), Url):
        return _read_url(path, level)
    if "://" in location:
        return read_zarr(location.rstrip("/"), level)
    path = real_path(path)
    # os.path's tests, as Path's raise where permission is lacking.
    if os.path.isdir(path):  # noqa: PTH112
        return _read_folder(path, level)
    file = next(filter(os.path.isfile, path.parents), path)
    try:
        with file.open("rb") as stream:
            beginning = stream.read(SIGNATURE_LENGTH)
    except (FileNotFoundError, NotADirectoryError):
        if is_pattern(path):
            return read_pattern(path, _at_level(level))
        raise MissingInputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    if reader := reader_for(file.name, beginning):
        return reader(file, "/".join(path.relative_to(file).parts), level)
    raise unknown_format(path) if file == path else MissingInputError(f"{path} does not exist.")


def _read_folder(folder: Path, level: int | None) -> RawImage:
    with suppress(MissingInputError):
        return read_zarr(str(folder), level)
    if found := read_other_folder(folder, level, _at_level(level)):
        return found
    raise MissingInputError(
        f"There is no zarr array or group at {folder} (no zarr.json, .zarray or .zgroup). "
        "Nor does it hold TIFF, PNG, GIF or JPEG slices, channels, N5 or a precomputed volume. "
        f"If it holds channels, list them in quotes, as in '{folder}/{{first,second}}'."
    )


def _read_url(url: Url, level: int | None) -> RawImage:
    """Open a URL. A store has no folders, and a web server may answer for one with a page."""
    try:
        for file in url.parents[:-1]:
            if _CONTAINER.search(file.name) and (
                reader := reader_for(file.name, _beginning(file)[0])
            ):
                inner = [part.name for part in (url, *url.parents[: url.parents.index(file)])]
                return reader(file, "/".join(reversed(inner)), level)
        beginning, refusal = _beginning(url)
        if reader := reader_for(url.name, beginning):
            return reader(url, "", level)
        with suppress(MissingInputError):
            return read_zarr(url.text, level)
        may_be_folder = not url.name.endswith(".zarr") and "*" not in url.name
        # A server that gave a page for this may give one for any file's name.
        with suppress(*[UnreadableError] if beginning else []):
            if may_be_folder and (found := read_other_folder(url, level, _at_level(level))):
                return found
        if refusal:
            raise unreadable(url, refusal)
        if beginning:
            raise unknown_format(url)
        if url.parents and is_pattern(url):
            return read_pattern(url, _at_level(level))
        raise MissingInputError(f"There is no file, and no zarr array or group, at {url}.")
    except StoreError as error:
        raise unreadable(url, error) from None


def _beginning(url: Url) -> tuple[bytes, StoreError | None]:
    """Return the first bytes if it is a file, and the server's refusal if it gave one."""
    try:
        for length in () if url.name.endswith(".zarr") else (SIGNATURE_LENGTH, 8):
            with suppress(EOFError):
                return url.read_range(0, length), None
    except OSError as error:
        if not is_refusal(error):
            raise unreadable(url, error) from None
        return b"", error if isinstance(error, StoreError) else None
    return b"", None
