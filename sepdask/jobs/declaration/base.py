"""The base class of jobs, and the Python function that is made from each."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    dataclass_transform,
    overload,
)

from sepdask.errors import collect_doubts
from sepdask.jobs.declaration.parameters import parameters_of

if TYPE_CHECKING:
    from sepdask.engine.planning.plan import Plan

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

_JOBS_FOLDER = Path(__file__).parents[1]
_DECLARED: list[type["JobSpec[Any]"]] = []


@dataclass(frozen=True)
class Summary:
    """A result as a command prints it: ``fields`` with --json, and otherwise ``lines``."""

    fields: Mapping[str, Any]
    lines: Sequence[str]
    ok: bool = True


@dataclass_transform(frozen_default=True, eq_default=False)
class Fields:
    """Makes each subclass a frozen dataclass, whose values are checked as it is created."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        for parameter in parameters_of(type(self)):
            value = parameter.checked(getattr(self, parameter.name))
            object.__setattr__(self, parameter.name, value)


class JobSpec(Fields, Generic[Result]):
    """A job's arguments. A subclass declares them as fields, each with its docstring below it."""

    function_name: ClassVar[str]
    command: ClassVar[str | None]
    """The name of its command and of its step in a job file; None if it is only for Python."""
    not_a_step: ClassVar[str | None] = None
    """What to do instead, if a job file cannot run it."""

    def execute(self) -> Result:
        """Do the job."""
        raise TypeError(f"{type(self).__name__} must define execute.")

    def numbers(self, result: Result) -> dict[str, Any]:
        """Return the columns that the job adds to a job file's summary."""
        return {}

    def summarise(self, result: Result) -> Summary:
        """Return what the command line prints of ``result``."""
        raise TypeError(f"{type(self).__name__} must define summarise.")


class JobFunction(Protocol[Arguments, Result_co]):
    """A job's function, as editors and type checkers see it."""

    @overload
    def __call__(self, *args: Any, dry_run: Literal[True], **kwargs: Any) -> "Plan": ...
    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result_co: ...


def declare(
    spec: Callable[Arguments, JobSpec[Result]], name: str, *, command: str | bool = True
) -> JobFunction[Arguments, Result]:
    """Register a job, and return its function, ``sepdask.<name>``.

    ``command`` names its command and its step in job files, if not by ``name``; False gives none.
    """
    declared = cast(type[JobSpec[Result]], spec)
    declared.function_name = name
    declared.command = name if command is True else command or None
    _DECLARED.append(declared)
    signature = signature_of(declared)

    def function(*args: Any, **kwargs: Any) -> Result:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}() {error}") from None
        with collect_doubts():
            return spec(*args, **kwargs).execute()

    function.__name__ = function.__qualname__ = name
    function.__module__ = declared.__module__
    function.__doc__ = _docstring(declared)
    function.__signature__ = signature  # type: ignore[attr-defined]
    return cast(JobFunction[Arguments, Result], function)


def declared_jobs() -> list[type[JobSpec[Any]]]:
    """Every job, in order of name."""
    _import_specs()
    return sorted(_DECLARED, key=lambda spec: spec.command or spec.function_name)


@cache
def _import_specs() -> None:
    for path in _JOBS_FOLDER.rglob("spec.py"):
        import_module(
            ".".join(["sepdask.jobs", *path.relative_to(_JOBS_FOLDER).parts[:-1], "spec"])
        )


def signature_of(spec: type[JobSpec[Any]]) -> inspect.Signature:
    """The signature of a job's function."""
    each = inspect.Parameter
    return inspect.Signature(
        [
            each(
                parameter.name,
                each.KEYWORD_ONLY if parameter.is_keyword_only else each.POSITIONAL_OR_KEYWORD,
                default=each.empty if parameter.is_required else parameter.default,
            )
            for parameter in parameters_of(spec)
        ]
    )


def _docstring(spec: type[JobSpec[Any]]) -> str:
    """The job's own docstring and those of its fields, in NumPy's style."""
    lines = [inspect.cleandoc(spec.__doc__ or ""), "", "Parameters", "----------"]
    for parameter in parameters_of(spec):
        choices = ", ".join(map(repr, parameter.choices))
        lines.append(parameter.name + (f" : {{{choices}}}" if choices else ""))
        lines.append(textwrap.indent(textwrap.fill(parameter.doc, 92), "    "))
    return "\n".join(lines)
