"""Running a job's stages block by block, into an output that can be resumed."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from distributed import Client

from sepdask.cluster.connect import is_elsewhere, planned_capacity, seeing_output
from sepdask.cluster.executor import map_unordered
from sepdask.cluster.probes import place_probe
from sepdask.cluster.progress import progress
from sepdask.cluster.stopping import stoppable
from sepdask.cluster.worker_checks import check_workers
from sepdask.display import card
from sepdask.engine.estimates import EstimatedJob
from sepdask.engine.fingerprints import unchanged_inputs
from sepdask.engine.job import Job, Stage
from sepdask.engine.options import RunOptions, on_demand
from sepdask.engine.parts import WHOLE, shards_by_block, unfinished_blocks
from sepdask.engine.planning.layout import LayoutOptions, choose_block
from sepdask.engine.planning.plan import Plan, make_plan
from sepdask.engine.replacement import (
    finish_swap,
    has_journal,
    remove_output,
    replacement_of,
    swap_in,
)
from sepdask.engine.target import (
    Target,
    begun_target,
    complete_target,
    discard_shards,
    drop_lost_shards,
    keep_doubts,
    open_target,
)
from sepdask.engine.worker import on_output, run_block
from sepdask.errors import JobError, counted, current_doubts
from sepdask.geometry import Shape
from sepdask.io.image.differences import SuspectResultsError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import (
    OutputState,
    create_output,
)
from sepdask.kernels.buffers import Buffers

logger = logging.getLogger(__name__)

Report = TypeVar("Report")

_MAX_CHUNKS_NAMED = 10


@dataclass(frozen=True)
class JobReport:
    """What one run did.

    ``voxels`` counts those computed in this run at full resolution, and ``seconds`` includes
    starting a cluster. ``voxels_per_second`` is their ratio.
    Of the ``blocks`` of every stage, or of this ``part``, other runs finished ``blocks_skipped``.
    ``block`` is their shape in the first stage. An output can be opened once it is ``complete``.
    ``output`` is its path, or a string if it is a URL. ``doubts`` are the warnings of every run
    that worked on the output.
    """

    output: Path | str
    voxels: int
    seconds: float
    blocks: int
    blocks_skipped: int
    block: Shape
    part: str | None
    complete: bool
    doubts: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def voxels_per_second(self) -> float:
        return self.voxels / self.seconds

    def _repr_html_(self) -> str:
        return card(str(self.output), self.description())

    def description(self) -> dict[str, str]:
        """Return labelled lines of text, for notebooks and HTML reports."""
        rate = f", {self.voxels_per_second / 1e6:,.2f} million a second" if self.voxels else ""
        return {
            "computed": f"{self.voxels:,} voxels in {self.seconds:,.1f} s{rate}",
            "blocks": f"{self.blocks:,} in all stages, {self.blocks_skipped:,} done by other runs",
            "block shape": " × ".join(map(str, self.block)),
            **({"part": self.part} if self.part else {}),
            "after this run": "complete" if self.complete else "unfinished",
            **({"doubts": " ".join(self.doubts)} if self.doubts else {}),
        }


@dataclass
class _StageCounts:
    block: Shape
    blocks: int
    computed: int = 0
    voxels: int = 0


def run_job(
    job: Job | EstimatedJob,
    folder: OutputFolder,
    layout_options: LayoutOptions,
    options: RunOptions,
) -> JobReport | Plan:
    """Plan a job; then create or resume its output, and finish that or one part of it.

    With ``overwrite``, the job writes beside the old output, which it replaces once it is whole.
    """
    started = time.perf_counter()
    is_replacing = options.overwrite
    with stoppable(folder, lambda: is_replacing), on_demand(options, job.inputs) as cluster:
        overwrite = options.overwrite
        if not options.dry_run and has_journal(folder):
            on_output(folder, lambda: finish_swap(folder))
            overwrite = overwrite and not begun_target(job, folder, layout_options, overwrite=True)
        output, resuming = open_target(job, folder, layout_options, overwrite=overwrite)
        is_replacing = output.folder != folder
        if options.dry_run:
            return _plan(output, layout_options, options)
        if is_replacing:
            logger.info("%s stays until its replacement, %s, is whole", folder, output.folder)
        is_finished = resuming and output.state.complete  # a nightly run meets thousands of these
        try:
            with unchanged_inputs(() if is_finished else job.inputs):
                if not resuming:
                    output = _create(job, output, folder, layout_options, options, cluster)
                if not is_finished:
                    output.folder.sweep_siblings()
                    keep_doubts(output.folder)
                counts = _run_stages(output, layout_options, options, cluster)
        except SuspectResultsError:
            discard_shards(output)
            raise
        if options.part is None and not output.state.complete:
            complete_target(output)
        if options.part is None and is_replacing:
            on_output(folder, lambda: swap_in(folder))
        complete = options.part is None or (output.state.complete and not is_replacing)
        doubts = keep_doubts(folder if complete else output.folder)
    return JobReport(
        output=folder.location,
        voxels=counts[0].voxels,
        seconds=time.perf_counter() - started,
        blocks=sum(count.blocks for count in counts),
        blocks_skipped=sum(count.blocks - count.computed for count in counts),
        block=counts[0].block,
        part=None if options.part is None else str(options.part),
        complete=complete,
        doubts=doubts,
    )


def with_doubts(report: Report) -> Report:
    """Return a job's report with the doubts collected since `run_job`, and keep those too."""
    if not isinstance(report, JobReport) or set(current_doubts()) <= set(report.doubts):
        return report
    if report.complete:
        keep_doubts(OutputFolder.at(report.output))
    return replace(report, doubts=tuple(sorted({*report.doubts, *current_doubts()})))


