"""A set of model runs, and the estimates that surrogates through them give."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.optimize.fit import ConvergenceWarning
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.spaces import Array

from . import criteria as kinds
from .chaos import Chaos
from .conditions import Conditions, labels
from .criteria import Criterion
from .estimates import ParetoFront, RobustFit, mode, undominated
from .kriging import Kernel, Kriging
from .landscape import Landscape, pairs

FEWEST = 10
"""Runs for each variable. With fewer, a surrogate may be sure of itself and wrong."""


def box(split: Conditions) -> tuple[Array, Array]:
    space = split.nominal.space
    return pairs(space.lower, split.lower), pairs(space.upper, split.upper)


def krige(split: Conditions, points: Array, costs: Array, kernel: Kernel | None) -> Kriging:
    """Where a run failed the process learns nothing, but stops asking for another."""
    solved = ~np.isnan(costs)
    known = (*box(split), points[solved], costs[solved])
    if kernel is None or (kernel.log and costs[solved].min() <= 0):
        kriging = Kriging.tuned(*known)
    else:
        kriging = Kriging(*known, kernel)
    return kriging if solved.all() else kriging.believing(points[~solved])


def freeze(given: Any) -> list[tuple[str, tuple, dict]]:
    """Distributions as plain data."""
    each = given if isinstance(given, list | tuple) else [given]
    return [(d.dist.name, d.args, d.kwds) for d in each]


@dataclass(frozen=True, eq=False, repr=False)
class Runs:
    """Runs of a model, from which surrogates estimate any criterion. Its methods are collective.

    Attributes:
        conditions: For each condition, the SciPy names and arguments of its distributions.
        points: For each run the controls, as logarithms where `log=True`, then the conditions.
        costs: NaN where the run failed.
        initial: How many runs came from the design.
        failures: What each failed run said.
    """

    problem: Problem
    conditions: dict[str, list[tuple[str, tuple, dict]]]
    points: Array
    costs: Array
    initial: int
    kernel: Kernel
    failures: list[str]

    @cached_property
    def _split(self) -> Conditions:
        from scipy import stats

        def thaw(family: str, arguments: tuple, keywords: dict) -> Any:
            if not isinstance(getattr(stats, family, None), stats.rv_continuous):
                raise ValueError(
                    f"A file keeps distributions by name, and scipy.stats has no {family!r}. "
                    "Take the estimates before saving, or explore again with checkpoint=."
                )
            return getattr(stats, family)(*arguments, **keywords)

        given = {name: [thaw(*d) for d in each] for name, each in self.conditions.items()}
        return Conditions(self.problem, given)

    @cached_property
    def kriging(self) -> Kriging:
        """The Gaussian process, as a function of rows like `points`."""
        return krige(self._split, self.points, self.costs, self.kernel)

    @cached_property
    def chaos(self) -> Chaos:
        """The polynomial, whose `moments(controls)` are the mean, the variance and gradients."""
        solved = ~np.isnan(self.costs)
        return Chaos(self._split, self.points[solved], self.costs[solved])

    def _landscape(self, criterion: Criterion, surrogate: str = "kriging") -> Landscape:
        kinds.check_criterion(criterion)
        if surrogate not in ("kriging", "chaos"):
            raise ValueError(f'surrogate must be "kriging" or "chaos", not {surrogate!r}.')
        return Landscape(self._split, getattr(self, surrogate), criterion, 1024, 1e-4, 0)

    def _verdict(
        self, used: Array, error: float, size: float, tolerance: float
    ) -> tuple[bool, str]:
        """Whether to trust a result that rests on the surrogate at the points `used`."""
        from scipy.spatial import KDTree

        count, span = len(self.costs), np.subtract(*box(self._split))
        if np.isnan(self.costs[KDTree(self.points / span).query(used / span)[1]]).any():
            return False, "the model failed in runs next to it. Narrow the bounds"
        if count < FEWEST * len(span):
            return False, f"{count} runs are too few to judge the error. Make {FEWEST * len(span)}"
        reason = f"{count} runs leave an error of about {error:.2g}"
        enough = bool(error <= tolerance * abs(size))
        return enough, reason if enough else f"{reason}, which is beyond the tolerance. Run more"

    def estimate(
        self, criterion: Criterion, surrogate: str = "kriging", tolerance: float = 0.02
    ) -> RobustFit:
        """The best controls within the bounds by a criterion, with no further runs.

        Args:
            surrogate: "kriging", or "chaos", whose means and variances have exact gradients.
            tolerance: The estimate counts as converged if the surrogate's error in the criterion
                is within this share of it.
        """
        landscape, split = self._landscape(criterion, surrogate), self._split
        modal = isinstance(criterion, kinds.MostLikelyMinimizer)
        if criterion.relative:
            kinds.check_positive(self.costs[~np.isnan(self.costs)])
        minimizers = landscape.minima[0] if modal or criterion.relative else None
        k = mode(landscape.minima[0], split.nominal.space) if modal else landscape.sharpened()
        exact = None
        if surrogate == "chaos" and isinstance(criterion, kinds.Moments):
            k, exact = self._polish(np.array(criterion.weights), k)
        costs = landscape.costs(k)
        value = float(criterion.value(costs)) if exact is None else exact
        error = float(landscape.error(criterion.value, costs, landscape.doubts(k, costs)))
        # An optimum of zero is judged against the criterion's size elsewhere.
        elsewhere = np.abs(criterion.value(landscape.costs(landscape.candidates[::8]))).max()
        used, size = pairs(k, landscape.scenarios), max(abs(value), 1e-3 * elsewhere)
        outcome = (value, *self._verdict(used, error, size, tolerance))
        if isinstance(criterion, kinds.Probability | kinds.RelativeRegret) and not value:
            outcome = (0.0, False, "no scenario meets the threshold. Raise it")
        k, outcome = self.problem.comm.bcast((k, outcome))
        sample = landscape.scenarios, costs * landscape.units, minimizers
        return RobustFit.of(split, criterion, k, outcome, *sample)

    def _polish(self, weights: Array, start: Array) -> tuple[Array, float]:
        """Descend on the polynomial's own moments."""
        from scipy.optimize import minimize

        space = self._split.nominal.space
        span, size = space.upper - space.lower, abs(weights @ self.chaos.moments(start)[0]) or 1.0

        def loss(shares: Array) -> tuple[float, Array]:
            moments, gradients = self.chaos.moments(space.lower + span * shares)
            return float(weights @ moments / size), span * (weights @ gradients) / size

        found = minimize(loss, (start - space.lower) / span, jac=True, bounds=[(0, 1)] * len(span))
        return space.clip(space.lower + span * found.x), found.fun * size

    def pareto_front(self, surrogate: str = "kriging", tolerance: float = 0.02) -> ParetoFront:
        """The front of mean and variance among many controls, its concave parts included."""
        landscape = self._landscape(kinds.Mean(), surrogate)
        ends = [landscape.best(), self._landscape(kinds.Variance(), surrogate).best()]
        controls = np.vstack([np.linspace(ends[0], ends[1], 32), landscape.candidates])
        for radius in (0.1, 0.03, 0.0):  # new controls are drawn around the front so far
            costs = landscape.costs(controls)
            kept = undominated(costs.mean(axis=1), costs.var(axis=1))
            front, costs = controls[kept], costs[kept]
            moves = radius * (landscape.candidates - landscape.candidates.mean(axis=0))
            around = front[np.linspace(0, len(front) - 1, len(moves)).astype(int)] + moves
            controls = np.vstack([front, landscape.space.clip(around)])
        means, variances = costs.mean(axis=1), costs.var(axis=1)
        error = landscape.doubts(front[[0, -1]], costs[[0, -1]]).mean(axis=1).max()
        used = pairs(front[:, None], landscape.scenarios[:64])
        converged, reason = self._verdict(used, error, np.abs(means).max(), tolerance)
        if not converged:
            warnings.warn(f"The Pareto front did not converge: {reason}", ConvergenceWarning, 2)
        front, *rest = self.problem.comm.bcast((front, means, variances, converged, reason))
        return ParetoFront(self.problem, np.array([self._split.join(k) for k in front]), *rest)

    def __repr__(self) -> str:
        shape = "Gaussian" if np.isinf(self.kernel.smoothness) else "Matérn"
        lines = [
            f"{len(self.costs)} runs, {self.initial} of them from the design: the budget is spent",
            f"  costs from {np.nanmin(self.costs):.6g} to {np.nanmax(self.costs):.6g}",
            f"  kriging of the {'log ' * self.kernel.log}cost with a {shape} kernel",
        ]
        return "\n".join(lines + [f"  {len(self.failures)} FAILED: {f}" for f in self.failures[:1]])

    def plot(
        self, path: str | Path | None = None, estimates: Mapping[str, RobustFit] | None = None
    ) -> Any:
        """Draw kriging's J(k, u) with the runs and estimates, its statistics, and the minimisers.

        They are for the first control and condition, with the others at their best and mean.
        """
        split, landscape = self._split, self._landscape(kinds.Mean())
        space, centre = split.nominal.space, landscape.best()
        ks, us = np.tile(centre, (101, 1)), np.tile(split.mean, (101, 1))
        ks[:, 0] = np.linspace(space.lower[0], space.upper[0], 101)
        us[:, 0] = np.linspace(split.lower[0], split.upper[0], 101)
        log = next(iter(split.nominal.parameters.values())).log
        label = "log " * log + plot.plain(labels(space)[0])
        marks = {name: split.controls(e)[0] for name, e in (estimates or {}).items()}

        def surface(axes: Any) -> None:
            costs = self.kriging(pairs(ks, us[:, None]))
            axes.figure.colorbar(
                axes.contourf(ks[:, 0], us[:, 0], costs, 30, cmap="bone_r"), ax=axes
            )
            axes.plot(self.points[:, 0], self.points[:, space.size], "k.", markersize=3, zorder=3)
            axes.set(ylabel=plot.plain(split.labels[0]), title="J(k, u) and the runs")

        def statistics(axes: Any) -> None:
            costs = landscape.costs(ks)
            for name, style in (("mean", "k-"), ("max", "k--"), ("std", "k:")):
                axes.plot(ks[:, 0], getattr(costs, name)(axis=1), style, label=name)
            axes.legend()
            axes.set(ylabel="cost", title="over the conditions")

        def minimizers(axes: Any) -> None:
            axes.hist(landscape.minima[0][:, 0], 30, density=True, color="0.75")
            axes.set(ylabel="density", title="each scenario's minimiser")

        def marked(axes: Any, draw: plot.Panel) -> None:
            draw(axes)
            axes.set(xlabel=label, xlim=axes.get_xlim())
            lines = [axes.axvline(k, color=f"C{i}", lw=1.2) for i, k in enumerate(marks.values())]
            if lines and draw is minimizers:
                axes.figure.legend(
                    lines, map(plot.plain, marks), loc="outside lower center", ncols=5
                )

        panels = [partial(marked, draw=draw) for draw in (surface, statistics, minimizers)]
        title = f"{len(self.failures)} runs FAILED" if self.failures else ""
        return plot.figure(self.problem.everyone, panels, path, title)
