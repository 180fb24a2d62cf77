"""What the Laplace approximation and the chains both give: values, predictions and doubts."""

from collections.abc import Callable, Iterable
from dataclasses import field
from pathlib import Path
from typing import Any, Self

import numpy as np
from mpi4py import MPI
from scipy.special import ndtri

from fem_inverse.maps import Map
from fem_inverse.methods.discretization.far_ends import Interval, doubts_about_ends
from fem_inverse.methods.discretization.shift import Shift
from fem_inverse.methods.discretization.spread import Scatter
from fem_inverse.methods.discretization.widening import (
    moves,
    numerical_share,
    share_in_words,
    widened,
)
from fem_inverse.optimize.parabola import model_entries
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame, digits, ends_in_words
from fem_inverse.runtime.arguments import check_between
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Action, Array

SURROGATE_TESTS = 8
"""The number of a posterior's samples at which a surrogate is compared with its model. The error
varies smoothly over the posterior, and each test costs a solve."""


def shortened(rows: list[str], most: int = 12) -> list[str]:
    return rows if len(rows) <= most else [*rows[:most], f"and {len(rows) - most} more"]


def normal_reach(level: float) -> Array:
    """The ends of a standard normal interval, as a column."""
    check_between("level", level, 0, 1)
    return ndtri((1 + level) / 2) * np.array([[-1.0], [1.0]])


def numerical_lines(
    shift: Shift | None, names: Iterable[str], interval: Callable[[str, float], Array]
) -> list[str]:
    """The 95% intervals that the discretisation error widens, and the notes on its check.

    Args:
        interval: Gives the interval of a Scalar at a level, before it is widened.
    """
    if shift is None:
        return []
    lines, parameters = [], shift.problem.parameters
    for name in names if not shift.exemption else ():
        plain = interval(name, 0.95).reshape(2, -1)
        wide, labels = shift.widen(name, plain), entry_labels({name: parameters[name]})
        shares = numerical_share(plain, wide)
        for label, low, high, share in zip(labels, *wide, shares, strict=True):
            if words := share_in_words(share):
                lines.append(f"95% interval of {label}  {ends_in_words(low, high)}{words}")
    return shortened(lines) + shift.notes()


def with_reach(shift: Shift, interval: Callable[[str, float], Array], scatter: Scatter) -> Shift:
    """The shift with what the error adds to the intervals of Scalars beside a field. Collective."""
    found, width = _intervals(shift, interval), np.ptp(normal_reach(0.95))
    places = model_entries(shift.problem, {each.name: each.entry or 0 for each in found})
    deviations = {places[i.name]: np.ptp(i.reach) / width for i in found if i.name in places}
    return shift.with_reach(deviations, scatter)


def far_end_doubts(
    shift: Shift, interval: Callable[[str, float], Array], covariance: Action, sampled: bool = False
) -> tuple[Doubt, ...]:
    """The doubt that the discretisation error makes a Scalar's interval too narrow. Collective.

    Args:
        interval: Gives the interval of a Scalar at a level, before it is widened.
        covariance: Applies the posterior's covariance to rows of dual vectors.
        sampled: Whether the intervals are those of chains.
    """
    intervals, size = _intervals(shift, interval), shift.problem.space.size
    gradient = lambda number: np.eye(1, size, intervals[number].entry or 0)[0]
    return doubts_about_ends(shift, intervals, gradient, covariance, sampled)


def _intervals(shift: Shift, interval: Callable[[str, float], Array]) -> list[Interval]:
    problem, space = shift.problem, shift.problem.space
    intervals = []
    for name in space.scalars if not shift.exemption else ():
        parameter, ends = problem.parameters[name], interval(name, 0.95).reshape(2, -1)
        with np.errstate(divide="ignore"):
            ends = np.log(ends) if parameter.log else ends
        for i, label in enumerate(entry_labels({name: parameter})):
            place = space.slices[name].start + i
            estimate, move = shift.x[place], shift.step[place]
            reach = ends[:, i] - estimate
            intervals.append(Interval(label, parameter.log, estimate, reach, move, place))
    return intervals


