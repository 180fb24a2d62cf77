"""Dates and clock times as numbers: the time since an origin, in a unit."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

SECONDS = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
"""The length of each unit of time."""
DAY = SECONDS["d"]

_MONTH = r"[a-z]{3,9}\.?"
_DATE = (
    rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[-/. ]+{_MONTH}[-/. ]+\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}"
)
_CLOCK = (
    r"(?:(?P<days>\d+) days?,? )?(?P<hours>\d+):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
)
_ZONE = r" ?(?:z|utc|(?P<sign>[-+])(?P<ahead>\d\d):?(?P<ahead_minutes>\d\d)?)"
_MOMENT = re.compile(
    rf"(?i)^(?=.)(?P<date>{_DATE})?(?:(?(date)(?:t|,? )){_CLOCK}(?P<zone>{_ZONE})?)?$"
)
_PLAIN_ISO = re.compile(r"\d{4}-\d\d-\d\d ([01]\d|2[0-3]):\d\d:\d\d")
# The orders in which the parts of a date may come, by whether the day is before the month.
_ANY_ORDER = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"]
_ORDERS = {True: ["%d %m %Y", "%d %m %y"], False: ["%m %d %Y", "%m %d %y"]}

Refuse = Callable[[int, str], NoReturn]
"""Raises an error about the cell in a row. The text follows the cell's own."""


@dataclass(frozen=True)
class Dates:
    """How to turn a column of dates or clock times into numbers.

    Attributes:
        origin: The moment that is time zero: text such as "2024-01-05 10:00" or "10:00", a
            datetime, or "first" for the earliest in the column.
        unit: "ms", "s", "min", "h" or "d".
        dayfirst: Whether 01/02/2024 is in February. It is needed only if all dates fit both ways.
        format: The format of the cells for `strptime`, such as "%M:%S" or "%Y%m%d", where they are
            not recognised without it.
    """

    origin: Any = "first"
    unit: str = "s"
    dayfirst: bool | None = None
    format: str | None = None

    def __post_init__(self) -> None:
        if self.unit not in SECONDS:
            raise ValueError(f"The unit of time must be one of {list(SECONDS)}, not {self.unit!r}.")


def parts(cell: str) -> tuple[bool, bool]:
    """Whether a cell holds a date, and whether it holds a clock time."""
    found = _MOMENT.match(" ".join(cell.split()))
    return (bool(found["date"]), bool(found["hours"])) if found else (False, False)


