"""Turns columns into delimited text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .table import NUMBER

# Micrometres at the size of UTM coordinates.
_NUMBER_FORMAT = "%.13g"
_ROWS_AT_ONCE = 20_000
# What a spreadsheet would run. A sign alone is a placeholder, and a signed number is a number.
_FORMULA = re.compile(rf"^(?=[ \t]*(?:[=@]|(?!(?i:{NUMBER.pattern})\s*$)[-+].*[^\W_]))", re.MULTILINE)


@dataclass(frozen=True)
class Sheet:
    """Text above the rows, and columns (N,): floats, or text as objects."""

    head: str
    columns: Sequence[np.ndarray]
    separator: str = " "
    decimal: str = "."

    def chunks(self) -> Iterator[str]:
        yield self.head
        for start in range(0, len(self.columns[0]), _ROWS_AT_ONCE):
            columns = [self._cells(column[start : start + _ROWS_AT_ONCE]) for column in self.columns]
            row = self.separator.join("%s" if c.dtype == object else _NUMBER_FORMAT for c in columns) + "\n"
            # One call formats every row.
            yield (row * len(columns[0])) % tuple(np.stack(columns, 1).ravel().tolist())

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
    text = pd.Series(cells, dtype=object).str.replace(_FORMULA, "'", n=1, regex=True)
    if separator == " ":
        return text.str.strip().str.replace(special, "_", regex=True).to_numpy(object)
    return text.mask(text.str.contains(special), '"' + text.str.replace('"', '""') + '"').to_numpy(object)


def _has_formula(cells: np.ndarray, joined: str) -> bool:
    return ("-" in joined or "+" in joined) and bool(_FORMULA.search("\n".join(cells)))


def text_line(cells: Sequence[str], separator: str) -> str:
    """Names as one line, whatever they hold."""
    flat = np.array([" ".join(cell.splitlines()) for cell in cells], dtype=object)
    return separator.join(as_text(flat, separator))
