"""What to show of an image or a result, and where: the same for napari and for neuroglancer."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sepdask.engine.output_region import OutputRegion
from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.axes import MICROMETRES
from sepdask.io.image.image import Image
from sepdask.io.image.label_values import refuse_intensities
from sepdask.io.image.opening import as_image
from sepdask.io.image.sampling import sample_boxes
from sepdask.io.output.ome import class_colour
from sepdask.io.readers.zarr.label_images import (
    channel_colours,
    declares_labels,
    label_display,
    label_groups,
)
from sepdask.jobs.convert.channel_display import channel_colours_of, is_photograph, window_of

UNCERTAINTY_COLOUR = "FFC800"
_RADIUS_COLOUR = "FF5AC8"
_SAMPLE_BOX, _BOXES, _TRIES = (4, 256, 256), 4, 24


@dataclass(frozen=True)
class Placement:
    """The spacing, and the first voxel's centre, along the axes that are shown. Frames count 1."""

    axes: str
    scale: tuple[float, ...]
    origin: tuple[float, ...]
    in_micrometres: bool

    @classmethod
    def of(cls, image: Image) -> Placement:
        axes = image.axes.replace("c", "")
        factors = [MICROMETRES.get(image.units.get(axis, "")) for axis in image.spatial_axes]
        frames = len(axes) - len(factors)

        def along(values: Mapping[str, float], default: float) -> tuple[float, ...]:
            pairs = zip(image.spatial_axes, factors, strict=True)
            return (default,) * frames + tuple(values.get(a, default) * (f or 1) for a, f in pairs)

        scale = tuple(step or 1.0 for step in along(image.scale, 1.0))
        return cls(axes, scale, along(image.origin, 0.0), any(factors))

    def world(self, indices: Any) -> np.ndarray:
        """The positions of voxels, given along the last axes."""
        ndim = np.shape(indices)[-1]
        return np.add(self.origin[-ndim:], np.multiply(indices, self.scale[-ndim:]))


@dataclass(frozen=True)
class Layer:
    """One channel of a pyramid. An overlay is added to what lies beneath it.

    ``colours`` are those of labels by value; without any, each value gets a random one.
    ``sample`` is a box of the image that is not blank.
    """

    name: str
    kind: Literal["image", "overlay", "labels"]
    levels: Sequence[Image]
    placement: Placement
    channel: int = 0
    colour: str = "FFFFFF"
    limits: tuple[float, float] = (0, 1)
    opacity: float = 1.0
    visible: bool = True
    colours: Mapping[int, str] = field(default_factory=dict)
    sample: Region | None = None


def open_layers(source: str, reading: Mapping[str, Any], over: Layer | None = None) -> list[Layer]:
    """The channels and the label images at ``source``, which may be a result ``over`` an image."""
    levels = _levels(source, reading)
    image, name = levels[0], short_name(levels[0].name)
    placement = _placement(image, over)
    if _holds_labels(image, over):
        return [_labels(name, levels, placement)]
    layers = list(_channels(name, levels, placement))
    for label in label_groups(image.stored) if image.stored.has_levels else ():
        path, mark, query = str(image.location).partition("?")
        own = _levels(f"{path}/labels/{label}{mark}{query}", {})
        if own[0].dtype.kind in "biu":
            layers.append(_labels(f"{name}: {label}", own, _placement(own[0], layers[0])))
    return layers


def short_name(location: str) -> str:
    """A file's name without its suffixes, and for a label image that of its image too."""
    image, mark, label = Path(location.partition("?")[0]).as_posix().rpartition("/labels/")
    if mark and image.endswith(".zarr"):
        return f"{short_name(image)}: {label}"
    return re.sub(r"(?<=.)(\.ome)?\.[A-Za-z]\w*(\.gz)?$", "", Path(image + mark + label).name)


def hexadecimal(colour: Sequence[int]) -> str:
    return bytes(colour[:3]).hex().upper()


