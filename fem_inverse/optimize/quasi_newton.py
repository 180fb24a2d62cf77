"""Limited-memory BFGS in the inner product of the prior, on the entries that are free."""

from fem_inverse.linalg.conjugate_gradients import capacity
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.spaces import Array

from .active_set import held
from .newton import Direction

PAIRS = 200  # a gradient costs far more than the algebra on this many


class QuasiNewton:
    """Needs gradients only."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.space = objective, objective.space
        self.pairs: list[tuple[Array, Array]] = []

    def accept(self, before: Point, after: Point, fraction: float) -> None:
        self.pairs.append((after.x - before.x, after.gradient - before.gradient))
        del self.pairs[: -min(PAIRS, capacity(self.space))]

    def forget(self) -> bool:
        had, self.pairs = bool(self.pairs), []
        return had

    def direction(self, point: Point, tolerance: float) -> Direction:
        space, free = self.space, ~held(self.space, point.x, point.gradient)
        initial = self.objective.preconditioner(point.x, {}, free)
        rest, used = free * point.gradient, []
        for step, change in reversed(self.pairs):
            step, change = free * step, free * change
            curvature = space.pair(change, step)
            if curvature > 1e-12 * space.dual_norm(change) * space.norm(step):
                along = space.pair(rest, step) / curvature
                rest = rest - along * change
                used.append((step, change, curvature, along))
        result = initial(rest)
        if used:
            # Most directions have less curvature than any seen so far, so scale by the least.
            recent = used[:1] if len(self.objective.prior) < len(space.blocks) else used[:5]
            result = result * max(c / space.pair(y, initial(y)) for _, y, c, _ in recent)
        else:
            result = result / space.norm(result)
        for step, change, curvature, along in reversed(used):
            result = result + (along - space.pair(change, result) / curvature) * step
        return Direction.along(-result)
