"""The choice of time steps: solve, estimate the error, halve the steps that cause it, and repeat.

Steps arise only by halving the intervals between the times that must be met. So they have few
distinct lengths, and steps of one length share a factorisation. Every decision rests on a ratio
without units, summed over the ranks.

A wave keeps its frequencies, and its phase error grows evenly over all periods. So the steps of a
conserving scheme are kept even, and the longest of them are halved.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.runtime.doubts import ConvergenceWarning
from fem_inverse.runtime.progress import announced
from fem_inverse.spaces import Array, Indices, Space, allsum

from .error_estimates import ROUNDING, Solved, StateError, contributions, local_errors, sampled
from .grids import balanced, graded, halvings_to, subdivided
from .lost_waves import lost_waves
from .steps import component_norms
from .sweeps import Trajectory
from .timeline import Timeline

FIRST_STEPS = 4
"""The fewest steps of a phase: one more than a cubic interpolation needs."""
SUDDEN = 0.03
"""A start is sudden if the local error of the first step is this share of the step's change."""
GRADING = 512
"""The first step of a sudden start is at least this much shorter than its phase."""
AT_REST, MOST_GRADINGS = 0.3, 3
"""All change is over within two steps if the later change is below this share of theirs. The start
is then graded again, up to this often, which reaches 1e-8 of the phase."""
MOST_UNDEFINED = 6
"""How often all steps are halved for readings that are undefined, before those count as true."""
SAFETY = 1.5
"""A refinement aims this far below the tolerance, so that it seldom has to be repeated."""
MOST_HALVINGS = 3
"""The most in one round. Where the error is large, its estimate is too poor to go further."""
PREDICTABLE = 64
"""An error that is up to this many times too large is mostly mended in one round."""
MOST_STEPS, MOST_ROUNDS, MOST_FAILURES = 20_000, 40, 12
"""Where the refinement gives up. A failure is a step that could not be solved."""
RIPPLES = 0.01
"""A mesh adds fast ripples to a wave, which are about as large as its own error and never fade. If
the most steps cannot follow their phase, an error up to this share of the wave gets a warning."""
FAINTEST_WAVE = 1e-4
"""A lost oscillation that is smaller than this share of the state's change is not looked for."""
FOLLOWED_FOR = 8
"""The steps are shortened until this many times the time at which an oscillation was lost."""
RIPPLE_STEPS, RIPPLE_GROWTH = 4000, 16
"""Lost ripples are given up, with a warning, once they have taken more than so many steps, and
more than so many times the steps that the rest needs."""
UNREACHABLE = 1e-11
"""A relative error that the tolerances of the solvers do not let shorter steps improve on."""
FUTILE_ROUNDS = 2
"""The error of a faint change is taken for rounding once so many rounds have not lowered it. One
would not do, since steps that are far too long for a wave gain nothing from being shortened."""
DRIFT = 10 * ROUNDING
"""Rounding can move a stiff state at rest by this share of its size, so that gets no warning."""

SHORTER_STEPS_FAILED = (
    "Here shorter steps were tried, and did not help. If a coefficient peaks within a narrow range "
    "of the state, as a latent heat does, widen that range or integrate with dx(degree=12)."
)


class Goal(Protocol):
    """How accurate a solution must be. `space` is the layout of the readings. Collective."""

    @property
    def checked_again(self) -> bool:
        """Whether the caller will check a refined grid again, so that it need not be verified."""

    def tolerance(self, space: Space, readings: Array) -> float:
        """The relative error that the state may have when it is read."""

    def excess(self, space: Space, coarse: Array, fine: Array, state: float) -> tuple[float, Array]:
        """The error of the readings over its tolerance, and a dual vector that pairs with it to 1.

        `state` is the state's relative error.
        """

    def can_judge(self, space: Space, readings: Array) -> bool:
        """Whether these finite readings are ones that can be compared with the measured ones."""

    def tolerates(self, state: float) -> bool:
        """Whether this relative error of the state will do, if the goal itself is out of reach."""


