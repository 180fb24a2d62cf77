"""How far the ends of an interval move since the discretisation misstates the slopes of the model.

The shift rests on the error at the estimates. But a fitted field is far smoother than the others
that the data allow, and a coarse mesh may miss much of the response to those. So the slopes are
compared with those of a richer model. See J. Kaipio and E. Somersalo, "Statistical inverse
problems: discretization, model reduction and inverse crimes", Journal of Computational and Applied
Mathematics 198 (2007).
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Linearization
from fem_inverse.problem.objective import Point
from fem_inverse.spaces import Action, Array, Readings

from .correction import Correction, corrected
from .predictions import ROUNDING, Predictor
from .widening import MARGIN

REACH = 2 * MARGIN
"""An end moves by this multiple of what a standard deviation grows by: twice for a 95% interval,
with the margin for what the richer model does not show."""
DRAWS = 16
"""So many samples give the size of a prediction's error over the posterior to about a fifth."""
SLIGHT, MOST_COMPARED = 0.05, 512
"""A prediction is compared in full if that error exceeds this share of its deviation. That is done
for so many of the worst, and the others are judged by them."""
UNAVAILABLE = NotImplementedError, MemoryError, SolveError


class Scatter(NamedTuple):
    """What a posterior offers to show cheaply which of its intervals the mesh may misstate.

    Attributes:
        states: Gives up to so many rows of samples.
        covariance: Applies it to rows of dual vectors. By default it is that of Gauss-Newton.
    """

    states: Callable[[int], Array]
    covariance: Action | None = None


def added_reach(
    predictor: Predictor,
    estimates: tuple[Array, Array, Readings],
    deviations: Array,
    scatter: Scatter | None,
) -> Array:
    """How much further the ends of each prediction's 95% interval may lie. Collective.

    Args:
        estimates: The estimates, their shift, and the corrections of the readings.
    """
    # One degree more is the last resort, since a slope in the middle of a cell is the same with it.
    for degrees in (2, 1):
        with suppress(*UNAVAILABLE):  # The shift has a caveat for that.
            comparison = Comparison(predictor, *estimates, scatter and scatter.covariance, degrees)
            if scatter is None:
                reach = comparison.reach(np.eye(len(deviations)), deviations)
            else:
                reach = _screened(comparison, deviations, comparison.errors(scatter.states(DRAWS)))
            return np.where(np.isfinite(deviations) & (reach > 0), reach, 0.0)
    return np.zeros(len(deviations))


class Comparison:
    """The slopes of predictions and readings in a model and in a richer one. Collective.

    Args:
        degrees: How many that model adds. It also halves the steps of a named scheme.

    Attributes:
        gradient: That of the richer cost at the shifted estimates, `moved`. The shift was found
            with the model's own slopes, and so is no optimum of that cost.
    """

    def __init__(
        self,
        predictor: Predictor,
        x: Array,
        step: Array,
        corrections: Readings,
        covariance: Action | None,
        degrees: int,
    ) -> None:
        self.predictor, self.problem, self.x = predictor, predictor.problem, x
        self.moved = moved = (space := self.problem.space).clip(x + step)
        self.model = Correction(self.problem, x, self.problem.simulated(), None)
        self.covariance = covariance or self.model.covariance
        self.richer = self.problem.richer(degrees, 1)
        self.fitted, self.better_fitted = self.problem.forward.at(x), self.richer.forward.at(x)
        self.plain, self.better = predictor.slopes(x), predictor.richer(degrees, 1).slopes(x)
        # The richer model lacks only part of the corrections.
        seen = self.model.space.split(self.better_fitted.value - self.fitted.value)
        cost = corrected(self.richer.cost, {n: c - seen[n] for n, c in corrections.items()})
        self.gradient = Point(cost, moved).gradient * (space.lower < moved) * (moved < space.upper)

    def errors(self, states: Array) -> Array:
        """The root mean square, over some states, of the change in each prediction's error.

        It includes the shift of the estimates that the error of the fitted readings causes, and
        the move towards the richer optimum.
        """
        dx = states - self.x
        misses = self.better_fitted.tangent(dx) - self.fitted.tangent(dx)
        moved = self.covariance(self.fitted.adjoint(self.model.weighted(misses)))
        errors = _tangents(self.better, dx) - _tangents(self.plain, dx + moved)
        pull = _tangents(self.plain, self.covariance(self.gradient[None]))[0]
        return np.sqrt(np.square(errors).mean(axis=0) + (pull / 2) ** 2)

    def reach(self, units: Array, deviations: Array) -> Array:
        """How much further an end lies in the richer model, for the predictions that rows pick.

        The deviation may be larger there, and the corrected fit may be no optimum.
        """
        space = self.problem.space
        rows, better_rows = (_adjoints(parts, units) for parts in (self.plain, self.better))
        before = np.sqrt(space.pair_rows(rows, self.covariance(rows)).clip(0.0))
        directions = Correction(self.richer, self.moved, (), None).covariance(better_rows)
        after = np.sqrt(space.pair_rows(better_rows, directions).clip(0.0))
        further = REACH * (after - before).clip(0.0) + abs(space.pair(self.gradient, directions))
        with np.errstate(all="ignore"):  # Bounds may keep a deviation far below Gauss-Newton's.
            return further * np.fmin(deviations / before, 1.0)


def _screened(comparison: Comparison, deviations: Array, errors: Array) -> Array:
    """The reach of the predictions whose `errors` are largest, and a bound for the others."""
    predictor = comparison.predictor
    comm, is_shared = predictor.problem.comm, predictor.maps[0].codomain.replicated
    largest = max(comm.allgather(deviations[np.isfinite(deviations)].max(initial=1e-100)))
    shares = errors / np.maximum(deviations, ROUNDING * largest)
    first = np.argsort(-shares)[:MOST_COMPARED]
    own = [(shares[i], comm.rank, i, errors[i], deviations[i]) for i in first if shares[i] > SLIGHT]
    found = own if is_shared else comm.allreduce(own)
    if not (worst := predictor.everyone.bcast(sorted(found)[-MOST_COMPARED:])):
        return 0 * errors
    _, ranks, places, sizes, scales = map(np.array, zip(*worst, strict=True))
    units, is_here = np.zeros((len(worst), len(errors))), (ranks == comm.rank) | is_shared
    units[is_here, places[is_here]] = 1.0
    try:
        found = comparison.reach(units, scales)
    except UNAVAILABLE:  # A deviation grows by about its error at most.
        return REACH * errors
    bounds = errors * np.fmax.reduce(found / sizes)
    bounds[places[is_here]] = found[is_here]
    return bounds


def _tangents(parts: Sequence[Linearization], dx: Array) -> Array:
    return np.hstack([part.tangent(dx) for part in parts])


def _adjoints(parts: Sequence[Linearization], units: Array) -> Array:
    """The gradients of the values that rows pick, from one Map or from a Map for each value."""
    if len(parts) == 1:
        return parts[0].adjoint(units)
    return np.array([parts[row.argmax()].adjoint(np.ones(1)) for row in units])
