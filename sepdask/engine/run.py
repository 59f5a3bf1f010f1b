"""Running a job's stages block by block, into an output that can be resumed."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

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
from sepdask.engine.ownership import OwnFiles
from sepdask.engine.parts import WHOLE, shards_by_block, unfinished_blocks
from sepdask.engine.planning.layout import LayoutOptions, choose_block, choose_tiling
from sepdask.engine.planning.plan import Plan, make_plan
from sepdask.engine.pyramid import building_in
from sepdask.engine.record import RECORDS_GROUP
from sepdask.engine.replacement import (
    check_replaceable,
    finish_swap,
    remove_output,
    replacement_of,
    swap_in,
)
from sepdask.engine.worker import on_output, run_block
from sepdask.errors import InputError, JobError, OutputExistsError, current_doubts
from sepdask.geometry import Shape
from sepdask.io.image.differences import SuspectResultsError
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import OME_05
from sepdask.io.output.notes import add_notes, read_doubts, write_doubt
from sepdask.io.output.state import (
    SWAP_JOURNAL,
    OutputMetadata,
    OutputState,
    confirm_owner,
    create_output,
    find_resumable,
    holds_output,
    mark_complete,
    read_root,
)
from sepdask.storage.local import format_suffix

logger = logging.getLogger(__name__)

Report = TypeVar("Report")

_MAX_CHUNKS_NAMED = 10


@dataclass(frozen=True)
class JobReport:
    """What one run did.

    ``voxels`` counts those computed in this run, and ``seconds`` includes starting a cluster.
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
        """For people, in notebooks and reports."""
        rate = f", {self.voxels_per_second / 1e6:,.2f} million a second" if self.voxels else ""
        return {
            "computed": f"{self.voxels:,} voxels in {self.seconds:,.1f} s{rate}",
            "blocks": f"{self.blocks:,} in all stages, {self.blocks_skipped:,} done by other runs",
            "block shape": " × ".join(map(str, self.block)),
            **({"part": self.part} if self.part else {}),
            "after this run": "complete" if self.complete else "unfinished",
            **({"doubts": " ".join(self.doubts)} if self.doubts else {}),
        }


@dataclass(frozen=True)
class _Output:
    """A job laid out in a folder, where it may not exist yet."""

    folder: OutputFolder
    stamp: OutputState
    stages: Sequence[Stage]
    groups: dict[str, dict[str, Any]]

    @classmethod
    def new(cls, job: Job, folder: OutputFolder, request: LayoutOptions) -> "_Output":
        stamp = OutputState(job.fingerprint, choose_tiling(job.work, request), complete=False)
        return cls._built(job, folder, stamp)

    @classmethod
    def existing(
        cls, job: Job | EstimatedJob, folder: OutputFolder, request: LayoutOptions
    ) -> "_Output":
        job = job.recall(folder) if isinstance(job, EstimatedJob) else job
        stamp = find_resumable(folder, job.fingerprint)
        if stamp is None:
            raise JobError(f"The output {folder} was removed just now. Run the job again.")
        _refuse_other_tiling(folder, stamp.tiling, request)
        output = cls._built(job, folder, stamp)
        if not stamp.complete:
            output.check_arrays()
        return output

    def check_arrays(self) -> None:
        """Refuse to resume an output that lacks an array which this job writes."""
        folder, keys = self.folder, list(self.layout.arrays)
        found = on_output(folder, lambda: list(folder.each(folder.exists, keys)))
        if not all(found):
            raise OutputExistsError(
                f"{folder} cannot be resumed, as {keys[found.index(False)]} is missing from it. "
                "It is damaged (run `sepdask verify --repair`), or another version of sepdask "
                "began it (start again with --overwrite, overwrite=True)."
            )

    @classmethod
    def _built(cls, job: Job, folder: OutputFolder, stamp: OutputState) -> "_Output":
        with building_in(folder):
            stages, groups = job.build(stamp.tiling)
        return cls(folder, stamp, [stage.with_file_buffer() for stage in stages], groups)

    @property
    def layout(self) -> OutputMetadata:
        arrays = [array.documents() for stage in self.stages for array in stage.arrays]
        arrays += [stage.record.documents() for stage in self.stages]
        documents = {key: document for array in arrays for key, document in array.items()}
        return OutputMetadata(self.groups | {RECORDS_GROUP: {}}, documents)

    @property
    def own_files(self) -> OwnFiles:
        layout, form = self.layout, self.stamp.tiling.form
        groups = [key for path in layout.groups for key in form.group(path, {})]
        return OwnFiles([*layout.arrays, *groups], [stage.record for stage in self.stages])


@dataclass
class _Tally:
    block: Shape
    blocks: int
    computed: int = 0
    voxels: int = 0


