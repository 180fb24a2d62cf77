"""Draws that end at a jump of the likelihood.

A nonlinear equation may have several solutions. Where Newton's method changes from one to another,
the readings jump, and chains take all that lies beyond for a poor fit.
"""

import numpy as np

from fem_inverse.problem.objective import FEW
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_places
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array

DRAWS = 4000
"""So many draws show whether the posterior ends abruptly."""
EDGE, CROWDED = 0.3, 0.005
"""It does if this share of the draws lies within so many standard deviations of the last one. A
normal distribution has a tenth of that there."""
JUMP, BISECTIONS = 3.0, 40
"""The cost jumps if it still rises by so much over a step that has been halved so many times."""


def doubts_about_cliffs(problem: Problem, draws: Array) -> tuple[Doubt, ...]:
    """The doubt if the draws of some scalar are cut off by a jump. Collective."""
    space, agreed = problem.space, problem.everyone.bcast
    places = entry_places(problem.parameters, space)
    if len(places) > FEW:
        return ()
    centred = draws - draws.mean(axis=0)
    for label, index in places.items():
        deviation = centred[:, index].std()
        for sign in (-1, 1) if agreed(deviation > 0) else ():
            heights = sign * centred[:, index] / deviation
            if agreed(np.mean(heights > heights.max() - EDGE) < CROWDED):
                continue
            last = draws[agreed(heights.argmax())]
            beyond = space.agreed(space.clip(last + EDGE * heights @ centred / len(draws)))
            if _jumps(problem, last, beyond):
                message = (
                    f"the draws of {label} end at a jump of the readings, so mass beyond it may be "
                    "lost. If the equations have several solutions, give a better guess="
                )
                return (Doubt("jump", message, "sample"),)
    return ()


def _jumps(problem: Problem, low: Array, high: Array) -> bool:
    """Whether the cost of the readings jumps upwards between two points."""
    cost = lambda x: problem.everyone.bcast(float(problem.likelihood.values(x[None])[0, 0]))
    below, above = cost(low), cost(high)
    for _ in range(BISECTIONS):
        if not JUMP < above - below < np.inf:
            return False
        between = cost(middle := (low + high) / 2)
        if between - below > above - between:
            high, above = middle, between
        else:
            low, below = middle, between
    return JUMP < above - below < np.inf
