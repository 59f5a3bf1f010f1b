"""The ``sepdask`` attributes of an output: which job made it, and whether it is finished."""

import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from typing import Any

from sepdask._version import __version__
from sepdask.errors import InputError, JobError, OtherJobError, OutputExistsError
from sepdask.io.image.differences import differences
from sepdask.io.output.arrays import ShardLayout
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import FORMATS, Documents, Format, ome_attributes
from sepdask.io.output.metadata_copy import (
    COPY_GROUP,
    copied_documents,
    copy_document,
    with_additions,
)
from sepdask.io.output.notes import doubt_files, merged_notes
from sepdask.storage.retries import with_retries

FORMAT_VERSION = 1
SWAP_JOURNAL = ".sepdask-swap"
"""The file that an output has while its replacement is moved in."""
_LIBRARIES = ("dask", "distributed", "numba", "numcodecs", "numpy", "zarr")
_OVERWRITE = "Choose another output, or replace this one with --overwrite (overwrite=True)."


@dataclass(frozen=True)
class OutputState:
    """The state that an output's root records. ``job`` is the fingerprint of its job."""

    job: dict[str, Any]
    layout: ShardLayout
    complete: bool
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Root:
    """The format of an output, and the ``sepdask`` attributes of its root."""

    form: Format
    attributes: dict[str, Any]


@dataclass(frozen=True)
class OutputMetadata:
    """Each group's attributes by path ("" is the root), and the metadata files of the arrays."""

    groups: Mapping[str, dict[str, Any]]
    arrays: Documents


def holds_output(folder: OutputFolder) -> bool:
    """Whether an output is there. Anything else that is there is refused."""
    return _existing_root(folder) is not None


def _existing_root(folder: OutputFolder) -> Root | None:
    try:
        if with_retries(folder.is_vacant):
            return None
        root = with_retries(lambda: read_root(folder))
    except OSError as error:
        raise InputError(f"The output {folder} cannot be read: {error}.") from error
    if root is not None:
        return root
    for form in FORMATS.values():
        if folder.exists(form.key(COPY_GROUP)):
            raise OutputExistsError(
                f"{folder} looks like a sepdask output whose {form.key('')} is damaged. Run "
                "sepdask verify --repair on it, or choose another output."
            )
    raise OutputExistsError(
        f"{folder} exists and is not a sepdask output, so it is never replaced, even with "
        "--overwrite. Choose another output, or remove it yourself."
    )


def find_resumable(folder: OutputFolder, job: dict[str, Any]) -> OutputState | None:
    """Return the state of this job's earlier output, or None if there is none. Refuse another's."""
    root = _existing_root(folder)
    if root is None:
        return None
    if root.attributes.get("discarded"):
        raise OtherJobError(f"{folder} was being replaced or removed.", _OVERWRITE)
    state = _parse(root)
    if state is None:
        version = root.attributes["format_version"]
        raise OutputExistsError(
            f"{folder} is an output in format {version!r}, and is damaged "
            f"or from a newer sepdask; this one writes format {FORMAT_VERSION}. Run "
            "`sepdask verify --repair` on it, upgrade sepdask, or choose another output."
        )
    if found := differences(state.job, job, finished=state.complete):
        raise OtherJobError(
            f"{folder} is the output of another job: {'; '.join(found)}.", _OVERWRITE
        )
    return state


def create_output(folder: OutputFolder, state: OutputState, metadata: OutputMetadata) -> bool:
    """Make an unfinished output. Return False if another run has just made one there."""
    documents = metadata.arrays | _groups_with_copy(state, metadata)
    try:
        return with_retries(lambda: folder.create(documents))
    except OutputExistsError:
        raise
    except OSError as error:
        raise InputError(
            f"The output {folder} cannot be created: {error.strerror}. "
            "Choose a place that you can write to, and that has room."
        ) from error


def confirm_owner(folder: OutputFolder, state: OutputState) -> None:
    """Fail unless the output is still the one that ``state`` describes."""
    root = read_root(folder, state.layout.form)
    if root is None:
        raise JobError(
            f"The output {folder} was removed, or a worker cannot see it. "
            "Put it on a file system that every worker shares."
        )
    found = _parse(root)
    if not found or (found.job, found.layout) != (json.loads(json.dumps(state.job)), state.layout):
        raise JobError(f"Another job has taken the output {folder}. Give each job its own.")


