"""Whose an output is, and whether it is finished: the ``sepdask`` attributes of its groups."""

import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from sepdask._version import __version__
from sepdask.errors import InputError, JobError, OutputExistsError
from sepdask.io.output_arrays import Tiling, group_metadata
from sepdask.io.output_copy import COPY_KEY, copy_document
from sepdask.io.output_folder import OutputFolder
from sepdask.storage.retries import with_retries

FORMAT_VERSION = 1
VERSIONS = "chunk_versions"
_LIBRARIES = ("dask", "distributed", "numba", "numcodecs", "numpy", "zarr")
_OVERWRITE = "Choose another output, or replace this one with --overwrite (overwrite=True)."


@dataclass(frozen=True)
class Stamp:
    """What an output says of itself. ``job`` names everything that decides its values."""

    job: dict[str, Any]
    tiling: Tiling
    complete: bool


@dataclass(frozen=True)
class Layout:
    """Each group's attributes by path ("" is the root), and each array's zarr.json."""

    groups: Mapping[str, dict[str, Any]]
    arrays: Mapping[str, dict[str, Any]]


def holds_output(folder: OutputFolder) -> bool:
    """Whether an output is there. Anything else that is there is refused."""
    return _existing_attributes(folder) is not None


def _existing_attributes(folder: OutputFolder) -> dict[str, Any] | None:
    try:
        if with_retries(folder.is_vacant):
            return None
        attributes = with_retries(lambda: _own_attributes(folder))
    except OSError as error:
        raise InputError(f"The output {folder} cannot be read: {error}.") from error
    if attributes is None and folder.exists(COPY_KEY):
        raise OutputExistsError(
            f"{folder} looks like a sepdask output whose zarr.json is damaged. Run sepdask verify "
            "--repair on it, or choose another output."
        )
    if attributes is None:
        raise OutputExistsError(
            f"{folder} exists and is not a sepdask output, so it is never replaced, even with "
            "--overwrite. Choose another output, or remove it yourself."
        )
    return attributes


def find_resumable(folder: OutputFolder, job: dict[str, Any]) -> Stamp | None:
    """The stamp of this job's earlier output, or None if the place is free. Writes nothing."""
    attributes = _existing_attributes(folder)
    if attributes is None:
        return None
    stamp = _parse(attributes)
    if stamp is None:
        raise OutputExistsError(
            f"{folder} is an output in format {attributes['format_version']!r}, and is damaged "
            f"or from a newer sepdask; this one writes format {FORMAT_VERSION}. {_OVERWRITE}"
        )
    if differences := list(_differences(stamp.job, json.loads(json.dumps(job)))):
        raise OutputExistsError(
            f"{folder} is the output of another job: {'; '.join(differences)}. {_OVERWRITE}"
        )
    return stamp


def create_output(folder: OutputFolder, stamp: Stamp, layout: Layout, *, overwrite: bool) -> bool:
    """Make an unfinished output. False if another run has just made one there."""
    documents = _array_documents(layout) | _groups_with_copy(stamp, layout)

    def create() -> bool:
        replace = overwrite and (_own_attributes(folder) is not None or folder.is_half_made())
        return folder.create(documents, replace=replace)

    try:
        return with_retries(create)
    except OutputExistsError:
        raise
    except OSError as error:
        raise InputError(
            f"The output {folder} cannot be created: {error.strerror}. "
            "Choose a new folder in a place that you can write to."
        ) from error


def confirm_owner(folder: OutputFolder, stamp: Stamp) -> None:
    """Fail unless the output is still the one that ``stamp`` describes."""
    attributes = _own_attributes(folder)
    if attributes is None:
        raise JobError(
            f"The output {folder} was removed, or a worker cannot see it. "
            "Put it on a file system that every worker shares."
        )
    found = _parse(attributes)
    if not found or (found.job, found.tiling) != (json.loads(json.dumps(stamp.job)), stamp.tiling):
        raise JobError(f"Another job has taken the output {folder}. Give each job its own.")


