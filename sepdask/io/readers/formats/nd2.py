"""Reader for Nikon's ND2, frame by frame."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sepdask.errors import InputError, SepdaskWarning
from sepdask.geometry import Region, Shape
from sepdask.io.image.image import RawImage
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.raw import FileReader
from sepdask.io.readers.series import Axis, choose_series, completed, image_with_axes, is_partial
from sepdask.storage.locations import Location, Url

_NAMES = {"P": "position", "S": "sample"} | {letter: letter.lower() for letter in "TCZYX"}
_FRAME_AXES = "CYXS"


class Nd2Reader(FileReader):
    """The axes of the acquisition's loops, and then those of a frame."""

    def __init__(self, path: Location, file: Any, *, is_partial: bool) -> None:
        super().__init__(path)
        self.dtype: np.dtype = file.dtype
        self.loops: Shape = tuple(n for name, n in file.sizes.items() if name not in _FRAME_AXES)
        done = completed(
            path, self.loops, _count_frames(path, file, self.loops), is_asked=is_partial
        )
        self.shape: Shape = (*done, *list(file.sizes.values())[len(done) :])
        is_mapped = not (file.is_legacy or file.attributes.compressionType or isinstance(path, Url))
        whole = "CS" if is_mapped else _FRAME_AXES
        self.chunks: Shape = tuple(n if name in whole else 1 for name, n in file.sizes.items())

    def read(self, region: Region) -> np.ndarray:
        self.confirm_unchanged()
        out, outer = np.empty(region.shape, self.dtype), len(self.loops)
        numbers = np.arange(math.prod(self.loops)).reshape(self.loops)[region.slices[:outer]]
        with _opened(self.path) as file:
            for index, number in np.ndenumerate(numbers):
                # Not kept in a variable: a frame is a view that is invalid once the file is closed.
                out[index] = file.read_frame(number).reshape(self.shape[outer:])[
                    region.slices[outer:]
                ]
        return out


def read_nd2(path: Location, inner: str) -> RawImage:
    _, place = choose_series(path, inner, 1)  # positions are an axis, which the caller picks from
    with _opened(path) as file:
        if file.attributes.compressionType == "lossy":
            raise InputError(
                f"{path} is an ND2 file with lossy compression, which sepdask does not read. "
                "Save it from NIS-Elements without compression, or with lossless compression."
            )
        pixels = Nd2Reader(path, file, is_partial=is_partial(inner))
        channels = _channels(path, file)
        steps = _steps(file, channels[0].volume) if channels else {}
        axes = [Axis(_NAMES.get(name, "series"), *steps.get(name, ())) for name in file.sizes]
        names = [channel.channel.name for channel in channels]
    return image_with_axes(pixels, place, axes, channel_names=names if all(names) else None)


@contextmanager
def _opened(path: Location) -> Iterator[Any]:
    nd2 = require("nd2", path, "Nikon ND2")
    with parsing(path), path.open("rb") as stream, nd2.ND2File(stream) as file:
        yield file


def _count_frames(path: Location, file: Any, loops: Shape) -> int:
    """Return how many frames come before the first absent one, which the library reads as zeros."""
    count = file.attributes.sequenceCount
    if count > math.prod(loops):
        raise InputError(
            f"{path} has {count} frames, but its loops account for only {math.prod(loops)}. "
            "Export it from NIS-Elements as OME-TIFF."
        )
    # No public call lists the stored frames.
    stored = range(count) if file.is_legacy else file._rdr._frame_offsets
    return next((number for number in range(count) if number not in stored), count)


def _channels(path: Location, file: Any) -> list[Any]:
    """Return the channels' descriptions, which hold the voxel size."""
    try:
        return list(file.metadata.channels or ())
    except Exception as error:  # optical settings that the library does not expect
        warnings.warn(
            f"The voxel size and channel names of {path} cannot be read ({error}). "
            "Give the voxel size with voxel_size= or --voxel-size.",
            SepdaskWarning,
            stacklevel=2,
        )
        return []


def _steps(file: Any, volume: Any) -> dict[str, tuple[float, str]]:
    """Return the step and the unit of each calibrated axis."""
    declared = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
    steps = {name: (step, "micrometer") for name, step, is_known in declared if is_known}
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            steps["T"] = loop.parameters.periodMs, "millisecond"
    return steps
