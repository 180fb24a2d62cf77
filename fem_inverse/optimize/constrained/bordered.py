"""The bordered system of a constrained Newton step, for a few scalars and for fields alike.

It gives the step `s` that minimises `g·s + s·Hs/2` subject to `a·s = d`, to bounds, and to a
quadratic ball. The problem is solved densely in a subspace. That holds all scalars from the start,
and grows by preconditioned residuals for fields (Davidson's method), so that each Hessian action
serves every later right-hand side and every multiplier.

See Davidson, The iterative calculation of a few of the lowest eigenvalues and corresponding
eigenvectors of large real-symmetric matrices, J. Comput. Phys. 17, 1975.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fem_inverse.errors import SolveError
from fem_inverse.linalg.conjugate_gradients import capacity
from fem_inverse.linalg.projection import Projection
from fem_inverse.problem.objective import FEW, is_few, small_blocks, unit_vectors
from fem_inverse.spaces import Action, Array, Mask, Space

from .faces import FaceSearch

PLAIN_ROUNDS = 4
"""After so many active sets a `FaceSearch` is tried. Sooner, it would seldom pay."""
ROUNDS = 60
"""The most active sets to try for one step; a few are usual."""
RELATIVE_ACCURACY = 1e-6
"""A step is also solved once its error is this share of its own gain, as later steps mend that."""

FAINT = 1e-9
"""The curvature that is added in the metric of typical changes, so that steps are finite in the
directions that nothing determines. It stands for a standard deviation of 30,000 such changes."""


class Ball(NamedTuple):
    """The constraint `value + gradient·s + s·precision(s)/2 <= limit`.

    Attributes:
        least: The multiplier when the ball does not bind. It picks one among equally good steps.
        guess: A multiplier near the true one, at which the Lagrangian is convex.
    """

    value: float
    gradient: Array
    precision: Action
    limit: float
    least: float
    guess: float


@dataclass(frozen=True, eq=False)
class Move:
    """A solution of the bordered system.

    Attributes:
        multiplier, weight: The multipliers of the equation and of the ball.
        bound_multipliers: The Lagrange multiplier of each bound, zero where it is inactive.
        change: `g·s + s·Hs/2`.
        gap: How much the Lagrangian falls, which measures how far from optimal `s = 0` is.
        damping: The multiple of the metric that was added to the Hessian.
        feasible: Whether the constraints can be met at all.
        definite: Whether the Hessian is positive on the steps that they allow.
        solved: Whether the iterations converged.
    """

    step: Array
    multiplier: float
    weight: float
    bound_multipliers: Array
    change: float
    gap: float
    damping: float
    feasible: bool
    definite: bool
    solved: bool


class FaceBasis(Projection):
    """The Hessian, and the ball's precision, on a basis of the free entries."""

    def __init__(self, system: "Bordered", free: Mask) -> None:
        operators = [system.hessian] + ([system.ball.precision] if system.ball else [])
        room = max(FEW, capacity(system.space) // 2)
        super().__init__(system.space, system.metric, operators, room)
        self.system, self.free = system, free
        self.preconditioner: Action | None = None

    def extend(self, new: Array) -> bool:
        return super().extend(self.free * new)

    def precondition(self, dual: Array) -> Array:
        if self.preconditioner is None:
            self.preconditioner = self.system.preconditioner(self.free)
        return self.preconditioner(dual)


@dataclass(eq=False)
class Bordered:
    """Solves with one Hessian, whatever the gradient and the constraints. Collective.

    Args:
        hessian: Its action on a block.
        metric: The diagonal of the norm in which steps are limited.
        preconditioner: For a mask of free entries, an approximate inverse of the penalties.
        convexity: The Hessian is at least this multiple of what the preconditioner inverts.
        accuracy: The error that is allowed in the least value.
        faces: Finds the step within the space's bounds where plain rounds are slow to.
    """

    space: Space
    hessian: Action
    metric: Array
    preconditioner: Callable[[Mask], Action]
    convexity: float
    accuracy: float
    ball: Ball | None = None
    faces: FaceSearch | None = None
    _subspace: FaceBasis | None = None

    def norm(self, step: Array) -> float:
        return float(np.sqrt(self.space.pair(self.metric * step, step)))

    def solve(
        self,
        gradient: Array,
        row: Array | None = None,
        shift: float = 0.0,
        bounds: tuple[Array, Array] | None = None,
        radius: float = np.inf,
    ) -> Move:
        """The step with `row·s = shift` within `bounds`, damped to about `radius` in the metric."""
        space = self.space
        lower, upper = bounds or (np.full(space.size, -np.inf), np.full(space.size, np.inf))
        low, high = lower >= 0, (upper <= 0) & (lower < 0)
        damping, fewest, patience, ones = FAINT, np.inf, 3, np.ones(space.size)
        for done in range(1, ROUNDS + 1):
            fixed = np.where(low, lower, np.where(high, upper, 0.0))
            move = self._on_face(gradient, row, shift, ~(low | high), fixed, radius, damping)
            below, above = move.step < lower, move.step > upper
            forces = move.bound_multipliers
            pulled = (lower < upper) & ((low & (forces < 0)) | (high & (forces > 0)))
            # An entry stays on its bound if releasing it would gain less than the accuracy.
            # Otherwise rounding errors would release it and catch it again for ever.
            gain = np.abs(forces) * np.minimum(upper - lower, self.metric**-0.5)
            if space.pair(np.where(pulled, gain, 0.0), ones) <= self.accuracy:
                pulled &= False
            wrong = space.pair((below | above | pulled).astype(float), ones)
            if not wrong:
                # Damping that was added against cycles has shortened the step. The gap must count
                # what a longer one could gain.
                hidden = (damping - FAINT) * self.norm(move.step) * min(radius, 1.0)
                return replace(move, gap=move.gap + hidden)
            if done == PLAIN_ROUNDS and move.definite:
                found = self._by_descent(gradient, row, shift, move.damping)
                if found and self.norm(found.step) <= radius + self.norm(move.step):
                    return found
            fewest, patience = (wrong, 3) if wrong < fewest else (fewest, patience - 1)
            # The primal-dual active set may cycle unless the diagonal is strong. So the damping
            # rises after three rounds in which the number of misplaced entries has not fallen.
            if patience < 0:
                pull = np.sqrt(space.pair(pulled * forces / self.metric, forces))
                damping = max(10 * move.damping, 0.1 * pull)
                fewest, patience = np.inf, 3
            low, high = (low & ~pulled) | below, (high & ~pulled) | above
        return replace(move, step=np.clip(move.step, lower, upper), solved=False)

    def inverse(self, duals: Array) -> tuple[Array, float] | None:
        """The Hessian's inverse on each row, without any constraint, and with all rows together.

        The damping that `solve` would add is returned too. The result is None if the Hessian is not
        positive, or if the iterations do not converge.
        """
        space, subspace = self.space, self.subspace(np.ones(self.space.size, bool))
        while True:
            if (found := _damped_cholesky(_finite(subspace.projected[0]))) is None:
                return None
            factor, damping = found
            y = linalg.cho_solve(factor, _finite(space.pair(duals, subspace.rows[0])).T).T
            steps, images = y @ subspace.rows[:2]
            if is_few(space):
                return steps, damping
            slopes = duals - images - damping * self.metric * steps
            directions = np.array([subspace.precondition(slope) for slope in slopes])
            errors = space.pair_rows(slopes, directions) / self.convexity
            unsolved = errors > RELATIVE_ACCURACY * space.pair_rows(duals, steps)
            if not (unsolved.any() and subspace.extend(directions[unsolved])):
                # If the basis has room and still cannot grow, the residual is only rounding error.
                is_solved = not unsolved.any() or subspace.count < subspace.room
                return (steps, damping) if is_solved else None

    def _by_descent(
        self, gradient: Array, row: Array | None, shift: float, damping: float
    ) -> Move | None:
        """The move that `faces` finds, if any."""
        if self.faces is None:
            return None
        damped = lambda v: self.hessian(v[None])[0] + damping * self.metric * v
        row = 0 * gradient if row is None else row
        if (least := self.faces.solve(damped, gradient, row, shift, self.accuracy)) is None:
            return None
        step, multiplier, forces = least
        change = self.space.pair(gradient + self.hessian(step[None])[0] / 2, step)
        return Move(step, multiplier, 0.0, forces, change, -change, damping, True, True, True)

    def subspace(self, free: Mask) -> FaceBasis:
        """The subspace on these entries, with all that earlier solves on them have added."""
        space = self.space
        if self._subspace is None or space.any(self._subspace.free != free):
            self._subspace = FaceBasis(self, free)
            self._subspace.extend(unit_vectors(space, small_blocks(space)))
        return self._subspace

    def _on_face(
        self,
        gradient: Array,
        row: Array | None,
        shift: float,
        free: Mask,
        fixed: Array,
        radius: float,
        damping: float,
    ) -> Move:
        """Solve on the free entries; the others take the step `fixed`."""
        space, pair, ball = self.space, self.space.pair, self.ball
        subspace, complete = self.subspace(free), is_few(space)
        moved = space.any(fixed != 0)
        offsets = [f(fixed[None])[0] if moved else 0 * fixed for f in subspace.operators]
        duals = [gradient + offsets[0], 0 * fixed if row is None else row]
        shift -= pair(duals[1], fixed)
        slack = 0.0
        if ball:
            slack = ball.limit - ball.value - pair(ball.gradient + offsets[1] / 2, fixed)
            duals.append(ball.gradient + offsets[1])
        if not complete:
            subspace.extend(np.array([subspace.precondition(dual) for dual in duals[1:]]))
        # A row that the free entries see so little of is rounding error, and cannot be steered.
        faint = 1e-10 * np.sqrt(pair(duals[1] / self.metric, duals[1]))
        while True:
            small = _Projected(subspace.projected, pair(np.array(duals), subspace.rows[0]), faint)
            y = small.solve(shift, ball, slack, radius, damping)
            damping, weight = small.damping, small.weight
            step, *images = y @ subspace.rows + [fixed, *offsets]
            slope = gradient + images[0] + small.multiplier * duals[1]
            slope += damping * self.metric * step
            if ball:
                slope += weight * (ball.gradient + images[1])
            change = pair(gradient + images[0] / 2, step)
            solved = complete or (small.stuck and not small.feasible)
            if solved or not small.definite:
                break
            direction = subspace.precondition(free * slope)
            error = pair(free * slope, direction) / (2 * (self.convexity + weight))
            scale = abs(change) + (weight * ball.value if ball and not small.feasible else 0)
            solved = error <= self.accuracy + RELATIVE_ACCURACY * scale
            if solved or not subspace.extend(direction[None]):
                # If the basis has room and still cannot grow, the residual is only rounding error.
                solved = solved or subspace.count < subspace.room
                break
        gap = -change
        if ball:
            growth = pair(ball.gradient + images[1] / 2, step)
            gap -= weight * growth
            if weight > ball.least:
                gap += (weight - ball.least) * abs(ball.limit - ball.value - growth)
        verdict = (small.feasible, small.definite, solved)
        return Move(step, small.multiplier, weight, ~free * slope, change, gap, damping, *verdict)


def _finite(derivatives: Array) -> Array:
    if not np.isfinite(derivatives).all():
        raise SolveError("The derivatives of the cost are not finite here.")
    return derivatives


def _is_definite(values: Array) -> bool:
    """A curvature of -1e-3 in the metric changes a likelihood by nothing within a trust region."""
    return bool(values.min(initial=0) > -1e-3 - 1e-10 * values.max(initial=0))


def _enough_damping(values: Array, damping: float) -> float:
    """The damping must outweigh both the rounding of the eigenvalues and any negative one."""
    return max(damping, 1e-14 * values.max(initial=0), -2 * values.min(initial=0))


def _damped_cholesky(matrix: Array) -> tuple[Any, float] | None:
    """The factor of a matrix with enough damping, and that damping; None if it is indefinite."""
    matrix = (matrix + matrix.T) / 2
    identity, damping = np.eye(len(matrix)), _enough_damping(matrix.diagonal().clip(0.0), FAINT)
    try:  # With half the damping it shows, far sooner than the eigenvalues, that none needs more.
        linalg.cho_factor(matrix + damping / 2 * identity)
    except linalg.LinAlgError:
        if not _is_definite(values := np.linalg.eigvalsh(matrix)):
            return None
        damping = _enough_damping(values, FAINT)
    return linalg.cho_factor(matrix + damping * identity), damping


class _Projected:
    """The problem in an orthonormal basis, solved in the null space of its equation.

    Args:
        matrices: The Hessian, and the ball's precision if there is one.
        vectors: The gradient, the row, and the ball's gradient if there is one.
        faint: A row that is shorter than this cannot move its quantity.
    """

    def __init__(self, matrices: Array, vectors: Array, faint: float) -> None:
        self.matrices = _finite(matrices + matrices.swapaxes(1, 2)) / 2
        self.vectors = _finite(vectors)
        self.stuck, self.faint = np.linalg.norm(vectors[1]) <= faint, faint
        self.multiplier = self.weight = self.damping = 0.0
        self.feasible = self.definite = True

    def solve(
        self, shift: float, ball: Ball | None, slack: float, radius: float, damping: float
    ) -> Array:
        row, H = self.vectors[1], self.matrices[0]
        if self.stuck:
            null, base = np.eye(len(row)), 0 * row
        else:
            null, base = linalg.qr(row[:, None])[0][:, 1:], shift * row / (row @ row)
        guess = ball.guess if ball else 0.0
        values, axes = np.linalg.eigh(null.T @ (H + guess * self.matrices[-1]) @ null)
        axes, self.definite = null @ axes, _is_definite(values)
        damping = _enough_damping(values, damping)
        gradient = self.vectors[0] + H @ base
        for _ in range(30):
            scaled = axes / np.sqrt(values + damping)
            free = -scaled @ (gradient @ scaled)
            if ball:
                free = self._within(ball, slack, base, gradient, scaled)
            length = float(np.linalg.norm(free))
            if length <= radius or not self.feasible or (slack < 0 and damping > 1e-3):
                break
            # Raise the damping by the curvature along this step, times the share by which the step
            # is too long, and at least double it.
            curvature = np.square(free @ axes) @ (values + damping) / length**2
            damping = max(2 * damping, damping + curvature * (length / radius - 0.9) / 2)
        y, self.damping = base + free, damping
        slope = self.vectors[0] + H @ y + damping * free
        if ball:
            slope += self.weight * (self.vectors[2] + self.matrices[1] @ y)
        if not self.stuck:
            self.multiplier = -float((slope + damping * base) @ row / (row @ row))
        elif abs(shift) > self.faint:  # a huge multiplier frees any bound that can help
            self.multiplier, self.feasible = -np.sign(shift) * 1e10 / (self.faint or 1.0), False
        return y

    def _within(self, ball: Ball, slack: float, base: Array, gradient: Array, axes: Array) -> Array:
        """The step along `axes`, which whiten the Hessian at the guess, that stays in the ball."""
        from scipy.optimize import brentq

        P, outward = self.matrices[1], self.vectors[2]
        slack -= (outward + P @ base / 2) @ base
        curvatures, turn = np.linalg.eigh(axes.T @ P @ axes)
        curvatures, axes = np.maximum(curvatures, 0), axes @ turn
        along, out = gradient @ axes, (outward + P @ base) @ axes

        def step(weight: float) -> Array:
            return -(along + weight * out) / (1 + (weight - ball.guess) * curvatures)

        def excess(logarithm: float) -> float:
            z = step(np.exp(logarithm))
            return float((out + curvatures * z / 2) @ z - slack)

        # The Lagrangian is convex only above this multiplier. The margin keeps steps finite.
        convex = ball.guess - (1 - 1e-6) / curvatures.max(initial=1e-300)
        self.weight, self.feasible = max(ball.least, convex), True
        if excess(np.log(self.weight)) > 0:
            ends = np.log([self.weight, max(self.weight, 1e10 / ball.limit)])
            self.feasible = excess(ends[1]) < 0
            self.weight = np.exp(brentq(excess, *ends) if self.feasible else ends[1])
        return axes @ step(self.weight)
