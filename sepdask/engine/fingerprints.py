"""Record what a job's inputs are, and notice if they change while it runs."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

from sepdask.errors import (
    InputError,
    JobError,
    MissingInputError,
    UnreachableError,
    without_credentials,
)
from sepdask.io.image.coarse_masks import unstretched
from sepdask.io.image.dependencies import stored_behind
from sepdask.io.image.differences import (
    CHUNK_FILES,
    CHUNK_PROBES,
    GEOMETRY_FROM,
    InputChangedError,
    SuspectResultsError,
    changed,
    image_differences,
)
from sepdask.io.image.image import Image, RawImage
from sepdask.io.image.views import underlying
from sepdask.io.output.folder import OutputFolder
from sepdask.io.readers.locations import read_location
from sepdask.io.readers.zarr.reader import ZarrReader
from sepdask.io.readers.zarr.versions import ChunkListing


def input_fingerprint(source: Image, role: str, folder: OutputFolder) -> dict[str, Any]:
    """JSON that identifies an input. An output in ``folder`` that could harm it is refused.

    From here on, reading a zarr chunk that has changed since is an error.
    """
    behind, images = stored_behind(source), _stored_images(source)
    for stored in images:
        folder.refuse_overlap(role, stored.location)
    for stored in images:
        if isinstance(reader := underlying(stored.pixels), ZarrReader):
            reader.expect(reader.list_chunks())
    optional = {
        # Dask names an array after the path that it came from, not after what is there now.
        "files": {stored.name: stored.pixels.fingerprint() for stored in behind},
        CHUNK_FILES: _chunk_files(images),
        CHUNK_PROBES: _chunk_probes(_as_opened(source)),
    }
    is_given = source.has_given_voxel_size or source.location is None
    fingerprint = source.fingerprint() | {GEOMETRY_FROM: "caller" if is_given else "file"}
    return _publishable(fingerprint | {key: value for key, value in optional.items() if value})


@contextmanager
def unchanged_inputs(inputs: Iterable[Image | None]) -> Iterator[None]:
    """Raise `InputChangedError` on leaving if a stored input is not what it was on entering."""
    images = {s.location: s for each in inputs if each is not None for s in _stored_images(each)}
    watched = [(stored, old) for stored in images.values() if (old := _first_snapshot(stored))]

    def check() -> None:
        if errors := [error for stored, old in watched if (error := _change(stored, old))]:
            raise next((e for e in errors if isinstance(e, SuspectResultsError)), errors[0])

    try:
        yield
    except (InputError, JobError) as error:
        if not isinstance(error, SuspectResultsError):
            with suppress(InputError, OSError):
                check()  # a change explains a failed read, and may have spoilt earlier ones
        raise
    try:
        check()
    except (InputError, OSError) as error:
        raise JobError(
            f"An input could not be checked for changes at the end of the job: {error} "
            "Once it can be read, run the job again."
        ) from None


def _as_opened(source: Image) -> RawImage:
    """What the reader found, before any crop, choice of channels or stretching of a mask."""
    return unstretched(source).opened


def _stored_images(source: Image) -> list[RawImage]:
    return stored_behind(source) if source.location is None else [_as_opened(source)]


def _chunk_files(images: list[RawImage]) -> dict[str, Any]:
    readers = {stored.name: underlying(stored.pixels) for stored in images}
    return {
        name: reader.listing.summary()
        for name, reader in readers.items()
        if isinstance(reader, ZarrReader) and reader.listing is not None
    }


def _chunk_probes(stored: RawImage) -> dict[str, str]:
    reader = underlying(stored.pixels)
    return reader.probe_chunks() if isinstance(reader, ZarrReader) else {}


def _first_snapshot(stored: RawImage) -> dict[str, Any] | None:
    """None for an image that cannot be opened again from its location alone."""
    reader = underlying(stored.pixels)
    if isinstance(reader, ZarrReader):
        chunks = _chunks_now(reader, reader.listing)
    try:
        now = _reopened(stored)
    except UnreachableError:
        raise
    except (InputError, OSError):
        return None
    if isinstance(reader, ZarrReader):
        return _described(now) | chunks
    if type(now.pixels) is type(reader) and now.pixels.fingerprint() != reader.fingerprint():
        raise InputError(f"{stored.name} has changed since it was opened. Open it again.")
    return _described(now)


def _change(stored: RawImage, before: dict[str, Any]) -> InputChangedError | None:
    reader = underlying(stored.pixels)
    zarr = reader if isinstance(reader, ZarrReader) else None
    try:
        now = _described(_reopened(stored))
    except MissingInputError:
        # A remote chunk that is deleted reads as zeros, unless it is known to have existed.
        is_unguarded = zarr and zarr.url and not (zarr.listing and zarr.listing.is_complete)
        return changed(stored.name, "it was moved or deleted", is_suspect=bool(is_unguarded))
    if not (found := image_differences(before, now | (_chunks_now(zarr) if zarr else {}))):
        return None
    reason = "; ".join(f"its {text}" for text in found)
    return changed(stored.name, reason, is_suspect=not (zarr and zarr.checks_every_read))


def _reopened(stored: RawImage) -> RawImage:
    if getattr(underlying(stored.pixels), "is_callers_store", False):
        return stored
    return read_location(str(stored.location), stored.level or None)


def _chunks_now(reader: ZarrReader, listing: ChunkListing | None = None) -> dict[str, Any]:
    if listing := listing or reader.list_chunks():
        return {CHUNK_FILES: {"": listing.summary()}}
    return {CHUNK_PROBES: reader.probe_chunks()}


def _described(stored: RawImage) -> dict[str, Any]:
    """As `Image.fingerprint`, but without having to know what the axes mean."""
    names = dict(enumerate(stored.axis_names or ()))
    geometry = {"scale": stored.scale, "origin": stored.origin, "units": stored.units}
    named = {
        field: {names.get(axis) or f"axis {axis}": value for axis, value in values.items()}
        for field, values in geometry.items()
    }
    found = {"location": stored.location, "shape": stored.pixels.shape}
    return json.loads(json.dumps(found | named | {"pixels": stored.pixels.fingerprint()}))


def _publishable(value: Any) -> Any:
    """``value`` without the credentials in its URLs."""
    if isinstance(value, dict):
        return {_publishable(name): _publishable(item) for name, item in value.items()}
    if not isinstance(value, str) or "://" not in value:
        return value
    # A query may hold a token, but may also say which image is meant.
    query = value.partition("?")[2]
    digest = sha256(query.encode()).hexdigest()[:16] if query else ""
    # Stored fingerprints name an Azure account without its container.
    return re.sub(r"(?<=://)[^/]*@", "", without_credentials(value)) + digest
