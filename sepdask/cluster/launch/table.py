"""The types of a ``[cluster]`` table's values. Each refuses a bad value by its key."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from dask.utils import parse_timedelta
from pydantic import PlainValidator, ValidationInfo

from sepdask.cluster.connect import parse_memory
from sepdask.errors import InputError, check_bool, whole_number
from sepdask.storage.local import expand_path

# Batch systems differ in how a directive is quoted, so these values must need no quotes.
_NAME = re.compile(r"\w[\w.,:@/+=-]*", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_DURATION = re.compile(r"\d+(\.\d+)? ?[smhd]")


def refusal(key: str, value: object, rule: str) -> InputError:
    return InputError(
        f"{key} is {'missing' if value is None else repr(value)}, but must be {rule}."
    )


def _checked(check: Callable[[str, Any], Any]) -> PlainValidator:
    return PlainValidator(lambda value, info: check(info.field_name or "", value))


def _is_line(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.isprintable()


def check_text(key: str, value: Any) -> str:
    if not _is_line(value):
        raise refusal(key, value, "one line of text, in quotes")
    return value


def _name(key: str, value: Any) -> str:
    if not _NAME.fullmatch(check_text(key, value)):
        raise refusal(key, value, "a name of letters, digits and . , : @ / + = _ - only")
    return value


def _lines(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(map(_is_line, value)):
        raise refusal(key, value, "a list of texts, each of one line")
    return value


def _seconds(key: str, value: Any) -> int:
    """Parse a duration, but not "1:30" or "90", which batch systems read in different units."""
    seconds = 0
    if clock := _CLOCK.fullmatch(str(value)):
        units = zip(clock.groups("0"), (86400, 3600, 60, 1), strict=True)
        seconds = sum(int(number) * unit for number, unit in units)
    elif _DURATION.fullmatch(str(value)):
        seconds = int(parse_timedelta(value))
    if not seconds:
        raise refusal(key, value, 'a time in quotes, such as "90m", "4h" or "04:00:00"')
    return seconds


def resolve_path(value: Any, info: ValidationInfo) -> Path:
    """Return a path that is relative to the job file, whose folder is the context."""
    key = info.field_name or ""
    text = check_text(key, value)
    try:
        return Path(str(info.context), expand_path(text))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


Count = Annotated[int, _checked(whole_number)]
Flag = Annotated[bool, _checked(check_bool)]
Name = Annotated[str, _checked(_name)]
Lines = Annotated[list[str], _checked(_lines)]
Seconds = Annotated[int, _checked(_seconds)]
Memory = Annotated[int, PlainValidator(parse_memory)]
RelativePath = Annotated[Path, PlainValidator(resolve_path)]
