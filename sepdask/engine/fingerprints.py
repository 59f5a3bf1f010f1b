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
        if reader := _zarr_reader(stored):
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


def snapshot(location: str) -> dict[str, Any]:
    """JSON that `differences` can compare, of a stored image whose axes need not be known."""
    stored = read_location(location, None)
    reader = underlying(stored.pixels)
    chunks = _chunks_now(reader) if isinstance(reader, ZarrReader) else {}
    return _publishable(_described(stored) | chunks)


@contextmanager
def unchanged_inputs(inputs: Iterable[Image | None]) -> Iterator[None]:
    """Raise `InputChangedError` on leaving if a stored input is not what it was on entering."""
    found = (stored for each in inputs if each is not None for stored in _stored_images(each))
    images = {(stored.location, stored.level): stored for stored in found}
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
    """Everything stored that ``source`` reads, such as the separate files of its channels."""
    opened = _as_opened(source)
    if parts := getattr(opened.pixels, "images", None):
        whole = [opened] if opened.location else []
        return whole + [stored for part in parts for stored in _stored_images(part)]
    return stored_behind(source) if source.location is None else [opened]


def _zarr_reader(stored: RawImage) -> ZarrReader | None:
    reader: Any = stored.pixels
    while hasattr(reader, "whole"):  # a view, or one image of a series
        reader = reader.whole
    return reader if isinstance(reader, ZarrReader) else None


def _chunk_files(images: list[RawImage]) -> dict[str, Any]:
    readers = {stored.name: _zarr_reader(stored) for stored in images}
    return {name: r.listing.summary() for name, r in readers.items() if r and r.listing}


def _chunk_probes(stored: RawImage) -> dict[str, str]:
    return reader.probe_chunks() if (reader := _zarr_reader(stored)) else {}


def _first_snapshot(stored: RawImage) -> dict[str, Any] | None:
    """Describe an input as it is now, or return None if its location is not enough to open it."""
    try:
        now = _reopened(stored)
    except UnreachableError:
        raise
    except (InputError, OSError):
        return None
    if zarr := _zarr_reader(stored):
        return _described(now) | _chunks_now(zarr, zarr.listing)
    reader = underlying(stored.pixels)
    if type(now.pixels) is type(reader) and now.pixels.fingerprint() != reader.fingerprint():
        raise InputError(f"{stored.name} has changed since it was opened. Open it again.")
    return _described(now)


def _change(stored: RawImage, before: dict[str, Any]) -> InputChangedError | None:
    """The error to raise if an input no longer matches its snapshot."""
    zarr = _zarr_reader(stored)
    try:
        now = _described(_reopened(stored))
    except MissingInputError:
        # A missing chunk reads as zeros, unless its folder can be seen or it was listed.
        is_guarded = zarr and (zarr.folder or (zarr.listing and zarr.listing.is_complete))
        has_chunks = zarr is not None or "array" in before["pixels"]
        is_suspect = has_chunks and not is_guarded
        return changed(stored.name, "it was moved or deleted", is_suspect=is_suspect)
    if not (found := image_differences(before, now | (_chunks_now(zarr) if zarr else {}))):
        return None
    reason = "; ".join(f"its {text}" for text in found)
    return changed(stored.name, reason, is_suspect=not (zarr and zarr.checks_every_read))


def _reopened(stored: RawImage) -> RawImage:
    if (zarr := _zarr_reader(stored)) and zarr.is_callers_store:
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
