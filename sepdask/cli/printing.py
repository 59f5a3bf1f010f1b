"""Printing a command's result."""

import json
from typing import Annotated

from typer import Exit, Option

from sepdask.display import printable
from sepdask.jobs.declaration.base import Summary

Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def show(summary: Summary, *, as_json: bool) -> None:
    """Print the result on stdout, and exit with status 1 unless it is ``ok``."""
    lines = (line for text in summary.lines for line in text.split("\n"))
    print(json.dumps(summary.fields, default=str) if as_json else "\n".join(map(printable, lines)))
    if not summary.ok:
        raise Exit(1)
