"""What OME-XML and ImageJ's description say of an image. Mappings are by tifffile's axis letter."""

from dataclasses import dataclass, field
from xml.etree import ElementTree

import tifffile

from sepdask.io.image.axes import MICROMETRES, standard_unit


@dataclass
class Calibration:
    spacing: dict[str, tuple[float, str | None]] = field(default_factory=dict)  # step and unit
    origin: dict[str, float] = field(default_factory=dict)
    channel_names: list[str] | None = None


def calibration(file: tifffile.TiffFile, number: int) -> Calibration:
    """Of the image with this ``number`` in the file."""
    if not file.is_ome:
        return _imagej(file)
    images = ElementTree.fromstring(file.ome_metadata or "").findall(".//{*}Pixels")
    return _ome(images[number]) if number < len(images) else Calibration()


def files_named(omexml: str | bytes) -> list[str]:
    """The files over which an OME-TIFF says that its planes are spread."""
    found = ElementTree.fromstring(omexml).iterfind(".//{*}TiffData/{*}UUID")
    return list(dict.fromkeys(name for uuid in found if (name := uuid.get("FileName"))))


def _ome(pixels: ElementTree.Element) -> Calibration:
    keys = {axis: (f"PhysicalSize{axis}", "µm") for axis in "ZYX"} | {"T": ("TimeIncrement", "s")}
    spacing = {
        axis: (float(pixels.attrib[key]), standard_unit(pixels.get(f"{key}Unit", default_unit)))
        for axis, (key, default_unit) in keys.items()
        if float(pixels.get(key, 0)) > 0
    }
    planes = pixels.iterfind("{*}Plane")
    first = next((plane.attrib for plane in planes if plane.get("TheZ", "0") == "0"), {})
    origin = {}
    for axis, (_, unit) in spacing.items():
        # A position without a unit is in the stage's own "reference frame".
        own_unit = standard_unit(first.get(f"Position{axis}Unit"))
        if f"Position{axis}" in first and own_unit in MICROMETRES and unit in MICROMETRES:
            factor = MICROMETRES[own_unit] / MICROMETRES[unit]
            origin[axis] = float(first[f"Position{axis}"]) * factor
    names = [channel.get("Name") for channel in pixels.iterfind("{*}Channel")]
    named = [name or str(i) for i, name in enumerate(names)] if any(names) else None
    return Calibration(spacing, origin, named)


def _imagej(file: tifffile.TiffFile) -> Calibration:
    """Other writers fill the resolution tags with a printer's 72 dpi, so only ImageJ's count."""
    fields = file.imagej_metadata or {}
    found = Calibration()
    labels, channels = fields.get("Labels"), fields.get("channels", 1)
    # ImageJ labels planes, which name the channels only if they repeat along the stack.
    if isinstance(labels, list) and channels > 1 and labels[channels:] == labels[:-channels]:
        found.channel_names = [str(label) for label in labels[:channels]]
    if fields.get("finterval", 0) > 0:
        found.spacing["T"] = (float(fields["finterval"]), standard_unit(fields.get("tunit", "s")))
    if "unit" not in fields and "spacing" not in fields:
        return found
    per_unit = dict(zip("XY", file.pages.first.resolution, strict=True))
    steps = {axis: 1 / count for axis, count in per_unit.items() if count > 0}
    steps["Z"] = abs(float(fields.get("spacing", 1.0))) or 1.0
    for axis, step in steps.items():
        unit = fields.get(f"{axis.lower()}unit", fields.get("unit"))
        found.spacing[axis] = (step, standard_unit(unit))
        if isinstance(zero := fields.get(f"{axis.lower()}origin"), int | float):
            found.origin[axis] = -zero * step  # ImageJ gives the pixel at which the coordinate is 0
    return found
