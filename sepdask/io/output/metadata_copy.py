"""The checksummed copy of an output's metadata, by which damage to it is found and undone.

Zarr checksums no metadata, and one flipped bit can turn a voxel size into another valid one.
"""

import copy
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from sepdask.io.output.formats import OME_05, Documents, Format, ome_attributes

COPY_GROUP = "sepdask"
# A repair writes to these keys, so none may lead out of the output.
_KEY = re.compile(r"([\w-]+/)*(zarr\.json|\.zarray|\.zattrs|\.zgroup)", re.ASCII)


def copy_document(documents: Mapping[str, Any], form: Format = OME_05) -> dict[str, Any]:
    """Return the metadata of the group `COPY_GROUP`, which holds a copy of all ``documents``."""
    own_key = form.key(COPY_GROUP)
    others = {key: document for key, document in documents.items() if key != own_key}
    attributes = {"copy": others, "crc32": zlib.crc32(canonical(others).encode())}
    return form.group(COPY_GROUP, attributes)[own_key]


def copied_documents(stored: Any, form: Format) -> Documents | None:
    """Return the documents in the ``stored`` copy, or None if it is damaged."""
    try:
        documents = form.attributes(stored)["copy"]
        intact = canonical(copy_document(documents, form)) == canonical(stored)
    except (TypeError, KeyError, AttributeError):
        return None
    return documents if intact and all(map(_KEY.fullmatch, documents)) else None


def with_additions(document: Any, stored: Any, written: Any, form: Format) -> Any:
    """Return ``document`` with the attributes and label names that another program has added.

    Those are what the ``stored`` metadata file has beyond what sepdask had ``written`` there.
    """
    found, own = form.attributes(stored), form.attributes(written)
    if not own.keys() <= found.keys():  # damage to a name would look like an addition
        return document
    document = copy.deepcopy(document)
    target = form.attributes(document)
    target |= {name: found[name] for name in found if name not in own and name not in target}
    found_labels, own_labels, labels = (_label_names(each) for each in (found, own, target))
    if all(name in found_labels for name in own_labels):
        labels += [name for name in found_labels if name not in own_labels + labels]
    return document


def _label_names(attributes: dict[str, Any]) -> list[Any]:
    ome = ome_attributes(attributes)
    names = ome.get("labels") if isinstance(ome, dict) else None
    return names if isinstance(names, list) else []


def canonical(document: Any) -> str:
    """Return text that is equal for equal JSON, with tuples or lists, and even with NaN."""
    return json.dumps(json.loads(json.dumps(document)), sort_keys=True)
