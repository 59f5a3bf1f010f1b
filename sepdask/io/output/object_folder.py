"""An output's folder in an object store.

A store cannot rename a folder, so creating an output takes steps. One conditional put of a
*claim*, which holds all the metadata, decides between runs that start together. Any run can then
write that metadata out, the root last, so the death of the winner holds no other run up.
"""

import errno
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sepdask.errors import InputError, OutputExistsError
from sepdask.io.output.folder import CLAIM, Item, OutputFolder, Result
from sepdask.io.output.formats import FORMATS
from sepdask.storage.access import WRITABLE, Access, object_path, store_of
from sepdask.storage.locations import Url
from sepdask.storage.ranges import LONGEST_REQUEST, concurrently
from sepdask.storage.stores import filesystem

_ROOTS = [form.group_file for form in FORMATS.values()]
_NODE_FILES = {name for form in FORMATS.values() for name in (form.group_file, form.array_file)}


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
        """The bucket and the prefix."""
        return self.url.path

    @property
    def name(self) -> str:
        return self.url.name

    def sibling(self, name: str) -> OutputFolder:
        return ObjectFolder(self.url.parents[0] / name)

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
        if store_of(location) != store_of(self.location):
            return None
        own, other = f"{self.path}/", f"{object_path(location).rstrip('/')}/"
        if own == other:
            return "is"
        if other.startswith(own):
            return "contains"
        return "lies inside" if own.startswith(other) else None

    def is_vacant(self) -> bool:
        # Listed first: a claim precedes every other file, and goes only after the root has come.
        entries = self.url.entries()
        return not any(e["size"] or e["name"] != self.path for e in entries) or self._is_half_made()

    def _is_half_made(self) -> bool:
        return self.exists(CLAIM) and not self._has_root()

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

    def create(self, documents: Mapping[str, Any]) -> bool:
        run = uuid.uuid4().hex
        self._write_if_absent(CLAIM, {"run": run, "documents": documents})
        standing = self.read_json(CLAIM)
        if self._has_root():
            return False
        if standing is None:
            raise OSError(errno.EAGAIN, "Another run removed the claim to the output")
        if standing.get("clearing"):
            raise OutputExistsError(
                f"An earlier sepdask was killed while it cleared {self}. Delete what is left "
                "there, or choose another output."
            )
        documents = standing["documents"]
        # Zarr 2's attributes first, or a group would for a while not say that it is unfinished.
        nodes = set(filter(_is_node, documents))
        roots = nodes.intersection(_ROOTS)
        for keys in (documents.keys() - nodes, nodes - roots, roots):
            # Never over a document, which a quicker run may have marked as finished.
            list(self.each(lambda key: self._write_if_absent(key, documents[key]), keys))
        return bool(standing["run"] == run)

    def _write_if_absent(self, key: str, document: Any) -> None:
        (self.url / key).write_if_absent(json.dumps(document, indent=2).encode())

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

    def delete_all(self, keys: Sequence[str]) -> None:
        # One by one: fsspec's rm takes names for patterns, and hides some failures.
        list(self.each(self.delete, keys))

    def move_all(self, keys: Sequence[str], target: OutputFolder) -> None:
        def move(key: str) -> None:
            with suppress(FileNotFoundError):
                self._copy(key, target)
            self.delete(key)

        list(self.each(move, keys, lambda _: LONGEST_REQUEST))

    def _copy(self, key: str, target: OutputFolder) -> None:
        if store_of(self.location) == "az":  # whose own copy may still be pending when it returns
            target.write(key, [(self.url / key).read_bytes()])
        else:
            self.url.request(lambda fs: fs.cp_file(f"{self.location}/{key}", f"{target}/{key}"))

    def files(self) -> Iterator[str]:
        return iter(self.url.files())

    def folders(self, prefix: str) -> list[str]:
        return sorted(_name(e) for e in (self.url / prefix).entries() if e["type"] == "directory")

    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        return ((_name(e), e["size"]) for e in (self.url / prefix).entries() if e["type"] == "file")

    def sweep_siblings(self) -> None:
        with suppress(OSError):
            if self.exists(CLAIM) and self._has_root():
                self.delete(CLAIM)

    def drafts(self) -> list[str]:
        return []  # an object appears whole or not at all


def _is_node(key: str) -> bool:
    """Whether this file makes its folder a group or an array."""
    return key.rpartition("/")[2] in _NODE_FILES


def _name(entry: Mapping[str, Any]) -> str:
    return entry["name"].rpartition("/")[2]
