"""Tables of data, as spreadsheets, loggers and people save them."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from zakai.descriptions.tables.dates import EPOCHS, Dates, count_dates, read_dates
from zakai.errors import InputError, suggest

SEPARATORS = ",;\t| "
HEAD = 200  # the header lies within this many rows
MISSING = ["", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "missing", "\\n"]
MISSING += ["-", "--", "–", "—", ".", "?"]
# A number by its decimal mark, with or without groups of thousands; and one that reads both ways.
NUMBER = {
    mark: rf"^[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}'’\s][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"(?:[eE][+-]?[0-9]+)?$"
    for mark, group in (".,", ",.")
}
EITHER = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
FIGURE = r"^\W*\d|\d{4}$|\d:\d"  # what may be a number or a date


def read_table(
    path: str | os.PathLike[str], columns: Sequence[str] = (), *, labels: Collection[str] = (), **options: Any
) -> dict[str, np.ndarray]:
    """The named `columns` of a delimited text file, or all of them, whatever their case and spacing.

    A column holds numbers, with NaN where they are missing; or dates, in UTC if they have zones; or text, if it is one
    of `labels` or no cell starts like a number. `decimal` ("." or ","), `date_order` ("dmy", "mdy" or "ymd") and
    `time_zone` settle what is ambiguous; `missing` lists further marks of missing data; `encoding` is UTF-8.
    With an `epoch` ("excel", "excel-1904" or "unix") the first of the columns holds dates as numbers.
    """
    names = [*columns, *labels]
    table = Table(path, names, **options)
    names = names if columns else [*(n for n in table.names if n and _key(n) not in map(_key, labels)), *labels]
    table.select(names, labels)
    found = {}
    for name in names:
        column = table.labels(name) if name in labels or table.wordy(name) else table.times(name, complete=False)
        table.epoch = None  # it is for the first column alone
        found[name] = column.values if isinstance(column, Dates) else column
    return found


class Table:
    """A file whose header is the row that best matches the `expected` names. `select` its columns, then read them."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        expected: Sequence[str] = (),
        *,
        decimal: str | None = None,
        date_order: str | None = None,
        epoch: str | None = None,
        time_zone: str | None = None,
        missing: Sequence[str | float] = (),
        encoding: str = "utf-8",
    ) -> None:
        if decimal not in (None, *NUMBER):
            raise InputError(f'decimal: expected "." or ",", got {decimal!r}')
        if epoch not in (None, *EPOCHS):
            raise InputError(f"epoch: unknown epoch {epoch!r}; {suggest(str(epoch), EPOCHS)}")
        self.epoch = epoch
        self.path, self.decimal, self.date_order, self.time_zone = path, decimal, date_order, time_zone
        self._words = [*MISSING, *(mark.strip().lower() for mark in missing if isinstance(mark, str))]
        self._codes = [mark for mark in missing if not isinstance(mark, str)]
        text = read_text(path, encoding)
        self.separator, self._line, self._top, self.names = _header(text[: 1 << 20], expected)
        if not self.names or "\0" in text:
            raise InputError(f"{path}: found no table; expected text with a header and rows, such as a CSV file")
        self._body = "".join(text.split("\n", self._top)[self._top :])

    def __len__(self) -> int:
        return len(self._lines)

    def find(self, name: str) -> int | None:
        """A column's place, by its exact name or else by one that differs in case and spacing."""
        places = [i for i, other in enumerate(self.names) if other == name]
        places = places or [i for i, other in enumerate(self.names) if _key(other) == _key(name)]
        if len(places) > 1:
            raise InputError(f"{self.path}, line {self._line}: {len(places)} columns are named '{name}'; rename one")
        return places[0] if places else None

    def select(self, names: Sequence[str], labels: Collection[str] = ()) -> None:
        """Parse these columns, and drop the rows that are empty in all of them."""
        self._places: dict[str, int] = {}
        for name in names:
            place = self.find(name)
            if place is None or any(p == place and other != name for other, p in self._places.items()):
                known = filter(None, self.names)
                raise InputError(f"{self.path}, line {self._line}: no column '{name}'; {suggest(name, known)}")
            self._places[name] = place
        body, separator, lines = self._plain()
        width = len(self.names)
        source = (separator.join(map(str, range(width + 2))) + "\n" + body).encode()

        def parse(numeric: Collection[int]) -> pl.DataFrame:
            schema = {str(i): pl.Float64 if i in numeric else pl.String for i in range(width + 2)}
            return pl.read_csv(source, separator=separator, schema=schema, quote_char=None, truncate_ragged_lines=True)

        try:  # most files hold plain numbers; with semicolons, a point may group thousands
            plain = self.separator != ";" and self.decimal != "," and self._words == MISSING and not self.date_order
            frame = parse({place for name, place in self._places.items() if plain and name not in labels})
        except pl.exceptions.ComputeError:
            frame = parse(())
        self._lines = self._top + (np.arange(1, len(frame) + 1) if lines is None else np.array(lines, int))
        for surplus in frame.get_columns()[width:]:
            if surplus.null_count() < len(surplus):
                for row in (surplus.str.strip_chars() != "").arg_true()[:1]:
                    raise InputError(
                        f"{self.path}, line {self._lines[row]}: {surplus[row]!r} lies beyond the header's {width} "
                        f"columns; name every column, and put quotes around cells that hold {self.separator!r}"
                    )
        cells = {name: self._tidy(frame[str(place)], name in labels) for name, place in self._places.items()}
        filled = pl.DataFrame(cells).select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        if not filled.any():
            raise InputError(f"{self.path}: no rows of data follow the header on line {self._line}")
        self._cells = {name: column.filter(filled) for name, column in cells.items()}
        self._lines = self._lines[filled.to_numpy()]

    def place(self, name: str, row: int) -> str:
        """A cell, for a message."""
        return f"{self.path}, line {self._lines[row]}, column '{name}'"

    def refuse(self, name: str, bad: Any, problem: str) -> None:
        """Name the first cell that is `bad`."""
        for row in np.flatnonzero(bad.fill_null(False) if isinstance(bad, pl.Series) else bad)[:1].tolist():
            cell = self._cells[name][row]
            shown = "an empty cell" if cell is None else repr(str(cell)[:80])
            raise InputError(f"{self.place(name, row)}: {shown} {problem}")

    def wordy(self, name: str) -> bool:
        """Whether no cell of a column looks like a number or a date."""
        cells = self._cells[name].drop_nulls()
        return cells.dtype == pl.String and len(cells) > 0 and not cells.str.contains(FIGURE).any()

    def labels(self, name: str) -> np.ndarray:
        return self._cells[name].fill_null("").to_numpy().astype(str)

    def numbers(self, name: str) -> np.ndarray:
        """A column of finite numbers, with NaN where they are missing."""
        cells = self._cells[name]
        values = (self._spelt(name) if cells.dtype == pl.String else cells).to_numpy()
        self.refuse(name, np.isinf(values), "is not finite; leave the cell empty if the value is missing")
        return np.where(np.isin(values, self._codes), np.nan, values) if self._codes else values

    def times(self, name: str, complete: bool = True) -> np.ndarray | Dates:
        """A column of numbers or of dates, whichever most cells are. Under an `epoch`, numbers are dates too."""
        cells = self._cells[name]
        if cells.dtype == pl.String:
            known = cells.drop_nulls()
            numeric = known.str.contains("|".join(NUMBER.values()))
            packed = self.date_order == "ymd" and known.str.contains(r"^\d{8}$").all()
            if len(known) and (packed or 2 * numeric.sum() < len(known)):
                self.refuse(name, cells.is_null() & complete, "is not a time; give every row one")
                rows = cells.is_not_null().arg_true().to_numpy()
                dates = read_dates(known, lambda row: self.place(name, rows[row]), self.date_order, self.time_zone)
                values = np.full(len(cells), "NaT", "M8[us]")
                values[rows] = dates.values
                return Dates(values, dates.zoned)
        values = self.numbers(name)
        self.refuse(name, np.isnan(values) & complete, "is not a time; give every row one")
        return count_dates(values, partial(self.refuse, name), self.epoch, self.time_zone) if self.epoch else values

    def _plain(self) -> tuple[str, str, list[int] | None]:
        """The rows without comments and quotes, their separator and, if a row may span several, their lines."""
        body = re.sub(r"(?m)^#( .*)?$", "", self._body) if "#" in self._body else self._body
        if '"' not in body and self.separator != " ":
            return body, self.separator, None
        reader, rows, lines = _reader(body, self.separator, strict=True), [], [1]
        try:
            for cells in reader:
                rows.append("\x1f".join(cells).replace("\n", " ") + "\n")
                lines.append(reader.line_num + 1)
        except csv.Error:
            raise InputError(f"{self.path}, line {self._top + lines[-1]}: a quote is not closed; mend it") from None
        return "".join(rows), "\x1f", lines[:-1]

    def _tidy(self, cells: pl.Series, label: bool) -> pl.Series:
        if cells.dtype != pl.String:
            return cells.fill_nan(None)
        cells = cells.str.strip_chars()
        if label:
            return cells.set(cells == "", None)
        return cells.str.replace_all("−", "-", literal=True).set(cells.str.to_lowercase().is_in(self._words), None)

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the selected columns show beyond doubt."""
        texts = [cells for cells in self._cells.values() if cells.dtype == pl.String]
        reads = [[cells.str.contains(NUMBER[mark]) for mark in ".,"] for cells in texts]
        return {mark for i, mark in enumerate(".,") if any((read[i] & ~read[1 - i]).any() for read in reads)}

    def _spelt(self, name: str) -> pl.Series:
        cells = self._cells[name]
        if self.decimal is None and self.separator != ";" and not self._commas:
            plain = cells.cast(pl.Float64, strict=False)
            if plain.null_count() == cells.null_count():
                return plain
        marks = {self.decimal} if self.decimal else self._marks or (set() if self.separator == ";" else {"."})
        if self.decimal is None:
            doubtful = cells.str.contains(EITHER)
            if len(marks) == 1:
                doubtful &= ~cells.str.contains(min(marks), literal=True)
            self.refuse(name, doubtful, 'may hold a decimal mark or group thousands; set decimal = "." or ","')
        readings = [
            cells.str.replace_all(rf"[^0-9eE+\-{mark}]", "")
            .str.replace(",", ".", literal=True)
            .cast(pl.Float64, strict=False)
            .set(~cells.str.contains(NUMBER[mark]).fill_null(False), None)
            for mark in self.decimal or (",." if marks == {","} else ".,")
        ]
        values = pl.select(pl.coalesce(readings)).to_series()
        remedy = "correct it, leave the cell empty, or list it under missing"
        self.refuse(name, values.is_null() & cells.is_not_null(), f"is not a number; {remedy}")
        return values

    @cached_property
    def _commas(self) -> bool:
        return any(c.dtype == pl.String and c.str.contains(",", literal=True).any() for c in self._cells.values())


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """A file's text, or an error that names it."""
    try:
        return Path(path).read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}); check the path") from None
    except UnicodeError:
        raise InputError(f"{path}: is not {encoding} text; save it as CSV in UTF-8, or set encoding") from None
    except LookupError:
        raise InputError(f"encoding: unknown encoding {encoding!r}; name one like 'cp1252' or 'utf-16'") from None


