"""Where each version of OME-Zarr keeps a node's metadata: 0.5 is Zarr 3, and 0.4 is Zarr 2."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Documents = dict[str, Any]
"""Metadata files of an output, by key."""

DEEPEST_NESTING = 3
"""The most groups that lie around one of its arrays: OUTPUT/labels/segmentation/0."""


@dataclass(frozen=True)
class Format(ABC):
    """The names of the files that make a folder a group or an array, and hold its attributes.

    ``entry_name`` is that of a numbered shard's file in a record.
    """

    ome_version: str
    group_file: str
    array_file: str
    attributes_file: str
    entry_name: str
    has_shards: bool

    def key(self, path: str) -> str:
        """Return the key of the file with a node's attributes. The root's ``path`` is empty."""
        return f"{path}/{self.attributes_file}".lstrip("/")

    def attributes(self, document: Any) -> dict[str, Any]:
        """Return the attributes in a metadata file (not a copy), or {} if it is malformed."""
        found = self._attributes(document) if isinstance(document, dict) else None
        return found if isinstance(found, dict) else {}

    @abstractmethod
    def _attributes(self, document: dict[str, Any]) -> Any: ...

    @abstractmethod
    def group(self, path: str, attributes: dict[str, Any]) -> Documents:
        """Return a group's metadata files, given its attributes as in OME-Zarr 0.5."""

    @abstractmethod
    def is_group(self, path: str, read: Callable[[str], Any]) -> bool: ...

    @abstractmethod
    def is_array(self, path: str, documents: Documents) -> bool: ...


class _Zarr3(Format):
    def _attributes(self, document: dict[str, Any]) -> Any:
        return document.get("attributes")

    def group(self, path: str, attributes: dict[str, Any]) -> Documents:
        return {self.key(path): {"zarr_format": 3, "node_type": "group", "attributes": attributes}}

    def is_group(self, path: str, read: Callable[[str], Any]) -> bool:
        document = read(self.key(path))
        return isinstance(document, dict) and document.get("node_type") == "group"

    def is_array(self, path: str, documents: Documents) -> bool:
        return documents.get(self.key(path), {}).get("node_type") == "array"


class _Zarr2(Format):
    def _attributes(self, document: dict[str, Any]) -> Any:
        return document

    def group(self, path: str, attributes: dict[str, Any]) -> Documents:
        """Return a group's metadata files. OME's keys go to the top level, each with a version."""
        others = dict(attributes)
        ome = {name: value for name, value in others.pop("ome", {}).items() if name != "version"}
        version = {"version": self.ome_version}
        if "multiscales" in ome:
            ome["multiscales"] = [version | image for image in ome["multiscales"]]
        ome |= {name: version | ome[name] for name in ("image-label", "omero") if name in ome}
        return {self.key(path): ome | others, self._group_key(path): {"zarr_format": 2}}

    def _group_key(self, path: str) -> str:
        return f"{path}/{self.group_file}".lstrip("/")

    def is_group(self, path: str, read: Callable[[str], Any]) -> bool:
        is_marked = read(self._group_key(path)) == {"zarr_format": 2}
        return is_marked and isinstance(read(self.key(path)), dict)

    def is_array(self, path: str, documents: Documents) -> bool:
        return f"{path}/{self.array_file}" in documents


OME_05 = _Zarr3("0.5", "zarr.json", "zarr.json", "zarr.json", "c.{}.0.0", has_shards=True)
OME_04 = _Zarr2("0.4", ".zgroup", ".zarray", ".zattrs", "{}.0", has_shards=False)
FORMATS = {form.ome_version: form for form in (OME_05, OME_04)}


def attributes_at(path: str, read: Callable[[str], Any]) -> dict[str, Any]:
    """Return the attributes of the node at ``path``, in either format, or {}."""
    found = (form.attributes(read(form.key(path))) for form in FORMATS.values())
    return next(filter(None, found), {})


def ome_attributes(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return OME's attributes, which 0.5 keeps under one key and 0.4 does not."""
    return attributes.get("ome", attributes)
