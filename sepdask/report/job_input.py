"""Find the image that a job read, to draw its output over it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from sepdask.errors import InputError
from sepdask.geometry import Region
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import take_inventory
from sepdask.report.output_pictures import Input

_REMEDY = "Give it with images= (--image) to see the result over it."


def find_input(
    own: Mapping[str, Any], result: Image, given: Any, axes: str | None, level: int | None
) -> Input | str:
    """Return the ``given`` image, else the recorded one if unchanged, else the reason."""
    job = _first_job(own["job"])
    recorded = job.get("image") or {}
    pixels = recorded.get("pixels", {})
    views: dict[str, Any] = {}
    while "of" in pixels:
        views, pixels = views | pixels, pixels["of"]
    positions = recorded.get("axes", {})
    if given is not None:
        source = as_image(given, axes=axes, level=level)
    elif not recorded.get("location") or job["kind"] not in ("segment", "denoise"):
        return f"The output does not name a file as its image. {_REMEDY}"
    elif "://" in recorded["location"]:  # an output must not make its reader contact a server
        return f"The image is at a URL, which is opened only on request. {_REMEDY}"
    elif found := _unchanged(recorded["location"], positions, pixels):
        source = found
    else:
        return f"The image {recorded['location']} is gone, or has changed since the job. {_REMEDY}"
    box = Region.whole(result.spatial_shape)
    whole = box.shape
    if region := own.get("region"):
        box, whole = box.shifted(region["start"]), tuple(region["of"])
    channels = job.get("channel") or views.get("channels") or range(source.n_channels)
    needed = result.n_channels if job["kind"] == "denoise" else 1
    fits = (source.spatial_shape, source.n_frames) == (whole, result.n_frames)
    if not fits or len(channels) < needed or max(channels) >= source.n_channels:
        raise InputError(
            f"{source.name} has the sizes {source.sizes}, and so is not the image that "
            f"{result.name} was made from. Give that one, with the job's axes and level."
        )
    return Input(source, box.start, list(channels))


def _first_job(job: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return ``job``; for `threshold`, the job that made its input, if that is unchanged."""
    recorded = job["image"] if job["kind"] == "threshold" else {}
    location = recorded.get("location")
    if location and "://" not in location:
        is_same = _unchanged(location, recorded["axes"], recorded["pixels"])
        if is_same and (inventory := take_inventory(OutputFolder.at(location))):
            return inventory.attributes["job"]
    return job


def _unchanged(location: str, positions: Mapping[str, int], pixels: Any) -> Image | None:
    letters = "".join(sorted(positions, key=positions.__getitem__))
    for axes in (letters, None):  # a z of one plane is stored, but has no letter
        with suppress(InputError):  # also how the readers say that there are no more levels
            for level in count():
                source = as_image(location, axes=axes, level=level)
                if json.loads(json.dumps(source.stored.pixels.fingerprint())) == pixels:
                    return source
    return None
