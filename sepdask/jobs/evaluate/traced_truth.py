"""An SWC trace as the truth: a mask of its tubes, drawn on the prediction's grid as it is read."""

from __future__ import annotations

from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from sepdask.engine.output_region import OutputRegion
from sepdask.geometry import Region
from sepdask.io.image.image import Image, RawImage
from sepdask.io.image.opening import find_labels, fitting_axes
from sepdask.io.labels.traces import Trace, open_trace
from sepdask.io.readers.arrays import MemoryReader
from sepdask.jobs.evaluate.spec import Evaluate

_CHUNK_SIDE = 64


def open_traced_truth(spec: Evaluate) -> Image:
    """Return the mask of the trace. For a preview, it covers the whole image, as the trace does."""
    grid = find_labels(spec.prediction, spec.level)
    if not isinstance(grid, Image):
        grid = Image(grid, axes=fitting_axes(grid, spec.axes) or spec.axes)
    preview, axes = OutputRegion.recorded_in(grid), grid.spatial_axes
    origin = dict(grid.origin)
    for axis, start in zip(axes, preview.box.start if preview else (), strict=False):
        origin[axis] = origin.get(axis, 0.0) - start * grid.scale.get(axis, 1.0)
    blank = np.broadcast_to(
        False, (grid.n_frames, *(preview.whole if preview else grid.spatial_shape))
    )
    geometry: dict[str, Any] = {"scale": grid.scale, "origin": origin, "units": grid.units}
    by_number: Any = {
        name: {i: values[axis] for i, axis in enumerate(axes, 1) if axis in values}
        for name, values in geometry.items()
    }
    like = Image(RawImage(MemoryReader(blank), grid.name, **by_number), axes="t" + axes)
    if spec.voxel_size is not None:
        like = like.with_voxel_size(spec.voxel_size)
    trace = open_trace(spec.truth, like, spec.shift, units=spec.trace_units, is_complete=True)
    return like.like(replace(like.stored, pixels=_TraceReader(trace), name=trace.name))


class _TraceReader:
    """Reads a trace as an array of one frame."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.dtype = trace, np.dtype(bool)
        self.shape, self.chunks = (1, *trace.shape), (1, *[_CHUNK_SIDE] * len(trace.shape))

    def read(self, region: Region) -> np.ndarray:
        found = self.trace.read(Region(region.start[1:], region.stop[1:]), 0)
        assert found is not None
        return found[1][None]

    def fingerprint(self) -> dict[str, Any]:
        return {
            "sha256": sha256(self.trace.ends.tobytes() + self.trace.radii.tobytes()).hexdigest()
        }
