"""Exceptions and warnings. A message gives the value, the rule that it breaks, and the remedy."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from numbers import Integral

# A password may hold a slash, but what follows a colon may also be a port.
_USER = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/?]*)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")


def without_credentials(text: str) -> str:
    """``text``, less the user, the password and the query of each URL in it."""
    return _QUERY.sub(r"\1...", _USER.sub("", text))


def counted(count: int, noun: str) -> str:
    """As in "1 core" and "2 cores"."""
    return f"{count} {noun}{'s' * (count != 1)}"


class SepdaskError(Exception):
    """An expected failure, which the command line reports without a traceback."""

    def __init__(self, *details: object) -> None:
        super().__init__(*(without_credentials(d) if isinstance(d, str) else d for d in details))


class InputError(SepdaskError, ValueError):
    """Input or arguments were refused."""


class MissingInputError(InputError, FileNotFoundError):
    """A named input does not exist."""


class UnreadableError(InputError):
    """Some of an image's pixels are damaged, or their storage failed."""


class UnreachableError(UnreadableError):
    """An image's server does not answer, so no other part of it is worth trying."""


class OutputExistsError(InputError, FileExistsError):
    """Something that must not be replaced is where the output would go."""


class JobError(SepdaskError, RuntimeError):
    """Work had started and could not be finished."""


class StoppedError(SepdaskError):
    """A job was told to stop, and running it again resumes it. The exit status is 75."""


class SepdaskWarning(UserWarning):
    """The result may not be what the user meant."""


def whole_number(name: str, value: object, *, minimum: int = 1, maximum: int | None = None) -> int:
    """Return the argument ``value`` as an int, or refuse it by ``name``."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InputError(f"{name} is {value!r}, but must be a whole number {bounds}.")


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    """Return the argument ``value`` if it is among ``choices``, or refuse it by ``name``."""
    if isinstance(value, str) and value in choices:
        return value
    close = get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.{hint}")


def check_bool(name: str, value: object) -> bool:
    """Return the argument ``value`` as a bool, or refuse it: "no" would count as true."""
    if not isinstance(value, bool) and getattr(value, "dtype", None) != "bool":
        raise InputError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)
