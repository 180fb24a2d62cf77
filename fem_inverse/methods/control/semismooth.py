"""The semismooth Newton method for the whole KKT system.

It is the primal-dual active-set method of `optimize/active_set.py`, with a new linearisation of the
model for each active set.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.linalg.conjugate_gradients import conjugate_gradients
from fem_inverse.optimize.active_set import held
from fem_inverse.optimize.all_at_once import KKTPoint
from fem_inverse.optimize.descent import Descent, iterate
from fem_inverse.optimize.directions.dense_newton import DenseNewton
from fem_inverse.optimize.directions.direction import Memory
from fem_inverse.optimize.directions.newton_cg import NewtonCG
from fem_inverse.optimize.fit import first_vector
from fem_inverse.optimize.merit import AllAtOnceSearch
from fem_inverse.optimize.scaling import magnitude
from fem_inverse.optimize.search import Outcome
from fem_inverse.optimize.stopping import Distance, Stopping
from fem_inverse.optimize.time_grids import on_checked_grids
from fem_inverse.problem.objective import Point, is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array

from .result import OptimalControl
from .sqp import SQPSearch

PATIENCE = 5
"""After so many steps without a new least residual, the iteration is taken to be lost."""
SAFE_TOLERANCE = 1e-8
"""The steps of SQP that rescue a lost iteration end early only at its own default tolerance."""

MAX_RISE = 1e6
"""A Newton step is dropped if it raises the cost by this many times the first step's gain."""
MAX_UNDERESTIMATE = 100.0
"""A diagonal has missed a narrow valley if the whole Hessian promises so many times its gain."""
VALLEY_STEPS = 8
"""The steps of SQP that count as one in such a valley, so that `max_iterations` still ends it."""


