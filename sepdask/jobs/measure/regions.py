"""An atlas: the image of its regions, and their names and parents from a structure list."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sepdask.errors import InputError, SepdaskWarning, counted
from sepdask.io.image.coarse_masks import with_values
from sepdask.io.image.image import Image
from sepdask.io.image.opening import open_aligned
from sepdask.io.labels.columns import Row, read_rows
from sepdask.io.labels.shapes import read_label_file

NOT_AN_ANNOTATION = "Give the atlas's annotation, resampled by nearest neighbours."
"""The remedy for an atlas that looks like intensities."""

_IDS = ("id", "structure_id", "region_id", "region", "label")
_NAMES = ("name", "structure_name", "region_name", "safe_name", "full_structure_name")
_ACRONYMS = ("acronym", "abbreviation")
_PARENTS = ("parent_structure_id", "parent_id", "parent")
_NO_PARENT = ("", "none", "null", "nan", "na", "n/a", "-1")


def open_regions(item: Any, like: Image, axes: str | None, level: int | None) -> Image:
    """Open an atlas, which may be coarser than ``like``, as a label image of that shape."""
    try:
        return with_values(open_aligned(item, like, "mask", axes=axes, level=level))
    except InputError as error:
        raise InputError(f"regions are placed as a mask is, and that fails. {error}") from None


class Structure(NamedTuple):
    name: str
    acronym: str = ""
    parent: int | None = None


@dataclass(frozen=True)
class Structures:
    """The regions of a structure list, by their values in the atlas. Empty if there is no list."""

    by_id: Mapping[int, Structure] = field(default_factory=dict)
    source: str = ""

    @classmethod
    def read(cls, path: Any, *, has_atlas: bool) -> Structures:
        """Read Allen's or BrainGlobe's JSON or CSV, or any CSV with ``id`` and ``name``."""
        if path is None:
            return cls()
        if not has_atlas:
            raise InputError("region_names names the values of an atlas, so give regions too.")
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"region_names is {path!r}, but must be the path of a file.")
        name = os.fspath(path)
        by_id: dict[int, Structure] = {}
        is_json = name.partition("?")[0].lower().endswith(".json")
        for value, structure in _json_structures(name) if is_json else _csv_structures(name):
            if by_id.setdefault(value, structure) != structure:
                raise InputError(f"{name} lists the id {value} twice, differently. Remove one.")
        if not by_id:
            raise InputError(f"{name} lists no region. Give the atlas's structure list.")
        structures = cls(by_id, name)
        for value in by_id:
            structures.lineage(value)  # which refuses a loop
        return structures

    @property
    def columns(self) -> dict[str, Any]:
        """The types of the columns that `describe` gives, as a table needs them."""
        names = ("region_name", "region_acronym", "parent_region")
        return dict.fromkeys(names if self.by_id else (), object)

    def describe(self, regions: Sequence[Any] | np.ndarray) -> dict[str, np.ndarray]:
        """Return those columns for these regions. They are empty for one that is not listed."""
        rows = [self.by_id.get(region, Structure("")) for region in np.array(regions, object)]
        cells = [(s.name, s.acronym, "" if s.parent is None else str(s.parent)) for s in rows]
        return dict(zip(self.columns, np.array(cells, object).reshape(-1, 3).T, strict=False))

    def lineage(self, region: int) -> list[int]:
        """Return ``region``, its parent, and so on up to the root."""
        line = [region]
        while (found := self.by_id.get(line[-1])) and found.parent in self.by_id:
            assert found.parent is not None
            if found.parent in line:
                raise InputError(f"In {self.source}, {found.parent} is its own ancestor. Fix that.")
            line.append(found.parent)
        return line

    def with_parents(self, sums: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Return, in order of id, each region's and ancestor's sum over itself and all below it.

        Warns if the list lacks some of the regions, as it may then be another atlas's.
        """
        totals: dict[int, np.ndarray] = {}
        for region, row in sums.items():
            for member in self.lineage(region):
                totals[member] = totals.get(member, 0) + row
        if self.by_id and (unknown := sorted(sums.keys() - self.by_id.keys() - {0})):
            warnings.warn(
                f"The atlas has {counted(len(unknown), 'value')} that {self.source} does not list, "
                f"such as {unknown[0]}. They have no name, and count towards no parent. Check that "
                "the list is this atlas's, and that the atlas was resampled by nearest neighbours "
                "and stored as 32-bit integers.",
                SepdaskWarning,
                stacklevel=2,
            )
        return dict(sorted(totals.items()))


def _json_structures(name: str) -> list[tuple[int, Structure]]:
    def walk(node: Any, above: int | None) -> Iterator[tuple[int, Structure]]:
        if isinstance(node, list):
            for each in node:
                yield from walk(each, above)
        elif "msg" in node:  # an answer of Allen's API
            yield from walk(node["msg"], above)
        else:
            value, parent = int(node["id"]), node.get("parent_structure_id", above)
            if parent is None:
                parent = _parent_in_path(str(node.get("structure_id_path", "")))
            acronym = str(node.get("acronym") or "")
            yield value, Structure(str(node["name"]), acronym, parent and int(parent))
            yield from walk(node.get("children") or [], value)

    content = read_label_file(name)
    try:
        return list(walk(json.loads(content), None))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{name} is not a structure list ({type(error).__name__}: {error}). Give Allen's "
            "structure graph or BrainGlobe's structures.json, whose entries have an id and a name."
        ) from None


def _csv_structures(name: str) -> Iterator[tuple[int, Structure]]:
    def column(row: Row, spellings: Sequence[str]) -> str:
        return next((each for each in spellings if each in row.cells), spellings[0])

    def whole(row: Row, heading: str) -> int:
        if (value := row.number(heading)) % 1:
            raise row.refusal(f"its {heading} is {value}, but must be a whole number")
        return int(value)

    def is_header(headings: Any) -> bool:
        return all(set(spellings) & set(headings) for spellings in (_IDS, _NAMES))

    for row in read_rows(name, is_header, "id and name, and perhaps parent_structure_id"):
        parent = _parent_in_path(row.cells.get("structure_id_path", ""))
        if row.cells.get(heading := column(row, _PARENTS), "").lower() not in _NO_PARENT:
            parent = whole(row, heading)
        texts = (row.cells.get(column(row, spellings), "") for spellings in (_NAMES, _ACRONYMS))
        yield whole(row, column(row, _IDS)), Structure(next(texts), next(texts), parent)


def _parent_in_path(path: str) -> int | None:
    """Return the last but one of the ids in a path such as ``/997/8/567/``."""
    ids = re.findall(r"\d+", path)
    return int(ids[-2]) if len(ids) > 1 else None
