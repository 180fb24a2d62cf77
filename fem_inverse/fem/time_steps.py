"""Time steps for a PDE model: the times that its forms force on them, and the search for the rest.

The search itself is in `stepping/error_control.py`. All functions here are collective.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
import ufl
from dolfinx import fem
from ufl.algorithms import extract_type
from ufl.utils.stacks import StackDict

from fem_inverse.errors import SolveError
from fem_inverse.problem.accuracy import Accuracy
from fem_inverse.problem.observations import Observation
from fem_inverse.spaces import Array
from fem_inverse.stepping.error_control import FIRST_STEPS, Refinement
from fem_inverse.stepping.error_estimates import sampled
from fem_inverse.stepping.grids import graded, merged
from fem_inverse.stepping.schemes import rounding
from fem_inverse.stepping.steps import Equation
from fem_inverse.stepping.sweeps import Trajectory
from fem_inverse.stepping.timeline import Phase, Timeline

from .forms.operators import FormOperator
from .forms.series import ConstantSeries
from .forms.symbolic import Expr
from .pulses import brief_pulses

if TYPE_CHECKING:
    from .pde_model import PDEModel

COMPARISONS = (ufl.classes.LT, ufl.classes.LE, ufl.classes.GT, ufl.classes.GE)
LEVELLING = (ufl.classes.Exp, ufl.classes.Tanh, ufl.classes.Erf, ufl.classes.Cosh)
"""The functions from which pulses are built that leave no trace far from their centre."""
BRIEF = 8
"""A pulse is graded into if it fades within this part of the step that it starts in. A longer one
reaches the first stage of that step's half, so that its error shows."""
SWITCH_SAMPLES = 129
"""A condition on the time is evaluated at so many even times, and at the user's own."""
TO_THE_LAST_BIT: Any = {"xtol": 1e-300, "maxiter": 1100}
"""Options for a root with no absolute tolerance. Bisection needs fewer steps for any double."""

NUDGE = 1e-3
"""Where nothing happens at the given values, the steps are chosen with the unknowns moved by this
share of their size. It is small so that a nonlinear model stays solvable."""

NEGLIGIBLE_TURN = 0.01
"""A series that turns back by less than this share of its range may just be noisy."""


def _operators(equation: Equation) -> list[Any]:
    return [equation.residual, *equation.boundary]


def _holds_time(operator: FormOperator) -> bool:
    """Whether `t` itself is in the form."""
    form = operator.functional
    return form is not None and operator.symbols.t in form.constants()


def _numbers(operator: FormOperator, values: Mapping[str, Array]) -> dict[Expr, Any]:
    """The values of the Constants in a form that do not change in time, unknown or not."""
    parameters = operator.symbols.p
    known: dict[Expr, Any] = {
        data: data.value[()]
        for symbol, data in operator.known.items()
        if isinstance(data, fem.Constant) and symbol not in operator.series
    }
    known |= {
        parameters[n]: v.reshape(parameters[n].ufl_shape)[()]
        for n, v in values.items()
        if isinstance(parameters[n], fem.Constant)
    }
    return known


def _zeros(
    operator: FormOperator, expressions: Iterable[Expr], times: Array, values: Mapping[str, Array]
) -> Iterator[list[float]]:
    """For each of these expressions that holds only `t` and numbers, where its sign changes."""
    t, known = operator.symbols.t, _numbers(operator, values)
    samples = np.union1d(np.linspace(times[0], times[-1], SWITCH_SAMPLES), times)
    for expression in expressions:
        terminals = extract_type(expression, ufl.classes.Terminal)
        literal = (ufl.classes.ConstantValue, ufl.classes.MultiIndex)
        if {s for s in terminals if not isinstance(s, literal)} - known.keys() != {t}:
            continue

        def margin(time: float, expression: Expr = expression) -> float:
            return float(expression.evaluate((), known | {t: float(time)}, (), StackDict()))

        # An expression may be undefined at times when a condition keeps it from counting.
        with suppress(ArithmeticError, ValueError):
            above = np.array([margin(time) > 0 for time in samples])
            brackets = (samples[i : i + 2] for i in np.flatnonzero(np.diff(above)))
            yield [scipy.optimize.brentq(margin, *ends, **TO_THE_LAST_BIT) for ends in brackets]


def barriers(equation: Equation, times: Array, values: Mapping[str, Array]) -> Array:
    """The ends of the span, and the times between at which the equation is known not to be smooth.

    Those are the knots of its time series, and the times at which a condition on `t` switches.
    """
    found = [knots(equation), jumps(equation, times, values)]
    return merged(times[[0, -1]], np.concatenate(found))


def knots(equation: Equation) -> Array:
    """The knots of all the time series in an equation."""
    return np.unique(np.concatenate([operator.knots for operator in _operators(equation)]))


