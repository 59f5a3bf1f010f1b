"""A table as CSV or Parquet, which is written in batches and appears whole."""

import csv
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sepdask.errors import InputError
from sepdask.io.export.files import ExportFile, export_destination
from sepdask.io.output.folder import OutputFolder

Batch = Mapping[str, np.ndarray]

# A spreadsheet may skip blanks, and may split a cell at a semicolon, a tab or a line's end.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")


@dataclass(frozen=True)
class TableFile(ExportFile):
    """``columns`` gives each column's type by name; text is ``object``."""

    columns: Mapping[str, Any]
    keeps_backup: bool = False

    @classmethod
    def of(
        cls,
        place: Any,
        columns: Mapping[str, Any],
        output: OutputFolder,
        inputs: Iterable[object],
        *,
        overwrite: bool,
        role: str = "table",
    ) -> "TableFile":
        """Return the table at ``place``, or refuse that before any work. Writes nothing."""
        path = export_destination(place, role, (".csv", ".parquet"), [output.location, *inputs])
        table = cls(path, role, output, columns)
        if table._is_parquet and importlib.util.find_spec("pyarrow") is None:
            raise InputError("A Parquet table needs pyarrow: pip install 'sepdask[parquet]'")
        attributes = table._attributes()
        # The first release kept no notes, so its table can only be guessed from the header.
        has_no_notes = attributes and not {"doubts", "tables"} & attributes.keys()
        if overwrite and has_no_notes and table._stored_columns():
            return replace(table, keeps_backup=True)
        table.checked(overwrite=overwrite)
        return table

    def write(self, batches: Iterable[Batch]) -> None:
        with self.writing() as draft:
            (self._write_parquet if self._is_parquet else self._write_csv)(draft, batches)
            path = self.path
            if self.keeps_backup and isinstance(path, Path) and not self._loses_nothing_to(draft):
                names = (path.with_stem(f"{path.stem}.old{n}") for n in itertools.count(1))
                with suppress(FileNotFoundError):
                    path.rename(next(name for name in names if not name.exists()))

    @property
    def _is_parquet(self) -> bool:
        return self.path.name.lower().endswith(".parquet")

    @property
    def _header(self) -> list[str]:
        return [name if self._is_parquet else as_text(name) for name in self.columns]

    def _stored_columns(self) -> list[str]:
        """Return the columns of the file that is there, if this table has them all."""
        if not isinstance(self.path, Path):  # the first release wrote only local tables
            return []
        with suppress(OSError, ValueError, csv.Error, StopIteration):
            if self._is_parquet:
                from pyarrow.parquet import read_schema

                names = read_schema(self.path).names
            else:
                with self.path.open(newline="", encoding="utf-8") as file:
                    names = next(csv.reader(file))
            return names if names[:1] == self._header[:1] and {*names} <= {*self._header} else []
        return []

    def _loses_nothing_to(self, draft: Path) -> bool:
        """Whether ``draft`` has the rows of the file that is there, perhaps with more columns."""
        if not (isinstance(self.path, Path) and (names := self._stored_columns())):
            return super()._loses_nothing_to(draft) if self.path.exists() else False
        with suppress(ValueError, csv.Error):
            old, new = self._rows(self.path, names), self._rows(draft, names)
            return all(a == b for a, b in itertools.zip_longest(old, new))
        return False

    def _rows(self, path: Path, names: list[str]) -> Iterator[object]:
        if self._is_parquet:
            from pyarrow.parquet import ParquetFile

            with ParquetFile(path) as table:
                for batch in table.iter_batches(columns=names):
                    yield from map(repr, batch.to_pylist())  # as text, in which NaN equals NaN
        else:
            with path.open(newline="", encoding="utf-8") as file:
                yield from ([row.get(n) for n in (*names, None)] for row in csv.DictReader(file))

    def _write_csv(self, draft: Path, batches: Iterable[Batch]) -> None:
        def cells(values: np.ndarray) -> list[Any]:
            if values.dtype.kind == "f":
                return np.where(np.isfinite(values), values, np.array(None)).tolist()
            if values.dtype != object:
                return values.tolist()
            safe = {text: as_text(text) for text in set(values)}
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


def as_text(text: str) -> str:
    """Escape spreadsheet formulas in ``text``, by putting an apostrophe before them."""
    return _FORMULA.sub(r"\1'", text)