def elapsed(cells: np.ndarray, dates: Dates, refuse: Refuse) -> np.ndarray:
    """The time from the origin to each of the cells, none of which is empty."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    at_first: Any = lambda i, fault: refuse(int((codes == i).argmax()), fault)
    if not dates.format and all(map(_PLAIN_ISO.fullmatch, distinct)):  # a quicker way, for most
        dates = replace(dates, format="%Y-%m-%d %H:%M:%S")
    moments = (_by_format if dates.format else _read)(distinct, dates, at_first)
    times, dated, zoned = moments[0][codes], *moments[1:]
    if not dated:
        _check_clock(times / np.timedelta64(1, "s"), refuse)
    origin = times.min()
    if not (isinstance(dates.origin, str) and dates.origin == "first"):

        def refuse_origin(_: int, fault: str) -> NoReturn:
            raise ValueError(f"the origin {dates.origin!r} {fault}")

        (origin,), *kind = _read(np.array([str(dates.origin)]), dates, refuse_origin, alone=True)
        if kind != [dated, zoned]:
            refuse_origin(0, f"must have a date and a time zone if, and only if, {cells[0]!r} has.")
    return (times - origin) / np.timedelta64(1, "s") / SECONDS[dates.unit]


def _by_format(cells: np.ndarray, dates: Dates, refuse: Refuse) -> tuple[np.ndarray, bool, bool]:
    """As `_read`, for cells in the format that the user gave."""
    import pandas as pd

    form = str(dates.format)
    found = pd.to_datetime(cells, format=form, errors="coerce", utc=True).tz_localize(None)
    if found.isna().any():
        refuse(int(found.isna().argmax()), f"does not have the format {form!r}. Correct either.")
    dated = re.search("%[dj]", form) is not None
    zero = np.datetime64("1970-01-01" if dated else "1900-01-01")  # strptime's day, if it has none
    return found.to_numpy() - zero, dated, "%z" in form.lower()


def _read(
    cells: np.ndarray, dates: Dates, refuse: Refuse, alone: bool = False
) -> tuple[np.ndarray, bool, bool]:
    """The time since 1970 or since midnight, whether the cells have dates, and whether zones.

    Args:
        alone: The cell is an origin, whose "00:30" is always half an hour after midnight.
    """
    import pandas as pd

    found = pd.Series(cells, dtype=object).str.extract(_MOMENT)
    has = found.notna()
    # At midnight a spreadsheet leaves the clock out, but dates and zones must be in all or none.
    odd = ~(has.date | has.hours) | (has.date != has.date[0]) | (has.zone != has.zone[0])
    if odd.any():
        refuse(int(odd.argmax()), f"is no date or time like {cells[0]!r}. {_FORMAT}")
    number = lambda name: found[name].fillna("0").str.replace(",", ".").to_numpy(float)
    hours, half = number("hours"), found.half.fillna("").str.lower().to_numpy()
    if (wrong := (hours > np.where(half != "", 12, 24)) & (has.date | has.half)).any():
        refuse(int(wrong.argmax()), "has no such hour. Correct it.")
    stopwatch = not (alone or has.date[0] or has.seconds.any() or has.half.any())
    if stopwatch and (hours[0] == 0 or hours.max() > 24):
        refuse(0, "may be hours or minutes. Pass time_format='%H:%M' or time_format='%M:%S'.")
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm"))
    ahead = np.where(found.sign == "-", -1, 1) * (60 * number("ahead") + number("ahead_minutes"))
    minutes = 60 * (24 * number("days") + hours) + number("minutes") - ahead
    times = np.rint(1e9 * (60 * minutes + number("seconds"))).astype("m8[ns]")
    if has.date[0]:
        times = times + (_days(found.date, dates.dayfirst, refuse) - np.datetime64("1970-01-01"))
    return times, bool(has.date[0]), bool(has.zone[0])


_FORMAT = "Correct it, or pass its format, as in time_format='%d.%m.%Y %H:%M'."


def _days(cells: "pd.Series", dayfirst: bool | None, refuse: Refuse) -> np.ndarray:
    """Dates, in the one order of day, month and year that fits them all."""
    import pandas as pd

    codes, distinct = cells.factorize()
    words = distinct.str.replace(r"[-/., ]+", " ", regex=True)
    orders = (
        [*_ORDERS[True], *_ORDERS[False], "%y %m %d"] if dayfirst is None else _ORDERS[dayfirst]
    )
    tried = [pd.to_datetime(words, format=form, errors="coerce") for form in _ANY_ORDER + orders]
    best = min(tried, key=lambda days: days.isna().sum())
    if best.isna().any():
        refuse(int(best.isna()[codes].argmax()), f"is no date like the others. {_FORMAT}")
    for other in tried:
        if other.notna().all() and (differ := other != best).any():
            refuse(
                int(differ[codes].argmax()),
                f"may be {best[differ][0]:%d %B %Y} or {other[differ][0]:%d %B %Y}. Pass "
                "dayfirst=True, dayfirst=False, or a format such as time_format='%y-%m-%d %H:%M'.",
            )
    return best.to_numpy()[codes]


def _check_clock(seconds: np.ndarray, refuse: Refuse) -> None:
    """Refuse times of day that fall, since nothing tells whether midnight has passed."""
    if seconds.max() < DAY and (fallen := np.diff(seconds) < 0).any():
        remedy = "Add a column of dates before it or, if all are of one day, sort the rows by time."
        refuse(int(fallen.argmax()) + 1, f"may be on the next day. {remedy}")
