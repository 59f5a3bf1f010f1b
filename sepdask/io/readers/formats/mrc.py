"""Reader for MRC and CCP4 files, as electron microscopy uses them."""

import struct
import warnings
from typing import Any

import numpy as np

from sepdask.io.image.image import RawImage
from sepdask.io.readers.formats.gzipped import array_in, opened
from sepdask.io.readers.formats.libraries import parsing, require
from sepdask.io.readers.series import Axis, image_with_axes
from sepdask.storage.locations import Location

_IMOD_STAMP = 1146047817
_SIGNED_BYTES, _STANDARD_ORIGIN = 1, 4  # among IMOD's flags


def read_mrc(path: Location) -> RawImage:
    interpreter = require("mrcfile.mrcinterpreter", path, "MRC")
    utils = require("mrcfile.utils", path, "MRC")
    with parsing(path), opened(path) as file:
        with warnings.catch_warnings(action="ignore"):  # of stamps that older software leaves out
            header = interpreter.MrcInterpreter(file, permissive=True, header_only=True).header
        shape, dtype = utils.data_shape_from_header(header), utils.data_dtype_from_header(header)
        stamp, flags = struct.unpack_from(f"{_byte_order(header)}2i", header.tobytes(), 152)
        if stamp != _IMOD_STAMP:
            flags = _SIGNED_BYTES | _STANDARD_ORIGIN
        if header.mode == 0 and not flags & _SIGNED_BYTES:
            dtype = np.dtype("u1")
        pixels = array_in(path, header.nbytes + int(header.nsymbt), shape, dtype, file)
        axes = _axes(header, 1 if flags & _STANDARD_ORIGIN else -1)
    if len(shape) == 3 and _is_image_stack(header, path.name):
        axes[0] = Axis("t")
    return image_with_axes(pixels, path, [Axis("t"), *axes][-len(shape) :])


def _byte_order(header: Any) -> str:
    return header.mode.dtype.str[0]


def _axes(header: Any, origin_sign: int) -> list[Axis]:
    """Return the axes of the sections, rows and columns, which may be x, y and z in any order."""
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    letters = ["xyz"[n - 1] for n in order] if sorted(order) == [1, 2, 3] else list("zyx")
    starts = (header.nzstart, header.nystart, header.nxstart)
    has_origin = any(header.origin.item())
    axes = []
    for letter, start in zip(letters, starts, strict=True):
        intervals = int(header[f"m{letter}"])
        step = float(f"{float(header.cella[letter]) / intervals:.7g}") if intervals else 0.0
        origin = origin_sign * float(header.origin[letter]) if has_origin else int(start) * step
        axes.append(Axis(letter, step, "angstrom", origin))
    return axes


def _is_image_stack(header: Any, name: str) -> bool:
    """Whether the sections are tilts or frames. Before 2014, volumes also had space group 0."""
    is_named_so = name.lower().endswith((".mrcs", ".st", ".ali", ".preali"))
    return bool(header.ispg == 0 and (header.mz == 1 or header.nversion >= 20140 or is_named_so))
