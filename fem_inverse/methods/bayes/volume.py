"""Mass that lies to one side of the mode, because the other unknowns have more room there.

The marginal potential of a quantity is its profile plus half the logarithm of the determinant of
the others' Hessian. A field adds a term for each direction that the data inform, and their sum can
move a scalar by several standard deviations though its profile is a parabola. The slope of that
logarithm is `tr(H⁻¹ dH)`, which the eigenvectors of the Laplace approximation give.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache

from fem_inverse.errors import SolveError
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array
from fem_inverse.spectrum import Spectrum

from .centre import spent_readings

STEP = 1e-3
"""The step of the difference, in standard deviations."""
MOST_OFFSET = 0.4
"""An interval that is off by so many standard deviations still holds 93% of the mass."""
FIRST_VECTORS, SUSPICIOUS = 8, 0.15
"""About so many eigenvectors stand in for all at first. All are taken if they show this offset."""


def doubts_about_volume(
    problem: Problem, x: Array, spectrum: Spectrum, lines: Mapping[str, Array], source: str
) -> tuple[Doubt, ...]:
    """The doubt that the posterior of some quantity lies to one side of the mode. Collective.

    Args:
        lines: By the quantity's name, its column of the covariance over its standard deviation.
    """
    agreed, sparse = problem.everyone.bcast, max(len(spectrum.values) // FIRST_VECTORS, 1)

    def trace(x: Array, stride: int) -> float:
        rows = slice(stride // 2, None, stride)
        some = replace(spectrum, values=spectrum.values[rows], vectors=spectrum.vectors[rows])
        return stride * sum(spent_readings(problem, x, some).values())

    at_the_mode = cache(lambda stride: trace(x, stride))
    for name, line in lines.items():
        moved, offset = problem.space.clip(x + STEP * line), 0.0
        with suppress(SolveError):
            for stride in dict.fromkeys([sparse, 1]):
                offset = agreed((at_the_mode(stride) - trace(moved, stride)) / STEP / 2)
                if not abs(offset) > SUSPICIOUS:
                    break
        if abs(offset) > MOST_OFFSET:
            message = (
                f"the posterior of {name} lies perhaps {abs(offset):.2g} standard deviations "
                f"{'above' if offset > 0 else 'below'} the fit, as the other unknowns have more "
                "room there. Use sample"
            )
            return (Doubt("shape", message, source),)
    return ()
