"""The one loop of all descent methods. It owns the stopping rule, dual variables and checkpoints.

What differs between the methods is their `Search`, and the `Direction` that it may use.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.problem.objective import Objective, Point
from fem_inverse.results.run import Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import Fields, record, stored
from fem_inverse.spaces import Array, Vector

from .bundle import SMOOTH_GAIN
from .directions.direction import FIRST_RADIUS, Memory
from .merit import AllAtOnceSearch, is_all_at_once
from .reduced import LineSearch, WatchdogSearch
from .scaling import LEVEL, NOISE, magnitude
from .search import Outcome, Search
from .stopping import Distance, GivesUp, KKTResidual, Stopping


@stored("Iterate")
class Iterate(NamedTuple):
    """The cost, the gradient's norm on the free entries, and the step fraction that led here."""

    cost: float
    gradient_norm: float
    fraction: float


Callback = Callable[[Point, Iterate], None]


@dataclass(frozen=True, eq=False)
class Descent:
    """Where a descent ended, and how. `doubts` and `checked` are those of a Result.

    Attributes:
        diagonal: The curvatures that were last measured, if any were.
        progress: What a descent on a nearby cost can go on from.
    """

    point: Any
    history: list[Iterate]
    doubts: tuple[Doubt, ...] = ()
    checked: str = ""
    residuals: list[KKTResidual] = field(default_factory=list)
    diagonal: Array | None = None
    progress: "Progress | None" = None

    @property
    def converged(self) -> bool:
        return not self.doubts

    @property
    def reason(self) -> str:
        return "; ".join(doubt.message for doubt in self.doubts) or self.checked


def _progress_from_format_1(old: Fields) -> Fields:
    """Format 1 kept the attributes of the direction in a dictionary, and no residuals."""
    kept = old["memory"]
    memory = Memory(kept.get("exact", False), None, kept.get("learned", []), old["pairs"])
    memory.radius = kept.get("radius", FIRST_RADIUS)
    return old | {"origin": old["x"], "residuals": [], "largest_gain": 0.0, "memory": memory}


@record("Progress", _progress_from_format_1)
class Progress:
    """All that a descent needs to go on. States and dual variables are computed again from `x`.

    Attributes:
        x, fraction: The unknowns of the next iterate, and the step fraction that led to them.
        origin: The unknowns at the start.
        history, residuals: The records of the iterates before it.
        largest_gain: The most that a step from any of them was estimated to gain.
    """

    x: Vector
    fraction: float
    origin: Vector
    history: list[Iterate]
    residuals: list[KKTResidual]
    largest_gain: float
    memory: Memory


def iterate(
    search: Search,
    start: Any,
    stopping: Stopping,
    callback: Callback | None = None,
    run: Run | None = None,
    key: str | None = "descent",
) -> Descent:
    """Take steps until the stopping rule is met, or no more can be taken. Collective.

    Args:
        start: The unknowns, an iterate of the search, or the progress of another descent.
        callback: Called with each iterate and its record.
        run, key: Where to show and to keep the progress. With no key, none is kept.
    """
    state: Progress | None = run.load(key) if run and key else None
    point, state = start, state or (start if isinstance(start, Progress) else None)
    if state is not None or isinstance(start, np.ndarray):
        point = search.resume(state.x, state.memory) if state else search.start(start)
        search.objective.advance_duals(point.x, 0.0)
    state = state or Progress(point.x, 0.0, point.x, [], [], 0.0, search.memory)
    history, residuals = state.history, state.residuals
    largest, fraction = state.largest_gain, state.fraction
    while True:
        if run is not None:
            state = replace(state, x=point.x, fraction=fraction, largest_gain=largest)
            run.step(state if key else None, key or "", cost=point.value)
        history.append(Iterate(point.value, search.gradient_norm(point), fraction))
        if callback is not None:
            callback(point, history[-1])
        given_up = stopping.gives_up is not None and stopping.gives_up(point.x, fraction)
        more = len(history) <= stopping.max_iterations and not given_up
        outcome, residual, largest, optimal = _next(search, point, stopping, largest, more)
        residuals.append(residual)
        stuck = optimal or (more and outcome.point is None)
        if stuck and (better := search.escape(point, state.origin)) is not None:
            outcome, optimal = Outcome(better, 1.0), False
        if outcome.point is None or not more:
            ended = _verdict(point, history, residuals, stopping, optimal, outcome)
            state = replace(state, x=point.x, fraction=fraction, largest_gain=largest)
            return replace(ended, diagonal=search.memory.diagonal, progress=state)
        point, fraction = outcome.point, outcome.fraction
        search.objective.advance_duals(point.x, fraction)


