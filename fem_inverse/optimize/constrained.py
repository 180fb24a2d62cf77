"""Sequential quadratic programming within bounds and a ball, with one quantity held fixed."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.problem.objective import Point, is_few, small_blocks
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Space

from .active_set import advance
from .all_at_once import AllAtOnce, KKTPoint
from .bordered import Ball, Bordered, Move
from .descent import FLAT, Iterate
from .low_rank import LowRankBordered
from .merit import consistent_states

RADIUS = 2.0
"""The longest step that a quadratic is trusted for, in units of typical changes."""


@dataclass(frozen=True, eq=False)
class Program:
    """Minimise `cost` within the bounds of `space`, with `quantity` held at some value.

    An iterate is one flat array: `x`, the multipliers of the quantity and of the ball, and any
    states of the cost and of the quantity. So iterates can be extrapolated and integrated.

    Attributes:
        tolerance: The error that is allowed in the least cost.
        limit: If given, the problem's penalty is no part of the cost, but is at most this.
        least: The weight that the penalty keeps when it is below its limit.
    """

    problem: Problem
    space: Space
    cost: AllAtOnce
    tolerance: float
    limit: float | None = None
    least: float = 0.0
    quantity: AllAtOnce | None = None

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


class Target(NamedTuple):
    """The value that the quantity should have, and by how much it may miss it."""

    value: float
    slack: float


ANYWHERE = Target(0.0, np.inf)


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
        self._systems: dict[bool, Bordered] = {}

    @cached_property
    def metric(self) -> Array:
        """That of the space, but relative for an unknown that has outgrown its scale."""
        space, sizes = self.space, {}
        for name, part in space.slices.items():
            own = space.join({name: self.x[part]})
            field = space.blocks[name].distributed is not None
            size = space.norm(own) if field else np.abs(own / space.scales)[part]
            sizes[name] = 1.0 if self.program.problem.parameters[name].log else np.maximum(size, 1)
        return space.weights / space.join(sizes) ** 2

    @property
    def infeasibility(self) -> float:
        """The relative error of the states, or the relative excess over the ball."""
        errors = [term.point.infeasibility for term in self.terms]
        if self.penalty is not None and self.program.limit:
            errors.append(self.penalty.value / self.program.limit - 1)
        return max(errors)

    def system(self, exact: bool) -> Bordered:
        """The bordered system, with the Lagrangian's Hessian or with the Fisher matrix."""
        if exact in self._systems:
            return self._systems[exact]
        program, problem, x, terms = self.program, self.program.problem, self.x, self.terms
        multiplier = self.multiplier if exact and len(terms) > 1 else 0.0

        def hessian(block: Array) -> Array:
            action = terms[0].hessian(block, exact)
            return action + multiplier * terms[1].hessian(block, True) if multiplier else action

        ball = None
        if self.penalty is not None and program.limit is not None:
            penalty = (self.penalty.value, self.penalty.gradient, self.penalty.hessian)
            ball = Ball(*penalty, program.limit, program.least, self.weight)
        convexity = 0.0 if ball else 1e-6 if program.unregularised else 1.0
        self._systems[exact] = (LowRankBordered if program.boxed and not exact else Bordered)(
            self.space,
            hessian,
            self.metric,
            lambda free: problem.preconditioner(x, {}, free),
            convexity,
            program.tolerance / 20,
            ball,
        )
        return self._systems[exact]

    def solve(self, shift: float = 0.0, exact: bool = False, radius: float = RADIUS) -> Move:
        """The step that shifts the quantity. An indefinite Hessian gives way to Fisher's."""
        row = self.terms[1].gradient if len(self.terms) > 1 else None
        exact = exact and not self.program.boxed
        bounds = (self.space.lower - self.x, self.space.upper - self.x)
        move = self.system(exact).solve(self.terms[0].gradient, row, shift, bounds, radius)
        return self.solve(shift, False, radius) if exact and not move.definite else move

    def after(self, move: Move, fraction: float = 1.0) -> Array:
        """The iterate that a move leads to."""
        x = advance(self.space, self.x, fraction * move.step)
        points = [term.point for term in self.terms]
        states = [p.states + p.state_step(x - self.x, fraction * p.defects) for p in points]
        return np.concatenate([x, [move.multiplier, move.weight], *states])

    def merit(self, move: Move, target: Target) -> float:
        """The augmented Lagrangian of the quantity, plus an exact penalty for leaving the ball."""
        merit, program = self.value + move.multiplier * self.quantity, self.program
        merit += ((self.quantity - target.value) / target.slack) ** 2 / 8
        if self.penalty is not None and program.limit is not None:
            excess = max(self.penalty.value - program.limit, 0.0)
            merit += program.least * self.penalty.value + 2 * move.weight * excess
        return merit