class Fallback(NamedTuple):
    """The best grid so far that meets a goal in all but the error of a faint change.

    Attributes:
        attempt: The round in which it was found.
        error, faint: The `relative` and the `faint` of its `StateError`.
    """

    timeline: Timeline
    attempt: int
    error: float
    faint: float


class Refinement:
    """The search for a grid on which a model meets a goal. Collective.

    Args:
        solve: Gives the states and readings on a timeline.
        moments: For each transient phase, the times at which its state is wanted.

    Attributes:
        changes: Whether the state was found to change in time. If not, the grid proves nothing.
    """

    def __init__(
        self, solve: Callable[[Timeline], Trajectory], moments: Mapping[int, Array], goal: Goal
    ) -> None:
        self.solve, self.moments, self.goal = solve, moments, goal
        self.failures, self.undefined, self.failed_until, self.changes = 0, 0, 0.0, True

    @announced("choosing time steps")
    def first(self, timeline: Timeline) -> Solved:
        """The solution on a few even steps between the stops, graded into each sudden start."""
        even = {}
        for number in timeline.adaptive:
            grid = timeline.grid(number)
            even[number] = subdivided(grid, halvings_to(np.diff(grid), np.ptp(grid) / FIRST_STEPS))
            if (phase := timeline.phases[number]).traits.conserving:
                # Midpoints see a brief pulse only from short steps, which one side has already.
                even[number] = balanced(even[number], phase.barriers)
        plain = self.solved(timeline.on(even))
        grids = {}
        for number in (n for n in _damping(timeline) if _starts_suddenly(plain, n)):
            grid = plain.timeline.grid(number)
            delays = self.moments[number] - grid[0]
            first = delays[delays > 0].min(initial=np.ptp(grid) / GRADING)
            grids[number] = graded(grid, first)
        if not grids:
            return plain
        steep = self.solved(plain.timeline.on(grids))
        if any(_is_over_at_once(plain, number) for number in grids):
            return self._with_resolved_starts(steep)
        # A start that is smooth on the scale of the shortest step was only badly resolved.
        return steep if any(_starts_suddenly(steep, number) for number in grids) else plain

    def _with_resolved_starts(self, steep: Solved) -> Solved:
        """The solution with first steps so short that they follow the change of the state.

        A step that is far too long brings the state to rest, also where it would really grow or
        oscillate, and so do its halves. If no step follows the change, it is a true jump.
        """
        deeper = steep
        for _ in range(MOST_GRADINGS):
            timeline = deeper.timeline
            if not (phases := [n for n in _damping(timeline) if _is_over_at_once(deeper, n)]):
                return deeper
            try:
                deeper = self.solved(_graded_further(timeline, phases))
            except SolveError:  # a constraint that jumps can make a very short step singular
                self.failures = 0
                break
        return steep

    def solved(self, timeline: Timeline) -> Solved:
        """The solution on this timeline, or on a finer one if some step or reading fails."""
        while True:
            try:
                trajectory = self.solve(timeline)
            except SolveError as error:
                timeline = self._after_failure(timeline, error)
                continue
            # Long steps overshoot, which can leave the logarithm of a decaying state undefined.
            space, readings = trajectory.readout.codomain, trajectory.value
            infinite = allsum(timeline.layout.comm, np.sum(~np.isfinite(readings)))
            undefined = infinite or not self.goal.can_judge(space, readings)
            if not undefined or self.undefined == MOST_UNDEFINED or timeline.size > MOST_STEPS:
                return Solved(timeline, trajectory)
            self.undefined += 1
            timeline = _all_halved(timeline)

    def _after_failure(self, timeline: Timeline, error: SolveError) -> Timeline:
        """The timeline with the step that failed cut in four. Raises if that cannot help."""
        self.failures += 1
        place = None if error.step is None else timeline.locate(error.step)
        if place is None:
            raise error
        if self.failures > MOST_FAILURES or timeline.size > MOST_STEPS:
            error.args = (f"{error} {SHORTER_STEPS_FAILED}",)
            raise error
        number, position = place
        grid = timeline.grid(number)
        lengths = np.diff(grid)
        # The cause may be an error of earlier steps, so every second failure halves the longest.
        halvings = halvings_to(lengths, lengths.max() / (1 if self.failures % 2 else 2))
        if self.failures > 1 and grid[position] >= self.failed_until:
            # The last cut helped, but only there. So the steps that follow are too long as well.
            halvings[position:] = halvings_to(lengths[position:], lengths[position] / 2)
        halvings[position], self.failed_until = 2, grid[position + 1]
        return _halved(timeline, {number: halvings})

    @announced("choosing time steps")
    def refined(self, coarse: Solved) -> Timeline:
        """The timeline of this solution if it meets the goal, or else a finer one that does."""
        before, rippled, best = np.inf, None, None
        for attempt in range(MOST_ROUNDS):
            timeline, readings = coarse.timeline, coarse.trajectory.value
            fine = self._reference(coarse, singular := _singular_starts(coarse))
            space = coarse.trajectory.readout.codomain
            state = StateError(coarse, fine, self.moments, self.goal.tolerance(space, readings))
            excess, w = self.goal.excess(space, readings, fine.trajectory.value, state.relative)
            best = _fallback(best, state, excess, attempt)
            self.changes, worst, lost = state.changes, float(max(excess, state.excess)), {}
            if not worst > 1:
                if not (lost := self._lost_waves(state)):
                    return timeline
                worst, state.relative = np.inf, max(max(sizes.values()) for sizes in lost.values())
                # Ripples that the noise does not hide could move an estimate, so a fit keeps them.
                harmless = self.goal.tolerates(0.0) or state.relative < self._precision(state)
                if rippled is None and state.relative < RIPPLES and harmless:
                    rippled = timeline, state.relative
            stalled = not lost and worst > 0.8 * before
            limit = max(MOST_STEPS, 8 * sum(len(p.stops) for p in timeline.adaptive.values()))
            # The steps of a conserving scheme would all double.
            room = (limit if _damping(timeline) else limit / 2) / timeline.size
            if best and (room < 1 or attempt == best.attempt + FUTILE_ROUNDS):
                return best.timeline if self.goal.tolerates(best.error) else _despite_rounding(best)
            if room < 1 or (stalled and 0 < state.relative < UNREACHABLE < before):
                break
            halvings = {n: _around(timeline.grid(n), sizes) for n, sizes in lost.items()}
            halvings = halvings or _for_error(state, excess, w, stalled, room)
            too_long = [n for n in singular if n in halvings and halvings[n][0]]
            finer = _graded_further(_halved(timeline, halvings), too_long)
            if rippled and finer.size > max(RIPPLE_STEPS, RIPPLE_GROWTH * rippled[0].size):
                return _despite_ripples(*rippled)
            if self.goal.checked_again and worst < PREDICTABLE and best is None:
                return finer
            same = all(np.array_equal(finer.grid(n), fine.timeline.grid(n)) for n in finer.adaptive)
            coarse, before = fine if same else self.solved(finer), worst
        if self.goal.tolerates(state.relative):
            return timeline
        if not _damping(timeline) and state.relative < RIPPLES and self.goal.tolerates(0.0):
            return _despite_ripples(timeline, state.relative)
        fault = f"their error is still {worst:.3g} times too large"
        fault = "a fast oscillation is still damped away" if lost else fault
        raise SolveError(
            f"With {timeline.size} time steps, {fault}. The solution may be chaotic, or the noise "
            "level too small. To choose the steps yourself, give them as times= and name a scheme, "
            'such as scheme="sdirk3", or "midpoint4" for waves.'
        )

    def _reference(self, coarse: Solved, singular: list[int]) -> Solved:
        """The solution to measure the error against: all steps halved, and singular starts more."""
        halved, failures = _all_halved(coarse.timeline), self.failures
        if singular:
            try:
                return self.solved(_graded_further(halved, singular))
            except SolveError:  # a constraint that jumps can make a very short step singular
                self.failures = failures
        return self.solved(halved)

    def _precision(self, state: StateError) -> float:
        """The relative error that the goal allows the readings."""
        trajectory = state.coarse.trajectory
        space, readings = trajectory.readout.codomain, trajectory.value
        return 1 / max(self.goal.excess(space, 2 * readings, readings, 0.0)[0], 1.0)

    def _lost_waves(self, state: StateError) -> dict[int, dict[int, float]]:
        """For each phase that loses an oscillation, what `lost_waves` finds."""
        timeline, trajectory = state.coarse
        space, readings = trajectory.readout.codomain, trajectory.value
        # The readings may need to be more precise than the state is asked to be.
        precision = self._precision(state)
        tolerance = max(FAINTEST_WAVE, min(precision, self.goal.tolerance(space, readings)))
        found = {number: lost_waves(state, number, tolerance) for number in _damping(timeline)}
        return {number: sizes for number, sizes in found.items() if sizes}


