"""The steps of a job file. A step's keys are the keywords of the function that it runs."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

import sepdask as sd
from sepdask.cli.job_places import Template
from sepdask.errors import InputError, one_of, whole_number
from sepdask.io.axes import CANONICAL
from sepdask.jobs.convert_tiff import is_tiff
from sepdask.jobs.features import load_bank_or_model
from sepdask.learn.dictionary_learning import METHODS
from sepdask.models.decisions import check_threshold
from sepdask.models.loading import load, load_model

# Each is a public function that takes image, out, dry_run, part and client. True if its output is
# an image like its input, so that the steps after it can be planned before it has run.
STEPS = {"convert": True, "denoise": True, "features": False, "segment": False, "threshold": False}
_FUNCTION_NAMES = {"features": "write_features"}  # where it is not the command's

_NOT_STEPS = {
    "train": "Train once, with 'sepdask train', and give that file as a segment step's model.",
    "verify": "It would read every output in every run. Use 'sepdask verify' on an output.",
}
_SET_ELSEWHERE = {
    **dict.fromkeys(("client", "workers", "scheduler", "memory"), "The cluster is in [cluster]."),
    "dry_run": "Use sepdask run --dry-run.",
    "part": "Use sepdask run --part.",
    "progress": "Progress is always shown.",
    "overwrite": "A job file never replaces an output. Delete one to have it made again.",
}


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


# Keys that name a place, each with what opens it if that is the same for all inputs.
_PLACES: dict[str, Callable[[str], object] | None] = {
    "image": None,
    "out": None,
    "mask": None,
    "model": load_model,
    "dictionary": load,
    "bank": load_bank_or_model,
}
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


class Faults(list[str]):
    """All that is wrong with a job file, so that it can be mended in one go."""

    @contextmanager
    def noted(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(f"{where}{line}" for line in str(error).splitlines())


def unknown_key(key: str, known: Sequence[str]) -> InputError:
    close = get_close_matches(key.lower(), known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
    return InputError(f"{key!r} is not a key here. {hint}")


@dataclass(frozen=True)
class Step:
    """``places`` always has the image and the output."""

    run: str
    places: Mapping[str, Template]
    settings: Mapping[str, Any]

    def keywords(self, location: str) -> dict[str, Any]:
        """Those of the step's function, for the input at ``location``."""
        return {key: place.fill(location) for key, place in self.places.items()} | {**self.settings}


def parse_steps(tables: object, folder: Path, faults: Faults) -> list[Step]:
    """What is returned is of use only if there are no ``faults``."""
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        faults.append("There must be at least one step, each under its own line [[steps]].")
        return []
    steps: dict[int, Step] = {}
    previous = Template.parse("image", "{input}", folder)
    for number, table in enumerate(tables, start=1):
        with faults.noted(f"step {number}: "):
            run = _function_name(table)
            places, settings = _parse_keys(run, table, folder, faults, f"step {number}: ")
            steps[number] = Step(run, {"image": previous} | places, settings)
            previous = places.get("out", previous)
    faults.extend(_misordered(steps))
    return list(steps.values())


def function_of(run: str) -> Callable[..., Any]:
    return getattr(sd, _FUNCTION_NAMES.get(run, run))


def _function_name(table: dict[str, Any]) -> str:
    if "run" not in table:
        raise InputError(f"run is missing, and must be one of {', '.join(STEPS)}.")
    run = table["run"]
    if isinstance(run, str) and run in _NOT_STEPS:
        raise InputError(f"run is {run!r}, which is not a step. {_NOT_STEPS[run]}")
    return one_of("run", run, list(STEPS))


def _parse_keys(
    run: str, table: dict[str, Any], folder: Path, faults: Faults, where: str
) -> tuple[dict[str, Template], dict[str, Any]]:
    function = function_of(run)
    parameters = inspect.signature(function).parameters
    known = [key for key in parameters if key not in _SET_ELSEWHERE]
    places, settings = {}, {}
    for key, value in table.items():
        with faults.noted(where):
            if key in _SET_ELSEWHERE:
                raise InputError(f"{key!r} is not a key of a step. {_SET_ELSEWHERE[key]}")
            if key == "run":
                continue
            if key not in known:
                raise unknown_key(key, known)
            if key in _PLACES:
                places[key] = Template.parse(key, value, folder)
                _open_if_shared(key, places[key])
                if (run, key) == ("convert", "out") and is_tiff(value):
                    raise InputError("out is a TIFF, but a step writes OME-Zarr, which resumes.")
            else:
                rule_for(function, key)(key, value)
                settings[key] = value
    for key in known:
        is_required = key == "out" or parameters[key].default is inspect.Parameter.empty
        if is_required and key != "image" and key not in table:
            faults.append(f"{where}{key} is missing, and {run} needs it.")
    return places, settings


def _open_if_shared(key: str, place: Template) -> None:
    if (opener := _PLACES[key]) and not place.varies:
        try:
            opener(place.fill("/"))
        except (InputError, OSError) as error:
            raise InputError(f"{key} cannot be used: {error}") from None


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


def _misordered(steps: Mapping[int, Step]) -> Iterator[str]:
    writers: dict[Template, int] = {}
    for number, step in steps.items():
        if "out" in step.places:
            first = writers.setdefault(step.places["out"], number)
            if first != number:
                yield f"step {number}: out is also that of step {first}. Give each its own."
    for number, step in steps.items():
        for key, place in step.places.items():
            if key != "out" and writers.get(place, 0) >= number:
                yield (
                    f"step {number}: {key} is the out of step {writers[place]}, "
                    "but a step reads only what is there before it runs."
                )
