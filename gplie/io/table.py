"""Delimited text: where the rows start, how they are split, and which line each came from."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd

# Says where row k is, to begin a message with: "poses.txt, line 7".
Where = Callable[[int], str]

NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([\s'.,]\d{3})+([.,]\d*)?")
_STAMP = re.compile(r"\d:\d\d|\d[-/.]\w+[-/.]\d|(\d [A-Za-z]{3,9}|[A-Za-z]{3} \d\d?),? \d{4}\b")
_MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none")
_COMMENT = re.compile(r"""^[ \t]*"?(#(?!N/A|[A-Z/0]+[!?])|%|//|```).*""", re.MULTILINE)
_LINE_WITH_DIGITS = re.compile(r"^[^\d\n]*\d.*", re.MULTILINE)
_HEAD_LINES = 1000
_SAMPLE_LINES = 100


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # pandas would end a cell at a NUL, and so read half a number.
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"{path}, line {line}: a NUL byte. The file is damaged, or is not UTF-8 text.")
    return text


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        # As in pandas, a no-break space separates nothing.
        return map(re.compile(r"\S+", re.ASCII).findall, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def cells_of(line: str, separator: str) -> list[str]:
    """The cells of one line, without their padding."""
    # The csv module refuses cells longer than this; no row of poses has one.
    return [cell.strip() for cell in next(split([line[: csv.field_size_limit()]], separator), [])]


def is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell) or _STAMP.search(cell))


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def refuse(bad: np.ndarray, where: Where, cause: Callable[[int], str]) -> None:
    """Raises for the first bad row, if there is one."""
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"{where(row)}: {cause(row)}")


