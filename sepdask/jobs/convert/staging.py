"""Convert in two stages where one would decode the input's chunks many times.

A block that is as wide as the strips or planes that it reads does so. Where memory holds no such
block, the input is first cut into flat tiles in a temporary output, which is then read instead::

    planes          staging: a task a plane      output: a task a box of shards
    ___________     ___ ___ ___ ___              ___ ___ ___ ___
    ___________  >  ___ ___ ___ ___           >  |_| |_| |_| |_|
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sepdask.cluster.connect import planned_capacity
from sepdask.cluster.resources import Capacity
from sepdask.cluster.stopping import stoppable
from sepdask.engine.estimates import EstimatedJob
from sepdask.engine.job import Job, Stage
from sepdask.engine.options import RunOptions
from sepdask.engine.planning.layout import LayoutOptions, choose_block, fitting_blocks
from sepdask.engine.planning.memory import MemoryModel
from sepdask.engine.planning.plan import Plan, make_plan
from sepdask.engine.replacement import remove_output
from sepdask.engine.run import JobReport, lay_out, run_job
from sepdask.engine.worker import on_output
from sepdask.errors import OutputExistsError, StoppedError
from sepdask.geometry import Shape, round_up
from sepdask.io.image.image import Image
from sepdask.io.image.opening import as_image
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.ome import image_attributes
from sepdask.io.output.state import find_resumable, holds_output, read_root
from sepdask.jobs.convert.copying import Copying

# Below 2, as the sample for the display window decodes a few chunks once more.
_MAX_PASSES = 1.5
_TILE, _MIN_FILE_VOXELS = (256, 512), 2**22


def run_copy(
    job_reading: Callable[[Copying], EstimatedJob],
    image: Image,
    folder: OutputFolder,
    layout_options: LayoutOptions,
    options: RunOptions,
) -> JobReport | Plan:
    """Run the job on ``image`` itself, or in two stages. Both give the same output."""
    direct = Copying.of(image)
    job = job_reading(direct)
    work = job.for_planning().work  # which counts label images too
    staging = _Staging(direct, OutputFolder.at(f"{folder}.staging"), job.fingerprint["image"])
    if not options.dry_run and staging.is_half_removed():
        staging.remove()
    is_begun = staging.exists()
    if is_begun and not holds_output(folder):
        layout_options = staging.as_begun(layout_options)
    state, _ = lay_out(job, folder, layout_options, overwrite=options.overwrite)
    result: JobReport | Plan
    if state.complete:
        result = run_job(job, folder, layout_options, options)
    else:
        capacity, shard = planned_capacity(**options.cluster), state.layout.shard
        block = None if is_begun else _direct_block(work, shard, layout_options.block, capacity)
        if block is None:
            result = staging.run(job_reading, folder, shard, layout_options, options)
        else:
            result = run_job(
                job, folder, replace(layout_options, block=layout_options.block or block), options
            )
    if isinstance(result, JobReport) and result.complete and staging.exists():
        staging.remove()
    return result


def _direct_block(
    work: MemoryModel, shard: Shape, wanted: Shape | None, cluster: Capacity
) -> Shape | None:
    """Return a block that fits in memory and decodes the input about once, or None."""

    def serves(block: Shape) -> bool:
        is_thrifty = work.decoded(block) <= _MAX_PASSES * work.decoded(work.shape)
        return is_thrifty and work.memory(block, shard) <= work.budget(cluster)

    if serves(quickest := choose_block(work, shard, wanted, cluster)):
        return quickest
    others = [] if wanted else fitting_blocks(work, shard, cluster)
    return min(filter(serves, others), key=math.prod, default=None)


@dataclass(frozen=True)
class _Staging:
    """A temporary copy of the input, in flat tiles, in ``folder``."""

    copying: Copying
    folder: OutputFolder
    image_fingerprint: dict[str, Any]

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {"kind": "staging", "image": self.image_fingerprint}

    def exists(self) -> bool:
        """Whether this job's staging is there. Anything else of that name is left alone."""
        with suppress(OutputExistsError):
            return find_resumable(self.folder, self.fingerprint) is not None
        return False

    def as_begun(self, layout_options: LayoutOptions) -> LayoutOptions:
        """Fill in the layout options that were left out with those of the first run."""
        root = on_output(self.folder, lambda: read_root(self.folder))
        begun = root.attributes.get("output", {}) if root else {}
        version = layout_options.ome_version or begun.get("ome_version")
        layout_options = replace(layout_options, ome_version=version)
        if layout_options.chunk or layout_options.shard or version != begun.get("ome_version"):
            return layout_options
        chunk, shard = (begun.get(name) and tuple(begun[name]) for name in ("chunk", "shard"))
        return replace(layout_options, chunk=chunk, shard=shard)

    def is_half_removed(self) -> bool:
        with suppress(OSError):  # keys to a store may be good for the output only
            if (root := read_root(self.folder)) and root.attributes.get("discarded"):
                return root.attributes["job"].get("kind") == "staging"
        return False

    def remove(self) -> None:
        on_output(self.folder, lambda: remove_output(self.folder))

    def _refuse_other_kind(self) -> None:
        """Refuse another job's output under the staging's name, even with --overwrite."""
        root = holds_output(self.folder) and on_output(self.folder, lambda: read_root(self.folder))
        if root and root.attributes["job"].get("kind") != "staging":
            raise OutputExistsError(
                f"This conversion needs {self.folder} for its temporary files, but another "
                "output is there. Move that, or choose another output."
            )

    def run(
        self,
        job_reading: Callable[[Copying], EstimatedJob],
        output: OutputFolder,
        shard: Shape,
        layout_options: LayoutOptions,
        options: RunOptions,
    ) -> JobReport | Plan:
        image = self.copying.image
        self.folder.refuse_overlap("image", image.location)
        self._refuse_other_kind()
        layout = self._tiling(shard)
        planned = job_reading(self._stand_in(layout))
        _, stages = lay_out(planned, output, layout_options, overwrite=options.overwrite)
        # Planned first, so that a budget that fails the second stage wastes no first one.
        later = make_plan(
            stages, layout_options, planned_capacity(**options.cluster), timed=options.dry_run
        )
        with stoppable(output, lambda: options.overwrite):
            first = self._fill(layout, layout_options, options)
        if isinstance(first, Plan):
            return _both_plans(first, later, self.folder)
        if options.part is not None:
            return replace(first, complete=False)
        staged = Copying.of(as_image(self.folder.location, axes=image.axes))
        second = run_job(job_reading(staged), output, layout_options, options)
        assert isinstance(second, JobReport)
        return replace(
            second,
            seconds=first.seconds + second.seconds,
            blocks=first.blocks + second.blocks,
            blocks_skipped=first.blocks_skipped + second.blocks_skipped,
        )

    def _tiling(self, output_shard: Shape) -> ShardLayout:
        """Lay out the staging: files of whole input chunks, in tiles that shards do not cut."""
        work = self.copying.work
        chunk = (1, *map(min, output_shard[-2:], _TILE, work.shape[-2:]))[-len(work.shape) :]
        shard = list(map(round_up, work.input_chunk, chunk))
        for axis in (-1, -2):
            while math.prod(shard) < _MIN_FILE_VOXELS and shard[axis] < work.shape[axis]:
                shard[axis] = min(2 * shard[axis], round_up(work.shape[axis], chunk[axis]))
        return ShardLayout(chunk, tuple(shard))

    def _stand_in(self, layout: ShardLayout) -> Copying:
        """Return a blank copy of the staging, to plan the second stage before it exists."""
        image = self.copying.image
        zeros = np.broadcast_to(image.dtype.type(0), tuple(image.sizes.values()))
        blank = Copying.of(as_image(zeros, axes=image.axes))
        work = replace(blank.work, input_chunk=layout.chunk, chunk_bytes=0, array_bytes=0)
        return replace(blank, work=replace(work, read_bytes=work.written_bytes))

    def _fill(
        self, layout: ShardLayout, later: LayoutOptions, options: RunOptions
    ) -> JobReport | Plan:
        copying, image = self.copying, self.copying.image
        # A task is one shard, so its copy is gone before the larger memory of decoding is taken.
        work = replace(copying.work, read_bytes=copying.work.written_bytes)

        def build(layout: ShardLayout) -> tuple[list[Stage], dict[str, dict[str, Any]]]:
            array = copying.arrays(layout)[0]
            stage = Stage("staging", (array,), work, copying.compute)
            output = {"ome_version": later.ome_version, "chunk": later.chunk, "shard": later.shard}
            root = image_attributes(array, image, (), "staging") | {"sepdask": {"output": output}}
            return [stage], {"": root}

        if options.overwrite and not options.dry_run:  # which is meant for the real output
            if not self.exists():
                self.remove()
            options = replace(options, overwrite=False)
        begun = find_resumable(self.folder, self.fingerprint) if self.exists() else None
        layout = begun.layout if begun else layout
        layout_options = LayoutOptions(layout.chunk, layout.shard, layout.shard)
        try:
            return run_job(
                Job(self.fingerprint, work, build, (image,)), self.folder, layout_options, options
            )
        except StoppedError:
            raise KeyboardInterrupt from None  # so that the message speaks of the real output


def _both_plans(first: Plan, later: Plan, staging: OutputFolder) -> Plan:
    note = (
        "No block that fits in memory would decode the input only once, so it is first cut into "
        f"tiles in {staging}. That is counted in the output here, and removed at the end."
    )
    return replace(
        later,
        block=first.block,
        blocks=first.blocks | later.blocks,
        block_counts=first.block_counts | later.block_counts,
        decode_overhead=first.decode_overhead,
        worker_memory=max(first.worker_memory, later.worker_memory),
        output_bytes=first.output_bytes + later.output_bytes,
        output_files=first.output_files + later.output_files,
        core_hours=(first.core_hours or 0) + (later.core_hours or 0),
        advice=(note, *first.advice),
    )