def with_turning_points(equation: Equation, grid: Array) -> Array:
    """The grid, and the knots at which a series of numbers turns back within one of its steps."""
    series = [series for operator in _operators(equation) for series in operator.series.values()]
    for each in (each for each in series if isinstance(each, ConstantSeries)):
        inside = each.times[(each.times > grid[0]) & (each.times < grid[-1])]
        values, spread = each.at(each.table, inside), np.ptp(each.table, axis=0)
        while len(inside):
            ends = each.at(each.table, grid.clip(each.times[0], each.times[-1]))
            step = np.searchsorted(grid, inside)
            around = np.array([ends[step - 1], ends[step]])
            beyond = np.maximum(values - around.max(axis=0), around.min(axis=0) - values)
            beyond = (beyond / np.where(spread > 0, spread, 1.0)).max(axis=1)
            if beyond.max() <= NEGLIGIBLE_TURN:
                break
            grid = np.union1d(grid, inside[beyond.argmax()])
    return grid


def jumps(equation: Equation, times: Array, values: Mapping[str, Array]) -> Array:
    """The knots of stepwise series, and the times at which a condition on `t` switches."""
    series = [series for operator in _operators(equation) for series in operator.series.values()]
    found = [[], *(each.times for each in series if each.stepwise)]
    # A short window, such as `abs(t - c) < width`, is seen only by a sample at its centre.
    times = np.union1d(times, _centres(equation, times, values))
    for operator in filter(_holds_time, _operators(equation)):
        operands = (c.ufl_operands for c in extract_type(operator.functional, COMPARISONS))
        found += _zeros(operator, (left - right for left, right in operands), times, values)
    return np.unique(np.concatenate(found))


def is_driven(equation: Equation) -> bool:
    """Whether the boundary values change in time."""
    return any(operator.series or _holds_time(operator) for operator in _operators(equation)[1:])


def _centres(equation: Equation, times: Array, values: Mapping[str, Array]) -> Array:
    """The times c of terms such as `t - c`, around which a smooth pulse or step may be built.

    A narrow pulse could fall between all steps. If one ends at its centre, the error shows.
    """
    found = []
    for operator in filter(_holds_time, _operators(equation)):
        sums = extract_type(operator.functional, ufl.classes.Sum)
        scalars = (term for term in sums if not term.ufl_shape and not term.ufl_free_indices)
        found += [zeros[0] for zeros in _zeros(operator, scalars, times, values) if len(zeros) == 1]
    return np.array(found)


def _terms(expression: Expr) -> list[Expr]:
    """The terms of a sum, or else the expression itself."""
    if not isinstance(expression, ufl.classes.Sum):
        return [expression]
    return [term for operand in expression.ufl_operands for term in _terms(operand)]


def _graded_into_pulses(equation: Equation, grid: Array, values: Mapping[str, Array]) -> Array:
    """The grid with short steps after each of its times at which a brief pulse fades.

    The scheme never evaluates the equation at the start of a step, so it would miss `exp(-t / w)`
    for a small w. Such an argument has no unit, and the pulse fades where its size passes 1.
    """
    fades: list[float] = []
    for operator in filter(_holds_time, _operators(equation)):
        arguments = [f.ufl_operands[0] for f in extract_type(operator.functional, LEVELLING)]
        terms = {*arguments, *(term for argument in arguments for term in _terms(argument))}
        margins = (abs(term) - 1 for term in terms if not term.ufl_free_indices)
        fades += [time for zeros in _zeros(operator, margins, grid, values) for time in zeros]
    parts = [grid]
    for time in (time for time in fades if time > grid[0]):
        later = np.searchsorted(grid, time)
        start, end = step = grid[later - 1 : later + 1]
        if BRIEF * (time - start) < min(end - start, np.ptp(grid) / FIRST_STEPS):
            parts.append(graded(step, time - start))
    return np.unique(np.concatenate(parts))


def _with_stops(phase: Phase, values: Mapping[str, Array], readings: Array) -> Phase:
    """The phase with the times that its steps must meet, and with a grid to start from.

    The user's times say where something may jump, so they count only if `t` is in the equation.
    """
    found = barriers(phase.equation, phase.times, values)
    in_form, *in_boundary = map(_holds_time, _operators(phase.equation))
    stops = merged(merged(found, phase.times) if in_form or any(in_boundary) else found, readings)
    grid = merged(stops, _centres(phase.equation, phase.times, values))
    for operator in filter(_holds_time, _operators(phase.equation)):
        t, numbers = operator.symbols.t, _numbers(operator, values)
        for term in operator.functional.integrals():
            grid = brief_pulses(term.integrand(), t, numbers, grid)
    grid = _graded_into_pulses(phase.equation, grid, values)
    return replace(phase, barriers=found, stops=stops, grid=grid, holds_time=in_form)


