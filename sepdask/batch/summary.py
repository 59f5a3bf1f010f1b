"""A job file's summary: one table with a row for each input, and a page that shows it."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sepdask.batch.pipeline import Pipeline
from sepdask.batch.receipts import Receipt
from sepdask.errors import OutputExistsError
from sepdask.io.export.tables import as_text
from sepdask.report.page import report_destination, write_page
from sepdask.storage.local import atomic_write, file_destination

_FIRST, _LAST = ["input", "state"], ["doubts", "error", "job"]


@dataclass(frozen=True)
class SummaryFile:
    """The CSV at ``path`` and the HTML ``index`` beside it, of the job file called ``job``."""

    path: Path
    index: Path
    job: str

    @classmethod
    def at(cls, location: str, job: str) -> SummaryFile:
        """Refuse, before any work, a place that holds anything but this job file's summary."""
        path = file_destination(location, "summary", (".csv",))
        if path.exists() and not _is_summary_of(path, job):
            raise OutputExistsError(
                f"{path} exists and is not the summary of {job}, so it is never replaced. "
                "Choose another name for summary, or delete it."
            )
        return cls(path, report_destination(path.with_suffix(".html"), ()), job)

    def write(self, pipelines: Sequence[Pipeline], archived: Sequence[Receipt]) -> None:
        """Numbers are given only for steps that are finished and not stale."""
        rows = [_row_of(pipeline) for pipeline in pipelines]
        rows += [_row(receipt, list(receipt.entries), "archived") for receipt in archived]
        rows.sort(key=lambda row: row["input"])
        names = list({name: None for row in rows for name in row["values"]})
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow([*_FIRST, *names, *_LAST])
        for row in rows:
            cells = [row["input"], row["state"], *map(row["values"].get, names)]
            cells += [" ".join(row["doubts"]), row["error"], self.job]
            writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in cells)
        with atomic_write(self.path) as draft:
            draft.write_bytes(text.getvalue().encode(errors="replace"))
        headlines = dict(Counter(row["state"] for row in rows))
        content = {"title": self.job, "kind": "job file", "headlines": headlines, "doubts": []}
        write_page(self.index, "index.html", content | {"names": names, "rows": rows})


def _row_of(pipeline: Pipeline) -> dict[str, Any]:
    receipt = pipeline.receipt
    receipt.placeholders = pipeline.input.image_names
    keys = [task.key for task in pipeline.tasks if task.is_finished and task.key in receipt.entries]
    state = "finished" if pipeline.state == "done" else pipeline.state
    return _row(receipt, keys, state, pipeline.error)


def _row(receipt: Receipt, keys: list[str], state: str, error: str | None = None) -> dict[str, Any]:
    entries = [receipt.entries[key] for key in keys]
    values: dict[str, Any] = dict(receipt.placeholders)
    seen = Counter[str]()
    for name, number in (item for entry in entries for item in entry.numbers.items()):
        seen[name] += 1
        values[name if seen[name] == 1 else f"{name}_{seen[name]}"] = number
    return {
        "input": receipt.input,
        "state": state,
        "values": values,
        "doubts": list({doubt: None for entry in entries for doubt in entry.doubts}),
        "error": error,
        "thumbnail": receipt.thumbnail if state in ("finished", "archived") else None,
    }


def _is_summary_of(path: Path, job: str) -> bool:
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        rows = csv.reader(file)
        header, first = next(rows, []), next(rows, [])
    return header[:2] + header[-3:] == _FIRST + _LAST and first[-1:] == [as_text(job)]
