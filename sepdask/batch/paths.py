"""Paths and URLs in a job file, and the placeholders that make them differ for each input."""

import glob
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Formatter

from sepdask.errors import InputError, one_of, without_credentials
from sepdask.io.readers.channels import BRACES
from sepdask.storage.access import store_of
from sepdask.storage.local import with_slashes
from sepdask.storage.locations import locate

IMAGE_PLACEHOLDERS = ("well", "field", "position")
"""These tell apart the images within one plate or file."""
PLACEHOLDERS = tuple(f"{{{name}}}" for name in ("name", "parent", "input", *IMAGE_PLACEHOLDERS))
READING_SUFFIX = re.compile(r"/(partial|pages)$")
"""The end of a path that says how to read a stopped acquisition, and names no file."""
_ENDING = re.compile(r"(?<=.)(\.ome)?\.[a-z][a-z0-9]*(\.gz)?$", re.IGNORECASE)


def is_url(location: str) -> bool:
    return "://" in location


def anchored(text: str, folder: Path) -> tuple[str, str]:
    """Split a place into a prefix, in which no character is special, and what the user wrote."""
    text = with_slashes(text.removeprefix("file://"))
    if is_url(text) or Path(text).is_absolute():
        return "", text
    if text.startswith("~"):
        user, _, rest = text.partition("/")
        if (home := os.path.expanduser(user)) != user:  # noqa: PTH111 (Path raises if unknown)
            return f"{with_slashes(home)}/", rest
    return f"{folder.as_posix()}/", text


def tidy(location: str) -> str:
    """Without ``.`` and spare slashes. ``..`` stays, as it may follow a link."""
    return location.rstrip("/") if is_url(location) else Path(location).as_posix()


def identity(location: str) -> str:
    """The same for two spellings of one place."""
    return location if is_url(location) else with_slashes(os.path.realpath(location))


@dataclass(frozen=True)
class Input:
    """An image. If it is one of several in the plate or file at ``path``, ``inner`` says which.

    With ``is_named_apart``, its {name} ends in its {position}.
    """

    path: str
    inner: str = ""
    is_named_apart: bool = False

    @property
    def location(self) -> str:
        path, mark, query = self.path.partition("?") if is_url(self.path) else (self.path, "", "")
        return f"{path}/{self.inner}{mark}{query}" if self.inner else self.path

    @property
    def image_names(self) -> dict[str, str]:
        """The placeholders that tell it from the other images in its plate or file, if any."""
        *well, field = self.inner.split("/")
        names = {"well": "".join(well), "field": field} if well else {}
        return names | {"position": "_".join(names.values()) or field} if self.inner else {}

    def placeholders(self) -> dict[str, str]:
        path = without_credentials(self.path).partition("?")[0]
        path = path if is_url(self.path) else with_slashes(os.path.normpath(self.path))
        if READING_SUFFIX.search(path) and not locate(self.path).exists():
            path = READING_SUFFIX.sub("", path)
        *_, parent, name = "", *path.rstrip("/").split("/")
        if BRACES.search(name) and not locate(self.path).exists():  # several channels
            *_, above, _, _ = "", "", *path.split("/")
            stem = _ENDING.sub("", BRACES.sub("-", name)).strip("_-. ")
            parent, name = (parent, stem) if stem else (above, parent)
        else:
            name = _ENDING.sub("", name)
        only = self.inner or "0"
        names = {"well": "", "field": only, "position": only} | self.image_names
        name += f"_{names['position']}" * self.is_named_apart
        return {"name": name, "parent": parent, "input": self.location, **names}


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
    def names(self) -> set[str]:
        """Its placeholders."""
        return {name for _, name in self.pieces if name}

    def fill(self, item: Input) -> str:
        """The place for one input."""
        values = item.placeholders()
        return tidy("".join(text + (values[name] if name else "") for text, name in self.pieces))

    def fits(self, location: str) -> bool:
        """Whether ``location`` is the place for some input."""
        return self._pattern.fullmatch(location) is not None

    def as_glob(self) -> tuple[str, str]:
        """A literal prefix, and after it a pattern that matches the place for every input."""
        (prefix, _), *rest = self.pieces
        return prefix, "".join(glob.escape(text) + "*" * bool(name) for text, name in rest)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        stands_for: dict[str | None, str] = {"input": ".+", None: ""}
        pieces = (re.escape(text) + stands_for.get(name, "[^/]*") for text, name in self.pieces)
        return re.compile("".join(pieces))
