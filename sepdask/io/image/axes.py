"""Which stored axis is which, and what its unit is called."""

import re
from collections.abc import Sequence

from sepdask.errors import InputError
from sepdask.geometry import Shape, axis_letter

CANONICAL = "tczyx"

_PREFIXES = {  # symbol: name and power of ten
    "y": ("yocto", -24), "z": ("zepto", -21), "a": ("atto", -18), "f": ("femto", -15),
    "p": ("pico", -12), "n": ("nano", -9), "µ": ("micro", -6), "m": ("milli", -3),
    "c": ("centi", -2), "d": ("deci", -1), "": ("", 0), "h": ("hecto", 2), "k": ("kilo", 3),
    "M": ("mega", 6), "G": ("giga", 9), "T": ("tera", 12), "P": ("peta", 15), "E": ("exa", 18),
    "Z": ("zetta", 21), "Y": ("yotta", 24),
}  # fmt: skip

MICROMETRES = {f"{name}meter": float(f"1e{power + 6}") for name, power in _PREFIXES.values()} | {
    "angstrom": 1e-4,
    "inch": 25400.0,
    "foot": 304800.0,
    "yard": 914400.0,
    "mile": 1609344000.0,
    "parsec": 3.0856775814913673e22,
}
"""Every length that OME-Zarr names, in micrometres."""

UNIT_SYMBOLS = (
    {f"{symbol}m": f"{name}meter" for symbol, (name, _) in _PREFIXES.items()}
    | {f"{symbol}s": f"{name}second" for symbol, (name, _) in _PREFIXES.items()}
    | {"Å": "angstrom", "in": "inch", "ft": "foot", "yd": "yard", "mi": "mile", "pc": "parsec"}
    | {"min": "minute", "h": "hour", "d": "day"}
)
"""OME-XML's symbols, in which case matters, with their names in OME-Zarr."""

_UNIT_SPELLINGS = (
    {name: name for name in UNIT_SYMBOLS.values()}
    | UNIT_SYMBOLS
    | dict.fromkeys(["um", "micron"], "micrometer")
    | dict.fromkeys(["å", "ångström"], "angstrom")
    | dict.fromkeys(["us", "usec", "µsec"], "microsecond")
    | {"inches": "inch", "feet": "foot", "msec": "millisecond", "sec": "second", "hr": "hour"}
)
# Names that libraries make up for an axis, or that mean depth.
_MAY_BE_DEPTH = re.compile(
    r"|[ijkq]|(phony_)?(d|dim|dimension|ax|axis)[-_ ]*\d+|\d+"
    r"|(z[-_ ]?)?(depth|slice|plane|pln|section|layer|page|stack|index)s?",
    re.IGNORECASE,
)
_SMALLEST_PHOTOGRAPH = 32


def standard_unit(spelling: object) -> str | None:
    """Return the OME-Zarr name of a unit, or None for "pixel" and whatever else is not one."""
    # ImageJ writes what is not ASCII as an escape.
    word = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), str(spelling))
    word = word.strip(" \t()[],'\"").lower().replace("metre", "meter").replace("μ", "µ")
    singular = word.removesuffix("s") if len(word) > 2 else word
    return _UNIT_SPELLINGS.get(word) or _UNIT_SPELLINGS.get(singular)


def may_be_depth(name: str | None) -> bool:
    """Return whether an axis of this name may be taken for z."""
    return name is None or bool(_MAY_BE_DEPTH.fullmatch(str(name)))


def choose_axes(
    shape: Shape, declared: Sequence[str | None] | None, given: str | None, name: str
) -> dict[str, int]:
    """Map each axis to its stored position. Stored axes that are left out have length 1."""
    if len(shape) < 2:
        raise InputError(f"{name} has shape {shape}, but an image has at least two axes.")
    if given is not None:
        letters: Sequence[str | None] = _checked(given, shape, name)
    else:
        names = declared or [None] * len(shape)
        named = [axis_letter(n) for n in names]
        letters = [
            None if guess == "z" and not (letter or may_be_depth(called)) else guess
            for guess, letter, called in zip(_completed(named, shape), named, names, strict=True)
        ]
    positions = {letter: i for i, letter in enumerate(letters) if letter is not None}
    unexplained = [n for i, n in enumerate(shape) if i not in positions.values() and n > 1]
    if unexplained or not {"y", "x"} <= positions.keys():
        described = f" and axes called {tuple(declared)}" if declared else ""
        raise InputError(
            f"{name} has shape {shape}{described}, which does not say which axis is which. "
            "Name them in stored order, from t, c, z, y and x, with axes= or --axes "
            f"(for example {CANONICAL[-len(shape) :]})."
        )
    return positions


def _checked(given: str, shape: Shape, name: str) -> str:
    letters = given.lower() if isinstance(given, str) else ""
    if len(set(letters)) != len(letters) or not set("yx") <= set(letters) <= set(CANONICAL):
        raise InputError(
            f"axes is {given!r}, but must be different letters from t, c, z, y and x, "
            "with y and x among them, such as 'zyx'."
        )
    if len(letters) != len(shape):
        raise InputError(
            f"axes is {given!r}, but {name} has {len(shape)} axes, of shape {shape}. "
            "Give one letter for each, in stored order."
        )
    return letters


def _completed(letters: list[str | None], shape: Shape) -> Sequence[str | None]:
    """Guess the letters of undeclared axes where there is one reasonable reading."""
    if not any(letters):
        if len(shape) > 3 and shape[-1] == 1:  # padding, as tools add for a channel or a frame
            return [*_completed(letters[:-1], shape[:-1]), None]
        if len(shape) > 3 and shape[0] == 1:
            return [None, *_completed(letters[1:], shape[1:])]
        if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) >= _SMALLEST_PHOTOGRAPH:
            return "yxc"
        return "zyx"[-len(shape) :] if len(shape) <= 3 else letters
    unknown = [i for i, letter in enumerate(letters) if letter is None and shape[i] > 1]
    if len(unknown) == 1 and "z" not in letters:
        return ["z" if i in unknown else letter for i, letter in enumerate(letters)]
    return letters
