"""Inexact Newton steps by preconditioned conjugate gradients, for problems with fields.

The directions of each solve precondition the next ones, as in Morales and Nocedal, Automatic
preconditioning by limited memory quasi-Newton updating, SIAM J. Optim. 10, 2000.
"""

from functools import partial

import numpy as np

from fem_inverse.linalg.conjugate_gradients import Conjugates, capacity, conjugate_gradients
from fem_inverse.optimize.active_set import bounded_step, held
from fem_inverse.problem.objective import Point
from fem_inverse.spaces import Action, Array, Mask

from .direction import Direction, Proposal, StepPath

MAX_CURVATURE_GROWTH = 10
"""Learned directions hinder more than they help once bounds raise their curvature so many times."""
MAX_LEARNED, MAX_SOLVES = 400, 30
"""The most directions, and solves, to remember. More cost more to apply than they save."""


class _Indefinite(Exception):
    """The full Hessian has a direction without positive curvature."""


class NewtonCG(Direction):
    """Newton's step, or that of Gauss-Newton while the full Hessian is off or is not positive."""

    def propose(self, point: Point) -> Proposal:
        if not self.memory.exact or self.memory.diagonal is None:
            self.refresh(point)
        active = held(self.space, point.x, point.gradient)
        free = ~active if self.space.any(active) else None
        plain = self.preconditioner(point.x, free)
        estimate = -self.improved(plain, free)(point.gradient)

        def solve(accuracy: float) -> StepPath:
            try:
                return StepPath.along(
                    self._solve(point, plain, estimate, accuracy, self.memory.exact)
                )
            except _Indefinite:
                return StepPath.along(self._solve(point, plain, None, accuracy, False))

        return Proposal(estimate, solve)

    def improved(self, preconditioner: Action, free: Mask | None) -> Action:
        """A preconditioner with the BFGS updates from the learned directions."""
        for conjugates in self.memory.learned:
            preconditioner = conjugates.improve(preconditioner, self.space)
        return preconditioner if free is None else lambda dual: free * preconditioner(free * dual)

    def _solve(
        self, point: Point, plain: Action, estimate: Array | None, accuracy: float, exact: bool
    ) -> Array:
        """The step. The first round of the active set reuses `plain` and the `estimate`."""
        space, hessian = self.space, partial(point.hessian, exact=exact)
        sizes: list[float] = []

        def on_face(rhs: Array, free: Mask | None) -> tuple[Array, Array]:
            dropped = free is not None and self._drop_cut_directions(free, hessian)
            base = self.preconditioner(point.x, free) if sizes else plain
            improved = self.improved(base, free)
            first = improved(rhs) if sizes or dropped or estimate is None else estimate
            # Later rounds need only the absolute accuracy of the first.
            sizes.append(np.sqrt(max(space.pair(rhs, first), 1e-300)))
            relative = min(0.5, accuracy * sizes[0] / sizes[-1])
            found = conjugate_gradients(
                hessian, rhs, space, improved, relative, free=free, first=first
            )
            if not found.definite and exact:
                raise _Indefinite
            if not found.definite and not found.iterations:
                return base(rhs), np.zeros_like(rhs)
            self._learn(found.conjugates)
            return found.solution, found.image

        return bounded_step(space, point.x, point.gradient, hessian, on_face, 2 * accuracy)

    def _drop_cut_directions(self, free: Mask, hessian: Action) -> bool:
        """Forget the directions that the active set cuts, if that gives them much curvature.

        Each has a curvature of one. But a cut leaves a jump, which a smooth prior finds very stiff.
        Gives whether any were forgotten.
        """
        learned = self.memory.learned
        if cut := [c for c in learned if self.space.any(~free & c.directions.any(axis=0))]:
            lost = ~free * np.sum([c.directions.sum(axis=0) for c in cut], axis=0)
            count = sum(len(c.images) for c in cut)
            if self.space.pair(hessian(lost), lost) > MAX_CURVATURE_GROWTH * count:
                learned[:] = [c for c in learned if c not in cut]
                return True
        return False

    def _learn(self, conjugates: Conjugates) -> None:
        learned, room = self.memory.learned, min(capacity(self.space), MAX_LEARNED)
        learned.append(conjugates)
        while sum(len(c.images) for c in learned) > room or len(learned) > MAX_SOLVES:
            del learned[0]
