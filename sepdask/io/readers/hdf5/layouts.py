"""Readers for the pyramids that Imaris and BigDataViewer lay out in HDF5."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import h5py

from sepdask.io.image.axes import standard_unit
from sepdask.io.image.image import RawImage
from sepdask.io.readers.bigdataviewer import Views, description_beside, read_views
from sepdask.io.readers.files import damaged, no_level
from sepdask.io.readers.hdf5.datasets import HdfReader, attribute, opened, read_dataset
from sepdask.storage.locations import Location

_ZYX = (2, 3, 4)  # their positions in tczyx


def read_hdf5(path: Location, inner: str, level: int | None) -> RawImage:
    """Read an Imaris or BigDataViewer file, or else the dataset at ``inner``."""
    with opened(path) as file:
        if not inner and "DataSet/ResolutionLevel 0" in file:
            return _read_imaris(path, file, level or 0)
        has_views = any(f"{setup}/resolutions" in file for setup in _numbered(file, "s"))
        if not (has_views and re.fullmatch(r"(s?\d+)?", inner)):
            return read_dataset(path, file, inner)
    return read_hdf5_views(path, description_beside(path), path, inner, level or 0)


def read_hdf5_views(
    path: Location, root: Element | None, place: Location, inner: str, level: int
) -> RawImage:
    """Read BigDataViewer's layout. ``root`` is its XML, and ``place`` the path that was given."""
    with opened(path) as file:
        setups = {key: int(key[1:]) for key in _numbered(file, "s")}
        keys = {number: key for key, number in setups.items()}
        frames = {int(key[1:]): key for key in _numbered(file, "t")}

        def pixels(times: Sequence[int], chosen: Sequence[int], level: int) -> HdfReader:
            groups = [frames.get(t, f"t{t:05}") for t in times]
            names = [[f"{group}/{keys[s]}/{level}/cells" for s in chosen] for group in groups]
            if lost := [name for row in names for name in row if file.get(name) is None]:
                raise damaged(path, f"it lacks {lost[0]}")
            # Unsigned 16-bit pixels are stored as Java's shorts, unless a type is stated.
            stated = attribute(path, file[keys[chosen[0]]], "dataType")
            stored = file[names[0][0]].dtype
            is_unsigned = stated.startswith("uint") if stated else stored.name == "int16"
            return HdfReader(
                path, file, names, dtype=f"u{stored.itemsize}" if is_unsigned else None
            )

        views = Views(setups, list(frames), lambda s: file[f"{keys[s]}/resolutions"][...], pixels)
        return read_views(views, root, place, inner, level)


def _read_imaris(path: Location, file: h5py.File, level: int) -> RawImage:
    levels = _numbered(file["DataSet"], "ResolutionLevel ")
    if level >= len(levels):
        raise no_level(path, level, range(len(levels)))
    top = f"DataSet/{levels[level]}"
    frames = _numbered(file[top], "TimePoint ")
    channels = _numbered(file[f"{top}/{frames[0]}"], "Channel ")
    first = file[f"{top}/{frames[0]}/{channels[0]}"]
    # The datasets are padded to whole chunks.
    shape = tuple(int(attribute(path, first, f"ImageSize{axis}")) for axis in "ZYX")
    names = [[f"{top}/{frame}/{channel}/Data" for channel in channels] for frame in frames]
    scale, origin, units = {}, {}, {}

    def info(group: str, name: str) -> str:
        node = file.get(f"DataSetInfo/{group}")
        return "" if node is None else attribute(path, node, name)

    for position, size, number in zip(_ZYX, shape, (2, 1, 0), strict=True):
        low, high = (float(info("Image", f"Ext{end}{number}") or 0) for end in ("Min", "Max"))
        if high > low:  # the outer faces of the first and last voxels
            scale[position] = (high - low) / size
            origin[position] = low + scale[position] / 2
            if unit := standard_unit(info("Image", "Unit") or "um"):
                units[position] = unit
    labels = [info(channel, "Name") for channel in channels]
    named = [label or str(i) for i, label in enumerate(labels)] if any(labels) else None
    pixels, place = HdfReader(path, file, names, shape), str(path)
    return RawImage(
        pixels, place, place, "tczyx", scale, origin, units, True, level=level, channel_names=named
    )


def _numbered(group: h5py.Group, prefix: str) -> list[str]:
    """Return the members whose names are ``prefix`` and a number, in numeric order."""
    names = (name for name in group if re.fullmatch(rf"{prefix}\d+", name))
    return sorted(names, key=lambda name: int(name.removeprefix(prefix)))
