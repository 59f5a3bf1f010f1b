"""Small tests of whether a worker sees a job's storage as the driver does."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import zarr
from zarr.core.sync import sync

from sepdask.errors import without_credentials
from sepdask.geometry import Region
from sepdask.io.image.dependencies import stored_behind
from sepdask.io.image.image import ArrayReader, Image, RawImage
from sepdask.io.image.views import underlying
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.formats import FORMATS
from sepdask.storage.retries import with_retries

_FOR_PATHS = "Mount it there at the same path, or use storage that all machines share."
_FOR_URLS = "Give it the same packages, credentials and endpoint as this process."


class Probe:
    """A test that a worker can see ``location``, by calling ``look``, which raises if not."""

    def __init__(self, role: str, location: object, look: Callable[[], object]) -> None:
        self._role, self._location = role, str(location)
        self._look = cloudpickle.dumps(look)  # even loading it fails without a store's package

    def problem(self) -> str | None:
        try:
            with_retries(cloudpickle.loads(self._look))
        except Exception as error:  # each store has its own types
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            remedy = _FOR_URLS if "://" in self._location else _FOR_PATHS
            return without_credentials(
                f"cannot see the {self._role} {self._location} ({cause}). {remedy}"
            )
        return None


def input_probes(sources: Iterable[Image | None]) -> list[Probe]:
    """Return a probe for each stored image. Arrays in memory travel with the tasks."""
    found = {
        stored.location: stored
        for source in sources
        if source is not None
        for stored in (source.stored, *stored_behind(source))
        if stored.location is not None
    }
    return [Probe("input", location, _look_for(stored)) for location, stored in found.items()]


def output_probe(folder: OutputFolder) -> Probe:
    """Return a probe for an output that exists."""
    return Probe("output", folder, partial(_find_output, folder))


@contextmanager
def place_probe(folder: OutputFolder) -> Iterator[Probe]:
    """Yield a probe for an output that is still to be made."""
    if not isinstance(folder.location, Path):
        yield Probe("output", folder, partial(_list_place, folder))
        return
    # Every machine has a /tmp, so only a new file shows that a folder is the same one.
    parent = next(path for path in folder.location.parents if path.exists())
    with tempfile.NamedTemporaryFile(dir=parent, prefix=".sepdask-probe-") as marker:
        yield Probe("folder of the output", folder, partial(_find_marker, folder, marker.name))


def _look_for(stored: RawImage) -> Callable[[], object]:
    if coarse := getattr(stored.pixels, "coarse", None):
        return _look_for(coarse.stored)
    if isinstance(array := getattr(underlying(stored.pixels), "array", None), zarr.Array):
        key = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        return partial(_find_metadata, array.store_path / key)
    if not Path(str(stored.location)).is_file():  # a URL, slices, or a path into a file
        return partial(_read_a_voxel, stored.pixels)
    return partial(_open_file, Path(str(stored.location)))


def _find_metadata(path: Any) -> None:
    # Not a chunk: where there is no array at all, zarr reads each one as the fill value.
    if sync(path.get()) is None:
        raise _absent()


def _read_a_voxel(pixels: ArrayReader) -> None:
    pixels.read(Region.whole((1,) * len(pixels.shape)))


def _open_file(path: Path) -> None:
    path.open("rb").close()


def _find_output(folder: OutputFolder) -> None:
    has_root = any(folder.exists(form.key("")) for form in FORMATS.values())
    if not has_root and folder.is_vacant():  # verify takes damaged ones too
        raise _absent()


def _list_place(folder: OutputFolder) -> None:
    folder.check_creatable()
    folder.is_vacant()


def _find_marker(folder: OutputFolder, marker: str) -> None:
    if not Path(marker).exists():
        raise FileNotFoundError(errno.ENOENT, "a file that was just made there is missing")
    folder.check_creatable()


def _absent() -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
