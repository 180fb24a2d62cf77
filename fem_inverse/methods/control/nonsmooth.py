"""A descent method for models with kinks, such as those with a ReLU network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.active_set import advance
from fem_inverse.optimize.descent import Descent, Iterate
from fem_inverse.optimize.newton import newton_search
from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.counters import count
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array

from . import sqp
from .kinked import Kinked, Stationarity
from .result import Control, check_settings, free_gradient, gradient_scale

WIDEST, NARROWEST = 1e-2, 1e-11
"""The range of the smoothing, relative to the switching functions."""


@dataclass(frozen=True, eq=False, repr=False)
class NonsmoothControl(Control):
    """The result of `nonsmooth_descent`.

    Attributes:
        stationarity: How near it is to B-, C- and strong stationarity, and the sets in the
            constraint qualification.
    """

    stationarity: Stationarity
    knows_kinks = True

    def __repr__(self) -> str:
        s = self.stationarity
        qualification = "fails" if s.overlap_measure else "holds"
        return (
            f"{super().__repr__()}\n"
            f"  distance from stationarity  B {s.B:.1e}, C {s.C:.1e}, strong {s.strong:.1e}\n"
            f"  measure of the kink set  {s.kink_measure:.3g} (within {s.band:.1e} of a kink)\n"
            f"  measure of the active set  {s.active_measure:.3g}, of both "
            f"{s.overlap_measure:.3g}: the constraint qualification {qualification}"
        )


def nonsmooth_descent(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    tolerance: float = 1e-6,
    max_iterations: int = 100,
    progress: bool = True,
) -> NonsmoothControl:
    """Lower the cost of a steady model with kinks until it is B- and C-stationary. Collective.

    Each direction solves an auxiliary problem, in which the state follows a smoothed directional
    derivative, and a line search makes the true cost fall.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations.
        tolerance: For the relative distances from stationarity, and for the smoothing.
        max_iterations: The most auxiliary problems to solve.
    """
    check_settings(problem, tolerance, max_iterations)
    kinked, space = Kinked(problem), problem.space
    with count() as counts, progress_bar(problem.everyone, "descent", progress) as bar:
        point = problem.at(space.clip(problem.vector(start)))
        scale = gradient_scale(problem, point)
        history = [Iterate(point.value, free_gradient(point), 0.0)]
        kinked.center(point.x)
        probe, smoothing, everywhere = (kinked.state, point.x), WIDEST, False
        width, measures = smoothing * (kinked.size or 1.0), None
        reason = f"max_iterations={max_iterations} came first"
        for _ in range(max_iterations):
            width, measures = smoothing * (kinked.size or 1.0), None
            kinked.kinks.smooth(np.inf if everywhere else width, width)
            accuracy = max(1e-2 * tolerance, 1e-2 * smoothing) if everywhere else 1e-2 * tolerance
            solution = _auxiliary(kinked, probe[1] if everywhere else point.x, scale, accuracy)
            probe = (kinked.smoothed_states.at(solution.x).value, solution.x)
            promise = point.value - solution.value
            trial, fraction = _line_search(problem, point, solution.x - point.x, promise)
            if trial is not None:
                point = trial
                history.append(Iterate(point.value, free_gradient(point), fraction))
                kinked.center(point.x)
            bar.update()
            if fraction == 1 and promise > 1e-3 * abs(point.value) and not everywhere:
                continue
            if everywhere and smoothing <= 1.001 * tolerance:
                measures = kinked.stationarity(probe, width, scale)
                if max(measures.B, measures.C) <= tolerance or smoothing <= NARROWEST:
                    reason = "no step lowers the cost, however little the kinks are smoothed"
                    break
            # Kinks that the state has not reached now block the steps, so all are taken in.
            smoothing, everywhere = smoothing / (10 if everywhere else 1), True
        finished = measures is not None
        measures = measures or kinked.stationarity(probe, width, scale)
    converged = finished and max(measures.B, measures.C) <= tolerance
    reason = f"it is B- and C-stationary to {tolerance:.0e}" if converged else reason
    descent = Descent(point, converged, reason, history)
    return NonsmoothControl.conclude(problem, descent, counts, stationarity=measures)


def _auxiliary(kinked: Kinked, x: Array, scale: float, tolerance: float) -> Point:
    """Solve the smoothed problem, as far as a few steps of SQP get."""
    smoothed = kinked.smoothed
    search = newton_search(smoothed, False)
    return sqp.iterate(search, smoothed.at(x), scale, tolerance, 30)[0].point


def _line_search(
    problem: Problem, point: Point, step: Array, promise: float
) -> tuple[Point | None, float]:
    """Backtrack until the true cost falls by a share of what the auxiliary problem promised."""
    for fraction in 0.5 ** np.arange(8):
        try:
            trial = problem.at(advance(problem.space, point.x, fraction * step))
        except SolveError:
            continue
        if trial.value < point.value - 1e-4 * fraction * max(promise, 0.0):
            return trial, float(fraction)
    return None, 0.0
