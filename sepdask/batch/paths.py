"""Paths and URLs in a job file, and the placeholders that make them differ for each input."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Formatter

from sepdask.errors import InputError, one_of, without_credentials
from sepdask.storage.access import store_of

PLACEHOLDERS = ("{name}", "{parent}", "{input}")
_ENDING = re.compile(r"(?<=.)(\.ome)?\.[a-z][a-z0-9]*(\.gz)?$", re.IGNORECASE)


def is_url(location: str) -> bool:
    return "://" in location


def anchored(text: str, folder: Path) -> tuple[str, str]:
    """Split a place into a prefix, in which no character is special, and what the user wrote."""
    text = text.removeprefix("file://")
    if is_url(text) or Path(text).is_absolute():
        return "", text
    if text.startswith("~"):
        user, _, rest = text.partition("/")
        if (home := os.path.expanduser(user)) != user:  # noqa: PTH111 (Path raises if unknown)
            return f"{home}/", rest
    return f"{folder}/", text


def tidy(location: str) -> str:
    """Without ``.`` and spare slashes. ``..`` stays, as it may follow a link."""
    return location.rstrip("/") if is_url(location) else str(Path(location))


def identity(location: str) -> str:
    """The same for two spellings of one place."""
    return location if is_url(location) else os.path.realpath(location)


def placeholders_of(location: str) -> dict[str, str]:
    path = without_credentials(location).partition("?")[0]
    path = path if is_url(location) else os.path.normpath(location)
    *_, parent, name = "", *path.rstrip("/").split("/")
    return {"name": _ENDING.sub("", name), "parent": parent, "input": location}


@dataclass(frozen=True)
class Template:
    """A place. Each of its ``pieces`` is literal text, and then a placeholder's name or None."""

    pieces: tuple[tuple[str, str | None], ...]

    @classmethod
    def parse(cls, key: str, text: object, folder: Path) -> "Template":
        if not isinstance(text, str) or not text or "\0" in text:
            raise InputError(f"{key} is {text!r}, but must be a path or URL, in quotes.")
        if not is_url(text) and store_of(meant := text.replace(":/", "://", 1)):
            raise InputError(f"{key} is {text!r}, which is no URL. Did you mean {meant!r}?")
        prefix, rest = ("", text) if text.startswith("{input}") else anchored(text, folder)
        try:
            parsed = list(Formatter().parse(tidy(rest)))
        except ValueError:
            raise InputError(
                f"{key} is {text!r}, in which a brace has no partner. "
                "Write {{ or }} for a brace that is part of a name."
            ) from None
        for _, name, form, conversion in parsed:
            if name is not None:
                extras = f"{'!' + conversion if conversion else ''}{':' + form if form else ''}"
                one_of(f"a placeholder in {key}", f"{{{name}{extras}}}", PLACEHOLDERS)
        return cls(((prefix, None), *((literal, name) for literal, name, _, _ in parsed)))

    @property
    def varies(self) -> bool:
        return any(name for _, name in self.pieces)

    def fill(self, location: str) -> str:
        """The place for the input at ``location``."""
        values = placeholders_of(location)
        return tidy("".join(text + (values[name] if name else "") for text, name in self.pieces))

    def fits(self, location: str) -> bool:
        """Whether ``location`` is the place for some input."""
        return self._pattern.fullmatch(location) is not None

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        stands_for = {"name": "[^/]+", "parent": "[^/]+", "input": ".+", None: ""}
        return re.compile("".join(re.escape(text) + stands_for[name] for text, name in self.pieces))
