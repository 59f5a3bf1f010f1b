"""What ScanImage, Micro-Manager and Zeiss LSM declare in their own metadata."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from sepdask.io.readers.tiff.pages import PageFile
from sepdask.io.readers.tiff.stack import Calibration, Stack, stack_of

_SCANIMAGE_SETTING = re.compile(r"(?:state\.acq|SI4?)\.([\w.]+) *= *([^\r\n]*)")
_MICRO_MANAGER_TAG = 51123
NDTIFF_INDEX = "NDTiff.index"


def _spacing(steps: dict[str, Any], unit: str) -> dict[str, tuple[float, str | None]]:
    """Keep the steps that are given: microscopes write 0 for those that they do not know."""
    return {
        axis: (abs(float(step)), unit)
        for axis, step in steps.items()
        if isinstance(step, int | float) and 0 < abs(step) < math.inf
    }


def is_ndtiff(file: PageFile) -> bool:
    """Return whether the header is NDTiff's, even if its index is missing."""
    return (file.tiff.micromanager_metadata or {}).get("MajorVersion", 0) >= 2


def lsm_calibration(file: PageFile) -> Calibration:
    """Return the voxel size, frame interval and channel names of a Zeiss LSM file."""
    info = file.tiff.lsm_metadata or {}
    spacing = _spacing(
        {axis: info.get(f"VoxelSize{axis}", 0) * 1e6 for axis in "ZYX"}, "micrometer"
    )
    spacing |= _spacing({"T": info.get("TimeIntervall")}, "second")
    return Calibration(spacing, channel_names=info.get("ChannelColors", {}).get("ColorNames"))


def micro_manager_calibration(file: PageFile) -> Calibration:
    """Return the calibration of an NDTiff, or of a stack that has no OME-XML."""
    summary = (file.tiff.micromanager_metadata or {}).get("Summary") or {}
    plane = file.first.tags.valueof(_MICRO_MANAGER_TAG) or {}
    pixel = plane.get("PixelSizeUm") or plane.get("PixelSize_um") or summary.get("PixelSize_um")
    spacing = _spacing({"Z": summary.get("z-step_um"), "Y": pixel, "X": pixel}, "micrometer")
    interval = summary.get("Interval_ms") or summary.get("WaitInterval")
    names = summary.get("ChNames")
    if file.tiff.is_ndtiff:
        entries = tifffile.read_ndtiff_index(str(file.path.parents[0] / NDTIFF_INDEX))
        used = dict.fromkeys(entry[0].get("channel") for entry in entries)
        names = list(used) if all(isinstance(name, str) for name in used) else names
    return Calibration(spacing | _spacing({"T": interval}, "millisecond"), channel_names=names)


def planned_sizes(file: PageFile) -> dict[str, int]:
    """Return how many frames and slices a Micro-Manager acquisition was to have."""
    summary = (file.tiff.micromanager_metadata or {}).get("Summary") or {}
    return {"T": int(summary.get("Frames", 1)), "Z": int(summary.get("Slices", 1))}


def scanimage_stack(file: PageFile) -> Stack:
    """Return the frames as volumes of slices. Within a slice come its frames, then channels."""
    settings = dict(_SCANIMAGE_SETTING.findall(f"{file.first.software}\n{file.first.description}"))

    def setting(*keys: str, default: Any = None) -> Any:
        """Return the first of these settings that this version of ScanImage has."""
        values = (tifffile.matlabstr2py(settings[key]) for key in keys if key in settings)
        return next((value for value in values if value != []), default)

    saved = setting("hChannels.channelSave", "channelsSave", default=1)
    channels = int(setting("numberOfChannelsSave", default=np.size(saved))) or 1
    slices = setting(
        "hStackManager.actualNumSlices",
        "hStackManager.numSlices",
        "stackNumSlices",
        "numberOfZSlices",
        default=1,
    )
    slices = max(int(slices), 1) if setting("hStackManager.enable", default=True) else 1
    frames = setting("hStackManager.framesPerSlice", "acqNumFrames", "numberOfFrames", default=1)
    averaged = setting(
        "hScan2D.logAverageFactor",
        "acqNumAveragedFrames",
        "numAvgFramesSave",
        default=frames if setting("averaging") else 1,
    )
    is_fast = setting("hFastZ.enable", "fastZEnable")
    if is_fast and "hStackManager.actualNumSlices" not in settings:
        frames = averaged  # older versions take one frame of each slice, whatever is set
    repeats = max(int(frames // averaged), 1) if slices > 1 and math.isfinite(frames) else 1
    flyback = setting("hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames", default=0)
    is_dropped = is_fast and setting("hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames")
    period = slices * repeats + (int(flyback) if is_dropped and slices > 1 else 0)

    pages = file.planes()
    volumes = -(-len(pages) // (period * channels))
    pages = [p for i, p in enumerate(pages) if i // channels % period < slices * repeats]
    # Several frames of a slice are its time axis, unless the whole volume is repeated too.
    sizes = [("T", volumes), ("Z", slices), ("V" if volumes > 1 else "T", repeats), ("C", channels)]
    stack = stack_of(pages, sizes, file.encoding)

    steps = {
        "Z": setting(
            "hStackManager.actualStackZStepSize",
            "hStackManager.stackZStepSize",
            "stackZStepSize",
            "zStepSize",
        )
    }
    corners = np.array(setting("hRoiManager.imagingFovUm", default=()))
    if corners.shape == (4, 2) and not setting("hRoiManager.mroiEnable"):
        width, height = np.linalg.norm(np.diff(corners[:3], axis=0), axis=1).tolist()
        steps |= {"Y": height / file.first.imagelength, "X": width / file.first.imagewidth}
    spacing = _spacing(steps, "micrometer")
    rate = setting("hRoiManager.scanFrameRate", "scanFrameRate", "frameRate")
    if rate and (is_fast or slices == 1 or volumes == 1):  # a motor takes its own time
        spacing |= _spacing({"T": averaged * (period if volumes > 1 else 1) / rate}, "second")
    return replace(stack, calibration=Calibration(spacing))
