"""Whether the cost rises as the parabola at its minimum says, out to the ends of the intervals.

An interval from the curvature is far too short if the valley bends away or levels off. A point well
beyond an end whose cost is still below the threshold proves that.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map
from fem_inverse.problem.assembly import continued_from
from fem_inverse.problem.objective import FEW, Point, is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Action, Array, Space

from .held import fit_the_others, gain_beside, step_beside

RISE = 1.92
"""The rise of the cost at the ends of a 95% interval."""
BEYOND = 1.25
"""The points are this many times as far from the fit as the ends. A parabola has risen by 3."""
NEARER = 0.6
"""A prediction is also tried at its ends, and at this share of the way to them."""
ROUNDING = 1e-9
"""A prediction whose deviation is under this share of it is as good as fixed."""
HIGHEST = 8.0
"""A point whose cost has risen by more than this says nothing about a 95% interval. If that is the
least cost at such a point, then the interval's end is over 1.6 times too far out."""
STRIDES = 6
"""A valley that bends sharply is followed in so many steps."""
SMALL_GAIN = 0.5
"""No fit is made if a Newton step in the other unknowns would lower the cost by less."""
MOST_PREDICTIONS, FIELD_STEPS, UNDERRATED = 4, 4, 2.0
"""So many predictions are checked, the widest first. For them, and for a scalar beside a field, the
other unknowns take up to so many steps, while this multiple of a step's gain would matter."""
NO_PARABOLA = "the cost is no parabola: {}. Use profile, or sample"
TOO_SHORT = "the data allow values of {} far {} its interval, which is therefore too short"
TOO_LONG = "the data rule out much of the interval of {} {} the fit"
NO_VALUE = "the data allow values at which {} has no solution, {} its estimate"


def model_entries(problem: Problem, entries: Mapping[str, int]) -> dict[str, int]:
    """Those of some scalars that get a check: not the noise's, and none if they are over `FEW`."""
    is_noise = problem.space.ones(problem.noise_unknowns) > 0
    kept = {label: place for label, place in entries.items() if not is_noise[place]}
    return kept if len(kept) <= FEW else {}


def doubts_about_shape(
    problem: Problem, x: Array, entries: Mapping[str, int], covariance: Action, source: str
) -> tuple[Doubt, ...]:
    """The doubt that the interval of some scalar is a fifth too short, or far too long. Collective.

    Args:
        x: The minimum.
        entries: The place of each scalar in `x`, by its label. See `model_entries`.
        covariance: Applies the inverse of the parabola's Hessian to rows of dual vectors.
    """
    if not entries:
        return ()
    # An estimated noise level makes the tails of any cost long, which the callers allow for.
    space, is_noise = problem.space, problem.space.ones(problem.noise_unknowns) > 0
    space = space.with_bounds(*np.where(is_noise, x, [space.lower, space.upper]))
    labels, places = list(entries), list(entries.values())
    columns = covariance(1.0 * (np.arange(len(x)) == np.array(places)[:, None]))
    least, deviations = problem.at(x).value, np.sqrt(columns[:, places].diagonal())
    for label, index, column, deviation in zip(labels, places, columns, deviations, strict=True):
        for sign in (-1, 1) if problem.everyone.bcast(0 < deviation < np.inf) else ():
            # Along this line the other unknowns follow the entry as the parabola wants them to.
            line = sign * column / deviation
            far, fault = x + BEYOND * np.sqrt(2 * RISE) * line, None
            with np.errstate(all="ignore"), suppress(SolveError):
                point = _on_the_profile(problem, space, x, far, index, least, line, covariance)
                # A valley that bends takes other entries beyond their intervals, so all are judged.
                offsets = np.nan_to_num((point.x - x)[places] / deviations)
                worst, rise = int(np.argmax(abs(offsets))), point.value - least
                if _is_far_beyond(offsets[worst], rise):
                    fault = TOO_SHORT.format(labels[worst], _side(offsets[worst]))
                elif is_few(problem.space) and HIGHEST < rise < np.inf:
                    fault = TOO_LONG.format(label, _side(sign))
            if fault := problem.everyone.bcast(fault):
                return (Doubt("shape", NO_PARABOLA.format(fault), source),)
    return ()


def widest_predictions(problem: Problem, values: Array, deviations: Array) -> list[int]:
    """The numbers of the predictions that are worth a check. Collective."""
    widest = np.argsort(-deviations)[:MOST_PREDICTIONS]
    return problem.everyone.bcast(
        widest[deviations[widest] > ROUNDING * abs(values[widest])].tolist()
    )