def _levels(source: str, reading: Mapping[str, Any]) -> list[Image]:
    levels = [as_image(source, **reading)]
    with suppress(InputError):  # it has no more
        while levels[-1].stored.has_levels:
            number = levels[-1].stored.level + 1
            coarser = as_image(source, axes=reading.get("axes"), level=number)
            if coarser.stored.level != number or coarser.axes != levels[0].axes:
                break
            levels.append(coarser)
    return levels


def _placement(image: Image, over: Layer | None) -> Placement:
    """What has an image's voxels lies on them, even if only one of the two has a spacing."""
    own = Placement.of(image)
    if over is None:
        return own
    shape, under = over.levels[0].spatial_shape, over.placement
    if own.in_micrometres and under.in_micrometres and not over.levels[0].has_given_voxel_size:
        return own
    region = OutputRegion.recorded_in(image)
    if image.spatial_shape == shape:
        start = (0,) * len(shape)
    elif region is not None and region.whole == shape:
        start = region.box.start
    else:
        return own
    frames = len(own.axes) - len(shape)
    scale = own.scale[:frames] + under.scale[-len(shape) :]
    origin = own.origin[:frames] + tuple(under.world(start).tolist())
    return Placement(own.axes, scale, origin, under.in_micrometres)


def _holds_labels(image: Image, over: Layer | None) -> bool:
    if image.dtype.kind not in "biu" or image.n_channels > 1:
        return False
    if declares_labels(image.stored):
        return True
    if over is not None and not (image.stored.provenance or {}).get("probability_classes"):
        with suppress(InputError):
            refuse_intensities(image)
            return True
    return False


def _labels(name: str, levels: Sequence[Image], placement: Placement) -> Layer:
    own, colours = levels[0].stored.provenance or {}, {}
    if "classes" in own and own.get("job", {}).get("kind") != "objects":
        objects = [value for value in own["classes"] if value != own["background"]]
        colours = {value: hexadecimal(class_colour(i)) for i, value in enumerate(objects)}
    with suppress(KeyError, TypeError, ValueError):  # display settings never stop an image
        rows = (label_display(levels[0].stored) or {})["colors"]
        colours = {int(r["label-value"]): hexadecimal(r["rgba"]) for r in rows if r["rgba"][3]}
    return Layer(name, "labels", levels, placement, opacity=0.5, colours=colours)


def _channels(name: str, levels: Sequence[Image], placement: Placement) -> Iterator[Layer]:
    image = levels[0]
    own, names = image.stored.provenance or {}, image.channel_names
    plain = Layer(name, "overlay", levels, placement)
    titles = [f"{name}: {title}" for title in names or range(image.n_channels)]
    if classes := own.get("probability_classes"):
        objects = [value for value in classes if value != own["background"]]
        plain = replace(plain, limits=(0, 1 if image.dtype.kind == "f" else 255), opacity=0.3)
        for c, title in enumerate(titles):
            is_object = c < len(classes) and classes[c] in objects
            other = "FFFFFF" if c < len(classes) else UNCERTAINTY_COLOUR
            colour = hexadecimal(class_colour(objects.index(classes[c]))) if is_object else other
            title += " probability" * (c < len(classes))
            yield replace(plain, name=title, channel=c, colour=colour, visible=is_object)
        return
    box = tuple(map(min, _SAMPLE_BOX[-len(image.spatial_shape) :], image.spatial_shape))
    boxes = list(islice(sample_boxes(image, box, tries=_TRIES), _BOXES))
    empty = np.empty((image.n_channels, 0), image.dtype)
    values = np.hstack([empty, *(found.data[:, found.valid] for found in boxes)])
    if own.get("job", {}).get("kind") == "tubes":
        radii = values[values > 0]
        top = float(np.median(radii)) if radii.size else 1.0
        yield replace(plain, colour=_RADIUS_COLOUR, limits=(0, top))
        return
    colours = channel_colours_of(image, channel_colours(image.stored))
    for c, title in enumerate(titles):
        window = window_of(values[c])
        yield replace(
            plain,
            name=title if image.n_channels > 1 else name,
            kind="overlay" if c else "image",
            channel=c,
            colour=colours[c % len(colours)],
            limits=(0, 255) if is_photograph(image) else (window["start"], window["end"]),
            visible=c < len(colours),
            sample=boxes[0].region if boxes else None,
        )