def run_job(
    job: Job | EstimatedJob, folder: OutputFolder, request: LayoutOptions, options: RunOptions
) -> JobReport | Plan:
    """Plan a job; then create or resume its output, and finish that or one part of it.

    With ``overwrite``, the job writes beside the old output, which it replaces once it is whole.
    """
    started = time.perf_counter()
    is_replacing = options.overwrite
    with stoppable(folder, lambda: is_replacing), on_demand(options, job.inputs) as cluster:
        overwrite = options.overwrite
        if not options.dry_run and _has_journal(folder):
            on_output(folder, lambda: finish_swap(folder))
            overwrite = overwrite and not _begun(job, folder, request, overwrite=True)
        output, resuming = _open(job, folder, request, overwrite=overwrite)
        is_replacing = output.folder != folder
        if options.dry_run:
            return _plan(output, request, options)
        is_finished = resuming and output.stamp.complete  # a nightly run meets thousands of these
        try:
            with unchanged_inputs(() if is_finished else job.inputs):
                if not resuming:
                    output = _create(job, output, folder, request, options, cluster)
                if not is_finished:
                    output.folder.sweep_siblings()
                    _keep_doubts(output.folder)
                tallies = _finish(output, request, options, cluster)
        except SuspectResultsError:
            _discard_shards(output)
            raise
        if options.part is None and not output.stamp.complete:
            _complete(output)
        if options.part is None and is_replacing:
            on_output(folder, lambda: swap_in(folder))
        complete = options.part is None or (output.stamp.complete and not is_replacing)
        doubts = _keep_doubts(folder if complete else output.folder)
    return JobReport(
        output=folder.location,
        voxels=tallies[0].voxels,
        seconds=time.perf_counter() - started,
        blocks=sum(tally.blocks for tally in tallies),
        blocks_skipped=sum(tally.blocks - tally.computed for tally in tallies),
        block=tallies[0].block,
        part=None if options.part is None else str(options.part),
        complete=complete,
        doubts=doubts,
    )


def with_doubts(report: Report) -> Report:
    """Return a job's report with the doubts collected since `run_job`, and keep those too."""
    if not isinstance(report, JobReport) or set(current_doubts()) <= set(report.doubts):
        return report
    if report.complete:
        _keep_doubts(OutputFolder.at(report.output))
    return replace(report, doubts=tuple(sorted({*report.doubts, *current_doubts()})))


def _keep_doubts(folder: OutputFolder) -> tuple[str, ...]:
    """Store the doubts that have been collected so far, and return them with those stored."""
    root = on_output(folder, lambda: read_root(folder))
    if root is None:
        return tuple(current_doubts())
    stored = on_output(folder, lambda: read_doubts(folder, root.attributes))
    new = set(current_doubts()).difference(stored)
    if new and root.attributes["complete"]:
        with suppress(OSError):  # a finished output may be read-only
            add_notes(folder, doubts=new)
    else:
        on_output(folder, lambda: [write_doubt(folder, doubt) for doubt in new])
    return tuple(sorted(new.union(stored)))


def lay_out(
    job: EstimatedJob, folder: OutputFolder, request: LayoutOptions, *, overwrite: bool
) -> tuple[OutputState, Sequence[Stage]]:
    """Return the state and the stages that `run_job` would begin with. Writes nothing."""
    output, _ = _open(job, folder, request, overwrite=overwrite)
    return output.stamp, output.stages


def _has_journal(folder: OutputFolder) -> bool:
    return holds_output(folder) and on_output(folder, lambda: folder.exists(SWAP_JOURNAL))


def _open(
    job: Job | EstimatedJob, folder: OutputFolder, request: LayoutOptions, *, overwrite: bool
) -> tuple[_Output, bool]:
    """Return the job laid out where it is to write, and whether it has begun there."""
    exists = holds_output(folder)
    target = replacement_of(folder) if exists else folder
    if exists and (begun := _begun(job, target, request, overwrite=overwrite)):
        return begun, True
    is_swapping = exists and _has_journal(folder)
    if exists and not (overwrite or is_swapping):
        return _Output.existing(job, folder, request), True
    if suffix := format_suffix(folder.name):
        raise InputError(
            f"The output {folder} is named like a {suffix} file, but this job writes a folder of "
            "OME-Zarr. End the name in .ome.zarr. `sepdask convert` makes an .ome.tif of that."
        )
    target.check_creatable()
    output = _Output.new(job.sketch() if isinstance(job, EstimatedJob) else job, target, request)
    if exists and not is_swapping:
        holds_output(target)  # which refuses anything else of that name
        on_output(folder, lambda: check_replaceable(folder, output.own_files))
    return output, False


def _begun(
    job: Job | EstimatedJob, folder: OutputFolder, request: LayoutOptions, *, overwrite: bool
) -> _Output | None:
    """Return the output in ``folder``, if an earlier run of this job began it."""
    if overwrite and request.ome_version is None:
        request = replace(request, ome_version=OME_05.ome_version)
    with suppress(OutputExistsError, OSError):  # keys to a store may be good for the output only
        if read_root(folder) is not None:
            return _Output.existing(job, folder, request)
    return None


