"""Fitting again on a model whose discretisation error has been taken out of its readings.

This is defect correction: H. J. Stetter, "The defect correction principle and discretization
methods", Numerische Mathematik 29 (1978). For a small error it is one solve with the fit's Hessian.
For a large one it also follows the curvature of the model, the bounds, and the fall of an estimated
noise level. The richer models need no derivatives, unless the problem has terms in `cost=`.
"""

import copy
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Explicit, FunctionMap, Map, Sum
from fem_inverse.maps import total as weighted_sum
from fem_inverse.methods.regularization.ivanov import IvanovFit, constraint
from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained.program import Node, Program
from fem_inverse.optimize.constrained.search import settle
from fem_inverse.optimize.descent import iterate
from fem_inverse.optimize.reduced import WatchdogSearch
from fem_inverse.optimize.scaling import magnitude
from fem_inverse.optimize.stopping import Stopping
from fem_inverse.problem.noise.noise import NegativeLogLikelihood
from fem_inverse.problem.objective import Objective, is_few, small_blocks
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Space

from .extrapolation import ReadingError, reading_errors, total, total_slack, with_blind_spots

TOLERANCE = 1e-3
"""The error that is allowed in the corrected cost. It leaves 0.05 standard deviations, most of
which the last Newton step removes."""
SMALL_TOLERANCE = 0.05
"""The same where one step will do, relative to the squared error of the readings. The linear solver
takes a twentieth of that, which bounds the error of the step by 7% of that of the readings."""
MAX_ITERATIONS = 30
"""The corrected problem starts beside its optimum, and usually takes two or three iterations."""
QUADRATIC_WITHIN = 1.0
"""One Newton step will do for an error of the readings that is at most so many times the noise."""
CONSTANT_WITHIN = 2.0
"""The error of the readings is taken to stay the same over so many standard deviations."""
MAX_REPEATS, SETTLED = 8, 0.2
"""A longer shift is found again, up to so many times, until it changes by less than this share. The
secant method then leaves a few percent."""
SLIGHT = 0.5
"""The shift of each scalar must settle too, unless the whole change is under so many standard
deviations."""
SLIGHT_SLACK = 0.3
"""A slack of up to this share of the noise moves no end by a tenth of its interval's width."""


