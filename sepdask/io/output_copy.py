"""The checksummed copy of an output's metadata, by which damage to it is found and undone.

Zarr checksums no metadata, and one flipped bit can turn a voxel size into another valid one.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from sepdask.io.output_arrays import group_metadata

COPY_KEY = "sepdask/zarr.json"
# A repair writes to these keys, so none may lead out of the output.
_KEY = re.compile(r"([\w-]+/)*zarr\.json", re.ASCII)

Documents = dict[str, Any]
"""Each zarr.json of an output, by key."""


def copy_document(documents: Mapping[str, Any]) -> dict[str, Any]:
    """What to store at `COPY_KEY`."""
    others = {key: document for key, document in documents.items() if key != COPY_KEY}
    return group_metadata({"copy": others, "crc32": zlib.crc32(canonical(others).encode())})


def copied_documents(stored: Any) -> Documents | None:
    """The documents in what was read from `COPY_KEY`, or None unless that is intact."""
    try:
        documents = stored["attributes"]["copy"]
        intact = canonical(copy_document(documents)) == canonical(stored)
    except (TypeError, KeyError, AttributeError):
        return None
    return documents if intact and all(map(_KEY.fullmatch, documents)) else None


def canonical(document: Any) -> str:
    """Equal for equal JSON, whether it holds tuples or lists, and even if it holds NaN."""
    return json.dumps(json.loads(json.dumps(document)), sort_keys=True)
