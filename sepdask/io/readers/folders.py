"""Tell what a folder or a pattern stands for: slices, channels, N5 or a precomputed volume."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sepdask.errors import MissingInputError, UnreadableError
from sepdask.io.image.image import RawImage
from sepdask.io.readers.channels import (
    group_by_channel,
    names_a_channel,
    stack_channels,
)
from sepdask.io.readers.files import several_images, unreadable
from sepdask.io.readers.formats.chunked import read_json
from sepdask.io.readers.formats.n5 import is_n5, is_n5_image, read_n5
from sepdask.io.readers.formats.precomputed import read_precomputed
from sepdask.io.readers.series import PARTIAL
from sepdask.io.readers.slices import first_slices, linked_to, read_slices, slices_in
from sepdask.io.readers.tiff.reader import read_tiff
from sepdask.storage.local import real_path
from sepdask.storage.locations import Location, Url, locate
from sepdask.storage.patterns import WILDCARD, name_matches
from sepdask.storage.stores import is_refusal

_PART = re.compile(rf"(?P<parent>.+)/(?P<inner>\d+|{PARTIAL})/*")
_IMAGE_SUFFIX = re.compile(
    r"\.(tiff?|btf|lsm|png|gif|jpe?g|h5|hdf5?|ims|npy|nd2|czi|lif|mrc|nii|nii\.gz|nrrd|nhdr)$",
    re.IGNORECASE,
)

Read = Callable[[Location], RawImage]
"""Opens one entry of a folder, at the level that was asked for."""


def is_pattern(place: Location) -> bool:
    """Whether it may stand for the entries of a folder that match it."""
    return bool(WILDCARD.search(place.name)) and not (isinstance(place, Url) and place.is_web)


def read_other_folder(folder: Location, level: int | None, read: Read) -> RawImage | None:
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
    if found := _read_entries(folder, folder, "*", entries, read):
        return found
    if len(imaris := [entry for entry in entries if entry.name.endswith(".ims")]) == 1:
        return read(imaris[0])
    return read_n5(folder, level) if entries and is_n5(folder) else None


def _precomputed_info(folder: Location) -> dict[str, Any]:
    with suppress(UnreadableError):  # any folder may have notes of that name
        return read_json(folder / "info")
    return {}


def read_pattern(pattern: Location, read: Read) -> RawImage:
    """Open the slices or channels whose names match the last part of the path."""
    folder = pattern.parents[0]
    entries = [entry for entry in _entries_of(folder) if name_matches(entry.name, pattern.name)]
    if found := _read_entries(pattern, folder, pattern.name, entries, read):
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
    place: Location, folder: Location, pattern: str, entries: Sequence[Location], read: Read
) -> RawImage | None:
    """Open the ``entries`` of ``folder``, which match ``pattern``, as channels or as slices."""
    files = [entry for entry in entries if _IMAGE_SUFFIX.search(entry.name)]
    slices = slices_in(folder, pattern) if files else []
    if not files:
        return _read_channel_folders(place, entries, read)
    groups = group_by_channel(slices or files)
    if groups and not (slices and linked_to(slices[0])):
        parts = [
            read_slices(str(place), group) if len(group) > 1 else read(group[0])
            for group in groups.values()
            if slices or len(group) == 1
        ]
        if len(parts) == len(groups):
            return stack_channels(str(place), parts, list(groups))
    if len(slices) <= 1 and (found := _read_channel_folders(place, entries, read)):
        return found  # beside them lies an overview
    return read_slices(str(place), slices) if slices else None


def read_part_of_slices(location: str) -> RawImage | None:
    """Open ``parent/partial`` or ``parent/N``, if the parent is a folder or pattern of slices."""
    if not (found := _PART.fullmatch(location)):
        return None
    parent, inner = locate(found["parent"]), found["inner"]
    if inner == PARTIAL and parent.name.isdecimal() and not parent.is_dir():
        parent, inner = parent.parents[0], f"{parent.name}/{inner}"
    parent = real_path(parent) if isinstance(parent, Path) else parent
    matches = is_pattern(parent) and not parent.is_dir()
    folder, pattern = (parent.parents[0], parent.name) if matches else (parent, "*")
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
    place: Location, entries: Sequence[Location], read: Read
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
    parts = [read(group[0]) for group in groups.values()]
    return stack_channels(str(place), parts, list(groups))
