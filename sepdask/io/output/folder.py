"""The folder that holds an output: files by key, each of which appears whole or not at all."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from sepdask.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


class OutputFolder(ABC):
    """Picklable, and the same place on every worker. Failures of its storage are OSErrors."""

    @staticmethod
    def at(out: str | os.PathLike[str]) -> "OutputFolder":
        from sepdask.io.output.local_folder import LocalFolder
        from sepdask.io.output.object_folder import ObjectFolder

        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise InputError(f"out is {out!r}, but must be a path such as 'result.ome.zarr'.")
        location = os.fspath(out).removeprefix("file://")
        if "://" in location:
            return ObjectFolder.of(location)
        return LocalFolder(Path(os.path.realpath(Path(location).expanduser())))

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
        """As `map`, for requests in any order. A store runs ahead, by the results' ``size``."""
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

    @abstractmethod
    def parents(self) -> list["OutputFolder"]:
        """The folders around this one, nearest first."""

    @abstractmethod
    def _relation_to(self, location: str) -> str | None:
        """Whether this folder "is", "contains" or "lies inside" ``location``."""

    @abstractmethod
    def is_vacant(self) -> bool:
        """Whether an output can be made here without touching anything of the user's."""

    def is_half_made(self) -> bool:
        """Whether a run was killed inside `create`, where that takes more than one step."""
        return False

    @abstractmethod
    def check_creatable(self) -> None:
        """Refuse a place where `create` is sure to fail. Writes nothing."""

    @abstractmethod
    def create(self, documents: Mapping[str, Any], *, replace: bool) -> bool:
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
    def remove(self) -> None:
        """Delete the whole folder. What a killed call leaves is nothing, or still an output."""

    @abstractmethod
    def folders(self, prefix: str) -> list[str]:
        """The names of the folders directly under ``prefix``, in order."""

    @abstractmethod
    def sizes(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The name and the bytes of each finished file directly under ``prefix``."""

    @abstractmethod
    def sweep_siblings(self) -> None:
        """Remove what killed runs left of making or replacing the output, which now exists."""

    @abstractmethod
    def sweep(self) -> None:
        """Remove what killed writers left half written. One that is alive writes it again."""
