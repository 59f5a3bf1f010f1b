"""How a job knows its inputs again."""

import hashlib
from typing import Any

from sepdask.errors import without_credentials
from sepdask.io.image.dependencies import stored_behind
from sepdask.io.image.image import Image
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.state import VERSIONS
from sepdask.io.readers.zarr.versions import chunk_versions


def input_fingerprint(source: Image, role: str, folder: OutputFolder) -> dict[str, Any]:
    """The fingerprint of an input, which is refused if the output could harm it."""
    behind = stored_behind(source)
    for stored in (source.stored, *behind):
        if stored.location is not None:
            folder.refuse_overlap(role, stored.location)
    # Dask names an array after the path that it came from, not after what is there now.
    files = {stored.name: stored.pixels.fingerprint() for stored in behind}
    optional = {"files": files, VERSIONS: chunk_versions(source.stored)}
    return _publishable(source.fingerprint() | {k: v for k, v in optional.items() if v})


def _publishable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_publishable(name): _publishable(item) for name, item in value.items()}
    if not isinstance(value, str) or "://" not in value:
        return value
    # A query may hold a token, but may also say which image is meant.
    query = value.partition("?")[2]
    digest = hashlib.sha256(query.encode()).hexdigest()[:16] if query else ""
    return without_credentials(value) + digest
