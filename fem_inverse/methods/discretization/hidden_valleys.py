"""Other valleys of the cost that only the discretisation error has lifted out of the running."""

from contextlib import suppress
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.modes import other_minima
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.progress import announced
from fem_inverse.spaces import Array

from .correction import without_error
from .shift import Shift, shift_at
from .true_profile import LEAST_ERROR

LOWEST = 3
"""So many are examined. Each takes a few solves of richer models."""
IN_THE_RUNNING = 3.0
"""A valley whose cost is within this of the fit's has a twentieth of its likelihood or more."""


@announced("checking the error of the mesh")
def doubts_about_hidden_valleys(shift: Shift, **search: Any) -> tuple[Doubt, ...]:
    """The doubt if a valley is too high as it is, but not without the error. Collective.

    Args:
        search: The options of `find_modes`.
    """
    problem, agreed = shift.problem.exact, shift.problem.everyone.bcast
    if shift.doubts or agreed(sum(shift.sources.values()) < LEAST_ERROR):
        return ()
    with suppress(SolveError):
        points, rises, _ = other_minima(shift.problem, shift.x, **search)
        high = [i for i in agreed(np.argsort(rises)) if agreed(rises[i] > IN_THE_RUNNING)][:LOWEST]
        least = _corrected_cost(problem, shift.x + shift.step) if high else 0.0
        for x, rise in zip(points[high], rises[high], strict=True):
            own = shift_at(problem, x)
            x, error = x + own.step, sum(own.sources.values())
            # Where the error is not known well, it is enough that it could account for the rise.
            is_open = bool(own.doubts) and error**2 / 2 > rise
            if agreed(is_open) or agreed(_corrected_cost(problem, x) < least + IN_THE_RUNNING):
                values = np.concatenate([problem.entries(x)[n] for n in problem.space.scalars])
                pairs = list(zip(entry_labels(problem.parameters), values, strict=True))[:4]
                message = (
                    "without the discretisation error another valley may fit as well, at "
                    f"{', '.join(f'{label} = {value:.4g}' for label, value in pairs)}. Refine"
                )
                return (Doubt("discretization", message, "model"),)
    return ()


def _corrected_cost(problem: Problem, x: Array) -> float:
    return float(without_error(problem, x)[0].cost.values(x[None])[0, 0])
