"""What a worker does with one block."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sepdask.cluster.dask_internals import stop_if_cancelled
from sepdask.engine.job import Block, Stage
from sepdask.errors import JobError, SepdaskError, UnreachableError, UnreadableError, collect_doubts
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import attributes_at
from sepdask.io.output.notes import write_doubt
from sepdask.io.output.record import Record
from sepdask.io.output.state import OutputState, confirm_owner
from sepdask.io.sharding import crc32
from sepdask.kernels.buffers import Buffers
from sepdask.storage.retries import with_retries

Result = TypeVar("Result")


@dataclass
class BlockResult:
    """The shards that a task stored, and why it could not read the input of others."""

    stored: list[int] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def run_block(
    block: Block, stage: Stage, folder: OutputFolder, state: OutputState, buffers: Buffers
) -> BlockResult:
    """Compute and store those of a block's shards that are unfinished and have readable input."""
    outcome = BlockResult()
    # Another run may have stored some since this one read the record.
    look_up = partial(stage.record.entry, folder)
    entries = on_output(folder, lambda: list(folder.each(look_up, block.shards)))
    todo = [n for n, entry in zip(block.shards, entries, strict=True) if entry is None]

    def attempt(numbers: list[int]) -> None:
        try:
            part = Block(block.frame, {n: block.shards[n] for n in numbers})
            _compute_and_store(part, stage, folder, state, outcome.stored)
        except UnreachableError as error:
            raise JobError(f"{error} What was finished is kept: run the job again.") from None
        except UnreadableError as error:
            if len(numbers) == 1:
                outcome.unreadable.append(str(error))
                return
        else:
            return
        # Halving finds the shards that need the chunk, in few reads of the others.
        left = [n for n in numbers if n not in outcome.stored]
        for half in filter(None, (left[: len(left) // 2], left[len(left) // 2 :])):
            attempt(half)

    if todo:
        with buffers.reusing():
            attempt(todo)
    return outcome


def on_output(folder: OutputFolder, action: Callable[[], Result]) -> Result:
    """Return ``action()``, retried after transient errors. Another OSError becomes a JobError."""
    try:
        return with_retries(action)
    except SepdaskError:
        raise
    except OSError as error:
        raise JobError(
            f"The storage of {folder} failed: {error}. What was finished is kept: "
            "put that right and run the job again."
        ) from error


def checked_file(
    folder: OutputFolder,
    record: Record,
    which: int,
    number: int,
    entry: list[tuple[int, int]] | None,
) -> bytes:
    """Return a shard of an earlier stage, checked against its ``entry``. All zeros is empty."""
    key = record.arrays[which].key(number)
    stored = on_output(folder, lambda: folder.read(key)) or b""
    if entry is None or entry[which] != (len(stored), crc32(stored)):
        raise JobError(
            f"{folder}/{record.key(number) if entry is None else key} is missing or damaged, so "
            f"nothing can be made from it. Run `sepdask verify --repair {folder}`, and then this "
            "job again."
        )
    return stored


def _compute_and_store(
    block: Block, stage: Stage, folder: OutputFolder, state: OutputState, stored: list[int]
) -> None:
    """Store each shard while the next is computed, and add its number to ``stored``."""

    def commit(number: int, encoded: list[list[bytes]]) -> None:
        # A task can outlive its run, and must not write into the output that replaced its own.
        confirm_owner(folder, state)
        # Before the shard, which no later run computes again.
        for doubt in set(doubts) - kept:
            write_doubt(folder, doubt)
            kept.add(doubt)
        stage.record.commit(folder, number, encoded)
        stored.append(number)

    stop_if_cancelled()
    kept: set[str] = set()
    last = next(reversed(block.shards))
    with collect_doubts() as doubts, ThreadPoolExecutor(1) as writer:
        results = stage.compute(block)
        storing = None
        for number in block.shards:
            try:
                values = next(results)
            finally:
                if storing is not None:
                    storing.result()
            stop_if_cancelled()
            encoded = [a.encode(number, v) for a, v in zip(stage.arrays, values, strict=True)]
            if number == last:  # so a block of one shard starts no thread
                on_output(folder, partial(commit, number, encoded))
            else:
                storing = writer.submit(on_output, folder, partial(commit, number, encoded))
            del values, encoded  # or they would be held while the next shard is computed


def own_attributes(output: Path | str) -> dict[str, Any]:
    """Return the ``sepdask`` attributes of an output's root, whether or not it is finished."""
    folder = OutputFolder.at(output)
    return on_output(folder, lambda: attributes_at("", folder.read_json))["sepdask"]
