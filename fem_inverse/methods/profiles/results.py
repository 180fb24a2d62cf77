"""Profiles, and the intervals that they give."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from fem_inverse.methods.discretization.shift import Shift
from fem_inverse.methods.discretization.widening import numerical_share, share_in_words, widened
from fem_inverse.problem.problem import Problem
from fem_inverse.results.plot import Panel
from fem_inverse.results.result import Result, data_frame, digits, ends_in_words
from fem_inverse.runtime.counters import Counts
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import Fields, record, stored
from fem_inverse.spaces import Array, Vector

from . import pictures
from .quantities import natural
from .thresholds import Pivot


def cubic(values: Array, rises: Array, slopes: Array) -> Any:
    """The rise of the cost between points, from its values and slopes at them."""
    ordered = np.array([values, rises, slopes])[:, np.argsort(values)]
    return scipy.interpolate.CubicHermiteSpline(*ordered, extrapolate=False)


def crossing(values: Array, rises: Array, slopes: Array, rise: float) -> float:
    """Where the cost has this rise, between two points that lie on either side of it."""
    curve = cubic(values, rises, slopes)
    if (curve(values[0]) - rise) * (curve(values[1]) - rise) >= 0:  # Rounding hides the crossing.
        return float(values[1])
    return scipy.optimize.brentq(lambda c: curve(c) - rise, *values, xtol=1e-12 * np.ptp(values))


@record("Branch")
class Branch:
    """The points on one side of the optimum, starting from it.

    Attributes:
        values: The quantity, or its logarithm for an unknown with `log=True`.
        rises: The least cost at each value, above the optimum's.
        slopes: The derivative of the rise, which is minus the Lagrange multiplier.
        residuals: The distance of each point from optimal, in standard deviations.
        corrections: The Newton steps that each point needed after the method had proposed it.
        pressing: The names of the constraints that hold each point more than they hold the optimum.
        x: The problem's vector at each point.
        ending, detail: Why the branch ends; see `End`.
    """

    values: Array
    rises: Array
    slopes: Array
    residuals: Array
    corrections: Array
    pressing: list[str]
    x: Vector
    ending: str
    detail: str


@stored("End")
class End(NamedTuple):
    """One end of an interval.

    Attributes:
        value: The limit. Where there is none it is infinite, or 0 below a positive unknown. After
            a failure it is NaN.
        closed_by: "threshold"; "bound", the unknown's own; "other bound", where the end depends on
            a bound of another unknown or on the Ivanov constraint; "flat"; or "failure".
        reached: How far the profile is known to stay below the threshold.
    """

    value: float
    closed_by: str
    detail: str
    reached: float

    def __str__(self) -> str:
        known = "" if self.value == self.reached else f", followed to {self.reached:.6g}"
        return self.closed_by + (f" ({self.detail}{known})" if self.detail else "")


@stored("Interval")
@dataclass(frozen=True)
class Interval:
    """A confidence interval. It unpacks as `low, high`.

    Attributes:
        numerical: The share of its width that allows for the discretisation error.
    """

    lower: End
    upper: End
    level: float
    numerical: float = 0.0

    @property
    def low(self) -> float:
        return self.lower.value

    @property
    def high(self) -> float:
        return self.upper.value

    def __iter__(self) -> Iterator[float]:
        return iter((self.low, self.high))

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def __repr__(self) -> str:
        ends = f"below: {self.lower}; above: {self.upper}"
        same = str(self.lower) == str(self.upper)
        closed = f"{self.lower if same else ends}{share_in_words(self.numerical)}"
        return f"{ends_in_words(self.low, self.high)}  {closed}"


@record("Profile")
class Profile:
    """The profile likelihood of one quantity.

    Attributes:
        log: Whether the branches and `std` hold its logarithm.
        std: The standard deviation of the quadratic approximation by the full Hessian. It is NaN
            under an Ivanov constraint, or where the Hessian is not positive.
        level: The highest confidence level that it was followed for.
        bounds: The bounds of an unknown, on the natural scale.
        lower, upper: The points below and above the estimate.
        pivot: The distribution that gives the threshold: χ², or Student's if σ is estimated.
        shift: How far the discretisation error moves the estimate or its logarithm, or a distant
            end if that moves further out. Intervals take that in, while the branches are those of
            the discrete model.
        slack: The least sure part of that shift, for which intervals allow on both sides.
    """

    name: str
    log: bool
    std: float
    level: float
    bounds: tuple[float, float]
    lower: Branch
    upper: Branch
    pivot: Pivot = Pivot()
    shift: float = 0.0
    slack: float = 0.0

    @property
    def estimate(self) -> float:
        return float(natural(self.lower.values[0], self.log))

    def end(self, root: float) -> End:
        """The end at which the signed root of twice the rise has this value, not widened."""
        branch, sign = (self.upper, 1) if root > 0 else (self.lower, -1)
        rise = root**2 / 2
        for after in 1 + np.flatnonzero(branch.rises[1:] >= rise)[:1]:
            two = slice(after - 1, after + 1)
            found = crossing(branch.values[two], branch.rises[two], branch.slopes[two], rise)
            value, pressing = float(natural(found, self.log)), branch.pressing[after]
            if pressing:
                return End(value, "other bound", f"closed by {pressing}", value)
            return End(value, "threshold", "", value)
        reached = float(natural(branch.values[-1], self.log))
        if branch.ending == "bound":  # exp(log(bound)) may round to just outside it
            reached = self.bounds[sign > 0]
        limits = {"flat": float(natural(sign * np.inf, self.log)), "failure": np.nan}
        return End(limits.get(branch.ending, reached), branch.ending, branch.detail, reached)

    def interval(self, level: float | None = None) -> Interval:
        """The interval at the level that was followed, or at a lower one."""
        level = self.level if level is None else level
        roots = self.pivot.roots(level)
        if level > self.level:
            raise ValueError(f"It was followed to {self.level:g}. Profile with level={level:g}.")
        ends = [self.end(root) for root in roots]
        plain = [end.value for end in ends]
        wide = widened(plain, self.shift, self.slack, self.log, self.bounds)
        lower, upper = map(_moved, ends, wide.tolist(), self.bounds)
        return Interval(lower, upper, level, float(numerical_share(plain, wide)))

    def curve(self, count: int = 20) -> tuple[Array, Array]:
        """Values of the quantity, `count` to a step, and the rise of the cost there."""
        sides = []
        for branch in (self.lower, self.upper):
            size = len(branch.values)
            at = np.interp(np.linspace(0, size - 1, count * size), range(size), branch.values)
            rise = cubic(branch.values, branch.rises, branch.slopes)(at) if size > 1 else 0 * at
            rise = np.maximum(rise, branch.rises.min())  # a cubic dips before a kink
            sides.append(np.array([natural(at, self.log), rise]))
        values, rises = np.hstack([sides[0][:, ::-1], sides[1]])
        return values, rises

    def table(self) -> Any:
        """The points as a DataFrame: value, rise of the cost, residual and corrections."""
        names = {"value": "values", "rise": "rises", "residual": "residuals"}
        columns = {
            title: np.append(getattr(self.lower, name)[:0:-1], getattr(self.upper, name))
            for title, name in (names | {"corrections": "corrections"}).items()
        }
        return data_frame(columns | {"value": natural(columns["value"], self.log)})

    def __repr__(self) -> str:
        return self.line(len(self.name))

    def line(self, width: int) -> str:
        # Its row in a print, with so many columns for the name.
        low, high = interval = self.interval()
        estimate = f"{self.estimate:<11.{digits(self.estimate, high - low)}g}"
        return f"{self.name:{width}}  {estimate}  {interval}"


def _moved(end: End, value: float, bound: float) -> End:
    """An end that has been widened to this value. One that is not known stays as it is."""
    if value == bound != end.value and end.closed_by == "threshold":
        return End(value, "bound", "the discretisation error reaches it", value)
    return end._replace(value=value, reached=value) if end.value == end.reached else end


def doubts_about(profiles: Iterable[Profile], found_better: bool, gain: float = 0.0) -> list[Doubt]:
    """The doubts about branches that failed and about a better optimum, which may lie elsewhere.

    Args:
        gain: By how much a valley that no branch reached is lower than the fit.
    """
    branches = [(p.name, branch) for p in profiles for branch in (p.lower, p.upper)]
    doubts = [
        Doubt("incomplete", f"the profile is not complete: {branch.detail}", name)
        for name, branch in branches
        if branch.ending == "failure"
    ]
    if found_better:
        gain = max(gain, *(-branch.rises.min() for _, branch in branches))
        message = f"a better optimum exists, with a cost lower by at least {gain:.3g}. "
        doubts.append(Doubt("better optimum", message + "Fit again with start=result.better"))
    return doubts


def _profiles_from_format_1(old: Fields) -> Fields:
    return old | {"doubts": (*doubts_about(old["profiles"].values(), old["better"] is not None),)}


@record("Profiles", _profiles_from_format_1)
class Profiles(Result):
    """The result of `profile`: a `Profile` for each name. Only `plot` is collective.

    Attributes:
        better: The best point that was met, if its cost is below the fit's. Fit again from there.
        notes: Why the intervals may mislead, such as a model that does not fit.
        counts: The work of all branches together. The optimum counts once in any ensemble.
        shift: The shift of the unknowns by the discretisation error; see `discretization_shift`.
        valleys: A row for the bottom of each other valley below the threshold, if any was found.
    """

    problem: Problem
    profiles: dict[str, Profile]
    method: str
    better: Vector | None
    notes: list[str]
    counts: Counts
    shift: Shift | None = None
    valleys: Vector | None = None

    def __getitem__(self, name: str) -> Profile:
        if name not in self.profiles:
            raise KeyError(f"There is no profile of {name!r}, only of {list(self.profiles)}.")
        return self.profiles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.profiles)

    def intervals(self, level: float | None = None) -> dict[str, Interval]:
        """The interval of each quantity, at the level that was followed or at a lower one."""
        return {name: profile.interval(level) for name, profile in self.profiles.items()}

    def interval(self, level: float | None = None) -> Interval:
        """The interval of the only quantity."""
        if len(self.profiles) > 1:
            raise ValueError(f"There are profiles of {list(self)}. Use intervals(), or [name].")
        return self[next(iter(self))].interval(level)

    def lines(self) -> list[str]:
        level, width = self[next(iter(self))].level, max(map(len, self))
        work = f"{self.method}, {self.counts.linearizations} linearisations"
        rows = [self[name].line(width) for name in self]
        return [f"{100 * level:g}% profile-likelihood intervals ({work})", *rows, *self.notes]

    def to_frame(self) -> Any:
        """A row for each quantity: its estimate, its interval, and what closed each end."""
        rows = [
            (self[name].estimate, *ends, ends.lower.closed_by, ends.upper.closed_by)
            for name, ends in self.intervals().items()
        ]
        return data_frame(rows, list(self), ["estimate", "low", "high", "below", "above"])

    def panels(self, paths: bool = True) -> list[Panel]:
        """Each profile and, with `paths`, how the scalar unknowns move along it."""
        return pictures.profiles(self, paths)