def lay_out(
    job: EstimatedJob, folder: OutputFolder, layout_options: LayoutOptions, *, overwrite: bool
) -> tuple[OutputState, Sequence[Stage]]:
    """Return the state and the stages that `run_job` would begin with. Writes nothing."""
    output, _ = open_target(job, folder, layout_options, overwrite=overwrite)
    return output.state, output.stages


def _plan(output: Target, layout_options: LayoutOptions, options: RunOptions) -> Plan:
    capacity = planned_capacity(**options.cluster)
    if options.part is not None:  # blocks must be small enough to keep every part's cores busy
        capacity = replace(capacity, threads=capacity.threads * options.part.count)
    return make_plan(output.stages, layout_options, capacity, timed=options.dry_run)


def _create(
    job: Job | EstimatedJob,
    output: Target,
    destination: OutputFolder,
    layout_options: LayoutOptions,
    options: RunOptions,
    cluster: Callable[[], Client],
) -> Target:
    """Create the output. If another run gets there first, adopt its shards and estimates."""
    _plan(output, layout_options, options)  # which refuses a budget that cannot work
    if is_elsewhere(**options.cluster):
        with place_probe(output.folder) as probe:
            check_workers(cluster(), [probe])
    if isinstance(job, EstimatedJob):
        started = time.perf_counter()
        output = Target.new(job.with_new_estimates(cluster), output.folder, layout_options)
        logger.info("Estimating for %s took %.1f s", destination, time.perf_counter() - started)
    with suppress(OSError):
        abandoned = replacement_of(destination)
        if not (
            output.folder == abandoned
            and begun_target(job, abandoned, layout_options, overwrite=options.overwrite)
        ):
            remove_output(abandoned)
    state = replace(output.state, notes={"doubts": current_doubts()})
    if create_output(output.folder, state, output.metadata):
        return output
    return Target.existing(job, output.folder, layout_options)


def _run_stages(
    output: Target,
    layout_options: LayoutOptions,
    options: RunOptions,
    cluster: Callable[[], Client],
) -> list[_StageCounts]:
    stages = output.stages if options.part is None else output.stages[:1]
    plan = None if output.state.complete else _plan(output, layout_options, options)
    counts = []
    for stage in stages:
        shards = stage.record.shards
        wanted = (options.part or WHOLE).of(shards)
        if plan is None:  # nothing is left to do, so no budget or scheduler may be in the way
            given = stage.wanted_block(layout_options.block)
            block = choose_block(stage.work, shards.space.cell, given, planned_capacity())
        else:
            block = plan.blocks[stage.name]
        counts.append(_StageCounts(block, sum(1 for _ in shards_by_block(shards, block, wanted))))
        if plan is not None:
            if stage is output.stages[-1] and options.part is None:  # no later one will check it
                drop_lost_shards(output, stage)
            _run_stage(stage, wanted, counts[-1], output, cluster, options.progress)
    return counts


def _run_stage(
    stage: Stage,
    wanted: range,
    count: _StageCounts,
    output: Target,
    cluster: Callable[[], Client],
    show: bool,
) -> None:
    folder = output.folder

    def read_record() -> tuple[np.ndarray, int]:
        """Return which shards are finished, and how many of those wanted are not."""
        done = on_output(folder, lambda: stage.record.finished(folder))
        return done, int(np.count_nonzero(~done[wanted.start : wanted.stop]))

    done, left = read_record()
    if not left:
        return
    started = time.perf_counter()
    logger.info("Stage %s of %s: %s to compute", stage.name, folder, counted(left, "shard"))
    blocks = unfinished_blocks(stage.record.shards, count.block, wanted, done)
    outcomes = map_unordered(cluster(), run_block, blocks, stage, folder, output.state, Buffers())
    unreadable: list[str] = []
    with (
        seeing_output(cluster(), folder),
        progress(stage.title or stage.name, left, show=show, unit="shards") as advance,
        closing(outcomes),
    ):
        for block, outcome in outcomes:
            count.computed += bool(outcome.stored)
            count.voxels += sum(block.shards[number].size for number in outcome.stored)
            unreadable = sorted({*unreadable, *outcome.unreadable})[: _MAX_CHUNKS_NAMED + 1]
            advance(len(block.shards) - len(outcome.unreadable))
    if left := read_record()[1]:
        raise JobError(_why_unfinished(folder, left, unreadable))
    logger.info("Stage %s of %s took %.1f s", stage.name, folder, time.perf_counter() - started)


def _why_unfinished(folder: OutputFolder, left: int, unreadable: list[str]) -> str:
    if not unreadable:
        return (
            f"The workers finished, but {left} shards are not recorded in {folder}. "
            "Check that all machines share that folder, and run the job again."
        )
    lines = unreadable[:_MAX_CHUNKS_NAMED] + ["And more."] * (len(unreadable) > _MAX_CHUNKS_NAMED)
    remedy = (
        "The rest is kept. Once the input can be read, run the job again. If you had to replace "
        "a file, the input may count as changed, and the job then needs --overwrite."
    )
    summary = f"{left} shards of {folder} are unfinished, as their input could not be read:"
    return "\n".join([summary, *(f"  {line}" for line in lines), remedy])
