"""Profiles, and the intervals that they give."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.counters import Counts
from fem_inverse.spaces import Array, Vector

from . import pictures
from .quantities import natural, threshold


def cubic(values: Array, rises: Array, slopes: Array) -> Any:
    """The rise of the cost between points, from its values and slopes at them."""
    from scipy.interpolate import CubicHermiteSpline

    order = np.argsort(values)
    return CubicHermiteSpline(values[order], rises[order], slopes[order], extrapolate=False)


def crossing(values: Array, rises: Array, slopes: Array, rise: float) -> float:
    """Where the cost has this rise, between two points that lie on either side of it."""
    from scipy.optimize import brentq

    curve = cubic(values, rises, slopes)
    if (curve(values[0]) - rise) * (curve(values[1]) - rise) >= 0:  # at the second, up to rounding
        return float(values[1])
    return brentq(lambda c: curve(c) - rise, *values, xtol=1e-12 * np.ptp(values))


@dataclass(frozen=True, eq=False)
class Branch:
    """The points on one side of the optimum, starting from it.

    Attributes:
        values: The quantity, or its logarithm for an unknown with `log=True`.
        rises: The least cost at each value, above the optimum's.
        slopes: Its derivative, which is minus the Lagrange multiplier.
        residuals: The distance of each point from optimal, in standard deviations.
        corrections: The Newton steps that each point needed after the method had proposed it.
        pressing: The constraints that matter more there than at the optimum.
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


@dataclass(frozen=True)
class Interval:
    """A confidence interval. It unpacks as `low, high`."""

    lower: End
    upper: End
    level: float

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
        return f"[{self.low:.6g}, {self.high:.6g}]  {self.lower if same else ends}"


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """The profile likelihood of one quantity.

    Attributes:
        log: Whether the branches and `std` hold its logarithm.
        std: The standard deviation of the quadratic approximation by the full Hessian. It is NaN
            under an Ivanov constraint, or where the Hessian is not positive.
        level: The highest confidence level that it was followed for.
        bounds: Those of an unknown, on the natural scale.
    """

    name: str
    log: bool
    std: float
    level: float
    bounds: tuple[float, float]
    lower: Branch
    upper: Branch

    @property
    def estimate(self) -> float:
        return float(natural(self.lower.values[0], self.log))

    def _end(self, branch: Branch, sign: int, rise: float) -> End:
        for after in np.flatnonzero(branch.rises >= rise)[:1]:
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
        rise = threshold(level)
        if level > self.level:
            raise ValueError(f"It was followed to {self.level:g}. Profile with level={level:g}.")
        return Interval(self._end(self.lower, -1, rise), self._end(self.upper, 1, rise), level)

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
        import pandas as pd

        names = {"value": "values", "rise": "rises", "residual": "residuals"}
        columns = {
            title: np.append(getattr(self.lower, name)[:0:-1], getattr(self.upper, name))
            for title, name in (names | {"corrections": "corrections"}).items()
        }
        return pd.DataFrame(columns | {"value": natural(columns["value"], self.log)})

    def __repr__(self) -> str:
        return f"{self.name}  {self.estimate:.6g}  {self.interval()}"


@dataclass(frozen=True, eq=False, repr=False)
class Profiles:
    """The result of `profile`: a `Profile` for each name. Only `plot` is collective.

    Attributes:
        better: The best point that was met, if its cost is below the fit's. Fit again from there.
        notes: Why the intervals may mislead, such as a model that does not fit.
        counts: The work of all branches together. The optimum counts once in any ensemble.
    """

    problem: Problem
    profiles: dict[str, Profile]
    method: str
    better: Vector | None
    notes: list[str]
    counts: Counts

    def __getitem__(self, name: str) -> Profile:
        if name not in self.profiles:
            raise KeyError(f"There is no profile of {name!r}, only of {list(self.profiles)}.")
        return self.profiles[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.profiles)

    @property
    def converged(self) -> bool:
        """Whether no branch failed, and none found a better optimum."""
        endings = [b.ending for p in self.profiles.values() for b in (p.lower, p.upper)]
        return self.better is None and "failure" not in endings

    def intervals(self, level: float | None = None) -> dict[str, Interval]:
        return {name: profile.interval(level) for name, profile in self.profiles.items()}

    def interval(self, level: float | None = None) -> Interval:
        """The interval of the only quantity."""
        if len(self.profiles) > 1:
            raise ValueError(f"There are profiles of {list(self)}. Use intervals(), or [name].")
        return self[next(iter(self))].interval(level)

    def __repr__(self) -> str:
        level, width = self[next(iter(self))].level, max(map(len, self))
        head = f"{100 * level:g}% profile-likelihood intervals"
        lines = [
            ("" if self.converged else "NOT CONVERGED: ")
            + f"{head} ({self.method}, {self.counts.linearizations} linearisations)"
        ]
        for name, profile in self.profiles.items():
            lines.append(f"  {name:{width}}  {profile.estimate:<11.6g}  {profile.interval()}")
        return "\n".join(lines + [f"  {note}" for note in self.notes])

    def plot(self, path: str | Path | None = None, paths: bool = True) -> Any:
        """Draw each profile, and with `paths` how the scalar unknowns move along it."""
        return pictures.profiles(self, path, paths)
