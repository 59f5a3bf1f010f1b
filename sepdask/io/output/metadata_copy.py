"""The checksummed copy of an output's metadata, by which damage to it is found and undone.

Zarr checksums no metadata, and one flipped bit can turn a voxel size into another valid one.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from sepdask.io.output.formats import OME_05, Documents, Format

COPY_GROUP = "sepdask"
# A repair writes to these keys, so none may lead out of the output.
_KEY = re.compile(r"([\w-]+/)*(zarr\.json|\.zarray|\.zattrs|\.zgroup)", re.ASCII)


def copy_document(documents: Mapping[str, Any], form: Format = OME_05) -> dict[str, Any]:
    """What to store at the key of `COPY_GROUP`."""
    own_key = form.key(COPY_GROUP)
    others = {key: document for key, document in documents.items() if key != own_key}
    attributes = {"copy": others, "crc32": zlib.crc32(canonical(others).encode())}
    return form.group(COPY_GROUP, attributes)[own_key]


def copied_documents(stored: Any, form: Format) -> Documents | None:
    """The documents in what was read from that key, or None unless it is intact."""
    try:
        documents = form.attributes(stored)["copy"]
        intact = canonical(copy_document(documents, form)) == canonical(stored)
    except (TypeError, KeyError, AttributeError):
        return None
    return documents if intact and all(map(_KEY.fullmatch, documents)) else None


def canonical(document: Any) -> str:
    """Equal for equal JSON, whether it holds tuples or lists, and even if it holds NaN."""
    return json.dumps(json.loads(json.dumps(document)), sort_keys=True)
