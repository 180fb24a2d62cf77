"""A set of model runs, and the estimates that surrogates through them give."""

from collections.abc import Mapping
from dataclasses import InitVar
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import scipy

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame
from fem_inverse.results.run import Run
from fem_inverse.runtime.arguments import check_choice
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array

from . import criteria as kinds
from .chaos import CostPolynomial
from .conditions import Conditions
from .criteria import Criterion
from .estimates import ParetoFront, RobustFit, mode, undominated
from .kriging import Hyperparameters, Kriging
from .landscape import Landscape, minimize_in_box, pairs

RUNS_PER_VARIABLE = 10
"""With fewer runs for each variable, a surrogate may be sure of itself and wrong."""
SCENARIOS = 1024
"""Criteria are taken over so many Sobol points, whose error is well below a surrogate's."""
PRECISION = 1e-4
"""Optima on a surrogate are found to this share of each control's range."""


def box(split: Conditions) -> tuple[Array, Array]:
    """The lower and upper ends of the controls, followed by those of the conditions."""
    space = split.nominal.space
    return pairs(space.lower, split.lower), pairs(space.upper, split.upper)


def krige(
    split: Conditions, points: Array, costs: Array, kernel: Hyperparameters | None
) -> Kriging:
    """Kriging through the runs, with new hyperparameters if none are given or they no longer fit.

    A failed run leaves the predictions as they are. It lowers their variance as any run does, so
    that no further runs are spent there.
    """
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


def failure_doubts(failures: list[str]) -> tuple[Doubt, ...]:
    message = f"{len(failures)} runs FAILED. The first said: "
    return tuple(Doubt("failed_solves", message + first) for first in failures[:1])