def mark_complete(folder: OutputFolder, state: OutputState, metadata: OutputMetadata) -> None:
    """Mark the output as finished, keeping its notes and what other programs have added."""
    confirm_owner(folder, state)
    form, doubts = state.layout.form, doubt_files(folder)
    root = form.attributes(folder.read_json(form.key(""))).get("sepdask", {})
    notes = merged_notes(root, state.notes, {"doubts": doubts.values()})
    documents = _groups_with_copy(replace(state, complete=True, notes=notes), metadata)
    written = copied_documents(folder.read_json(form.key(COPY_GROUP)), form) or documents
    for key in documents.keys() & written.keys() - {form.key(COPY_GROUP)}:
        documents[key] = with_additions(documents[key], folder.read_json(key), written[key], form)
    # The root last, as a rerun looks only at its mark.
    last = [state.layout.form.key(path) for path in (COPY_GROUP, "")]
    inner = [key for key in documents if key not in last]

    def write(key: str) -> None:
        with_retries(lambda: folder.write_json(key, documents[key]))

    list(folder.each(write, inner))
    for key in last:
        write(key)
    folder.delete_all(list(doubts))


def mark_unfinished(folder: OutputFolder, form: Format, **marks: bool) -> None:
    """Mark the output and its label images as unfinished, so that a rerun reads the record."""
    labels = form.attributes(folder.read_json(form.key("labels")))
    names = ome_attributes(labels).get("labels", [])
    for path in ["", *(f"labels/{name}" for name in names)]:
        document = folder.read_json(form.key(path))
        own = form.attributes(document).get("sepdask")
        if own and not (path and "job" in own):  # a label image with a job is another output
            own |= {"complete": False, **marks}
            folder.write_json(form.key(path), document)


def mark_discarded(folder: OutputFolder) -> None:
    """Mark an output that is about to lose files, so that it is neither read nor resumed."""
    if root := read_root(folder):
        mark_unfinished(folder, root.form, discarded=True)


def _groups_with_copy(state: OutputState, metadata: OutputMetadata) -> Documents:
    form, groups = state.layout.form, dict(_group_documents(state, metadata))
    return groups | {form.key(COPY_GROUP): copy_document(metadata.arrays | groups, form)}


def _group_documents(
    state: OutputState, metadata: OutputMetadata
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each group's metadata, the root last. Every image group says if it is finished."""
    for path in sorted(metadata.groups, reverse=True):
        attributes = dict(metadata.groups[path])
        own: dict[str, Any] = {"format_version": FORMAT_VERSION, "complete": state.complete}
        own |= attributes.get("sepdask", {})
        if not path:
            own |= {"chunk": state.layout.chunk, "shard": state.layout.shard}
            own |= {"job": state.job, "version": __version__, "libraries": _library_versions()}
            own |= {"doubts": []} | merged_notes(state.notes)
        if not path or "multiscales" in attributes.get("ome", {}):
            attributes["sepdask"] = own
        yield from state.layout.form.group(path, attributes).items()


@cache
def _library_versions() -> dict[str, str]:
    versions = {name: import_module(name).__version__ for name in _LIBRARIES}
    return {"python": platform.python_version()} | versions


def read_root(folder: OutputFolder, likely: Format | None = None) -> Root | None:
    """Return an output's root, or None if it is not one. The ``likely`` format is tried first."""
    for form in sorted(FORMATS.values(), key=lambda form: form != likely):
        own = form.attributes(folder.read_json(form.key(""))).get("sepdask")
        if isinstance(own, dict) and {"format_version", "job"} <= own.keys():
            return Root(form, own)
    return None


def _parse(root: Root) -> OutputState | None:
    attributes = root.attributes
    if attributes["format_version"] != FORMAT_VERSION or attributes.get("discarded"):
        return None
    try:
        layout = ShardLayout(tuple(attributes["chunk"]), tuple(attributes["shard"]), root.form)
        return OutputState(
            dict(attributes["job"]),
            layout,
            attributes["complete"] is True,
            merged_notes(attributes),
        )
    except (TypeError, KeyError, ValueError):
        return None
