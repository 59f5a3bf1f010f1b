"""An output's folder in an object store.

A store cannot rename a folder, so creating an output takes steps. One conditional put of a
*claim*, which holds all the metadata, decides between runs that start together. Any run can then
write that metadata out, the root last, so the death of the winner holds no other run up.
"""

import errno
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sepdask.errors import InputError, JobError, OutputExistsError
from sepdask.io.output_folder import OutputFolder
from sepdask.io.remote import WRITABLE, as_os_errors, filesystem
from sepdask.io.retries import with_retries

_CLAIM = ".sepdask-claim"
_ROOT = "zarr.json"
_DELETED_AT_ONCE = 256


@dataclass(frozen=True)
class ObjectFolder(OutputFolder):
    """``path`` begins with the bucket."""

    scheme: str
    path: str

    @classmethod
    def of(cls, url: str) -> "ObjectFolder":
        scheme, _, path = url.partition("://")
        if scheme.lower() not in WRITABLE:
            raise InputError(
                f"{url} cannot be written to. An output is a path, or a URL that begins with "
                "s3://, gs:// or az://."
            )
        parts = path.rstrip("/").split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts) or set("*?[") & set(path):
            raise InputError(
                f"{url} cannot hold an output. Give a bucket and a name in it, as in "
                f"{scheme}://bucket/result.ome.zarr, with no '//', '..', '*', '?' or '['."
            )
        filesystem(url)  # which refuses a store whose package is missing
        return cls(WRITABLE[scheme.lower()], "/".join(parts))

    @property
    def location(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def _store(self) -> Any:
        return filesystem(self.location)

    def _at(self, key: str) -> str:
        return f"{self.path}/{key}".rstrip("/")

    def parents(self) -> list[OutputFolder]:
        parts = self.path.split("/")
        return [
            ObjectFolder(self.scheme, "/".join(parts[:n])) for n in range(len(parts) - 1, 1, -1)
        ]

    def _relation_to(self, location: str) -> str | None:
        scheme, _, path = location.partition("://")
        if WRITABLE.get(scheme.lower()) != self.scheme:
            return None
        own, other = f"{self.path}/", f"{path.rstrip('/')}/"
        if own == other:
            return "is"
        if other.startswith(own):
            return "contains"
        return "lies inside" if own.startswith(other) else None

    def is_vacant(self) -> bool:
        # Listed first: a claim precedes every other file, and goes only after the root has come.
        entries = self._list("")
        return not any(e["size"] or e["name"] != self.path for e in entries) or self.is_half_made()

    def is_half_made(self) -> bool:
        return self.exists(_CLAIM) and not self.exists(_ROOT)

    def check_creatable(self) -> None:
        bucket = self.path.partition("/")[0]

        def look() -> None:
            # Keys that are good for one prefix may not be good for the bucket itself.
            with as_os_errors(), suppress(PermissionError):
                self._store.info(bucket)

        try:
            with_retries(look)
        except OSError as error:
            reason = "it does not exist" if isinstance(error, FileNotFoundError) else error.strerror
            raise InputError(
                f"The output {self} cannot be created in the bucket {bucket}: {reason}. "
                "Make the bucket, or check its name and the endpoint."
            ) from None

    def create(self, documents: Mapping[str, Any], *, replace: bool) -> bool:
        run = uuid.uuid4().hex
        claim = {"run": run, "clearing": replace, "documents": documents}
        if replace:
            self.write_json(_CLAIM, claim)
            self._clear(run)
            self.write_json(_CLAIM, claim | {"clearing": False})
        else:
            self._write_if_absent(_CLAIM, claim)
        standing = self.read_json(_CLAIM)
        if self.exists(_ROOT):
            return False
        if standing is None:
            raise OSError(errno.EAGAIN, "Another run removed the claim to the output")
        if standing["clearing"]:
            raise OutputExistsError(
                f"{self} is being replaced, or a run was killed while replacing it. "
                "If none is running, start again with --overwrite (overwrite=True)."
            )
        for key in sorted(standing["documents"], key=lambda key: key == _ROOT):
            # Never over a document, which a quicker run may have marked as finished.
            self._write_if_absent(key, standing["documents"][key])
        return bool(standing["run"] == run)

    def _clear(self, run: str) -> None:
        """Metadata goes first, so that no reader takes half an image for a whole one."""
        self.delete(_ROOT)
        with as_os_errors():
            paths = [path for path in self._store.find(self.path) if path != self._at(_CLAIM)]
        metadata = [path for path in paths if path.endswith(f"/{_ROOT}")]
        rest = [path for path in paths if not path.endswith(f"/{_ROOT}")]
        for group in (metadata, rest):
            for start in range(0, len(group), _DELETED_AT_ONCE):
                self._confirm_claim(run)
                with as_os_errors():
                    self._store.rm(group[start : start + _DELETED_AT_ONCE])
        self._confirm_claim(run)

    def _confirm_claim(self, run: str) -> None:
        if (self.read_json(_CLAIM) or {}).get("run") != run:
            raise JobError(f"Another run is replacing {self} too. Let that one finish.")

    def _write_if_absent(self, key: str, document: Any) -> None:
        content = json.dumps(document, indent=2).encode()
        try:
            with as_os_errors():
                self._store.pipe_file(self._at(key), content, mode="create")
        except OSError:
            # Stores differ in how they say that the condition failed.
            if not self.exists(key):
                raise

    def read(self, key: str) -> bytes | None:
        with as_os_errors(), suppress(FileNotFoundError):
            return self._store.cat_file(self._at(key))
        return None

    def read_pieces(self, key: str) -> Iterator[bytes]:
        with as_os_errors():
            content = self._store.cat_file(self._at(key))
        yield content

    def exists(self, key: str) -> bool:
        # Not fsspec's exists, which in some stores takes any failure for absence.
        with as_os_errors(), suppress(FileNotFoundError):
            self._store.info(self._at(key))
            return True
        return False

    def write(self, key: str, pieces: Iterable[bytes]) -> None:
        with as_os_errors():
            self._store.pipe_file(self._at(key), b"".join(pieces))

    def delete(self, key: str) -> None:
        with as_os_errors(), suppress(FileNotFoundError):
            self._store.rm_file(self._at(key))

    def folders(self, prefix: str) -> list[str]:
        return sorted(_name(entry) for entry in self._list(prefix) if entry["type"] == "directory")

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((_name(e), e["size"]) for e in self._list(prefix) if e["type"] == "file")

    def _list(self, prefix: str) -> list[dict[str, Any]]:
        with as_os_errors(), suppress(FileNotFoundError):
            entries = self._store.ls(self._at(prefix), detail=True)
            return [entry | {"name": entry["name"].rstrip("/")} for entry in entries]
        return []

    def sweep_siblings(self) -> None:
        with suppress(OSError):
            if self.exists(_CLAIM) and self.exists(_ROOT):
                self.delete(_CLAIM)

    def sweep(self) -> None:
        """An object appears whole, so a killed writer leaves no part of one."""


def _name(entry: Mapping[str, Any]) -> str:
    return entry["name"].rpartition("/")[2]
