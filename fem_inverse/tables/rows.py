"""The rows under a header: which lines hold data, and whether their cells match the header."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from .layout import COMMENT, REMARK, Layout, is_number, is_value, split

if TYPE_CHECKING:
    import pandas as pd

_SUMMARY = re.compile(
    r"(.*\s)?((sub)?totals?|sum|summe|gesamt)\W*|(mean|average|avg|median|std|stdev|sd|min|max)\W*",
    re.IGNORECASE,
)


def without_comments(rows: list[str], layout: Layout, numeric: list[int]) -> list[str]:
    """The rows with their comments blanked, so that lines keep their numbers.

    Args:
        numeric: The places of the wanted columns of numbers.
    """
    comment, separator = re.compile(COMMENT), layout.separator
    marked = {i: row[found.end() :] for i, row in enumerate(rows) if (found := comment.match(row))}
    kept = ["" if i in marked else row for i, row in enumerate(rows)]
    shapes = None
    for i, text in marked.items():
        cells, line = split(text, separator), layout.start + i + 1
        if _is_other_header(cells, layout.header):
            raise ValueError(f"line {line} starts another table. Give each table its own file.")
        cells = split(rows[i], separator)
        complete = all(place < len(cells) and is_value(cells[place]) for place in numeric)
        if 0 in numeric or not complete or (separator == " " and len(cells) > len(layout.header)):
            continue
        # This is a row that was commented out, or one with a label such as #3. It is the former if
        # without its mark it begins as other rows do.
        if shapes is None:
            firsts = {row.partition(separator)[0] for row in map(str.lstrip, kept) if row}
            shapes = set(map(_shape, firsts))
        shape = _shape(text.lstrip().partition(separator)[0])
        numbered = cells[0].startswith("#") and shape.startswith("0")
        if numbered and shapes != {shape}:
            kept[i] = rows[i]
        elif shape not in shapes:
            raise ValueError(
                f"line {line} may be a comment, or a row with the label {cells[0]!r}. Remove the "
                "line, or put the label in double quotes."
            )
    return [REMARK.sub("", row) if "#" in row else row for row in kept]


def _shape(label: str) -> str:
    """A label with every number replaced by 0, so that S1 and S12 have the same shape."""
    return re.sub(r"-?\d[\d.]*", "0", label.strip(' "'))


def _is_other_header(cells: list[str], header: list[str]) -> bool:
    """Whether cells are names that agree with the header in some places, but not in all."""
    if len(cells) != len(header) or any(map(is_number, cells)):
        return False
    return {a == b for a, b in zip(cells, header, strict=True)} == {True, False}


def read_cells(
    rows: list[str], layout: Layout, labels: list[int], mark: str
) -> tuple["pd.DataFrame", np.ndarray]:
    """All cells, and the line of each row. Columns of plain numbers come back parsed.

    Args:
        labels: The places of the columns to keep as text.
        mark: The decimal mark.
    """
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
        _check_alignment(frame, numbers, widths, layout)
    return frame, numbers


def _check_alignment(
    frame: "pd.DataFrame", lines: np.ndarray, widths: np.ndarray, layout: Layout
) -> None:
    """Refuse a table in which the names of the header might stand above the wrong columns."""
    named = max(i for i, cell in enumerate(layout.header) if cell) + 1
    wanted = max(places[0] + 1 for places in layout.candidates.values() if places)
    extra = frame.iloc[:, max(named, wanted) :].notna().any(axis=1).to_numpy()
    # Between tabs or semicolons, a note after some rows does no harm. A cell more in every row may
    # as well be a first column without a name.
    shifted = extra.any() and widths[widths > 1].min() > len(layout.header)
    if shifted or (extra.any() and layout.separator in ", "):
        raise ValueError(
            f"line {lines[extra][0]} has more cells than the {named} of the header. Name every "
            "column (in R, write with row.names=FALSE), and quote cells that hold the separator, "
            "such as decimal commas."
        )
    if layout.separator == " " and layout.by_name and named > widths.max():
        raise ValueError(
            f"the header has {named} words but the rows have {widths.max()} cells, so the names "
            "cannot be matched to the columns. Put two blanks between the names, or quote them."
        )


def summary_rows(
    frame: "pd.DataFrame", lines: np.ndarray, numeric: list[int], labels: list[int]
) -> np.ndarray:
    """Which rows hold a total or a statistic of the others, and are no readings.

    A word such as "Total" in place of a number shows such a row. Among labels it may also name an
    experiment. It is taken for one if it labels successive rows or over a third of all, which no
    summary does. Otherwise the table is refused.
    """
    found = np.zeros(len(frame), bool)
    for place in (place for place in frame if frame[place].dtype.kind == "O"):
        cells = frame[place]
        if place not in numeric + labels and place > min(numeric, default=0):
            continue  # a summary is labelled on its left, and this may be a column of notes
        words = (w for w in map(str, cells.dropna().unique().tolist()) if not w[-1:].isdigit())
        for word in filter(_SUMMARY.fullmatch, words):
            rows = (cells == word).to_numpy()
            frequent = rows.sum() > max(1, len(frame) / 3) or (rows[1:] & rows[:-1]).any()
            if place in numeric:
                found |= rows
            elif not frequent:
                raise ValueError(
                    f"line {lines[rows][0]} has the label {word!r}, so it may sum up other rows. "
                    "Remove it or, if it is a reading, give it another label."
                )
    return found


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)
