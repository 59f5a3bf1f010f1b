"""A file, such as a table, that a job writes beside its output."""

import filecmp
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepdask.errors import JobError, OutputExistsError
from sepdask.io.output.folder import OutputFolder
from sepdask.io.output.notes import add_notes
from sepdask.io.output.state import read_root
from sepdask.storage.local import atomic_write, file_destination
from sepdask.storage.retries import with_retries


@dataclass(frozen=True)
class ExportFile:
    """A file that belongs to ``output``, which keeps the checksum of what was written.

    So it replaces only an earlier file of that output, and only if no one has edited it.
    """

    path: Path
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
        path = file_destination(place, role, suffixes, [output.location, *inputs])
        return cls(path, role, output).checked(overwrite=overwrite)

    def checked(self, *, overwrite: bool) -> "ExportFile":
        # A finished job has no work to waste, and can still compare the file with its own.
        can_wait = not overwrite and self._attributes().get("complete")
        if not (can_wait or self._is_replaceable()):
            raise self._refusal()
        return self

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the path to write to. The file appears whole when the block ends."""
        try:
            with atomic_write(self.path) as draft:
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

    def _loses_nothing_to(self, draft: Path) -> bool:
        return filecmp.cmp(self.path, draft, shallow=False)

    def _is_replaceable(self) -> bool:
        if not self.path.exists():
            return True
        if not self.path.is_file():
            return False
        is_empty = not self.path.stat().st_size
        return is_empty or _sha256(self.path) in self._attributes().get("tables", ())

    def _attributes(self) -> dict[str, Any]:
        root = with_retries(lambda: read_root(self.output))
        return root.attributes if root else {}

    def _refusal(self) -> OutputExistsError:
        return OutputExistsError(
            f"{self.path} exists, and is not this job's {self.role} or has been edited, so it is "
            "never replaced, even with --overwrite. Choose another name, or move it away."
        )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
