"""Validating a job file's tables, and gathering all their faults to report them together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from sepdask.errors import InputError

# By pydantic's type of error.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text, in quotes",
}


class Table(BaseModel):
    """A TOML table. A validator refuses a value by raising InputError with the whole message."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


AnyTable = TypeVar("AnyTable", bound=Table)


class Faults(list[str]):
    """A line for each fault."""

    @contextmanager
    def noted(self, where: str = "") -> Iterator[None]:
        """Note an InputError, and carry on."""
        try:
            yield
        except InputError as error:
            self.extend(f"{where}{line}" for line in str(error).splitlines())

    def validated(
        self,
        model: type[AnyTable],
        table: Mapping[str, Any],
        where: str = "",
        *,
        needed_by: str = "the job",
        context: Any = None,
    ) -> AnyTable | None:
        """Return ``table`` as ``model``, or note all its faults and return None."""
        try:
            return model.model_validate(table, context=context)
        except ValidationError as error:
            for fault in error.errors():
                text = _in_words(fault, list(model.model_fields), needed_by)
                self.extend(f"{where}{line}" for line in text.splitlines())
            return None


def _in_words(fault: Mapping[str, Any], known: Sequence[str], needed_by: str) -> str:
    key, kind = str(fault["loc"][0]), fault["type"]
    if kind == "value_error":
        return str(fault["ctx"]["error"])
    if kind == "missing":
        return f"{key} is missing, and {needed_by} needs it."
    if kind == "extra_forbidden":  # its value is never shown, as people put their secrets there
        close = get_close_matches(key.lower(), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
        return f"{key!r} is not a key here. {hint}"
    rule = f"must be {_WANTED[kind]}" if kind in _WANTED else fault["msg"].lower()
    return f"{key} is {fault['input']!r}, but {rule}."
