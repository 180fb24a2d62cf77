"""Fits and steps with one entry held, for the checks that need only a few points of a profile."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.linalg.conjugate_gradients import conjugate_gradients
from fem_inverse.maps import Linear
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.spaces import Action, Array, Space

from .descent import find_mode

STEP_ACCURACY = 0.05
"""A residual that has fallen by this factor leaves its square of the gain that was estimated."""
ALLOWED_GAIN = 5e-3
"""A fit with one entry held ends a tenth of a standard deviation from its optimum, or nearer."""
MAX_ITERATIONS = 20
"""The most steps of a fit with one entry held, and of the solve for a step."""


def fit_the_others(problem: Objective, support: Space, x: Array, index: int) -> Point:
    """The least cost within the bounds of `support`, with one entry held where it is in `x`."""
    if support.dimension == 1:
        return problem.at(x)
    x = support.agreed(x)  # or a rank whose last digit differs would not find the entry held
    lower, upper = support.lower.copy(), support.upper.copy()
    lower[index] = upper[index] = x[index]
    cost = problem.cost @ Linear(support.with_bounds(lower, upper), support, np.array, np.array)
    return find_mode(Objective(cost, problem.prior), x, MAX_ITERATIONS, ALLOWED_GAIN)


def walk(
    problem: Objective, support: Space, mode: Array, index: int, line: Array, distances: Array
) -> Iterator[Point]:
    """The points of one entry's profile at some multiples of `line`, until a solve fails."""
    x = support.clip(mode + distances[0] * line)
    with suppress(SolveError):
        for distance in distances:
            x[index] = support.clip(mode + distance * line)[index]
            yield (point := fit_the_others(problem, support, x, index))
            x = point.x.copy()


def gain_beside(space: Space, gradient: Array, line: Array, covariance: Action) -> float:
    """What a Newton step would gain while one entry is held. Collective.

    Args:
        line: That entry's column of the covariance, over its standard deviation.
    """
    whole = space.pair(gradient, covariance(gradient[None])[0])
    return float(whole - space.pair(gradient, line) ** 2) / 2


def step_beside(point: Point, gradient: Array, line: Array, covariance: Action) -> Array | None:
    """That step with the point's own curvature, for which the covariance is only a preconditioner.

    It is None if a few iterations do not settle it. Collective.
    """
    space = point.space
    held = lambda dual: covariance(dual[None])[0] - space.pair(dual, line) * line
    found = conjugate_gradients(
        point.gauss_newton, -gradient, space, held, STEP_ACCURACY, max_iterations=MAX_ITERATIONS
    )
    return found.solution if found.converged else None
