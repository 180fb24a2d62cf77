"""Whether a posterior exists: its density must have a finite integral.

A Gaussian or a SciPy distribution as the prior ensures that. For a Scalar without one the cost
must, by making the density fall faster than 1/distance wherever no bound ends the range. Many
likelihoods level off instead: once a resistance is huge, the readings no longer change. All the
mass is then on that plateau, however low it lies. Neither the curvature at the mode nor a chain of
finite length shows this, so each open tail is followed along the profile of the cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.held import gain_beside, step_beside, walk
from fem_inverse.problem.objective import Point, is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Action, Array, Space

from .centre import unknown_levels
from .target import TargetDensity

EXCLUDED_RISE = 50.0
"""A tail counts as closed once the cost has risen by this much. A plateau that high has no mass
unless it extends over twenty orders of magnitude, so any bound would give the same posterior."""
PROBED_RISE = 64.0
"""The first probe goes where a linear model's cost would have risen by this much. If the true rise
is within 20% of the prediction, it exceeds `EXCLUDED_RISE`, and the tail needs no fits."""
REACHABLE_RISE = 20.0
"""Chains might cross a rise below this and never return. They would need e²⁰ steps for more."""
INTEGRABLE_SLOPE = 1.1
"""The cost must grow faster than 1 × log(distance). The margin covers the error of the fits."""
FLAT = 0.1
"""Three stops whose costs differ by less are on a plateau. Further out, rounding could hide it."""
RUNAWAY = 100.0
"""A chain whose logarithm is this far above the mode is held by nothing but overflow."""
SCAN = 2 * 1.2 ** np.arange(80)
"""The distances, in standard deviations, at which to look for a period. Steps of 20% pass over none
of the first few valleys of a periodic cost."""
VALLEYS = 4
"""So many valleys are tried as the end of a period, which may hold several, as that of sin does."""
SAME_COST = 0.5
"""A valley is a copy of the mode's if their costs differ by less than this."""


@dataclass(frozen=True)
class OpenTail:
    """A direction in which a Scalar's posterior has infinite mass.

    Attributes:
        sign: 1 for the upper tail, and -1 for the lower.
        rise: The largest rise of the cost above the mode that was seen along it.
    """

    name: str
    sign: int
    rise: float

    @property
    def message(self) -> str:
        way, bound = ("grows", "an upper") if self.sign > 0 else ("falls", "a lower")
        return (
            f"there is no posterior: as {self.name!r} {way} without limit, the cost levels off "
            f"{round(self.rise, 2):.3g} above its least, which leaves infinite mass there. Give "
            f"it a prior, or {bound} bound"
        )


def find_open_tail(problem: Problem, x: Array, covariance: Action) -> OpenTail | None:
    """The first tail that the data leave open, or None if the posterior exists. Collective.

    Args:
        x: The mode.
        covariance: That of the Laplace approximation there, applied to rows.
    """
    support, mode = TargetDensity(problem).space, None
    for name, index, sign in _unbounded_directions(problem, support):
        mode = mode or problem.at(x)
        column = covariance(1.0 * (np.arange(support.size) == index)[None])[0]
        # Along this line the entry moves by one standard deviation, and the others follow it.
        line = sign * column / np.sqrt(column[index])
        with np.errstate(all="ignore"):
            if not rises_like_a_gaussian(problem, support, mode, line, covariance):
                rise = _plateau(problem, support, mode, line, name, index)
                if rise is not None:
                    return OpenTail(name, sign, rise)
    return None


def check_existence(problem: Problem, x: Array, covariance: Action) -> tuple[Doubt, ...]:
    """For chains: refuse an open tail that they would reach, and doubt one that they would not."""
    tail = find_open_tail(problem, x, covariance)
    if tail and tail.rise < REACHABLE_RISE:
        raise ValueError(f"Sampling is refused, because {tail.message}.")
    message = tail.message if tail else _periodicity(problem, x, covariance)
    return (Doubt("improper", message, "sample"),) if message else ()


def _periodicity(problem: Problem, x: Array, covariance: Action) -> str | None:
    """Words for an unbounded Scalar in which the cost repeats itself, as in a phase, if any."""
    support = TargetDensity(problem).space
    tails = {index: (name, sign) for name, index, sign in _unbounded_directions(problem, support)}
    for index, (name, sign) in tails.items():
        if problem.parameters[name].log:
            continue
        unit = 1.0 * (np.arange(support.size) == index)
        std = np.sqrt(covariance(unit[None])[0, index])

        def cost(distance: float, way: Array = sign * std * unit) -> float:
            return float(problem.cost.values((x + distance * way)[None])[0, 0])

        with np.errstate(all="ignore"):
            period = _period(cost)
        if period is not None:
            return (
                f"there is no posterior: the cost repeats itself as {name!r} changes by "
                f"{period * std:.4g}, and the chains see one of endless copies. Give it bounds"
            )
    return None


