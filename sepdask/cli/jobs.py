"""The command of a declared job: a flag for each of its fields."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sepdask.cli.printing import Json, show
from sepdask.errors import collect_doubts
from sepdask.jobs.declaration.base import JobSpec
from sepdask.jobs.declaration.parameters import Parameter, parameters_of


def command_for(spec: type[JobSpec[Any]]) -> Callable[..., None]:
    """Return a function that Typer turns into the job's command."""
    parameters = [each for each in parameters_of(spec) if each.option.has_flag]

    def command(*, as_json: bool, **given: Any) -> None:
        keywords = {each.name: _value(each, given[each.name]) for each in parameters}
        job = spec(**keywords | {"progress": True})
        with collect_doubts():
            result = job.execute()
        show(job.summarise(result), as_json=as_json)

    flags = [_for_typer(each, is_argument(spec, each)) for each in parameters]
    flags.append(_keyword("as_json", Json, False))
    command.__doc__ = inspect.cleandoc(spec.__doc__ or "").partition("\n\n")[0]
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return command


def is_argument(spec: type[JobSpec[Any]], parameter: Parameter) -> bool:
    """Whether it is given without a flag, as a job's first field is unless there may be many."""
    return parameter is parameters_of(spec)[0] and not parameter.option.is_repeated


def flag_of(parameter: Parameter) -> str:
    """The flag. A switch that is not off by default also has its opposite."""
    flag = parameter.option.flag or f"--{parameter.name.replace('_', '-')}"
    has_opposite = parameter.kind is bool and parameter.default is not False
    return f"{flag}/--no-{flag[2:]}" if has_opposite else flag


def metavar_of(parameter: Parameter, *, as_argument: bool = False) -> str | None:
    """What stands for the value in --help."""
    if as_argument and parameter.option.metavar in (None, "PATH"):
        return parameter.name.upper()
    return parameter.option.metavar or "|".join(parameter.choices) or None


def _for_typer(parameter: Parameter, as_argument: bool) -> inspect.Parameter:
    option = parameter.option
    kind: Any = parameter.kind if parameter.kind in (bool, int, float) else str
    if option.is_repeated:
        kind = list[str]
    described: dict[str, Any] = {
        "metavar": metavar_of(parameter, as_argument=as_argument),
        "help": parameter.doc + " May be repeated." * option.is_repeated,
    }
    if as_argument:
        return _keyword(parameter.name, Annotated[kind, typer.Argument(**described)])
    flag = typer.Option(flag_of(parameter), **described)
    if parameter.is_required or option.is_required_flag:
        return _keyword(parameter.name, Annotated[kind, flag])
    return _keyword(parameter.name, Annotated[kind | None, flag], parameter.default)


def _keyword(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> Any:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _value(parameter: Parameter, given: Any) -> Any:
    if given is None or given == []:
        return None
    parse = parameter.option.parse
    return parse(flag_of(parameter), given) if parse else given
