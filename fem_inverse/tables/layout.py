"""Find the separator, the header and the wanted columns in the first lines of a table."""

import csv
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

SEPARATORS = ("\t", ";", "|", ",", " ")  # in order of preference; " " is any run of blanks
MISSING = {"", "nan", "-nan", "na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "-", "--", "—"}
COMMENT = r"[ \t]*(?:#(?!N/A|[A-Z/0]+[!?])|%|//|```)"  # a spreadsheet's #N/A and #REF! are cells

_NUMBER = re.compile(r"[-+−–]?[.,]?\d[\d.,'’\s]*([eEdD][-+−–]?\d+)?")
_ONE_UNIT = r"([nuμmckg]?(m|s|g|v|a|k|n|pa|w|j|hz|mol|bar)[23]?|sec|seconds|min|h|hours|days|°c|%)"
_UNIT = rf"({_ONE_UNIT}|deg_?c|celsius|kelvin|px|au)((_per_|/){_ONE_UNIT})*"
_BRACKETS = r"\[.*\]|\(.*\)"


@dataclass(frozen=True)
class Column:
    """What to look for in a table.

    Attributes:
        names: Accepted headers. Case, padding and a unit (``x [m]``, ``x_um``) do not matter.
        position: The 0-based place of the column, to be used instead of its header.
        required: Whether a table without this column is an error.
        text: Whether cells are labels, not numbers.
        skip_missing: Whether a row with nothing in this column is skipped, not an error.
    """

    names: tuple[str, ...] = ()
    position: int | None = None
    required: bool = True
    text: bool = False
    skip_missing: bool = False


@dataclass(frozen=True)
class Layout:
    """A way to read a table: its separator, its header, and the index of its first row."""

    separator: str
    header: list[str]
    start: int
    candidates: dict[str, list[int]]


def split(line: str, separator: str) -> list[str]:
    """The cells of one line, without quotes or padding."""
    if separator == " ":  # a unit in brackets belongs to the word before it
        cells = re.findall(r'"[^"]*"|\S+(?:\s+(?:\[[^]]*\]|\([^)]*\)))?', line)
        return [cell.strip('"') for cell in cells]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _spellings(header: str) -> tuple[str, str]:
    """A header in plain form, with and without its unit."""
    full = unicodedata.normalize("NFKC", header).casefold().strip(" '")
    full = re.sub(r"[\s_.-]+", "_", full).strip("_")
    if re.fullmatch(r"t[_/(\[]*(in_)?(k|°?c|°?f|deg_?c|kelvin|celsius)[)\]]?", full):
        return full, full  # a temperature, which must not pass for the time t
    return full, re.sub(rf"_?({_BRACKETS})$|(_in_|_?/_?|_){_UNIT}$", "", full)


def _match(header: list[str], columns: Mapping[str, Column]) -> dict[str, list[int]]:
    """The places that each column could have. The most specific requests choose first."""
    spellings = [_spellings(cell) for cell in header]
    found: dict[str, list[int]] = {}
    for key in sorted(columns, key=lambda k: (not columns[k].required, len(columns[k].names))):
        column = columns[key]
        if column.position is not None:
            found[key] = [column.position]
            continue
        taken = {c.position for c in columns.values()}.union(*found.values())
        names = {_spellings(name)[0] for name in column.names}
        places = [i for i, forms in enumerate(spellings) if i not in taken and names & set(forms)]
        exact = [i for i in places if (header[i],) == column.names]  # tells T from t
        found[key] = exact or places
    return found


def _numbers(row: list[str], places: list[int]) -> int:
    return sum(is_number(row[i]) for i in places if i < len(row))


def _places(found: dict[str, list[int]], columns: Mapping[str, Column], every: bool) -> list[int]:
    """The places of the numeric columns: all of them, or the required ones."""
    keys = [key for key, c in columns.items() if not c.text and (every or c.required)]
    return [found[key][0] for key in keys if found[key]]


def _is_units(row: list[str]) -> bool:
    cells = [cell.casefold() for cell in row if cell.casefold() not in MISSING]
    return bool(cells) and all(re.fullmatch(f"{_UNIT}|{_BRACKETS}", cell) for cell in cells)


def _scan(
    lines: list[str], separator: str, columns: Mapping[str, Column]
) -> tuple[Layout | None, list[str]]:
    """The layout that a separator gives, and the first row that bears it out, if any."""
    by_name = any(c.required and c.position is None for c in columns.values())
    layout = None if by_name else Layout(separator, [], 0, _match([], columns))
    for index, line in enumerate(lines):
        comment = re.match(COMMENT, line)  # NumPy writes the header as a comment
        row = split(line[comment.end() :] if comment else line, separator)
        if all(cell.casefold() in MISSING for cell in row):
            continue
        if layout and not comment:
            if index == layout.start and layout.header and _is_units(row):
                layout = Layout(separator, layout.header, index + 1, layout.candidates)
                continue
            needed = _places(layout.candidates, columns, every=False)
            if _numbers(row, needed) == len(needed) and (needed or layout.header):
                return layout, row
            if not by_name and _numbers(row, [0, *needed]):
                continue  # a row with a gap or a typing error, which is no header
        found = _match(row, columns)
        if not all(found[key] for key, column in columns.items() if column.required):
            continue
        if comment and layout and layout.header and _count(found) <= _count(layout.candidates):
            continue
        if comment and not by_name and _count(found) == _count(_match([], columns)):
            continue
        layout = Layout(separator, row, index + 1, found)
    return layout, []


def _count(found: dict[str, list[int]]) -> int:
    return sum(map(bool, found.values()))


def find_layout(lines: list[str], columns: Mapping[str, Column]) -> Layout:
    """The layout under which most wanted cells are numbers, with one place at most per column."""
    options = []
    for separator in SEPARATORS:
        layout, row = _scan(lines, separator, columns)
        if layout is not None:
            numbers = _numbers(row, _places(layout.candidates, columns, every=True))
            whole = not any(re.search(r"\d[\s;]+[-+]?\d+$", cell) for cell in row)
            wide = len(layout.header or row) > 1
            options.append(((numbers, wide, whole or separator != ","), layout))
    if not options:
        raise ValueError(_describe_missing(lines, columns))
    layout = max(options, key=lambda option: option[0])[1]
    for key, places in layout.candidates.items():
        if len(places) > 1:
            names = [layout.header[i] for i in places]
            choice = names[0] if names.count(names[0]) == 1 else places[0]
            raise ValueError(
                f"the columns {' and '.join(map(repr, names))} could each be {key!r}. "
                f"Choose one, as in columns={{{key!r}: {choice!r}}}."
            )
    return layout


def _describe_missing(lines: list[str], columns: Mapping[str, Column]) -> str:
    rows = [
        (i, max((split(line, s) for s in SEPARATORS[:-1]), key=len)) for i, line in enumerate(lines)
    ]
    rows = [(i, row if len(row) > 1 else split(lines[i], " ")) for i, row in rows if any(row)]
    # Show the line most like a header: it has the most wanted names, or else the most words.
    index, header = max(
        rows,
        key=lambda item: (
            _count(_match(item[1], columns)),
            sum(bool(cell) and not is_number(cell) for cell in item[1]),
        ),
        default=(0, []),
    )
    found = _match(header, columns)
    required = [key for key, column in columns.items() if column.required]
    key = next((key for key in required if not found[key]), required[0])
    return (
        f"no column for {key!r}: looked for {', '.join(map(repr, columns[key].names))}, but line "
        f"{index + 1} has {header[:20]}. Rename the column, or give its header or 0-based "
        f"position, as in columns={{{key!r}: {max(len(header) - 1, 0)}}}."
    )
