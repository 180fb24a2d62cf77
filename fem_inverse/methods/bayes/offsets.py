"""How far the posterior mean of a quantity lies from its value at the mode, to second order.

A profile can be a parabola while the mass lies well to one side of it, for two reasons. The other
unknowns may have more room there: each direction that the data inform adds a term to the slope of
`log det H`, which is `tr(H⁻¹ dH)`. And the readings curve, so that on average over the posterior
they differ from those at the mode, and the quantity has to make up for that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.noise.whitening import whitening_of
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array
from fem_inverse.spectrum import Spectrum

from .centre import spent_readings
from .low_rank import LowRankGaussian

MOST_OFFSET = 0.4
"""An interval that is off by so many standard deviations still holds 93% of the mass."""
STEP, CURVED_STEP = 1e-3, 0.03
"""The steps of the first and the second differences, in standard deviations."""
FIRST_VECTORS, SUSPICIOUS = 8, 0.15
"""About so many eigenvectors stand in for all at first. All are taken if they show this offset."""
DRAWS, ROUNDS, ERRORS = 6, 8, 3.0
"""The curvature is averaged over rounds of so many draws, until the offset is so many standard
errors from its limit."""

Remainder = Callable[[Array], Array]


def doubts_about_offsets(
    gaussian: LowRankGaussian,
    problem: Problem,
    spectrum: Spectrum,
    lines: Mapping[str, Array],
    source: str,
    remainder: Remainder = lambda x: np.zeros(()),
) -> tuple[Doubt, ...]:
    """The doubt that the posterior of some quantity lies to one side of the mode. Collective.

    Args:
        lines: By the quantity's name, its column of the covariance over its standard deviation.
        remainder: What the quantities at a point exceed their linearisation by, in deviations.
    """
    if not lines or problem.observations.keys() != problem.noise.keys():
        return ()
    rows, offsets, terms = np.array(list(lines.values())), np.zeros(len(lines)), []
    with suppress(SolveError), np.errstate(all="ignore"):
        by_room = _by_room(problem, gaussian.mean, spectrum, rows)
        for more in _by_curvature(gaussian, problem, rows, remainder):
            terms += problem.everyone.bcast(more)
            offsets = by_room + np.mean(terms, axis=0)
            errors = ERRORS * np.std(terms, axis=0, ddof=1) / np.sqrt(len(terms))
            if not (abs(abs(offsets) - MOST_OFFSET) < errors).any():
                break
    name, offset = max(zip(lines, np.nan_to_num(offsets), strict=True), key=lambda p: abs(p[1]))
    message = (
        f"the posterior of {name} lies perhaps {abs(offset):.2g} standard deviations "
        f"{'above' if offset > 0 else 'below'} the fit, as the model is not linear. Use sample"
    )
    return (Doubt("shape", message, source),) if abs(offset) > MOST_OFFSET else ()


def _by_room(problem: Problem, x: Array, spectrum: Spectrum, lines: Array) -> Array:
    """Minus half the slope of `log det H` along each line."""
    sparse, offsets = max(len(spectrum.values) // FIRST_VECTORS, 1), np.zeros(len(lines))

    def trace(x: Array, stride: int) -> float:
        rows = slice(stride // 2, None, stride)
        some = replace(spectrum, values=spectrum.values[rows], vectors=spectrum.vectors[rows])
        return stride * sum(spent_readings(problem, x, some).values())

    at_the_mode = cache(lambda stride: trace(x, stride))
    for number, line in enumerate(lines):
        for stride in dict.fromkeys([sparse, 1]):
            fall = at_the_mode(stride) - trace(problem.space.clip(x + STEP * line), stride)
            offsets[number] = problem.everyone.bcast(fall / STEP / 2)
            if not abs(offsets[number]) > SUSPICIOUS:
                break
    return offsets


def _by_curvature(
    gaussian: LowRankGaussian, problem: Problem, lines: Array, remainder: Remainder
) -> Iterator[list[Array]]:
    """In rounds, the offsets that the terms of second order give for some draws."""
    x, forward, rng = gaussian.mean, problem.forward, np.random.default_rng(0)
    linear = forward.at(x)
    whitening = whitening_of(forward.codomain, problem.noise_at(x), linear.value)
    patterns = whitening.push(linear.tangent(lines))
    for _ in range(ROUNDS):
        points = problem.space.clip(x + CURVED_STEP * gaussian.deviations(rng, DRAWS))
        rests = np.array([forward.at(p).value for p in points]) - linear.value
        pulls = forward.codomain.pair(whitening.push(rests - linear.tangent(points - x)), patterns)
        yield [
            (remainder(p) - pull) / CURVED_STEP**2 for p, pull in zip(points, pulls, strict=True)
        ]
