"""Copy an image of any size into OME-Zarr with a pyramid, or into OME-TIFF."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Job, Stage
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.ome import image_attributes
from sepdask.jobs.convert.channel_display import (
    is_photograph,
    plain_windows,
    sampled_windows,
    stain_colours,
    with_display,
)
from sepdask.jobs.convert.copying import Copying
from sepdask.jobs.convert.spec import Convert, is_tiff
from sepdask.jobs.convert.staging import run_copy
from sepdask.jobs.convert.tiff import check_tiff_options, convert_to_tiff
from sepdask.kernels.downsample import first_object, mean


def prepare(spec: Convert) -> PreparedJob[JobReport]:
    """Open and check the image, and return the job."""
    if as_tiff := is_tiff(spec.out):
        names = ("chunk", "shard", "block", "ome_version", *spec.cluster, "part", "report")
        given = {name: getattr(spec, name) for name in names}
        check_tiff_options(spec.out, **given, dry_run=spec.dry_run or None)
    out = spec.destination()
    whole = as_image(spec.image, **spec.reading)
    source = cropped(with_channels(whole, channel_indices(whole, spec.channel)), spec.region)
    if source.dtype.itemsize > 8:
        raise InputError(f"{source.name} holds {source.dtype}, which no output can. Use float64.")
    if as_tiff:
        execute = partial(convert_to_tiff, source, out.folder)
        return PreparedJob(out.folder, out.options, execute, lambda report: report)
    asked = {
        "kind": "convert",
        "image": out.fingerprint(source, "image"),
        "channel_names": source.channel_names,
        "labels": spec.labels,
    }
    conversion = _Conversion(source, asked, out.pyramid(source))
    copy = partial(run_copy, conversion.job_reading, source, out.folder, out.layout(source))
    return PreparedJob(out.folder, out.options, copy, lambda report: report)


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
