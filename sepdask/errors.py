"""Exceptions and warnings. A message gives the value, the rule that it breaks, and the remedy."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from numbers import Integral

# A password may hold a slash, but what follows a colon may also be a port.
# What comes before Azure's account is a container.
_USER = re.compile(
    r"(?<=://)(?![\w$-]+@\w+\.(?:dfs|blob)\.core\.windows\.net)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/?]*)@"
)
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]+")
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("doubts", default=())


def without_credentials(text: str) -> str:
    """Return ``text`` without the user, the password and the query of each URL in it."""
    return _QUERY.sub(r"\1...", _USER.sub("", text))


def counted(count: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural: "1 core", "2 cores"."""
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


class OtherJobError(OutputExistsError):
    """An output is there that this job cannot resume, but could overwrite."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason} {remedy}")
        self.reason, self.remedy = without_credentials(reason), remedy

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.reason, self.remedy)


class JobError(SepdaskError, RuntimeError):
    """Work had started and could not be finished."""


class StoppedError(SepdaskError):
    """A job was told to stop, and running it again resumes it. The exit status is 75."""


class SepdaskWarning(UserWarning):
    """A doubt: the result may not be what the user meant. A job keeps it with its output."""

    def __init__(self, message: str) -> None:
        message = without_credentials(message)
        super().__init__(message)
        # Here, because `warnings.warn` makes the instance before a filter can hide it.
        for doubts in _collectors.get():
            if message not in doubts:
                doubts.append(message)


@contextmanager
def collect_doubts() -> Iterator[list[str]]:
    """Yield a list that receives the text of each distinct `SepdaskWarning` of this thread.

    The warnings are still shown as usual, and collectors may be nested.
    """
    doubts: list[str] = []
    token = _collectors.set((*_collectors.get(), doubts))
    try:
        yield doubts
    finally:
        _collectors.reset(token)


def current_doubts() -> list[str]:
    """Return what the innermost `collect_doubts` has received so far."""
    collectors = _collectors.get()
    return list(collectors[-1]) if collectors else []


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
