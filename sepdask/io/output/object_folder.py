"""An output's folder in an object store.

A store cannot rename a folder, so creating an output takes steps. One conditional put of a
*claim*, which holds all the metadata, decides between runs that start together. Any run can then
write that metadata out, the root last, so the death of the winner holds no other run up.
"""

import errno
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sepdask.errors import InputError, JobError, OutputExistsError
from sepdask.io.output.folder import Item, OutputFolder, Result
from sepdask.io.output.formats import FORMATS, OME_04
from sepdask.io.output.metadata_copy import COPY_GROUP
from sepdask.storage.access import WRITABLE, Access
from sepdask.storage.locations import Url
from sepdask.storage.ranges import LONGEST_REQUEST, concurrently
from sepdask.storage.stores import filesystem

_CLAIM = ".sepdask-claim"
_ROOTS = [form.group_file for form in FORMATS.values()]
_NODE_FILES = {name for form in FORMATS.values() for name in (form.group_file, form.array_file)}
_DELETED_AT_ONCE = 256


@dataclass(frozen=True)
class ObjectFolder(OutputFolder):
    url: Url

    @classmethod
    def of(cls, url: str) -> "ObjectFolder":
        scheme, _, path = url.partition("://")
        if scheme.lower() not in WRITABLE:
            raise InputError(
                f"{url} cannot be written to. An output is a path, or a URL that begins with "
                "s3://, gs:// or az://."
            )
        parts = path.rstrip("/").split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts) or set("*?") & set(path):
            raise InputError(
                f"{url} cannot hold an output. Give a bucket and a name in it, as in "
                f"{scheme}://bucket/result.ome.zarr, with no '//', '..', '*' or '?'."
            )
        access = Access.to(url)
        filesystem(url, access)  # which refuses a store whose package is missing
        return cls(Url(f"{WRITABLE[scheme.lower()]}://{'/'.join(parts)}", access))

    @property
    def location(self) -> str:
        return self.url.text

    @property
    def path(self) -> str:
        """It begins with the bucket."""
        return self.location.partition("://")[2]

    def parents(self) -> list[OutputFolder]:
        return [ObjectFolder(url) for url in self.url.parents[:-1]]

    def each(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        size: Callable[[Item], int] = lambda _: 0,
    ) -> Iterator[Result]:
        return concurrently(function, items, size)

    def _relation_to(self, location: str) -> str | None:
        scheme, _, path = location.partition("://")
        if WRITABLE.get(scheme.lower()) != self.location.partition("://")[0]:
            return None
        own, other = f"{self.path}/", f"{path.rstrip('/')}/"
        if own == other:
            return "is"
        if other.startswith(own):
            return "contains"
        return "lies inside" if own.startswith(other) else None

    def is_vacant(self) -> bool:
        # Listed first: a claim precedes every other file, and goes only after the root has come.
        entries = self.url.entries()
        return not any(e["size"] or e["name"] != self.path for e in entries) or self.is_half_made()

    def is_half_made(self) -> bool:
        return self.exists(_CLAIM) and not self._has_root()

    def _has_root(self) -> bool:
        return any(map(self.exists, _ROOTS))

    def check_creatable(self) -> None:
        bucket = self.url.parents[-1]
        try:
            if bucket.exists():
                return
            reason = "it does not exist"
        except OSError as error:
            if error.errno == errno.EACCES:  # keys that are good for a prefix may not be for this
                return
            reason = str(error.strerror)
        raise InputError(
            f"The output {self} cannot be created in the bucket {bucket.name}: {reason}. "
            "Make the bucket, or check its name and the endpoint."
        )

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
        if self._has_root():
            return False
        if standing is None:
            raise OSError(errno.EAGAIN, "Another run removed the claim to the output")
        if standing["clearing"]:
            raise OutputExistsError(
                f"{self} is being replaced, or a run was killed while replacing it. "
                "If none is running, start again with --overwrite (overwrite=True)."
            )
        documents = standing["documents"]
        # Zarr 2's attributes first, or a group would for a while not say that it is unfinished.
        nodes = set(filter(_is_node, documents))
        roots = nodes.intersection(_ROOTS)
        for keys in (documents.keys() - nodes, nodes - roots, roots):
            # Never over a document, which a quicker run may have marked as finished.
            list(self.each(lambda key: self._write_if_absent(key, documents[key]), keys))
        return bool(standing["run"] == run)

    def _clear(self, run: str) -> None:
        """Metadata goes first, so that no reader takes half an image for a whole one."""
        for key in (*_ROOTS, OME_04.key("")):
            self.delete(key)
        found = self.url.request(lambda fs: fs.find(self.path))
        paths = [path for path in found if path != f"{self.path}/{_CLAIM}"]
        metadata = [path for path in paths if _is_node(path)]
        rest = [path for path in paths if not _is_node(path)]
        for group in (metadata, rest):
            for start in range(0, len(group), _DELETED_AT_ONCE):
                self._confirm_claim(run)
                batch = group[start : start + _DELETED_AT_ONCE]
                # One by one: fsspec's rm takes names for patterns, and hides some failures.
                list(self.each(self.delete, (path[len(self.path) + 1 :] for path in batch)))
        self._confirm_claim(run)

    def _confirm_claim(self, run: str) -> None:
        if (self.read_json(_CLAIM) or {}).get("run") != run:
            raise JobError(f"Another run is replacing {self} too. Let that one finish.")

    def _write_if_absent(self, key: str, document: Any) -> None:
        content = json.dumps(document, indent=2).encode()
        try:
            self.url.request(lambda fs: fs.pipe_file(f"{self.path}/{key}", content, mode="create"))
        except OSError:
            # Stores differ in how they say that the condition failed.
            if not self.exists(key):
                raise

    def read(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.url / key).read_bytes()
        return None

    def read_pieces(self, key: str) -> Iterator[bytes]:
        file = self.url / key
        size = file.stamp()[0]
        spans = ((a, min(a + LONGEST_REQUEST, size)) for a in range(0, size, LONGEST_REQUEST))
        return self.each(lambda span: file.read_range(*span), spans, lambda _: LONGEST_REQUEST)

    def exists(self, key: str) -> bool:
        return (self.url / key).exists()

    def write(self, key: str, pieces: Iterable[bytes]) -> None:
        (self.url / key).write_bytes(b"".join(pieces))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.url.request(lambda fs: fs.rm_file(f"{self.path}/{key}"))

    def remove(self) -> None:
        found = self.url.request(lambda fs: fs.find(self.path))
        keys = {path[len(self.path) + 1 :] for path in found}
        roots = keys & {*_ROOTS, OME_04.key("")}
        metadata = set(filter(_is_node, keys)) | roots
        # The record goes before the shards, so that it never vouches for one that is gone.
        entries = {key for key in keys - metadata if key.startswith(f"{COPY_GROUP}/")}
        for group in (entries, keys - metadata - entries, metadata - roots, roots):
            list(self.each(self.delete, group))

    def folders(self, prefix: str) -> list[str]:
        return sorted(_name(e) for e in (self.url / prefix).entries() if e["type"] == "directory")

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((_name(e), e["size"]) for e in (self.url / prefix).entries() if e["type"] == "file")

    def sweep_siblings(self) -> None:
        with suppress(OSError):
            if self.exists(_CLAIM) and self._has_root():
                self.delete(_CLAIM)

    def sweep(self) -> None:
        """An object appears whole, so a killed writer leaves no part of one."""


def _is_node(key: str) -> bool:
    """Whether this file makes its folder a group or an array."""
    return key.rpartition("/")[2] in _NODE_FILES


def _name(entry: Mapping[str, Any]) -> str:
    return entry["name"].rpartition("/")[2]
