"""Where a job writes: its output, or the replacement of an earlier one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sepdask.engine.estimates import EstimatedJob
from sepdask.engine.job import Job, Stage
from sepdask.engine.planning.layout import LayoutOptions, choose_layout
from sepdask.engine.pyramid import building_in
from sepdask.engine.replacement import (
    check_replaceable,
    has_journal,
    replacement_of,
)
from sepdask.engine.worker import on_output
from sepdask.errors import InputError, JobError, OtherJobError, OutputExistsError, current_doubts
from sepdask.io.output.arrays import OutputArray, ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import OME_05
from sepdask.io.output.notes import add_notes, read_doubts, write_doubt
from sepdask.io.output.ownership import OwnFiles
from sepdask.io.output.record import RECORDS_GROUP
from sepdask.io.output.state import (
    OutputMetadata,
    OutputState,
    confirm_owner,
    find_resumable,
    holds_output,
    mark_complete,
    read_root,
)
from sepdask.storage.local import format_suffix


@dataclass(frozen=True)
class Target:
    """A job laid out in a folder, where it may not exist yet."""

    folder: OutputFolder
    state: OutputState
    stages: Sequence[Stage]
    groups: dict[str, dict[str, Any]]

    @classmethod
    def new(cls, job: Job, folder: OutputFolder, layout_options: LayoutOptions) -> "Target":
        state = OutputState(
            job.fingerprint, choose_layout(job.work, layout_options), complete=False
        )
        return cls._built(job, folder, state)

    @classmethod
    def existing(
        cls, job: Job | EstimatedJob, folder: OutputFolder, layout_options: LayoutOptions
    ) -> "Target":
        job = job.with_stored_estimates(folder) if isinstance(job, EstimatedJob) else job
        state = find_resumable(folder, job.fingerprint)
        if state is None:
            raise JobError(f"The output {folder} was removed just now. Run the job again.")
        _refuse_other_layout(folder, state.layout, layout_options)
        output = cls._built(job, folder, state)
        if state.complete:
            return output
        output.check_arrays()
        return replace(output, stages=[output._as_begun(stage) for stage in output.stages])

    def _as_begun(self, stage: Stage) -> Stage:
        """Return ``stage`` with the codecs that its arrays were created with."""
        folder, form = self.folder, self.state.layout.form
        keys = [form.key(array.path) for array in stage.arrays]
        stored = on_output(folder, lambda: list(folder.each(folder.read_json, keys)))
        return replace(stage, arrays=tuple(map(OutputArray.shuffled_as, stage.arrays, stored)))

    def check_arrays(self) -> None:
        """Refuse to resume an output that lacks an array which this job writes."""
        folder, keys = self.folder, list(self.metadata.arrays)
        found = on_output(folder, lambda: list(folder.each(folder.exists, keys)))
        if not all(found):
            raise OtherJobError(
                f"{folder} cannot be resumed, as {keys[found.index(False)]} is missing from it.",
                "It is damaged (run `sepdask verify --repair`), or another version of sepdask "
                "began it (start again with --overwrite, overwrite=True).",
            )

    @classmethod
    def _built(cls, job: Job, folder: OutputFolder, state: OutputState) -> "Target":
        with building_in(folder):
            stages, groups = job.build(state.layout)
        return cls(folder, state, [stage.with_file_buffer() for stage in stages], groups)

    @property
    def metadata(self) -> OutputMetadata:
        arrays = [array.documents() for stage in self.stages for array in stage.arrays]
        arrays += [stage.record.documents() for stage in self.stages]
        documents = {key: document for array in arrays for key, document in array.items()}
        return OutputMetadata(self.groups | {RECORDS_GROUP: {}}, documents)

    @property
    def own_files(self) -> OwnFiles:
        metadata, form = self.metadata, self.state.layout.form
        groups = [key for path in metadata.groups for key in form.group(path, {})]
        return OwnFiles([*metadata.arrays, *groups], [stage.record for stage in self.stages])


def open_target(
    job: Job | EstimatedJob, folder: OutputFolder, layout_options: LayoutOptions, *, overwrite: bool
) -> tuple[Target, bool]:
    """Return the job laid out where it is to write, and whether it has begun there."""
    exists = holds_output(folder)
    target = replacement_of(folder) if exists else folder
    if exists and (begun := begun_target(job, target, layout_options, overwrite=overwrite)):
        return begun, True
    is_swapping = exists and has_journal(folder)
    if exists and not (overwrite or is_swapping):
        return Target.existing(job, folder, layout_options), True
    if suffix := format_suffix(folder.name):
        raise InputError(
            f"The output {folder} is named like a {suffix} file, but this job writes a folder of "
            "OME-Zarr. End the name in .ome.zarr. `sepdask convert` makes an .ome.tif of that."
        )
    target.check_creatable()
    output = Target.new(
        job.for_planning() if isinstance(job, EstimatedJob) else job, target, layout_options
    )
    if exists and not is_swapping:
        holds_output(target)  # which refuses anything else of that name
        on_output(folder, lambda: check_replaceable(folder, output.own_files))
    return output, False


def begun_target(
    job: Job | EstimatedJob, folder: OutputFolder, layout_options: LayoutOptions, *, overwrite: bool
) -> Target | None:
    """Return the output in ``folder``, if an earlier run of this job began it."""
    if overwrite and layout_options.ome_version is None:
        layout_options = replace(layout_options, ome_version=OME_05.ome_version)
    with suppress(OutputExistsError, OSError):  # keys to a store may be good for the output only
        if read_root(folder) is not None and not folder.is_vacant():  # as a half-made one is
            return Target.existing(job, folder, layout_options)
    return None


def _refuse_other_layout(
    folder: OutputFolder, stored: ShardLayout, layout_options: LayoutOptions
) -> None:
    if layout_options.ome_version not in (None, version := stored.form.ome_version):
        raise OtherJobError(
            f"{folder} is OME-Zarr {version}, which cannot change to {layout_options.ome_version}.",
            "Leave ome_version out, or start again with --overwrite (overwrite=True).",
        )
    pairs = {
        "chunk": (stored.chunk, layout_options.chunk),
        "shard": (stored.shard, layout_options.shard),
    }
    for name, (before, now) in pairs.items():
        if now not in (None, before):
            raise OtherJobError(
                f"{folder} was made with a {name} of {before}, which cannot change to {now}.",
                f"Leave {name} out, or start again with --overwrite (overwrite=True).",
            )


def discard_shards(output: Target) -> None:
    """Mark every shard as unfinished, so that none is kept even if the input is put back."""
    folder = output.folder
    try:
        confirm_owner(folder, output.state)
    except JobError:  # the job failed before it had an output
        return
    root = read_root(folder)
    if root is None or root.attributes["complete"]:  # an earlier result, or another run's
        return
    for stage in reversed(output.stages):
        keys = map(stage.record.key, np.flatnonzero(stage.record.finished(folder)).tolist())
        list(folder.each(lambda key: on_output(folder, lambda: folder.delete(key)), keys))


def drop_lost_shards(output: Target, stage: Stage) -> None:
    """Mark the shards of ``stage`` whose files have gone as unfinished."""
    folder, record = output.folder, stage.record

    def check(number: int) -> None:
        entry = record.entry(folder, number)
        stored = zip(record.arrays, entry or (), strict=False)
        if not entry or any(size and not folder.exists(a.key(number)) for a, (size, _) in stored):
            folder.delete(record.key(number))

    on_output(
        folder, lambda: list(folder.each(check, [n for n, ok in record.listed(folder) if ok]))
    )


def complete_target(output: Target) -> None:
    """Delete the files that killed runs left half written, and mark the output as finished."""
    folder, own = output.folder, output.own_files
    # Retried apart, or two runs would go on deleting each other's unfinished files.
    on_output(folder, lambda: folder.delete_all([key for key in folder.drafts() if key in own]))
    on_output(folder, lambda: mark_complete(folder, output.state, output.metadata))


def keep_doubts(folder: OutputFolder) -> tuple[str, ...]:
    """Store the doubts that have been collected so far, and return them with those stored."""
    root = on_output(folder, lambda: read_root(folder))
    if root is None:
        return tuple(current_doubts())
    stored = on_output(folder, lambda: read_doubts(folder))
    new = set(current_doubts()).difference(stored)
    if new and root.attributes["complete"]:
        with suppress(OSError):  # a finished output may be read-only
            add_notes(folder, doubts=new)
    else:
        for doubt in new:
            on_output(folder, partial(write_doubt, folder, doubt))
    return tuple(sorted(new.union(stored)))
