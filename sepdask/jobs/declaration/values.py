"""Reading values from the text of flags, and checking those of job files."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

from sepdask.errors import InputError
from sepdask.jobs.declaration.parameters import Check

Number = TypeVar("Number", int, float)

_AXES = "tczyx"


def parse_numbers(flag: str, text: str, kind: Callable[[str], Number], rule: str) -> list[Number]:
    """Return ``"64,128,128"`` as a list. ``rule`` says what the flag must be."""
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r}, but must be {rule}.") from None


def parse_shape(flag: str, text: str) -> int | tuple[int, ...]:
    """Return one length for every axis, or one for each."""
    sizes = parse_numbers(flag, text, int, "whole numbers with commas between, as in 16,64,64")
    return sizes[0] if len(sizes) == 1 else tuple(sizes)


def parse_voxel_size(flag: str, text: str) -> tuple[float, ...]:
    rule = "micrometres with commas between, as in 2,0.5,0.5"
    return tuple(parse_numbers(flag, text, float, rule))


def parse_channels(_flag: str, texts: list[str]) -> list[str]:
    """Return ``"DAPI,2"`` as a list. Only the image can tell if digits are a name or an index."""
    return [part.strip() for part in ",".join(texts).split(",")]


def parse_floats(flag: str, texts: list[str]) -> list[float]:
    """Return the numbers of a repeated flag. A comma is refused, as it may be a decimal one."""
    try:
        return list(map(float, texts))
    except ValueError:
        raise InputError(
            f"{flag} is {' and '.join(map(repr, texts))}, but must be a number such as 1.5. "
            "Repeat the flag for each channel."
        ) from None


def parse_offsets(flag: str, texts: list[str]) -> list[list[float] | None]:
    """Return where each crop of labels begins. A trace may be shifted by part of a voxel."""
    rule = "auto, or voxels with commas between, as in 0,64,64"
    return [
        None
        if text == "auto"
        else [int(n) if n.is_integer() else n for n in parse_numbers(flag, text, float, rule)]
        for text in texts
    ]


def one_or_list(check: Check) -> Check:
    """Return a check that takes one value, or a list of them."""

    def check_each(name: str, value: Any) -> Any:
        for item in value if isinstance(value, list) and value else [value]:
            check(name, item)
        return value

    return check_each


def check_number(name: str, value: Any, *, minimum: float = -math.inf) -> Any:
    if not _is_number(value) or not math.isfinite(value) or value < minimum:
        bound = f" of at least {minimum}" if math.isfinite(minimum) else ""
        raise InputError(f"{name} is {value!r}, but must be a number{bound}.")
    return value


def check_not_negative(name: str, value: Any) -> Any:
    return check_number(name, value, minimum=0)


def check_threshold(name: str, value: Any) -> float:
    """Refuse all but a probability that is above 0, also as float32."""
    if _is_number(value) and 2.0**-150 < value <= 1:
        return float(value)
    raise InputError(
        f"{name} is {value!r}, but must be a probability above 0 and up to 1, "
        "even for uint8 probabilities, where 1 stands for 255."
    )


def check_axes(name: str, value: Any) -> Any:
    is_letters = isinstance(value, str) and set("yx") <= set(value) <= set(_AXES)
    if not is_letters or len(set(value)) != len(value):
        raise InputError(
            f"{name} is {value!r}, but must be a letter from {_AXES} for each stored axis, "
            "such as 'zyx'."
        )
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
