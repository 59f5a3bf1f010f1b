"""Find the reader for what is at a path or a URL."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sepdask.errors import InputError, MissingInputError, UnreadableError
from sepdask.io.image.image import RawImage
from sepdask.io.readers.bigdataviewer import description_beside
from sepdask.io.readers.channels import (
    expand_braces,
    group_by_channel,
    labels_of,
    names_a_channel,
    stack_channels,
)
from sepdask.io.readers.files import SeveralImagesError, several_images, unreadable
from sepdask.io.readers.formats.chunked import read_json
from sepdask.io.readers.formats.n5 import is_n5, is_n5_image, read_n5, read_n5_views
from sepdask.io.readers.formats.precomputed import read_precomputed
from sepdask.io.readers.series import PARTIAL, count_images, pick_image
from sepdask.io.readers.signatures import SIGNATURE_LENGTH, reader_for, unknown_format
from sepdask.io.readers.slices import first_slices, linked_to, read_slices, slices_in
from sepdask.io.readers.tiff.reader import read_tiff
from sepdask.io.readers.zarr.images import read_zarr
from sepdask.storage.locations import Location, Url, locate
from sepdask.storage.patterns import WILDCARD, name_matches
from sepdask.storage.retries import StoreError
from sepdask.storage.stores import is_refusal

# At a URL, looking at every parent would cost a request each.
_CONTAINER = re.compile(r"\.(h5|hdf5?|ims|xml|zip|ozx|tiff?|btf|lsm|nd2|czi|lif)$", re.IGNORECASE)
_NUMBERED = re.compile(rf"(?P<parent>.+)/(?P<number>\d+)(?P<rest>(/{PARTIAL})?)/*(?P<query>\?.*)?")
_PART = re.compile(rf"(?P<parent>.+)/(?P<inner>\d+|{PARTIAL})/*")
_IMAGE_SUFFIX = re.compile(
    r"\.(tiff?|btf|lsm|png|gif|jpe?g|h5|hdf5?|ims|npy|nd2|czi|lif|mrc|nii|nii\.gz|nrrd|nhdr)$",
    re.IGNORECASE,
)


def read_location(location: str, level: int | None) -> RawImage:
    """Open what is at a path or URL, which may end in the number of one position or tile."""
    location = location.removeprefix("file://")
    try:
        stored = _read(location, level)
    except MissingInputError:
        if paths := expand_braces(location):
            parts = [read_location(path, level) for path in paths]
            return stack_channels(location, parts, labels_of(paths))
        if picked := _read_part_of_slices(location) or _read_numbered(location, level):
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


def _read(location: str, level: int | None) -> RawImage:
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
            beginning = stream.read(SIGNATURE_LENGTH)
    except (FileNotFoundError, NotADirectoryError):
        if _is_pattern(path):
            return _read_pattern(path, level)
        raise MissingInputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    if reader := reader_for(file.name, beginning):
        return reader(file, "/".join(path.relative_to(file).parts), level)
    raise unknown_format(path) if file == path else MissingInputError(f"{path} does not exist.")


def _is_pattern(place: Location) -> bool:
    """Whether it may stand for the entries of a folder that match it."""
    return bool(WILDCARD.search(place.name)) and not (isinstance(place, Url) and place.is_web)


def _read_folder(folder: Path, level: int | None) -> RawImage:
    with suppress(MissingInputError):
        return read_zarr(str(folder), level)
    if found := _read_other_folder(folder, level):
        return found
    raise MissingInputError(
        f"There is no zarr array or group at {folder} (no zarr.json, .zarray or .zgroup). "
        "Nor does it hold TIFF, PNG, GIF or JPEG slices, channels, N5 or a precomputed volume."
    )


def _read_other_folder(folder: Location, level: int | None) -> RawImage | None:
    """Open a folder that is not zarr, or return None if it holds no image."""
    if "scales" in (info := _precomputed_info(folder)):
        return read_precomputed(folder, info, level or 0)
    if is_n5_image(folder):
        return read_n5(folder, level)
    entries = _entries_of(folder)
    # The TIFFs of a companion say nothing of their own axes, nor the parts of an Imaris file.
    companions = [entry for entry in entries if entry.name.endswith(".companion.ome")]
    if len(companions) > 1:
        raise several_images(folder, [entry.name for entry in companions])
    if companions and isinstance(folder, Path):
        return read_tiff(companions[0])
    if found := _read_entries(folder, folder, "*", entries, level):
        return found
    if len(imaris := [entry for entry in entries if entry.name.endswith(".ims")]) == 1:
        return _read(str(imaris[0]), level)
    return read_n5(folder, level) if entries and is_n5(folder) else None


def _precomputed_info(folder: Location) -> dict[str, Any]:
    with suppress(UnreadableError):  # any folder may have notes of that name
        return read_json(folder / "info")
    return {}


def _read_pattern(pattern: Location, level: int | None) -> RawImage:
    folder = pattern.parents[0]
    entries = [entry for entry in _entries_of(folder) if name_matches(entry.name, pattern.name)]
    if found := _read_entries(pattern, folder, pattern.name, entries, level):
        return found
    raise MissingInputError(
        f"{pattern} does not exist, and matches no TIFF or picture, nor several channels."
    )


def _entries_of(folder: Location) -> list[Location]:
    """Return what is in a folder, less hidden files. A web server lists nothing."""
    if isinstance(folder, Url) and folder.is_web:
        return []
    try:
        entries: list[Location] = [e for e in folder.iterdir() if not e.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        if isinstance(folder, Url) and is_refusal(error):  # keys that may read need not list
            return []
        raise unreadable(folder, error) from None
    return sorted(entries, key=lambda entry: entry.name)


def _read_entries(
    place: Location, folder: Location, pattern: str, entries: Sequence[Location], level: int | None
) -> RawImage | None:
    """Open the ``entries`` of ``folder``, which match ``pattern``, as channels or as slices."""
    files = [entry for entry in entries if _IMAGE_SUFFIX.search(entry.name)]
    slices = slices_in(folder, pattern) if files else []
    if not files:
        return _read_channel_folders(place, entries, level)
    groups = group_by_channel(slices or files)
    if groups and not (slices and linked_to(slices[0])):
        parts = [
            read_slices(str(place), group) if len(group) > 1 else _read(str(group[0]), level)
            for group in groups.values()
            if slices or len(group) == 1
        ]
        if len(parts) == len(groups):
            return stack_channels(str(place), parts, list(groups))
    if len(slices) <= 1 and (found := _read_channel_folders(place, entries, level)):
        return found  # beside them lies an overview
    return read_slices(str(place), slices) if slices else None


def _read_part_of_slices(location: str) -> RawImage | None:
    """Open ``parent/partial`` or ``parent/N``, if the parent is a folder or pattern of slices."""
    if not (found := _PART.fullmatch(location)):
        return None
    parent, inner = locate(found["parent"]), found["inner"]
    if inner == PARTIAL and parent.name.isdecimal() and not parent.is_dir():
        parent, inner = parent.parents[0], f"{parent.name}/{inner}"
    parent = parent.resolve() if isinstance(parent, Path) else parent
    is_pattern = _is_pattern(parent) and not parent.is_dir()
    folder, pattern = (parent.parents[0], parent.name) if is_pattern else (parent, "*")
    with suppress(MissingInputError):
        if _entries_of(folder) and (slices := slices_in(folder, pattern)):
            groups = None if linked_to(slices[0]) else group_by_channel(slices)
            if not groups:
                return read_slices(str(parent), slices, inner=inner)
            parts = [read_slices(str(parent), g, inner=inner) for g in groups.values()]
            depth = min(part.pixels.shape[0] for part in parts)  # that which every channel reached
            parts = [first_slices(part, depth) for part in parts]
            return stack_channels(location, parts, list(groups))
    return None


def _read_channel_folders(
    place: Location, entries: Sequence[Location], level: int | None
) -> RawImage | None:
    """Open sub-folders that are named after channels as one image, if no other holds slices."""
    named = [entry for entry in entries if names_a_channel(entry.name) and entry.is_dir()]
    if len(named) < 2:
        return None
    groups = group_by_channel(named)
    others = [e for e in entries if e not in named and e.is_dir() and slices_in(e)]
    if others or len(groups) != len(named):
        names = [entry.name for entry in (*named, *others)]
        both = named[0].parents[0] / f"{{{names[0]},{names[1]}}}"
        raise several_images(
            named[0].parents[0], names, f" For several as channels, list them in quotes: '{both}'."
        )
    parts = [read_location(str(group[0]), level) for group in groups.values()]
    return stack_channels(str(place), parts, list(groups))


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
            if may_be_folder and (found := _read_other_folder(url, level)):
                return found
        if refusal:
            raise unreadable(url, refusal)
        if beginning:
            raise unknown_format(url)
        if url.parents and _is_pattern(url):
            return _read_pattern(url, level)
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
