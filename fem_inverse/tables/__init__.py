"""Tables of delimited text, as instruments, spreadsheets and people write them.

Nothing here is collective: each rank reads the file for itself, and so meets the same errors.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .layout import COMMENT, MISSING, Column, Layout, find_layout, is_number, split

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Column", "Table", "read_readings", "read_table"]

_HEAD = 500  # lines searched for the header
_PLAIN = str.maketrans("−–dD\u00a0\u202f\u2009’", "--ee   '")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '])\d{3}(\1\d{3})*(?!\d)")
_READINGS = {
    "x": "x pos_x position_x x_position x_coordinate",
    "y": "y pos_y position_y y_position y_coordinate",
    "z": "z pos_z position_z z_position z_coordinate",
    "time": "time t times",
    "value": "value values reading measurement measured observation observed signal",
    "sigma": "sigma σ std sd stdev stddev std_dev standard_deviation standard_error stderr "
    "std_err std_error sem uncertainty",
    "component": "component comp",
    "experiment": "experiment experiment_id",
}


@dataclass(frozen=True, eq=False)
class Table:
    """The wanted columns of a file.

    Attributes:
        columns: An array for each column that was found, with one entry per kept row.
        lines: The 1-based line in the file of each kept row.
        skipped: The number of rows left out for want of a value. Blank rows do not count.
    """

    columns: dict[str, np.ndarray]
    lines: np.ndarray
    skipped: int


def read_readings(
    path: str | PathLike[str],
    columns: Mapping[str, str | int | None] | None = None,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Table:
    """Read a table of measurements. Rows without a value are skipped and counted.

    The keys are x, y, z, time, value, sigma, component (an integer) and experiment (text). Only
    value must be present. Units in headers are ignored: numbers are never converted.

    Args:
        path: The file.
        columns: For any key, its header, its 0-based position, or None to leave it out. The other
            keys are looked for under their usual names.
        decimal: "." or ",". By default it is taken from the numbers.
        encoding: The encoding of the file.

    Raises:
        ValueError: As `read_table`, or for a σ ≤ 0 or a component that is no index.
    """
    wanted = {
        key: Column(
            tuple(names.split()),
            required=key == "value",
            text=key == "experiment",
            skip_missing=key == "value",
        )
        for key, names in _READINGS.items()
    }
    for key, source in (columns or {}).items():
        if key not in wanted:
            raise ValueError(f"columns has the key {key!r}. Its keys are {', '.join(_READINGS)}.")
        if isinstance(source, str):
            wanted[key] = replace(wanted[key], names=(source,), required=True)
        elif isinstance(source, int | np.integer) and source >= 0:
            wanted[key] = replace(wanted[key], names=(), position=int(source), required=True)
        elif source is None and key != "value":
            del wanted[key]
        else:
            raise ValueError(f"columns[{key!r}] is {source!r}. Give a header or a position from 0.")
    table = read_table(path, wanted, decimal=decimal, encoding=encoding)

    def refuse(key: str, wrong: np.ndarray, remedy: str) -> None:
        if wrong.any():
            line, value = table.lines[wrong][0], table.columns[key][wrong][0]
            raise ValueError(f"{path}: line {line}: {key} is {value:g}. {remedy}")

    if (sigma := table.columns.get("sigma")) is not None:
        refuse("sigma", sigma <= 0, "Give a positive σ, or empty the value to skip the row.")
    if (index := table.columns.get("component")) is not None:
        wrong = (index < 0) | (index % 1 != 0) | (index >= 2**31)
        refuse("component", wrong, "Give an index into the state: 0, 1, 2...")
        table.columns["component"] = index.astype(np.int64)
    return table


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
    layout = find_layout(lines[:_HEAD], columns)
    places = {key: layout.candidates[key][0] for key in columns if layout.candidates[key]}
    numeric = [place for key, place in places.items() if not columns[key].text]
    rows = lines[layout.start :]
    if any(sign in text for sign in "#%/`"):
        rows = _without_comments(rows, layout.separator, labelled=0 not in numeric)
    if not any(rows):
        raise ValueError("no rows of data follow the header. Check the file and columns=.")

    mark = decimal or _decimal_mark(rows, layout, numeric)
    labels = [place for place in places.values() if place not in numeric]
    frame, numbers = _read_cells(rows, layout, labels, mark)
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
            cells[key] = _convert(frame[place], columns[key].text, mark, grouped=bool(decimal))

    absent = {
        key: values == "" if columns[key].text else np.isnan(values)
        for key, values in cells.items()
    }
    blank = np.logical_and.reduce([np.ones(len(frame), bool), *absent.values()])
    blank[blank] = [not re.search(r'[^\s,;|"]', rows[n - layout.start - 1]) for n in numbers[blank]]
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
    return Table(kept, numbers[keep], int((~keep & ~blank).sum()))


def _describe(key: str, cell: str | None, mark: str) -> str:
    if cell is None:
        return f"{key} is missing. Fill it in, or remove the row."
    if is_number(cell := cell.strip()):
        return (
            f"{cell!r} is no number with the decimal mark {mark!r}. Write all numbers alike. "
            "If thousands are grouped, name the decimal mark with decimal='.' or decimal=','."
        )
    return f"{cell!r} is not a finite number. Correct it, or remove the row."


def _without_comments(rows: list[str], separator: str, labelled: bool) -> list[str]:
    """Blank the comments, so that lines keep their numbers. A label such as #3 is no comment."""
    label = rf"(?!#\d+[ ]*{re.escape(separator)})" if labelled else ""
    comment, remark = re.compile(label + COMMENT), re.compile(r'[ \t]+#\s[^";,|]*$')
    rows = ["" if comment.match(row) else row for row in rows]
    return [remark.sub("", row) if "#" in row else row for row in rows]


