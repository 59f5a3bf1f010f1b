"""What an OME-Zarr image keeps beside its pixels: label images, and the colours of its channels."""

import re
from collections.abc import Mapping
from typing import Any

import zarr

from sepdask.io.image.image import RawImage
from sepdask.io.image.views import underlying
from sepdask.io.output.formats import ome_attributes
from sepdask.io.readers.zarr.nodes import ancestors_of
from sepdask.io.readers.zarr.reader import ZarrReader

_COLOUR = re.compile(r"#?([0-9a-f]{6})", re.IGNORECASE)


def label_groups(stored: RawImage) -> dict[str, zarr.Group]:
    """The label images of an OME-Zarr image, by name."""
    image = _image_group(stored)
    labels = None if image is None else image.get("labels")
    if not isinstance(labels, zarr.Group):
        return {}
    listed = ome_attributes(labels.attrs).get("labels")
    names = [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
    found = {name: labels.get(name) for name in names if ".." not in name.split("/")}
    return {name: group for name, group in found.items() if isinstance(group, zarr.Group)}


def label_display(stored: RawImage) -> Mapping[str, Any] | None:
    """The ``image-label`` metadata of a label image: its colours and names. None for others."""
    image = _image_group(stored)
    found = None if image is None else ome_attributes(image.attrs).get("image-label")
    return found if isinstance(found, dict) else None


def declares_labels(stored: RawImage) -> bool:
    """Whether an image's metadata, or the job that wrote it, says that it holds labels."""
    own = stored.provenance or {}
    job = own.get("job", {})
    is_ours = own.get("probabilities") == "none" or job.get("kind") == "objects"
    return is_ours or job.get("labels") is True or label_display(stored) is not None


def channel_colours(stored: RawImage) -> list[str | None]:
    """Each channel's colour as RRGGBB, or None where the file gives none. It may be empty."""
    if stored.channel_colours is not None:
        return list(stored.channel_colours)
    image = _image_group(stored)
    try:
        channels = [] if image is None else ome_attributes(image.attrs)["omero"]["channels"]
        matches = [_COLOUR.fullmatch(str(channel.get("color"))) for channel in channels]
    except (KeyError, TypeError, AttributeError):  # display settings never make an image unreadable
        return []
    return [match[1].upper() if match else None for match in matches]


def _image_group(stored: RawImage) -> zarr.Group | None:
    reader = underlying(stored.pixels)
    groups = ancestors_of(reader.array) if isinstance(reader, ZarrReader) else []
    return next((group for group in groups if "multiscales" in ome_attributes(group.attrs)), None)
