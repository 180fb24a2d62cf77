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
from fem_inverse.optimize.parabola import fit_the_others
from fem_inverse.optimize.starts import search_region
from fem_inverse.problem.objective import Objective, is_few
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
    def _least(self) -> float:
        return find_mode(without_error(self.problem, self.centre), self.centre).value

    def root(self, x: Array, entry: int, value: float) -> float:
        """The root of twice the rise at a value; infinite beyond a bound, or if it is not known.

        Args:
            x: The point of the discrete profile from which that value was widened.
        """
        x = self.region.clip(x + self.shift.step)
        x[entry] = value
        is_inside = self.region.lower[entry] < value < self.region.upper[entry]
        if not self.problem.everyone.bcast(is_inside):
            return np.inf
        try:
            return self._root(without_error(self.problem, x), x, entry, self._least)
        except SolveError:
            return np.inf

    def discrete_root(self, x: Array, entry: int) -> float:
        """The same for the model as it is, at the value that the entry has in `x`."""
        least = self.problem.at(self.shift.x).value
        return self._root(self.problem, self.region.clip(x), entry, least)

    def _root(self, objective: Objective, x: Array, entry: int, least: float) -> float:
        with np.errstate(all="ignore"):
            rise = fit_the_others(objective, self.region, x, entry).value - least
        return float(self.problem.everyone.bcast(np.sqrt(2 * max(rise, 0.0))))
