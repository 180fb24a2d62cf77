"""Sequential quadratic programming on the reduced problem."""

from collections.abc import Callable, Mapping
from typing import Any

from fem_inverse.errors import SolveError
from fem_inverse.optimize.active_set import advance, held
from fem_inverse.optimize.all_at_once import Condensed
from fem_inverse.optimize.descent import FLAT, Descent, Iterate
from fem_inverse.optimize.newton import Direction, NewtonCG, newton_search
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.counters import count
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array

from .result import (
    KKTResidual,
    OptimalControl,
    check_settings,
    gradient_scale,
    kkt_residual,
    revised_scale,
    violation,
)

BLOCKED = 3
"""So many tiny steps in a row, each cut short by a failing model, end the iteration."""


def sqp(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    hessian: str = "exact",
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    progress: bool = True,
) -> OptimalControl:
    """Find the least cost within the bounds by SQP. Every iterate solves the model. Collective.

    Each quadratic subproblem is solved by a primal-dual active set, and its step is shortened until
    the merit, the cost plus a penalty on violated bounds, meets Armijo's condition.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations. It may lie
            outside the bounds.
        hessian: "exact" is the full Hessian wherever that is positive; "gauss_newton" leaves out
            the model's curvature.
        tolerance: For the relative KKT residual.
    """
    check_settings(problem, tolerance, max_iterations)
    if hessian not in ("exact", "gauss_newton"):
        raise ValueError(f'hessian is "exact" or "gauss_newton", not {hessian!r}.')
    search = newton_search(problem, hessian != "exact")
    with count() as counts, progress_bar(problem.everyone, "SQP", progress) as bar:
        point = problem.at(start)
        scale = gradient_scale(problem, point)
        descent, residuals = iterate(search, point, scale, tolerance, max_iterations, bar.update)
    return OptimalControl.conclude(problem, descent, counts, residuals=residuals)


def forcing(residual: float, tolerance: float) -> float:
    """The accuracy of an inner solve: enough for quadratic convergence, and no more."""
    return min(0.1, max(residual, 0.1 * tolerance / residual))


def verdict(residual: float, tolerance: float, iterations: int, limit: int) -> str | None:
    """Why an iteration stops here, if it does."""
    status = f"the KKT residual is {residual:.1e}"
    if residual <= tolerance:
        return status
    return f"max_iterations={limit} came first; {status}" if iterations >= limit else None


def iterate(
    search: NewtonCG,
    point: Point,
    scale: float,
    tolerance: float,
    max_iterations: int,
    tick: Callable[[], Any] = lambda: None,
) -> tuple[Descent, list[KKTResidual]]:
    """The SQP iteration from a point, with gradients relative to `scale`."""
    history, residuals, fraction, blocked = [], [], 0.0, 0
    while True:
        scale = revised_scale(point, scale, tolerance)
        residuals.append(residual := kkt_residual(point, scale))
        history.append(Iterate(point.value, scale * residual.stationarity, fraction))
        reason = verdict(residual.total, tolerance, len(history) - 1, max_iterations)
        if reason is None:
            trial, fraction, cause = step(search, point, forcing(residual.total, tolerance))
            blocked = blocked + 1 if cause and fraction < 0.01 else 0
            if trial is not None and blocked < BLOCKED:
                point = trial
                tick()
                continue
            advice = "Is the model smooth, and the tolerance above the noise of its solves?"
            if cause:
                advice = f"The model fails just beyond here, as where its branch ends. {cause}"
            reason = f"it is stuck at a KKT residual of {residual.total:.1e}. {advice}"
        if residual.bounds:  # a result is always feasible
            point = search.objective.at(point.space.clip(point.x))
            residuals[-1] = kkt_residual(point, scale)
        return Descent(point, residuals[-1].total <= tolerance, reason, history), residuals


def step(search: NewtonCG, point: Point, accuracy: float) -> tuple[Point | None, float, str]:
    """One quadratic subproblem and its line search.

    Gives the new point or None, the fraction of the step, and how the model failed if it did.
    """
    search.exact, space = not search.gauss_newton, point.space
    if not getattr(search.objective, "recycles_curvature", True):
        search.learned.clear()
    quadratic: Any = point
    if violation(space, point.x):  # the same quadratic, expanded about the nearest feasible point
        inside = space.clip(point.x)
        gradient = point.gradient + point.hessian(inside - point.x, search.exact)
        quadratic = Condensed(inside, gradient, point.hessian, point.gauss_newton, 0.0)
    while True:
        direction = Direction.along(0 * point.x)
        if space.any(~held(space, quadratic.x, quadratic.gradient) & (quadratic.gradient != 0)):
            direction = search.direction(quadratic, accuracy)
        trial, fraction, cause = _armijo(search.objective, point, direction)
        if trial is not None:
            search.accept(point, trial, fraction)
        if trial is not None or not search.forget():
            return trial, fraction, cause


def _armijo(
    objective: Objective, point: Point, direction: Direction
) -> tuple[Point | None, float, str]:
    """Backtrack on the merit `cost + beta * violation`."""
    space, fraction, inside = point.space, 1.0, point.space.clip(point.x)
    cause = ""
    outside, reach = violation(space, point.x), space.norm(inside + direction.step - point.x)
    # With this weight the step descends, whatever it costs to return to the bounds.
    beta = outside and 2 * space.dual_norm(point.gradient) * max(1.0, reach / outside) + 1e-300
    noise = FLAT * abs(point.value)
    for _ in range(20):
        x = advance(space, inside, direction.path(fraction)) + (1 - fraction) * (point.x - inside)
        penalty = beta * (violation(space, x) - outside)
        slope = space.pair(point.gradient, x - point.x) + penalty
        if slope < 0:
            try:
                trial = objective.at(x)
                gain = trial.value - point.value + penalty
                if fraction == 1 and max(-slope, gain) <= noise:  # too small for costs to tell
                    gain = (slope + space.pair(trial.gradient, x - point.x) + penalty) / 2
                if gain <= 1e-4 * slope:
                    trial.gradient  # noqa: B018 (an adjoint that fails rejects the step too)
                    return trial, fraction, cause
            except SolveError as error:
                cause, fraction = str(error), fraction / 2
            if -slope <= 1e-16 * abs(point.value):
                break
        fraction /= 2
    return None, 0.0, cause