def choose_steps(
    model: "PDEModel",
    accuracy: Accuracy,
    previous: Timeline | None,
    moments: Mapping[int, Array] | None = None,
) -> Timeline:
    """The model's timeline, with steps that give this accuracy.

    Args:
        previous: A timeline whose steps are to be kept, and only subdivided.
        moments: For each transient phase, the times at which the state must be accurate. By
            default those are some of the times of the readings.
    """
    given, read, clocked = model.timeline, *_reading_times(model, accuracy.observations)
    values = {n: accuracy.values.get(n, p.initial) for n, p in model.parameters.items()}
    phases = [
        _with_stops(phase, values | model.fixed, clocked[number]) if phase.adaptive else phase
        for number, phase in enumerate(given.phases)
    ]
    timeline = Timeline(phases, given.layout, given.budget)
    if accuracy.grids is not None:
        return timeline.on(dict(zip(timeline.adaptive, accuracy.grids, strict=True)))
    if previous is not None:
        grids = {n: merged(previous.grid(n), p.stops) for n, p in timeline.adaptive.items()}
        timeline = timeline.on(grids)
    if (fitted := accuracy.fitted) is not None and previous is not None:
        # Precise data give precise predictions, whose error must be as small as that of the fit.
        readings = model.fix(**values).map_on(lambda: previous, fitted.observations)
        precision = fitted.precision(readings.codomain, readings.at(np.zeros(0)).value)
        accuracy = replace(accuracy, relative=precision)

    def search(values: Mapping[str, Array], timeline: Timeline) -> tuple[Timeline, bool]:
        def solve(timeline: Timeline) -> Trajectory:
            return fixed.map_on(lambda: timeline, accuracy.observations).at(np.zeros(0))

        fixed = model.fix(**values)
        times = moments or {number: sampled(t) for number, t in read.items()}
        refinement = Refinement(solve, times, accuracy)
        first = refinement.first if previous is None else refinement.solved
        return refinement.refined(first(timeline)), refinement.changes

    chosen, changes = search(values, timeline)
    if changes or not values:
        return chosen
    # An unknown source that starts from zero leaves the state at rest, which any grid gets right.
    for name, parameter in model.parameters.items():
        size, (lower, upper) = np.abs(values[name]), parameter.limits
        nudge = NUDGE * np.where(size > 0, size, 1.0)
        up = values[name] + nudge
        values[name] = np.where(up <= upper, up, np.maximum(values[name] - nudge, lower))
    with suppress(SolveError):
        return search(values, timeline)[0]
    return chosen


def graded_into_early_readings(
    model: "PDEModel", timeline: Timeline, observations: Mapping[str, Observation]
) -> Timeline:
    """The timeline with several steps between each start or jump and the reading that follows it.

    A coarse mesh responds slowly to a jump, and one long step may serve it. That step would smear
    the thin layer in which a richer model differs.
    """
    read, grids = _reading_times(model, observations)[0], {}
    for number, phase in timeline.adaptive.items():
        grid, times = timeline.grid(number), np.append(read[number], np.inf)
        starts = np.append(grid[0], jumps(phase.equation, phase.times, model.fixed))
        starts = starts[(grid[0] <= starts) & (starts < grid[-1])] + rounding(grid, grid)
        later, firsts = np.searchsorted(grid, starts), times[np.searchsorted(times, starts)]
        steps = ((grid[i - 1 : i + 1], time) for i, time in zip(later, firsts, strict=True))
        added = [graded(step, (time - step[0]) / 4) for step, time in steps if time <= step[-1]]
        grids[number] = merged(grid, np.concatenate([grid, *added]))
    return timeline.on(grids)


def _reading_times(
    model: "PDEModel", observations: Mapping[str, Observation]
) -> tuple[dict[int, Array], dict[int, Array]]:
    """For each transient phase, the times at which it is read, and those that must end a step.

    The latter are of readings that hold the time or a rate, and so cannot be interpolated.
    """
    timeline = model.timeline
    read = {n: np.zeros(0) for n, phase in enumerate(timeline.phases) if phase.grid is not None}
    clocked = dict(read)
    for observation in observations.values():
        probe = model.probe(observation)[0]
        operator: Any = probe.operator
        if observation.times is None:
            if (last := timeline.chosen(observation.stage)[-1]) in read:
                read[last] = np.union1d(read[last], timeline.grid(last)[-1:])
            continue
        owners = timeline.owners(observation.times, observation.stage)
        for number in read:
            read[number] = np.union1d(read[number], observation.times[owners == number])
            if probe.phase is not None or (operator and (operator.series or _holds_time(operator))):
                clocked[number] = np.union1d(clocked[number], observation.times[owners == number])
    for number in (number for number in read if number + 1 < len(timeline.phases)):
        read[number] = np.union1d(read[number], timeline.grid(number)[-1:])  # the next one reads it
    return read, clocked
