"""Reading the values of a ``[cluster]`` table, with errors that name the key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta

from sepdask.cluster.connect import parse_memory
from sepdask.errors import InputError, check_bool, whole_number
from sepdask.storage.local import expand_path

# Batch systems differ in how a directive is quoted, so these values must need no quotes.
_NAME = re.compile(r"\w[\w.,:@/+=-]*", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_DURATION = re.compile(r"\d+(\.\d+)? ?[smhd]")


@dataclass(frozen=True)
class Table:
    kind: str
    values: Mapping[str, Any]
    folder: Path

    def refuse_unknown(self, keys_by_kind: Mapping[str, Sequence[str]]) -> None:
        known = ["kind", *keys_by_kind[self.kind]]
        faults = []
        for key in self.values:
            if key in known:
                continue
            close = get_close_matches(key.lower(), known, n=1)
            others = [kind for kind, keys in keys_by_kind.items() if key in keys]
            faults.append(
                f"cluster.{key} is not a key of kind = {self.kind!r}, which takes "
                f"{', '.join(known[1:])}."
                + (f" Did you mean {close[0]!r}?" if close else "")
                + (f" It belongs to kind {', '.join(others)}." if others else "")
            )
        if faults:
            raise InputError("\n".join(faults))

    def refusal(self, key: str, rule: str) -> InputError:
        found = repr(self.values[key]) if key in self.values else "missing"
        return InputError(f"cluster.{key} is {found}, but must be {rule}.")

    def count(self, key: str) -> int:
        return whole_number(f"cluster.{key}", self.values.get(key, 1))

    def flag(self, key: str, default: bool) -> bool:
        return check_bool(f"cluster.{key}", self.values.get(key, default))

    def memory(self) -> int:
        try:
            return parse_memory(self.values.get("memory", "2GiB"))
        except InputError as error:
            raise InputError(f"cluster.{error}") from None

    def text(self, key: str) -> str | None:
        if (value := self.values.get(key)) is not None and not _is_line(value):
            raise self.refusal(key, "one line of text, in quotes")
        return value

    def name(self, key: str) -> str | None:
        if (value := self.text(key)) is not None and not _NAME.fullmatch(value):
            raise self.refusal(key, "a name of letters, digits and . , : @ / + = _ - only")
        return value

    def lines(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        if not isinstance(value, list) or not all(map(_is_line, value)):
            raise self.refusal(key, "a list of texts, each of one line")
        return value

    def path(self, key: str) -> Path | None:
        value = self.text(key)
        try:
            return None if value is None else self.folder / expand_path(value)
        except RuntimeError:
            raise self.refusal(key, "a path in a home folder that exists") from None

    def seconds(self, key: str, default: str) -> int:
        """Not "1:30" or "90", which batch systems read in different units."""
        value, seconds = str(self.values.get(key, default)), 0
        if clock := _CLOCK.fullmatch(value):
            units = zip(clock.groups("0"), (86400, 3600, 60, 1), strict=True)
            seconds = sum(int(number) * unit for number, unit in units)
        elif _DURATION.fullmatch(value):
            seconds = int(parse_timedelta(value))
        if not seconds:
            raise self.refusal(key, 'a time in quotes, such as "90m", "4h" or "04:00:00"')
        return seconds


def _is_line(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.isprintable()
