"""A job's parameters: what its fields declare, and the checks that follow from that."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from sepdask.errors import InputError, check_bool, one_of, whole_number

Check = Callable[[str, Any], Any]
"""Takes a parameter's name and its value. Returns the value to use, or raises InputError."""


@dataclass(frozen=True)
class Option:
    """A field's flag, checks and role in job files. Give it as ``Annotated[type, Option()]``."""

    metavar: str | None = None
    """What stands for the value in --help."""
    minimum: int | None = None
    """The least value of a whole number."""
    check: Check | None = None
    """Applied to the value, wherever it comes from."""
    parse: Check | None = None
    """Turns the flag's text into the value. A repeated flag gives it a list."""
    flag: str | None = None
    """The flag, if it is not named as the keyword is."""
    is_repeated: bool = False
    is_required_flag: bool = False
    """The command line needs it, though Python does not."""
    has_flag: bool = True
    toml: Any = None
    """Its type in a job file, or a `Check`, if that is narrower than in Python."""
    place: Literal["input", "output"] | None = None
    """It is a path or URL. A job file fills its placeholders, and no output may overlap it."""
    load: Callable[[str], object] | None = None
    """Opens a file that all the inputs of a job file share, to check it before any work."""
    not_in_step: str | None = None
    """It is not a key of a job file's step. This says what to use instead."""


@dataclass(frozen=True)
class Parameter:
    """One field of a job. ``kind`` is its type, less None if it ``is_optional``."""

    name: str
    owner: type
    annotation: Any
    kind: Any
    is_optional: bool
    default: Any
    is_keyword_only: bool
    option: Option

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def doc(self) -> str:
        """The docstring under the field, on one line. An overriding field may inherit it."""
        found = (_field_docs(owner).get(self.name) for owner in self.owner.__mro__[:-1])
        return next(filter(None, found), "")

    def checked(self, value: Any) -> Any:
        """Return ``value`` as the job uses it, or refuse it."""
        if value is None and self.is_optional:
            return None
        if self.kind is bool:
            value = check_bool(self.name, value)
        elif self.choices:
            value = self._chosen(value)
        elif self.option.minimum is not None:
            value = whole_number(self.name, value, minimum=self.option.minimum)
        return self.option.check(self.name, value) if self.option.check else value

    def _chosen(self, value: Any) -> str:
        if not isinstance(value, str) and str(value) in self.choices:
            texts = " or ".join(map(repr, self.choices))
            raise InputError(f"{self.name} is {value!r}, but must be the text {texts}.")
        return one_of(self.name, value, self.choices)


def parameters_of(spec: Any) -> tuple[Parameter, ...]:
    """The fields of a job: positional ones, then its own keywords, then the shared groups."""
    return _parameters_of(spec)


@cache
def _parameters_of(spec: Any) -> tuple[Parameter, ...]:
    declared = {field.name: field for field in fields(spec)}
    found: dict[str, Parameter] = {}
    for owner in spec.__mro__:
        for name in inspect.get_annotations(owner):
            if name in declared and name not in found:
                field = declared[name]
                annotation, option = _split(field.type)
                kind, is_optional = _without_none(annotation)
                found[name] = Parameter(
                    name,
                    owner,
                    annotation,
                    kind,
                    is_optional or field.default is None,
                    field.default,
                    field.kw_only is True,
                    option,
                )
    positional = [name for name, field in declared.items() if not field.kw_only]
    return tuple(found[name] for name in dict.fromkeys([*positional, *found]))


def _split(annotation: Any) -> tuple[Any, Option]:
    """The type and its Option. Of nested aliases, the outermost Option counts."""
    if get_origin(annotation) is not Annotated:
        return annotation, Option()
    return get_args(annotation)[0], get_args(annotation)[-1]


def _without_none(annotation: Any) -> tuple[Any, bool]:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else ()
    others = [member for member in members if member is not NoneType]
    return others[0] if len(others) == 1 else annotation, NoneType in members


def _field_docs(owner: type) -> dict[str, str]:
    if not owner.__module__.startswith("typing"):
        return _docs_in_file(inspect.getfile(owner)).get(owner.__name__, {})
    return {}


@cache
def _docs_in_file(path: str) -> dict[str, dict[str, str]]:
    """Return fields' docstrings by class and name, from the source, as Python drops them."""
    module = ast.parse(Path(path).read_bytes())
    return {
        node.name: {
            ast.unparse(field.target): " ".join(text.value.value.split())
            for field, text in pairwise(node.body)
            if isinstance(field, ast.AnnAssign)
            and isinstance(text, ast.Expr)
            and isinstance(text.value, ast.Constant)
            and isinstance(text.value.value, str)
        }
        for node in module.body
        if isinstance(node, ast.ClassDef)
    }
