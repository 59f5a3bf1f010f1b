"""Copy an image of any size into OME-Zarr with a pyramid, or into OME-TIFF."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Job, Stage
from sepdask.engine.options import RunOptions
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.pyramid import Pyramid
from sepdask.errors import InputError, check_bool
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.ome import image_attributes
from sepdask.jobs.convert.channel_display import (
    is_photograph,
    plain_windows,
    sampled_windows,
    stain_colours,
    with_display,
)
from sepdask.jobs.convert.copying import Copying
from sepdask.jobs.convert.staging import run_copy
from sepdask.jobs.convert.tiff import check_tiff_options, convert_to_tiff, is_tiff
from sepdask.kernels.downsample import first_object, mean


def convert(
    image: Any,
    out: str | os.PathLike[str],
    *,
    channel: int | str | Sequence[int | str] | None = None,
    region: str | Sequence[slice] | None = None,
    labels: bool = False,
    axes: str | None = None,
    level: int | None = None,
    voxel_size: Sequence[float] | None = None,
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
    """Copy ``image`` to OME-Zarr with a pyramid at ``out``, and return a report.

    Values, type, axes, voxel size, origin and channel names are kept. Running the same job again
    resumes it. An ``out`` that ends in .ome.tif or .ome.tiff is one OME-TIFF file instead, which
    this process writes in one go.

    Parameters
    ----------
    channel
        Only this one, or these, by index or name.
    region
        Only this box, in voxels: "10:20,100:200,:", or slices. It keeps its physical place.
    labels
        The values are labels, so coarser levels pick one of them in place of the mean.
    axes, level, voxel_size
        As for `open_image`.
    chunk, shard, block, ome_version, overwrite, dry_run, part
        As for `segment`.
    client, workers, scheduler, memory, progress
        As for `segment`.
    """
    cluster = {"client": client, "workers": workers, "scheduler": scheduler, "memory": memory}
    options = RunOptions.parse(
        overwrite=overwrite, dry_run=dry_run, part=part, progress=progress, **cluster
    )
    labels = check_bool("labels", labels)
    if as_tiff := is_tiff(out):
        layout = {"chunk": chunk, "shard": shard, "block": block, "ome_version": ome_version}
        check_tiff_options(out, **layout, **cluster, part=part, dry_run=dry_run or None)
    folder = OutputFolder.at(out)
    folder.refuse_overlap("image", image)
    whole = as_image(image, axes=axes, level=level, voxel_size=voxel_size)
    source = cropped(with_channels(whole, channel_indices(whole, channel)), region)
    if source.dtype.itemsize > 8:
        raise InputError(f"{source.name} holds {source.dtype}, which no output can. Use float64.")
    if as_tiff:
        return convert_to_tiff(source, folder, overwrite=overwrite, show=progress)
    request = LayoutOptions.parse(
        source.spatial_axes, source.spatial_shape, chunk, shard, block, ome_version
    )
    asked = {
        "kind": "convert",
        "image": input_fingerprint(source, "image", folder),
        "channel_names": source.channel_names,
        "labels": labels,
    }
    conversion = _Conversion(source, asked, Pyramid.of(source, folder, overwrite=overwrite))
    return run_copy(conversion.job_reading, source, folder, request, options)


@dataclass(frozen=True)
class _Conversion:
    image: Image
    asked: dict[str, Any]
    pyramid: Pyramid

    def job_reading(self, copying: Copying) -> EstimatedJob:
        """``copying`` reads the image or its staged copy, which changes nothing in the output."""
        work = Copying.of(self.image).work

        def define(windows: Estimates) -> Job:
            return Job(self.asked, work, partial(self._build, copying, windows))

        guess = partial(plain_windows, self.image.n_channels)
        read = copying.image
        return EstimatedJob(self.asked, guess, lambda _: self._windows(read), define, (read,))

    def _windows(self, read: Image) -> Estimates:
        if is_photograph(self.image):  # a window for each colour would tint it
            return plain_windows(3, float(np.iinfo(np.uint8).max))
        return sampled_windows(
            read, lambda frame, box: read.read(box, frame=frame), read.n_channels, read.dtype
        )

    def _build(
        self, copying: Copying, windows: Estimates, tiling: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        image, array = self.image, copying.array(tiling)
        root = image_attributes(array, image, self.pyramid.steps, "image")
        root = with_display(root, image.channel_names, windows, stain_colours(image))
        first = Stage("convert", (array,), copying.work, copying.compute)
        rule = first_object if self.asked["labels"] or image.dtype.kind == "b" else mean
        return self.pyramid.stages(first, [[rule] * image.n_channels]), {"": root}