def _period(cost: Callable[[float], float]) -> float | None:
    """The distance at whose multiples a cost comes back to its value at zero, if it does."""
    from scipy.optimize import minimize_scalar

    least, costs, valleys = cost(0.0), [], 0
    if not cost(SCAN[-1]) - least < SCAN[-1] ** 2 / 20:  # It goes on rising like a parabola.
        return None
    for i, distance in enumerate(SCAN):
        costs.append(cost(distance))
        if not np.isfinite(costs[-1]) or valleys == VALLEYS:
            break
        if i >= 2 and costs[-2] < min(costs[-3], costs[-1]):
            valleys += 1
            found = minimize_scalar(cost, bounds=(SCAN[i - 2], distance), options={"xatol": 0.01})
            if all(abs(cost(n * found.x) - least) < SAME_COST for n in (1, 2, 3)):
                return float(found.x)
    return None


def refuse_runaway(problem: Problem, mode: Array, points: Array) -> None:
    """Stop chains that have left for infinity.

    The profile can miss a tail whose mass comes from the widening of the other unknowns, as that
    of a noise level does when there are hardly more readings than unknowns.
    """
    for name, parameter in problem.parameters.items():
        part = problem.space.slices[name]
        far = (points[..., part] > mode[part] + RUNAWAY) & np.isinf(parameter.block.upper)
        if parameter.log and problem.space.any(far) and not _has_proper_prior(problem, name):
            raise ValueError(
                f"There is no posterior: the data do not rule out a huge {name!r}, and "
                "nothing else does. Give it a prior, or an upper bound."
            )


def _has_proper_prior(problem: Problem, name: str) -> bool:
    law = problem.distribution(name)
    return law.prior is not None and (law.prior.quadratic or law.marginal is not None)


def _unbounded_directions(problem: Problem, support: Space) -> Iterator[tuple[str, int, int]]:
    """The name, place and sign of each tail that neither a prior nor a bound closes."""
    levels = unknown_levels(problem)  # their cost always grows, as n log σ
    for name in support.scalars:
        if name in levels or _has_proper_prior(problem, name):
            continue
        for index in range(support.size)[support.slices[name]]:
            if np.isinf(support.upper[index]):
                yield name, index, 1
            # The lower tail of a logarithm is a finite range of the natural value.
            if np.isinf(support.lower[index]) and not problem.parameters[name].log:
                yield name, index, -1


def rises_like_a_gaussian(
    problem: Problem, support: Space, mode: Point, line: Array, covariance: Action
) -> bool:
    """Whether one gradient far out on the line shows that the tail is closed."""
    rise = PROBED_RISE
    # With σ estimated from n readings, a rise r at the fitted σ is only (n/2) log(1 + 2r/n).
    for count in unknown_levels(problem).values():
        rise = max(rise, count / 2 * np.expm1(2 * PROBED_RISE / count))
    try:
        far = problem.at(support.clip(mode.x + np.sqrt(2 * rise) * line))
        if not abs((found := far.value - mode.value) / rise - 1) < 0.2:
            return False
        # The line may have left a valley that levels off, and rise by as much by chance.
        gradient = far.gradient * (1 - support.ones(problem.noise_unknowns))
        if gain_beside(support, gradient, line, covariance) < (spare := found - 0.8 * rise):
            return True
        # Precise readings of a field make that estimate far too high, and a fit is dear.
        step = None if is_few(support) else step_beside(far, gradient, line, covariance)
        return step is not None and -support.pair(gradient, step) / 2 < spare
    except SolveError:
        return False


def _plateau(
    problem: Problem, support: Space, mode: Point, line: Array, name: str, index: int
) -> float | None:
    """The height at which the profile of one entry levels off, or None if it does not."""
    std = abs(line[index])
    # At the first stop, twelve deviations out, a cost that is nearly Gaussian is already high.
    if problem.parameters[name].log:  # the last stop is at a factor of e¹⁶, about 10⁷
        log_distances = np.geomspace(min(12 * std, 1.0), 16.0, 5)
        multiples = log_distances / std
    else:
        multiples = 12.0 * np.array([1, 4, 64, 2**14, 2**28])
        log_distances = np.log(multiples)
    rises = []
    for point in walk(problem, support, mode.x, index, line, multiples):
        rises.append(point.value - mode.value)
        if rises[-1] > EXCLUDED_RISE:
            return None
        if len(rises) >= 3 and np.ptp(rises[-3:]) < FLAT:
            break
    slopes = np.diff(rises) / np.diff(log_distances[: len(rises)])
    return max(0.0, *rises) if len(slopes) and slopes[-1] < INTEGRABLE_SLOPE else None
