"""Newton directions: by conjugate gradients for fields, and by dense algebra for a few scalars."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fem_inverse.linalg.conjugate_gradients import Conjugates, capacity, conjugate_gradients
from fem_inverse.problem.objective import Objective, Point, is_few
from fem_inverse.spaces import Array, Mask

from .active_set import bounded_step, held

SLOW = 0.02
"""Gauss-Newton is safer and cheaper. Once a step gains less than this share, it has had its day."""
SPOILT = 10
"""Learned directions hinder more than they help once bounds raise their curvature so many times."""


@dataclass(frozen=True, eq=False)
class Direction:
    """A full step, and `path(fraction)`, the steps to try in turn."""

    step: Array
    path: Callable[[float], Array]

    @classmethod
    def along(cls, step: Array) -> "Direction":
        return cls(step, lambda fraction: fraction * step)


class _Indefinite(Exception):
    """The Hessian has a direction without positive curvature."""


class NewtonCG:
    """Inexact Newton steps. The curvature that each solve learns preconditions the next."""

    def __init__(self, objective: Objective, gauss_newton: bool) -> None:
        self.objective, self.space, self.gauss_newton = objective, objective.space, gauss_newton
        self.exact = False
        self.learned: list[Conjugates] = []
        self.diagonals: dict[str, Array] = {}

    def accept(self, before: Point, after: Point, fraction: float) -> None:
        gain = before.value - after.value
        self.exact = not self.gauss_newton and gain < SLOW * abs(before.value)

    def forget(self) -> bool:
        """Drop what was learned, after a step that failed. False if there was nothing."""
        had, self.learned, self.exact = bool(self.learned) or self.exact, [], False
        return had

    def direction(self, point: Point, tolerance: float) -> Direction:
        if not self.exact:
            self.diagonals = self.objective.scalar_curvatures(point)
        try:
            return Direction.along(self._step(point, tolerance, self.exact))
        except _Indefinite:
            return Direction.along(self._step(point, tolerance, False))

    def _step(self, point: Point, tolerance: float, exact: bool) -> Array:
        space, hessian = self.space, partial(point.hessian, exact=exact)
        first: list[float] = []

        def solve(rhs: Array, free: Mask | None) -> tuple[Array, Array]:
            plain = preconditioner = self.objective.preconditioner(point.x, self.diagonals, free)
            if free is not None:
                self._drop_spoilt(free, hessian)
            for conjugates in self.learned:
                preconditioner = conjugates.improve(preconditioner, space)
            if free is not None:
                preconditioner = _restricted(preconditioner, free)
            relative = tolerance
            if space.bounded:  # later rounds of the active set need only the first one's accuracy
                first.append(np.sqrt(max(space.pair(rhs, preconditioner(rhs)), 1e-300)))
                relative = min(0.5, tolerance * first[0] / first[-1])
            found = conjugate_gradients(hessian, rhs, space, preconditioner, relative, free=free)
            if not found.definite and exact:
                raise _Indefinite
            if not found.definite and not found.iterations:
                return plain(rhs), np.zeros_like(rhs)
            self._learn(found.conjugates)
            return found.solution, found.image

        return bounded_step(space, point.x, point.gradient, hessian, solve, 2 * tolerance)

    def _drop_spoilt(self, free: Mask, hessian: Callable[[Array], Array]) -> None:
        """Forget the directions that the active set cuts, if that gives them much curvature.

        Each has a curvature of one. But a cut leaves a jump, which a smooth prior finds very stiff.
        """
        cut = [c for c in self.learned if self.space.any(~free & c.directions.any(axis=0))]
        if cut:
            lost = ~free * np.sum([c.directions.sum(axis=0) for c in cut], axis=0)
            if self.space.pair(hessian(lost), lost) > SPOILT * sum(len(c.images) for c in cut):
                self.learned = [c for c in self.learned if c not in cut]

    def _learn(self, conjugates: Conjugates) -> None:
        self.learned.append(conjugates)
        while (
            sum(len(c.images) for c in self.learned) > min(capacity(self.space), 400)
            or len(self.learned) > 30
        ):
            del self.learned[0]


def _restricted(action: Callable[[Array], Array], free: Mask) -> Callable[[Array], Array]:
    return lambda dual: free * action(free * dual)


class DenseNewton(NewtonCG):
    """Newton steps in a trust region, shortened along the Levenberg-Marquardt curve."""

    radius = 3.0  # in units of the scalars' scales: for logarithms, a factor of 20

    def accept(self, before: Point, after: Point, fraction: float) -> None:
        super().accept(before, after, fraction)
        length = self.space.norm(after.x - before.x)
        self.radius = max(self.radius, 3 * length) if fraction == 1 else 1.5 * length

    def forget(self) -> bool:
        had, self.radius = super().forget() or self.radius < DenseNewton.radius, DenseNewton.radius
        return had

    def direction(self, point: Point, tolerance: float) -> Direction:
        from scipy.optimize import brentq

        space, units = self.space, np.eye(self.space.size)
        free, scale = ~held(space, point.x, point.gradient), space.weights**-0.5
        for exact in dict.fromkeys([self.exact, False]):
            hessian = point.hessian(units, exact)
            hessian = (hessian + hessian.T) / 2
            values, vectors = np.linalg.eigh((scale * hessian * scale[:, None])[np.ix_(free, free)])
            if values[0] > -1e-12 * values[-1]:
                break
        along = (scale * point.gradient)[free] @ vectors
        # Directions that nothing determines get a little curvature, so that the step is finite.
        least = max(1e-15 * values[-1], 1e-12 * np.linalg.norm(along)) - 2 * min(values[0], 0)

        def length(shift: float) -> float:
            return float(np.linalg.norm(along / (values + shift)))

        def step(shift: float) -> Array:
            shifted = hessian + np.diag(shift * space.weights)

            def solve(rhs: Array, free: Mask | None) -> tuple[Array, Array]:
                rows, s = np.arange(len(rhs)) if free is None else np.flatnonzero(free), 0 * rhs
                s[rows] = np.linalg.solve(shifted[np.ix_(rows, rows)], rhs[rows])
                return s, shifted @ s

            return bounded_step(space, point.x, point.gradient, shifted.dot, solve)

        full = step(least)

        def path(fraction: float) -> Array:
            if fraction == 1 and space.norm(full) <= self.radius:
                return full
            wanted = fraction * min(self.radius, space.norm(full), 0.999 * length(least))
            ends = np.log([least, least + 2 * np.linalg.norm(along) / wanted])
            return step(
                np.exp(brentq(lambda s: np.log(length(np.exp(s)) / wanted), *ends, xtol=0.01))
            )

        return Direction(full, path)


def newton_search(objective: Objective, gauss_newton: bool) -> NewtonCG:
    """Dense algebra for a few scalars, else conjugate gradients."""
    return (DenseNewton if is_few(objective.space) else NewtonCG)(objective, gauss_newton)
