"""What any output should hold, and the state of its metadata, from the output alone."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from sepdask.engine.record import RECORDS_GROUP, Record
from sepdask.errors import InputError
from sepdask.io.output import FORMAT_VERSION, mark_unfinished
from sepdask.io.output_arrays import group_metadata
from sepdask.io.output_copy import COPY_KEY, Documents, canonical, copied_documents
from sepdask.io.output_folder import OutputFolder
from sepdask.storage.retries import with_retries

_ROOT = "zarr.json"
# Runs that finish one output together each write these, and may differ in them.
_OF_THE_RUN = ("complete", "version", "libraries")


@dataclass(frozen=True)
class Inventory:
    """``attributes`` are the root's ``sepdask``, and ``records`` come after their sources.

    ``damaged`` gives the problem of each bad zarr.json. ``intact`` is their copy, if there is one.
    """

    attributes: dict[str, Any]
    finished: bool
    records: list[Record]
    damaged: dict[str, str]
    intact: Documents | None

    @property
    def repairable(self) -> bool:
        """The copy restores all other metadata, and a rerun makes a new copy."""
        return self.intact is not None or self.damaged.keys() <= {COPY_KEY}

    def reopen(self, folder: OutputFolder) -> None:
        """Mark the output as unfinished, and put back its damaged metadata."""
        for key, intact in sorted((self.intact or {}).items(), key=lambda item: len(item[0])):
            # The root comes first, as a rerun looks only at its mark.
            if key in self.damaged or key == _ROOT:
                document = copy.deepcopy(intact) if key in self.damaged else _read(folder, key)
                if own := _own(document):
                    own["complete"] = False
                folder.write_json(key, document)
        mark_unfinished(folder)


def take_inventory(folder: OutputFolder) -> Inventory | None:
    """None unless ``folder`` is the root of an output. Reads only metadata."""
    stored_copy = _read(folder, COPY_KEY)
    intact = copied_documents(stored_copy)
    root = _read(folder, _ROOT)
    attributes = _own(root if intact is None else intact.get(_ROOT))
    if not {"format_version", "job"} <= attributes.keys():
        return None
    if attributes["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} is an output in format {attributes['format_version']!r}, and this sepdask "
            f"reads format {FORMAT_VERSION}. Upgrade sepdask."
        )
    if intact is None:
        records, bad = _without_copy(folder)
        if stored_copy != group_metadata({}):  # as in outputs that were written with no copy
            bad.append(COPY_KEY)
        images = [root]
    else:
        parts = (key.split("/") for key, found in intact.items() if found["node_type"] == "array")
        stages = [path[1] for path in parts if path[0] == RECORDS_GROUP]
        records = [Record.from_metadata(folder, name, intact.get) for name in stages]
        stored = dict(zip(intact, folder.each(lambda key: _read(folder, key), intact), strict=True))
        bad = [key for key in intact if _lasting(stored[key]) != _lasting(intact[key])]
        images = [intact[k] if k in bad else stored[k] for k in intact if _own(intact[k])]
    damaged = {key: "damaged" if folder.exists(key) else "missing" for key in bad}
    finished = all(_own(image).get("complete") is True for image in images)
    return Inventory(attributes, finished, _sources_first(records), damaged, intact)


def _without_copy(folder: OutputFolder) -> tuple[list[Record], list[str]]:
    """The records that can be read, and the keys of metadata that is not of our making."""
    records, bad = [], []
    for stage in folder.folders(RECORDS_GROUP):
        key = f"{RECORDS_GROUP}/{stage}/zarr.json"
        if _is_group(_read(folder, key)):
            continue
        try:
            records.append(Record.from_metadata(folder, stage))
        except (InputError, OSError):
            bad += _unreadable_arrays(folder, key) or [key]
    for record in records:
        expected = {record.path: record.metadata()} | {a.path: a.metadata() for a in record.arrays}
        for node, document in expected.items():
            if canonical(_read(folder, f"{node}/zarr.json")) != canonical(document):
                bad.append(f"{node}/zarr.json")
        groups = {group for array in record.arrays for group in PurePosixPath(array.path).parents}
        keys = sorted(str(group / "zarr.json") for group in groups)
        bad += [key for key in keys if not _is_group(_read(folder, key))]
    recorded = {array.path for record in records for array in record.arrays}
    levels = {name for name in folder.folders("") if name[0].isdigit()} | {"0"}
    if not bad and not levels <= recorded:
        bad.append(f"{RECORDS_GROUP}/*/zarr.json")
    return records, bad


def _unreadable_arrays(folder: OutputFolder, record_key: str) -> list[str]:
    with suppress(TypeError, KeyError):
        keys = [f"{path}/zarr.json" for path in _read(folder, record_key)["attributes"]["arrays"]]
        return [key for key in keys if _read(folder, key) is None]
    return []


def _sources_first(records: list[Record]) -> list[Record]:
    # Each pyramid level is smaller than its source.
    return sorted(records, key=lambda r: (r.source is not None, -sum(r.shards.space.shape)))


def _read(folder: OutputFolder, key: str) -> Any:
    try:
        return with_retries(lambda: folder.read_json(key))
    except OSError as error:
        raise InputError(f"{folder}/{key} cannot be read: {error.strerror}.") from error


def _is_group(document: Any) -> bool:
    return isinstance(document, dict) and document.get("node_type") == "group"


def _own(document: Any) -> dict[str, Any]:
    with suppress(TypeError, KeyError):
        if isinstance(own := document["attributes"]["sepdask"], dict):
            return own
    return {}


def _lasting(document: Any) -> str:
    document = copy.deepcopy(document)
    for name in _OF_THE_RUN:
        _own(document).pop(name, None)
    return canonical(document)
