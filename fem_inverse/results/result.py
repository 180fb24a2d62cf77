"""The contract that the result of every method keeps."""

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import Fields, record
from fem_inverse.spaces import Array

from .plot import Panel, field_panels, figure

ROWS_IN_NOTEBOOK = 20
"""A notebook shows the ends of a longer table, so that it fits on a screen."""


def digits(value: float, scale: float) -> int:
    """How many digits show a number to a hundredth of a scale, such as its interval's width."""
    with np.errstate(all="ignore"):
        needed = np.ceil(np.log10(abs(np.float64(value) / scale))) + 3
    return int(np.clip(needed, 6, 15)) if np.isfinite(needed) else 6


def ends_in_words(low: float, high: float) -> str:
    """An interval, with enough digits to tell its ends apart."""
    count = digits(max(abs(low), abs(high)), high - low)
    return f"[{low:.{count}g}, {high:.{count}g}]"


def data_frame(*arguments: Any, **options: Any) -> Any:
    """A pandas DataFrame. Importing pandas is slow, so that is put off until one is needed."""
    import pandas as pd

    return pd.DataFrame(*arguments, **options)


def _verdict_as_doubts(old: Fields) -> Fields:
    """Format 1 stored a verdict as a flag, `converged`, and a sentence, `reason`."""
    if old.get("converged", True):
        return old | {"checked": old.get("reason", "")}
    return old | {"doubts": (Doubt("stored", old.get("reason", "it was saved as not converged")),)}


@record("Result", _verdict_as_doubts)
class Result(ABC):
    """What a method returns: a verdict, a print, a table and a plot, in a form that can be saved.

    A subclass is decorated with `record`, declares its fields as a dataclass does, and defines
    `lines`, `to_frame` and `panels`. A result that is computed from others passes their doubts on
    with its own, as in `doubts=(*fit.doubts, mine)`.

    Attributes:
        doubts: Every known reason not to trust the result, or anything that it was built on.
        checked: What the method verified before it stopped, if it has anything to report.
        held_by: The ranks that hold the result, where these are more than its problem's, as after
            a run on an ensemble. It is not stored.
    """

    doubts: tuple[Doubt, ...] = field(default=(), kw_only=True)
    checked: str = field(default="", kw_only=True)
    held_by: MPI.Comm | None = field(default=None, kw_only=True)

    @abstractmethod
    def lines(self) -> Sequence[str]:
        """The print without its verdict: a headline, then details. It must not be collective."""

    @abstractmethod
    def to_frame(self) -> Any:
        """The main numbers as a pandas DataFrame, the same on every rank. Collective."""

    @abstractmethod
    def panels(self) -> Sequence[Panel]:
        """The panels of `plot`. Collective, but rank 0 alone calls the panels that it returns."""

    @property
    def converged(self) -> bool:
        """Whether there are no doubts."""
        return not self.doubts

    @property
    def reason(self) -> str:
        """The doubts in words or, if there are none, what was checked."""
        return "; ".join(dict.fromkeys(doubt.message for doubt in self.doubts)) or self.checked

    @property
    def everyone(self) -> MPI.Comm:
        """The ranks that hold the result: by default those of its problem, or else this one."""
        return self.held_by or self._ranks_of_problem() or MPI.COMM_SELF

    def _ranks_of_problem(self) -> MPI.Comm | None:
        values = (getattr(self, entry.name) for entry in fields(self))
        return next((value.everyone for value in values if isinstance(value, Problem)), None)

    def __repr__(self) -> str:
        headline, *details = self.lines()
        if self.converged:
            headline = f"Converged: {headline}" + (f"; {self.checked}" if self.checked else "")
        else:
            headline = f"NOT CONVERGED: {headline}"
        doubts = [f"! {doubt}" for doubt in dict.fromkeys(self.doubts)]
        return "\n  ".join([headline, *doubts, *details])

    def _repr_html_(self) -> str:
        """What a notebook shows: the print, red if there are doubts, and the table."""
        colour = "inherit" if self.converged else "#c0392b"
        style = f"white-space: pre-wrap; color: {colour}"
        # The table is collective, and a notebook may show the result on some ranks only.
        table = self.to_frame() if self.everyone.size == 1 else data_frame()
        shown = "" if table.empty else table.to_html(max_rows=ROWS_IN_NOTEBOOK)
        return f'<pre style="{style}">{html.escape(repr(self))}</pre>{shown}'

    def plot(self, path: str | Path | None = None, *args: Any, **options: Any) -> Any:
        """Draw the result, and save the picture if there is a path. Collective.

        Further arguments go to `panels`. The Matplotlib Figure is returned on rank 0.
        """
        title = "" if self.converged else "NOT CONVERGED"
        # Each group of an ensemble has its own problem, and may draw without the others.
        ranks = self._ranks_of_problem() or self.everyone
        return figure(ranks, self.panels(*args, **options), path, title)


class PointEstimate:
    """What the results share that hold one value, `x`, of the unknowns of a `problem`."""

    problem: Problem
    x: Array

    @cached_property
    def values(self) -> Named:
        """The estimates by name: numbers, arrays and DOLFINx Functions."""
        return self.problem.unpack(self.x)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def _field_panels(self) -> list[Panel]:
        return field_panels(self.problem, {"{}": self.problem.natural.at(self.x).value})
