"""The result of an optimal control problem, and how far a point is from the KKT conditions."""

import math
import warnings
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fem_inverse.optimize.active_set import held
from fem_inverse.optimize.descent import Descent
from fem_inverse.optimize.fit import ConvergenceWarning, Fit
from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.runtime.counters import Counts
from fem_inverse.spaces import Array, Mask, Space


class KKTResidual(NamedTuple):
    """The relative residuals of the KKT conditions. The adjoint equation always holds.

    Attributes:
        state: Newton's correction to the state, relative to the state.
        stationarity: The derivative where no bound holds it, relative to that at the start.
        bounds: How far the control lies outside its bounds, relative to the control.
    """

    state: float
    stationarity: float
    bounds: float

    @property
    def total(self) -> float:
        return math.hypot(*self)


def free_gradient(point: Point) -> float:
    """The norm of the gradient where no bound holds it. Collective."""
    return point.space.dual_norm(~held(point.space, point.x, point.gradient) * point.gradient)


def violation(space: Space, x: Array) -> float:
    """The norm of what lies beyond the bounds. Collective."""
    return space.norm(np.maximum(x - space.upper, 0)) + space.norm(np.minimum(x - space.lower, 0))


def _remaining(point: Point) -> float:
    """What the best step down the gradient would change, relatively. It ignores the start.

    That is the step's length, or the root of what it gains if that is less. Collective.
    """
    space = point.space
    way = space.riesz(~held(space, point.x, point.gradient) * point.gradient)
    fall, curvature = space.pair(np.array([point.gradient, point.gauss_newton(way)]), way)
    if not curvature > 0:
        return 0.0
    reach = fall / curvature * space.norm(way) / max(space.norm(point.x), 1.0)
    return min(float(reach), fall / math.sqrt(2 * curvature * abs(point.value) or 1e-300), 1.0)


def revised_scale(point: Point, scale: float, tolerance: float) -> float:
    """The scale, or a lesser one if a start far off lets a point pass that is no optimum."""
    gradient = free_gradient(point)
    if gradient <= tolerance * scale and (remaining := _remaining(point)) ** 2 > tolerance:
        return gradient / remaining
    return scale


def gradient_scale(problem: Problem, point: Point) -> float:
    """What gradients are relative to. The penalty's keeps it from vanishing at a good start."""
    if not problem.prior and 0 < (remaining := _remaining(point)) < 1e-3:
        return free_gradient(point) / remaining
    penalty = problem.penalty.at(point.x).adjoint(np.ones(1))
    return max(free_gradient(point), problem.space.dual_norm(penalty)) or 1.0


def kkt_residual(point: Point, scale: float) -> KKTResidual:
    outside = violation(point.space, point.x)
    return KKTResidual(
        getattr(point, "infeasibility", 0.0),
        free_gradient(point) / scale,
        outside and outside / max(point.space.norm(point.x), outside),
    )


def check_settings(problem: Problem, tolerance: float, max_iterations: int) -> None:
    if not problem.parameters:
        raise ValueError("The problem has no unknowns. Declare the control as a Scalar or a Field.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}.")
    if max_iterations < 0:
        raise ValueError(f"max_iterations must not be negative, but is {max_iterations}.")


@dataclass(frozen=True, eq=False, repr=False)
class Control(Fit):
    """A `Fit` that knows its active sets. Printing is not collective; all else is.

    Attributes:
        active_shares: For each unknown, the shares of it at its lower and at its upper bound.
    """

    active_shares: dict[str, tuple[float, float]]
    knows_kinks: ClassVar[bool] = False

    @classmethod
    def conclude(cls, problem: Problem, descent: Descent, counts: Counts, **more: Any) -> Self:
        """The result of a descent, with a warning if it did not converge."""
        fit, space = Fit.of(problem, descent, counts), problem.space
        if cls.knows_kinks:  # Fit.of doubts every verdict on a kink
            fit = replace(fit, converged=descent.converged, reason=descent.reason)
        if not fit.converged:
            warnings.warn(f"The control did not converge: {fit.reason}", ConvergenceWarning, 3)
        shares = {}
        for name in space.blocks:
            own = space.join({name: 1.0}) * space.weights
            lower, upper, whole = space.pair(np.array([*_sides(space, fit.x), own > 0], float), own)
            shares[name] = (float(lower / whole), float(upper / whole))
        known = {field.name: getattr(fit, field.name) for field in fields(fit)}
        return cls(**known, active_shares=shares, **more)

    @property
    def _signs(self) -> dict[str, Array]:
        lower, upper = _sides(self.problem.space, self.x)
        return self.problem.space.split(upper.astype(float) - lower)

    def active_set(self, name: str) -> Any:
        """Shaped like the unknown: -1 at its lower bound, 1 at its upper one, else 0."""
        return self.problem.parameters[name].wrap(self._signs[name], f"active set of {name}")

    def __repr__(self) -> str:
        lines = [
            f"  active set of {name}  {lower:.1%} at the lower bound, {upper:.1%} at the upper"
            for name, (lower, upper) in self.active_shares.items()
            if lower or upper
        ]
        return "\n".join([super().__repr__(), *lines])

    def _progress(self, axes: Any) -> None:
        plot.convergence(axes, [iterate.cost for iterate in self.history], "cost")

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the controls, their active sets and the convergence. The Figure is on rank 0."""
        problem, pictures = self.problem, dict[str, Any]()
        for name, entries in problem.entries(self.x).items():
            pictures |= problem.parameters[name].pictures(entries, name)
            if any(self.active_shares[name]):
                title = f"active set of {name}"
                pictures |= problem.parameters[name].pictures(self._signs[name], title)
        panels = [partial(plot.field, picture=p, title=title) for title, p in pictures.items()]
        title = "" if self.converged else "NOT CONVERGED"
        return plot.figure(problem.everyone, [*panels, self._progress], path, title)


def _sides(space: Space, x: Array) -> tuple[Mask, Mask]:
    return x <= space.lower, (x >= space.upper) & (x > space.lower)


@dataclass(frozen=True, eq=False, repr=False)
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
        scalar = space.blocks[name].distributed is None
        density = density * (space.blocks[name].weights if scalar else 1.0)
        return self.problem.parameters[name].wrap(abs(self._signs[name]) * density, "multiplier")

    def __repr__(self) -> str:
        parts = ", ".join(f"{k} {value:.1e}" for k, value in self.residuals[-1]._asdict().items())
        return f"{super().__repr__()}\n  KKT residuals  {parts}"

    def _progress(self, axes: Any) -> None:
        plot.convergence(axes, [residual.total for residual in self.residuals], "KKT residual")
