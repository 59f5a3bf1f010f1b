"""The folder that holds an output: files by key, each of which appears whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepdask.errors import InputError

_PARTIAL = ".partial"


@dataclass(frozen=True)
class OutputFolder:
    """``path`` is absolute, with no symbolic links, so that it means the same to workers."""

    path: Path

    @classmethod
    def at(cls, out: str | os.PathLike[str]) -> "OutputFolder":
        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise InputError(f"out is {out!r}, but must be a path such as 'result.ome.zarr'.")
        if "://" in os.fspath(out):
            raise InputError("out is a URL, but must be a path on a local or shared file system.")
        return cls(Path(os.path.realpath(Path(out).expanduser())))

    def __str__(self) -> str:
        return str(self.path)

    def refuse_overlap(self, role: str, location: str | os.PathLike[str]) -> None:
        """Refuse an output that is, contains or lies inside the input at ``location``."""
        location = os.fspath(location).removeprefix("file://")
        if "://" in location:
            return
        named = Path(location).expanduser().absolute()
        real = Path(os.path.realpath(named))
        if _same(self.path, real):
            relation = "is"
        # By its name too: replacing the output would take a link to the input with it.
        elif any(_same(self.path, p) for p in (*real.parents, *_folders_named(named))):
            relation = "contains"
        elif any(_same(real, parent) for parent in self.path.parents):
            relation = "lies inside"
        else:
            return
        raise InputError(
            f"The output {self} {relation} the {role}, {location}, and inputs are never "
            "changed. Choose another place for the output."
        )

    def is_vacant(self) -> bool:
        """Whether nothing is there, or only an empty folder."""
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
        """Make the folder with its JSON ``documents``, in one step. False if it is taken."""
        draft = OutputFolder(self._sibling("new"))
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
        """Remove what runs left beside the output, if killed while making or replacing it."""
        with suppress(OSError):
            for path in list(self.path.parent.glob(f".sepdask-???-{self._tag}-*")):
                with suppress(OSError):
                    # Moved first, so that a run that is alive cannot publish half of its draft.
                    shutil.rmtree(path.rename(self._sibling("old")), ignore_errors=True)

    def read(self, key: str) -> bytes | None:
        """The file at ``key``, or None if there is none."""
        try:
            return (self.path / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_json(self, key: str) -> Any:
        """The document at ``key``, or None if there is none."""
        try:
            return json.loads(self.read(key) or b"")
        except ValueError:
            return None

    def write_json(self, key: str, document: Any) -> None:
        self.write(key, [json.dumps(document, indent=2).encode()])

    def write(self, key: str, pieces: Iterable[bytes]) -> None:
        """Store a file, which survives a power cut once this returns."""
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

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The name and the bytes of each finished file directly under ``prefix``."""
        with suppress(FileNotFoundError), os.scandir(self.path / prefix) as entries:
            for entry in entries:
                if not entry.name.endswith(_PARTIAL):
                    with suppress(FileNotFoundError):
                        yield entry.name, entry.stat().st_size

    def sweep(self) -> None:
        """Remove what killed writers left half written. One that is alive writes it again."""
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
