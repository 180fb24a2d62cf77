"""Finding the unknowns that have run away, towards zero or infinity, as the cost levelled off."""

from typing import NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.objective import Point, small_blocks, unit_vectors
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array

from .scaling import SINGULAR, logarithms, magnitude

FAR = float(np.log(100))
"""Only a scalar that has moved by more than a factor of 100 is examined, so that most fits pay
nothing. A cost that levels off is not least to the tolerance before that."""
LEVEL = 1e-6
"""A cost is level if a factor of ten changes it by less than this part of it."""
SHARE = 0.05
"""An entry belongs to a runaway if it moves by this share of the entry that moves most."""
EXACT_FIT = 1e-11
"""A noise level below this part of the readings is the error of the solves, and no estimate."""


@stored("Runaway")
class Runaway(NamedTuple):
    """An entry of a Scalar whose best value lies at an end of its range that it cannot reach.

    Attributes:
        name, entry: The unknown, and the index in its flattened value.
        direction: 1 if it grows without bound. -1 if it falls, to zero if it has `log=True`.
    """

    name: str
    entry: int
    direction: int

    def doubt(self, problem: Problem) -> Doubt:
        parameter = problem.parameters[self.name]
        name = repr(self.name) + (f"[{self.entry}]" if parameter.block.size > 1 else "")
        end = "grows to infinity" if self.direction > 0 else "falls to minus infinity"
        end = "falls to zero" if parameter.log and self.direction < 0 else end
        advice = "Fix it, bound it or give it a prior"
        if self.name in problem.noise_unknowns:
            return Doubt("runaway", f"{name} {end}, so the readings do not tell it. {advice}")
        cause = "as the cost levels off, so its value means nothing"
        return Doubt("runaway", f"{name} {end} {cause}. {advice}, or profile it for a limit")


def runaways(problem: Problem, point: Point) -> tuple[Runaway, ...]:
    """The scalars that have run away on the way from the declared start to here. Collective."""
    space, signs = problem.space, _level_way(problem, point)
    for noise in problem.noise.values():
        if noise.level in problem.parameters and noise.count:
            level = problem.entries(point.x)[noise.level][0]
            size = np.sqrt(noise.space.pair(noise.values, noise.values) / noise.count)
            if problem.parameters[noise.level].limits[0][0] < level < EXACT_FIT * size:
                signs[space.slices[noise.level]] = -1
    parts = space.split(signs)
    found = ((name, entry) for name in small_blocks(space) for entry in np.flatnonzero(parts[name]))
    return tuple(Runaway(name, int(entry), int(parts[name][entry])) for name, entry in found)


def _level_way(problem: Problem, point: Point) -> Array:
    """For each entry, the sign of a way on which the cost is level ahead, and higher behind.

    All changes are relative here, as those of a logarithm are. The way is the part of the distance
    travelled that lies in the null space of the Gauss-Newton matrix. So it also finds entries that
    run away together, as two do whose ratio alone is determined.
    """
    space, x, start, none = problem.space, point.x, problem.initial, np.zeros(problem.space.size)
    small, logs = small_blocks(space), logarithms(space)
    growth = np.log(np.maximum(np.abs(x) / np.maximum(np.abs(start), space.scales), 1.0))
    travel = np.where(logs, x - start, growth) * space.ones(small)
    outward = np.sign(np.where(logs, travel, x))
    travel[np.isfinite(np.where(outward > 0, space.upper, space.lower))] = 0.0
    if not space.any(np.abs(travel) > FAR):
        return none
    units = unit_vectors(space, small)
    changes = units * np.where(logs, 1.0, x)
    matrix = np.nan_to_num(space.pair(point.gauss_newton(changes), changes))
    level = LEVEL * max(magnitude(problem, point.value), 1.0 if problem.noise else 0.0)
    values, axes = np.linalg.eigh(matrix)
    flat = axes[:, values <= level + SINGULAR * values[-1]].T @ units
    way = space.pair(flat, travel) @ flat
    if (length := np.abs(space.pair(units, way)).max()) <= FAR / 2:
        return none

    def rise(factor: float) -> float:
        try:
            moved = np.where(logs, x + factor * way, x * np.exp(np.where(logs, 0, factor * way)))
            return problem.at(space.clip(moved)).value - point.corrected_value
        except SolveError:  # The model cannot be solved so far out, which disproves nothing.
            return np.nan

    if rise(np.log(10) / length) > level or abs(rise(-1.0)) <= level:
        return none
    return outward * (way * np.sign(travel) > SHARE * length)
