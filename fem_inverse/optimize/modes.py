"""The search for other local minima of a cost with few unknowns, by short fits from the prior.

Most starts lead back to a minimum that is known. Such a fit ends as soon as that minimum's parabola
describes the cost, so a linear model needs one gradient for each start, and no fit.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from fem_inverse.errors import SolveError
from fem_inverse.maps import FunctionMap, Linear, Linearization
from fem_inverse.problem.objective import Objective, Point, is_few, small_blocks
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Run
from fem_inverse.runtime.counters import Counts
from fem_inverse.spaces import Array

from .descent import descend, find_mode
from .fit import Fit
from .starts import hollows, scattered, search_region, strata

STARTS, MAX_STARTS = 16, 256
"""The first round of starts has one in each sixteenth of each unknown's prior."""
UNSEEN = 0.01
"""Starts are added until the basins that none has met are expected to hold this share of the prior.
After n starts and w minima it is `w (w + 1) / (n (n - 1))`: Boender and Rinnooy Kan, "Bayesian
stopping rules for multistart global optimization methods", Mathematical Programming 37, 1987."""
TOLERANCE, MAX_ITERATIONS = 1e-6, 50
"""Of each fit. They put a minimum well within a standard deviation, which is all that is needed."""
AGREEMENT = 0.3
"""A parabola describes the cost if it is right to this share: Newton's method then contracts."""
BARRIER = 0.1
"""Two ends of fits are one minimum if the cost between them exceeds both by less than this."""
RIDGE = 1e-10
"""The share of its diagonal that is added to a Hessian, so that a singular one can be inverted."""
FREE_WORK = 1000
"""A search may always take this much `work`, however quick the fit was. It is enough for the starts
of a steady model with a few unknowns."""
WELL_COVERED = 3
"""With up to so many unknowns, a few hundred points come near every valley, and so are scanned."""
SIDE, SCAN, DENSER, MOST_HOLLOWS = 12, 128, 8, 32
"""The scan has so many points to a side, up to a limit, and so many times more where there are
several minima. Fits then start at so many of its lowest hollows."""
RUGGED_WORK = 8000
"""Such a search may take this much `work` once it has met a second minimum, as more are likely."""
LOW_RISE = 5.0
"""Gauss-Newton crawls where a reading's slope vanishes. If it has stopped this near to the least
cost, Newton's method goes on from there."""
HOPELESS_RISE, MOST_FREED = 100.0, 3
"""The fields are fitted again at so many minima of the scalars, if their cost is within that of the
first. Each takes about as long as a fit."""


@dataclass(eq=False)
class Mode:
    """A local minimum.

    Attributes:
        hessian, covariance: The Gauss-Newton Hessian, and its inverse.
        level: Whether that Hessian is singular, as on a level ridge or a plateau.
        hits: The number of starts that led to it.
    """

    x: Array
    cost: float
    gradient: Array
    hessian: Array
    covariance: Array
    level: bool
    hits: int = 0

    @classmethod
    def at(cls, point: Point) -> "Mode":
        units = np.eye(point.space.size)
        if not np.isfinite(hessian := point.gauss_newton(units)).all():
            raise SolveError("The Hessian of the cost is not finite here.")
        scales = np.where(hessian.diagonal() > 0, hessian.diagonal(), point.space.weights) ** -0.5
        values, vectors = np.linalg.eigh(scales * hessian * scales[:, None])
        covariance = scales * (vectors / values.clip(RIDGE) @ vectors.T) * scales[:, None]
        return cls(point.x, point.value, point.gradient, hessian, covariance, values[0] < RIDGE)

    def describes(self, point: Point) -> bool:
        """Whether its parabola has the cost and the gradient of a point.

        Each unknown is judged by itself, or a well-determined one would hide the others.
        """
        offset, deviations = point.x - self.x, np.sqrt(self.covariance.diagonal())
        rise = offset @ (self.gradient + self.hessian @ offset / 2)
        if abs(point.value - self.cost - rise) > AGREEMENT * (1 + abs(rise)):
            return False
        miss = self.covariance @ (point.gradient - self.gradient) - offset
        return bool((abs(miss) <= AGREEMENT * (abs(offset) + deviations)).all())


