"""Classify every voxel of an image of any size, into OME-Zarr."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.fingerprints import input_fingerprint
from sepdask.engine.options import RunOptions
from sepdask.engine.pyramid import Pyramid
from sepdask.engine.run import run_job
from sepdask.engine.shapes import Request, ShapeLike
from sepdask.engine.stages import Block, Job, Stage
from sepdask.engine.workload import Rehearsal, Workload
from sepdask.errors import InputError, one_of
from sepdask.geometry import Region
from sepdask.io.coarse_masks import is_known_outside
from sepdask.io.images import as_companion, as_source
from sepdask.io.output_arrays import OutputArray, Tiling
from sepdask.io.output_folder import OutputFolder
from sepdask.io.output_ome import image_attributes, label_attributes, label_list_attributes
from sepdask.io.source import Source, read_mask
from sepdask.kernels.halving import Rule, highest, lowest, objects_first
from sepdask.models.constant_tiles import classify_varying
from sepdask.models.features import NotFiniteError
from sepdask.models.loading import load_model
from sepdask.models.model import Model

_LABELS = "segmentation"


def segment(
    image: Any,
    model: Model | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    mask: Any = None,
    probabilities: str = "uint8",
    axes: str | None = None,
    level: int | None = None,
    chunk: ShapeLike = None,
    shard: ShapeLike = None,
    block: ShapeLike = None,
    overwrite: bool = False,
    dry_run: bool = False,
    part: str | None = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    memory: str | int | None = None,
    progress: bool = False,
) -> Any:
    """Segment ``image`` block by block, write OME-Zarr to ``out``, and return a report.

    The result does not depend on the blocks or the cluster. Running the same job again
    resumes it, or does nothing if it is finished.

    Parameters
    ----------
    image
        A path, a URL or an array, read with ``axes`` and ``level`` as by `open_image`.
        A time series is segmented frame by frame.
    model
        A model, or the path of its file.
    mask
        An image of the same field, perhaps coarser, with one frame or as many as ``image``.
        Where it is 0, so are the labels and the probabilities.
    probabilities
        How to store them: "uint8" is round(255 p). With "none", the image is the labels.
    chunk, shard, block
        Lengths along the spatial axes, or one for all. A shard is a file of whole chunks;
        a block is one task's whole shards. Chosen from the image and the cluster if left out.
    overwrite
        Replace an earlier sepdask output. Nothing else is ever replaced.
    dry_run
        Return the job's plan in place of a report, and write nothing.
    part
        "I/N" does only that share of the full-resolution shards, with I from 0. Parts may run
        at once. A last run without ``part`` completes the output.
    client, workers, scheduler, memory
        Where to run: on a Dask client, on new processes with ``memory`` each, or on the
        scheduler at an address. By default, on the current client or else on threads.
    progress
        Show progress on stderr.
    """
    one_of("probabilities", probabilities, ("uint8", "float32", "none"))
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
    for role, item in {"image": image, "model": model, "mask": mask}.items():
        if isinstance(item, str | os.PathLike):
            folder.refuse_overlap(role, item)
    loaded = load_model(model)
    source = as_source(image, axes=axes, level=level)
    loaded.check_image(source.spatial_axes, source.n_channels, source.name)
    keep = None if mask is None else as_companion(mask, source, "mask", axes=axes, level=level)
    if keep is not None and 0 in loaded.classes and loaded.background != 0:
        raise InputError(
            "Voxels outside a mask get 0, but to this model 0 is an object and the background is "
            f"{loaded.background}. Leave the mask out, or train with another number for that class."
        )
    request = Request.parse(source.spatial_axes, source.spatial_shape, chunk, shard, block)
    fingerprint = {
        "kind": "segment",
        "image": input_fingerprint(source, "image", folder),
        "mask": None if keep is None else input_fingerprint(keep, "mask", folder),
        "model": loaded.fingerprint(),
        "probabilities": probabilities,
    }
    pyramid = Pyramid.of(source, folder, overwrite=overwrite)
    segmenter = _Segmenter(source, keep, loaded, probabilities, pyramid)
    job = Job(fingerprint, segmenter.work, segmenter.build, (source, keep))
    return run_job(job, folder, request, options)


@dataclass(frozen=True)
class _Segmenter:
    image: Source
    mask: Source | None
    model: Model
    probabilities: str
    pyramid: Pyramid

    @property
    def results(self) -> list[tuple[int, np.dtype]]:
        """The channels and the type of each array that is written: probabilities, then labels."""
        labels = (1, np.dtype(self.model.label_dtype))
        if self.probabilities == "none":
            return [labels]
        return [(len(self.model.output_classes), np.dtype(self.probabilities)), labels]

    @property
    def work(self) -> Workload:
        return Workload.of(
            Rehearsal(self.image, lambda sample: replace(self, image=sample, mask=None).compute),
            self.mask,
            self.model,
            channels=self.model.channels,
            halo=self.model.halo,
            written_bytes=sum(channels * dtype.itemsize for channels, dtype in self.results),
        )

    def build(self, tiling: Tiling) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
        image, model, steps = self.image, self.model, self.pyramid.steps
        time = "t" if "t" in image.axes else ""

        def array(path: str, channel_axis: str, result: tuple[int, np.dtype]) -> OutputArray:
            axes = time + channel_axis + image.spatial_axes
            channels, dtype = result
            shape = image.spatial_shape
            return OutputArray(path, dtype, axes, image.n_frames, channels, shape, tiling)

        if self.probabilities == "none":
            arrays = [array("0", "", self.results[0])]
            groups = {"": image_attributes(arrays[0], image, steps, _LABELS)}
        else:
            path = f"labels/{_LABELS}"
            arrays = [array("0", "c", self.results[0]), array(f"{path}/0", "", self.results[1])]
            names = [f"class {value}" for value in model.output_classes]
            coloured = [value for value in model.classes if value != model.background]
            groups = {
                "": image_attributes(arrays[0], image, steps, "probabilities", names),
                "labels": label_list_attributes([_LABELS]),
                path: label_attributes(arrays[1], image, steps, _LABELS, coloured),
            }
        groups[""]["sepdask"] = self._legend()
        first = Stage("segment", tuple(arrays), self.work, self.compute)
        return self.pyramid.stages(first, self._halving_rules()), groups

    def _halving_rules(self) -> list[list[Rule]]:
        """Objects win over the background, so that thin ones show at every level."""
        background, classes = self.model.background, self.model.output_classes
        zero_is_object = background != 0 and 0 in self.model.classes
        labels = partial(objects_first, background=background, zero_is_object=zero_is_object)
        if self.probabilities == "none":
            return [[labels]]
        return [[lowest if value == background else highest for value in classes], [labels]]

    def _legend(self) -> dict[str, Any]:
        stored = () if self.probabilities == "none" else self.model.output_classes
        return {
            "classes": list(self.model.classes),
            "background": self.model.background,
            "probability_classes": list(stored),
            "probabilities": self.probabilities,
        }

    def compute(self, block: Block) -> Iterator[list[np.ndarray]]:
        """Read the box around the shards that touch the mask, and classify one at a time."""
        keeps = self._kept(block)
        data = None
        for number, shard in block.shards.items():
            if number not in keeps:
                yield [np.broadcast_to(t.type(0), (n, *shard.shape)) for n, t in self.results]
                continue
            if data is None:
                wanted = Block(block.frame, {n: block.shards[n] for n in keeps})
                outer = wanted.region.grown(self.model.halo, self.image.spatial_shape)
                data = self.image.read(outer, channels=self.model.channels, frame=block.frame)
            yield self._classify(data, outer, shard, keeps[number], block.frame)

    def _kept(self, block: Block) -> dict[int, np.ndarray | None]:
        """The mask of each shard that is not wholly outside it; None where all is inside."""
        if self.mask is None:
            return dict.fromkeys(block.shards)
        region = block.region
        if is_known_outside(self.mask, region, block.frame):
            return {}
        mask = read_mask(self.mask, region, block.frame)
        parts = {n: mask[shard.relative_to(region).slices] for n, shard in block.shards.items()}
        return {n: None if part.all() else part for n, part in parts.items() if part.any()}

    def _classify(
        self, data: np.ndarray, outer: Region, shard: Region, keep: np.ndarray | None, frame: int
    ) -> list[np.ndarray]:
        region = shard.relative_to(outer)
        try:
            return classify_varying(self.model, data, region, self.probabilities, keep)
        except NotFiniteError as error:
            time = frame if "t" in self.image.axes else None
            raise error.within(self.image.name, outer.start, time) from None
