"""Read Fiji's ROIs: a ``.roi`` file, the ROI Manager's zip, or a TIFF's overlay."""

from __future__ import annotations

import io
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from sepdask.errors import InputError
from sepdask.io.labels.shapes import DrawnShape, class_in_name, read_label_file
from sepdask.io.readers.files import check_metadata_size, damaged
from sepdask.io.readers.tiff.pages import open_tiff
from sepdask.storage.locations import locate

_LINES = (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE)
_REMARKS = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
_SCALE_BAR = "|SB|"
_SLICE_IN_NAME = re.compile(r"(\d{4,})-\d{4,}-\d{4,}(-\d+)?")  # the ROI Manager's slice-y-x
_POINTS_PER_CORNER, _POINTS_PER_SPAN = 64, 16


def read_rois(name: str, sizes: Mapping[str, int]) -> tuple[list[DrawnShape], dict[int, str]]:
    """Return the shapes for an image of these ``sizes``, and the names of their groups.

    A shape's class is its group, or else its name less any running number.
    """
    try:
        rois = [roi for roi in _stored_rois(name) if not _is_remark(roi)]
        shapes = [shape for roi in rois for shape in _shapes_of(roi, sizes)]
    except InputError:
        raise
    except NotImplementedError:
        raise InputError(
            f"{name} has a composite ROI with curves, which cannot be read. Convert it in Fiji "
            "with Edit > Selection > Create Mask, and give the mask."
        ) from None
    except (ValueError, TypeError, LookupError, RuntimeError, struct.error, zipfile.error) as error:
        raise damaged(name, error) from None
    called: dict[int, set[str]] = {}
    for roi in rois:
        called.setdefault(roi.group, set()).add(class_in_name(roi.name))
    return shapes, {n: min(texts) for n, texts in called.items() if n and len(texts) == 1}


def _stored_rois(name: str) -> Iterator[ImagejRoi]:
    if name.lower().endswith(".roi"):
        yield ImagejRoi.frombytes(read_label_file(name))
    elif name.lower().endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(read_label_file(name))) as archive:
            members = list(filter(is_roi_member, archive.namelist()))
            check_metadata_size(name, sum(archive.getinfo(each).file_size for each in members))
            for member in members:
                roi = ImagejRoi.frombytes(archive.read(member))
                roi.name = roi.name or member.rpartition("/")[2][: -len(".roi")]
                yield roi
    else:
        with open_tiff(locate(name.removesuffix("/overlay"))) as file:
            fields = file.tiff.imagej_metadata or {}
        stored = fields.get("Overlays") or fields.get("ROI") or []  # or else the selection
        yield from map(ImagejRoi.frombytes, stored if isinstance(stored, list) else [stored])


def is_roi_member(name: str) -> bool:
    """Return whether an entry of a zip is a ROI, and not a Mac's hidden note about one."""
    return name.lower().endswith(".roi") and not name.rpartition("/")[2].startswith("._")


def _is_remark(roi: ImagejRoi) -> bool:
    return roi.subtype in _REMARKS or roi.roitype == ROI_TYPE.ANGLE or roi.name == _SCALE_BAR


def _shapes_of(roi: ImagejRoi, sizes: Mapping[str, int]) -> Iterator[DrawnShape]:
    paths = [np.asarray(path, float)[:, ::-1] for path in _paths_of(roi) if len(path)]
    if not paths:
        return
    named = _SLICE_IN_NAME.fullmatch(roi.name)
    z, t = _plane(roi.position or (int(named[1]) if named else 0), sizes)
    if roi.z_position > 0 or roi.t_position > 0:
        z, t = (n - 1 if n > 0 else None for n in (roi.z_position, roi.t_position))
    shape = DrawnShape("area", paths, roi.group or class_in_name(roi.name), z, t)
    centres = [path + 0.5 for path in paths]  # lines and points count from pixels' centres
    if roi.roitype in _LINES:
        width = roi.float_stroke_width or roi.stroke_width
        yield replace(shape, kind="line", paths=centres, width=max(width, 1))
    elif roi.roitype != ROI_TYPE.POINT:
        yield shape
    else:  # each point may lie in a slice of its own
        positions = roi.counter_positions
        positions = np.zeros(len(centres[0]), int) if positions is None else positions
        for position in np.unique(positions).tolist():
            z, t = _plane(position, sizes) if position else (shape.z, shape.t)
            yield DrawnShape("points", [centres[0][positions == position]], shape.label, z, t)


def _plane(position: int, sizes: Mapping[str, int]) -> tuple[int | None, int | None]:
    """Return z and t of a plane of a simple stack. ImageJ counts from 1, and 0 means all."""
    if position <= 0:
        return None, None
    t, z = divmod(position - 1, sizes.get("z", 1)) if sizes.get("t", 1) > 1 else (0, position - 1)
    return z, t


def _paths_of(roi: ImagejRoi) -> list[np.ndarray]:
    """Return the outline, the line or the points as (x, y)."""
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL) and not roi.composite:
        corner, size = (roi.left, roi.top), (roi.right - roi.left, roi.bottom - roi.top)
        box = np.array(
            [(roi.xd, roi.yd), (roi.widthd, roi.heightd)] if roi.subpixelrect else [corner, size]
        )
        arc = np.inf if roi.roitype == ROI_TYPE.OVAL else roi.rounded_rect_arc_size
        return [_rounded_box(box[0], box[1], np.minimum(arc, box[1]) / 2)]
    paths = list(roi.coordinates(multi=True))
    if roi.options & ROI_OPTIONS.SPLINE_FIT and len(paths[0]) > 2:
        return [_spline(paths[0], is_closed=roi.roitype not in _LINES)]
    return paths


def _rounded_box(corner: np.ndarray, size: np.ndarray, radii: np.ndarray) -> np.ndarray:
    angles = np.linspace(0, np.pi / 2, _POINTS_PER_CORNER if radii.any() else 1)
    arcs = []
    for quarter, side in enumerate([(1, 1), (0, 1), (0, 0), (1, 0)]):
        turned = angles + quarter * np.pi / 2
        centre = corner + radii + side * (size - 2 * radii)
        arcs.append(centre + radii * np.column_stack([np.cos(turned), np.sin(turned)]))
    return np.concatenate(arcs)


def _spline(nodes: np.ndarray, *, is_closed: bool) -> np.ndarray:
    """Return points along the curve through ``nodes``, which are all that the file keeps."""
    from scipy.interpolate import CubicSpline

    nodes = np.concatenate([nodes, nodes[:1]]) if is_closed else nodes
    steps = np.sqrt(np.linalg.norm(np.diff(nodes, axis=0), axis=1)).clip(min=1e-3)
    along = np.concatenate([[0], np.cumsum(steps)])
    curve = CubicSpline(along, nodes, bc_type="periodic" if is_closed else "natural")
    return curve(np.linspace(0, along[-1], _POINTS_PER_SPAN * len(nodes)))
