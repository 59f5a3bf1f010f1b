"""Find the image that a job read, to draw its output over it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import Image
from sepdask.io.image.opening import SEGMENTATION, as_image
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.inventory import take_inventory
from sepdask.report.output_pictures import Input

_MAX_STEPS = 8
_REMEDY = "Give it with images= (--image) to see the result over it."


def find_input(
    own: Mapping[str, Any], result: Image, given: Any, axes: str | None, level: int | None
) -> Input | str:
    """Return the ``given`` image, else the recorded one if unchanged, else the reason."""
    job, start, whole = _first_job(own, result.spatial_shape)
    recorded = job.get("image") or {}
    # Centrelines are drawn over their mask if nothing is known of its image.
    masks = ("tubes", "objects") if own["job"]["kind"] == "tubes" else ()
    is_named = job["kind"] in ("segment", "denoise", *masks)
    if not (is_named and recorded.get("location")) and own["job"].get("intensity"):
        job, recorded, is_named = own["job"], own["job"]["intensity"], True
        start, whole = _corner(recorded, len(start)), None
    views, pixels = _unwrapped(recorded)
    if given is not None:
        source = as_image(given, axes=axes, level=level)
    elif not (is_named and recorded.get("location")):
        return f"The output does not name a file as its image. {_REMEDY}"
    elif "://" in recorded["location"]:  # an output must not make its reader contact a server
        return f"The image is at a URL, which is opened only on request. {_REMEDY}"
    elif found := _unchanged(recorded["location"], recorded.get("axes", {}), pixels):
        source = found
    else:
        return f"The image {recorded['location']} is gone, or has changed since the job. {_REMEDY}"
    box = Region.whole(result.spatial_shape).shifted(start)
    channels = job.get("channel") or views.get("channels") or range(source.n_channels)
    needed = result.n_channels if job["kind"] == "denoise" else 1
    fits = (len(source.spatial_shape), source.n_frames) == (len(start), result.n_frames)
    fits = fits and source.spatial_shape == (
        whole or tuple(map(max, source.spatial_shape, box.stop))
    )
    if not fits or len(channels) < needed or max(channels) >= source.n_channels:
        raise InputError(
            f"{source.name} has the sizes {source.sizes}, and so is not the image that "
            f"{result.name} was made from. Give that one, with the job's axes and level."
        )
    return Input(source, box.start, list(channels))


def _first_job(
    own: Mapping[str, Any], shape: Shape
) -> tuple[Mapping[str, Any], Shape, Shape | None]:
    """Follow the results that a job measured or cut back to the job that read an image, as far
    as they are unchanged. Also return the output's corner in that job's input, and the input's
    shape if it is known."""
    start = np.zeros(len(shape), int)
    whole: Shape | None = shape
    for _ in range(_MAX_STEPS):
        job, recorded = own["job"], own["job"].get("image") or {}
        is_derived = job["kind"] in ("threshold", "objects", "tubes")
        if is_derived and "region" in _unwrapped(recorded)[0]:
            start, whole = start + _corner(recorded, len(shape)), None
        location, earlier = recorded.get("location"), None
        if is_derived and location and "://" not in location:
            same = _unchanged(location, recorded["axes"], _unwrapped(recorded)[1])
            if same and same.stored.provenance and not same.stored.level:
                earlier = take_inventory(OutputFolder.at(location.removesuffix(SEGMENTATION)))
                whole = same.spatial_shape
        if not earlier:
            break
        own = earlier.attributes
    if region := own.get("region"):
        start, whole = start + region["start"], tuple(region["of"])
    return job, tuple(start.tolist()), whole


def _unwrapped(recorded: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Return the views through which an input was read, and the fingerprint of its pixels."""
    views: dict[str, Any] = {}
    pixels = recorded.get("pixels", {})
    while "of" in pixels:
        views, pixels = views | pixels, pixels["of"]
    return views, pixels


def _corner(recorded: Mapping[str, Any], ndim: int) -> Shape:
    """Return where the box begins that was read of an input."""
    if not (region := _unwrapped(recorded)[0].get("region")):
        return (0,) * ndim
    starts = [int(span.partition(":")[0]) for span in region.split(",")]
    return tuple(starts[recorded["axes"][axis]] for axis in "zyx"[-ndim:])


def _unchanged(location: str, positions: Mapping[str, int], pixels: Any) -> Image | None:
    letters = "".join(sorted(positions, key=positions.__getitem__))
    for axes in (letters, None):  # a z of one plane is stored, but has no letter
        with suppress(InputError):  # also how the readers say that there are no more levels
            for level in count():
                source = as_image(location, axes=axes, level=level)
                if json.loads(json.dumps(source.stored.pixels.fingerprint())) == pixels:
                    return source
    return None
