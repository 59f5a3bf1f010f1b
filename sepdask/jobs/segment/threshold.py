"""Label a segmentation again at another threshold, from its stored probabilities."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.job import Block, Job
from sepdask.engine.options import RunOptions
from sepdask.engine.planning.layout import LayoutOptions, ShapeLike
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import run_job
from sepdask.errors import InputError, check_bool
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image, find_labels, holds_probabilities
from sepdask.io.output.folder import OutputFolder
from sepdask.jobs.segment.output import Contents, SegmentationOutput
from sepdask.models.decisions import Decision, check_threshold


def threshold(
    image: str | os.PathLike[str],
    threshold: float,
    out: str | os.PathLike[str],
    *,
    labels_only: bool = False,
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
    """Write to ``out`` what `segment` gives at another ``threshold``, without filtering again.

    From float32 probabilities, the result equals a fresh run's bit for bit. From uint8, a label
    can differ only where rounding moved a probability across the threshold, or tied two classes.

    Parameters
    ----------
    image
        The path or URL of an output of `segment` that holds probabilities. Its mask still holds.
    threshold
        Above 0 and up to 1.
    labels_only
        Do not copy the probabilities: the image is the labels.
    chunk, shard, block, ome_version, overwrite, dry_run, part, client, workers, scheduler
        As for `segment`, and so are ``memory`` and ``progress``.
    """
    cut, labels_only = check_threshold(threshold), check_bool("labels_only", labels_only)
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
    folder = OutputFolder.at(out)
    source = as_image(image)
    if not holds_probabilities(source.stored) or source.stored.level:
        raise InputError(
            f"{source.name} is not an output of segment with probabilities. Give the folder that "
            "segment wrote, or segment the image again with --threshold (threshold=)."
        )
    legend: Any = source.stored.provenance
    contents = Contents(
        Decision(tuple(legend["classes"]), legend["background"], cut),
        {int(value): name for value, name in legend.get("class_names", {}).items()},
        "none" if labels_only else legend["probabilities"],
        not labels_only and legend.get("uncertainty", False),
    )
    labels = find_labels(source, None)
    task = _Cutting(source, labels if isinstance(labels, Image) else Image(labels), contents)
    request = LayoutOptions.parse(
        source.spatial_axes, source.spatial_shape, chunk, shard, block, ome_version
    )
    fingerprint = {
        "kind": "threshold",
        "image": input_fingerprint(source, "image", folder),
        "threshold": cut,
        "probabilities": contents.probabilities,
    }
    notes = {"region": legend["region"]} if "region" in legend else {}
    pyramid = Pyramid.of(source, folder, overwrite=overwrite)
    output = SegmentationOutput(contents, source, pyramid, notes)
    work = task.work
    build = partial(output.build, "threshold", work, task.compute)
    return run_job(Job(fingerprint, work, build, (source, task.labels)), folder, request, options)


@dataclass(frozen=True)
class _Cutting:
    probabilities: Image
    labels: Image
    contents: Contents

    @property
    def channels(self) -> range:
        return range(len(self.contents.decision.output_classes))

    @property
    def work(self) -> MemoryModel:
        def on(sample: Image) -> _Cutting:
            blank = np.zeros(sample.spatial_shape, self.labels.dtype)
            labels = as_image(blank, axes=sample.spatial_axes)
            return replace(self, probabilities=sample, labels=labels)

        return MemoryModel.of(
            TimingSample(self.probabilities, lambda sample: on(sample).compute),
            self.labels,
            self.contents,
            channels=self.channels,
            halo=(0,) * len(self.labels.spatial_axes),
            written_bytes=self.contents.voxel_bytes,
        )

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        box, contents = block.region, self.contents
        scores = self.probabilities.read(box, channels=self.channels, frame=block.frame)
        before = self.labels.read(box, frame=block.frame)[0]
        for shard in block.shards.values():
            here = shard.relative_to(box).slices
            labels = contents.decision.relabel(scores[:, *here], before[here])[None]
            if contents.probabilities == "none":
                yield [labels]
            else:
                yield contents.completed([scores[:, *here], labels])
