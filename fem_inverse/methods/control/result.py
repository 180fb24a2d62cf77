"""The results of optimal control problems."""

from functools import partial
from typing import Any, Self

import numpy as np

from fem_inverse.optimize.descent import Descent
from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.stopping import KKTResidual
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.runtime.counters import Counts
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Mask, Space


@record("Control")
class Control(Fit):
    """A `Fit` that knows its active sets. Printing is not collective; all else is.

    Attributes:
        active_shares: For each unknown, the shares of it at its lower and at its upper bound.
    """

    active_shares: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, problem: Problem, descent: Descent, counts: Counts, **more: Any) -> Self:
        space, sides, shares = problem.space, _sides(problem.space, descent.point.x), {}
        for name in space.blocks:
            own = space.ones([name]) * space.weights
            lower, upper, whole = space.pair(np.array([*sides, own > 0], float), own)
            shares[name] = (float(lower / whole), float(upper / whole))
        return super().of(problem, descent, counts, active_shares=shares, **more)

    @property
    def _signs(self) -> dict[str, Array]:
        lower, upper = _sides(self.problem.space, self.x)
        return self.problem.space.split(upper.astype(float) - lower)

    def active_set(self, name: str) -> Any:
        """Shaped like the unknown: -1 at its lower bound, 1 at its upper one, else 0."""
        return self.problem.parameters[name].wrap(self._signs[name], f"active set of {name}")

    def lines(self) -> list[str]:
        lines = [
            f"active set of {name}  {lower:.1%} at the lower bound, {upper:.1%} at the upper"
            for name, (lower, upper) in self.active_shares.items()
            if lower or upper
        ]
        return super().lines() + lines

    def _progress(self, axes: Any) -> None:
        plot.convergence(axes, [iterate.cost for iterate in self.history], "cost")

    def panels(self) -> list[plot.Panel]:
        """The controls, their active sets and the convergence."""
        problem, panels = self.problem, self._field_panels()
        for name in (name for name, shares in self.active_shares.items() if any(shares)):
            pictures = problem.parameters[name].pictures(self._signs[name], f"active set of {name}")
            panels += [partial(plot.field, picture=p, title=title) for title, p in pictures.items()]
        return [*panels, self._progress]


def _sides(space: Space, x: Array) -> tuple[Mask, Mask]:
    return x <= space.lower, (x >= space.upper) & (x > space.lower)


@record("OptimalControl")
class OptimalControl(Control):
    """The result of `semismooth_newton` and of `sqp`.

    Attributes:
        residuals: The KKT residuals of each iterate, from the start.
    """

    residuals: list[KKTResidual]

    @property
    def kkt_residual(self) -> float:
        return self.residuals[-1].total

    def multiplier(self, name: str) -> Any:
        """The multiplier of the bounds: positive at upper ones, and negative at lower ones.

        For a field it is a density with respect to the share of the domain. It costs a solve.
        """
        space = self.problem.space
        density = space.split(space.riesz(-self.problem.at(self.x).gradient))[name]
        density = density * (space.blocks[name].weights if name in space.scalars else 1.0)
        return self.problem.parameters[name].wrap(abs(self._signs[name]) * density, "multiplier")

    def lines(self) -> list[str]:
        parts = ", ".join(f"{k} {value:.1e}" for k, value in self.residuals[-1]._asdict().items())
        return [*super().lines(), f"KKT residuals  {parts}"]

    def _progress(self, axes: Any) -> None:
        plot.convergence(axes, [residual.total for residual in self.residuals], "KKT residual")
