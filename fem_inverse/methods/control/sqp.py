"""Sequential quadratic programming on the reduced problem."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fem_inverse.optimize.active_set import violation
from fem_inverse.optimize.descent import Descent, iterate
from fem_inverse.optimize.fit import first_vector
from fem_inverse.optimize.reduced import LineSearch
from fem_inverse.optimize.search import Outcome
from fem_inverse.optimize.stopping import Stopping
from fem_inverse.optimize.time_grids import on_checked_grids
from fem_inverse.problem.objective import Objective, Point
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.arguments import check_choice
from fem_inverse.spaces import Array

from .result import OptimalControl

TINY, MAX_TINY_STEPS = 0.01, 3
"""So many steps in a row, each cut to less than this fraction by a model that fails, show that its
branch of solutions ends there."""


class SQPSearch(LineSearch):
    """The line search with the full Hessian from the first step on, and from any start."""

    def __init__(self, objective: Objective, method: str = "newton") -> None:
        super().__init__(objective, method)
        self.memory.exact = method == "newton"

    def accuracy(self, fallen: float, residual: float) -> float:
        return min(0.1, residual)  # This gives quadratic convergence.

    def start(self, x: Array) -> Point:
        return self.objective.at(x)

    def step(self, point: Point, accuracy: float) -> Outcome:
        outcome, memory = super().step(point, accuracy), self.memory
        if outcome.point is not None:
            memory.exact = not self.direction.gauss_newton
            blocked = outcome.error and outcome.fraction < TINY
            memory.short_steps = memory.short_steps + 1 if blocked else 0
        if not self.objective.recycles_curvature:
            memory.learned.clear()
        return outcome if memory.short_steps < MAX_TINY_STEPS else Outcome(error=outcome.error)

    def recover(self) -> bool:
        return self.memory.short_steps < MAX_TINY_STEPS and super().recover()


def sqp(
    problem: Problem,
    start: Mapping[str, Any] | Array | None = None,
    *,
    hessian: str = "exact",
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    progress: bool = True,
    checkpoint: Folder = None,
) -> OptimalControl:
    """Find the least cost within the bounds by SQP. Every iterate solves the model. Collective.

    Each quadratic subproblem is solved by a primal-dual active set, and its step is shortened until
    the merit, the cost plus a penalty on violated bounds, meets Armijo's condition.

    Args:
        start: Values by name, or a flat vector; by default those of the declarations. It may lie
            outside the bounds.
        hessian: "exact" is the full Hessian wherever that is positive; "gauss_newton" leaves out
            the model's curvature.
        tolerance: For the relative KKT residual.
        checkpoint: A folder to keep the progress in. The same call then resumes from it.
    """
    check_choice("Hessian", hessian, ("exact", "gauss_newton"))
    x, stopping = first_vector(problem, start), Stopping(tolerance, max_iterations)
    settings = {"the Hessian": hessian, "the tolerance": tolerance, "the start": problem.digest(x)}
    with Run("sqp", problem, settings, checkpoint, progress) as run:

        def solve(problem: Problem, x: Array, key: str, **rule: Any) -> Descent:
            search = SQPSearch(problem, "newton" if hessian == "exact" else hessian)
            descent = iterate(search, x, replace(stopping, **rule), run=run, key=key)
            if violation(problem.space, descent.point.x):  # A result lies within the bounds.
                return replace(descent, point=problem.at(problem.space.clip(descent.point.x)))
            return descent

        problem, descent = on_checked_grids(problem, x, solve, tolerance, run)
        result = OptimalControl.of(problem, descent, run.counts, residuals=descent.residuals)
        return run.finish(result)