def surrogate_doubts(problem: Problem, samples: Array) -> tuple[Doubt, ...]:
    """The doubts at the first of a few of the samples where a surrogate is off. Collective."""
    if problem.exact is problem:
        return ()
    tested = samples[:: -(-len(samples) // SURROGATE_TESTS)]
    return next(filter(None, map(problem.doubts_at, tested)), ())


def _furthest(shift: Array | float, slack: Array | float) -> Array:
    return np.abs(moves(shift, slack)).max(axis=0)


@record("Prediction")
class Prediction(Result):
    """The posterior mean and standard deviation of some readings, without their noise.

    It has the doubts of the posterior that it comes from.

    Attributes:
        std: It includes the discretisation error: the squares of the posterior's deviation and of
            the furthest move of an end are added. `interval` allows for that error more tightly.
        samples: The number of samples that they were estimated from; zero if they are exact.
        shift: How far the discretisation error moves `mean`; see `discretization_shift`.
        notes: What could not be checked.
        draws: For chains, a row of readings for each sample, unless the readings are a whole field.
        slack: The least sure part of `shift`, and what the error of the slopes adds.
            Intervals allow for it on both sides.
    """

    mean: Array
    std: Array
    samples: int
    shift: Array | float = 0.0
    notes: list[str] = field(default_factory=list)
    draws: Array | None = None
    slack: Array | float = 0.0

    @classmethod
    def of(cls, posterior: Any, readings: Map, mean: Array, deviation: Array, samples: int) -> Self:
        """The prediction with its discretisation error, and with its posterior's doubts."""
        own: Shift | None = posterior.shift
        if own is None:
            return cls(mean, deviation, samples, doubts=posterior.doubts)
        shift, slack, unchecked, doubts = own.of([readings], deviation, posterior.scatter)
        std, notes = np.hypot(deviation, _furthest(shift, slack)), own.caveats + unchecked
        doubts = (*posterior.doubts, *doubts)
        return cls(mean, std, samples, shift, notes, None, slack, doubts=doubts)

    def _ends(self, level: float) -> tuple[Array, Array]:
        """The intervals, before and after they are widened."""
        variance = np.maximum(self.std**2 - _furthest(self.shift, self.slack) ** 2, 0.0)
        plain = self.mean + normal_reach(level) * np.sqrt(variance)
        if self.draws is not None:
            tails = (1 + level * np.array([-1, 1])) / 2
            plain = np.quantile(self.draws, tails, axis=0, method="weibull")
        return plain, widened(plain, self.shift, self.slack)

    def interval(self, level: float = 0.95) -> Array:
        """The lower and the upper ends, with the shift: quantiles of `draws`, or else normal."""
        return self._ends(level)[1]

    def lines(self) -> list[str]:
        (plain, wide), rows = self._ends(0.95), []
        columns = self.mean, self.std, wide.T, numerical_share(plain, wide)
        for mean, std, ends, share in zip(*columns, strict=True):
            # A widened interval lies to one side, which the deviation does not show.
            widening = (
                share_in_words(share) and f"  95%: {ends_in_words(*ends)}{share_in_words(share)}"
            )
            rows.append(f"{mean:.{digits(mean, std)}g} ± {std:.3g}{widening}")
        source = f" from {self.samples} samples" if self.samples else ""
        return [f"prediction{source}", *shortened(rows), *self.notes]

    def to_frame(self) -> Any:
        return data_frame({"mean": self.mean, "std": self.std}).rename_axis("reading")

    def panels(self) -> list[plot.Panel]:
        def panel(axes: Any) -> None:
            axes.errorbar(np.arange(len(self.mean)), self.mean, 2 * self.std, fmt=".")
            axes.set(xlabel="reading", title="mean ± 2 standard deviations")

        return [panel]

    def plot(self, path: str | Path | None = None, comm: MPI.Comm = MPI.COMM_SELF) -> Any:  # type: ignore[override]
        """Draw the readings with two standard deviations. With `comm`, only its rank 0 does."""
        return super().plot(path) if comm.rank == 0 else None
