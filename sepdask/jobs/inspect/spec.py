"""The declarations of `verify` and `write_report`."""

from dataclasses import KW_ONLY, asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from sepdask.errors import counted
from sepdask.jobs.declaration.base import JobSpec, Summary, declare
from sepdask.jobs.declaration.groups import ClusterOptions, InputOptions
from sepdask.jobs.declaration.parameters import Option
from sepdask.jobs.declaration.types import (
    ImageInputs,
    Masks,
    Offsets,
    Seed,
    StrPath,
    TraceUnits,
    Zero,
)

if TYPE_CHECKING:
    from sepdask.jobs.inspect.verify import Verification

_MAX_SHOWN = 20


class Verify(JobSpec["Verification"], ClusterOptions):
    """Check that an output is finished, and that every file matches its checksum.

    Neither the model nor the input is needed. The result is true only if both hold.
    """

    out: Annotated[StrPath, Option("OUT.ome.zarr", place="input")]
    """An output of sepdask."""
    _: KW_ONLY
    repair: bool = False
    """Mark what is damaged as unfinished, so that running its job again makes only that."""

    def execute(self) -> "Verification":
        from sepdask.jobs.inspect.verify import run

        return run(self)

    def summarise(self, result: "Verification") -> Summary:
        return Summary({"ok": result.ok} | asdict(result), _verdict(result), result.ok)


class WriteReport(JobSpec[Path], InputOptions, ClusterOptions):
    """Describe a model or a job's output in one self-contained HTML file.

    With labels, a model's classifier is refitted on spatial folds, so that no score comes from
    labels that it has seen.
    """

    subject: Annotated[Any, Option("MODEL|OUTPUT", place="input")]
    """A model or an output. In Python, also what a job returned."""
    out: Annotated[StrPath, Option("FILE.html", place="output")]
    """The report to write. An earlier report there is replaced, and no other kind of file."""
    _: KW_ONLY
    images: Annotated[Any, Option("PATH", place="input", is_repeated=True, flag="--image")] = None
    """A model's labelled images; or an output's image, if that is not the file that it names."""
    labels: ImageInputs = None
    """The labels of each image, which add scores and overlays to a model's report."""
    masks: Masks = None
    """For each image, use its labels only where this is not zero."""
    zero: Zero = None
    """What 0 means in the labels, as for train."""
    offsets: Offsets = None
    """Where each crop of labels begins, as for train."""
    trace_units: TraceUnits = None
    """The units of SWC traces."""
    held_out: bool = False
    """The model was not trained on these labels, so score it on them as it is."""
    run: Annotated[StrPath | None, Option("FILE.json", place="input")] = None
    """A file that holds what the output's job printed with --json, for its throughput."""
    seed: Seed = 0
    """The seed of every random choice."""

    def execute(self) -> Path:
        from sepdask.jobs.inspect.write_report import run

        return run(self)

    def summarise(self, result: Path) -> Summary:
        return Summary({"report": result}, [f"Wrote {result}"])


verify = declare(Verify, "verify")
write_report = declare(WriteReport, "write_report", command="report")


def _verdict(found: "Verification") -> list[str]:
    if found.ok:
        return [f"{found.output} is finished and whole: checked {counted(found.shards, 'shard')}."]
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
            "Restore those files, or run its job again into a new output."
        )
    elif found.repaired:
        remedy = (
            "It is now marked as unfinished. Run its job again, without --overwrite, to finish "
            f"it (shards to make again: {found.shards_dropped:,})."
        )
    else:
        remedy = "To mend it, verify it with --repair, and then run its job again."
    return [*lines, remedy]
