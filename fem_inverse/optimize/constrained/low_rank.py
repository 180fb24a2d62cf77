"""The bordered system for a field that nothing but its bounds regularises.

Its Fisher matrix has low rank and most entries end on a bound, so an active-set method would cycle.
Instead the matrix is replaced by its Nyström approximation `BᵀB`. The dual problem then has one
unknown for each row of B, and Newton's method solves it from any start without a PDE solve.
"""

import numpy as np

from fem_inverse.linalg.projection import NEGLIGIBLE
from fem_inverse.spaces import Array

from .bordered import Bordered, Move

APPROXIMATION_ERROR = 1e-4
"""The rank suffices once the approximation misjudges a step's gain by less than this share."""


class LowRankBordered(Bordered):
    """The bordered system for a Hessian that is never negative, and without a ball."""

    def solve(
        self,
        gradient: Array,
        row: Array | None = None,
        shift: float = 0.0,
        bounds: tuple[Array, Array] | None = None,
        radius: float = np.inf,
    ) -> Move:
        if bounds is None:
            return super().solve(gradient, row, shift, bounds, radius)
        pair, row = self.space.pair, 0 * gradient if row is None else row
        furthest = np.where(shift * row > 0, bounds[1], np.where(shift * row < 0, bounds[0], 0.0))
        if shift and abs(pair(row, furthest)) <= abs(shift):
            return Move(0 * row, 0.0, 0.0, row, 0.0, 0.0, 0.0, False, True, True)
        size = np.sqrt(pair(row / self.metric, row)) or 1.0
        subspace, news = self.subspace(np.ones(len(row), bool)), gradient / self.metric
        while True:
            values, axes = np.linalg.eigh(subspace.projected[0])
            kept = values > NEGLIGIBLE * values.max(initial=0)
            factor = (axes[:, kept] / np.sqrt(values[kept])).T @ subspace.rows[1]
            dual = _Dual(self, gradient, np.vstack([factor, row / size]), shift / size, bounds)
            step, z, damping, solved = dual.follow(radius, 2 * self.accuracy)
            # The approximation lies below the Hessian, so their difference bounds the error.
            image = self.hessian(step[None])[0]
            error = (pair(image, step) - np.sum(pair(factor, step) ** 2)) / 2
            change = pair(gradient + image / 2, step)
            if error <= self.accuracy + APPROXIMATION_ERROR * abs(change):
                break
            if not subspace.extend(np.array([step, news])):
                solved = False
                break
            for _ in range(max(4, subspace.count // 2)):  # Lanczos steps find the range soonest
                if not subspace.extend(subspace.rows[1, -1:] / self.metric):
                    break
        held = (step <= bounds[0]) | (step >= bounds[1])
        forces = held * (gradient + z @ dual.rows + damping * self.metric * step)
        return Move(step, z[-1] / size, 0.0, forces, change, -change, damping, True, True, solved)


class _Dual:
    """The dual of the damped problem. Its unknowns `z` are `Bs` and the equation's multiplier."""

    def __init__(
        self, system: Bordered, gradient: Array, rows: Array, shift: float, bounds: tuple
    ) -> None:
        self.system, self.pair = system, system.space.pair
        self.gradient, self.rows, self.shift, self.bounds = gradient, rows, shift, bounds

    def _step(self, z: Array, damping: float) -> Array:
        free = -(self.gradient + z @ self.rows) / (damping * self.system.metric)
        return np.clip(free, *self.bounds)

    def _slope(self, z: Array, damping: float) -> Array:
        return self.pair(self.rows, self._step(z, damping)) - np.append(z[:-1], self.shift)

    def _maximize(self, z: Array, damping: float) -> tuple[Array, bool]:
        """Newton's method on the piecewise quadratic dual, with an exact line search."""
        from scipy.optimize import brentq

        # The equation's multiplier has no curvature once all entries are on bounds. A trace of
        # it keeps the matrix regular.
        ones = np.append(np.ones(len(z) - 1), 1e-10 / damping)
        for _ in range(100):
            step, slope = self._step(z, damping), self._slope(z, damping)
            # The equation must hold to seven digits of the step, or absolutely if that is zero.
            met = abs(slope[-1]) <= 1e-7 * (abs(self.shift) + self.system.norm(step)) + 1e-10
            if met and slope[:-1] @ slope[:-1] <= 0.1 * self.system.accuracy:
                return z, True
            free = (step > self.bounds[0]) & (step < self.bounds[1])
            matrix = self.pair(self.rows * (free / (damping * self.system.metric)), self.rows)
            change = np.linalg.solve(matrix + np.diag(ones), slope)

            def along(t: float, z: Array = z, change: Array = change) -> float:
                return float(self._slope(z + t * change, damping) @ change)

            overshoots = along(1) < -1e-3 * (slope @ change) < 0
            length = brentq(along, 0, 1, xtol=1e-20, rtol=1e-3, disp=False) if overshoots else 1
            z = z + change * length
        return z, False

    def follow(self, radius: float, least: float) -> tuple[Array, Array, float, bool]:
        """Lower the damping to `least`, or until the step outgrows the radius.

        Each dual problem starts from the solution of the last, which was five times more damped.
        Gives the step, the dual unknowns, the damping, and whether the last problem was solved.
        """
        pull = np.sqrt(self.pair(self.gradient / self.system.metric, self.gradient))
        damping = max(100 * pull / min(radius, 1.0), 10 * least)
        z, solved = self._maximize(np.zeros(len(self.rows)), damping)
        step = self._step(z, damping)
        radius += self.system.norm(step)
        while solved and damping > least:
            lower = max(damping / 5, least)
            trial, solved = self._maximize(z, lower)
            if not solved or self.system.norm(self._step(trial, lower)) > radius:
                break
            z, damping = trial, lower
        return self._step(z, damping), z, damping, solved
