"""The stopping rule of every descent. It compares quantities of one kind, so it has no units."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fem_inverse.runtime.arguments import check_between
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array

from .scaling import EPSILON, NOISE

GivesUp = Callable[[Array, float], bool]


class Distance(NamedTuple):
    """How far an iterate is from the optimum, as judged by the step that would come next.

    Attributes:
        gain: What the step would take off the cost, which is half the squared Newton decrement.
        change: What it would change in the unknowns, relative to their values.
        state: The relative error in the state equation, or in any other equation that must hold.
        bounds: How far the iterate lies outside its bounds, relative to its size.
    """

    gain: float
    change: float = 1.0
    state: float = 0.0
    bounds: float = 0.0

    def within(self, cost: float, gain: float, change: float, error: float) -> bool:
        """Whether the constraints hold to `error`, and the relative gain or change is small."""
        small = abs(self.gain) <= gain * cost or self.change <= change
        return small and max(self.state, self.bounds) <= error

    def is_rounding(self, cost: float) -> bool:
        """Whether floating-point numbers cannot resolve the step, so that it is not worth a try."""
        return self.within(cost, EPSILON / 40, 4 * EPSILON, 4 * EPSILON)

    def is_noise(self, cost: float) -> bool:
        """Whether the error of the model's solves can explain that the step has failed."""
        return self.within(cost, NOISE, NOISE, NOISE)


@stored("KKTResidual")
class KKTResidual(NamedTuple):
    """The relative residuals of the KKT conditions. The adjoint equation always holds.

    Attributes:
        state: Newton's correction to the state, relative to the state.
        stationarity: The relative Newton decrement in the unknowns that no bound holds.
        bounds: How far the control lies outside its bounds, relative to the control.
    """

    state: float
    stationarity: float
    bounds: float

    @property
    def total(self) -> float:
        return math.hypot(*self)


@dataclass(frozen=True)
class Stopping:
    """A descent has converged once its KKT residual is at most `tolerance`.

    Attributes:
        allowed_gain: For a log-likelihood, which has no units, the error that is allowed in the
            least cost. It takes the place of the relative test of the Newton decrement.
        gives_up: Says whether to end at an iterate, given its unknowns and its step's fraction.
    """

    tolerance: float
    max_iterations: int
    allowed_gain: float | None = None
    gives_up: GivesUp | None = None

    def __post_init__(self) -> None:
        check_between("tolerance", self.tolerance, 0, 1)
        if self.max_iterations < 0:
            raise ValueError(f"max_iterations must not be negative, but is {self.max_iterations}.")

    def residual(self, distance: Distance, largest_gain: float, cost: float) -> KKTResidual:
        """The residuals of an iterate, given the largest gain so far and the size of the cost.

        The Newton decrement must have fallen by the tolerance. A start far off makes that easy, so
        the next step must also be negligible in itself: it gains less than `tolerance**1.5` of the
        cost or, as where the least cost is zero, changes no unknown by more than the tolerance.
        """
        gain = abs(distance.gain)
        if self.allowed_gain is not None:
            stationarity = self.tolerance * gain / self.allowed_gain
        else:
            fallen = math.sqrt(gain / max(largest_gain, cost))
            stationarity = max(fallen, min((min(gain, cost) / cost) ** (2 / 3), distance.change))
        return KKTResidual(float(distance.state), min(float(stationarity), 1.0), distance.bounds)
