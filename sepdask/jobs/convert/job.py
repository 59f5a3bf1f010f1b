"""Copy an image of any size into OME-Zarr with a pyramid, or into OME-TIFF."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from sepdask.engine.estimates import EstimatedJob, Estimates
from sepdask.engine.job import Job, Stage
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import JobReport
from sepdask.errors import InputError, SepdaskWarning
from sepdask.io.image.coarse_masks import unstretched
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.image.views import channel_indices, cropped, with_channels
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.ome import image_attributes, label_list_attributes
from sepdask.io.readers.zarr.label_images import (
    channel_colours,
    declares_labels,
    label_display,
    label_groups,
)
from sepdask.jobs.convert.channel_display import (
    channel_colours_of,
    is_photograph,
    plain_windows,
    sampled_windows,
    with_display,
)
from sepdask.jobs.convert.copying import Copying
from sepdask.jobs.convert.label_images import downsampling_rule, legends, open_label_images
from sepdask.jobs.convert.spec import Convert, is_tiff
from sepdask.jobs.convert.staging import run_copy
from sepdask.jobs.convert.tiff import check_tiff_options, convert_to_tiff
from sepdask.kernels.downsample import mean


def prepare(spec: Convert) -> PreparedJob[JobReport]:
    """Open and check the image, and return the job."""
    if as_tiff := is_tiff(spec.out):
        options = ("chunk", "shard", "block", "ome_version", *spec.cluster, "part", "report")
        given = {name: getattr(spec, name) for name in options}
        check_tiff_options(spec.out, **given, dry_run=spec.dry_run or None)
    out = spec.destination()
    whole = as_image(spec.image, **spec.reading)
    channels = channel_indices(whole, spec.channel)
    source = cropped(with_channels(whole, channels), spec.region)
    if source.dtype.itemsize > 8:
        raise InputError(f"{source.name} holds {source.dtype}, which no output can. Use float64.")
    if as_tiff:
        if names := list(label_groups(whole.stored)):
            warnings.warn(
                f"An OME-TIFF holds no label images. To export one, convert {whole.name}/labels/"
                f"{names[0]} too.",
                SepdaskWarning,
                stacklevel=2,
            )
        execute = partial(convert_to_tiff, source, out.folder)
        return PreparedJob(out.folder, out.options, execute, lambda report: report)
    # The first release copied no label images and missed some names. Its outputs stay as they are.
    is_older = out.is_from_first_release
    is_unnamed = is_older and (out.recorded_job or {}).get("channel_names") is None
    # Label images were placed by the voxel size that the file declares, right or wrong.
    labels = {} if is_older else open_label_images(whole.like(whole.opened))
    is_labels = spec.labels or (not is_older and declares_labels(whole.stored))
    fingerprint = {
        "kind": "convert",
        "image": out.fingerprint(source, "image"),
        "channel_names": None if is_unnamed else source.channel_names,
        "labels": is_labels,
    }
    cut = {name: cropped(image, spec.region) for name, image in labels.items()}
    if cut:
        fingerprint["label_images"] = {
            n: out.fingerprint(each, "label image") for n, each in cut.items()
        }
    declared = dict(enumerate(channel_colours(whole.stored)))
    conversion = _Conversion(
        source,
        cut,
        fingerprint,
        out.pyramid(source),
        channel_colours_of(source, [declared.get(channel) for channel in channels]),
        {} if is_older else legends(whole, channels, list(labels)),
    )
    copy = partial(run_copy, conversion.job_reading, source, out.folder, out.layout(source))
    return PreparedJob(out.folder, out.options, copy, lambda report: report)


@dataclass(frozen=True)
class _Conversion:
    """``legends`` are the ``sepdask`` attributes of the output's groups, by path."""

    image: Image
    labels: Mapping[str, Image]
    fingerprint: dict[str, Any]
    pyramid: Pyramid
    colours: Sequence[str]
    legends: Mapping[str, Any]

    def job_reading(self, copying: Copying) -> EstimatedJob:
        """The job, with ``copying`` reading the image or its staged copy. Both give one output."""
        work = Copying.of(self.image).with_labels(self.labels).work
        copying = copying.with_labels(self.labels)

        def job_with(windows: Estimates) -> Job:
            return Job(self.fingerprint, work, partial(self._build, copying, windows))

        def estimate(_cluster: object) -> Estimates:
            return self._windows(copying.image)

        placeholders = partial(plain_windows, self.image.n_channels)
        return EstimatedJob(self.fingerprint, placeholders, estimate, job_with, copying.sources)

    def _windows(self, read: Image) -> Estimates:
        if is_photograph(self.image):  # a window for each colour would tint it
            return plain_windows(3, float(np.iinfo(np.uint8).max))
        return sampled_windows(
            read, lambda frame, box: read.read(box, frame=frame), read.n_channels, read.dtype
        )

    def _build(
        self, copying: Copying, windows: Estimates, layout: ShardLayout
    ) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        image, arrays, steps = self.image, copying.arrays(layout), self.pyramid.steps
        root = image_attributes(arrays[0], image, steps, "image")
        groups = {"": with_display(root, image.channel_names, windows, self.colours)}
        if self.labels:
            groups["labels"] = label_list_attributes(list(self.labels))
        for (name, labels), array in zip(self.labels.items(), arrays[1:], strict=True):
            shown = label_display(unstretched(labels).stored) or {}
            kept = {key: shown[key] for key in ("colors", "properties") if key in shown}
            attributes = image_attributes(array, image, steps, name)
            attributes["ome"]["image-label"] = kept | {"source": {"image": "../../"}}
            groups |= {f"labels/{parent}": {} for parent in PurePosixPath(name).parents[:-1]}
            groups[f"labels/{name}"] = attributes
        for path in groups.keys() & self.legends.keys():
            groups[path]["sepdask"] = self.legends[path]
        is_labels = self.fingerprint["labels"] or image.dtype.kind == "b"
        rules = [[downsampling_rule(image) if is_labels else mean] * image.n_channels]
        rules += [[downsampling_rule(each)] * each.n_channels for each in self.labels.values()]
        first = Stage("convert", arrays, copying.work, copying.compute)
        return self.pyramid.stages(first, rules), groups
