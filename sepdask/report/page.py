"""Fill a report's template, and write its file."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sepdask._version import __version__
from sepdask.errors import InputError, OutputExistsError
from sepdask.storage.local import atomic_write, is_writable_folder

_BEGINNING = "<!DOCTYPE html>\n<!-- sepdask report -->\n"


def report_destination(out: object, inputs: Iterable[object]) -> Path:
    """Refuse a bad place before any work. Only an earlier report is ever replaced."""
    text = os.fspath(out) if isinstance(out, str | os.PathLike) else ""
    if "://" in text or not text.lower().endswith((".html", ".htm")):
        raise InputError(f"The report is to be {out!r}, but must be a local file ending in .html.")
    path = Path(text).expanduser().resolve()
    for item in inputs:
        if isinstance(item, str | os.PathLike) and path.is_relative_to(
            Path(os.fspath(item).removeprefix("file://")).expanduser().resolve()
        ):
            raise InputError(f"The report {path} would lie inside {item}. Put it beside that.")
    if not is_writable_folder(path.parent):
        raise InputError(f"The report is to be {path}, but {path.parent} is not a writable folder.")
    if path.exists() and not _is_report(path):
        raise OutputExistsError(
            f"{path} exists and is not a sepdask report, so it is never replaced. "
            "Choose another name."
        )
    return path


def write_page(path: Path, template: str, content: dict[str, Any]) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("sepdask.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"count": "{:,}".format, "score": _score, "share": _share}
    written = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    page = templates.get_template(template).render(content, version=__version__, written=written)
    with atomic_write(path) as draft:
        # A file's name may hold bytes that are not text.
        draft.write_bytes((_BEGINNING + page).encode(errors="replace"))


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_BEGINNING)) == _BEGINNING.encode()


def _score(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def _share(value: float) -> str:
    return f"{value:.2%}" if value >= 1e-3 or not value else f"{100 * value:.2g}%"
