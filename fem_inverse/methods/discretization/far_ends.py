"""The discretisation error at the ends of an interval that reaches far from its fit.

The shift of a fit rests on the error of the readings at the fit. That says nothing of a distant
end. If a source is fitted as zero, for example, every mesh is exact there, and yet the upper limit
of the source is as wrong as the mesh's response to it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.parabola import HIGHEST, RISE
from fem_inverse.problem.objective import Point
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.progress import announced
from fem_inverse.spaces import Array

from .correction import Correction, corrected
from .extrapolation import total
from .shift import Shift
from .true_profile import TrueProfile
from .widening import MARGIN

FAR = 0.25
"""An end is checked if some unknown differs there by this share from the fit, or by less as the
error grows. The error may change by three times the share that the unknowns do, as in a thin layer.
So at a nearer end it has changed by under a quarter of the noise."""
LEAST_ROOT = 0.7
"""If the corrected end is less than this share as many standard deviations from the fit as it
seemed, then the true end is too far beyond the computed points to be extrapolated."""
MOSTLY_ERROR = 0.7
"""If the error changes by this share of what the readings do on the way to an end, and by more than
the noise, then the valley of the true cost may run quite elsewhere."""
WIDEST = 4
"""Of intervals that come from a covariance or from samples, so many are checked. Each end costs
solves of richer models, which soon outweigh the intervals themselves."""
UNCOVERED = 0.1
"""Such an interval has a doubt if an end belongs further out by this share of its distance from the
estimate. Less than that lowers a coverage of 95% to no less than 92%."""
ENOUGH = 0.95
"""A widened end must be at least this share as many standard deviations out as it claims."""
TOO_NARROW = (
    "the discretisation misstates how much the readings change between the fit and the ends, "
    "so the interval may be too narrow. Refine the mesh, or the steps of a named scheme"
)


class Interval(NamedTuple):
    """The 95% interval of one quantity before it is widened, or with `log` that of its logarithm.

    Attributes:
        reach: The two ends, less the estimate.
        move: The shift of the estimate.
        entry: Its place in `x`, if it is an unknown.
    """

    name: str
    log: bool
    estimate: float
    reach: Array
    move: float
    entry: int | None = None

    @property
    def relative_width(self) -> float:
        """It is zero for an interval without an end, as that cannot be too narrow."""
        width = float(self.reach[1] - self.reach[0])
        if not 0 < width < np.inf:
            return 0.0
        return width / (1.0 if self.log else max(abs(self.estimate), 1e-12 * width))


@announced("checking the error of the mesh")
def doubts_about_ends(
    shift: Shift,
    intervals: Sequence[Interval],
    gradient: Callable[[int], Array],
    covariance: Callable[[Array], Array],
    sampled: bool = False,
) -> tuple[Doubt, ...]:
    """The doubt that the widest of some intervals are too narrow even when widened. Collective.

    At an end, the other unknowns take their most likely values under the covariance.

    Args:
        gradient: Gives the gradient of the quantity with this number.
        covariance: Applies the covariance of the unknowns to rows of dual vectors.
        sampled: Whether the ends are quantiles of chains, which may lie at any rise of the cost.
    """
    if not shift.is_measured:
        return ()
    problem, space = shift.problem, shift.problem.space
    truth = TrueProfile(shift)
    widths = problem.everyone.bcast([interval.relative_width for interval in intervals])
    for number in sorted(np.flatnonzero(widths).tolist(), key=lambda i: -widths[i])[:WIDEST]:
        interval, row = intervals[number], gradient(number)
        direction = covariance(row[None])[0]
        if not (variance := space.pair(row, direction)) > 0:
            continue
        for reach in interval.reach:
            x = space.agreed(space.clip(shift.x + reach / variance * direction))
            if _falls_short(truth, interval, x, reach, sampled):
                return (Doubt("discretization", f"{TOO_NARROW}, or use profile", interval.name),)
    return ()


def _falls_short(
    truth: TrueProfile, interval: Interval, x: Array, reach: float, sampled: bool
) -> bool:
    """Whether the end at `x` belongs further out than the widening takes it."""
    shift, outward, entry = truth.shift, interval.move / reach, interval.entry
    if is_far(shift, x):
        with np.errstate(all="ignore"):
            here, there = shift.problem.cost.values(np.array([shift.x, x]))[:, 0]
        # Where the cost has risen by less, a prior or a bound has set the end.
        further = stretch(shift, x, np.fmax(there - here, RISE))
        if further > UNCOVERED + MARGIN * max(outward, 0) - outward:
            return True
    if entry is None or not (truth.matters(entry) and is_far(shift, x + shift.step)):
        return False
    root = truth.root(x, entry, x[entry] + MARGIN * max(outward, 0) * reach) / ENOUGH
    with suppress(SolveError):
        return root**2 / 2 < (HIGHEST if sampled else RISE) and root < truth.discrete_root(x, entry)
    return False


def stretch(shift: Shift, x: Array, rise: float) -> float:
    """The share by which an end's distance from the estimate grows without the error. Collective.

    The root of twice the cost's `rise` at `x` is taken to be linear in that distance, with a
    corrected slope.
    """
    share = np.sqrt(max(1 + (_cost_error(shift, x) + _bounds_error(shift, x)) / rise, 0.0))
    return 1 / share - 1 if share >= LEAST_ROOT else np.inf


def is_far(shift: Shift, x: Array) -> bool:
    """Whether an unknown has changed by a good part of its size, or left a bound. Collective."""
    problem = shift.problem
    if problem.space.any(_leaving_bounds(shift, x) != 0):
        return True
    here, there = problem.entries(shift.x), problem.entries(x)
    far = FAR / (1 + 3 * sum(shift.sources.values()))
    for name in (name for name in problem.parameters if name not in problem.noise_unknowns):
        size, change = np.abs(here[name]), np.abs(there[name] - here[name])
        if problem.space.blocks[name].distributed is not None:
            size = max(problem.comm.allgather(size.max(initial=0.0)))
        if problem.comm.allreduce(bool(np.any(change > far * size))):
            return True
    return False


def _leaving_bounds(shift: Shift, x: Array) -> Array:
    """The way to `x` of those scalars that the fit has on a bound."""
    space = shift.problem.space
    held = (shift.x <= space.lower) | (shift.x >= space.upper)
    return held * space.ones(space.scalars) * (x - shift.x)


def _bounds_error(shift: Shift, x: Array) -> float:
    """What the cost at `x` gains since the corrected fit presses on its bounds with other forces.

    An error that pushes the fit against a bound makes the cost rise steeply away from it.
    """
    problem, way = shift.problem.exact, _leaving_bounds(shift, x)
    if not problem.space.any(way != 0):
        return 0.0
    with suppress(SolveError):
        after = Point(corrected(problem.cost, shift.corrections), shift.x + shift.step).gradient
        return float(problem.space.pair(after - problem.at(shift.x).gradient, way))
    return 0.0


def _cost_error(shift: Shift, x: Array) -> float:
    """What the cost at `x` gains if the readings take their error there in place of the fit's.

    The fit tells `x` from its own estimates by one pattern in the readings, so only the error's
    change along that pattern counts. The rest is information that the fit has not used, and counts
    only if it lowers the cost. If the error changes about as much as the readings do, the gain is
    unknown, and counts as -∞.
    """
    problem = shift.problem
    with suppress(SolveError):
        model = Correction(problem.exact, x, problem.simulated(), None)
        errors = model.errors_at(x)
        if all(error.caveat in ["", *shift.caveats] for error in errors.values()):
            there, costs = model.readings(total(errors)), np.zeros(3)
            before, after = (
                problem.forward.codomain.split(problem.exact.forward.at(each).value)
                for each in (shift.x, shift.x + shift.step)
            )
            pattern = {name: model.predicted[name] - before[name] for name in there}
            growth = {name: there[name] - shift.corrections[name] for name in there}
            white, drift = model.whitened(pattern), model.whitened(growth)
            squares = model.space.pair(white, white)
            if model.space.pair(drift, drift) > max(MOSTLY_ERROR**2 * squares, 1.0):
                return -np.inf
            share = model.space.pair(white, drift) / (squares or np.inf)
            for name, noise in problem.noise_at(x).items():
                # The end moves with the fit, so that its residuals are those of the corrected fit.
                moved = after[name] + shift.corrections[name] + pattern[name]
                changes = max(share, -1) * pattern[name], growth[name], 0.0
                with np.errstate(all="ignore"):
                    costs += [float(noise.costs(moved + each, **noise.known)) for each in changes]
            gain = costs[:2].min() - costs[2]
            return gain if np.isfinite(gain) else 0.0
    return 0.0
