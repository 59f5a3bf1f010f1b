"""Labelled images at another spacing, for a model that does not work on their own voxels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sepdask.geometry import Region
from sepdask.io.image.resampled import resampled
from sepdask.io.labels.crops import LabelSource
from sepdask.kernels.resize import Resize
from sepdask.learn.sampling.labels import Example, Labelling


@dataclass(frozen=True)
class _ResampledLabels:
    """Each voxel has the label nearest to its middle, so that thin strokes are not lost."""

    source: LabelSource
    resize: Resize
    zero_is_unlabelled: bool

    @property
    def names(self) -> Mapping[int, str]:
        return self.source.names

    @property
    def name(self) -> str:
        return self.source.name

    def boxes(self, *, with_zeros: bool) -> Iterator[tuple[int, Region]]:
        for frame, box in self.source.boxes(with_zeros=with_zeros):
            yield frame, self.resize.inverse().source_box(box)

    def read(self, region: Region, frame: int) -> tuple[Region, np.ndarray, np.ndarray]:
        out, known = np.zeros(region.shape, bool), np.zeros(region.shape, bool)
        for piece in self.resize.pieces(region):
            under, here = self.resize.source_box(piece), piece.relative_to(region).slices
            if (found := self.source.read(under, frame)) is None:
                continue
            part, values, given = found
            given = given & (values != 0) if self.zero_is_unlabelled else given
            inner = part.relative_to(under)
            margins = list(zip(inner.start, np.subtract(under.shape, inner.stop), strict=True))
            out = out.astype(np.promote_types(out.dtype, values.dtype), copy=False)
            out[here], known[here] = self.resize.nearest(
                np.pad(values, margins), np.pad(given, margins), piece
            )
        return region, out, known


@dataclass(frozen=True, kw_only=True)
class _ResampledLabelling(Labelling):
    original: Labelling

    @property
    def has_gaps(self) -> bool:
        return self.original.has_gaps

    @property
    def is_dense(self) -> bool:
        return self.original.is_dense


def resampled_labelling(labelling: Labelling, steps: Sequence[Sequence[float] | None]) -> Labelling:
    """With one voxel for ``steps[i]`` of example ``i``. None leaves an example as it is."""

    def changed(example: Example, steps: Sequence[float] | None) -> Example:
        if steps is None:
            return example
        resize, zero = Resize.of(example.image.spatial_shape, steps), labelling.zero
        return replace(
            example,
            image=resampled(example.image, steps),
            labels=[_ResampledLabels(s, resize, zero == "unlabelled") for s in example.labels],
            mask=example.mask and resampled(example.mask, steps, is_mask=True),
        )

    if not any(steps):
        return labelling
    examples = list(map(changed, labelling.examples, steps))
    return _ResampledLabelling(examples, labelling.zero, original=labelling)
