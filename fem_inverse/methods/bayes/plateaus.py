"""Mass that lies far out in a tail, where the likelihood has levelled off.

A bound or a prior makes the mass of such a plateau finite, but it may still be most of the whole:
a low density over a thousand times the range. The plateau is no minimum of the cost, so fits from
the prior slide off it, and chains seldom climb it. So each tail is followed to its end.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from fem_inverse.optimize.held import walk
from fem_inverse.optimize.modes import searched_scalars
from fem_inverse.optimize.starts import quantiles, search_region
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Action, Array

from .existence import EXCLUDED_RISE, rises_like_a_gaussian
from .target import TargetDensity

NEAR = 12.0
"""Chains find what lies within so many standard deviations of the mode by themselves."""
STOPS = 6
"""The profile is computed at so many distances, from there to the end of the tail."""
PRIOR_TAIL = 1e-3
"""A tail without a bound ends where the prior has this much mass left."""
LEAST_MASS = 0.002
"""A plateau with less than this share of the mode's mass moves no end of a 95% interval much."""


class Plateau(NamedTuple):
    """The far part of a tail.

    Attributes:
        start, heaviest: The unknowns where it begins, and where it has the most mass.
        mass: That of the whole, over that of the mode.
    """

    start: Array
    heaviest: Array
    mass: float


def plateaus(problem: Problem, x: Array, covariance: Action) -> Iterator[Plateau]:
    """The tails of the scalars that hold mass far out. Collective.

    Args:
        x: The mode.
        covariance: That of the Laplace approximation there, applied to rows.
    """
    target, agreed = TargetDensity(problem), problem.everyone.bcast
    region, mode = search_region(problem, target.space, x), problem.at(x)
    names = [name for name in searched_scalars(problem) if name not in problem.noise_unknowns]
    scalars, least = region.part(*names), target.potentials(x[None])[0]
    may_have_mass = lambda point: agreed(point.value - mode.value < EXCLUDED_RISE)
    shares = np.outer([PRIOR_TAIL, 1 - PRIOR_TAIL], np.ones(scalars.size))
    by_prior = scalars.clip(quantiles(problem, scalars, shares))
    tails = np.where(np.isnan(by_prior), [scalars.lower, scalars.upper], by_prior).T
    for index, ends in zip(np.flatnonzero(region.ones(names)).tolist(), tails, strict=True):
        column = covariance(np.eye(1, len(x), index))[0]
        deviation = np.sqrt(column[index])
        for sign, end in zip((-1, 1), ends, strict=True):
            # Along this line the entry moves by one standard deviation, and the others follow it.
            line, reach = sign * column / deviation, sign * (end - x[index]) / deviation
            if not agreed(NEAR < reach < np.inf):
                continue
            with np.errstate(all="ignore"):
                if agreed(rises_like_a_gaussian(problem, region, mode, line, covariance)):
                    continue
                distances = np.geomspace(NEAR, reach, STOPS)
                points = walk(problem, region, mode.x, index, line, distances)
                stops = np.array([point.x for point in takewhile(may_have_mass, points)])
                if not len(stops):
                    continue
                widths = np.gradient(distances)[: len(stops)] / np.sqrt(2 * np.pi)
                masses = agreed(np.nan_to_num(widths * np.exp(least - target.potentials(stops))))
            # A tail whose mass falls from the start, as Student's does, is long but no plateau.
            if masses.sum() > LEAST_MASS and masses.argmax() > 0:
                yield Plateau(stops[0], stops[masses.argmax()], float(masses.sum()))
