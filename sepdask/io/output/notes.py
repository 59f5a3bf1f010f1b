"""An output's notes: its doubts, and the checksums of its tables.

The notes are lists in the root's ``sepdask`` attributes. While the output is unfinished, many
processes may have doubts at once, so each is a small file until the last run gathers them.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import FORMATS, attributes_at

NOTES = ("doubts", "tables")
DOUBTS_FOLDER = "sepdask/doubts"


def add_notes(folder: OutputFolder, **notes: Iterable[str]) -> None:
    """Add to the notes of a finished output. Writes nothing if they are there already."""
    for form in FORMATS.values():
        document = folder.read_json(form.key(""))
        if own := form.attributes(document).get("sepdask"):
            if (merged := merged_notes(own, notes)) != merged_notes(own):
                own.update(merged)
                folder.write_json(form.key(""), document)
            return


def merged_notes(*sources: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return each kind of note that any of ``sources`` has, sorted and without repeats."""
    merged = {name: {str(n) for s in sources for n in s.get(name, ())} for name in NOTES}
    return {name: sorted(texts) for name, texts in merged.items() if texts}


def write_doubt(folder: OutputFolder, doubt: str) -> None:
    """Keep a doubt in an unfinished output."""
    content = doubt.encode(errors="replace")
    folder.write(f"{DOUBTS_FOLDER}/{hashlib.sha256(content).hexdigest()[:16]}", [content])


def doubt_files(folder: OutputFolder) -> dict[str, str]:
    """Return the text of each doubt that `write_doubt` kept, by its key."""
    found = {}
    for name, _ in folder.sizes(DOUBTS_FOLDER):
        content = folder.read(key := f"{DOUBTS_FOLDER}/{name}") or b""
        if hashlib.sha256(content).hexdigest()[:16] == name:
            found[key] = content.decode()
    return found


def read_doubts(folder: OutputFolder) -> list[str]:
    """Return all the doubts of an output."""
    attributes = attributes_at("", folder.read_json).get("sepdask", {})
    pending = () if attributes.get("complete") else doubt_files(folder).values()
    return merged_notes(attributes, {"doubts": pending}).get("doubts", [])
