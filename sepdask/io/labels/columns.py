"""Read a small CSV file by the names of its columns, as programs and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sepdask.errors import InputError
from sepdask.io.labels.shapes import read_label_file

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 30


@dataclass(frozen=True)
class Row:
    """The cells of a line, by their headings in lower case with ``_`` between words."""

    file: str
    line: int
    cells: dict[str, str]
    has_decimal_commas: bool

    def number(self, column: str) -> float:
        """Return a cell as a finite number, or refuse it."""
        text = self.cells.get(column, "").replace("−", "-")
        text = text.replace(",", ".") if self.has_decimal_commas else text
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
            raise self.refusal(f"its {column} is {text[:40]!r}, but must be a plain number")
        return float(text)

    def refusal(self, cause: str) -> InputError:
        return InputError(f"Line {self.line} of {self.file} cannot be read: {cause}. Correct it.")


def read_rows(name: str, is_header: Callable[[Collection[str]], bool], needs: str) -> list[Row]:
    """Return the rows under the first line whose headings satisfy ``is_header``.

    ``needs`` describes such a line, for the error. Empty rows and comments are left out.
    """
    text = read_label_file(name).decode("utf-8-sig", errors="replace")
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator)
        try:
            for cells in reader:
                headings = [re.sub(r"[\W_]+", " ", cell).strip().lower() for cell in cells]
                headings = [heading.replace(" ", "_") for heading in headings]
                if is_header(headings):
                    lines = ((reader.line_num, [c.strip() for c in cells]) for cells in reader)
                    return [
                        _row(name, line, headings, cells, separator)
                        for line, cells in lines
                        if any(cells) and not cells[0].startswith("#")
                    ]
                if reader.line_num > _MAX_TITLE_LINES:
                    break
        except csv.Error as error:
            raise InputError(f"Line {reader.line_num} of {name} is not CSV: {error}.") from None
    raise InputError(f"{name} must be a CSV file in UTF-8, with a line of headings for {needs}.")


def _row(name: str, line: int, headings: list[str], cells: list[str], separator: str) -> Row:
    row = Row(name, line, dict(zip(headings, cells, strict=False)), separator != ",")
    if any(cells[len(headings) :]):
        raise row.refusal(f"it has {len(cells)} cells, but there are {len(headings)} headings")
    return row
