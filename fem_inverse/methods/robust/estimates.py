"""The results of robust calibration, by either route."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fem_inverse.optimize.fit import describe
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named, entry_labels
from fem_inverse.results import plot
from fem_inverse.results.result import PointEstimate, Result, data_frame
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Space, Vector

from .conditions import Conditions
from .criteria import Criterion

MEAN_SHIFT_STEPS = 200
"""Mean shift converges linearly, and its steps need no solve."""


@record("RobustFit")
class RobustFit(PointEstimate, Result):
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
        value: float,
        scenarios: Array,
        costs: Array,
        minimizers: Array | None,
        doubts: Iterable[Doubt],
        checked: str,
    ) -> "RobustFit":
        """Build the result from vectors of the controls alone, and rows of scenarios."""
        problem, x = conditions.problem, conditions.join(controls)
        if minimizers is not None:
            parts = conditions.nominal.space.split(minimizers)
            minimizers = problem.space.join(problem.space.split(x) | parts, len(minimizers))
        sample = conditions.space.split(scenarios), costs, minimizers
        verdict: Any = {"doubts": tuple(doubts), "checked": checked}
        lines = describe(conditions.nominal, controls)
        return cls(problem, criterion, x, float(value), *sample, lines, **verdict)

    @cached_property
    def values(self) -> Named:
        """The controls by name: numbers, arrays and DOLFINx Functions."""
        unpacked = self.problem.unpack(self.x)
        return Named({name: v for name, v in unpacked.items() if name not in self.scenarios})

    def lines(self) -> list[str]:
        count = f"{len(self.costs)} scenario" + "s" * (len(self.costs) > 1)
        return [f"{self.criterion} = {self.value:.6g} on {count}", *map(str.strip, self._estimates)]

    def to_frame(self) -> Any:
        """A row for each scenario, with its conditions and its cost."""
        labels = entry_labels({name: self.problem.parameters[name] for name in self.scenarios})
        rows = np.column_stack([*self.scenarios.values(), self.costs])
        return data_frame(rows, columns=[*labels, "cost"])

    def panels(self) -> list[plot.Panel]:
        """The fields, the cost against the first six conditions, and the scenarios' minimisers."""
        problem, panels = self.problem, self._field_panels()

        def against(axes: Any, label: str, values: Array) -> None:
            axes.plot(values, self.costs, ".")
            axes.set(xlabel=plot.plain(label), ylabel="cost", title=str(self.criterion))

        def histogram(axes: Any, name: str) -> None:
            assert self.minimizers is not None
            place, log = problem.space.slices[name].start, problem.parameters[name].log
            axes.hist(self.minimizers[:, place], "auto")
            axes.axvline(self.x[place], color="k")
            axes.set(xlabel="log " * log + plot.plain(name), title="minimisers")

        columns = list(self.to_frame().items())[:-1]
        panels += [partial(against, label=label, values=v) for label, v in columns[:6]]
        for name, block in problem.space.blocks.items():
            if self.minimizers is not None and block.dimension == 1 and name not in self.scenarios:
                panels.append(partial(histogram, name=name))
        return panels


@record("ParetoFront")
class ParetoFront(Result):
    """Controls whose mean cost cannot fall unless its variance rises, in order of the mean.

    Attributes:
        x: The problem's flat vector for each; `problem.unpack` reads one.
    """

    problem: Problem
    x: Vector
    means: Array
    variances: Array

    def lines(self) -> list[str]:
        shown = np.unique(np.linspace(0, len(self.x) - 1, 9).round().astype(int))
        table = self.to_frame().iloc[shown].to_string(index=False, float_format="{:.6g}".format)
        return [f"Pareto front of {len(self.x)} points", *table.splitlines()]

    def to_frame(self) -> Any:
        """A row for each point, with the mean and the variance of its cost."""
        return data_frame({"mean": self.means, "variance": self.variances})

    def draw(self, axes: Any) -> None:
        """Draw the variance against the mean on a Matplotlib Axes."""
        axes.plot(self.means, self.variances, ".-")
        title = "Pareto front" + ("" if self.converged else ": NOT CONVERGED")
        axes.set(xlabel="mean cost", ylabel="variance", title=title)

    def panels(self) -> list[plot.Panel]:
        return [self.draw]


def undominated(means: Array, variances: Array) -> np.ndarray:
    """The points that no other beats in both, in order of the mean."""
    order = np.lexsort((variances, means))
    best_before = np.minimum.accumulate(np.concatenate([[np.inf], variances[order]]))[:-1]
    return order[variances[order] < best_before]


def mode(points: Array, space: Space) -> Array:
    """The peak of a Gaussian kernel density through the rows, by mean shift. Collective.

    K. Fukunaga and L. Hostetler, "The estimation of the gradient of a density function", IEEE
    Transactions on Information Theory 21 (1975), 32-40. The iterate is kept as weights of the rows,
    so that only their Gram matrix is needed, however large a field is.
    """
    centred = points - points.mean(axis=0)
    gram, dimension = np.zeros((len(points), len(points))), 0
    for name, part in space.split(centred).items():
        block = space.blocks[name]
        # Scalars are standardised one by one, and a field as a whole.
        if block.distributed is None:
            grams: Iterable[Array] = (np.outer(column, column) for column in part.T)
        else:
            grams = [space.part(name).pair(part * block.weights, part)]
        for each in (g for g in grams if np.trace(g) > 0):
            gram, dimension = gram + each * len(points) / np.trace(each), dimension + 1
    width = len(points) ** (-1 / (dimension + 4))  # Scott's rule

    def kernels(weights: Array) -> Array:
        """The kernel between each weighted mean of the points and every point."""
        cross = weights @ gram
        squares = (cross * weights).sum(axis=-1, keepdims=True) - 2 * cross + gram.diagonal()
        return np.exp(-squares / (2 * width**2))

    weights = np.eye(len(points))
    weights = weights[kernels(weights).sum(axis=1).argmax()]
    for _ in range(MEAN_SHIFT_STEPS):
        weights = kernels(weights) / kernels(weights).sum()
    return space.clip(weights @ points)
