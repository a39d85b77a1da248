"""Turns columns into delimited text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .table import NUMBER, cells_of

# Micrometres at the size of UTM coordinates.
_NUMBER_FORMAT = "%.13g"
_ROWS_AT_ONCE = 20_000
# What a spreadsheet would run. A sign alone is a placeholder, and a signed number is a number.
_FORMULA = re.compile(rf"^(?=[ \t]*(?:[=@]|(?!(?i:{NUMBER.pattern})\s*$)[-+].*[^\W_]))", re.MULTILINE)


@dataclass(frozen=True)
class Sheet:
    """Text above the rows, columns (N,) of floats or of text as objects, and text below them.

    `separators`, if there are any, stand between the columns in the place of `separator`.
    """

    head: str
    columns: Sequence[np.ndarray]
    separator: str = " "
    decimal: str = "."
    separators: Sequence[str] = ()
    tail: str = ""

    def chunks(self) -> Iterator[str]:
        yield self.head
        ends = [*(self.separators or [self.separator] * (len(self.columns) - 1)), "\n"]
        for start in range(0, len(self.columns[0]) if self.columns else 0, _ROWS_AT_ONCE):
            columns = [self._cells(column[start : start + _ROWS_AT_ONCE]) for column in self.columns]
            row = "".join(
                ("%s" if c.dtype == object else _NUMBER_FORMAT) + end
                for c, end in zip(columns, ends, strict=True)
            )
            # One call formats every row.
            yield (row * len(columns[0])) % tuple(np.stack(columns, 1).ravel().tolist())
        yield self.tail

    def _cells(self, column: np.ndarray) -> np.ndarray:
        if column.dtype == object:
            return as_text(column, self.separator)
        if self.decimal == ".":
            return column
        return as_text(with_decimal(np.char.mod(_NUMBER_FORMAT, column), self.decimal), self.separator)


def with_decimal(numbers: np.ndarray, decimal: str) -> np.ndarray:
    return numbers if decimal == "." else np.char.replace(numbers.astype(str), ".", decimal).astype(object)


def as_text(cells: np.ndarray, separator: str) -> np.ndarray:
    """Cells that stay text: none can start a formula, a column or a row."""
    special = r"\s" if separator == " " else rf'["\r\n{re.escape(separator)}]'
    joined = "".join(cells)
    if not re.search(special, joined) and not re.search("[=@]", joined) and not _has_formula(cells, joined):
        return cells
    text = pd.Series(cells, dtype=object).map(inert)
    if separator == " ":
        return text.str.strip().str.replace(special, "_", regex=True).to_numpy(object)
    return text.mask(text.str.contains(special), '"' + text.str.replace('"', '""') + '"').to_numpy(object)


def inert(cell: str) -> str:
    """With a leading quote if a spreadsheet would run it."""
    return _FORMULA.sub("'", cell, count=1)


def _has_formula(cells: np.ndarray, joined: str) -> bool:
    return ("-" in joined or "+" in joined) and bool(_FORMULA.search("\n".join(cells)))


def without_formulas(line: str, separator: str) -> str:
    """A line as it was, unless a spreadsheet would run part of it."""
    if separator == " " or not re.search("[-+=@]", line):
        return line
    cells = np.array(cells_of(line, separator), dtype=object)
    safe = as_text(cells, separator)
    changed = any(new.lstrip('"')[:1] == "'" != old[:1] for new, old in zip(safe, cells, strict=True))
    return separator.join(safe) if changed else line


def text_line(cells: Sequence[str], separator: str) -> str:
    """Names as one line, whatever they hold."""
    flat = np.array([" ".join(cell.splitlines()) for cell in cells], dtype=object)
    return separator.join(as_text(flat, separator))
