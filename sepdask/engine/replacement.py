"""Replacing and removing outputs, without touching a file that sepdask did not write.

A replacement is an ordinary output in a folder beside the old one, so it can be resumed. Once it
is finished, its files are moved into the old one's folder. That swap is first written down in a
journal. Each of its steps can be repeated, so any later run can finish it.
"""

import hashlib
import logging
import os
from contextlib import suppress
from typing import Any

from sepdask.errors import InputError, JobError, OutputExistsError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import FORMATS, Documents
from sepdask.io.output.inventory import take_inventory
from sepdask.io.output.metadata_copy import with_additions
from sepdask.io.output.notes import add_notes
from sepdask.io.output.ownership import OwnFiles
from sepdask.io.output.state import SWAP_JOURNAL, mark_discarded, read_root
from sepdask.storage.local import DRAFT_SUFFIX

logger = logging.getLogger(__name__)

_ROOT_FILES = [name for form in FORMATS.values() for name in reversed(form.group("", {}))]
_MAX_NAME_BYTES = 200


def replacement_of(folder: OutputFolder) -> OutputFolder:
    """Return the folder in which a replacement of the output is built."""
    name = os.fsencode(folder.name)
    short = folder.name if len(name) <= _MAX_NAME_BYTES else hashlib.sha256(name).hexdigest()
    return folder.sibling(f".{short}.replacement")


def check_replaceable(folder: OutputFolder, new: OwnFiles) -> None:
    """Refuse if a file that sepdask did not write is where the ``new`` output needs one."""
    old = OwnFiles.of(folder)
    for key in folder.files():
        if key not in old and new.is_obstructed_by(key):
            raise OutputExistsError(
                f"{folder}/{key} is in the way of the new result, and the old one does not list "
                "it as a file that sepdask wrote, so it is never replaced. Move it, or choose "
                "another output."
            )


def has_journal(folder: OutputFolder) -> bool:
    """Whether a replacement has been moved into ``folder`` only in part."""
    with suppress(OSError):  # reading the output itself says better what is wrong
        return folder.exists(SWAP_JOURNAL)
    return False


def refuse_swapping(folder: OutputFolder) -> None:
    if has_journal(folder):
        raise InputError(
            f"{folder} is being replaced, or its job was killed in that last step. Nothing is "
            "lost: run the job again."
        )


def swap_in(folder: OutputFolder) -> None:
    """Put the finished replacement in the place of the output in ``folder``."""
    if not folder.exists(SWAP_JOURNAL):
        source = replacement_of(folder)
        new, old = OwnFiles.of(source), OwnFiles.of(folder)
        check_replaceable(folder, new)
        if earlier := read_root(folder):
            add_notes(source, tables=earlier.attributes.get("tables", ()))
        documents = {key: source.read_json(key) for key in sorted(new.metadata)}
        arriving = {key for key in source.files() if key in new}
        stale = [k for k in folder.files() if k in old and k not in arriving and k != SWAP_JOURNAL]
        root = read_root(source)
        if root is None or not root.attributes["complete"] or None in documents.values():
            raise JobError(f"Another run is replacing {folder} too. Run the job again after it.")
        journal = {
            "old_metadata": sorted(old.metadata),
            "stale": [key for key in stale if key not in _ROOT_FILES],
            "arriving": sorted(arriving - new.metadata - {SWAP_JOURNAL}),
            "documents": _with_users_attributes(folder, documents),
        }
        folder.write_json(SWAP_JOURNAL, journal)
    finish_swap(folder)


def _with_users_attributes(folder: OutputFolder, documents: Documents) -> Documents:
    """Return the new metadata, with the attributes and label names that others added to the old."""
    old = take_inventory(folder)
    if old is None or old.intact is None:
        return documents
    kept = dict(documents)
    for key in documents.keys() & old.intact.keys():
        kept[key] = with_additions(kept[key], folder.read_json(key), old.intact[key], old.form)
    return kept


def finish_swap(folder: OutputFolder) -> None:
    """Carry out the swap that the journal in ``folder`` describes, if there is one."""
    journal = folder.read_json(SWAP_JOURNAL)
    if journal is None:
        return
    logger.info("Moving the new result into %s", folder)
    source, documents = replacement_of(folder), journal["documents"]
    if not journal.get("moved"):
        _move_files(source, folder, journal)
        folder.write_json(SWAP_JOURNAL, {"moved": True, "documents": documents})
    _remove(source, sorted(documents))
    inner = documents.keys() - set(_ROOT_FILES)
    list(folder.each(lambda key: folder.write_json(key, documents[key]), inner))
    for key in sorted(_ROOT_FILES, key=lambda key: key not in documents):
        if key in documents:
            folder.write_json(key, documents[key])
        else:
            folder.delete(key)
    _delete_drafts(folder, [*documents, *_ROOT_FILES, SWAP_JOURNAL])
    folder.delete(SWAP_JOURNAL)


def _move_files(source: OutputFolder, folder: OutputFolder, journal: dict[str, Any]) -> None:
    if read_root(source) is None:
        raise JobError(
            f"{folder} was being replaced by {source}, which has gone. Run the job again. If this "
            "message returns, move your own files out of the output and delete it."
        )
    # So that neither folder is taken for a whole result, by sepdask or by another program.
    for place in (source, folder):
        mark_discarded(place)
    folder.delete_all([key for key in journal["old_metadata"] if key not in _ROOT_FILES])
    folder.delete_all(journal["stale"])
    source.move_all(journal["arriving"], folder)


def remove_output(folder: OutputFolder) -> None:
    """Delete the files that sepdask wrote for an output, and the folders that this leaves empty.

    If this is killed, calling it again finishes it.
    """
    if read_root(folder) is not None:
        mark_discarded(folder)
        own = OwnFiles.of(folder)
        folder.delete_all([key for key in folder.files() if key in own and key not in own.metadata])
        _remove(folder, sorted(own.metadata))


def _delete_drafts(folder: OutputFolder, keys: list[str]) -> None:
    folder.delete_all([key for key in folder.drafts() if DRAFT_SUFFIX.sub("", key) in keys])


def _remove(folder: OutputFolder, metadata: list[str]) -> None:
    """Delete an output's ``metadata`` files: the copy that lists them late, and the root last."""
    _delete_drafts(folder, metadata)
    copies = {form.key("sepdask") for form in FORMATS.values()}
    folder.delete_all([key for key in metadata if key not in {*copies, *_ROOT_FILES}])
    for key in (*sorted(copies), *_ROOT_FILES):
        if key in metadata:
            folder.delete_all([key])
