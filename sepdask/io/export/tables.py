"""A table as CSV or Parquet, which is written in batches and appears whole."""

import csv
import importlib.util
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError, OutputExistsError, without_credentials
from sepdask.storage.local import atomic_write, is_writable_folder

Batch = Mapping[str, np.ndarray]

# A spreadsheet may skip blanks, and may split a cell at a semicolon, a tab or a line's end.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")


@dataclass(frozen=True)
class TableFile:
    """``columns`` gives each one's type by name; text is ``object``."""

    path: Path
    columns: Mapping[str, Any]

    @classmethod
    def at(
        cls,
        place: Any,
        columns: Mapping[str, Any],
        others: Sequence[Any],
        *,
        overwrite: bool,
        is_rerun: bool,
    ) -> "TableFile":
        """Refuse a place that is unusable, or lies in one of ``others``, before any work."""
        if not isinstance(place, str | os.PathLike) or "://" in os.fspath(place):
            shown = without_credentials(repr(place))
            raise InputError(f"table is {shown}, but must be the path of a file on this machine.")
        table = cls(Path(place).expanduser().absolute(), columns)
        path = table.path
        if path.suffix.lower() not in (".csv", ".parquet"):
            raise InputError(f"table is {path}, but must end in .csv or .parquet.")
        if table._is_parquet and importlib.util.find_spec("pyarrow") is None:
            raise InputError("A Parquet table needs pyarrow: pip install 'sepdask[parquet]'")
        for other in filter(None, others):
            if path.resolve().is_relative_to(Path(other).resolve()):
                raise InputError(f"The table {path} would lie inside {other}. Put it beside that.")
        if not is_writable_folder(path.parent) or path.is_dir():
            raise InputError(f"table is {path}, but must name a file in a writable folder.")
        if path.exists() and not (
            overwrite or (is_rerun and table._stored_header() == table._header)
        ):
            raise OutputExistsError(
                f"{path} exists, and is not this job's table. Choose another name, or delete it."
            )
        return table

    def write(self, batches: Iterable[Batch]) -> None:
        with atomic_write(self.path) as draft:
            (self._write_parquet if self._is_parquet else self._write_csv)(draft, batches)

    @property
    def _is_parquet(self) -> bool:
        return self.path.suffix.lower() == ".parquet"

    @property
    def _header(self) -> list[str]:
        return [name if self._is_parquet else _as_text(name) for name in self.columns]

    def _stored_header(self) -> list[str] | None:
        with suppress(OSError, ValueError, csv.Error):
            if self._is_parquet:
                from pyarrow.parquet import read_schema

                return read_schema(self.path).names
            with self.path.open(newline="", encoding="utf-8") as file:
                return next(csv.reader(file), None)
        return None

    def _write_csv(self, draft: Path, batches: Iterable[Batch]) -> None:
        def cells(values: np.ndarray) -> list[Any]:
            if values.dtype.kind == "f":
                return np.where(np.isfinite(values), values, np.array(None)).tolist()
            if values.dtype != object:
                return values.tolist()
            safe = {text: _as_text(text) for text in set(values)}
            return [safe[text] for text in values]

        with draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
            writer = csv.writer(file)
            writer.writerow(self._header)
            for batch in batches:
                writer.writerows(zip(*(cells(batch[name]) for name in self.columns), strict=True))

    def _write_parquet(self, draft: Path, batches: Iterable[Batch]) -> None:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter

        kinds = (
            pa.string() if k is object else pa.from_numpy_dtype(k) for k in self.columns.values()
        )
        schema = pa.schema(zip(self.columns, kinds, strict=True))
        with ParquetWriter(draft, schema) as writer:
            for batch in batches:
                writer.write_table(pa.table({n: batch[n] for n in self.columns}, schema=schema))


def _as_text(text: str) -> str:
    """With an apostrophe wherever a spreadsheet would begin a formula."""
    return _FORMULA.sub(r"\1'", text)
