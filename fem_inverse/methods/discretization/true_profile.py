"""The profile of a scalar as it would be without the discretisation error, at single values.

An end is widened by a step that the error at the fit suggests. But the error may act on another
scale than the unknown has. In a layer that the mesh misses it adds a resistance, so that a
conductance which seems to be limited may really be infinite. Only the cost at the widened end
shows whether the data rule that end out.
"""

from functools import cached_property

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.descent import find_mode
from fem_inverse.optimize.held import fit_the_others
from fem_inverse.optimize.parabola import RISE
from fem_inverse.optimize.starts import search_region
from fem_inverse.problem.objective import is_few
from fem_inverse.spaces import Array

from .correction import without_error
from .shift import Shift

LEAST_ERROR = 0.3
"""An error at the fit of under this share of the noise has too little to add to the cost."""


class TrueProfile:
    """The least corrected cost with one scalar held, for a problem with a few. Collective."""

    def __init__(self, shift: Shift) -> None:
        self.shift, self.problem = shift, shift.problem.exact
        self.region = search_region(self.problem, self.problem.space, shift.x)
        self.centre = shift.x + shift.step

    def matters(self, entry: int | None) -> bool:
        """Whether this entry has such a profile, and it may differ from the discrete one."""
        problem, shift = self.problem, self.shift
        if entry is None or shift.doubts or not is_few(problem.space):
            return False
        is_plain = problem.observations.keys() == problem.data.keys()
        is_large = problem.everyone.bcast(sum(shift.sources.values()) > LEAST_ERROR)
        return is_plain and is_large and not problem.space.ones(problem.noise_unknowns)[entry]

    @cached_property
    def _least(self) -> Array:
        costs = without_error(self.problem, self.centre)
        return np.array([find_mode(cost, self.centre).value for cost in costs])

    @np.errstate(all="ignore")
    def root(self, x: Array, entry: int, value: float) -> float:
        """The root of twice the rise at a value; infinite beyond a bound, or without a solution.

        It is the lower of those with and without the extrapolation of the error.

        Args:
            x: The point of the discrete profile from which that value was widened.
        """
        x, agreed = self.region.clip(x + self.shift.step), self.problem.everyone.bcast
        x[entry] = value
        if not agreed(self.region.lower[entry] < value < self.region.upper[entry]):
            return np.inf
        try:
            for _ in range(2):  # The error changes as the others are fitted, and is found again.
                costs = without_error(self.problem, x)
                points = [fit_the_others(cost, self.region, x, entry) for cost in costs]
                rise, x = agreed(min([p.value for p in points] - self._least)), points[0].x
                if rise > 2 * RISE:
                    break
        except SolveError:
            return np.inf
        return float(np.sqrt(2 * max(rise, 0.0)))

    @np.errstate(all="ignore")
    def discrete_root(self, x: Array, entry: int) -> float:
        """The same for the model as it is, at the value that the entry has in `x`."""
        point = fit_the_others(self.problem, self.region, self.region.clip(x), entry)
        rise = point.value - self.problem.at(self.shift.x).value
        return float(self.problem.everyone.bcast(np.sqrt(2 * max(rise, 0.0))))
