"""Label a segmentation again at another threshold, from its stored probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.job import Block, Job
from sepdask.engine.planning.memory import MemoryModel, TimingSample
from sepdask.engine.prepared import PreparedJob
from sepdask.engine.run import JobReport
from sepdask.errors import InputError
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image, find_labels, holds_probabilities
from sepdask.io.image.views import cropped
from sepdask.jobs.segment.output import Contents, SegmentationOutput
from sepdask.jobs.segment.spec import Threshold
from sepdask.models.decisions import Decision


def prepare(spec: Threshold) -> PreparedJob[JobReport]:
    """Open the stored probabilities and labels, and return the job."""
    out = spec.destination()
    whole = as_image(spec.image, **spec.reading)
    if not holds_probabilities(whole.stored) or whole.stored.level:
        raise InputError(
            f"{whole.name} is not an output of segment with probabilities, at its finest level. "
            "Give the folder that segment wrote, or segment the image again with --threshold "
            "(threshold=)."
        )
    legend: Any = whole.stored.provenance
    contents = Contents(
        Decision(tuple(legend["classes"]), legend["background"], spec.threshold),
        {int(value): name for value, name in legend.get("class_names", {}).items()},
        "none" if spec.labels_only else legend["probabilities"],
        not spec.labels_only and legend.get("uncertainty", False),
    )
    labels = find_labels(whole, None)
    labels = labels if isinstance(labels, Image) else Image(labels)
    source = cropped(whole, spec.region)
    task = _Cutting(source, cropped(labels, spec.region), contents)
    fingerprint = {
        "kind": "threshold",
        "image": out.fingerprint(source, "image"),
        "threshold": spec.threshold,
        "probabilities": contents.probabilities,
    }
    notes = {"region": legend["region"]} if "region" in legend else {}
    output = SegmentationOutput(contents, source, out.pyramid(source), notes)
    work = task.work
    build = partial(output.build, "threshold", work, task.compute)
    return out.prepare(Job(fingerprint, work, build, (source, task.labels)), source)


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
