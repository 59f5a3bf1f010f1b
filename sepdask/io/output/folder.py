"""The folder that holds an output: files by key, each of which appears whole or not at all."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from sepdask.errors import InputError
from sepdask.storage.local import real_path

Item = TypeVar("Item")
Result = TypeVar("Result")

CLAIM = ".sepdask-claim"
"""In an object store, the file that decides which run creates the output."""


class OutputFolder(ABC):
    """A local folder or a prefix in an object store. It is picklable, and raises OSError."""

    @staticmethod
    def at(out: str | os.PathLike[str]) -> "OutputFolder":
        from sepdask.io.output.local_folder import LocalFolder
        from sepdask.io.output.object_folder import ObjectFolder

        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise InputError(f"out is {out!r}, but must be a path such as 'result.ome.zarr'.")
        location = os.fspath(out).removeprefix("file://")
        if "://" in location:
            return ObjectFolder.of(location)
        return LocalFolder(real_path(location))

    def __str__(self) -> str:
        return str(self.location)

    def refuse_overlap(self, role: str, item: object) -> None:
        """Refuse an output that is, contains or lies inside ``item``, if that is a place."""
        if not isinstance(item, str | os.PathLike):
            return
        location = os.fspath(item).removeprefix("file://")
        if relation := self._relation_to(location):
            raise InputError(
                f"The output {self} {relation} the {role}, {location}, and inputs are never "
                "changed. Choose another place for the output."
            )

    def each(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        size: Callable[[Item], int] = lambda _: 0,
    ) -> Iterator[Result]:
        """Return ``map(function, items)``. A store runs calls ahead, limited by their ``size``."""
        return map(function, items)

    def read_json(self, key: str) -> Any:
        """The document at ``key``, or None if there is none."""
        try:
            return json.loads(self.read(key) or b"")
        except ValueError:
            return None

    def write_json(self, key: str, document: Any) -> None:
        self.write(key, [json.dumps(document, indent=2).encode()])

    @property
    @abstractmethod
    def location(self) -> Path | str:
        """An absolute path, or a URL."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of the location."""

    @abstractmethod
    def sibling(self, name: str) -> "OutputFolder":
        """Return the folder of that name beside this one."""

    @abstractmethod
    def parents(self) -> list["OutputFolder"]:
        """The folders around this one, nearest first."""

    @abstractmethod
    def _relation_to(self, location: str) -> str | None:
        """Whether this folder "is", "contains" or "lies inside" ``location``."""

    @abstractmethod
    def is_vacant(self) -> bool:
        """Whether an output can be made here without touching anything of the user's."""

    @abstractmethod
    def check_creatable(self) -> None:
        """Refuse a place where `create` is sure to fail. Writes nothing."""

    @abstractmethod
    def create(self, documents: Mapping[str, Any]) -> bool:
        """Make the folder with its JSON ``documents``. False if another run got there first."""

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """The file at ``key``, or None if there is none."""

    @abstractmethod
    def read_pieces(self, key: str) -> Iterator[bytes]:
        """The file at ``key``, which must exist."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def write(self, key: str, pieces: Iterable[bytes]) -> None:
        """Store a file, which survives a power cut once this returns."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def delete_all(self, keys: Sequence[str]) -> None:
        """Delete those of the files that exist, and the folders that this leaves empty."""

    @abstractmethod
    def move_all(self, keys: Sequence[str], target: "OutputFolder") -> None:
        """Move those of the files that exist to the same keys in a `sibling`."""

    @abstractmethod
    def files(self) -> Iterator[str]:
        """Yield the key of every file at any depth. A link counts as a file."""

    @abstractmethod
    def folders(self, prefix: str) -> list[str]:
        """The names of the folders directly under ``prefix``, in order."""

    @abstractmethod
    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The name and the bytes of each finished file directly under ``prefix``."""

    @abstractmethod
    def sweep_siblings(self) -> None:
        """Remove what killed runs left of creating the output, which now exists."""

    @abstractmethod
    def drafts(self) -> list[str]:
        """Return the keys of the files that are named as `atomic_write` names unfinished ones."""
