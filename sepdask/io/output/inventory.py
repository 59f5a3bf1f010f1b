"""List an output's stages and find its damaged metadata, without its job or input."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from sepdask.errors import InputError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import FORMATS, Documents, Format
from sepdask.io.output.metadata_copy import COPY_GROUP, canonical, copied_documents, with_additions
from sepdask.io.output.notes import NOTES
from sepdask.io.output.record import RECORDS_GROUP, Record
from sepdask.io.output.state import FORMAT_VERSION, mark_unfinished
from sepdask.storage.retries import with_retries

# Attributes that may differ from the copy without being damaged.
_CHANGING = ("complete", "version", "libraries", "discarded", *NOTES)


@dataclass(frozen=True)
class Inventory:
    """What an output's metadata says.

    ``attributes`` are the root's ``sepdask``, and ``records`` come after their sources.
    ``damaged`` gives the problem of each bad metadata file. ``intact`` is their copy, if any.
    """

    form: Format
    attributes: dict[str, Any]
    finished: bool
    records: list[Record]
    damaged: dict[str, str]
    intact: Documents | None

    @property
    def repairable(self) -> bool:
        """Whether the copy of the metadata is intact, or is all that is damaged."""
        return self.intact is not None or self.damaged.keys() <= {self.form.key(COPY_GROUP)}

    def reopen(self, folder: OutputFolder) -> None:
        """Mark the output as unfinished, and put back its damaged metadata."""
        root, documents = self.form.key(""), self.intact or {}
        for key, intact in sorted(documents.items(), key=lambda d: (d[0] != root, len(d[0]))):
            # The root comes first, as a rerun looks only at its mark.
            if key in self.damaged or key == root:
                document = stored = _read(folder, key)
                if key in self.damaged:
                    document = with_additions(copy.deepcopy(intact), stored, intact, self.form)
                if own := _own(document, self.form):
                    own["complete"] = False
                folder.write_json(key, document)
        mark_unfinished(folder, self.form)


def take_inventory(folder: OutputFolder) -> Inventory | None:
    """Return the inventory, or None if ``folder`` is not an output. Reads only metadata."""
    return next(filter(None, (_inventory_as(form, folder) for form in FORMATS.values())), None)


def _inventory_as(form: Format, folder: OutputFolder) -> Inventory | None:
    root_key, copy_key = form.key(""), form.key(COPY_GROUP)
    stored_copy = _read(folder, copy_key)
    intact = copied_documents(stored_copy, form)
    root = _read(folder, root_key)
    attributes = _own(root if intact is None else intact.get(root_key), form)
    if not {"format_version", "job"} <= attributes.keys():
        return None
    if attributes["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} is an output in format {attributes['format_version']!r}, and this sepdask "
            f"reads format {FORMAT_VERSION}. Upgrade sepdask."
        )
    if intact is None:
        records, bad = _without_copy(folder, form)
        if stored_copy != form.group(COPY_GROUP, {})[copy_key]:  # as in outputs with no copy
            bad.append(copy_key)
        images = [root]
    else:
        nodes = dict.fromkeys(PurePosixPath(key).parent for key in intact)
        inner = (node for node in nodes if str(node.parent) == RECORDS_GROUP)
        stages = [node.name for node in inner if form.is_array(str(node), intact)]
        records = [Record.from_metadata(folder, form, name, intact.get) for name in stages]
        stored = dict(zip(intact, folder.each(lambda key: _read(folder, key), intact), strict=True))
        bad = [key for key in intact if not _is_intact(stored[key], intact[key], form)]
        images = [intact[k] if k in bad else stored[k] for k in intact if _own(intact[k], form)]
    damaged = {key: "damaged" if folder.exists(key) else "missing" for key in bad}
    finished = all(_own(image, form).get("complete") is True for image in images)
    return Inventory(form, attributes, finished, _sources_first(records), damaged, intact)


def _without_copy(folder: OutputFolder, form: Format) -> tuple[list[Record], list[str]]:
    """Return the records that can be read, and the keys of malformed metadata files."""
    read = partial(_read, folder)
    records, bad = [], []
    for stage in folder.folders(RECORDS_GROUP):
        path = f"{RECORDS_GROUP}/{stage}"
        if form.is_group(path, read):
            continue
        try:
            records.append(Record.from_metadata(folder, form, stage))
        except (InputError, OSError):
            bad += _unreadable_arrays(folder, form, path) or [form.key(path)]
    for record in records:
        for expected in (record.documents(), *(array.documents() for array in record.arrays)):
            bad += [key for key in expected if canonical(read(key)) != canonical(expected[key])]
        groups = {"/".join(g.parts) for a in record.arrays for g in PurePosixPath(a.path).parents}
        bad += sorted(form.key(group) for group in groups if not form.is_group(group, read))
    recorded = {array.path for record in records for array in record.arrays}
    levels = {name for name in folder.folders("") if name[0].isdigit()} | {"0"}
    if not bad and not levels <= recorded:
        bad.append(form.key(f"{RECORDS_GROUP}/*"))
    return records, bad


def _unreadable_arrays(folder: OutputFolder, form: Format, record: str) -> list[str]:
    with suppress(TypeError, KeyError):
        paths = form.attributes(_read(folder, form.key(record)))["arrays"]
        keys = [f"{path}/{form.array_file}" for path in paths]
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


def _own(document: Any, form: Format) -> dict[str, Any]:
    own = form.attributes(document).get("sepdask")
    return own if isinstance(own, dict) else {}


def _is_intact(stored: Any, written: Any, form: Format) -> bool:
    """Whether a metadata file still says all that was written. Others may add to it."""
    return _comparable(stored, form) == _comparable(
        with_additions(written, stored, written, form), form
    )


def _comparable(document: Any, form: Format) -> str:
    document = copy.deepcopy(document)
    for name in _CHANGING:
        _own(document, form).pop(name, None)
    return canonical(document)
