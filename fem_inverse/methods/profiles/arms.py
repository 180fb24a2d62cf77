"""Where to look for another arm of a valley, beside the end of a profile.

An arm need not have a minimum of its own, and so no search for minima finds it. Yet with the
quantity held, it may be lower than the arm that the profile has followed.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.modes import WELL_COVERED, Mode
from fem_inverse.problem.objective import Point, is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Indices

REACH = 2.0
"""A start has one unknown at so many standard deviations from the fit, about its interval's end."""
SHRINK = 0.3
"""A start leads back to the end if one step leaves less than this share of their distance."""


class Arms(NamedTuple):
    """The fit's parabola, and the entries of `x` that are unknowns of the model."""

    problem: Problem
    mode: Mode
    entries: Indices

    @classmethod
    def of(cls, fit: Fit) -> Self | None:
        """None if the unknowns are too many to be tried in turn. Collective."""
        problem = fit.problem
        entries = np.flatnonzero(1 - problem.space.ones(problem.noise_unknowns))
        if not (is_few(problem.space) and 1 < len(entries) <= WELL_COVERED):
            return None
        try:
            return cls(problem, Mode.at(problem.at(fit.x)), entries)
        except SolveError:
            return None

    def starts(self, x: Array, held: int | None, normal: Array) -> Iterator[Array]:
        """Points beside the end `x` from which a fit may not lead back to it. Collective.

        Args:
            held, normal: The quantity's place in `x` if it has one, and its gradient there.
        """
        mode, problem, spread = self.mode, self.problem, self.mode.covariance
        if held is not None:  # The other unknowns follow the one that is moved, but for this one.
            spread = spread - np.outer(spread[held], spread[held]) / spread[held, held]
        for entry in self.entries[self.entries != held] if not mode.level else ():
            for reach in REACH * np.sqrt(mode.covariance[entry, entry]) * np.array([-1, 1]):
                move = (mode.x[entry] + reach - x[entry]) * spread[entry] / spread[entry, entry]
                start, is_plain = problem.space.agreed(problem.space.clip(x + move)), True
                with suppress(SolveError):
                    point = problem.at(start)
                    is_plain = mode.describes(point) or self._leads_back(point, x, normal)
                if not problem.everyone.bcast(is_plain):
                    yield start

    def _leads_back(self, point: Point, x: Array, normal: Array) -> bool:
        """Whether one Gauss-Newton step, with the quantity held, goes most of the way to `x`."""
        own, offset = Mode.at(point), point.x - x
        miss, column = offset - own.covariance @ own.gradient, own.covariance @ normal
        miss -= column * (normal @ miss) / (normal @ column)
        deviations = np.sqrt(self.mode.covariance.diagonal())
        left, whole = abs(miss / deviations).max(), abs(offset / deviations).max()
        return bool(not own.level and left < SHRINK * whole)
