"""The steps of a job file. A step's keys are the fields of the job that it runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo, create_model

from sepdask.batch.faults import Faults, Table
from sepdask.batch.paths import Input, Template
from sepdask.errors import InputError, one_of
from sepdask.jobs.declaration.base import JobSpec, declared_jobs
from sepdask.jobs.declaration.parameters import Parameter, parameters_of
from sepdask.jobs.declaration.writing import WritingJob

IMAGE = "image"
"""The key of a step's main input, whatever its job calls that."""
_LAYOUT = ("chunk", "shard", "block", "ome_version")


@dataclass(frozen=True)
class Step:
    """``places`` are the keys that hold paths or URLs, and always include the main input."""

    spec: type[JobSpec[Any]]
    places: Mapping[str, Template]
    settings: Mapping[str, Any]
    keep: bool = True

    def keywords(self, item: Input) -> dict[str, Any]:
        """The keys' values for one input."""
        return {key: place.fill(item) for key, place in self.places.items()} | {**self.settings}

    @property
    def writes(self) -> bool:
        """Whether it makes OME-Zarr, which later steps can read."""
        return issubclass(self.spec, WritingJob)

    @property
    def keeps_shape(self) -> bool:
        return issubclass(self.spec, WritingJob) and self.spec.keeps_shape

    @property
    def input_keys(self) -> list[str]:
        return [key for key in self.places if self._parameter(key).option.place == "input"]

    @property
    def output_keys(self) -> list[str]:
        return [key for key in self.places if self._parameter(key).option.place == "output"]

    @property
    def deciding_settings(self) -> dict[str, Any]:
        """The settings that the result's values depend on."""
        return {key: value for key, value in self.settings.items() if key not in _LAYOUT}

    def is_saved_value(self, key: str) -> bool:
        """Whether ``key`` names a model or the like, and not an image."""
        return self._parameter(key).option.load is not None

    def _parameter(self, key: str) -> Parameter:
        name = main_input(self.spec) if key == IMAGE else key
        return next(each for each in parameters_of(self.spec) if each.name == name)


def parse_steps(tables: object, folder: Path, faults: Faults) -> list[Step]:
    """Return the steps, which are of use only if there are no ``faults``."""
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        faults.append("There must be at least one step, each under its own line [[steps]].")
        return []
    steps: dict[int, Step] = {}
    previous = Template.parse(IMAGE, "{input}", folder)
    for number, table in enumerate(tables, start=1):
        with faults.noted(where := f"step {number}: "):
            spec = _job_of(table)
            places, settings = _parse_keys(spec, table, folder, faults, where)
            keep = settings.pop("keep", True)
            steps[number] = step = Step(spec, {IMAGE: previous} | places, settings, keep)
            if issubclass(spec, WritingJob):
                previous = step.places.get(IMAGE if spec.is_mask else "out", previous)
    faults.extend(_misordered(steps))
    faults.extend(_without_result(steps))
    return list(steps.values())


def main_input(spec: type[JobSpec[Any]]) -> str:
    """The name of the field that a step's key "image" stands for."""
    return parameters_of(spec)[0].name


def _job_of(table: dict[str, Any]) -> type[JobSpec[Any]]:
    jobs = {spec.command: spec for spec in declared_jobs() if spec.command}
    steps = [name for name, spec in jobs.items() if not spec.not_a_step]
    if "run" not in table:
        raise InputError(f"run is missing, and must be one of {', '.join(steps)}.")
    run = table["run"]
    if isinstance(run, str) and run in jobs and jobs[run].not_a_step:
        raise InputError(f"run is {run!r}, which is not a step. {jobs[run].not_a_step}")
    return jobs[one_of("run", run, steps)]


def _parse_keys(
    spec: type[JobSpec[Any]], table: dict[str, Any], folder: Path, faults: Faults, where: str
) -> tuple[dict[str, Template], dict[str, Any]]:
    given = {key: value for key, value in table.items() if key != "run"}
    if IMAGE not in given and main_input(spec) in given:
        given[IMAGE] = given.pop(main_input(spec))
    for parameter in parameters_of(spec):
        if (instead := parameter.option.not_in_step) and parameter.name in given:
            faults.append(f"{where}{parameter.name!r} is not a key of a step. {instead}")
            del given[parameter.name]
    places: dict[str, Template] = {}
    model, name = step_table(spec), str(spec.command)
    faults.validated(model, given, where, needed_by=name, context=(folder, places))
    return places, {key: value for key, value in given.items() if key not in places}


def step_table(spec: type[JobSpec[Any]]) -> type[Table]:
    """The pydantic model of a step that runs this job."""
    fields: dict[str, Any] = {"keep": (bool, True)} if issubclass(spec, WritingJob) else {}
    for parameter in parameters_of(spec):
        option = parameter.option
        if option.not_in_step:
            continue
        is_main = parameter.name == main_input(spec)
        key = IMAGE if is_main else parameter.name
        is_required = not is_main and (parameter.is_required or option.is_required_flag)
        kind = option.toml if isinstance(option.toml, type) else parameter.kind
        kind = kind if kind in (bool, int, float, str) else Any
        validator = AfterValidator(partial(_validate, parameter, key))
        fields[key] = (Annotated[kind, validator], ... if is_required else None)
    return create_model(spec.__name__, __base__=Table, **fields)


def _validate(parameter: Parameter, key: str, value: Any, info: ValidationInfo) -> Any:
    option = parameter.option
    if isinstance(value, dict):
        raise InputError(f"{key} is a table, but must be a value or a list.")
    if option.place:
        assert info.context is not None
        folder, places = info.context
        places[key] = place = Template.parse(key, value, folder)
        if option.load and not place.names:
            try:
                option.load(place.fill(Input("/")))
            except (InputError, OSError) as error:
                raise InputError(f"{key} cannot be used: {error}") from None
    if option.toml is not None and not isinstance(option.toml, type):
        option.toml(key, value)
    return parameter.checked(value)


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


def _without_result(steps: Mapping[int, Step]) -> Iterator[str]:
    writing = [number for number, step in steps.items() if step.writes]
    if writing and steps[writing[-1]].keep is False:
        yield f"step {writing[-1]}: keep is false, but the last output is the result."
