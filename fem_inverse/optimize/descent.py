"""The one loop of all descent methods: direction, line search, and the tests for stopping."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.objective import FEW, Objective, Point
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.spaces import Array, Vector

from .active_set import advance, held
from .newton import Direction, newton_search
from .quasi_newton import QuasiNewton

METHODS = ("newton", "gauss_newton", "lbfgs")
SHORT = 0.5
FLAT = 1e-9
"""Relative changes of the cost below this may be the solvers' noise, so slopes judge the step."""


class Iterate(NamedTuple):
    """The cost, the gradient's norm on the free entries, and the step fraction that led here."""

    cost: float
    gradient_norm: float
    fraction: float


@dataclass(frozen=True, eq=False)
class Descent:
    """Where a descent ended, and why."""

    point: Point
    converged: bool
    reason: str
    history: list[Iterate]


@dataclass(frozen=True, eq=False)
class Progress:
    """All that a descent needs to go on as if it had never stopped."""

    x: Vector
    history: list[Iterate]
    fraction: float
    moved: float
    pairs: list[tuple[Vector, Vector]]
    memory: dict[str, Any]


def descend(
    objective: Objective,
    start: Array | Point,
    method: str = "newton",
    tolerance: float = 1e-8,
    max_iterations: int | None = None,
    callback: Callable[[Point, Iterate], None] | None = None,
    saved: Checkpoint | None = None,
    key: str = "descent",
) -> Descent:
    """Minimise an objective within the bounds of its space; see `minimize`. Collective.

    Args:
        saved, key: Where to keep the progress, and to resume from.
    """
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose one of {METHODS}.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}.")
    space = objective.space
    search = (
        QuasiNewton(objective)
        if method == "lbfgs"
        else newton_search(objective, method != "newton")
    )
    if max_iterations is None:
        max_iterations = 2000 if method == "lbfgs" else 200
    history: list[Iterate] = []
    fraction = moved = 0.0
    if saved is not None and (kept := saved.load(key)) is not None:
        start, history, fraction, moved = kept.x, kept.history, kept.fraction, kept.moved
        vars(search).update(kept.memory, pairs=kept.pairs)
    point = start if isinstance(start, Point) else objective.at(space.clip(start))
    while True:
        if saved is not None:
            memory = {k: v for k, v in vars(search).items() if k not in ("objective", "space")}
            pairs = memory.pop("pairs", [])
            saved.save(key, Progress(point.x, history, fraction, moved, pairs, memory))
        norm = space.dual_norm(~held(space, point.x, point.gradient) * point.gradient)
        history.append(Iterate(point.value, norm, fraction))
        if callback is not None:
            callback(point, history[-1])
        fallen = norm / history[0].gradient_norm if norm else 0.0
        done = not norm or (
            fallen <= tolerance and _settled(history, moved, space.norm(point.x), tolerance)
        )
        trial, fraction = _overlooked(objective, point, tolerance) if done else (None, 0.0)
        if done and trial is None:
            return Descent(point, True, f"the gradient fell by a factor of {fallen:.1e}", history)
        if len(history) > max_iterations:
            reason = f"max_iterations ran out, with the gradient down by {fallen:.0e}"
            return Descent(point, False, reason, history)
        # Loose solves would waste Newton steps, as each must find the large eigenvalues again.
        forcing = min(0.03, max(np.sqrt(fallen), 0.1 * tolerance / fallen))
        while trial is None:
            direction = search.direction(point, forcing)
            # What the step promises to gain, and how far it moves, as shares of cost and of x.
            gain = -space.pair(point.gradient, direction.step) / max(abs(point.value), 1e-300)
            reach = space.norm(direction.step) / max(space.norm(point.x), 1e-300)
            spent = 0 <= gain <= 1e-17 or reach <= 1e-15
            trial, fraction, cause = (
                (None, 0.0, "") if spent else _line_search(objective, point, direction)
            )
            if trial is not None:
                if method != "lbfgs" and fraction < SHORT and _crawling(history):
                    trial, fraction = _leap(objective, point, direction, trial) or (trial, fraction)
                break
            if 0 <= gain <= FLAT or reach <= FLAT:
                trial, fraction = _overlooked(objective, point, tolerance)
                if trial is not None:
                    break
                return Descent(
                    point, True, "the cost is least to the accuracy of the solves", history
                )
            if not search.forget():
                return Descent(point, False, f"no step lowers the cost. {cause}", history)
        search.accept(point, trial, fraction)
        point, moved = trial, space.norm(trial.x - point.x)


