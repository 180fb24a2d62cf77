"""Time schemes, each a function from a time grid to steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.spaces import Array, Indices, Mask

from .steps import Step

Scheme = Callable[[float, float, float], Iterator[Step]]
"""The steps that cross one interval, from its start, its end and its length."""


def backward_euler(start: float, end: float, length: float) -> Iterator[Step]:
    """First order, L-stable."""
    yield Step(end, rate=(1 / length, -1 / length), reached=end)


def sdirk2(start: float, end: float, length: float) -> Iterator[Step]:
    """Second order and L-stable, with one operator for both stages.

    It is from R. Alexander, "Diagonally implicit Runge-Kutta methods for stiff O.D.E.'s", SIAM
    Journal on Numerical Analysis 14 (1977), 1006-1021.
    """
    gamma = 1 - np.sqrt(0.5)
    rate, carried = 1 / (gamma * length), (1 - gamma) / gamma
    inner = start + gamma * length
    yield Step(inner, rate=(rate, -rate), reached=inner, observable=False)
    yield Step(end, rate=(rate, -carried * rate, (carried - 1) * rate), reached=end)


def ssprk2(start: float, end: float, length: float) -> Iterator[Step]:
    """Heun's scheme: explicit, second order and strong-stability preserving."""
    rate = 1 / length
    yield Step(start, state=(0.0, 1.0), rate=(rate, -rate), reached=end, observable=False)
    yield Step(end, state=(0.0, 1.0), rate=(2 * rate, -rate, -rate), reached=end)


# Each scheme comes with the number of earlier states from which Newton's start is extrapolated.
# Inner stages are only first-order accurate, so more of them would not predict better.
SCHEMES: dict[str, tuple[Scheme, int]] = {
    "backward_euler": (backward_euler, 3),
    "sdirk2": (sdirk2, 2),
    "ssprk2": (ssprk2, 1),
}


def time_grid(times: ArrayLike) -> Array:
    """The times as an array, provided that they are finite and increase."""
    grid = np.array(times, dtype=float)
    if grid.ndim != 1 or len(grid) < 2 or not np.isfinite(grid).all() or (np.diff(grid) <= 0).any():
        raise ValueError(
            "times must hold at least two finite, strictly increasing values, starting with the "
            "initial time. Try np.linspace(0, end, steps + 1)."
        )
    return grid


def march(scheme: str, grid: Array) -> list[Step]:
    """The steps of a scheme on a grid."""
    if scheme not in SCHEMES:
        raise ValueError(f"There is no scheme {scheme!r}. Choose one of {list(SCHEMES)}.")
    cross, history = SCHEMES[scheme]
    steps, past = [], [float(grid[0])]
    for start, end, length in zip(grid[:-1], grid[1:], _lengths(grid), strict=True):
        for step in cross(float(start), float(end), float(length)):
            assert step.reached is not None
            steps.append(replace(step, predictor=_extrapolation(past, step.reached)))
            past = [step.reached, *past][:history]
    return steps


def _lengths(grid: Array) -> Array:
    """Step lengths, made equal where they differ by rounding so that they share an operator."""
    lengths = np.diff(grid)
    spacing = 8 * np.spacing(np.maximum(np.abs(grid[1:]), np.abs(grid[:-1])))
    # A sum of many steps, or a grid read from text, is rounded more coarsely than one number.
    tolerance = np.minimum(np.maximum(spacing, 1e-11 * lengths), 1e-6 * lengths)
    shared = -np.inf
    for index in np.argsort(lengths, kind="stable"):
        if lengths[index] - shared > tolerance[index]:
            shared = lengths[index]
        lengths[index] = shared
    return lengths


def _extrapolation(past: list[float], time: float) -> tuple[float, ...]:
    """The weights of polynomial extrapolation from past times, of which the latest comes first.

    The oldest times are left out until all weights are below 10, so errors are not magnified more.
    """
    weights = [1.0] * len(past)
    for i, known in enumerate(past):
        for other in past[:i] + past[i + 1 :]:
            weights[i] *= (time - other) / (known - other)
    return tuple(weights) if max(map(abs, weights)) < 10 else _extrapolation(past[:-1], time)


def rounding(*grids: Array) -> float:
    """How far a time may miss an end of these grids, and still count as that end.

    A sum of a million steps is rounded to about 1e-10 of the span, and a large time to its last
    digits. The shortest span decides, so that a short stage is not lost beside a long one.
    """
    shortest = min(grids, key=lambda grid: grid[-1] - grid[0])
    return 1e-9 * (shortest[-1] - shortest[0]) + 4 * np.spacing(np.abs(shortest[[0, -1]]).max())


def covers(grid: Array, times: Array) -> Mask:
    """Which times lie on the grid's span, up to rounding."""
    slack = rounding(grid)
    return (times >= grid[0] - slack) & (times <= grid[-1] + slack)


def bracket(grid: Array, times: Array, what: str) -> tuple[Indices, Indices, Array]:
    """The grid points before and after each time, and the later one's share in between."""
    if not (inside := covers(grid, times)).all():
        raise ValueError(
            f"The time {times[~inside][0]:g} is outside {what}, which runs from {grid[0]:g} to "
            f"{grid[-1]:g}. Extend it, or check the unit of time."
        )
    later = np.clip(np.searchsorted(grid, times), 1, len(grid) - 1)
    share = np.clip((times - grid[later - 1]) / (grid[later] - grid[later - 1]), 0, 1)
    # A time that misses a grid point by rounding reads that one level only.
    return later - 1, later, np.where(np.minimum(share, 1 - share) < 1e-9, share.round(), share)
