"""Reader for NIfTI 1 and 2, gzipped or not, in one file or as .hdr and .img."""

import io
import re
from typing import Any

import numpy as np

from sepdask.errors import MissingInputError
from sepdask.geometry import Region
from sepdask.io.image.image import ArrayReader, RawImage
from sepdask.io.readers.formats.gzipped import array_in, opened
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.series import Axis, image_with_axes
from sepdask.storage.locations import Location

_TIME_UNITS = {"sec": "second", "msec": "millisecond", "usec": "microsecond"}
_SPECTRAL_UNITS = ("hz", "ppm", "rads")


def read_nifti(path: Location) -> RawImage:
    nibabel = require("nibabel", path, "NIfTI")
    header_file = _with_suffix(path, "img", "hdr")
    with parsing(path):
        with opened(header_file) as file:
            block = file.read(nibabel.Nifti2Header.sizeof_hdr)
        is_second = nibabel.Nifti2Header.may_contain_header(block)
        kind = nibabel.Nifti2Header if is_second else nibabel.Nifti1Header
        header = kind.from_fileobj(io.BytesIO(block[: kind.sizeof_hdr]), check=False)
        shape, dtype, axes = header.get_data_shape()[::-1], header.get_data_dtype(), _axes(header)
        if dtype.names:  # RGB or RGBA
            shape, dtype, axes = (*shape, len(dtype)), np.dtype("u1"), [*axes, Axis("sample")]
        data, offset = _with_suffix(header_file, "hdr", "img"), header.get_data_offset()
        if data == header_file:
            offset = max(offset, kind.single_vox_offset)
        with opened(data) as file:
            pixels: ArrayReader = array_in(data, offset, shape, dtype, file, header_file)
        slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and axes[-1].name != "sample":
        pixels = _Rescaled(pixels, slope, intercept)
    return image_with_axes(pixels, path, axes)


def _with_suffix(path: Location, old: str, new: str) -> Location:
    """Return the other file of a pair, or ``path`` if it does not end in ``old``."""
    found = re.fullmatch(rf"(.*\.)({old})(\.gz)?", path.name, re.IGNORECASE)
    if not found:
        return path
    stem = found[1] + (new.upper() if found[2].isupper() else new)
    for other in (path.parents[0] / stem, path.parents[0] / f"{stem}.gz"):
        if other.exists():
            return other
    raise MissingInputError(f"{path} is half of a NIfTI pair, but {stem} is not beside it.")


def _axes(header: Any) -> list[Axis]:
    """Return the axes in C order. They have an origin only if they are not turned or mirrored."""
    space_unit, time_unit = header.get_xyzt_units()
    steps = [abs(float(f"{step:.7g}")) for step in header.get_zooms()]
    origin = np.zeros(3)
    if header["sform_code"] or header["qform_code"]:
        affine = header.get_best_affine()
        if np.allclose(affine[:3, :3], np.diag(np.abs(affine.diagonal()[:3]))):
            origin = affine[:3, 3]
    axes = [
        Axis(letter, step, space_unit, start)
        for letter, step, start in zip("xyz", steps, origin, strict=False)
    ]
    if len(steps) > 3:
        name = "spectrum" if time_unit in _SPECTRAL_UNITS else "t"
        axes.append(Axis(name, steps[3], _TIME_UNITS.get(time_unit)))
    return [*axes, *[Axis("component")] * len(steps[4:])][::-1]


class _Rescaled:
    """Stored values times a slope, plus an intercept."""

    def __init__(self, stored: ArrayReader, slope: float, intercept: float) -> None:
        self.stored, self.slope, self.intercept = stored, slope, intercept
        self.shape, self.chunks = stored.shape, stored.chunks
        self.dtype: np.dtype = np.result_type(stored.dtype, np.float64)

    def read(self, region: Region) -> np.ndarray:
        return self.stored.read(region).astype(self.dtype) * self.slope + self.intercept

    def fingerprint(self) -> dict[str, Any]:
        return self.stored.fingerprint()
