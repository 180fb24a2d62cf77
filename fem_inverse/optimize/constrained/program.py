"""A cost with its constraints, and its quadratic models at an iterate."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fem_inverse.optimize.active_set import advance
from fem_inverse.optimize.all_at_once import AllAtOnce, KKTPoint
from fem_inverse.optimize.merit import consistent_states
from fem_inverse.optimize.scaling import magnitude, typical_metric, unpreconditioned
from fem_inverse.problem.objective import Point, is_few, small_blocks, unit_vectors
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Mask, Space

from .bordered import Ball, Bordered, Move
from .faces import FaceSearch
from .low_rank import LowRankBordered

RADIUS = 2.0
"""The longest step that a quadratic is trusted for, in units of typical changes."""
PLATEAU = 10.0
"""A scalar may lie on a plateau if its curvature, over a typical change, is below so many times the
tolerance. The best step within the trust region can then gain less than the tolerance."""
UNMOVED = 0.1
"""A scalar may be held by a symmetry if it is within so many standard deviations of its start."""
BARE_CONVEXITY = 1e-6
"""The least curvature that is assumed, in the metric, for a field that has no prior."""
STIFFEST = 1e5
"""The greatest curvature of a scalar in the metric in which a Hessian is inverted. The solver damps
all directions by the rounding error of the greatest one, which is then no more than `FAINT`."""
STIFFEST_STEP = 1e10
"""The same for the trust region, whose steps must stay long. The damping is then 1e-4."""
BLOCK = 64
"""So many rows are solved for together. Each round adds a direction for each to the basis."""
BENDING = 100.0
"""Beside a level ridge that is curved, the full Hessian along the ridge is the slope of the cost
over the ridge's radius. That radius is taken to be at least a typical change divided by this."""


@dataclass(eq=False)
class Program:
    """Minimise `cost` within the bounds of `space`, with `quantity` held at some value.

    An iterate is one flat array: `x`, the multipliers of the quantity and of the ball, and any
    states of the cost and of the quantity. So iterates can be extrapolated and integrated.

    Attributes:
        tolerance: The error that is allowed in the least cost.
        limit: If given, the problem's penalty is no part of the cost, but is at most this.
        least: The weight that the penalty keeps when it is below its limit.
        weights: The metric of typical changes, which is found at the first iterate that needs it.
        narrowing: For each entry, what that iterate's metric is multiplied by to meet
            `STIFFEST_STEP`. Later iterates keep the factor.
    """

    problem: Problem
    space: Space
    cost: AllAtOnce
    tolerance: float
    limit: float | None = None
    least: float = 0.0
    quantity: AllAtOnce | None = None
    weights: Array | None = None
    narrowing: Array | float = 1.0

    @property
    def unregularised(self) -> bool:
        """Whether some field has no penalty, be it in the cost or in the ball."""
        return bool(self.space.blocks.keys() - small_blocks(self.space) - self.problem.prior.keys())

    @property
    def boxed(self) -> bool:
        """Whether bounds are all that holds some field. Steps then use the Fisher matrix only."""
        return self.limit is None and self.unregularised and self.space.bounded

    def pack(self, x: Array, weight: float = 0.0) -> Array:
        """The iterate at `x`, with states that meet their equations."""
        states = [consistent_states(form, x) for form in (self.cost, self.quantity) if form]
        return np.concatenate([x, [0.0, weight], *states])


@dataclass(frozen=True, eq=False)
class Term:
    """The cost or the quantity at an iterate, as if its states were corrected."""

    point: KKTPoint
    _matrices: dict[bool, Array] = field(default_factory=dict)

    @cached_property
    def gradient(self) -> Array:
        return self.point.condensed().gradient

    def hessian(self, block: Array, exact: bool) -> Array:
        if not is_few(self.point.space):
            return self.point.hessian(block, exact)
        if exact not in self._matrices:
            self._matrices[exact] = self.point.hessian(np.eye(block.shape[1]), exact)
        return block @ self._matrices[exact]


class HeldValue(NamedTuple):
    """The value that the quantity should have, and by how much it may miss it."""

    value: float
    slack: float


ANYWHERE = HeldValue(0.0, np.inf)


