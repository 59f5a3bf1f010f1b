"""The views that BigDataViewer and BigStitcher describe in XML, whatever holds their pixels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from sepdask.errors import MissingInputError, SepdaskWarning
from sepdask.io.image.axes import standard_unit
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.files import MAX_LISTED, damaged, no_level, read_xml, several_images
from sepdask.storage.locations import Location

_ZYX = (2, 3, 4)  # their positions in tczyx


class Views(NamedTuple):
    """What the HDF5 file or N5 folder holds."""

    setups: dict[str, int]  # the number of each, by its name there
    frames: Sequence[int]
    factors: Callable[[int], Any]  # a setup's downsampling at each level, x first
    pixels: Callable[[Sequence[int], Sequence[int], int], ArrayReader]  # frames, setups, level


@dataclass
class _Setup:
    """One channel of one view. Equal setups differ only in their channel."""

    number: int = field(compare=False)
    name: str = field(compare=False)
    view: list[tuple[str, str | None]]  # its angle, tile and illumination
    step: list[float] = field(default_factory=lambda: [1.0] * 3)
    unit: str | None = None
    corner: list[float] = field(default_factory=lambda: [0.0] * 3)  # in voxels
    moves: bool = field(default=False, compare=False)  # between time points


def description_beside(path: Location) -> Element | None:
    """Return the XML of the same name as an HDF5 file or N5 folder, if there is one."""
    with suppress(FileNotFoundError):
        return read_xml(path.parents[0] / f"{path.name.rpartition('.')[0]}.xml")
    return None


def read_views(
    views: Views, root: Element | None, place: Location, inner: str, level: int
) -> RawImage:
    """Read one view with its channels. ``inner`` is its number, or the name of a single setup."""
    setups = {key: _setup(root, key, number) for key, number in views.setups.items()}
    chosen = _chosen(setups, place, inner)
    setup, numbers = chosen[0], [each.number for each in chosen]
    factors = views.factors(setup.number)
    if level >= len(factors):
        raise no_level(place, level, range(len(factors)))
    if not (frames := _frames(views, root, numbers)):
        raise damaged(place, "it has no time points")
    pixels = views.pixels(frames, numbers, level)
    if any(each.moves for each in chosen):
        warnings.warn(
            f"{place} registers its time points differently. They are read as they are stored, "
            "all at the place of the first. Fuse them first to compare places between them.",
            SepdaskWarning,
            stacklevel=2,
        )
    scale, origin = {}, {}
    for i, step, factor, corner in zip(
        _ZYX, setup.step, factors[level][::-1], setup.corner, strict=True
    ):
        scale[i], origin[i] = float(step * factor), float(step * (corner + (factor - 1) / 2))
    units = dict.fromkeys(_ZYX, setup.unit) if setup.unit else {}
    name, labels = str(place / inner), [each.name for each in chosen]
    return RawImage(
        pixels, name, name, "tczyx", scale, origin, units, True, level=level, channel_names=labels
    )


def _chosen(setups: dict[str, _Setup], place: Location, inner: str) -> list[_Setup]:
    if inner in setups:
        return [setups[inner]]
    images: dict[str, list[_Setup]] = {}
    for setup in setups.values():
        same = (number for number, channels in images.items() if channels[0] == setup)
        images.setdefault(next(same, str(len(images))), []).append(setup)
    if inner in images or (not inner and len(images) == 1):
        return images[inner or "0"]
    if inner:
        raise MissingInputError(
            f"{place} has no image {inner}. Its images are numbered from 0 to {len(images) - 1}, "
            f"and its setups are named {', '.join(list(setups)[:MAX_LISTED])}."
        )
    hint = f" A single setup is picked by its name: {', '.join(list(setups)[:MAX_LISTED])}."
    raise several_images(place, list(images), hint)


def _frames(views: Views, root: Element | None, setups: list[int]) -> list[int]:
    """Return the time points that are stored or declared, less those declared to be missing."""
    if root is None:
        return list(views.frames)

    def listed(tag: str, setup: int) -> set[int]:
        return {int(e.attrib["timepoint"]) for e in root.iterfind(f".//{tag}[@setup='{setup}']")}

    declared = {*views.frames, *listed("ViewRegistration", setups[0])}
    return sorted(declared - set.intersection(*(listed("MissingView", s) for s in setups)))


def _setup(root: Element | None, key: str, number: int) -> _Setup:
    element = None if root is None else root.find(f".//ViewSetup[id='{number}']")
    if root is None or element is None:
        return _Setup(number, key, [("setup", key)])
    tags = {tag.tag: tag.text for tag in element.iterfind("attributes/*")}
    channel = tags.pop("channel", None)
    tags.pop("displaysettings", None)
    name = root.findtext(f".//Attributes/Channel[id='{channel}']/name") or element.findtext("name")
    view = sorted(tags.items()) if channel else [("setup", key)]
    setup = _Setup(number, name or key, [*view, ("size", element.findtext("size"))])
    if size := element.findtext("voxelSize/size"):
        setup.step = [float(step) for step in reversed(size.split())]
        setup.unit = standard_unit(element.findtext("voxelSize/unit"))
    found = root.findall(f".//ViewRegistration[@setup='{number}']")
    found.sort(key=lambda registration: int(registration.get("timepoint", 0)))
    matrices = [_affine(registration) for registration in found] or [np.eye(4)]
    setup.moves = not np.allclose(matrices, matrices[0])
    linear, shift = matrices[0][2::-1, 2::-1], matrices[0][2::-1, 3]
    stretch = linear.diagonal()
    if np.allclose(linear, np.diag(stretch)) and (stretch > 0).all():
        setup.corner, setup.step = (shift / stretch).tolist(), _spacing(setup.step, stretch)
    else:  # a rotation has no origin, but still tells the views apart
        setup.view.append(("affine", str(matrices[0])))
        if set(setup.step) == {1}:
            setup.step = [float(f"{step:.9g}") for step in np.linalg.norm(linear, axis=0)]
    return setup


def _affine(registration: Element) -> np.ndarray:
    """Return the product of the transforms, the last of which is applied first."""
    matrix = np.eye(4)
    for affine in registration.iterfind(".//affine"):
        rows = np.array((affine.text or "").split(), float).reshape(3, 4)
        matrix = matrix @ np.vstack([rows, [0, 0, 0, 1]])
    return matrix


def _spacing(declared: list[float], stretch: np.ndarray) -> list[float]:
    """Return the voxel size from the declared one and the registration's scale factors.

    A registration may count in physical units or in pixels. So it gives the voxel's proportions,
    and gives its size only where the declared one is the default of 1.
    """
    if set(declared) == {1}:
        return stretch.tolist()
    implied = stretch * declared[-1] / stretch[-1]
    if np.allclose(stretch, stretch[0]) or np.allclose(implied, declared, rtol=1e-4, atol=0):
        return declared
    return [float(f"{step:.9g}") for step in implied]
