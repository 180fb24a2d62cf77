"""Limited-memory BFGS in the inner product of the prior, on the entries that no bound holds.

See Nocedal and Wright, Numerical Optimization, 2nd edition, 2006, algorithm 7.4.
"""

import numpy as np

from fem_inverse.linalg.conjugate_gradients import capacity
from fem_inverse.optimize.active_set import held
from fem_inverse.optimize.scaling import digits_scale, scalar_metric
from fem_inverse.problem.objective import Point, is_few, small_blocks
from fem_inverse.spaces import Array

from .dense_newton import DenseNewton
from .direction import FIRST_RADIUS, Direction, Proposal, StepPath

MAX_PAIRS = 200
"""A gradient costs far more than the algebra on this many pairs."""
LEAST_COSINE = 1e-12
"""A pair whose curvature is a smaller part of its terms than this has only rounding to offer."""


class QuasiNewton(Direction):
    """Steps from gradients. Curvature is measured only to scale them, at the start and the end."""

    def accept(self, before: Point, after: Point, fraction: float) -> None:
        self.memory.pairs.append((after.x - before.x, after.gradient - before.gradient))
        del self.memory.pairs[: -min(MAX_PAIRS, capacity(self.space))]

    def refresh(self, point: Point) -> bool:
        if not (self.memory.pairs and is_few(self.space)):
            return super().refresh(point)
        stale, self._measured_at = not self._is_fresh(point), point.x  # `propose` measures them.
        return stale

    def propose(self, point: Point) -> Proposal:
        space, free = self.space, ~held(self.space, point.x, point.gradient)
        if not self.memory.pairs or self.memory.diagonal is None:
            self.refresh(point)
        fresh = self._is_fresh(point)
        if fresh and self.memory.pairs and is_few(space):
            # The pairs may have missed a flat valley, which the Gauss-Newton matrix cannot do.
            return DenseNewton(self.objective, self.memory, gauss_newton=True).propose(point)
        initial, rest, used = self.preconditioner(point.x, free), free * point.gradient, []
        for step, change in reversed(self.memory.pairs):
            step, change = free * step, free * change
            curvature, terms = space.pair(change, step), space.pair(abs(change), abs(step))
            if curvature > LEAST_COSINE * terms:
                along = space.pair(rest, step) / curvature
                rest = rest - along * change
                used.append((step, change, curvature, along))
        result = initial(rest)
        if used:
            # Most directions have less curvature than any seen so far, so scale by the least.
            recent = used[:1] if len(self.objective.prior) < len(space.blocks) else used[:5]
            scales = [c / space.pair(y, initial(y)) for _, y, c, _ in recent]
            result = result * max(*scales, 1.0 if fresh else 0.0)
        for step, change, curvature, along in reversed(used):
            result = result + (along - space.pair(change, result) / curvature) * step
        way = -result
        return Proposal(way, lambda _: StepPath.along(way if used else self._first(point, way)))

    def _first(self, point: Point, way: Array) -> Array:
        """The best step along a way by Gauss-Newton's curvature, within the first trust region."""
        space = self.space
        assert self.memory.diagonal is not None
        slope, curvature = space.pair(np.array([point.gradient, point.gauss_newton(way)]), way)
        step = way * (-slope / curvature if curvature > 0 else 1.0)
        cost = digits_scale(self.objective, point.value)
        metric = scalar_metric(space, point.x, self.memory.diagonal, cost)
        metric = metric * space.ones(small_blocks(space))
        return step / max(1.0, np.sqrt(space.pair(metric * step, step)) / FIRST_RADIUS)