def _refuse_other_tiling(folder: OutputFolder, stored: ShardLayout, request: LayoutOptions) -> None:
    if request.ome_version not in (None, version := stored.form.ome_version):
        raise OutputExistsError(
            f"{folder} is OME-Zarr {version}, which cannot change to {request.ome_version}. "
            "Leave ome_version out, or start again with --overwrite (overwrite=True)."
        )
    pairs = {"chunk": (stored.chunk, request.chunk), "shard": (stored.shard, request.shard)}
    for name, (before, now) in pairs.items():
        if now not in (None, before):
            raise OutputExistsError(
                f"{folder} was made with a {name} of {before}, which cannot change to {now}. "
                f"Leave {name} out, or start again with --overwrite (overwrite=True)."
            )


def _plan(output: _Output, request: LayoutOptions, options: RunOptions) -> Plan:
    capacity = planned_capacity(**options.cluster)
    if options.part is not None:  # blocks must be small enough to keep every part's cores busy
        capacity = replace(capacity, threads=capacity.threads * options.part.count)
    return make_plan(output.stages, request, capacity, timed=options.dry_run)


def _create(
    job: Job | EstimatedJob,
    output: _Output,
    destination: OutputFolder,
    request: LayoutOptions,
    options: RunOptions,
    cluster: Callable[[], Client],
) -> _Output:
    """Create the output. If another run gets there first, adopt its shards and estimates."""
    _plan(output, request, options)  # which refuses a budget that cannot work
    if is_elsewhere(**options.cluster):
        with place_probe(output.folder) as probe:
            check_workers(cluster(), [probe])
    if isinstance(job, EstimatedJob):
        output = _Output.new(job.settle(cluster), output.folder, request)
    with suppress(OSError):
        abandoned = replacement_of(destination)
        if not (
            output.folder == abandoned
            and _begun(job, abandoned, request, overwrite=options.overwrite)
        ):
            remove_output(abandoned)
    stamp = replace(output.stamp, notes={"doubts": current_doubts()})
    if create_output(output.folder, stamp, output.layout):
        return output
    return _Output.existing(job, output.folder, request)


def _finish(
    output: _Output, request: LayoutOptions, options: RunOptions, cluster: Callable[[], Client]
) -> list[_Tally]:
    stages = output.stages if options.part is None else output.stages[:1]
    plan = None if output.stamp.complete else _plan(output, request, options)
    tallies = []
    for stage in stages:
        shards = stage.record.shards
        wanted = (options.part or WHOLE).of(shards)
        if plan is None:  # nothing is left to do, so no budget or scheduler may be in the way
            given = stage.wanted_block(request.block)
            block = choose_block(stage.work, shards.space.cell, given, planned_capacity())
        else:
            block = plan.blocks[stage.name]
        tallies.append(_Tally(block, sum(1 for _ in shards_by_block(shards, block, wanted))))
        if plan is not None:
            _run_stage(stage, wanted, tallies[-1], output, cluster, options.progress)
    return tallies


def _discard_shards(output: _Output) -> None:
    """Mark every shard as unfinished, so that none is kept even if the input is put back."""
    folder = output.folder
    try:
        confirm_owner(folder, output.stamp)
    except JobError:  # the job failed before it had an output
        return
    root = read_root(folder)
    if root is None or root.attributes["complete"]:  # an earlier result, or another run's
        return
    for stage in reversed(output.stages):
        keys = map(stage.record.key, np.flatnonzero(stage.record.finished(folder)).tolist())
        list(folder.each(lambda key: on_output(folder, lambda: folder.delete(key)), keys))


def _complete(output: _Output) -> None:
    """Delete the files that killed runs left half written, and mark the output as finished."""
    folder, own = output.folder, output.own_files
    # Retried apart, or two runs would go on deleting each other's unfinished files.
    on_output(folder, lambda: folder.delete_all([key for key in folder.drafts() if key in own]))
    on_output(folder, lambda: mark_complete(folder, output.stamp, output.layout))


def _run_stage(
    stage: Stage,
    wanted: range,
    tally: _Tally,
    output: _Output,
    cluster: Callable[[], Client],
    show: bool,
) -> None:
    folder = output.folder

    def read_record() -> tuple[np.ndarray, int]:
        """Which shards are finished, and how many of those wanted are not."""
        done = on_output(folder, lambda: stage.record.finished(folder))
        return done, int(np.count_nonzero(~done[wanted.start : wanted.stop]))

    done, left = read_record()
    if not left:
        return
    blocks = unfinished_blocks(stage.record.shards, tally.block, wanted, done)
    outcomes = map_unordered(cluster(), run_block, blocks, stage, folder, output.stamp)
    unreadable: list[str] = []
    with (
        seeing_output(cluster(), folder),
        progress(stage.title or stage.name, left, show=show, unit="shards") as advance,
        closing(outcomes),
    ):
        for block, outcome in outcomes:
            tally.computed += bool(outcome.stored)
            tally.voxels += sum(block.shards[number].size for number in outcome.stored)
            unreadable = sorted({*unreadable, *outcome.unreadable})[: _MAX_CHUNKS_NAMED + 1]
            advance(len(block.shards) - len(outcome.unreadable))
    if left := read_record()[1]:
        raise JobError(_why_unfinished(folder, left, unreadable))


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
