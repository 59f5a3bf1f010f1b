"""An output's folder on a local or shared file system."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepdask.io.output.folder import OutputFolder
from sepdask.storage import local

_READ_BYTES = 4 * 2**20


@dataclass(frozen=True)
class LocalFolder(OutputFolder):
    """A local folder. ``path`` is absolute and has no links, so workers read it alike."""

    path: Path

    @property
    def location(self) -> Path:
        return self.path

    @property
    def name(self) -> str:
        return self.path.name

    def sibling(self, name: str) -> OutputFolder:
        return LocalFolder(self.path.with_name(name))

    def parents(self) -> list[OutputFolder]:
        return [LocalFolder(parent) for parent in self.path.parents]

    def _relation_to(self, location: str) -> str | None:
        if "://" in location:
            return None
        named = local.expand_path(location).absolute()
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
        local.check_creatable(self.path, "output")

    def create(self, documents: Mapping[str, Any]) -> bool:
        draft = LocalFolder(self._temporary("new"))
        try:
            for key, document in documents.items():
                draft.write_json(key, document)
            if not all((draft.path / key).exists() for key in documents):
                raise _swept(draft.path)
            if os.name == "nt":  # which renames onto no folder, not even an empty one
                with suppress(OSError):
                    self.path.rmdir()
            draft.path.rename(self.path)
        except OSError:
            if self.is_vacant():
                raise
            return False
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        local.sync_folder(self.path.parent)
        return True

    def _temporary(self, purpose: str) -> Path:
        return self.path.with_name(f".sepdask-{purpose}-{self._tag}-{uuid.uuid4().hex}")

    @property
    def _tag(self) -> str:
        """A hash of the name, which marks this output's temporary folders."""
        return hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:16]

    def sweep_siblings(self) -> None:
        with suppress(OSError):
            for path in list(self.path.parent.glob(f".sepdask-new-{self._tag}-*")):
                with suppress(OSError):
                    # Moved first, so that a run that is alive cannot publish half of its draft.
                    shutil.rmtree(path.rename(self._temporary("new")), ignore_errors=True)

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
        try:
            with local.atomic_write(self.path / key) as draft, draft.open("wb") as file:
                file.writelines(pieces)
        except FileNotFoundError:
            raise _swept(self.path / key) from None

    def delete(self, key: str) -> None:
        (self.path / key).unlink(missing_ok=True)

    def delete_all(self, keys: Sequence[str]) -> None:
        for path in (self.path / key for key in keys):
            if not path.is_dir() or path.is_symlink():
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()
        self._prune(keys)

    def move_all(self, keys: Sequence[str], target: OutputFolder) -> None:
        root = Path(target.location)
        for key in keys:
            local.make_folder((root / key).parent)
            if (root / key).is_dir():  # as for an array with more axes, which is gone
                for folder, _, _ in os.walk(root / key, topdown=False):
                    Path(folder).rmdir()
            with suppress(FileNotFoundError):
                (self.path / key).replace(root / key)
            if os.path.lexists(self.path / key):
                raise _swept(root / key)
        for parent in {(root / key).parent for key in keys}:
            local.sync_folder(parent)
        self._prune(keys)

    def _prune(self, keys: Sequence[str]) -> None:
        """Remove the folders around ``keys`` that are empty, up to and including this one."""
        folders = {Path(key).parent for key in keys}
        for folder in sorted(folders.union(*(f.parents for f in folders)), reverse=True):
            with suppress(OSError):
                (self.path / folder).rmdir()

    def files(self) -> Iterator[str]:
        return _walk(self.path, "")

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        with suppress(FileNotFoundError), os.scandir(self.path / prefix) as entries:
            for entry in entries:
                if not local.DRAFT_SUFFIX.search(entry.name):
                    with suppress(FileNotFoundError):
                        yield entry.name, entry.stat().st_size

    def drafts(self) -> list[str]:
        return list(filter(local.DRAFT_SUFFIX.search, self.files()))


def _walk(folder: Path, prefix: str) -> Iterator[str]:
    # Not rglob, which would hold a folder's whole listing in memory. A folder that cannot be
    # read is another user's.
    with suppress(FileNotFoundError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(Path(entry.path), f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _swept(draft: Path) -> OSError:
    """Return the error for a draft that another run removed. It is transient, to be retried."""
    return OSError(errno.EAGAIN, "Another run removed a file that was being written", str(draft))


def _same(a: Path, b: Path) -> bool:
    """Whether two paths are one file, also across bind mounts or where case is ignored."""
    try:
        return a.samefile(b)
    except OSError:
        return a == b


def _folders_named(path: Path) -> list[Path]:
    return list(Path(os.path.normpath(path)).parents)