def mark_complete(folder: OutputFolder, stamp: Stamp, layout: Layout) -> None:
    confirm_owner(folder, stamp)
    documents = _groups_with_copy(Stamp(stamp.job, stamp.tiling, True), layout)
    inner = [key for key in documents if key not in ("zarr.json", COPY_KEY)]
    list(folder.each(lambda key: folder.write_json(key, documents[key]), inner))
    for key in (COPY_KEY, "zarr.json"):  # the root last, as a rerun looks only at its mark
        folder.write_json(key, documents[key])


def mark_unfinished(folder: OutputFolder) -> None:
    """Call this before deleting entries of the record, so that a rerun looks at it."""
    labels = folder.read_json("labels/zarr.json") or {}
    names = labels.get("attributes", {}).get("ome", {}).get("labels", [])
    for key in map(_metadata_key, ["", *(f"labels/{name}" for name in names)]):
        document = folder.read_json(key) or {}
        if own := document.get("attributes", {}).get("sepdask"):
            own["complete"] = False
            folder.write_json(key, document)


def _array_documents(layout: Layout) -> dict[str, Any]:
    return {_metadata_key(path): document for path, document in layout.arrays.items()}


def _groups_with_copy(stamp: Stamp, layout: Layout) -> dict[str, Any]:
    groups = dict(_group_documents(stamp, layout))
    return groups | {COPY_KEY: copy_document(_array_documents(layout) | groups)}


def _group_documents(stamp: Stamp, layout: Layout) -> Iterator[tuple[str, dict[str, Any]]]:
    """The root comes last. Every image says if it is finished, as it can be opened alone."""
    for path in sorted(layout.groups, reverse=True):
        attributes = dict(layout.groups[path])
        own: dict[str, Any] = {"format_version": FORMAT_VERSION, "complete": stamp.complete}
        own |= attributes.get("sepdask", {})
        if not path:
            own |= {"chunk": stamp.tiling.chunk, "shard": stamp.tiling.shard}
            own |= {"job": stamp.job, "version": __version__, "libraries": _library_versions()}
        if not path or "multiscales" in attributes.get("ome", {}):
            attributes["sepdask"] = own
        yield _metadata_key(path), group_metadata(attributes)


@cache
def _library_versions() -> dict[str, str]:
    versions = {name: import_module(name).__version__ for name in _LIBRARIES}
    return {"python": platform.python_version()} | versions


def _metadata_key(path: str) -> str:
    return f"{path}/zarr.json".lstrip("/")


def _own_attributes(folder: OutputFolder) -> dict[str, Any] | None:
    """None unless the folder is the root of an output."""
    try:
        attributes = folder.read_json("zarr.json")["attributes"]["sepdask"]
        return attributes if {"format_version", "job"} <= attributes.keys() else None
    except (TypeError, KeyError, AttributeError):
        return None


def _parse(attributes: dict[str, Any]) -> Stamp | None:
    if attributes["format_version"] != FORMAT_VERSION:
        return None
    try:
        tiling = Tiling(tuple(attributes["chunk"]), tuple(attributes["shard"]))
        return Stamp(dict(attributes["job"]), tiling, attributes["complete"] is True)
    except (TypeError, KeyError, ValueError):
        return None


def _differences(old: dict[str, Any], new: dict[str, Any], within: str = "") -> Iterator[str]:
    for name in new | old:
        before, now = old.get(name), new.get(name)
        # Versions of chunks are known only where a run could look, and older runs did not.
        is_unknown = VERSIONS in f"{within}{name}".split() and None in (before, now)
        if before == now or is_unknown:
            continue
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now, f"{within}{name} ")
        else:
            yield f"its {within}{name} was {_brief(before)} and is now {_brief(now)}"


def _brief(value: Any) -> str:
    if value is None:
        return "not given"
    if isinstance(value, dict):
        return "given"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:30]}...{text[-47:]}"