def is_missing_cell(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_missing(column: pd.Series) -> np.ndarray:
    return (column.isna() | column.astype(str).str.strip().str.lower().isin(_MISSING)).to_numpy()


def without_grouping(text: pd.Series, decimal: str, is_whole: bool = False) -> pd.Series:
    """Numbers without separators between their thousands, unless each of those could be a decimal mark."""
    mark, point = r"[\s'.]" if decimal == "," else r"[\s',]", re.escape(decimal)
    is_grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+({point}\d*)?")
    if not is_whole and text[is_grouped].str.fullmatch(r"[-+]?\d+[.,]\d+").all():
        return text
    return text.mask(is_grouped, text.str.replace(mark, "", regex=True))


def to_numbers(column: pd.Series, where: Where, decimal: str = ".") -> np.ndarray:
    """A column as float64, with NaN where a value is missing."""
    if column.dtype.kind in "fiu":
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        text = column.astype(object).fillna("").astype(str).str.strip().str.replace("−", "-")
        text = without_grouping(text, decimal)
        # With decimal commas a point may group thousands, so swapping the two makes it an error.
        plain = text.str.translate(str.maketrans(",.", ".,")) if decimal == "," else text
        values = pd.to_numeric(plain, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        bad = np.isnan(values) & ~is_missing(text)
        refuse(
            bad, where, lambda k: f"{text.iloc[k][:40]!r} is not a number with {decimal!r} as decimal mark."
        )
    refuse(np.isinf(values), where, lambda k: "a value is infinite. Write nan for a missing one.")
    return values


@dataclass(frozen=True)
class Table:
    """A table's text.

    Attributes:
        separator: " " for any run of blanks.
        first_row: The first row of the usual width.
        tail: The lines below the rows, such as another table.
        is_ragged: Whether rows may leave out the empty cells at their end.
    """

    path: Path
    preamble: list[str]
    body: str
    separator: str
    decimal: str
    first_row: list[str]
    tail: Sequence[str] = ()
    is_ragged: bool = False

    @classmethod
    def parse(cls, path: Path, text: str) -> Table:
        head = [line[0] for line in islice(re.finditer("^.*", text, re.MULTILINE), _HEAD_LINES)]
        lines = {k: line for k, line in enumerate(head) if re.search(r"\d", line) and not is_comment(line)}
        sample = list(lines.values())[-_SAMPLE_LINES:]
        separator = max(";\t,| ", key=lambda mark: _score([cells_of(line, mark) for line in sample]))
        rows = {k: cells_of(line, separator) for k, line in lines.items()}
        values = {k: sum(map(is_value, row)) for k, row in rows.items()}
        if not any(values.values()):
            limit = f" in its first {_HEAD_LINES} lines" * (len(head) == _HEAD_LINES)
            raise ValueError(f"{path}: there are no rows of numbers{limit}.")
        most = max(values.values())
        start = typical = next(k for k in rows if 2 * values[k] > most)
        # Damaged or empty rows just above the first full one are rows too, not titles.
        for k in reversed(range(typical)):
            cells = cells_of(head[k], separator)
            if is_comment(head[k]) or not any(cells):
                continue
            mostly_values = 2 * values.get(k, 0) >= sum(map(bool, cells))
            if mostly_values + bool(NUMBER.fullmatch(cells[0])) + (len(cells) == len(rows[typical])) < 2:
                break
            start = k
        return cls.below(path, text, start, separator)

    @classmethod
    def below(cls, path: Path, text: str, start: int, separator: str) -> Table:
        """The table whose rows begin after `start` lines."""
        *preamble, body = text.split("\n", start)
        if any(mark in body for mark in "#%/`"):
            body = _COMMENT.sub("", body)
        lines = (line[0] for line in islice(_LINE_WITH_DIGITS.finditer(body), _HEAD_LINES))
        rows = [cells_of(line, separator) for line in lines]
        if not rows or len(preamble) < start:
            raise ValueError(f"{path}: there are no rows of numbers.")
        numbers = "".join(cell for row in rows for cell in row if NUMBER.fullmatch(cell))
        decimal = "," if numbers.count(",") > numbers.count(".") else "."
        # Most rows decide the width, so that a damaged first row is the one that gets the blame.
        usual = mode(map(len, rows))
        return cls(path, preamble, body, separator, decimal, next(row for row in rows if len(row) == usual))

    @property
    def width(self) -> int:
        """Cells in a row, without empty ones at its end."""
        return max(k + 1 for k, cell in enumerate(self.first_row) if cell or k == 0)

    def where(self, row: int) -> str:
        """Where a row of the body is, counting blank ones."""
        if '"' in self.body and self.separator != " ":
            reader = csv.reader(io.StringIO(self.body), delimiter=self.separator, skipinitialspace=True)
            # A quoted cell can span lines, so the reader counts them.
            list(islice(reader, row))
            row = reader.line_num
        return f"{self.path}, line {len(self.preamble) + row + 1}"

    def read(self, width: int, numeric: Collection[int]) -> tuple[pd.DataFrame, Where]:
        """The rows that are not blank. Columns that are not `numeric` hold their text as it was written."""
        room = max(width, len(self.first_row)) + 1
        try:
            frame = self._cells(room, numeric)
        except (pd.errors.ParserError, pd.errors.ParserWarning):
            frame = self._cells(max(room, self._check_widths(width)), numeric)
        short = frame[width - 1].isna()
        if short.any():
            blank = frame[short]
            for k in range(room):
                blank = blank[blank[k].isna() | (blank[k].astype(str).str.strip() == "")]
            frame = frame.drop(blank.index)
        if frame[width - 1].isna().any() or frame.iloc[:, width:].notna().any(axis=None):
            self._check_widths(width)
        return frame.iloc[:, :width], lambda k: self.where(frame.index[k])

    def _cells(self, count: int, numeric: Collection[int]) -> pd.DataFrame:
        with warnings.catch_warnings():
            # pandas only warns when it cuts a long first row short.
            warnings.simplefilter("error", pd.errors.ParserWarning)
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            return pd.read_csv(
                io.BytesIO(self.body.encode()),
                sep=r"\s+" if self.separator == " " else self.separator,
                quoting=csv.QUOTE_NONE if self.separator == " " else csv.QUOTE_MINIMAL,
                decimal=self.decimal if self.decimal != self.separator else ".",
                names=range(count),
                index_col=False,
                dtype={k: object for k in range(count) if k not in numeric},
                keep_default_na=False,
                na_values={k: ["", "nan", "NaN"] if k in numeric else [""] for k in range(count)},
                skip_blank_lines=False,
                skipinitialspace=True,
                # In chunks, a column can come back part numbers and part text with the other decimal mark.
                low_memory=self.decimal == ".",
            )

    def _check_widths(self, width: int) -> int:
        """Finds the row that pandas padded or could not take. Returns the most cells in a row."""
        most = row = 0
        try:
            for cells in split(io.StringIO(self.body), self.separator):
                is_short = len(cells) < width and not self.is_ragged
                if any(map(str.strip, cells)) and (is_short or any(map(str.strip, cells[width:]))):
                    raise ValueError(f"{self.where(row)}: {len(cells)} columns, where {width} are expected.")
                most, row = max(most, len(cells)), row + 1
            unclosed = self.separator != " " and self.body.count('"') % 2
        except csv.Error:
            unclosed, row = True, row + 1
        if unclosed:
            raise ValueError(f"{self.where(row - 1)}: a quotation mark is never closed.")
        return most


def _score(rows: list[list[str]]) -> tuple[int, bool]:
    """How well a separator splits lines. A date outweighs the numbers that blanks would cut it into."""
    numbers = sum(bool(NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell)) for row in rows for cell in row)
    dates = sum(" " in cell and is_value(cell) for row in rows if len(row) > 1 for cell in row)
    return numbers + 3 * dates, bool(rows) and len(rows[-1]) > 1