class Node:
    """An iterate of a Program with its quadratic models. Collective.

    Args:
        cost: The cost's term, if another node has the same.
    """

    def __init__(self, program: Program, y: Array, cost: Term | None = None) -> None:
        self.program, self.space, size = program, program.space, program.space.size
        self.x = self.space.clip(y[:size])
        self.y = np.concatenate([self.x, y[size:]])
        self.multiplier, self.weight = float(y[size]), max(float(y[size + 1]), program.least)
        states = np.split(y[size + 2 :], [program.cost.size])
        self.terms = [cost or Term(program.cost.at(self.x, states[0]))]
        if program.quantity is not None:
            self.terms.append(Term(program.quantity.at(self.x, states[1], counted=False)))
        values = [term.point.corrected_value for term in self.terms]
        self.value, self.quantity = values[0], values[-1]
        self.penalty = None
        if program.limit is not None:
            self.penalty = Point(program.problem.penalty, self.x, counted=False)
        self._systems: dict[tuple[bool, bool], Bordered] = {}

    @property
    def gradient(self) -> Array:
        """That of the cost."""
        return self.terms[0].gradient

    def _scalar_curvatures(self, exact: bool) -> Array:
        """The diagonal of the cost's Hessian for the scalars, and zero for the fields."""
        units = unit_vectors(self.space, small := small_blocks(self.space))
        return (units * self.terms[0].hessian(units, exact)).sum(axis=0) if small else 0 * self.x

    def level_entries(self) -> list[int]:
        """The scalars that the cost feels so little that a step may stop short of a lower cost."""
        scalars = self.space.ones(small_blocks(self.space)) > 0
        level = self._scalar_curvatures(False) <= PLATEAU * self.program.tolerance * self.metric
        return np.flatnonzero(scalars & level).tolist()

    def falling_ways(self, origin: Array) -> list[Array]:
        """A direction of negative curvature among the scalars that a symmetry may hold, if any.

        Newton steps keep a symmetry, and so can stay on a ridge between two lower valleys. Its
        signs are a scalar that has not moved from `origin`, or one that equals another.
        """
        entries = np.flatnonzero(self.space.ones(small_blocks(self.space)))
        if len(self.terms) == 1 or not len(entries):
            return []
        scales = np.sqrt(np.maximum(self._scalar_curvatures(False), self.metric)[entries])
        x, sizes = self.x[entries], np.abs(self.x[entries])
        near = np.abs(sizes - sizes[:, None]) * np.maximum(scales, scales[:, None]) < UNMOVED
        held = (np.abs(x - origin[entries]) * scales < UNMOVED) | (near.sum(axis=1) > 1)
        if not (held := self.space.comm.bcast(held)).any():
            return []
        units = unit_vectors(self.space, small_blocks(self.space))[held] / scales[held, None]
        actions = self.terms[0].hessian(units, True)
        actions = actions + self.multiplier * self.terms[1].hessian(units, True)
        matrix = np.nan_to_num(self.space.pair(units, actions))
        values, vectors = self.space.comm.bcast(np.linalg.eigh(matrix))
        return [vectors[:, 0] @ units] if values[0] < -self.program.tolerance else []

    @cached_property
    def weights(self) -> Array:
        """The metric of the space, with the problem's own scales where those are mere defaults."""
        term, program = self.terms[0], self.program
        if program.weights is None:
            diagonal = self._scalar_curvatures(False)
            cost = max(magnitude(program.problem, self.value), 1.0)  # A likelihood has no units.
            program.weights = typical_metric(program.problem, term.point, diagonal, cost)
            stiffness = diagonal / self._relative(program.weights)
            program.narrowing = np.maximum(stiffness / STIFFEST_STEP, 1.0)
        return program.weights

    @cached_property
    def metric(self) -> Array:
        """The norm of the trust region: `weights`, but relative where an unknown is larger."""
        return self._relative(self.weights) * self.program.narrowing

    @np.errstate(over="ignore")  # Probes go far beyond any sensible value.
    def _relative(self, weights: Array) -> Array:
        space, metric = self.space, weights.copy()
        for name, part in space.slices.items():
            own = space.join({name: self.x[part]})
            squares = weights * own**2
            if not self.program.problem.parameters[name].log:
                field = space.blocks[name].distributed is not None
                size = space.pair(weights * own, own) if field else squares[part]
                metric[part] /= np.maximum(size, 1)
        return metric

    @property
    def infeasibility(self) -> float:
        """The relative error of the states, or the relative excess over the ball."""
        errors = [term.point.infeasibility for term in self.terms]
        if self.penalty is not None and self.program.limit:
            errors.append(self.penalty.value / self.program.limit - 1)
        return max(errors)

    def system(self, exact: bool, inverted: bool = False) -> Bordered:
        """The bordered system, with the Lagrangian's Hessian or with the Fisher matrix.

        Args:
            inverted: It is for variances. They need no trust region, and a scalar that is known to
                many digits must not drown the others in its rounding errors.
        """
        if (key := (exact, inverted)) in self._systems:
            return self._systems[key]
        program, problem, x, terms = self.program, self.program.problem, self.x, self.terms
        multiplier = self.multiplier if exact and len(terms) > 1 else 0.0

        def hessian(block: Array) -> Array:
            action = terms[0].hessian(block, exact)
            return action + multiplier * terms[1].hessian(block, True) if multiplier else action

        ball = None
        if self.penalty is not None and program.limit is not None:
            penalty = (self.penalty.value, self.penalty.gradient, self.penalty.hessian)
            ball = Ball(*penalty, program.limit, program.least, self.weight)
        bare = {n: self.weights[self.space.slices[n]] for n in unpreconditioned(problem)}
        bare_field = bare.keys() - small_blocks(self.space)
        convexity = 0.0 if ball else BARE_CONVEXITY if bare_field else 1.0
        least = self._scalar_curvatures(exact) / STIFFEST if inverted else 0.0
        preconditioner = lambda free: problem.preconditioner(x, bare, free)
        faces, fields = None, self.space.blocks.keys() - small_blocks(self.space)
        if self.space.bounded and fields and not (ball or bare_field):
            springs = problem.springs()
            if fields <= springs.keys():
                faces = FaceSearch(self.space, x, springs, preconditioner)
        self._systems[key] = (LowRankBordered if program.boxed and not exact else Bordered)(
            self.space,
            hessian,
            np.maximum(self.metric, least),
            preconditioner,
            convexity,
            program.tolerance / 20,
            ball,
            faces,
        )
        return self._systems[key]

    def solve(self, shift: float = 0.0, exact: bool = False, radius: float = RADIUS) -> Move:
        """The step that shifts the quantity. An indefinite Hessian gives way to Fisher's."""
        row = self.terms[1].gradient if len(self.terms) > 1 else None
        exact = exact and not self.program.boxed
        bounds = (self.space.lower - self.x, self.space.upper - self.x)
        move = self.system(exact).solve(self.terms[0].gradient, row, shift, bounds, radius)
        return self.solve(shift, False, radius) if exact and not move.definite else move

    def inverse_hessian(self, rows: Array, exact: bool) -> tuple[Array, Mask] | None:
        """Apply the inverse of the full Hessian, or of the Fisher matrix, to rows of dual vectors.

        The penalty of a ball counts with its multiplier. Bounds and the quantity are ignored. Later
        calls reuse the Hessian actions of earlier ones.

        A fit ends a little beside a level ridge, where the full Hessian is not quite singular. So
        if the slope that is left could account for a curvature, the Fisher matrix decides whether
        that solution is unbounded.

        Returns:
            The solutions, and which of them are unbounded since the matrix is singular. None if the
            matrix is not positive, or could not be inverted.
        """
        system = (
            self.system(exact, inverted=True) if self.penalty is None else self._penalised(exact)
        )
        solutions, dampings, pair = np.zeros_like(rows, float), np.zeros(len(rows)), self.space.pair
        for block in (slice(start, start + BLOCK) for start in range(0, len(rows), BLOCK)):
            if (found := system.inverse(rows[block])) is None:
                return None
            solutions[block], dampings[block] = found
        squares = self.space.pair_rows(system.metric * solutions, solutions)
        variances = self.space.pair_rows(rows, solutions)
        loose = dampings * squares > 0.1 * variances
        slope = np.sqrt(pair(self.gradient / system.metric, self.gradient)) if exact else 0.0
        doubtful = exact & ~loose & (BENDING * slope * squares > variances)
        if doubtful.any() and (fisher := self.inverse_hessian(rows[doubtful], False)):
            loose[doubtful] = fisher[1]
        return solutions, loose

    def _penalised(self, exact: bool) -> Bordered:
        """The system in which the ball is a term of the cost."""
        plain, penalty = self.system(exact, inverted=True), self.penalty
        assert penalty is not None
        hessian = lambda block: plain.hessian(block) + self.weight * penalty.hessian(block)
        return Bordered(
            self.space, hessian, plain.metric, plain.preconditioner, self.weight, plain.accuracy
        )

    def after(self, move: Move, fraction: float = 1.0) -> Array:
        """The iterate that a move leads to."""
        x = advance(self.space, self.x, fraction * move.step)
        points = [term.point for term in self.terms]
        states = [p.states + p.state_step(x - self.x, fraction * p.defects) for p in points]
        return np.concatenate([x, [move.multiplier, move.weight], *states])

    def merit(self, move: Move, target: HeldValue) -> float:
        """The augmented Lagrangian of the quantity, plus an exact penalty for leaving the ball."""
        merit, program = self.value + move.multiplier * self.quantity, self.program
        merit += ((self.quantity - target.value) / target.slack) ** 2 / 8
        if self.penalty is not None and program.limit is not None:
            excess = max(self.penalty.value - program.limit, 0.0)
            merit += program.least * self.penalty.value + 2 * move.weight * excess
        return merit
