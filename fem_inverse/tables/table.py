"""Read chosen columns of a table."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from .headers import Column
from .layout import find_layout, is_number
from .numbers import convert, decimal_mark
from .rows import read_cells, summary_rows, without_comments

HEADER_WITHIN = 500
"""The number of lines that are searched for the header. Instruments write up to a few hundred."""
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx and .ods, and .xls, files begin


@dataclass(frozen=True, eq=False)
class Table:
    """The wanted columns of a file.

    Attributes:
        columns: An array for each column that was found, with one entry per kept row.
        lines: The 1-based line in the file of each kept row.
        skipped: The number of rows left out for want of a value. Blank rows do not count.
        headers: The header of each column that was found, with its unit.
    """

    columns: dict[str, np.ndarray]
    lines: np.ndarray
    skipped: int
    headers: dict[str, str]


def read_table(
    path: str | PathLike[str],
    columns: Mapping[str, Column],
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Table:
    """Read some columns of a text file separated by commas, semicolons, tabs, bars or blanks.

    Title rows, comment lines, blank rows and the other columns are ignored.

    Args:
        path: The file.
        columns: What to look for, by the key under which to return it.
        decimal: "." or ",". By default it is taken from the numbers.
        encoding: The encoding of the file.

    Raises:
        ValueError: If a column is missing or ambiguous, a cell is empty or no finite number, or no
            row is left. The message names the line or the column.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}. Pass '.', ',' or None.")
    with Path(path).open("rb") as file:
        if file.read(4) in _WORKBOOKS:
            raise ValueError(f"{path} is a workbook or an archive. Save its sheet as CSV.")
    try:
        return _parse(Path(path).read_text(encoding=encoding), columns, decimal)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}). Pass its encoding, such as "
            "encoding='cp1252' or encoding='utf-16', or save it as CSV in UTF-8."
        ) from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(text: str, columns: Mapping[str, Column], decimal: str | None) -> Table:
    if "\0" in text:
        raise UnicodeError("it holds zero bytes")
    lines = text.rstrip("\x1a \t\n").split("\n")
    if lines == [""]:
        raise ValueError("the file is empty.")
    layout = find_layout(lines[:HEADER_WITHIN], columns)
    places = {key: layout.candidates[key][0] for key in columns if layout.candidates[key]}
    numeric = [place for key, place in places.items() if not columns[key].text]
    rows = lines[layout.start :]
    if any(sign in text for sign in "#%/`"):
        rows = without_comments(rows, layout, numeric)
    if not any(rows):
        raise ValueError("no rows of data follow the header. Check the file and columns=.")

    mark = decimal or decimal_mark(rows, layout, numeric)
    labels = [place for place in places.values() if place not in numeric]
    frame, numbers = read_cells(rows, layout, labels, mark)
    cells = {}
    for key, place in list(places.items()):
        if place not in frame and not layout.header[place:]:
            if columns[key].required:
                raise ValueError(
                    f"no column at position {place} for {key!r}: positions count from 0, "
                    f"and the rows have {frame.shape[1]} cells."
                )
            del places[key]
        else:
            cells[key] = convert(frame[place], columns[key].text, mark, grouped=bool(decimal))

    absent = {
        key: values == "" if columns[key].text else np.isnan(values)
        for key, values in cells.items()
    }
    blank = np.logical_and.reduce([np.ones(len(frame), bool), *absent.values()])
    blank[blank] = [not re.search(r'[^\s,;|"]', rows[n - layout.start - 1]) for n in numbers[blank]]
    blank |= summary_rows(frame, numbers, numeric)
    gaps = [absent[key] for key in cells if columns[key].skip_missing]
    keep = ~np.logical_or.reduce([blank, *gaps])
    for key, values in cells.items():
        wrong = keep & (absent[key] if columns[key].text else ~np.isfinite(values))
        if wrong.any():
            row, place = int(wrong.argmax()), places[key]
            name = (layout.header[place:] or [""])[0] or place
            fault = _describe(key, None if absent[key][row] else str(frame[place][row]), mark)
            raise ValueError(f"line {numbers[row]}, column {name!r}: {fault}")
    if not keep.any():
        raise ValueError("no row has a value. Check the file and columns=.")
    kept = {key: values[keep] for key, values in cells.items()}
    headers = {key: layout.title(place) for key, place in places.items()}
    return Table(kept, numbers[keep], int((~keep & ~blank).sum()), headers)


def _describe(key: str, cell: str | None, mark: str) -> str:
    if cell is None:
        return f"{key} is missing. Fill it in, or remove the row."
    if is_number(cell := cell.strip()):
        return (
            f"{cell!r} is no number with the decimal mark {mark!r}. Write all numbers alike. "
            "If thousands are grouped, name the decimal mark with decimal='.' or decimal=','."
        )
    return f"{cell!r} is not a finite number. Correct it, or remove the row."