@dataclass(frozen=True)
class ModeSearch:
    """The outcome of `find_modes`.

    Attributes:
        modes: The minimum that was given, and then the others by rising cost.
        starts: The number of starts from the prior.
        spent: The `work` that it has taken on this rank.
        scanned: The number of points whose cost was scanned for hollows.
    """

    modes: list[Mode]
    starts: int
    spent: int = 0
    scanned: int = 0

    @property
    def complete(self) -> bool:
        """False while further starts are likely to meet new minima."""
        found = len(self.modes)
        return found == 1 or found * (found + 1) <= UNSEEN * self.starts * (self.starts - 1)


_searches: WeakKeyDictionary[Fit, dict[tuple[str, ...], ModeSearch]] = WeakKeyDictionary()
"""How far the search around each fit has come, by the names of the unknowns that it varies."""


def work(counts: Counts) -> int:
    """The measure of a search's budget. Linearisations count for models that solve nothing."""
    return counts.solves + counts.linearizations


def budget_beside(fit: Fit, method: Counts) -> float:
    """The work that a search may take unasked: that of the fit, or of the method that it checks."""
    return max(FREE_WORK, work(fit.counts), work(method))


def check_search(search: object) -> None:
    """Refuse a `search=` argument that is neither a switch nor a number of starts."""
    if not (
        search is None or (isinstance(search, int | np.integer | np.bool_) and int(search) >= 0)
    ):
        raise ValueError(f"search must be a number of starts, or 0 for none, not {search!r}.")


class _Known(Exception):
    """Ends a fit that has come into the basin of a known minimum."""


def find_modes(
    problem: Problem,
    x: Array,
    objective: Objective | None = None,
    starts: int = STARTS,
    guesses: Iterable[Array] = (),
    most: int = MAX_STARTS,
    budget: float = np.inf,
    fit: Fit | None = None,
) -> ModeSearch:
    """Search for minima other than `x`, if the unknowns are few (see `is_few`). Collective.

    The search keeps to the region of any surrogate, and so never solves its full model.

    Args:
        objective: What is minimised; by default the problem's cost.
        starts: The number of starts in each round, a power of two. If the first round finds no
            other minimum, it is the only one.
        guesses: More points to start from.
        most: The limit on the starts.
        budget: The search ends once it has taken this much `work`, even within a start.
        fit: The fit that `x` is from. The search then goes on from where the last one for that fit
            ended, whose starts and work count as its own.
    """
    objective = objective or problem
    region = search_region(problem, objective.space, x)
    inside = Objective(objective.cost @ Linear(region, region, np.array, np.array), problem.prior)
    inside.cost_scale = problem.cost_scale
    kept, key = {} if fit is None else _searches.setdefault(fit, {}), tuple(region.blocks)
    earlier = kept.get(key) or ModeSearch([Mode.at(inside.at(x))], 0)
    modes, count = [replace(mode) for mode in earlier.modes], earlier.starts
    shares, scanned = strata(DENSER * SCAN, region.size), earlier.scanned
    varied = region.ones(name for name in region.blocks if name not in problem.noise_unknowns) > 0
    least_scan = min(SIDE ** int(varied.sum()), SCAN) if varied.sum() <= WELL_COVERED else 0
    with Run("search for modes", region.comm) as run, np.errstate(all="ignore"):

        def spare() -> float:
            allowed = max(budget, RUGGED_WORK) if least_scan and len(modes) > 1 else budget
            return allowed - problem.everyone.allreduce(earlier.spent + work(run.counts), MPI.MAX)

        def exhausted(*_: object) -> bool:
            return spare() <= 0

        def scan(size: int) -> None:
            costs, kept_for_fits = np.zeros(0), spare() / 2
            while len(costs) < size and (spare() > kept_for_fits or np.isinf(budget)):
                costs = np.append(costs, inside.cost.values(drawn[len(costs)][None]))
            rows = problem.everyone.bcast(hollows(shares[: len(costs), varied], costs))
            for row in rows[rows >= count][:MOST_HOLLOWS]:
                _fit(inside, drawn[row], modes, run, exhausted)

        std = np.sqrt(modes[0].covariance.diagonal()) * (not modes[0].level)
        drawn = region.clip(scattered(problem, region, modes[0].x, std, shares))
        for guess in guesses:
            _fit(inside, region.clip(guess), modes, run, exhausted)
        while not exhausted():
            # A start that has needed no step has found the cost to be the first mode's parabola.
            is_bent = run.counts.linearizations > count - earlier.starts
            size = least_scan * (DENSER if len(modes) > 1 else is_bent)
            is_done = count > 0 and count % starts == 0 and ModeSearch(modes, count).complete
            if count >= starts and scanned < size:
                scan(scanned := size)
            elif is_done or count >= min(most, MAX_STARTS):
                break
            else:
                count += _fit(inside, drawn[count], modes, run, exhausted)
        others = sorted(modes[1:], key=lambda mode: mode.cost)
        spent = earlier.spent + work(run.counts)
        kept[key] = ModeSearch([modes[0], *others], count, spent, scanned)
        return kept[key]