def _key(name: str) -> str:
    return "_".join(name.lstrip("#' ").casefold().replace("_", " ").split())


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    lines: Iterator[str] = io.StringIO(text)
    if separator == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _header(text: str, expected: Sequence[str]) -> tuple[str, int, int, list[str]]:
    """The separator, the header's line, the last line before the data, and the header's names.

    The header has the most expected names; then figures follow it, perhaps after a row of units; then it has the most
    words.
    """
    keys, figure = {_key(name) for name in expected}, re.compile(FIGURE).search
    best: tuple[tuple[int, int, int], str, int, int, list[str]] = ((0, 0, 0), ",", 0, 0, [])
    text = "\n".join(text.split("\n", HEAD)[:HEAD])
    for separator in [s for s in SEPARATORS if s in text or s == ","]:
        reader, rows = _reader(text, separator), []
        with suppress(csv.Error):  # the rows so far may hold the header; the body reports its own faults
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells[cells[:1] == ["#"] and separator == " " :]]):
                    rows.append((reader.line_num, cells, any(map(figure, cells))))
        rows += [(0, [], False)] * 2
        for (line, cells, _), (next_line, below, figures), (_, _, later) in zip(rows, rows[1:], rows[2:]):
            words = [cell for cell in cells if not figure(cell) and cell.lower() not in MISSING]
            fits = (2 * figures or later) * (separator != " " or len(below) == len(cells))
            score = (len(keys & set(map(_key, cells))), fits, len(words))
            if (words or score[0]) and score > best[0]:
                best = (score, separator, line, next_line if later and not figures else line, cells)
    return best[1:]