class SemismoothSearch(AllAtOnceSearch):
    """Full Newton steps, with steps of SQP whenever they fail or get lost.

    Attributes:
        anchor: The unknowns that the last such step led to, or the start.
        best, least: The unknowns with the least residual since then, and that residual.
        stale: The number of steps since it was found.
        safe_steps: The number of steps of SQP to take the next time.
        first_gain: The estimated gain at the start, which later ones are relative to.
        missed: Whether the estimate at the last iterate has missed a narrow valley.
        in_valley: Whether it did so where the iteration would have ended. SQP then takes over.
    """

    direction: NewtonCG
    accuracy = SQPSearch.accuracy
    safe_steps, first_gain, guessed = 1, 0.0, False
    missed = in_valley = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.direction = NewtonCG(self.objective, self.memory, gauss_newton=False)

    def start(self, x: Array) -> KKTPoint:
        self.anchor = self.best = x = self.space.clip(x)
        self.least, self.stale = np.inf, 0
        try:
            return self.form.at(x, self.form.start(x, solve=True))
        except SolveError:  # The model need not have a solution for the first control.
            self.guessed = True
            return super().start(x)

    def resume(self, x: Array, memory: Memory) -> KKTPoint:
        return self.start(x)  # Its steps take nothing from earlier ones.

    def examine(self, point: KKTPoint) -> Distance:
        self.model, self.inside = point, self.space.clip(point.x)
        active = held(self.space, point.x, point.gradient) | (self.inside != point.x)
        self.free = ~active if self.space.any(active) else None
        dense = None
        if is_few(self.space) and not self.space.any(self.inside != point.x):
            # The whole matrix costs no more than its diagonal, which it puts into the memory.
            self.memory.exact = self.in_valley
            newton = DenseNewton(self.objective, self.memory, gauss_newton=False)
            dense = self.distance(point, newton.propose(point).estimate)
        else:
            self.direction.refresh(point)
        self.preconditioner = self.direction.preconditioner(self.inside, self.free)
        improved = self.direction.improved(self.preconditioner, self.free)
        self.left = self.distance(point, -improved(point.gradient))
        real = dense and not dense.is_noise(magnitude(self.objective, point.value))
        self.missed = bool(dense and real and dense.gain > MAX_UNDERESTIMATE * self.left.gain)
        self.left = dense if dense and self.in_valley else self.left
        return self.left

    def refresh(self, point: KKTPoint) -> bool:
        enters = self.missed and not self.in_valley
        self.in_valley |= enters
        return enters

    def step(self, point: KKTPoint, accuracy: float) -> Outcome:
        gain, _, state, bounds = self.left
        # Guessed states that fit the target have no gradient to measure later ones by.
        self.first_gain = self.first_gain or (0.0 if self.guessed else abs(gain))
        self.stale, self.guessed = self.stale + 1, False
        fallen = math.sqrt(abs(gain) / self.first_gain) if self.first_gain else np.inf
        if (residual := math.hypot(fallen, state, bounds)) < self.least:
            self.least, self.best, self.stale = residual, point.x, 0
        if self.stale < PATIENCE and not self.in_valley:
            with suppress(SolveError), np.errstate(all="ignore"):
                if (trial := self._newton_step(point, accuracy)) is not None:
                    return Outcome(trial, 1.0)
        # Each time takes twice as many safe steps, so that at worst the method becomes SQP.
        self.safe_steps = 2 * (VALLEY_STEPS if self.in_valley else self.safe_steps)
        if (solved := self.cheapest(self.anchor, self.best, point.x)) is not None:
            safe = iterate(
                SQPSearch(self.objective), solved, Stopping(SAFE_TOLERANCE, self.safe_steps // 2)
            )
            if len(safe.history) > 1:
                return Outcome(self.start(safe.point.x), safe.history[-1].fraction)
        return Outcome(distance=self.left)

    def recover(self) -> bool:
        return False

    def _newton_step(self, point: KKTPoint, accuracy: float) -> KKTPoint | None:
        """Put the active entries on their bounds, and solve the linearised system for the rest."""
        space, inside = self.space, self.inside
        for exact in (True, False):  # Gauss-Newton takes over where the Hessian is not positive.
            hessian, gradient = partial(point.hessian, exact=exact), point.condensed(exact).gradient
            if space.any(inside != point.x):
                gradient = gradient + hessian(inside - point.x)
            found = conjugate_gradients(
                hessian, -gradient, space, self.preconditioner, accuracy, free=self.free
            )
            if found.definite:
                self.memory.learned = [found.conjugates]  # They sharpen the next estimate.
                trial = point.moved(inside + found.solution)
                sizes = [trial.infeasibility, space.dual_norm(trial.gradient)]
                wild = trial.value - point.value > MAX_RISE * self.first_gain > 0
                return trial if np.isfinite(sizes).all() and not wild else None
        return None

    def cheapest(self, *candidates: Array) -> Point | None:
        """The model solved at that candidate which, within the bounds, has the least cost."""
        points = []
        for x in candidates:
            with suppress(SolveError):
                points.append(self.objective.at(self.space.clip(x)))
        return min(points, key=lambda point: point.value, default=None)

    def solved(self, descent: Descent, tolerance: float) -> Descent:
        """The descent with the model's own solution, which must be the one that was optimised."""
        point, doubts = descent.point, descent.doubts
        end = self.cheapest(point.x, *([self.anchor] if doubts else []))
        gap = abs(point.corrected_value - end.value) if end and not doubts else np.inf
        allowed = 2 * np.sqrt(tolerance) * magnitude(self.objective, point.value)
        if not doubts and gap > allowed + tolerance * abs(descent.history[0].cost - point.value):
            message = (
                "the optimal state is on a branch that the model's own solve does not find. Give "
                "the model a guess= nearer to the target, or use sqp"
            )
            doubts = (Doubt("branch", message),)
        return replace(descent, point=end or self.near(point, self.inside), doubts=doubts)


def semismooth_newton(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    progress: bool = True,
    checkpoint: Folder = None,
) -> OptimalControl:
    """Solve the KKT system for state, adjoint and control together. Collective.

    Each step predicts the active set and solves one linear system. The model and the bounds hold
    only in the end. Where the iteration gets lost, a step of `sqp` gives it a better start.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations.
        tolerance: For the relative KKT residual.
        checkpoint: A folder to keep the progress in. The same call then resumes from it.
    """
    x, stopping = first_vector(problem, start), Stopping(tolerance, max_iterations)
    settings = {"the tolerance": tolerance, "the start": problem.digest(x)}
    with Run("semismooth_newton", problem, settings, checkpoint, progress) as run:

        def solve(problem: Problem, x: Array, key: str, **rule: Any) -> Descent:
            search, own = SemismoothSearch(problem), replace(stopping, **rule)
            return search.solved(iterate(search, x, own, run=run, key=key), own.tolerance)

        problem, descent = on_checked_grids(problem, x, solve, tolerance, run)
        result = OptimalControl.of(problem, descent, run.counts, residuals=descent.residuals)
        return run.finish(result)