def _decimal_mark(rows: list[str], layout: Layout, places: list[int]) -> str:
    """The mark of the first number that can be read in one way only."""
    if layout.separator == "," and not any('"' in row for row in rows):
        return "."
    doubt = None
    for line, row in enumerate(rows, layout.start + 1):
        cells = split(row, layout.separator) if "." in row or "," in row else []
        for cell in (cells[i].translate(_PLAIN) for i in places if i < len(cells)):
            marks = re.findall("[.,]", cell)
            if not marks or not is_number(cell):
                continue
            if len(marks) == 1 and _GROUPED.fullmatch(cell):
                # Only where semicolons separate cells is 1.234 a likely way to write 1234.
                if marks == [","] or layout.separator == ";":
                    doubt = doubt or (line, cell)
                elif doubt is None:
                    return "."
            elif marks.count(marks[-1]) == 1:
                return marks[-1]
    if doubt:
        raise ValueError(
            f"line {doubt[0]}: {doubt[1]!r} may hold decimals or thousands, and no other number "
            "settles it. Pass decimal=',' or decimal='.'."
        )
    return "."


def _read_cells(
    rows: list[str], layout: Layout, labels: list[int], mark: str
) -> tuple["pd.DataFrame", np.ndarray]:
    """All cells, and the line of each row. Columns of plain numbers come back parsed."""
    import pandas as pd

    separator, first = layout.separator, layout.start + 1
    if separator == " ":
        widths = _integers(len(split(row, " ") if '"' in row else row.split()) for row in rows)
        # Columns may end early, but a gap further up would move cells into the wrong column.
        short = (widths > 0) & (widths < np.maximum.accumulate(widths[::-1])[::-1])
        if short.any():
            raise ValueError(
                f"line {first + short.argmax()} has fewer cells than a later line, and blanks do "
                "not show which is missing. Write NaN in the gap, and quote labels with blanks."
            )
    else:
        widths = _integers(map(str.count, rows, repeat(separator))) + 1
    try:
        frame = pd.read_csv(
            io.BytesIO("\n".join([*rows, ""]).encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(max(widths.max(), len(layout.header))),
            dtype=dict.fromkeys(labels, object),
            decimal=mark,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            float_precision="round_trip",  # the default drops digits after leading zeros
        )
    except pd.errors.ParserError as error:
        odd = [line for line, row in enumerate(rows, first) if row.count('"') % 2]
        if not odd:
            raise
        raise ValueError(f"line {odd[-1]} opens a quote that never ends. Close it.") from error
    numbers = np.arange(first, first + len(rows))
    if len(frame) != len(rows):  # a quoted cell spans lines
        reader = csv.reader(rows, delimiter=separator, skipinitialspace=True)
        numbers = first + _integers([0, *(reader.line_num for _ in reader)][:-1])
    if layout.header and any(layout.candidates.values()):
        named = max(i for i, cell in enumerate(layout.header) if cell) + 1
        beyond = frame.iloc[:, max(named, *(p[0] + 1 for p in layout.candidates.values() if p)) :]
        extra = beyond.notna().any(axis=1).to_numpy()
        if separator in ", " and extra.any():
            raise ValueError(
                f"line {numbers[extra][0]} has more cells than the {named} of the header. Name "
                "every column, and quote cells that hold the separator, such as decimal commas."
            )
    return frame, numbers


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)


def _convert(cells: "pd.Series", text: bool, mark: str, grouped: bool) -> np.ndarray:
    """Labels, or numbers with NaN for a missing cell and infinity for an unreadable one."""
    if not text and cells.dtype.kind in "fiu":
        return cells.to_numpy(float)
    codes, distinct = cells.factorize()  # empty cells get the code -1, which picks the last entry
    words = [*(" ".join(str(cell).split()) for cell in distinct.tolist()), ""]
    if text:  # labels that look alike must be equal
        return np.array([unicodedata.normalize("NFC", word) for word in words])[codes]
    return np.array([_number(word, mark, grouped) for word in words])[codes]


def _number(cell: str, mark: str, grouped: bool) -> float:
    if cell.casefold() in MISSING:
        return np.nan
    cell = cell.translate(_PLAIN)
    if (groups := _GROUPED.match(cell)) and (sign := groups[1]) != mark:
        # A lone 1,234 among decimal points may be a slip, unless the caller has named the mark.
        sure = grouped or sign in " '" or mark in cell or cell.count(sign) > 1
        cell = groups[0].replace(sign, "") + cell[groups.end() :] if sure else cell
    if mark == ",":
        cell = "" if "." in cell else cell.replace(",", ".")
    return float(cell) if _FLOAT.fullmatch(cell) else np.inf
