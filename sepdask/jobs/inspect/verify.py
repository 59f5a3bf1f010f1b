"""Check every file of an output against its checksum, and repair a damaged output."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from sepdask.cluster.connect import check_cluster, seeing_output
from sepdask.cluster.progress import progress as progress_bar
from sepdask.engine.replacement import refuse_swapping
from sepdask.engine.worker import on_output
from sepdask.errors import InputError, JobError, MissingInputError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import FORMATS
from sepdask.io.output.inventory import Inventory, take_inventory
from sepdask.io.output.record import RECORDS_GROUP, Record
from sepdask.jobs.inspect.audit import Damage, audit, drop_entries
from sepdask.jobs.inspect.spec import Verify

_MAX_LISTED = 1000


@dataclass(frozen=True)
class Verification:
    """What `verify` found, before any repair.

    ``finished`` says whether ``output`` is marked so, and ``repairable`` whether its metadata can
    be restored. Of the ``shards`` of all stages, an unfinished output has yet to make
    ``shards_pending``. ``damage`` gives the problem of the first 1,000 of the ``files_damaged``,
    by their paths in the output. If it was ``repaired``, a rerun makes ``shards_dropped`` again.
    """

    output: Path | str
    finished: bool
    shards: int
    shards_pending: int
    files_damaged: int
    damage: dict[str, str]
    repairable: bool
    repaired: bool
    shards_dropped: int

    @property
    def ok(self) -> bool:
        """Whether the output is finished and whole."""
        return self.finished and not self.files_damaged

    def __bool__(self) -> bool:
        return self.ok


def run(spec: Verify) -> Verification:
    """Check every file of the output against its record, and repair it if asked."""
    check_cluster(**spec.cluster)
    folder = OutputFolder.at(spec.out)
    refuse_swapping(folder)
    inventory = take_inventory(folder)
    if inventory is None:
        raise _not_an_output(folder)
    damage = dict(inventory.damaged)
    files = len(damage)
    # Only shards with an entry are visited, so that the cost is that of the files that exist.
    listed = {record.stage: _recorded_shards(folder, record) for record in inventory.records}
    damaged: dict[str, set[int]] = {stage: set() for stage in listed}
    shards = sum(len(record.shards) for record in inventory.records)
    recorded = sum(map(len, listed.values()))
    with (
        spec.connect() as cluster,
        seeing_output(cluster, folder),
        progress_bar("verify", recorded, show=spec.progress, unit="shards") as advance,
    ):
        for record in inventory.records:
            numbers = listed[record.stage]
            lost = _lost_entries(record, numbers) if inventory.finished else ()
            for found in chain(audit(cluster, folder, record, numbers, advance), lost):
                files += 1
                damaged[record.stage].add(found.number)
                if len(damage) < _MAX_LISTED:
                    damage[found.key] = found.problem
    repairing = spec.repair and files > 0 and inventory.repairable
    return Verification(
        output=folder.location,
        finished=inventory.finished,
        shards=shards,
        shards_pending=0 if inventory.finished else shards - recorded,
        files_damaged=files,
        damage=dict(sorted(damage.items())),
        repairable=inventory.repairable,
        repaired=repairing,
        shards_dropped=_repair(folder, inventory, damaged) if repairing else 0,
    )


def _recorded_shards(folder: OutputFolder, record: Record) -> list[int]:
    return on_output(folder, lambda: sorted(number for number, _ in record.listed(folder)))


def _lost_entries(record: Record, present: list[int]) -> Iterator[Damage]:
    for before, after in pairwise([-1, *present, len(record.shards)]):
        yield from (Damage(n, record.key(n), "missing") for n in range(before + 1, after))


def _repair(folder: OutputFolder, inventory: Inventory, damaged: dict[str, set[int]]) -> int:
    try:
        now = take_inventory(folder)
        if now is None or now.attributes["job"] != inventory.attributes["job"]:
            raise JobError(f"{folder} was replaced while it was verified. Verify it again.")
        now.reopen(folder)
        return drop_entries(folder, inventory.records, damaged)
    except OSError as error:
        raise JobError(
            f"Repairing {folder} failed: {error}. Put that right and repair it again."
        ) from error


def _not_an_output(folder: OutputFolder) -> InputError:
    if not folder.exists(""):
        return MissingInputError(f"{folder} does not exist.")
    for form in FORMATS.values():
        if folder.exists(f"{RECORDS_GROUP}/{form.group_file}"):
            return InputError(
                f"{folder}/{form.key('')} is missing or damaged, and has no intact copy, so this "
                "cannot be verified or repaired. Restore that file, or run the job again into a "
                "new output."
            )
    return InputError(
        f"{folder} is not a sepdask output. Give the folder that was the job's --out (out=)."
    )
