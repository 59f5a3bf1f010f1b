"""An output's folder on a local or shared file system."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepdask.errors import InputError
from sepdask.io.output.folder import OutputFolder

_PARTIAL = ".partial"
_READ_BYTES = 4 * 2**20


@dataclass(frozen=True)
class LocalFolder(OutputFolder):
    """``path`` is absolute, with no symbolic links, so that it means the same to workers."""

    path: Path

    @property
    def location(self) -> Path:
        return self.path

    def parents(self) -> list[OutputFolder]:
        return [LocalFolder(parent) for parent in self.path.parents]

    def _relation_to(self, location: str) -> str | None:
        if "://" in location:
            return None
        named = Path(location).expanduser().absolute()
        real = Path(os.path.realpath(named))
        if _same(self.path, real):
            return "is"
        # By its name too: replacing the output would take a link to the input with it.
        if any(_same(self.path, p) for p in (*real.parents, *_folders_named(named))):
            return "contains"
        return "lies inside" if any(_same(real, p) for p in self.path.parents) else None

    def is_vacant(self) -> bool:
        if self.path.is_dir():
            return not any(self.path.iterdir())
        return not self.path.exists()

    def check_creatable(self) -> None:
        parent = next(path for path in self.path.parents if path.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
            raise InputError(
                f"The output {self} cannot be created, as {parent} is not a folder that you can "
                "write to. Choose another place."
            )

    def create(self, documents: Mapping[str, Any], *, replace: bool) -> bool:
        draft = LocalFolder(self._sibling("new"))
        old = self._sibling("old")
        try:
            for key, document in documents.items():
                draft.write_json(key, document)
            if not all((draft.path / key).exists() for key in documents):
                raise _swept(draft.path)
            if replace:
                self.path.rename(old)
            draft.path.rename(self.path)
        except OSError:
            if replace or self.is_vacant():
                raise
            return False
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
            shutil.rmtree(old, ignore_errors=True)
        _sync_folder(self.path.parent)
        return True

    def _sibling(self, purpose: str) -> Path:
        return self.path.with_name(f".sepdask-{purpose}-{self._tag}-{uuid.uuid4().hex}")

    @property
    def _tag(self) -> str:
        """Tells this output's siblings from those of others in the same folder."""
        return hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:16]

    def sweep_siblings(self) -> None:
        with suppress(OSError):
            for path in list(self.path.parent.glob(f".sepdask-???-{self._tag}-*")):
                with suppress(OSError):
                    # Moved first, so that a run that is alive cannot publish half of its draft.
                    shutil.rmtree(path.rename(self._sibling("old")), ignore_errors=True)

    def read(self, key: str) -> bytes | None:
        try:
            return (self.path / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_pieces(self, key: str) -> Iterator[bytes]:
        with (self.path / key).open("rb") as file:
            while piece := file.read(_READ_BYTES):
                yield piece

    def exists(self, key: str) -> bool:
        return (self.path / key).exists()

    def folders(self, prefix: str) -> list[str]:
        try:
            return sorted(path.name for path in (self.path / prefix).iterdir() if path.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def write(self, key: str, pieces: Iterable[bytes]) -> None:
        target = self.path / key
        _make_folder(target.parent)
        draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}{_PARTIAL}")
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except FileNotFoundError:
            raise _swept(draft) from None
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        _sync_folder(target.parent)

    def delete(self, key: str) -> None:
        (self.path / key).unlink(missing_ok=True)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.path.rename(self._sibling("old"))
        self.sweep_siblings()

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        with suppress(FileNotFoundError), os.scandir(self.path / prefix) as entries:
            for entry in entries:
                if not entry.name.endswith(_PARTIAL):
                    with suppress(FileNotFoundError):
                        yield entry.name, entry.stat().st_size

    def sweep(self) -> None:
        _sweep(self.path)


def _sweep(folder: Path) -> None:
    # Not rglob, which would hold a folder's whole listing in memory.
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                _sweep(Path(entry.path))
            elif entry.name.endswith(_PARTIAL):
                Path(entry.path).unlink(missing_ok=True)


def _swept(draft: Path) -> OSError:
    """An error that is worth a retry."""
    return OSError(errno.EAGAIN, "Another run removed a file that was being written", str(draft))


def _make_folder(path: Path) -> None:
    """A file survives a power cut only if the folders above it do."""
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _same(a: Path, b: Path) -> bool:
    """Also across bind mounts, hard links and file systems that ignore case."""
    try:
        return a.samefile(b)
    except OSError:
        return a == b


def _folders_named(path: Path) -> list[Path]:
    return list(Path(os.path.normpath(path)).parents)


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