class Settled(NamedTuple):
    """Where `settle` ended.

    Attributes:
        move: The Newton step that is left there.
        failure: Why that is not an optimum; empty if it is one.
        exact: Whether the full Hessian was in use at the end.
    """

    node: Node
    move: Move
    failure: str
    history: list[Iterate]
    exact: bool


def settle(
    node: Node, target: Target = ANYWHERE, exact: bool = False, max_iterations: int = 200
) -> Settled:
    """Take Newton steps in a trust region until the cost is least to the tolerance. Collective.

    Args:
        exact: Start with the full Hessian. Otherwise it takes over once Fisher's slows down.
    """
    program, radius, fraction, before = node.program, RADIUS, 0.0, np.inf
    history: list[Iterate] = []
    # A dual variable overstates the curvature until it has settled, and so understates the gap.
    strictness = 0.01 if any(p.with_dual() is not p for p in program.problem.prior.values()) else 1
    while True:
        move = node.solve(exact=exact)
        history.append(Iterate(node.value, residual(move), fraction))
        failure = "" if move.solved else "the bordered system was not solved"
        failure = failure if move.feasible else "the constraints cannot be met"
        tolerance = max(program.tolerance * strictness, 1e-13 * abs(node.value))
        # A profile adds the change that is left to its cost; a fit reports the cost as it is.
        error = move.gap if program.quantity else max(move.gap, abs(move.change))
        close = error <= tolerance and node.infeasibility <= max(0.1 * tolerance, 1e-10)
        if (close and abs(node.quantity - target.value) <= target.slack) or not move.feasible:
            return Settled(node, move, failure, history, exact)
        if len(history) > max_iterations:
            return Settled(
                node, move, f"{max_iterations} iterations were not enough", history, exact
            )
        trial, radius, fraction, cause = _improve(node, move, target, exact, radius)
        if trial is None:
            rounding = move.gap <= FLAT * abs(node.value) and node.infeasibility <= FLAT
            failure = failure if rounding else f"no step lowers the cost. {cause}"
            return Settled(node, move, failure, history, exact)
        for name, penalty in program.problem.prior.items():
            penalty.advance(
                trial.x[program.space.slices[name]], 1.0 if fraction > 0.9 else fraction
            )
        exact |= 0.1 * before < move.gap < 1
        node, before = trial, move.gap


def residual(move: Move) -> float:
    """The distance from the optimum in standard deviations: Newton's decrement."""
    return float(np.sqrt(2 * max(move.gap, 0.0)))


def _improve(
    node: Node, move: Move, target: Target, exact: bool, radius: float
) -> tuple[Node | None, float, float, str]:
    """A better node, the next radius, and the fraction of the full step; or why there is none."""
    norm, cause = node.system(False).norm, "Is the model smooth here?"
    full, shift = norm(move.step), 0.0
    if (
        target is not ANYWHERE
        and (aimed := node.solve(target.value - node.quantity, exact)).feasible
    ):
        move, shift = aimed, target.value - node.quantity
    # Until the states are right, the cost is only known to within what they still change.
    doubt = abs(node.value - node.terms[0].point.value)
    doubt += FLAT * abs(node.value) * (move.gap <= FLAT * abs(node.value))
    for _ in range(12):
        if norm(move.step) > radius:
            move = node.solve(shift, exact, radius)
        fraction = min(1.0, 1.5 * radius / max(norm(move.step), 1e-300))
        length = fraction * norm(move.step)
        try:
            trial = Node(node.program, node.after(move, fraction))
            gain = node.merit(move, target) - trial.merit(move, target) + doubt
            promised = fraction * (move.gap - move.multiplier * shift)
            if gain >= 1e-4 * promised:
                trial.terms[0].gradient  # noqa: B018 (an adjoint that fails rejects the step too)
                good = gain >= 0.4 * promised
                radius = min(RADIUS, max(radius, 3 * length)) if good else 0.6 * length or radius
                return trial, radius, length / (full or 1.0), ""
        except SolveError as error:
            cause = str(error)
        if not (radius := length / 4):
            break
    return None, radius, 0.0, cause
