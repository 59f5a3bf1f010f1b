"""Copy an image of any size into OME-Zarr with a pyramid, or a part of it into OME-TIFF."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.enquiry import Enquiry, Findings
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.options import RunOptions
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import run_job
from sepdask.engine.shapes import Request, ShapeLike
from sepdask.engine.stages import Block, Job, Stage
from sepdask.engine.workload import Rehearsal, Workload
from sepdask.errors import yes_or_no
from sepdask.io.images import as_source
from sepdask.io.output_arrays import OutputArray, Tiling
from sepdask.io.output_folder import OutputFolder
from sepdask.io.output_ome import image_attributes
from sepdask.io.source import Source
from sepdask.jobs.convert_display import sample_boxes, windows_of, with_display
from sepdask.kernels.halving import first_object, mean


def convert(
    image: Any,
    out: str | os.PathLike[str],
    *,
    labels: bool = False,
    axes: str | None = None,
    level: int | None = None,
    chunk: ShapeLike = None,
    shard: ShapeLike = None,
    block: ShapeLike = None,
    ome_version: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    part: str | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Any:
    """Copy ``image`` to OME-Zarr at ``out``, with a pyramid, and return a report."""
    options = RunOptions.parse(
        overwrite=overwrite,
        dry_run=dry_run,
        part=part,
        progress=progress,
        client=client,
        workers=workers,
        scheduler=scheduler,
        memory=memory,
    )
    labels = yes_or_no("labels", labels)
    folder = OutputFolder.at(out)
    if isinstance(image, str | os.PathLike):
        folder.refuse_overlap("image", image)
    source = as_source(image, axes=axes, level=level)
    shapes = chunk, shard, block
    request = Request.parse(source.spatial_axes, source.spatial_shape, *shapes, ome_version)
    asked = {
        "kind": "convert",
        "image": input_fingerprint(source, "image", folder),
        "labels": labels,
    }
    pyramid = Pyramid.of(source, folder, overwrite=overwrite)
    copying = _Copying(source)
    rule = first_object if labels or source.dtype.kind == "b" else mean
    names = getattr(source, "channel_names", None)

    def define(findings: Findings) -> Job:
        def build(tiling: Tiling) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
            counts = source.n_frames, source.n_channels
            array = OutputArray(
                "0", source.dtype, source.axes, *counts, source.spatial_shape, tiling
            )
            root = with_display(
                image_attributes(array, source, pyramid.steps, "image"), names, findings
            )
            first = Stage("convert", (array,), copying.work, copying.compute)
            return pyramid.stages(first, [[rule] * source.n_channels]), {"": root}

        return Job(asked, copying.work, build)

    def find(_: object) -> Findings:
        samples = (source.read(box, frame=frame) for frame, box in sample_boxes(source))
        return windows_of(samples, source.n_channels, source.dtype)

    def guess() -> Findings:
        return windows_of((), source.n_channels, source.dtype)

    return run_job(Enquiry(asked, guess, find, define, (source,)), folder, request, options)


@dataclass(frozen=True)
class _Copying:
    image: Source

    @property
    def work(self) -> Workload:
        return Workload.of(
            Rehearsal(self.image, lambda sample: replace(self, image=sample).compute),
            None,
            None,
            channels=range(self.image.n_channels),
            halo=(0,) * len(self.image.spatial_shape),
            written_bytes=self.image.n_channels * self.image.dtype.itemsize,
        )

    def compute(self, block: Block) -> Iterator[Sequence[np.ndarray]]:
        box = block.region
        data = self.image.read(box, frame=block.frame)
        for shard in block.shards.values():
            yield [data[:, *shard.relative_to(box).slices]]
