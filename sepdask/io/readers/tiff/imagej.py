"""The stack that ImageJ's description declares, with its calibration."""

import math
from dataclasses import replace
from typing import Any

from sepdask.io.image.axes import standard_unit
from sepdask.io.readers.tiff.pages import PageFile
from sepdask.io.readers.tiff.stack import MAX_PLANES, Calibration, Stack, stack_of, surplus_pages

_CENTIMETRE = 3  # as TIFF's ResolutionUnit
_POLYNOMIALS = range(4)  # ImageJ's numbers of the calibration functions of degree 1 to 4


def imagej_stack(file: PageFile) -> Stack:
    """Return the file's one image. Pages beyond the declared ones lengthen a simple stack."""
    fields, encoding = file.tiff.imagej_metadata or {}, file.encoding
    counts = {"C": "channels", "Z": "slices", "T": "frames", "I": "images"}
    sizes = {letter: max(int(fields.get(key, 1)), 1) for letter, key in counts.items()}
    images, is_planar = sizes.pop("I"), encoding.axes.startswith("S")
    if sizes["C"] == file.first.samplesperpixel and (
        is_planar or images == sizes["Z"] * sizes["T"]
    ):
        sizes["C"] = 1  # the channels are each page's samples
    order = str(fields.get("order")).upper()
    order = order if sorted(order) == sorted(sizes) else "CZT"
    outer = [(letter, sizes[letter]) for letter in order[::-1] if sizes[letter] > 1]
    declared = math.prod(sizes.values())
    pages = file.stack_pages(min(max(declared, images), MAX_PLANES))
    if not outer:
        outer = [("I", max(images, len(pages)))]
    elif len(pages) > declared:
        if len(outer) > 1 or sizes["C"] > 1:
            raise surplus_pages(file.path, len(pages), declared)
        outer = [(outer[0][0], len(pages))]
    return stack_of(pages, outer, encoding, imagej_calibration(file))


def imagej_calibration(file: PageFile) -> Calibration:
    """Return what an ImageJ description declares, if the file has one.

    Other writers fill the resolution tags with a printer's 72 dpi, so those count only here.
    """
    fields = file.tiff.imagej_metadata or {}
    spacing = _scifio_spacing(fields) if "scales" in fields else _spacing(fields, file)
    origin = {
        axis: -zero * step  # ImageJ gives the pixel at which the coordinate is 0
        for axis, (step, _) in spacing.items()
        if isinstance(zero := fields.get(f"{axis.lower()}origin"), int | float)
    }
    if _is_positive(interval := fields.get("finterval", 0)):
        spacing["T"] = (float(interval), standard_unit(fields.get("tunit", "s")))
    found = Calibration(spacing, origin, polynomial=_polynomial(fields))
    labels, channels = fields.get("Labels"), fields.get("channels", 1)
    # ImageJ labels planes, which name the channels only if they repeat along the stack.
    if isinstance(labels, list) and channels > 1 and labels[channels:] == labels[:-channels]:
        return replace(found, channel_names=[str(label) for label in labels[:channels]])
    return found


def _spacing(fields: dict[str, Any], file: PageFile) -> dict[str, tuple[float, str | None]]:
    unit = None if fields.get("unit") in ("null", "") else fields.get("unit")
    if unit is None and "spacing" not in fields:
        return {}
    per_unit = dict(zip("XY", file.first.resolution, strict=True))
    steps = {axis: 1 / count for axis, count in per_unit.items() if count > 0}
    if file.first.resolutionunit == _CENTIMETRE:
        if unit == "um":  # Micro-Manager's way, which ImageJ follows
            steps = {axis: 1e4 / per_unit[axis] for axis in steps}
        elif standard_unit(unit) is None:
            steps = {}
    depth = fields.get("spacing", 1.0)
    steps["Z"] = abs(float(depth)) if isinstance(depth, int | float) else 0.0
    steps["Z"] = steps["Z"] if _is_positive(steps["Z"]) else 1.0
    return {
        axis: (step, standard_unit(fields.get(f"{axis.lower()}unit", unit)))
        for axis, step in steps.items()
    }


def _scifio_spacing(fields: dict[str, Any]) -> dict[str, tuple[float, str | None]]:
    """Return the steps and units that ImageJ2 lists. Its resolution tags mean nothing."""
    columns = (str(fields.get(key, "")).split(",") for key in ("axes", "scales", "units"))
    return {
        name[0]: (float(step), standard_unit(unit))
        for name, step, unit in zip(*columns, strict=False)
        if name in ("X", "Y", "Z", "Time") and _is_positive(float(step))
        if standard_unit(unit) or float(step) != 1
    }


def _polynomial(fields: dict[str, Any]) -> tuple[float, ...]:
    if fields.get("cf") not in _POLYNOMIALS:
        return ()
    found = tuple(float(fields.get(f"c{power}", 0)) for power in range(int(fields["cf"]) + 2))
    return () if found == (0, 1) or not any(found[1:]) else found


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
