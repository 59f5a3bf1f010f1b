"""Running a job's stages block by block, into an output that can be resumed."""

import itertools
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.cluster import Capacity, capacity, map_unordered
from sepdask.engine.progress import progress
from sepdask.engine.record import RECORDS_GROUP
from sepdask.engine.shapes import Request, choose_block, choose_tiling
from sepdask.engine.stages import Block, Job, Stage
from sepdask.errors import JobError, OutputExistsError, StoppedError
from sepdask.geometry import Grid, Shape
from sepdask.io.dependencies import stored_behind
from sepdask.io.output import (
    Layout,
    Stamp,
    confirm_owner,
    create_output,
    find_resumable,
    mark_complete,
)
from sepdask.io.output_arrays import ShardGrid, Tiling
from sepdask.io.output_folder import OutputFolder
from sepdask.io.source import Source


@dataclass(frozen=True)
class JobReport:
    """What one run did.

    ``voxels`` counts those computed in this run, and ``seconds`` includes starting a cluster.
    Of the ``blocks``, each of shape ``block``, an earlier run had finished ``blocks_skipped``.
    """

    output: Path
    voxels: int
    seconds: float
    blocks: int
    blocks_skipped: int
    block: Shape

    @property
    def voxels_per_second(self) -> float:
        return self.voxels / self.seconds


@dataclass(frozen=True)
class _Tally:
    block: Shape
    blocks: int
    computed: int = 0
    voxels: int = 0


def input_fingerprint(source: Source, role: str, folder: OutputFolder) -> dict[str, Any]:
    """The fingerprint of an input, which is refused if the output could harm it."""
    behind = stored_behind(source)
    for stored in (source.stored, *behind):
        if stored.location is not None:
            folder.refuse_overlap(role, stored.location)
    # Dask names an array after the path that it came from, not after what is there now.
    files = {stored.name: stored.pixels.fingerprint() for stored in behind}
    return source.fingerprint() | ({"files": files} if files else {})


def run_job(
    job: Job,
    folder: OutputFolder,
    request: Request,
    cluster: AbstractContextManager[Client],
    *,
    overwrite: bool,
    show_progress: bool,
) -> JobReport:
    """Create or resume the output, and finish it. ``cluster`` is entered only if there is work."""
    started = time.perf_counter()
    earlier = find_resumable(folder, job.fingerprint, overwrite=overwrite)
    if earlier is not None:
        _refuse_other_tiling(folder, earlier.tiling, request)
    stamp = earlier or Stamp(job.fingerprint, choose_tiling(job.work, request), complete=False)
    stages, groups = job.build(stamp.tiling)
    if stamp.complete:
        tallies = [_plan(stage, request, Capacity(threads=1, task_memory=0)) for stage in stages]
    else:
        layout = _layout(stages, groups)
        with _stoppable(folder), cluster as client:
            if earlier is None:
                create_output(folder, stamp, layout, overwrite=overwrite)
            tallies = [
                _run_stage(client, stage, folder, stamp, request, show_progress) for stage in stages
            ]
            with _writing(folder):
                mark_complete(folder, stamp, layout)
    return JobReport(
        output=folder.path,
        voxels=tallies[0].voxels,
        seconds=time.perf_counter() - started,
        blocks=sum(tally.blocks for tally in tallies),
        blocks_skipped=sum(tally.blocks - tally.computed for tally in tallies),
        block=tallies[0].block,
    )


def _refuse_other_tiling(folder: OutputFolder, stored: Tiling, request: Request) -> None:
    pairs = {"chunk": (stored.chunk, request.chunk), "shard": (stored.shard, request.shard)}
    for name, (before, now) in pairs.items():
        if now not in (None, before):
            raise OutputExistsError(
                f"{folder} was made with a {name} of {before}, which cannot change to {now}. "
                f"Leave {name} out, or start again with --overwrite (overwrite=True)."
            )


def _layout(stages: Sequence[Stage], groups: dict[str, dict[str, Any]]) -> Layout:
    arrays = {array.path: array.metadata() for stage in stages for array in stage.arrays}
    records = {stage.record.path: stage.record.metadata() for stage in stages}
    return Layout(groups | {RECORDS_GROUP: {}}, arrays | records)


def _plan(stage: Stage, request: Request, cluster: Capacity) -> _Tally:
    shards = stage.record.shards
    block = choose_block(stage.work, shards.space.cell, request.block, cluster)
    return _Tally(block, shards.n_frames * len(Grid(shards.space.shape, block)))


def _run_stage(
    client: Client, stage: Stage, folder: OutputFolder, stamp: Stamp, request: Request, show: bool
) -> _Tally:
    plan = _plan(stage, request, capacity(client))
    done = stage.record.finished(folder)
    blocks = _unfinished_blocks(stage.record.shards, plan.block, done)
    computed = voxels = 0
    with progress(stage.name, int(np.count_nonzero(~done)), show=show) as advance:
        for block, _ in map_unordered(client, _run_block, blocks, stage, folder, stamp):
            computed += 1
            voxels += block.voxels
            advance(len(block.shards))
    if missing := np.count_nonzero(~stage.record.finished(folder)):
        raise JobError(
            f"The workers finished, but {missing} shards are not recorded in {folder}. "
            "Check that all machines share that folder, and run the job again."
        )
    return _Tally(plan.block, plan.blocks, computed, voxels)


def _unfinished_blocks(shards: ShardGrid, block: Shape, done: np.ndarray) -> Iterator[Block]:
    in_shards = tuple(b // s for b, s in zip(block, shards.space.cell, strict=True))
    for frame in range(shards.n_frames):
        for box in Grid(shards.space.counts, in_shards):
            indices = itertools.product(*map(range, box.start, box.stop))
            numbers = (shards.number(frame, index) for index in indices)
            if todo := {n: shards.locate(n)[1] for n in numbers if not done[n]}:
                yield Block(frame, todo)


def _run_block(block: Block, stage: Stage, folder: OutputFolder, stamp: Stamp) -> None:
    """Each shard is stored while the next is computed, as syncing it mostly waits."""

    def store(number: int, encoded: list[list[bytes]]) -> None:
        with _writing(folder):
            # A task can outlive its run, and must not write into the output that replaced its own.
            confirm_owner(folder, stamp)
            stage.record.commit(folder, number, encoded)

    results = stage.compute(block)
    with ThreadPoolExecutor(1) as writer:
        storing = writer.submit(lambda: None)
        for number in block.shards:
            values = next(results)
            storing.result()
            encoded = [a.encode(number, v) for a, v in zip(stage.arrays, values, strict=True)]
            storing = writer.submit(store, number, encoded)
            del values, encoded  # or they would be held while the next shard is computed
        storing.result()


@contextmanager
def _writing(folder: OutputFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(
            f"Writing to {folder} failed: {error}. What was finished is kept: "
            "put that right and run the job again."
        ) from error


@contextmanager
def _stoppable(folder: OutputFolder) -> Iterator[None]:
    """Turn Ctrl-C, and a SIGTERM that the program does not handle itself, into StoppedError."""
    take_over = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if take_over:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError(
            f"Stopped before {folder} was finished. Run the same job again, "
            "without --overwrite, to resume it."
        ) from None
    finally:
        if take_over:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
