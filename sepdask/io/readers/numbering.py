"""Put slices in order by the numbers in their names, and refuse what is not one whole series."""

import glob
import itertools
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from unicodedata import normalize

from sepdask.errors import InputError
from sepdask.storage.locations import Location
from sepdask.storage.patterns import name_matches

DIGITS = re.compile(r"([0-9]+)")
# A dot or a dash may be part of a number or may only separate two, so each reading is tried.
_READINGS = (
    DIGITS,
    re.compile(r"([0-9]+(?:\.[0-9]+)?)"),
    re.compile(r"((?:(?<![0-9])[-+])?[0-9]+(?:\.[0-9]+)?)"),
)
_SAME_KIND = {"tiff": "tif", "jpeg": "jpg"}
_MAX_JITTER = Decimal("1.2")  # the longest step of a stage over its shortest


def in_order(location: str, files: Sequence[Location]) -> list[Location]:
    """Return ``files`` as one series, whose names differ in an index, a position, or both."""
    has_sign = any("=-" in file.name for file in files)
    refusals = []
    for number in _READINGS[::-1] if has_sign else _READINGS:
        try:
            return _ordered(location, files, number)
        except InputError as error:
            refusals.append(error)
    raise next((error for error in refusals if isinstance(error, _GapError)), refusals[0])


def numbers_in(file: Location, number: re.Pattern[str] = DIGITS) -> list[Decimal]:
    """Return the numbers in a file's name."""
    return [Decimal(text) for text in _pieces(file, number)[1::2]]


def any_numbers(file: Location) -> str:
    """Return a pattern for the names that are like this one but for their numbers."""
    stem, dot, suffix = file.name.rpartition(".")
    return _escaped(DIGITS.split(stem)[::2], "*") + dot + suffix


class _GapError(InputError):
    """A slice is missing or occurs twice, which says more than the other refusals do."""


def _ordered(location: str, files: Sequence[Location], number: re.Pattern[str]) -> list[Location]:
    _check_named_alike(location, files, number)
    rows = {file: numbers_in(file, number) for file in files}
    varying = [
        i for i, column in enumerate(zip(*rows.values(), strict=True)) if len(set(column)) > 1
    ]

    def column(i: int) -> list[Decimal]:
        return [rows[file][i] for file in files]

    def is_position(i: int) -> tuple[bool, Decimal]:
        return any(value % 1 for value in column(i)), max(column(i)) - min(column(i))

    index = min(varying, key=is_position, default=None)
    files = sorted(files, key=lambda file: (0 if index is None else rows[file][index], file.name))
    if len(varying) > 1 and not all(_is_monotonic(column(i)) for i in varying):
        pieces = number.split(files[0].name)
        longest = column(max(varying, key=lambda i: len(set(column(i)))))
        free = {2 * i + 1 for i in varying if _go_together(column(i), longest)}
        pattern = "".join("*" if i in free else _escaped([text]) for i, text in enumerate(pieces))
        raise InputError(
            f"The names in {location} differ in more than one number ({files[0].name} to "
            f"{files[-1].name}), so they may be several channels, times or tiles. Pick one stack "
            f"with a pattern in quotes, such as '{files[0].parents[0] / pattern}'."
        )
    _check_steps(location, files, [Decimal(0)] * len(files) if index is None else column(index))
    return files


def _check_named_alike(location: str, files: Sequence[Location], number: re.Pattern[str]) -> None:
    families: dict[tuple[str, ...], list[Location]] = {}
    for file in files:
        suffix = file.name.rpartition(".")[2].lower()
        key = (*_pieces(file, number)[::2], _SAME_KIND.get(suffix, suffix))
        families.setdefault(key, []).append(file)
    if len(families) > 1:
        most, other, *_ = sorted(families.values(), key=len, reverse=True)
        raise InputError(
            f"The files in {location} are not one numbered series: {other[0].name} is not named "
            f"like {most[0].name}. Give one file, or pick the slices with a pattern in quotes, "
            f"such as '{most[0].parents[0] / _pattern_for(most, files)}'."
        )


def _pattern_for(wanted: Sequence[Location], files: Sequence[Location]) -> str:
    """Return a short pattern that matches ``wanted`` and, if it can, none of the other files."""
    stem, dot, suffix = wanted[0].name.rpartition(".")
    texts = DIGITS.split(stem)[::2]
    if len({file.name.rpartition(".")[2] for file in wanted}) > 1:
        suffix = f"[{suffix[0].lower()}{suffix[0].upper()}]*"
    exact = DIGITS.sub(lambda digits: "[0-9]" * len(digits[0]), _escaped([stem]))
    stems = [_escaped(texts, wildcard) for wildcard in ("*", "[0-9]*", "*[0-9]")] + [exact]
    patterns = [f"{stem}{dot}{suffix}" for stem in stems]
    fitting = (p for p in patterns if [f for f in files if name_matches(f.name, p)] == list(wanted))
    return next(fitting, patterns[0])


def _check_steps(location: str, files: Sequence[Location], order: list[Decimal]) -> None:
    steps = [b - a for a, b in itertools.pairwise(order)]
    pairs = list(zip(order, steps, files, files[1:], strict=False))
    for _, step, before, after in pairs:
        if step == 0:
            raise _GapError(
                f"{before.name} and {after.name} in {location} have the same number. Remove one."
            )
    is_index = len(steps) == 1 and not any(value % 1 for value in order)
    usual = Decimal(1) if is_index else min(steps, default=Decimal(1))
    # Rounded positions differ by one in their last digit. A gap doubles a step.
    last_digit = Decimal(math.gcd(*(int(step.scaleb(9)) for step in steps))).scaleb(-9)
    longest = max(usual * _MAX_JITTER, usual + last_digit if usual > last_digit else 0)
    for value, step, before, after in pairs:
        if step > longest:
            raise _GapError(
                f"The numbering of {location} has a gap: slice {value + usual} is missing, "
                f"between {before.name} and {after.name}. Restore it, or renumber the slices."
            )


def _go_together(a: list[Decimal], b: list[Decimal]) -> bool:
    """Return whether each of two numbers gives the other, as an index and its position do."""
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def _is_monotonic(values: list[Decimal]) -> bool:
    return {a.compare(b) for a, b in itertools.pairwise(values)} in ({1}, {-1})


def _pieces(file: Location, number: re.Pattern[str]) -> list[str]:
    """Return text and numbers in turn, without the suffix."""
    return number.split(normalize("NFC", file.name.rpartition(".")[0]).casefold())


def _escaped(texts: Sequence[str], wildcard: str = "") -> str:
    return wildcard.join(map(glob.escape, texts))