def searched_scalars(problem: Problem) -> list[str]:
    """The unknowns that `other_minima` varies; none if they are too many, or only the noise's."""
    names = small_blocks(problem.space)
    some = any(name not in problem.noise_unknowns for name in names)
    return names if some and is_few(problem.space.part(*names)) else []


def other_minima(problem: Problem, x: Array, **options: Any) -> tuple[Array, Array, int]:
    """Minima other than `x`, their costs above that at `x`, and the number of starts. Collective.

    Any fields are held as they are in `x` while `find_modes`, which takes the options, searches the
    scalars. They are then fitted too. That finds a scalar's mirror image, but no mode of a field.
    """
    if not (names := searched_scalars(problem)):
        return np.zeros((0, len(x))), np.zeros(0), 0
    fields = {name: value for name, value in problem.entries(x).items() if name not in names}
    varied = problem.space.ones(names) > 0
    found = find_modes(problem.fix(**fields) if fields else problem, x[varied], **options)
    (first, *others), points, rises = found.modes, [], []
    for mode in others[: MOST_FREED if fields else None]:
        point, rise = x.copy(), mode.cost - first.cost
        point[varied] = mode.x
        if fields and rise < HOPELESS_RISE:
            with suppress(SolveError):
                end = find_mode(problem, point)
                point, rise = end.x, end.value - problem.at(x).value
            home, away = (d @ first.hessian @ d for d in point[varied] - [first.x, mode.x])
            if home < away:  # with the fields free, no barrier holds it
                continue
        points.append(point)
        rises.append(rise)
    return np.reshape(points, (len(points), len(x))), np.array(rises), found.starts


def _fit(
    objective: Objective, start: Array, modes: list[Mode], run: Run, exhausted: Callable[..., bool]
) -> bool:
    """Descend from a start, and count a hit for the minimum that it leads to, which may be new.

    It returns False if the budget may have cut the descent short.
    """

    def stop_if_known(point: Point, _: object = None) -> None:
        for mode in (mode for mode in modes if mode.describes(point)):
            mode.hits += 1
            raise _Known

    def within_budget(x: Array) -> Linearization:
        if exhausted():  # one line search far from a minimum can take more solves than a whole fit
            raise SolveError("The search for modes has used up its budget.")
        return objective.cost.at(x)

    limited = Objective(
        FunctionMap(objective.space, objective.cost.codomain, within_budget), objective.prior
    )
    limited.cost_scale = objective.cost_scale
    try:
        for method in ("gauss_newton", "newton"):
            limits = TOLERANCE, MAX_ITERATIONS, stop_if_known
            end = descend(limited, start, method, *limits, run, None, gives_up=exhausted)
            start, rise = end.point.x, end.point.value - min(mode.cost for mode in modes)
            if end.converged or rise > LOW_RISE or exhausted():
                break
        if end.converged or rise < -BARRIER:
            new = Mode.at(end.point)
            nearest = min(modes, key=lambda old: (old.x - new.x) @ new.hessian @ (old.x - new.x))
            twins = (old for old in modes if new.level and abs(old.cost - new.cost) < BARRIER)
            if (mode := next(twins, None)) is None:
                mode = nearest if _joined(objective, nearest, new) else new
            mode.hits += 1
            modes += [new] * (mode is new)
    except _Known:
        return True
    except SolveError:
        pass
    return not exhausted()


def _joined(objective: Objective, old: Mode, new: Mode) -> bool:
    """Whether a new minimum is no lower than an old one, and no barrier lies between them."""
    if new.cost < old.cost - BARRIER:
        return False
    # The shares are irrational, so that they do not fall on the minima of a periodic cost.
    between = old.x + np.outer([0.382, 0.618, 0.854], new.x - old.x)
    return bool((objective.cost.values(between) < max(old.cost, new.cost) + BARRIER).all())
