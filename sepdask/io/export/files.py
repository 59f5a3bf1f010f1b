"""A file, such as a table, that a job writes beside its output: locally, or in an object store."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepdask.errors import InputError, JobError, OutputExistsError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.notes import add_notes
from sepdask.io.output.object_folder import ObjectFolder
from sepdask.io.output.state import read_root
from sepdask.storage.access import is_within
from sepdask.storage.local import atomic_write, file_destination, make_folder
from sepdask.storage.locations import Location, Url, file_stamp
from sepdask.storage.retries import with_retries

_READ_AT_ONCE = 2**24


@dataclass(frozen=True)
class ExportFile:
    """A file that belongs to ``output``, which keeps the checksum of what was written.

    So it replaces only an earlier file of that output, and only if no one has edited it.
    """

    path: Location
    role: str
    output: OutputFolder

    @classmethod
    def at(
        cls,
        place: Any,
        role: str,
        suffixes: tuple[str, ...],
        output: OutputFolder,
        inputs: Iterable[object],
        *,
        overwrite: bool,
    ) -> "ExportFile":
        """Return the file at ``place``, or refuse that before any work. Writes nothing."""
        path = export_destination(place, role, suffixes, [output.location, *inputs])
        return cls(path, role, output).checked(overwrite=overwrite)

    @property
    def location(self) -> Path | str:
        """The path or the URL, as a job's report gives it."""
        return self.path if isinstance(self.path, Path) else str(self.path)

    def checked(self, *, overwrite: bool) -> "ExportFile":
        # A finished job has no work to waste, and can still compare the file with its own.
        can_wait = not overwrite and self._attributes().get("complete")
        if not (can_wait or self._is_replaceable()):
            raise self._refusal()
        return self

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a temporary local folder: beside the file, or for a URL in the system's own."""
        parent = self.path.parent if isinstance(self.path, Path) else None
        if parent:
            make_folder(parent)
        with tempfile.TemporaryDirectory(prefix=".sepdask-", dir=parent) as folder:
            yield Path(folder)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a local path to write to. The file appears whole when the block ends."""
        path = self.path
        try:
            with atomic_write(path) if isinstance(path, Path) else self._upload(path) as draft:
                yield draft
                if not (self._is_replaceable() or self._loses_nothing_to(draft)):
                    raise self._refusal()
                with suppress(OSError):  # a finished output may be read-only
                    add_notes(self.output, tables=[_sha256(draft)])
        except OutputExistsError:
            raise
        except OSError as error:
            raise JobError(
                f"The {self.role} {self.path} could not be written: {error.strerror or error}. "
                "The output is finished: put that right and run the job again, without --overwrite."
            ) from error

    @contextmanager
    def _upload(self, url: Url) -> Iterator[Path]:
        with self.scratch() as folder:
            yield (draft := folder / "draft")
            url.request(lambda fs: fs.put_file(str(draft), url.text))

    def _loses_nothing_to(self, draft: Path) -> bool:
        return _sha256(self.path) == _sha256(draft)

    def _is_replaceable(self) -> bool:
        if not self.path.exists():
            return True
        if self.path.is_dir() or (isinstance(self.path, Path) and not self.path.is_file()):
            return False
        is_empty = not file_stamp(self.path)[0]
        return is_empty or _sha256(self.path) in self._attributes().get("tables", ())

    def _attributes(self) -> dict[str, Any]:
        root = with_retries(lambda: read_root(self.output))
        return root.attributes if root else {}

    def _refusal(self) -> OutputExistsError:
        return OutputExistsError(
            f"{self.path} exists, and is not this job's {self.role} or has been edited, so it is "
            "never replaced, even with --overwrite. Choose another name, or move it away."
        )


def export_destination(
    place: Any, role: str, suffixes: tuple[str, ...], apart_from: Iterable[object]
) -> Location:
    """Return `file_destination` for a path, or a URL that has been checked likewise."""
    if not isinstance(place, str) or "://" not in place.removeprefix("file://"):
        return file_destination(place, role, suffixes, apart_from)
    if not place.lower().endswith(suffixes):
        raise InputError(f"The {role} is {place}, but must end in {' or '.join(suffixes)}.")
    target = ObjectFolder.of(place)
    for other in apart_from:
        if isinstance(other, str) and is_within(place, other):
            raise InputError(f"The {role} {place} would lie inside {other}. Put it beside that.")
    target.check_creatable()
    return target.url


def _sha256(path: Location) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_READ_AT_ONCE):
            digest.update(piece)
    return digest.hexdigest()
