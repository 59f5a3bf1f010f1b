"""Describe an image, an output or a saved value, without reading pixels."""

import errno
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from sepdask.engine.replacement import refuse_swapping
from sepdask.errors import InputError, without_credentials
from sepdask.io.image.image import Image, RawImage, stored_of
from sepdask.io.image.opening import find_image
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import DEEPEST_NESTING
from sepdask.io.output.inventory import Inventory, take_inventory
from sepdask.io.output.notes import read_doubts
from sepdask.io.readers.files import unreadable
from sepdask.io.readers.zarr.archive import ArchiveStore
from sepdask.io.readers.zarr.images import read_zarr
from sepdask.io.readers.zarr.store import check_documents_in
from sepdask.storage.access import WRITABLE
from sepdask.storage.locations import Location, Url, locate
from sepdask.storage.stores import is_refusal


def info(source: str, *, axes: str | None = None) -> dict[str, Any]:
    """Return a description as JSON. Its ``kind`` is image, output, model, bank or dictionary."""
    source = source.removeprefix("file://")
    if isinstance(url := locate(source), Url) and url.parents and _is_zip_at(url):
        return _zipped(url, source, axes)
    scheme, is_url, path = source.partition("://")
    may_be_output = scheme in WRITABLE and "/" in path.rstrip("/") and not set("*?") & set(path)
    if not source or (is_url and not may_be_output):
        return {"kind": "image", "source": without_credentials(source)} | _image(source, axes)
    place = OutputFolder.at(source)
    if isinstance(file := place.location, Path) and not file.is_dir():
        if zipfile.is_zipfile(file) and _begins_as_zip(file):
            return _zipped(file, file, axes)
    else:
        if isinstance(file, Path):
            check_documents_in(file)
        for folder in [place, *place.parents()[:DEEPEST_NESTING]]:
            try:
                inventory = take_inventory(folder)
            except InputError as error:
                # Keys that are good for an image may not be good for the folders around it.
                if folder is place or getattr(error.__cause__, "errno", None) != errno.EACCES:
                    raise
                break
            if inventory:
                return _output(str(place), folder, inventory, axes)
    return {"kind": "image", "source": str(place)} | _image(str(place), axes)


def _zipped(archive: Location, source: Path | str, axes: str | None) -> dict[str, Any]:
    roots = []
    with suppress(InputError):  # loading says better what is wrong with a saved value
        roots = ArchiveStore(archive).roots()
    if not roots:
        return _saved_value(source)
    return {"kind": "image", "source": without_credentials(str(source))} | _image(str(source), axes)


def _is_zip_at(url: Url) -> bool:
    try:
        return url.read_range(0, 2) == b"PK"
    except (OSError, EOFError) as error:
        if is_refusal(error):
            return False
        raise unreadable(url, error) from None


def _begins_as_zip(path: Path) -> bool:
    # A zip is recognised by four bytes near its end, which pixels can hold by chance.
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _image(location: str, axes: str | None, *, ours: bool = False) -> dict[str, Any]:
    def read(level: int) -> RawImage:
        found = read_zarr(location, level, unfinished=True) if ours else find_image(location, level)
        return stored_of(found)

    stored = read(0)
    levels = [list(stored.pixels.shape)]
    with suppress(InputError):  # which is how the readers say that there are no more
        for level in count(1) if stored.has_levels else ():
            levels.append(list(read(level).pixels.shape))
    fields: dict[str, Any] = {
        "shape": levels[0],
        "dtype": stored.pixels.dtype.name,
        "chunks": list(stored.pixels.chunks),
        "levels": levels,
    }
    try:
        image = Image(stored, axes=axes)
    except InputError as error:
        if axes is not None:
            raise
        return {"axes": None} | fields | {"voxel_size": {}, "units": {}, "problem": str(error)}
    # Axes of length 1 that are stored, but not read: a padded z, or ones without a name.
    named = [str(name or "-")[0].lower() for name in stored.axis_names or [None] * len(levels[0])]
    read_as = {position: axis for axis, position in image.positions.items()}
    letters = "".join(read_as.get(position, name) for position, name in enumerate(named))
    size = {axis: step for axis, step in image.scale.items() if axis != "c"}
    origin = {axis: start for axis, start in image.origin.items() if axis != "c" and start}
    declared = {"origin": origin, "channel_names": list(image.channel_names or ())}
    fields |= {"voxel_size": size, "units": image.units}
    return {"axes": letters} | fields | {name: value for name, value in declared.items() if value}


def _output(
    path: str, folder: OutputFolder, inventory: Inventory, axes: str | None
) -> dict[str, Any]:
    refuse_swapping(folder)
    if inventory.damaged:
        raise InputError(
            f"The metadata of the output {folder} is damaged ({', '.join(inventory.damaged)}). "
            "Run 'sepdask verify --repair' on it."
        )
    own = inventory.attributes
    stages = {
        record.stage: {
            "done": sum(ok for _, ok in record.listed(folder)),
            "shards": len(record.shards),
        }
        for record in inventory.records
    }
    all_recorded = all(stage["done"] == stage["shards"] for stage in stages.values())
    return {
        "kind": "output",
        "source": path,
        "finished": inventory.finished and all_recorded,
        "marked_finished": inventory.finished,
        "stages": stages,
        "doubts": read_doubts(folder),
        **_image(path, axes, ours=True),
        **{name: own[name] for name in ("classes", "background", "noise") if name in own},
        **{name: own[name] for name in ("job", "version", "libraries") if name in own},
    }


def _saved_value(path: Path | str) -> dict[str, Any]:
    # Imported here, as images need no numba.
    from sepdask.filters.banks import FilterBank, SeparableBank
    from sepdask.models.loading import load
    from sepdask.models.model import Model

    value = load(path)
    fields: dict[str, Any]
    if isinstance(value, Model):
        names = ("axes", "channels", "classes", "background", "threshold", "voxel_size", "halo")
        kind, fields = "model", {name: getattr(value, name) for name in names}
        fields |= {"classifier": value.classifier.name, "sha256": value.fingerprint()}
        fields["doubts"] = list(value.doubts)
    elif isinstance(value, FilterBank | SeparableBank):
        rank = value.rank if isinstance(value, SeparableBank) else None
        kind, fields = "bank", {"filters": len(value), "size": value.size, "rank": rank}
    else:
        kind = "dictionary"
        fields = {"method": value.method, "atoms": len(value), "size": value.size}
    return {
        "kind": kind,
        "source": without_credentials(str(path)),
        "summary": repr(value).strip("<>"),
    } | fields