def doubts_about_predictions(
    problem: Problem,
    x: Array,
    readings: Map,
    deviations: Array,
    lines: Mapping[int, Array],
    covariance: Action,
    name: Callable[[int], str] = "prediction {}".format,
) -> tuple[Doubt, ...]:
    """The same doubt for readings whose `deviations` come from their linearisation. Collective.

    Args:
        lines: For the number of each to check, its column of the covariance over its deviation.
        name: Gives the name of the reading with a number.
    """
    readings = continued_from(readings, x)
    centre, least, agreed = readings.at(x).value, problem.at(x).value, problem.everyone.bcast
    for row, upwards in lines.items():

        def offset(x: Array, row: int = row) -> float:
            return float(readings.values(x[None])[0, row] - centre[row]) / deviations[row]

        # Where a prediction grows faster than its slope says, a nearer point can be the proof.
        for sign, share in product((-1, 1), (BEYOND, 1.0, NEARER)):
            line, fault = sign * upwards, None
            with np.errstate(all="ignore"), suppress(SolveError):
                far = problem.space.clip(x + share * np.sqrt(2 * RISE) * line)
                if agreed(np.isnan(first := offset(far))):
                    if problem.at(far).value - least < HIGHEST:
                        fault = NO_VALUE.format(name(row), _side(sign))
                elif agreed(_is_far_beyond(first, 0.0)):
                    point, goal = problem.at(far), least + min(first**2 / 2 / BEYOND**2, HIGHEST)
                    lower = _a_few_steps_down(problem, point, goal, line, covariance)
                    found = first if lower is point else offset(lower.x)
                    if _is_far_beyond(found, lower.value - least):
                        fault = TOO_SHORT.format(name(row), _side(found))
            if fault := agreed(fault):
                return (Doubt("shape", NO_PARABOLA.format(fault), "predict"),)
    return ()


def _side(offset: float) -> str:
    return "above" if offset > 0 else "below"


def _is_far_beyond(offset: float, rise: float) -> bool:
    """Whether a value so many standard deviations out has far too low a cost for that."""
    return rise < HIGHEST and offset**2 > 0.99 * BEYOND**2 * 2 * max(rise, RISE)


def _a_few_steps_down(
    problem: Problem, point: Point, goal: float, line: Array, covariance: Action
) -> Point:
    """A lower point beside the line, if its cost may come down to a goal. It takes no whole fit."""
    space, agreed = problem.space, problem.everyone.bcast
    for _ in range(FIELD_STEPS):
        if agreed(not 0 < (excess := point.value - goal) < np.inf):
            break
        gradient = point.gradient * (1 - space.ones(problem.noise_unknowns))
        if agreed(UNDERRATED * gain_beside(space, gradient, line, covariance) < excess):
            break
        step = step_beside(point, gradient, line, covariance)
        if step is None or agreed(-UNDERRATED * space.pair(gradient, step) / 2 < excess):
            break
        trials = (problem.at(space.clip(point.x + share * step)) for share in (1.0, 0.3))
        if (lower := next((t for t in trials if agreed(t.value < point.value)), None)) is None:
            break
        point = lower
    return point


def _on_the_profile(
    problem: Problem,
    space: Space,
    x: Array,
    far: Array,
    index: int,
    least: float,
    line: Array,
    covariance: Action,
) -> Point:
    """The point `far` within the bounds, with the other unknowns fitted if that could matter."""
    point = problem.at(space.clip(far))
    if not is_few(space):
        return _a_few_steps_down(problem, point, least + RISE, line, covariance)
    if problem.everyone.bcast(not RISE < (rise := point.value - least) < np.inf):
        return point
    if not problem.everyone.bcast(rise > 2 * HIGHEST):
        gain = gain_beside(space, point.gradient, line, covariance)
        is_slight = problem.everyone.bcast(gain < min(SMALL_GAIN, (rise - RISE) / UNDERRATED))
        return point if is_slight else fit_the_others(problem, space, point.x, index)
    # The line has left the valley, and a fit from there may end in another. So it is followed.
    stride = (far - x) / STRIDES
    for _ in range(STRIDES):
        point = fit_the_others(problem, space, space.clip(x + stride), index)
        x, stride = point.x, point.x - x
        if problem.everyone.bcast(point.value - least > HIGHEST):
            break
    return point
