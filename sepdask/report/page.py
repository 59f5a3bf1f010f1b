"""Fill a report's template, and write its file."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sepdask._version import __version__
from sepdask.errors import OutputExistsError
from sepdask.storage.local import atomic_write, file_destination

_BEGINNING = "<!DOCTYPE html>\n<!-- sepdask report -->\n"


def report_destination(out: object, inputs: Iterable[object]) -> Path:
    """Return the report's path, or refuse it. Only an earlier report is ever replaced."""
    path = file_destination(out, "report", (".html", ".htm"), inputs)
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