def _despite_ripples(timeline: Timeline, error: float) -> Timeline:
    message = (
        f"With {timeline.size} time steps, the solution has a relative error of about {error:.1g} "
        "in oscillations that are too fast to follow. Smoother data excite fewer of them. To "
        'choose the steps yourself, give them as times= and name scheme="midpoint4".'
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return timeline


def _fallback(
    best: Fallback | None, state: StateError, excess: float, attempt: int
) -> Fallback | None:
    """Once all else is accurate, magnify the faint changes in `state`, and keep the best grid.

    A small change on a large offset has few digits, and more steps lose more of them. So its
    accuracy is sought last, and may be out of reach.
    """
    accurate = max(excess, state.excess) <= 1
    if accurate or best:
        state.magnify_faint_changes()
    if state.excess <= 1:
        return None
    if accurate and (best is None or state.relative < 0.8 * best.error):
        return Fallback(state.coarse.timeline, attempt, state.relative, state.faint)
    return best


def _despite_rounding(best: Fallback) -> Timeline:
    message = (
        f"With {best.timeline.size} time steps, the solution has an error of about "
        f"{best.error:.1g} of its change, and shorter steps do not lower it. That change is only "
        f"{best.faint:.1g} of the state, so rounding may be the cause. Solve for the difference "
        "from the constant part."
    )
    if best.faint > DRIFT:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return best.timeline


def _for_error(
    state: StateError, excess: float, w: Array, stalled: bool, room: float
) -> dict[int, Indices]:
    """How often to halve the steps of each phase, for the errors of the state and the readings."""
    coarse, timeline = state.coarse, state.coarse.timeline
    # If the last round gained little, the estimates have missed the cause: halve all steps.
    halvings = np.full(timeline.plan.count, int(stalled))
    if excess > 1 and _damping(timeline):
        halvings = np.maximum(halvings, _halvings(coarse, excess, w, {}))
    if state.excess > 1 and _damping(timeline):
        halvings = np.maximum(halvings, _halvings(coarse, state.excess, 0 * w, state.loads()))
    by_phase = {number: halvings[timeline.levels[number][1:]] for number in timeline.adaptive}
    for number in by_phase.keys() - _damping(timeline):
        evenly = _even_halvings(timeline.grid(number), max(excess, state.excess), room)
        by_phase[number] = np.maximum(by_phase[number], evenly)
    return by_phase


def _around(grid: Array, intervals: Iterable[int]) -> Indices:
    """The halvings that make some steps four times shorter, and as short for a while after."""
    lengths, longest = np.diff(grid), np.full(len(grid) - 1, np.inf)
    for interval in intervals:
        near = grid[:-1] - grid[0] < FOLLOWED_FOR * (grid[interval + 1] - grid[0])
        longest[near] = np.minimum(longest[near], lengths[interval] / 4)
    return np.minimum(halvings_to(lengths, longest), MOST_HALVINGS)


def _damping(timeline: Timeline) -> list[int]:
    """The phases whose steps are chosen for a scheme that damps what it cannot follow."""
    return [number for number, phase in timeline.adaptive.items() if not phase.traits.conserving]


def _even_halvings(grid: Array, excess: float, room: float) -> Indices:
    """How often to halve each step of a scheme of fourth order, for an error `excess` times less.

    Args:
        room: Half the factor by which the number of steps may still grow.
    """
    count = min(np.ceil(np.log2(SAFETY * excess) / 4), MOST_HALVINGS, 1 + int(np.log2(room)))
    return halvings_to(np.diff(grid), np.diff(grid).max() / 2**count)


def _starts_suddenly(solved: Solved, number: int) -> bool:
    start, end = solved.timeline.levels[number][:2]
    states = np.array([solved.trajectory.combination([n], [1.0]) for n in range(start, end + 1)])
    vectors = np.array([local_errors(states)[-1], states[-1] - states[0], states[-1]])
    error, change, size = component_norms(solved.timeline.layout, vectors)
    return bool((error > SUDDEN * change + ROUNDING * size.max()).any())


def _singular_starts(solved: Solved) -> list[int]:
    """The phases that start suddenly and hold the time, so that a term may be like `1/√t`.

    The error of the first step then never fades, and halving that step hardly lowers it.
    """
    phases = solved.timeline.phases
    timed = (n for n in _damping(solved.timeline) if phases[n].holds_time)
    return [number for number in timed if _starts_suddenly(solved, number)]


def _graded_further(timeline: Timeline, phases: Iterable[int]) -> Timeline:
    grids = {number: timeline.grid(number) for number in phases}
    grids = {n: graded(grid, (grid[1] - grid[0]) / GRADING) for n, grid in grids.items()}
    return timeline.on(grids) if grids else timeline


def _is_over_at_once(solved: Solved, number: int) -> bool:
    """Whether the state changes in the first two steps of a phase, and hardly at all after them."""
    levels = solved.timeline.levels[number]
    looked_at = [*levels[:3], *sampled(levels[3:])]
    states = np.array([solved.trajectory.combination([n], [1.0]) for n in looked_at])
    vectors = (states[1:3] - states[0], states[2:] - states[2], states)
    early, late, size = (component_norms(solved.timeline.layout, v).max(axis=0) for v in vectors)
    rounding = ROUNDING * size.max()
    return bool((early > rounding).any() and (late <= AT_REST * early + rounding).all())


def _halvings(coarse: Solved, excess: float, w: Array, loads: Mapping[int, Array]) -> Indices:
    """How often to halve each step, so that an error falls by the factor `excess`.

    A halving divides a step's contribution by 8, and each of its parts has a sixteenth. The fewest
    steps are needed when all contribute equally, so those above a common level are halved. The
    level is lowered until the prediction meets the goal.
    """
    timeline = coarse.timeline
    ends = np.concatenate([timeline.levels[number][1:] for number in _damping(timeline)])
    shares = contributions(coarse.trajectory, w, loads)[ends]
    halvings = np.zeros(timeline.plan.count, int)
    if not shares.sum() > 1e-3:  # they should add up to 1 or more, so the error has another cause
        return halvings + 1
    for level in shares.max() * 0.7 ** np.arange(1, 60):
        counts = np.ceil(np.log2(np.maximum(shares / level, 1)) / 4)
        halvings[ends] = np.minimum(counts, MOST_HALVINGS)
        if np.sum(shares / 8.0**counts) <= shares.sum() / (SAFETY * excess):
            break
    return halvings


def _all_halved(timeline: Timeline) -> Timeline:
    return timeline.on({n: subdivided(timeline.grid(n), 1) for n in timeline.adaptive})


def _halved(timeline: Timeline, halvings: Mapping[int, Indices]) -> Timeline:
    grids = {n: subdivided(timeline.grid(n), counts) for n, counts in halvings.items()}
    return timeline.on({n: balanced(grid, timeline.phases[n].stops) for n, grid in grids.items()})
