"""Check shards against their record, and mark damaged ones as unfinished."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from distributed import Client

from sepdask.cluster.executor import map_unordered
from sepdask.errors import JobError
from sepdask.geometry import Region
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.record import RECORDS_GROUP, Record
from sepdask.io.readers.files import cells_in
from sepdask.io.sharding import crc32
from sepdask.storage.retries import with_retries
from sepdask.storage.stores import is_refusal

_TASK_BYTES = 256 * 2**20
_TASK_SHARDS = 256


@dataclass(frozen=True)
class Damage:
    """The ``problem`` of the file at ``key``, which belongs to the shard ``number``."""

    number: int
    key: str
    problem: str


def audit(
    client: Client,
    folder: OutputFolder,
    record: Record,
    numbers: Sequence[int],
    advance: Callable[[int], None],
) -> Iterator[Damage]:
    """Yield each bad file among the shards ``numbers`` of a stage, in no particular order."""
    step = min(max(_TASK_BYTES // _shard_bytes(record), 1), _TASK_SHARDS)
    batches = (numbers[start : start + step] for start in range(0, len(numbers), step))
    for batch, found in map_unordered(client, _check_shards, batches, folder, record):
        yield from found
        advance(len(batch))


def _check_shards(numbers: Sequence[int], folder: OutputFolder, record: Record) -> list[Damage]:
    # To a worker that cannot see the output, every shard would seem lost.
    if not any(folder.exists(key) for key in (record.form.key(""), RECORDS_GROUP)):
        raise JobError(
            f"The output {folder} was removed, or a worker cannot see it. "
            "Verify it on machines that share its file system."
        )

    def check(number: int) -> list[Damage]:
        problems = _check_shard(folder, record, number)
        return [Damage(number, key, problem) for key, problem in problems if problem]

    checked = folder.each(check, numbers, lambda _: _shard_bytes(record))
    return [damage for found in checked for damage in found]


def _shard_bytes(record: Record) -> int:
    voxels = math.prod(record.shards.space.cell)
    return voxels * max(sum(a.n_channels * a.dtype.itemsize for a in record.arrays), 1)


def _check_shard(
    folder: OutputFolder, record: Record, number: int
) -> Iterator[tuple[str, str | None]]:
    key = record.key(number)
    try:
        entry = with_retries(lambda: record.entry(folder, number))
    except OSError as error:
        _fail_if_store_is_down(folder, error)
        yield key, f"unreadable ({error.strerror})"
        return
    if entry is None:
        yield key, "damaged" if folder.exists(key) else "missing"
        return
    for array, (size, crc) in zip(record.arrays, entry, strict=True):
        yield array.key(number), _file_problem(folder, array.key(number), size, crc)


def _file_problem(folder: OutputFolder, key: str, size: int, crc: int) -> str | None:
    def measure() -> tuple[int, int]:
        found_size = found_crc = 0
        for piece in folder.read_pieces(key):
            found_size, found_crc = found_size + len(piece), crc32(piece, found_crc)
        return found_size, found_crc

    try:
        found_size, found_crc = with_retries(measure)
    except (FileNotFoundError, NotADirectoryError):
        return "missing" if size else None
    except OSError as error:
        _fail_if_store_is_down(folder, error)
        return f"unreadable ({error.strerror})"
    if not size:
        return "present, but the record says that there is no file"
    if found_size != size:
        return f"{found_size:,} bytes, but {size:,} were written"
    return None if found_crc == crc else "does not match its checksum"


def _fail_if_store_is_down(folder: OutputFolder, error: OSError) -> None:
    """Fail if the store did not answer, as a repair would otherwise drop a good shard."""
    if not is_refusal(error):
        raise JobError(f"The storage of {folder} failed: {error.strerror}. Verify it again.")


def drop_entries(
    folder: OutputFolder, records: Sequence[Record], damaged: Mapping[str, set[int]]
) -> int:
    """Mark the ``damaged`` shards, and all made from them, as unfinished. Return their number."""
    stale = {record.stage: set(damaged[record.stage]) for record in records}
    by_name = {record.stage: record for record in records}
    for record in records:
        if record.source is not None:
            for number in stale[record.source]:
                stale[record.stage].update(_made_from(by_name[record.source], number, record))
    # Sources last: if this is killed, the damage is still there to lead to what was made from it.
    for record in reversed(records):
        list(folder.each(folder.delete, map(record.key, sorted(stale[record.stage]))))
    return sum(map(len, stale.values()))


def _made_from(source: Record, number: int, level: Record) -> list[int]:
    frame, region = source.shards.locate(number)
    factors = level.factors or (1,) * len(region.start)
    shrunk = Region(
        tuple(start // factor for start, factor in zip(region.start, factors, strict=True)),
        tuple(-(-stop // factor) for stop, factor in zip(region.stop, factors, strict=True)),
    )
    return [level.shards.number(frame, i) for i in cells_in(shrunk, level.shards.space.cell)]
