"""The results of robust calibration, by either route."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.optimize.fit import ConvergenceWarning, describe
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.spaces import Array, Space, Vector

from .conditions import Conditions, labels
from .criteria import Criterion


@dataclass(frozen=True, eq=False, repr=False)
class RobustFit:
    """The controls that are best by one criterion. Printing is not collective; all else is.

    Attributes:
        x: The problem's flat vector, with the conditions at their mean.
        value: The criterion there, on the scenarios that chose it; `compare` judges it afresh.
        scenarios: The values of each condition, with one row for each scenario.
        costs: The cost in each of them.
        minimizers: For the criteria that need them, each scenario's own best `x`.
    """

    problem: Problem
    criterion: Criterion
    x: Vector
    value: float
    converged: bool
    reason: str
    scenarios: dict[str, Array]
    costs: Array
    minimizers: Vector | None
    _estimates: list[str]

    @classmethod
    def of(
        cls,
        conditions: Conditions,
        criterion: Criterion,
        controls: Array,
        outcome: tuple[float, bool, str],
        scenarios: Array,
        costs: Array,
        minimizers: Array | None = None,
    ) -> "RobustFit":
        """Put it together, and warn if it did not converge."""
        value, converged, reason = outcome
        if not converged:
            warnings.warn(f"{criterion} did not converge: {reason}", ConvergenceWarning, 3)
        problem, x = conditions.problem, conditions.join(controls)
        if minimizers is not None:
            parts = conditions.nominal.space.split(minimizers)
            minimizers = problem.space.join(problem.space.split(x) | parts, len(minimizers))
        sample = conditions.space.split(scenarios), costs, minimizers
        lines = describe(conditions.nominal, controls)
        return cls(problem, criterion, x, float(value), bool(converged), reason, *sample, lines)

    @cached_property
    def values(self) -> Named:
        """The controls by name: numbers, arrays and DOLFINx Functions."""
        unpacked = self.problem.unpack(self.x)
        return Named({name: v for name, v in unpacked.items() if name not in self.scenarios})

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __repr__(self) -> str:
        verdict = "Converged" if self.converged else "NOT CONVERGED"
        count = f"{len(self.costs)} scenario" + "s" * (len(self.costs) > 1)
        head = [f"{verdict}: {self.reason}", f"  {self.criterion} = {self.value:.6g} on {count}"]
        return "\n".join(head + self._estimates)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the fields, the cost against the conditions, and the scenarios' own minimisers."""
        problem = self.problem
        panels = plot.field_panels(problem, {"{}": problem.natural.at(self.x).value})

        def against(axes: Any, label: str, values: Array) -> None:
            axes.plot(values, self.costs, ".")
            axes.set(xlabel=plot.plain(label), ylabel="cost", title="scenarios")

        def histogram(axes: Any, name: str) -> None:
            assert self.minimizers is not None
            place, log = problem.space.slices[name].start, problem.parameters[name].log
            axes.hist(self.minimizers[:, place], "auto")
            axes.axvline(self.x[place], color="k")
            axes.set(xlabel="log " * log + plot.plain(name), title="minimisers")

        uncertain = Space(problem.comm, {n: problem.space.blocks[n] for n in self.scenarios})
        columns = zip(labels(uncertain), np.hstack(list(self.scenarios.values())).T, strict=True)
        panels += [partial(against, label=label, values=v) for label, v in list(columns)[:6]]
        for name, block in problem.space.blocks.items():
            if self.minimizers is not None and block.dimension == 1 and name not in self.scenarios:
                panels.append(partial(histogram, name=name))
        title = f"{self.criterion}" + ("" if self.converged else ": NOT CONVERGED")
        return plot.figure(problem.everyone, panels, path, title)


@dataclass(frozen=True, eq=False, repr=False)
class ParetoFront:
    """Controls whose mean cost cannot fall unless its variance rises, in order of the mean.

    Attributes:
        x: The problem's flat vector for each; `problem.unpack` reads one.
    """

    problem: Problem
    x: Vector
    means: Array
    variances: Array
    converged: bool
    reason: str

    def __repr__(self) -> str:
        verdict = "Pareto front" if self.converged else "NOT CONVERGED: Pareto front"
        lines = [
            f"{verdict} of {len(self.x)} points: {self.reason}",
            f"{'mean':>14}{'variance':>14}",
        ]
        shown = np.unique(np.linspace(0, len(self.x) - 1, 9).round().astype(int))
        return "\n".join(lines + [f"{self.means[i]:14.6g}{self.variances[i]:14.6g}" for i in shown])

    def draw(self, axes: Any) -> None:
        axes.plot(self.means, self.variances, ".-")
        title = "Pareto front" + ("" if self.converged else ": NOT CONVERGED")
        axes.set(xlabel="mean cost", ylabel="variance", title=title)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the variance against the mean. Collective."""
        return plot.figure(self.problem.everyone, [self.draw], path)


def undominated(means: Array, variances: Array) -> np.ndarray:
    """The points that no other beats in both, in order of the mean."""
    order = np.lexsort((variances, means))
    best_before = np.minimum.accumulate(np.concatenate([[np.inf], variances[order]]))[:-1]
    return order[variances[order] < best_before]


def mode(points: Array, space: Space) -> Array:
    """The peak of a Gaussian kernel density through the rows, by mean shift. Collective."""
    centred = points - points.mean(axis=0)
    gram, dimension = np.zeros((len(points), len(points))), 0
    for name, part in space.split(centred).items():
        block = space.blocks[name]
        # Scalars are standardised one by one, and a field as a whole.
        if block.distributed is None:
            grams: Iterable[Array] = (np.outer(column, column) for column in part.T)
        else:
            grams = [Space(space.comm, {name: block}).pair(part * block.weights, part)]
        for each in (g for g in grams if np.trace(g) > 0):
            gram, dimension = gram + each * len(points) / np.trace(each), dimension + 1
    width = len(points) ** (-1 / (dimension + 4))  # Scott's rule

    def kernels(weights: Array) -> Array:
        """From each weighted mean of the points to every point."""
        cross = weights @ gram
        squares = (cross * weights).sum(axis=-1, keepdims=True) - 2 * cross + gram.diagonal()
        return np.exp(-squares / (2 * width**2))

    weights = np.eye(len(points))
    weights = weights[kernels(weights).sum(axis=1).argmax()]
    for _ in range(200):
        weights = kernels(weights) / kernels(weights).sum()
    return space.clip(weights @ points)
