"""The steps of a job file. A step's keys are the keywords of the function that it runs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sepdask as sd
from sepdask.batch.faults import Faults, unknown_key
from sepdask.batch.paths import Template
from sepdask.batch.settings import rule_for
from sepdask.errors import InputError, one_of
from sepdask.jobs.convert.tiff import is_tiff
from sepdask.jobs.features import load_bank_or_model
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


# Keys that name a place, each with what opens it if that is the same for all inputs.
_PLACES: dict[str, Callable[[str], object] | None] = {
    "image": None,
    "out": None,
    "mask": None,
    "model": load_model,
    "dictionary": load,
    "bank": load_bank_or_model,
}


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
