"""Read the nodes of an SWC file, as tracers and spreadsheets write it."""

import math
import re

import numpy as np

from sepdask.errors import InputError, counted
from sepdask.io.labels.shapes import read_label_file

SWC_SUFFIXES = (".swc", ".swc.txt", ".eswc")
_COLUMNS = ("id", "type", "x", "y", "z", "radius", "parent")
_HEADINGS = {"n": "id", "r": "radius", "pid": "parent", "parent_id": "parent"}
_OFFSET = re.compile(r"\W*OFFSET\b[:=\s]*([-+.\d].*)", re.IGNORECASE)
_UNKNOWN = ("na", "nan", "n/a", "null", "none", "")


def read_swc(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each node's (z, y, x), its radius, and its parent's row; a root's is its own.

    An unknown radius is 0. The points include the header's ``# OFFSET``, as Janelia's tools write.
    """
    nodes: list[list[float]] = []
    rows: dict[float, int] = {}
    numbers: list[int] = []  # each node's line
    offset, order = [0.0] * 3, list(range(len(_COLUMNS)))
    lines = read_label_file(name).decode("utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(lines, start=1):
        data, _, comment = line.partition("#")
        try:
            if found := _OFFSET.fullmatch(comment):
                offset = _offset(found[1])
            fields = _fields(data)
            if not nodes and {"x", "y", "z"} <= {field.lower() for field in fields}:
                order = _column_order(fields)
            elif any(fields):
                nodes.append(node := _node(fields, order))
                numbers.append(number)
                if (before := rows.setdefault(node[0], len(rows))) < len(nodes) - 1:
                    raise ValueError(f"id {node[0]:.0f} is repeated from line {numbers[before]}")
        except ValueError as error:
            raise _refusal(name, f"line {number}: {error}") from None
    if not nodes:
        raise _refusal(name, "it has no node")
    table = np.array(nodes)
    for number, parent in zip(numbers, table[:, 6].tolist(), strict=True):
        if parent > 0 and parent not in rows:
            raise _refusal(name, f"line {number}: it has no node {parent:.0f} to be the parent")
    parents = [rows.get(parent, row) for row, parent in enumerate(table[:, 6].tolist())]
    return (table[:, 2:5] + offset)[:, ::-1], table[:, 5], np.array(parents)


def _fields(text: str, count: int = len(_COLUMNS)) -> list[str]:
    """Split a line. A comma is a decimal one if spaces, tabs or semicolons separate the columns."""
    text = re.sub(r"\s*([;,])\s+", r"\1 ", text.replace('"', "").replace("−", "-").strip())
    fields = text.split(";") if ";" in text else text.split()
    if len(fields) < count or any(field.endswith(",") for field in fields):
        fields = re.split(r"\s*,\s*|\s+", text)
    return [field.strip().replace(",", ".") for field in fields]


def _offset(text: str) -> list[float]:
    fields = list(filter(None, _fields(text, 3)))
    if len(fields) != 3:
        raise ValueError("OFFSET must be followed by x, y and z")
    return [_number(field, "OFFSET") for field in fields]


def _column_order(headings: list[str]) -> list[int]:
    """Return where each of SWC's columns is in a table with these headings."""
    known = [_HEADINGS.get(text.lower(), text.lower()) for text in headings]
    if set(_COLUMNS) <= set(known):
        return [known.index(column) for column in _COLUMNS]
    if known[2:5] != list("xyz"):
        raise ValueError("its headings are not SWC's")
    return list(range(len(_COLUMNS)))


def _node(fields: list[str], order: list[int]) -> list[float]:
    if len(fields) <= max(order):
        raise ValueError(f"it has {counted(len(fields), 'column')}")
    fields = [fields[column] for column in order]
    node = [
        0.0
        if key == "type" or (key == "radius" and text.lower() in _UNKNOWN)
        else _number(text, key)
        for key, text in zip(_COLUMNS, fields, strict=False)
    ]
    if node[0] % 1 or node[6] % 1:
        raise ValueError("its id or its parent is not a whole number")
    return node


def _number(text: str, column: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"its {column} is {text[:40]!r}, which is not a finite number")


def _refusal(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} cannot be read as SWC: {cause}. Each line must hold a node's id, type, x, y, z, "
        "radius and parent, or begin with #."
    )
