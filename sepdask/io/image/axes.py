"""Which stored axis is which, and what its unit is called."""

from collections.abc import Sequence

from sepdask.errors import InputError
from sepdask.geometry import Shape, axis_letter

CANONICAL = "tczyx"

MICROMETRES = {
    "picometer": 1e-6,
    "angstrom": 1e-4,
    "nanometer": 1e-3,
    "micrometer": 1.0,
    "millimeter": 1e3,
    "centimeter": 1e4,
    "inch": 25400.0,
    "meter": 1e6,
}

_UNIT_SPELLINGS = {
    "pm": "picometer",
    "å": "angstrom",
    "nm": "nanometer",
    "um": "micrometer",
    "µm": "micrometer",
    "μm": "micrometer",
    "\\u00b5m": "micrometer",  # ImageJ writes the escape itself
    "micron": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
    "ms": "millisecond",
    "s": "second",
    "sec": "second",
    "min": "minute",
    "h": "hour",
}
_TIME_UNITS = {"nanosecond", "microsecond", "millisecond", "second", "minute", "hour", "day"}
_SMALLEST_PHOTOGRAPH = 32


def standard_unit(spelling: object) -> str | None:
    """The OME-Zarr name of a unit, or None for "pixel" and whatever else is not one."""
    word = str(spelling).strip().lower().replace("metre", "meter")
    for candidate in (word, word.removesuffix("s")):
        unit = _UNIT_SPELLINGS.get(candidate, candidate)
        if unit in MICROMETRES or unit in _TIME_UNITS:
            return unit
    return None


def choose_axes(
    shape: Shape, declared: Sequence[str | None] | None, given: str | None, name: str
) -> dict[str, int]:
    """Map each axis to its stored position. Stored axes that are left out have length 1."""
    if len(shape) < 2:
        raise InputError(f"{name} has shape {shape}, but an image has at least two axes.")
    if given is not None:
        letters: Sequence[str | None] = _checked(given, shape, name)
    else:
        letters = [axis_letter(n) for n in declared or [None] * len(shape)]
        letters = _completed(letters, shape)
    positions = {letter: i for i, letter in enumerate(letters) if letter is not None}
    unexplained = [n for i, n in enumerate(shape) if i not in positions.values() and n > 1]
    if unexplained or not {"y", "x"} <= positions.keys():
        called = f" and axes called {tuple(declared)}" if declared else ""
        raise InputError(
            f"{name} has shape {shape}{called}, which does not say which axis is which. "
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
    """Name undeclared axes where there is one reasonable reading."""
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
        letters[unknown[0]] = "z"
    return letters
