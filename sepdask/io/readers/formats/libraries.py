"""Import the optional libraries, and turn their failures into refusals."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from sepdask.errors import InputError
from sepdask.io.readers.files import damaged

_PACKAGES = {"nrrd": "pynrrd"}


def require(module: str, place: object, format_name: str) -> Any:
    """Import ``module``, or refuse ``place`` with the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{place} is in the format {format_name}, which needs the formats extra, here and "
            "for every worker. In a clone of sepdask, run: pip install '.[formats]' (or, for this "
            f"format alone: pip install {_PACKAGES.get(package, package)})"
        ) from error


@contextmanager
def parsing(place: object) -> Iterator[None]:
    """Report a library's error as damage to ``place``, as libraries raise errors of any type."""
    try:
        yield
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:
        raise damaged(place, error) from None
