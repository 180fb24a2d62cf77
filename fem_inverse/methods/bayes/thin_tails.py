"""Tails that the chains have seen too seldom, as the far end of a thin and curved ridge.

Such chains can agree with each other and look mixed. The marginal density of a scalar can be had
without them: fit the others, and integrate them out by Laplace's method. See Tierney and Kadane,
"Accurate approximations for posterior moments and marginal densities", JASA 81, 1986.
"""

from contextlib import suppress

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.held import fit_the_others
from fem_inverse.optimize.starts import search_region
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import entry_labels
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Space

from .dense import DenseGaussian, GatheredVectors
from .target import TargetDensity

SLOW = 0.04
"""The check is for chains with fewer effective samples than this for each step, which is half of
what a random walk has for a Gaussian. Faster chains are more accurate than Laplace's method."""
MOST_SCALARS = 8
"""The check takes a dozen short fits for each scalar, and is made for up to so many."""
TAIL, ERRORS = 0.025, 4.0
"""Beyond an end of the 95% interval, the mass may exceed this by so many Monte Carlo errors."""
STRIDE, STRIDES, FADED = 0.5, 12, 0.005
"""A tail is followed in so many steps of this many standard deviations, or until its density is
this share of that at the median."""


def doubts_about_tails(problem: Problem, draws: Array, ess: float) -> tuple[Doubt, ...]:
    """The doubt if much more mass lies beyond an end of some interval than draws do. Collective."""
    if not (problem.space.replicated and 2 <= problem.space.size <= MOST_SCALARS):
        return ()
    target, agreed = TargetDensity(problem), problem.everyone.bcast
    region = search_region(problem, target.space, draws[0])
    allowed = TAIL + ERRORS * np.sqrt(TAIL / np.clip(ess, 1, 400))
    for index, label in enumerate(entry_labels(problem.parameters)):
        ordered = draws[np.argsort(draws[:, index])]
        at = lambda share, rows=ordered: rows[int(share * (len(rows) - 1))]
        if not (width := at(0.6)[index] - at(0.4)[index]) > 0:
            continue
        with np.errstate(all="ignore"), suppress(SolveError):
            # The draws are many at the median, so they give the density its scale there.
            scale = np.log(0.2 / width) - _marginal(target, region, at(0.5), index)[1]
            stride = STRIDE * draws[:, index].std()
            for end, step in ((at(TAIL), -stride), (at(1 - TAIL), stride)):
                mass = agreed(_mass_beyond(target, region, end, index, step, scale, width))
                if mass > allowed:
                    message = (
                        f"perhaps {mass:.0%} of the mass lies beyond an end of the 95% interval "
                        f"of {label}, where the chains have seldom been. Raise ess, or choose "
                        "unknowns in which the ridge is straight"
                    )
                    return (Doubt("tail", message, "sample"),)
    return ()


def _mass_beyond(
    target: TargetDensity,
    region: Space,
    x: Array,
    index: int,
    step: float,
    scale: float,
    width: float,
) -> float:
    places: list[float] = []
    densities, move = [], step * np.eye(1, len(x), index)[0]
    for _ in range(STRIDES):
        last, (x, level) = x, _marginal(target, region, x + move * bool(places), index)
        move = x - last if places else move
        places.append(x[index])
        densities.append(np.nan_to_num(np.exp(scale + level)))
        if target.problem.everyone.bcast(densities[-1] < FADED * 0.2 / width or not move[index]):
            break
    return abs(float(np.trapezoid(densities, places)))


def _marginal(target: TargetDensity, region: Space, x: Array, index: int) -> tuple[Array, float]:
    """The best point with one entry as in `x`, and the logarithm of that entry's density there."""
    x = fit_the_others(target, region, region.clip(x), index).x
    point = target.at(x)
    factor = DenseGaussian(GatheredVectors(target.space), point).factor
    # The volume of the others, with that entry held, is the whole volume over its deviation.
    volume = np.linalg.slogdet(factor)[1] - np.log(np.linalg.norm(factor[:, index]))
    return x, float(volume - point.value)