@record("Runs", lambda old: old | {"doubts": failure_doubts(old["failures"])})
class Runs(Result):
    """Runs of a model, from which surrogates estimate any criterion. Its methods are collective.

    Failed runs are a doubt of the set. An estimate shares it if one lies next to the points that
    the estimate rests on.

    Attributes:
        conditions: For each condition, the SciPy names and arguments of its distributions.
        points: For each run the controls, as logarithms where `log=True`, then the conditions.
        costs: NaN where the run failed.
        initial: How many runs came from the design.
        kernel: The hyperparameters of kriging.
        failures: What each failed run said.
    """

    problem: Problem
    conditions: dict[str, list[tuple[str, tuple, dict]]]
    points: Array
    costs: Array
    initial: int
    kernel: Hyperparameters
    failures: list[str]
    live: InitVar[Conditions | None] = None
    _live: ClassVar[Conditions | None] = None

    def __post_init__(self, live: Conditions | None) -> None:
        # A user's own distribution cannot be rebuilt from its name, so it is kept in memory.
        object.__setattr__(self, "_live", live)

    @cached_property
    def _split(self) -> Conditions:
        if self._live is not None:
            return self._live

        def thaw(family: str, arguments: tuple, keywords: dict) -> Any:
            if not isinstance(getattr(scipy.stats, family, None), scipy.stats.rv_continuous):
                raise ValueError(
                    f"A file keeps distributions by name, and scipy.stats has no {family!r}. "
                    "Take the estimates before saving, or explore again with checkpoint=."
                )
            return getattr(scipy.stats, family)(*arguments, **keywords)

        given = {name: [thaw(*d) for d in each] for name, each in self.conditions.items()}
        return Conditions(self.problem, given)

    @cached_property
    def kriging(self) -> Kriging:
        """The Gaussian process, as a function of rows like `points`."""
        return krige(self._split, self.points, self.costs, self.kernel)

    @cached_property
    def chaos(self) -> CostPolynomial:
        """The polynomial, whose `moments(controls)` are the mean, the variance and gradients."""
        solved = ~np.isnan(self.costs)
        return CostPolynomial(self._split, self.points[solved], self.costs[solved])

    def _landscape(self, criterion: Criterion, surrogate: str = "kriging") -> Landscape:
        kinds.check_criterion(criterion, self._split.nominal)
        check_choice("surrogate", surrogate, ("kriging", "chaos"))
        stand_in = self.chaos if surrogate == "chaos" else self.kriging
        return Landscape(self._split, stand_in, criterion, SCENARIOS, PRECISION, 0)

    def _verdict(self, used: Array, error: float, allowed: float) -> tuple[list[Doubt], str]:
        """The doubts of a result that rests on the surrogate at `used`, and what was checked."""
        count, span = len(self.costs), np.subtract(*box(self._split))
        nearest = scipy.spatial.KDTree(self.points / span).query(used / span)[1]
        checked = f"{count} runs leave an error of about {error:.2g}"
        doubts = [doubt for doubt in self.doubts if doubt.kind != "failed_solves"]
        if np.isnan(self.costs[nearest]).any():
            message = "the model failed in runs next to it. Narrow the bounds"
            doubts.append(Doubt("failed_solves", message))
        if count < (needed := RUNS_PER_VARIABLE * len(span)):
            doubts.append(Doubt("few_runs", f"{count} runs are too few to judge. Make {needed}"))
        elif not error <= allowed:
            doubts.append(Doubt("surrogate", f"{checked}, which is beyond the tolerance. Run more"))
        return doubts, checked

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
        modal = criterion.modal
        if criterion.relative:
            kinds.check_least_costs(self.costs[~np.isnan(self.costs)])
        minimizers = landscape.minima[0] if modal or criterion.relative else None
        k = mode(landscape.minima[0], split.nominal.space) if modal else landscape.sharpened()
        value = None
        if surrogate == "chaos" and (weights := criterion.weights):  # these moments are exact
            loss: Any = lambda k: tuple(np.dot(weights, part) for part in self.chaos.moments(k))
            ends = landscape.space.lower, landscape.space.upper
            k, value = minimize_in_box(loss, k, *ends, abs(loss(k)[0]))
        costs = landscape.costs(k)
        value = float(criterion.value(costs) if value is None else value)
        error = float(landscape.error(criterion.value, costs, landscape.std(k, costs)))
        # An optimum of zero is judged against the criterion's size elsewhere.
        elsewhere = np.abs(criterion.value(landscape.costs(landscape.candidates[::8]))).max()
        used, size = pairs(k, landscape.scenarios), max(abs(value), 1e-3 * elsewhere)
        doubts, checked = self._verdict(used, error, tolerance * size)
        # Ranks on unlike processors may round differently, and must not answer differently.
        k, value, doubts = self.problem.comm.bcast((k, value, doubts + criterion.doubts(costs)))
        sample = landscape.scenarios, costs * landscape.units, minimizers
        result = RobustFit.of(split, criterion, k, value, *sample, doubts, checked)
        return Run("estimate", self.problem).finish(result)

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
        error = landscape.std(front[[0, -1]], costs[[0, -1]]).mean(axis=1).max()
        used = pairs(front[:, None], landscape.scenarios[:64])
        doubts, checked = self._verdict(used, error, tolerance * np.abs(means).max())
        x = np.array([self._split.join(k) for k in self.problem.comm.bcast(front)])
        means, variances, doubts = self.problem.comm.bcast((means, variances, tuple(doubts)))
        result = ParetoFront(self.problem, x, means, variances, doubts=doubts, checked=checked)
        return Run("pareto_front", self.problem).finish(result)

    def lines(self) -> list[str]:
        shape = "Gaussian" if np.isinf(self.kernel.smoothness) else "Matérn"
        return [
            f"{len(self.costs)} runs, {self.initial} of them from the design: the budget is spent",
            f"costs from {np.nanmin(self.costs):.6g} to {np.nanmax(self.costs):.6g}",
            f"kriging of the {'log ' * self.kernel.log}cost with a {shape} kernel",
        ]

    def to_frame(self) -> Any:
        """A row for each run, with its controls and conditions on their natural scale, and cost."""
        nominal, size = self._split.nominal, self._split.nominal.space.size
        controls = nominal.natural.values(self.points[:, :size])
        rows = np.column_stack([controls, self.points[:, size:], self.costs])
        labels = [*entry_labels(nominal.parameters), *self._split.labels, "cost"]
        return data_frame(rows, columns=labels)

    def panels(self, estimates: Mapping[str, RobustFit] | None = None) -> list[plot.Panel]:
        """Kriging's J(k, u) with the runs and `estimates`, its statistics, and the minimisers.

        They are for the first control and condition, with the others at their best and mean.
        """
        split, landscape = self._split, self._landscape(kinds.Mean())
        space, centre = split.nominal.space, landscape.best()
        ks, us = np.tile(centre, (101, 1)), np.tile(split.mean, (101, 1))
        ks[:, 0] = np.linspace(space.lower[0], space.upper[0], 101)
        us[:, 0] = np.linspace(split.lower[0], split.upper[0], 101)
        log = next(iter(split.nominal.parameters.values())).log
        label = "log " * log + plot.plain(entry_labels(split.nominal.parameters)[0])
        marks = {name: split.controls(e)[0] for name, e in (estimates or {}).items()}

        def surface(axes: Any) -> None:
            costs = self.kriging(pairs(ks, us[:, None]))
            axes.figure.colorbar(axes.contourf(ks[:, 0], us[:, 0], costs, 30, cmap="bone_r"))
            axes.plot(self.points[:, 0], self.points[:, space.size], "k.", markersize=3, zorder=3)
            axes.set(ylabel=plot.plain(split.labels[0]), title="J(k, u) and the runs")

        def statistics(axes: Any) -> None:
            costs = landscape.costs(ks)
            for statistic, style in ((np.mean, "k-"), (np.max, "k--"), (np.std, "k:")):
                axes.plot(ks[:, 0], statistic(costs, axis=1), style, label=statistic.__name__)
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
                names = map(plot.plain, marks)
                axes.figure.legend(lines, names, loc="outside lower center", ncols=5)

        return [partial(marked, draw=draw) for draw in (surface, statistics, minimizers)]
