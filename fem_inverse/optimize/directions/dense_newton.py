"""Newton steps in a trust region, by dense algebra, for problems with a few scalars.

Steps are shortened along the curve of Levenberg and Marquardt. See Moré, The Levenberg-Marquardt
algorithm: implementation and theory, Lecture Notes in Mathematics 630, 1978.
"""

import numpy as np

from fem_inverse.optimize.active_set import bounded_step, held
from fem_inverse.optimize.scaling import SINGULAR, digits_scale, scalar_metric
from fem_inverse.problem.objective import Point
from fem_inverse.spaces import Array, Mask

from .direction import FIRST_RADIUS, Direction, Proposal, StepPath

SAME_HESSIAN = 1e-3
"""After a step that changes no unknown by more than this, the last Hessian serves for estimates. So
the last iterate needs none of its own."""
LEAST_DAMPING = -150
"""The logarithm of the least damping that is tried, relative to one that is surely enough."""
INDEFINITE = -1e-11
"""An eigenvalue of a Hessian with a unit diagonal is truly negative if it lies below this."""
RIDGE = 1e-10
"""One below this may be zero, since a descent ends only near the floor of a level valley."""


def _solve(matrix: Array, rhs: Array, free: Mask | None) -> Array:
    """Solve on the free entries. Scaling to a unit diagonal takes the units out of the pivoting."""
    rows, solution = np.arange(len(rhs)) if free is None else np.flatnonzero(free), 0 * rhs
    scale = matrix.diagonal()[rows] ** -0.5
    scaled = scale * matrix[np.ix_(rows, rows)] * scale[:, None]
    solution[rows] = scale * np.linalg.solve(scaled, scale * rhs[rows])
    return solution


class DenseNewton(Direction):
    """Newton's step, or that of Gauss-Newton while the full Hessian is off or is not positive."""

    _hessian: Array | None = None
    """The last Hessian, for as long as it holds."""

    def refresh(self, point: Point) -> bool:
        return False  # Each proposal is made from a Hessian that holds at its point.

    def forget(self) -> bool:
        self._hessian = None
        return super().forget()

    def _length(self, step: Array) -> float:
        assert self.memory.metric is not None
        return float(np.sqrt(self.memory.metric * step @ step))

    def accept(self, before: Point, after: Point, fraction: float) -> None:
        super().accept(before, after, fraction)
        memory, step = self.memory, after.x - before.x
        length = self._length(step)
        memory.radius = max(memory.radius, 3 * length) if fraction == 1 else 1.5 * length
        memory.flattening = bool(before.gradient @ step / 2 < after.gradient @ step <= 0)
        if self.distance(before, step).change > SAME_HESSIAN:
            self._hessian = None

    def _positive_hessian(self, point: Point, free: Mask) -> Array:
        """The Hessian, made positive on the free entries. It also sets the memory's scales."""
        memory, space = self.memory, self.space
        for exact in dict.fromkeys([memory.exact, False]):
            hessian = point.hessian(np.eye(space.size), exact)
            hessian = np.nan_to_num(hessian + hessian.T, posinf=0, neginf=0) / 2
            memory.diagonal = np.abs(hessian.diagonal())
            if memory.metric is None:
                cost = digits_scale(self.objective, point.value)
                memory.metric = scalar_metric(space, point.x, memory.diagonal, cost)
            # An entry without curvature gets a trace of it, so that its step is huge but finite.
            sizes = np.maximum(memory.diagonal, 1e-16 * np.abs(point.gradient) * memory.metric**0.5)
            sizes = np.where(sizes > 1e-300, sizes, memory.metric)
            scaled = hessian / np.sqrt(sizes) / np.sqrt(sizes[:, None])
            least = np.linalg.eigvalsh(scaled[np.ix_(free, free)]).min(initial=1.0)
            lowest, memory.singular = min(least, 0.0), bool(least < RIDGE)
            if lowest > INDEFINITE:
                break
        # Entries on a bound may be released later, so they need a positive diagonal too.
        raised = np.maximum(sizes - hessian.diagonal(), 0) * (~free | (hessian.diagonal() == 0))
        return hessian + np.diag((SINGULAR - 2 * lowest) * sizes + raised)

    def propose(self, point: Point) -> Proposal:
        if (hessian := self._hessian) is None:
            return self._afresh(point)
        estimate = -_solve(hessian, point.gradient, ~held(self.space, point.x, point.gradient))
        return Proposal(estimate, lambda accuracy: self._afresh(point).solve(accuracy))

    def _afresh(self, point: Point) -> Proposal:
        from scipy.optimize import brentq

        memory, free = self.memory, ~held(self.space, point.x, point.gradient)
        hessian = self._hessian = self._positive_hessian(point, free)
        assert memory.metric is not None
        metric = np.diag(memory.metric)

        def step(damping: float) -> Array:
            matrix = hessian + damping * metric

            def on_face(rhs: Array, free: Mask | None) -> tuple[Array, Array]:
                return (solution := _solve(matrix, rhs, free)), matrix @ solution

            return bounded_step(self.space, point.x, point.gradient, matrix.dot, on_face)

        def length(damping: float) -> float:
            return self._length(_solve(hessian + damping * metric, point.gradient, free))

        def path(fraction: float) -> Array:
            if not full.any() or (fraction == 1 and self._length(full) <= memory.radius):
                return full
            wanted = fraction * min(memory.radius, self._length(full), 0.999 * length(0))
            most = 2 * self._length(free * point.gradient / metric.diagonal()) / wanted
            excess = lambda power: np.log(length(most * np.exp(power)) / wanted)
            with np.errstate(over="ignore", divide="ignore"):
                crosses = excess(LEAST_DAMPING) > 0 > excess(0)
                power = brentq(excess, LEAST_DAMPING, 0, xtol=0.01) if crosses else 0
            return step(most * np.exp(power))

        full = step(0.0)
        # As the cost levels off towards an asymptote, Gauss-Newton goes on promising the same gain
        # from ever longer steps. What the step within the trust region gains is then the truth.
        levelling = memory.flattening and self._length(full) > memory.radius >= FIRST_RADIUS
        return Proposal(path(1.0) if levelling else full, lambda accuracy: StepPath(full, path))