def _crawling(history: list[Iterate]) -> bool:
    """Whether the last 1, 4, 16, ... steps were short, so that leaps which fail grow rare."""
    short = sum(1 for _ in takewhile(lambda it: 0 < it.fraction < SHORT, reversed(history)))
    return short in (1, 4, 16, 64)


def _leap(
    objective: Objective, point: Point, direction: Direction, short: Point
) -> tuple[Point, float] | None:
    """A watchdog step: the full step, uphill, and then Gauss-Newton until it beats the short one.

    In a narrow, curved valley, as under a weak prior, only tiny straight steps lower the cost.
    """
    search = newton_search(objective, gauss_newton=True)
    with suppress(SolveError):
        far: Point | None = objective.at(advance(objective.space, point.x, direction.path(1.0)))
        for _ in range(10):
            if far is not None:
                far = _line_search(objective, far, search.direction(far, 0.01))[0]
            if far is not None and far.value < short.value:
                return far, 1.0
    return None


def _settled(history: list[Iterate], moved: float, size: float, tolerance: float) -> bool:
    """Whether the next step would change little. From a wild start, a fallen gradient misleads."""
    before, now = history[-2:]
    rate = min(1.0, now.gradient_norm / before.gradient_norm)
    gain = rate**2 * (before.cost - now.cost)
    return gain <= tolerance**1.5 * abs(now.cost) or rate * moved <= tolerance * size


def _overlooked(objective: Objective, point: Point, tolerance: float) -> tuple[Point | None, float]:
    """A better point, if a scalar only seems settled because its scale is far too small.

    Norms take the scales on trust. A Gauss-Newton step in the scalars does not depend on them.
    """
    space, x = objective.space, point.x
    small = [n for n, b in space.blocks.items() if b.distributed is None and b.size <= FEW]
    free = np.flatnonzero(space.join(dict.fromkeys(small, 1.0)) * ~held(space, x, point.gradient))
    gradient, step = point.gradient[free], np.zeros(space.size)
    if not gradient.any():
        return None, 0.0
    hessian = point.gauss_newton(1.0 * (np.arange(space.size) == free[:, None]))[:, free]
    if not np.isfinite(hessian).all():
        return None, 0.0
    scale = np.where(hessian.diagonal() > 1e-300, hessian.diagonal(), np.inf) ** -0.5
    inverse = np.linalg.pinv(scale * hessian * scale[:, None], 1e-12, hermitian=True)
    step[free] = -scale * (inverse @ (scale * gradient))
    least = max(tolerance, FLAT) * abs(point.value)
    far = np.abs(step) > tolerance * np.maximum(np.abs(x), 1e-16 * space.scales)
    if -gradient @ step[free] <= least or not far.any():
        return None, 0.0
    trial, fraction, _ = _line_search(objective, point, Direction.along(step))
    return (trial, fraction) if trial and trial.value < point.value - least else (None, 0.0)


def _line_search(
    objective: Objective, point: Point, direction: Direction
) -> tuple[Point | None, float, str]:
    """Backtrack until the cost falls enough. Gives the point and fraction, or why there is none."""
    space, fraction = objective.space, 1.0
    cause = "Is the model smooth here? Try check_derivatives."
    noise = FLAT * abs(point.value)
    for _ in range(40):
        x = advance(space, point.x, direction.path(fraction))
        slope, shrink = space.pair(point.gradient, x - point.x), 0.25
        if slope < 0:
            try:
                trial = objective.at(x)
                change = trial.value - point.value
                if fraction == 1 and -slope <= noise and change <= noise:
                    change = (slope + space.pair(trial.gradient, x - point.x)) / 2
                if change <= 1e-4 * slope:
                    trial.gradient  # noqa: B018 (an adjoint that fails rejects the step too)
                    return trial, fraction, ""
                shrink = float(np.clip(slope / (2 * (slope - change)), 0.1, 0.5))
            except SolveError as error:
                cause = str(error)
            trial = None  # type: ignore[assignment]  # frees its factorisations for the next
            if -slope <= 1e-16 * abs(point.value):
                break
        fraction *= shrink
    return None, 0.0, cause
