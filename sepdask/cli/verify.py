"""The ``verify`` command."""

from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import sepdask as sd
from sepdask.cli.options import Json, Memory, Scheduler, Workers
from sepdask.cli.results import show
from sepdask.display import printable

if TYPE_CHECKING:
    from sepdask.jobs.inspect.verify import Verification

_MAX_SHOWN = 20


def verify(
    out: Annotated[str, Argument(metavar="OUT.ome.zarr", help="An output of sepdask.")],
    repair: Annotated[
        bool, Option("--repair", help="Mark what is damaged, so that a rerun makes only that.")
    ] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    memory: Memory = None,
    as_json: Json = False,
) -> None:
    """Check that an output is finished, and that every file matches its checksum."""
    found = sd.verify(
        out, repair=repair, workers=workers, scheduler=scheduler, memory=memory, progress=True
    )
    show({"ok": found.ok} | asdict(found), map(printable, _verdict(found)), as_json=as_json)
    if not found.ok:
        raise Exit(1)


def _verdict(found: "Verification") -> list[str]:
    if found.ok:
        return [f"{found.output} is finished and whole: {found.shards:,} shards were checked."]
    lines = []
    if not found.finished:
        lines.append(
            f"{found.output} is NOT FINISHED: {found.shards_pending:,} of {found.shards:,} shards "
            "are still to be made."
        )
    if not found.files_damaged:
        return [*lines, "What is there is whole. Run its job again to finish it."]
    lines.append(f"{found.output} is DAMAGED:")
    lines += [f"  {key}: {problem}" for key, problem in islice(found.damage.items(), _MAX_SHOWN)]
    if found.files_damaged > _MAX_SHOWN:
        lines.append(f"  and {found.files_damaged - _MAX_SHOWN:,} more files")
    if not found.repairable:
        remedy = (
            "It cannot be repaired, as its metadata has no intact copy. "
            "Restore those files, or run its job again with --overwrite."
        )
    elif found.repaired:
        remedy = (
            "It is now marked as unfinished. Run its job again, without --overwrite, to finish "
            f"it (shards to make again: {found.shards_dropped:,})."
        )
    else:
        remedy = "To mend it, verify it with --repair, and then run its job again."
    return [*lines, remedy]
