"""Readers for the pyramids that Imaris and BigDataViewer lay out in HDF5."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from xml.etree import ElementTree

import h5py
import numpy as np

from sepdask.errors import InputError, MissingInputError
from sepdask.io.image.axes import standard_unit
from sepdask.io.image.image import RawImage
from sepdask.io.readers.files import damaged, no_level, read_xml, several_images
from sepdask.io.readers.hdf5 import HdfReader, attribute, opened, read_dataset
from sepdask.storage.locations import Location

_ZYX = (2, 3, 4)  # their positions in tczyx


@dataclass
class _Setup:
    """One of BigDataViewer's views. Equal ones differ only in their channel."""

    name: str = field(compare=False)
    view: list[tuple[str, str | None]]  # its angle, tile and illumination
    step: list[float] | None = None
    unit: str | None = None
    corner: list[float] = field(default_factory=lambda: [0.0] * 3)  # in voxels


def read_hdf5(path: Location, inner: str, level: int | None) -> RawImage:
    with opened(path) as file:
        if not inner and "DataSet/ResolutionLevel 0" in file:
            return _read_imaris(path, file, level or 0)
        is_setup = re.fullmatch(r"(s\d+)?", inner)
        if is_setup and any(f"{setup}/resolutions" in file for setup in _numbered(file, "s")):
            return _read_views(path, file, inner, level or 0, _description_beside(path), path)
        return read_dataset(path, file, inner)


def read_spim_data(
    path: Location, root: ElementTree.Element, inner: str, level: int | None
) -> RawImage:
    """``root`` is BigDataViewer's XML file, which names the HDF5 file."""
    name = root.findtext(".//ImageLoader/hdf5")
    if not name:
        raise InputError(f"The images of {path} are not in HDF5. Give their own files instead.")
    data = path.parents[0] / name.strip().removeprefix("./")
    if not data.exists():
        raise MissingInputError(f"{data} does not exist, but {path} keeps its pixels there.")
    with opened(data) as file:
        return _read_views(data, file, inner, level or 0, root, path)


def _read_imaris(path: Location, file: h5py.File, level: int) -> RawImage:
    top = f"DataSet/{_level(path, _numbered(file['DataSet'], 'ResolutionLevel '), level)}"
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


def _read_views(
    path: Location,
    file: h5py.File,
    inner: str,
    level: int,
    root: ElementTree.Element | None,
    named_as: Location,
) -> RawImage:
    setups = {key: _setup(root, key) for key in _numbered(file, "s")}
    frames = _numbered(file, "t")
    if not frames:
        raise damaged(path, "it has no time points")
    keys = [inner] if inner else list(setups)
    if inner not in ("", *setups) or any(setups[key] != setups[keys[0]] for key in keys):
        raise several_images(named_as, list(setups))
    setup, factors = setups[keys[0]], file[f"{keys[0]}/resolutions"][...]
    _level(path, list(map(str, range(len(factors)))), level)
    names = [[f"{frame}/{key}/{level}/cells" for key in keys] for frame in frames]
    # Unsigned 16-bit pixels are stored as Java's shorts, unless a type is stated.
    stated = attribute(path, file[keys[0]], "dataType")
    stored = file[names[0][0]].dtype
    is_unsigned = stated.startswith("uint") if stated else stored.name == "int16"
    pixels = HdfReader(path, file, names, dtype=f"u{stored.itemsize}" if is_unsigned else None)
    scale, origin = {}, {}
    steps = setup.step or [1.0] * 3
    for i, step, factor, corner in zip(
        _ZYX, steps, factors[level][::-1], setup.corner, strict=True
    ):
        scale[i], origin[i] = float(step * factor), float(step * (corner + (factor - 1) / 2))
    units = dict.fromkeys(_ZYX, setup.unit) if setup.unit else {}
    place, named = str(named_as / inner), [setups[key].name for key in keys]
    return RawImage(
        pixels, place, place, "tczyx", scale, origin, units, True, level=level, channel_names=named
    )


def _setup(root: ElementTree.Element | None, key: str) -> _Setup:
    number = int(key[1:])
    element = None if root is None else root.find(f".//ViewSetup[id='{number}']")
    if root is None or element is None:
        return _Setup(key, [("setup", key)])
    tags = {tag.tag: tag.text for tag in element.iterfind("attributes/*")}
    channel = tags.pop("channel", None)
    name = root.findtext(f".//Attributes/Channel[id='{channel}']/name") or element.findtext("name")
    view = sorted(tags.items()) if channel else [("setup", key)]
    setup = _Setup(name or key, [*view, ("size", element.findtext("size"))])
    if size := element.findtext("voxelSize/size"):
        setup.step = [float(step) for step in reversed(size.split())]
        setup.unit = standard_unit(element.findtext("voxelSize/unit"))
    matrix = np.eye(4)
    registration = root.find(f".//ViewRegistration[@setup='{number}']")
    for affine in () if registration is None else registration.iterfind(".//affine"):
        rows = np.array((affine.text or "").split(), float).reshape(3, 4)
        matrix = matrix @ np.vstack([rows, [0, 0, 0, 1]])
    stretch = matrix.diagonal()[:3]
    if np.allclose(matrix[:3, :3], np.diag(stretch)) and (stretch > 0).all():
        setup.corner = (matrix[:3, 3] / stretch)[::-1].tolist()
    else:  # a rotation has no origin, but still tells the views apart
        setup.view.append(("affine", str(matrix)))
    return setup


def _description_beside(path: Location) -> ElementTree.Element | None:
    beside = path.parents[0] / f"{path.name.rpartition('.')[0]}.xml"
    with suppress(FileNotFoundError):
        return read_xml(beside)
    return None


def _numbered(group: h5py.Group, prefix: str) -> list[str]:
    names = (name for name in group if re.fullmatch(rf"{prefix}\d+", name))
    return sorted(names, key=lambda name: int(name.removeprefix(prefix)))


def _level(path: Location, levels: list[str], level: int) -> str:
    if level >= len(levels):
        raise no_level(path, level, range(len(levels)))
    return levels[level]