def _next(
    search: Search, point: Any, stopping: Stopping, largest: float, more: bool
) -> tuple[Outcome, KKTResidual, float, bool]:
    """Judge an iterate and, unless it is optimal or no `more` steps are allowed, search on from it.

    Gives the outcome, the residual, the largest gain so far, and whether the iterate is optimal.
    """
    cost, retries = magnitude(search.objective, point.value), search.retries
    while True:
        distance = search.examine(point)
        largest = max(largest, distance.gain if np.isfinite(distance.gain) else 0.0)
        residual = stopping.residual(distance, largest, cost)
        met = residual.total <= stopping.tolerance
        if met and search.refresh(point):
            continue
        if met or not more:
            return Outcome(), residual, largest, met
        fallen = (abs(distance.gain) / max(largest, cost)) ** 0.5
        # The last solve need only bring the residual, which goes as the decrement to the power 4/3,
        # well below the tolerance.
        enough = min(0.03, 0.1 * (stopping.tolerance / residual.total) ** 0.75)
        outcome = search.step(point, max(search.accuracy(fallen, residual.total), enough))
        if _ends_at_kink(search.objective, point, outcome, distance, stopping):
            return (
                Outcome(distance=outcome.distance or distance, at_kink=True),
                residual,
                largest,
                True,
            )
        if outcome.point is not None:
            return outcome, residual, largest, False
        # A step that has overflowed may come out as zero, which says nothing of the optimum.
        full = outcome.distance if np.isfinite(distance.gain) else None
        if full and _is_lost_in_rounding(search, point, full, cost):
            if not search.refresh(point):
                return outcome, stopping.residual(full, largest, cost), largest, True
        elif (retries := retries - 1) < 0 or not search.recover():
            return outcome, residual, largest, False


def _is_lost_in_rounding(search: Search, point: Any, distance: Distance, cost: float) -> bool:
    """Whether the error of the solves explains that a step has not lowered the cost.

    An ill-conditioned model, such as a beam on a fine mesh, has more of it than is usual. So it is
    measured, if the step has promised next to nothing.
    """
    if distance.is_noise(max(cost, abs(point.value), search.objective.rounding / NOISE)):
        return True
    return distance.is_noise(cost * LEVEL / NOISE) and distance.is_noise(
        search.scatter(point) / NOISE
    )


def _ends_at_kink(
    objective: Objective, point: Any, outcome: Outcome, estimate: Distance, stopping: Stopping
) -> bool:
    """Whether a step has fallen short of a promise that was negligible anyway.

    At a kink that holds an optimum, the gradient does not vanish and steps zigzag for ever. But the
    cost is the larger of its smooth pieces there, so it falls by at most what one piece promises.
    """
    distance = outcome.distance or estimate
    gained = 0.0 if outcome.point is None else point.value - outcome.point.value
    falls_short = gained < SMOOTH_GAIN * distance.gain and not distance.is_noise(abs(point.value))
    holds = max(distance.state, distance.bounds) <= stopping.tolerance and not outcome.error
    return falls_short and holds and objective.is_negligible_at_a_kink(distance.gain, point.value)


def _verdict(
    point: Any,
    history: list[Iterate],
    residuals: list[KKTResidual],
    stopping: Stopping,
    optimal: bool,
    outcome: Outcome,
) -> Descent:
    status, error = f"the relative residual is {residuals[-1].total:.1e}", outcome.error
    if optimal:
        if outcome.at_kink and outcome.distance:
            status = f"at a kink, the cost is within {outcome.distance.gain:.1e} of its least"
        elif residuals[-1].total > stopping.tolerance:
            status = "the cost is least to the accuracy of the solves"
        return Descent(point, history, (), status, residuals)
    if len(history) > stopping.max_iterations:
        message = f"max_iterations={stopping.max_iterations} came first; {status}"
        doubt = Doubt("max_iterations", message)
    else:
        advice = "Is the model smooth here, and well conditioned? Try check_derivatives"
        advice = f"The model fails just beyond here. {error}" if error else advice
        doubt = Doubt("stalled", f"no step lowers the cost, though {status}. {advice}")
    return Descent(point, history, (doubt,), "", residuals)


def descend(
    objective: Objective,
    start: Array | Progress,
    method: str = "newton",
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    callback: Callback | None = None,
    run: Run | None = None,
    key: str | None = "descent",
    formulation: str = "reduced",
    gives_up: GivesUp | None = None,
) -> Descent:
    """Minimise an objective within the bounds of its space. Collective.

    The arguments are those of `minimize`, `iterate` and `Stopping`.
    """
    if max_iterations is None:
        max_iterations = 2000 if method == "lbfgs" else 200
    kind = LineSearch if method == "lbfgs" else WatchdogSearch
    search = (AllAtOnceSearch if is_all_at_once(formulation) else kind)(objective, method)
    stopping = Stopping(tolerance, max_iterations, gives_up=gives_up)
    return iterate(search, start, stopping, callback, run, key)


def find_mode(
    objective: Objective, x: Array, steps: int = 50, allowed_gain: float | None = None
) -> Point:
    """Gauss-Newton's method, which SIGTERM can interrupt. It need not converge to be of use.

    `allowed_gain` is that of `Stopping`.
    """
    search, stopping = (
        WatchdogSearch(objective, "gauss_newton"),
        Stopping(1e-6, steps, allowed_gain),
    )
    with Run("mode", objective.space.comm) as run:
        return iterate(search, x, stopping, run=run, key=None).point