class Correction:
    """The correction of one problem's estimates. Collective.

    A change is a flat array: that of the readings, followed by that of the gradient of `cost=`.

    Args:
        x: The estimates.
        simulated: The blocks of readings that have the model's error too, and so need no change.
        ivanov: The fit, if its constraint is to hold.

    Attributes:
        unfinished: Whether the search for the corrected optimum ended without reaching one.
    """

    unfinished = False

    def __init__(
        self, problem: Problem, x: Array, simulated: Collection[str], ivanov: IvanovFit | None
    ) -> None:
        self.problem, self.x = problem, x
        self.space = space = problem.forward.codomain
        self.real = space.join({name: 1.0 for name in space.blocks if name not in simulated})
        self.costs = space.join({name: 1.0 for name in space.blocks if name not in problem.data})
        self.has_costs = bool(space.blocks.keys() - problem.data.keys())
        if ivanov is None:
            own = problem.with_duals()
            program = Program(own, own.space, AllAtOnce(own.cost, own.everyone, False), TOLERANCE)
        else:
            program = constraint(problem, ivanov.radius, ivanov.pointwise, TOLERANCE)
        self.program, self.weight = program, ivanov.factor if ivanov else 0.0
        self.start = Node(program, program.pack(x, self.weight))
        # Dual variables give a curvature that suits a descent, and says nothing of the spread.
        self.point = problem.at(x) if program.problem.has_duals else self.start.terms[0].point
        self.predicted = problem.predictions(self.point)
        noise = problem.noise_at(x).items()
        self.whitening = {name: own.whitening(self.predicted[name]) for name, own in noise}

    def errors_at(self, x: Array, bounds: bool = False) -> dict[str, ReadingError]:
        """The change that each source of error calls for at `x`; see `reading_errors`."""

        def read(problem: Problem) -> Array:
            linear = problem.forward.at(x)
            return np.append(linear.value, linear.adjoint(self.costs) if self.has_costs else 0 * x)

        is_known = x is self.x and not self.has_costs
        values = (
            np.append(self.space.join(self.predicted), 0 * x) if is_known else read(self.problem)
        )
        errors = reading_errors(self.problem, read, values, self.size, bounds=bounds)
        return errors | {"the mesh": self._with_blind_spots(errors["the mesh"], x)}

    def _with_blind_spots(self, error: ReadingError, x: Array) -> ReadingError:
        """The error of the mesh, with the reason why richer models may miss part of it."""
        found: list[Doubt] = []
        for name, own in self.problem.models.items():
            # The caveat says already why there is no richer model.
            with suppress(Exception) if error.caveat else nullcontext():
                if (richer := own.richer(1, 0)) is not own:
                    found += richer.doubts_at(self.problem, name, x)
        return with_blind_spots(error, found, self.size)

    def readings(self, change: Array) -> dict[str, Array]:
        """The part of a change that is added to the readings, by the name of their block."""
        parts = self.space.split(self.real * change[: self.space.size])
        return {name: parts[name] for name in self.problem.data}

    def whitened(self, parts: Mapping[str, Array]) -> Array:
        """Changes of the readings, by the name of their block, in units of their noise."""
        return self.space.join({n: self.whitening[n].at(part).value for n, part in parts.items()})

    def weighted(self, rows: Array) -> Array:
        """Rows of changes of the readings, over the covariance of their noise."""
        parts = self.space.split(self.real * rows)
        weighted = {name: f.pull(f.push(parts[name])) for name, f in self.whitening.items()}
        return self.space.join(weighted, len(rows))

    def covariance(self, rows: Array) -> Array:
        """The inverse of the Gauss-Newton Hessian on rows, or zero where that has no bound."""
        if (found := self.start.inverse_hessian(rows, False)) is None:
            raise SolveError("The Hessian at the estimates could not be inverted.")
        return found[0] * ~found[1][:, None]

    def size(self, change: Array) -> float:
        """The norm of a change in units of the noise.

        A change in the gradient of `cost=` counts as the step of steepest descent that it causes.
        """
        white = self.whitened(self.readings(change))
        squares, slope = self.space.pair(white, white), change[self.space.size :]
        if self.has_costs and (length := self.length(direction := slope / self.start.metric)):
            squares += (self.problem.space.pair(slope, direction) / length) ** 2
        return float(np.sqrt(squares))

    def length(self, step: Array) -> float:
        """The length of a step in standard deviations, without the unknowns of the noise."""
        return float(np.sqrt(max(self._product(step, step), 0.0)))

    def _product(self, one: Array, other: Array) -> float:
        space = self.problem.space
        kept = 1 - space.ones(self.problem.noise_unknowns)
        return float(space.pair(kept * one, self.point.gauss_newton(kept * other)))

    def step(self, errors: Mapping[str, ReadingError]) -> tuple[Array, Array]:
        """The shift of the estimates and its slack, from the errors at them; see `moves`."""
        whole, unsure = total(errors), total_slack(errors)
        is_slight = self.size(unsure) <= SLIGHT_SLACK
        sure = None if is_slight else self._optimum(whole - unsure, self.x)
        end = self._optimum(whole, self.x)
        return self._settled(errors, end - self.x), 0 * end if sure is None else end - sure

    def _settled(self, errors: Mapping[str, ReadingError], first: Array) -> Array:
        """The shift that a first one leads to.

        Over a long step the errors change too, and are found again at its end. The results are
        combined by the secant method, since the plain iteration overshoots on very coarse meshes.
        """
        is_short = (
            self.size(total(errors)) <= CONSTANT_WITHIN or self.length(first) <= CONSTANT_WITHIN
        )
        if is_short or self.unfinished or any(error.diverges for error in errors.values()):
            return first
        last, last_step, guess = self.x, first, self.x + first
        with suppress(SolveError):
            for _ in range(MAX_REPEATS):
                again = self.errors_at(guess)
                if {e.caveat for e in again.values()} - {"", *(e.caveat for e in errors.values())}:
                    break
                step = self._optimum(total(again), guess) - guess
                if self.unfinished:
                    break
                turn = step - last_step
                # Beyond these limits the share would rest on a secant that is nearly flat.
                share = self._product(step, turn) / (self._product(turn, turn) or np.inf)
                change = step - np.clip(share, -1, 1) * (guess - last + turn)
                last, last_step, guess = guess, step, self.program.space.clip(guess + change)
                if self._has_settled(guess - last, guess - self.x):
                    return guess - self.x
        self.unfinished = True
        return guess - self.x

    def _has_settled(self, change: Array, shift: Array) -> bool:
        """Whether the last change of a shift is small, as a whole and for each scalar."""
        space, length = self.problem.space, self.length(change)
        scalars = space.ones(small_blocks(space)) > 0
        is_steady = not space.any(scalars & (np.abs(change) > SETTLED * np.abs(shift)))
        return length <= SETTLED * self.length(shift) and (is_steady or length <= SLIGHT)

    def _optimum(self, change: Array, guess: Array) -> Array:
        """The unknowns that minimise the corrected cost."""
        if not (size := self.size(change)) and not self.has_costs:
            return self.x
        space, start, offsets = self.program.space, self.start, self.readings(change)
        # The gradient that is left at x, as by the fit's tolerance, is no part of the shift.
        left = start.gradient + (start.weight * start.penalty.gradient if start.penalty else 0.0)
        free = (space.lower < self.x) & (self.x < space.upper)
        slope = weighted_sum(space, change[self.space.size :] - free * left)
        tilt = slope @ _translation(space, space.split(-self.x))

        cost = Sum([corrected(self.program.cost.cost, offsets), tilt])
        is_small = size <= QUADRATIC_WITHIN and not self.has_costs
        is_smooth = not (self.program.problem.has_duals or self.program.unregularised)
        if is_smooth and self.program.limit is None and not (is_small or is_few(space)):
            return self._refit(cost, guess)
        program = replace(
            self.program,
            cost=AllAtOnce(cost, self.problem.everyone, False),
            tolerance=SMALL_TOLERANCE * size**2 if is_small else TOLERANCE,
        )
        node = Node(program, program.pack(guess, self.weight))
        if is_small and (move := node.solve()).solved and move.feasible:
            return space.clip(node.x + move.step)
        node, move, failure, *_ = settle(node, max_iterations=MAX_ITERATIONS)
        self.unfinished = bool(failure)
        return space.clip(node.x + move.step)

    def _refit(self, cost: Map, guess: Array) -> Array:
        """The optimum of a cost with fields, by the steps of a fit.

        They learn their preconditioner as they go, and no trust region holds them back.
        """
        objective = copy.copy(self.program.problem)
        objective.cost = cost
        # The tilt shifts the cost by a constant, so its value says nothing of its size.
        objective.cost_scale = magnitude(self.problem, self.point.value)
        # No last step follows here, so the tolerance is tighter.
        stopping = Stopping(TOLERANCE, MAX_ITERATIONS, TOLERANCE / 10)
        descent = iterate(WatchdogSearch(objective, "newton"), guess, stopping)
        self.unfinished = not descent.converged
        return descent.point.x


def without_error(problem: Problem, x: Array) -> list[Objective]:
    """The cost with the error that the readings have at `x` taken out of them. Collective.

    The first has the whole error taken out, and the second only what richer models have shown.
    """
    model = Correction(problem, x, problem.simulated(), None)
    whole = total(errors := model.errors_at(x))
    changes = whole, whole - sum(error.tail for error in errors.values())
    return [Objective(corrected(problem.cost, model.readings(c)), problem.prior) for c in changes]


def corrected(cost: Map, offsets: Mapping[str, Array]) -> Map:
    """A cost whose model has these changes added to its readings, by the name of their block."""

    def change(f: Map) -> Map:
        is_misfit = isinstance(f, NegativeLogLikelihood)
        return f @ _translation(f.domain, offsets) if is_misfit else f

    return cost.substitute(change)


def _translation(space: Space, offsets: Mapping[str, Array]) -> Map:
    """The Map that adds known vectors to some blocks."""
    offset = space.join({name: offsets[name] for name in space.blocks if name in offsets})
    return FunctionMap(space, space, lambda x: Explicit(x + offset, np.array, np.array))
