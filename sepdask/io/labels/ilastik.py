"""The brush strokes of an ilastik pixel classification project."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from sepdask.errors import InputError, MissingInputError, counted
from sepdask.geometry import Region
from sepdask.io.image.image import Image, RawImage
from sepdask.io.labels.crops import Crop, overlap
from sepdask.io.readers.arrays import MemoryReader, text_of
from sepdask.storage.locations import locate

_PROJECT = re.compile(r"(.*\.ilp)(?:/lane(\d+))?", re.IGNORECASE)
_MAX_VOXELS = 2**31
# These versions saved one workflow's strokes in a fixed order, whatever the image's.
_PADDED_AXES = "txyzc"
_PADDING_VERSIONS = ("1.3.3", "1.3.3post1")
_PADDING_WORKFLOW = "Object Classification (from pixel classification)"


@dataclass(frozen=True)
class _Lane:
    """One of a project's images: its name, its sizes if they were noted, and its strokes."""

    nickname: str
    sizes: dict[str, int]
    blocks: list[tuple[dict[str, int], Image]]  # each with its start by axis


def is_project(item: Any) -> bool:
    """Return whether ``item`` is the path of an ilastik project, or of one lane of it."""
    return isinstance(item, str | os.PathLike) and bool(_PROJECT.fullmatch(os.fspath(item)))


def open_project(item: Any, images: Sequence[Image]) -> list[list[Crop]]:
    """Return the strokes on each image: of the lanes in order, or of ``x.ilp/lane2`` alone."""
    path, chosen = _PROJECT.findall(os.fspath(item))[0]
    lanes, names = _read(path)
    listed = ", ".join(f"lane{i} ({lane.nickname})" for i, lane in enumerate(lanes))
    used = lanes[int(chosen) : int(chosen) + 1] if chosen else lanes
    if len(used) != len(images):
        raise InputError(
            f"{path} holds {listed}, but {item} is given for {counted(len(images), 'image')}. "
            "Give an image for each lane, in that order, or pick a lane for each, as in "
            f"{path}/lane0."
        )
    for lane, image in zip(used, images, strict=True):
        stems = {part.partition(".")[0] for part in PurePosixPath(image.name).parts}
        if not chosen and lane.nickname not in stems and stems & {x.nickname for x in lanes}:
            raise InputError(
                f"{image.name} would get the strokes on {lane.nickname}, as {path} holds {listed}. "
                f"Give the images in that order, or pick a lane for each, as in {path}/lane0."
            )
    return [_placed(lane, image, names, path) for lane, image in zip(used, images, strict=True)]


def _placed(lane: _Lane, image: Image, names: dict[int, str], path: str) -> list[Crop]:
    fits = all(lane.sizes.get(axis, 1) == image.sizes.get(axis, 1) for axis in "tzyx")
    fits, crops = fits or not lane.sizes, []
    for start, block in lane.blocks:
        if "z" not in image.axes:
            fits &= start.get("z", 0) + block.sizes.get("z", 1) == 1
        elif "z" not in start:
            fits &= image.sizes["z"] == 1
        corner = tuple(start.get(axis, 0) for axis in image.spatial_axes)
        crop = Crop(block, corner, start.get("t", 0), names, is_brushed=True)
        fits = fits and overlap(crop.box, Region.whole(image.spatial_shape)) == crop.box
        fits &= crop.first_frame + block.n_frames <= image.n_frames
        crops.append(crop)
    if not fits:
        raise InputError(
            f"The strokes on {lane.nickname} {lane.sizes or ''} in {path} do not fit {image.name}, "
            f"{image.sizes}. Give the image that was painted, with its axes named as in ilastik."
        )
    return crops


def _read(path: str) -> tuple[list[_Lane], dict[int, str]]:
    import h5py

    try:
        with locate(path).open("rb") as file, h5py.File(file) as project:
            applet = project["PixelClassification"]
            infos, sets = project["Input Data/infos"], applet["LabelSets"]
            version, workflow = (
                text_of(project[key][()]) if key in project else ""
                for key in ("ilastikVersion", "workflowName")
            )
            is_padded = version in _PADDING_VERSIONS and workflow == _PADDING_WORKFLOW
            lanes = [
                _lane(infos[key]["Raw Data"], sets.get(f"labels{number:03}", {}), path, is_padded)
                for number, key in enumerate(sorted(infos))
            ]
            return lanes, dict(enumerate(map(text_of, applet.get("LabelNames", ())), start=1))
    except InputError:
        raise
    except FileNotFoundError:
        raise MissingInputError(f"{path} does not exist.") from None
    except (OSError, LookupError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as an ilastik pixel classification project: {error}. "
            "Save and close it in ilastik, or export its labels as an image."
        ) from None


def _lane(raw: Any, blocks: Any, path: str, is_padded: bool) -> _Lane:
    axes = _axes(raw["axistags"][()]) if "axistags" in raw else text_of(raw["axisorder"][()])
    sizes = dict(zip(axes, raw["shape"][()].tolist(), strict=True)) if "shape" in raw else {}
    if sum(block.size for block in blocks.values()) > _MAX_VOXELS:
        raise InputError(f"The strokes in {path} span more than {_MAX_VOXELS:,} voxels, the limit.")
    placed = []
    for block in blocks.values():
        own = _PADDED_AXES if block.ndim == 5 and (is_padded or len(axes) < 5) else axes
        own = _axes(block.attrs["axistags"]) if "axistags" in block.attrs else own
        starts = re.findall(r"(\d+):\d+", text_of(block.attrs["blockSlice"]))
        start, values = dict(zip(own, map(int, starts), strict=True)), block[()]
        if "z" in own and start["z"] == 0 and values.shape[own.index("z")] == 1:
            values, own = np.squeeze(values, own.index("z")), own.replace("z", "")
        placed.append((start, Image(RawImage(MemoryReader(values), path), axes=own)))
    return _Lane(text_of(raw["nickname"][()]), sizes, placed)


def _axes(tags: Any) -> str:
    return "".join(axis["key"] for axis in json.loads(text_of(tags))["axes"])
