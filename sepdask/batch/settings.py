"""What each setting of a step may be, so that a fault is found before anything runs."""

from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any, get_args, get_type_hints

import numpy as np

from sepdask.errors import InputError, one_of, whole_number
from sepdask.io.image.axes import CANONICAL
from sepdask.learn.dictionary.learning import METHODS
from sepdask.models.decisions import check_threshold


def _one_or_list(check: Callable[[str, Any], object], key: str, value: Any) -> None:
    for item in value if isinstance(value, list) and value else [value]:
        check(key, item)


def _number(key: str, value: Any, *, minimum: float = -np.inf) -> None:
    if type(value) not in (int, float) or not isfinite(value) or value < minimum:
        bound = f" of at least {minimum}" if isfinite(minimum) else ""
        raise InputError(f"{key} is {value!r}, but must be a number{bound}.")


def _axes(key: str, value: Any) -> None:
    is_letters = isinstance(value, str) and set("yx") <= set(value) <= set(CANONICAL)
    if not is_letters or len(set(value)) != len(value):
        raise InputError(
            f"{key} is {value!r}, but must be a letter from {CANONICAL} for each stored axis, "
            "such as 'zyx'."
        )


def _dtype(key: str, value: Any) -> None:
    names = {np.dtype(code).name: None for code in "BHIQbhiqefd"}
    one_of(key, value, list(names))


def _channel(key: str, value: Any) -> None:
    if not isinstance(value, str):
        whole_number(key, value, minimum=0)


# Keys with a rule beyond their type. A bool, int, float or str with none needs no row.
_RULES: dict[str, Callable[[str, Any], object]] = {
    "axes": _axes,
    "channel": partial(_one_or_list, _channel),
    "dtype": _dtype,
    "ome_version": partial(one_of, choices=("0.4", "0.5")),
    "region": lambda key, value: _of_type([str], key, value),
    "threshold": lambda _, value: check_threshold(value),
    "voxel_size": partial(_one_or_list, partial(_number, minimum=0)),
    "method": partial(one_of, choices=METHODS),
    "noise": partial(one_of, choices=("gaussian", "poisson")),
    "probabilities": partial(one_of, choices=("uint8", "float32", "none")),
    "offset": partial(_one_or_list, _number),
    **dict.fromkeys(("sigma", "gain"), partial(_one_or_list, partial(_number, minimum=0))),
    **dict.fromkeys(("chunk", "shard", "block", "stride"), partial(_one_or_list, whole_number)),
    **dict.fromkeys(("level", "seed"), partial(whole_number, minimum=0)),
}
_TYPES = {bool: "true or false", int: "a whole number", float: "a number", str: "text, in quotes"}


def rule_for(function: Callable[..., Any], key: str) -> Callable[[str, Any], object]:
    """The check of a setting: its row, or else that of its annotation."""
    if key in _RULES:
        return _RULES[key]
    hint = get_type_hints(function)[key]
    allowed = [kind for kind in get_args(hint) or [hint] if kind is not type(None)]
    if not all(kind in _TYPES for kind in allowed):
        raise NotImplementedError(f"{key} of {function.__name__} needs a row in _RULES or _PLACES")
    return partial(_of_type, allowed)


def _of_type(allowed: list[type], key: str, value: Any) -> None:
    if type(value) not in allowed and not (type(value) is int and float in allowed):
        wanted = " or ".join(_TYPES[kind] for kind in allowed)
        raise InputError(f"{key} is {value!r}, but must be {wanted}.")
