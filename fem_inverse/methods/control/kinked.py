"""A problem at a point where its model may have kinks: slopes, and measures of stationarity."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map
from fem_inverse.optimize.active_set import free_gradient
from fem_inverse.optimize.all_at_once import AllAtOnce, KKTPoint
from fem_inverse.problem.objective import Point
from fem_inverse.problem.observations import WholeField
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array, allsum

ROUNDING = 1e-9
"""The relative accuracy of a solve. A state this near to a kink is on it, and an iteration whose
changes are this small has settled."""

PROBE_STEP = 1e-7
"""A probe finds the side of each kink to which a change leads. It moves by this share of the
values: far above rounding, and too little to reach a kink that the point is not on."""


class Slope(NamedTuple):
    """A one-sided derivative: of the cost, and of the state, as a Function."""

    cost: float
    state: Any


@stored("Stationarity")
class Stationarity(NamedTuple):
    """How far a control is from stationarity. The first three are relative, and zero at best.

    Attributes:
        B: The steepest descent that a search over feasible directions found.
        C: The gradient where no bound holds it, with slopes from Clarke's subdifferential.
        strong: The larger of C and the violation of the sign condition on the kinks.
        band: How near to zero a switching function had to be to count as on its kink.
        kink_measure: The measure of the set where the state is on a kink.
        active_measure: That of the set where the control is at a bound.
        overlap_measure: That of their intersection. The constraint qualification asks for zero.
    """

    B: float
    C: float
    strong: float
    band: float
    kink_measure: float
    active_measure: float
    overlap_measure: float


class Kinked:
    """A problem with one steady model that has kinks, centred on one point. Collective.

    Attributes:
        size: The typical size of the switching functions at the point.
    """

    def __init__(self, problem: Problem) -> None:
        if len(problem.models) > 1 or problem.ensemble is not None:
            raise ValueError("The nonsmooth methods take a problem with one model and no ensemble.")
        self.kinks = problem.model().kinks()
        if self.kinks is None:
            raise ValueError(
                "The model has no kinks: no ReLU, max_value or min_value of the state or the "
                "unknowns in a cell integral. Use sqp, and problem.at(x).gradient."
            )
        self.problem, self.space = problem, problem.space
        self.states = problem.observe(WholeField())

    def center(self, x: Array) -> None:
        self.x, self.state = x, self.states.at(x).value
        self.size = self.kinks.center(self.state, self.problem.entries(x))

    def _with(self, model: Any) -> Problem:
        (name,) = self.problem.models
        return self.problem.replace(model={name: model} if name else model)

    @cached_property
    def smoothed(self) -> Problem:
        """The auxiliary problem, in the unknown `x + h`."""
        return self._with(self.kinks.smoothed)

    @cached_property
    def smoothed_states(self) -> Map:
        return self.smoothed.observe(WholeField())

    @cached_property
    def _linearized(self) -> AllAtOnce:
        return AllAtOnce(self._with(self.kinks.linearized).cost, self.problem.everyone)

    def _largest(self, entries: Array) -> float:
        return self.problem.comm.allreduce(np.abs(entries).max(initial=0.0), MPI.MAX)

    def selection(self, state: Array, x: Array, band: float, width: float | None) -> KKTPoint:
        """The point, with the slopes that a probe chooses for the kinks within `band`."""
        self.kinks.choose(state, self.problem.entries(x), band, width)
        return self._linearized.at(self.x, self.state)

    def _towards(self, change: Array, h: Array, band: float) -> KKTPoint:
        """The point with the slopes on that side of each kink to which these changes lead."""
        sizes = [map(self._largest, pair) for pair in ((self.state, change), (self.x, h))]
        t = PROBE_STEP * min(((size or 1.0) / reach for size, reach in sizes if reach), default=1.0)
        return self.selection(self.state + t * change, self.x + t * h, band, None)

    def follow(self, h: Array, band: float) -> tuple[KKTPoint, Array]:
        """The state's one-sided derivative along `h`, and the point with the slopes that it meets.

        It solves a piecewise linear equation, by Newton's method on the choice of sides.
        """
        change = 0 * self.state
        for _ in range(50):
            point, before = self._towards(change, h, band), change
            change = point.state_step(h)
            if self._largest(change - before) <= ROUNDING * self._largest(change):
                return point, change
        raise SolveError(
            "The directional derivative was not found: the sides of the kinks do not settle. The "
            "linearised equation may have no unique solution, as the network falls too steeply."
        )

    def descent(self, point: Point) -> Array:
        """The feasible direction of steepest descent for a point's gradient."""
        return -self.space.riesz(free_gradient(point))

    def steepest(self, starts: list[KKTPoint], band: float) -> float:
        """The least slope of the cost that a search from these gradients finds."""
        least = 0.0
        for point in starts:
            for _ in range(3):
                h = self.descent(point)
                if not (length := self.space.norm(h)):
                    break
                point, _ = self.follow(h / length, band)
                least = min(least, self.space.pair(point.gradient, h) / length)
        return least

    def stationarity(self, probe: tuple[Array, Array], width: float, scale: float) -> Stationarity:
        """The measures, with the slopes of the rounded kinks at `probe`, a state and its x."""
        band, comm = 4 * width, self.problem.comm
        clarke = self.selection(*probe, band, width)
        load, starts, wrong = self.kinks.reaction(clarke.multipliers), [clarke], 0.0
        for side in (1.0, -1.0):
            starts.append(self._towards(side + 0 * self.state, 0 * self.x, band))
            gain = side * (self.kinks.reaction(clarke.multipliers) - load)
            wrong += float(allsum(comm, np.sum(np.minimum(gain, 0) ** 2)))
        sign = wrong and float(np.sqrt(wrong / max(float(allsum(comm, load @ load)), wrong)))
        B = abs(self.steepest(starts, band)) / scale
        C = self.space.dual_norm(free_gradient(clarke)) / scale
        inside = (self.space.lower < self.x) & (self.x < self.space.upper)
        active = self.space.split(np.where(inside, 0.0, 1.0))
        measures = self.kinks.measure(band), *self.kinks.overlap(band, active)
        return Stationarity(float(B), C, max(C, sign), band, *measures)


def directional_derivative(
    problem: Problem, x: Mapping[str, Any] | Array | None, direction: Mapping[str, Any] | Array
) -> Slope:
    """The one-sided derivative of the cost and of the state of a model with kinks. Collective.

    Args:
        x, direction: Values by name, or flat vectors.
    """
    kinked = Kinked(problem)
    named = isinstance(direction, Mapping)
    h = problem.direction(**direction) if named else problem.vector(direction)  # type: ignore[arg-type]
    kinked.center(problem.vector(x))
    point, change = kinked.follow(h, ROUNDING * kinked.size)
    return Slope(float(problem.space.pair(point.gradient, h)), kinked.kinks.function(change))
