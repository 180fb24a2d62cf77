"""The semismooth Newton method for the whole KKT system."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.linalg.conjugate_gradients import conjugate_gradients
from fem_inverse.optimize.active_set import held
from fem_inverse.optimize.all_at_once import AllAtOnce, KKTPoint
from fem_inverse.optimize.descent import Descent, Iterate
from fem_inverse.optimize.newton import newton_search
from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.counters import count
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array

from . import sqp
from .result import (
    KKTResidual,
    OptimalControl,
    check_settings,
    gradient_scale,
    kkt_residual,
    revised_scale,
)

PATIENCE = 5
"""After so many steps without a new least residual, the iteration is taken to be lost."""


def semismooth_newton(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    progress: bool = True,
) -> OptimalControl:
    """Solve the KKT system for state, adjoint and control together. Collective.

    Each step predicts the active set and solves one linear system. The model and the bounds hold
    only in the end. Where the iteration gets lost, a step of `sqp` gives it a better start.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations.
        tolerance: For the relative KKT residual.
    """
    check_settings(problem, tolerance, max_iterations)
    with count() as counts, progress_bar(problem.everyone, "Newton", progress) as bar:
        x = problem.space.clip(problem.vector(start))
        descent, residuals = _iterate(problem, x, tolerance, max_iterations, bar.update)
    return OptimalControl.conclude(problem, descent, counts, residuals=residuals)


def _iterate(
    problem: Problem, anchor: Array, tolerance: float, limit: int, tick: Callable[[], Any]
) -> tuple[Descent, list[KKTResidual]]:
    form, history, residuals = AllAtOnce(problem.cost, problem.everyone), [], []
    try:
        point, guessed = form.at(anchor, form.start(anchor, solve=True)), False
    except SolveError:  # the model need not have a solution for the first control
        point, guessed = form.at(anchor, form.start(anchor)), True
    scale, least, best, stale = gradient_scale(problem, point), np.inf, anchor, 0
    while True:
        if (revised := revised_scale(point, scale, tolerance)) < scale:
            scale, least = revised, np.inf
        residuals.append(residual := kkt_residual(point, scale))
        history.append(Iterate(point.value, scale * residual.stationarity, 1.0))
        if reason := sqp.verdict(residual.total, tolerance, len(history) - 1, limit):
            break
        stale += 1
        if residual.total < least:
            least, best, stale = residual.total, point.x, 0
        accuracy = sqp.forcing(residual.total, tolerance)
        trial = _newton_step(problem, point, accuracy) if stale < PATIENCE else None
        if trial is None:
            solved = _better(problem, anchor, best, point.x)
            moved = solved and sqp.step(newton_search(problem, False), solved, 0.03)[0]
            if moved is None:
                reason = "neither Newton's step nor a line search makes progress. Start elsewhere."
                break
            anchor, least = moved.x, np.inf
            trial = form.at(anchor, form.start(anchor, solve=True))
        point = trial
        if guessed:  # a guess that fits the target has no gradient to measure others by
            scale, least, guessed = gradient_scale(problem, point), np.inf, False
        tick()
    # The result's state is the model's own solution, so that must be the one that was optimised.
    converged = residual.total <= tolerance
    solved = _better(problem, point.x, *([] if converged else [anchor]))
    if converged and not (solved and _same_state(point, solved, tolerance)):
        converged = False
        reason = (
            "the optimal state is on a branch that the model's own solve does not find. Give the "
            "model a guess= nearer to the target, or use sqp."
        )
    end = solved or form.at(problem.space.clip(point.x), point.states)
    if not converged:
        residuals[-1] = kkt_residual(end, scale)
    return Descent(end, converged, reason, history), residuals


def _newton_step(problem: Problem, point: KKTPoint, accuracy: float) -> KKTPoint | None:
    """Put the active entries on their bounds, and solve the linearised system for the rest."""
    space, inside = point.space, point.space.clip(point.x)
    active = held(space, point.x, point.gradient) | (inside != point.x)
    free = ~active if space.any(active) else None
    try:
        preconditioner = problem.preconditioner(inside, problem.scalar_curvatures(point), free)
        for exact in (True, False):  # Gauss-Newton where the Hessian is not positive
            hessian, gradient = partial(point.hessian, exact=exact), point.condensed(exact).gradient
            if space.any(inside != point.x):
                gradient = gradient + hessian(inside - point.x)
            found = conjugate_gradients(
                hessian, -gradient, space, preconditioner, accuracy, free=free
            )
            if found.definite:
                trial = point.moved(inside + found.solution)
                return trial if np.isfinite(trial.residuals).all() else None
    except SolveError:
        pass
    return None


def _better(problem: Problem, *candidates: Array) -> Point | None:
    """The model solved at that candidate which, within the bounds, has the least cost."""
    points = []
    for x in candidates:
        with suppress(SolveError):
            points.append(problem.at(problem.space.clip(x)))
    return min(points, key=lambda point: point.value, default=None)


def _same_state(point: KKTPoint, solved: Point, tolerance: float) -> bool:
    size = abs(point.value) + abs(solved.value)
    return abs(point.corrected_value - solved.value) <= np.sqrt(tolerance) * size + tolerance**2
