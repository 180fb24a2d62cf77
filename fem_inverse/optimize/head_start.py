"""The first steps of a field's fit, taken on a cheaper model with the same unknowns.

Most of a fit's work goes into learning the directions that the data inform. A model of a lower
degree has nearly the same ones. The descent on the true model then starts beside its optimum with
a preconditioner that is already good, and it alone decides on convergence.
"""

from contextlib import suppress
from dataclasses import replace

from fem_inverse.errors import SolveError
from fem_inverse.problem.objective import is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Run
from fem_inverse.spaces import Array

from .descent import Progress, descend

TOLERANCE, MAX_ITERATIONS = 1e-6, 30
"""Of the cheap descent. Its last steps teach the preconditioner the full Hessian."""
SPOILT = 0.01
"""Its end is used if the true cost there exceeds the cheap one by less than this share of what the
descent has gained. Otherwise it has fitted the error of the cheap model."""


def head_start(problem: Problem, x: Array, method: str, run: Run) -> Progress | Array:
    """How far a descent on cheaper models has come; or `x` if there are none, or they mislead."""
    if is_few(problem.space) or problem.with_duals().has_duals:
        return x
    if (cheap := problem.cheaper()) is problem:
        return x
    with suppress(SolveError):
        end = descend(cheap, x, method, TOLERANCE, MAX_ITERATIONS, run=run, key="head start")
        gained, state = end.history[0].cost - end.point.value, end.progress
        error = problem.at(end.point.x).value - end.point.value
        if state and problem.everyone.bcast(abs(error) < SPOILT * gained):
            return replace(state, history=state.history[:-1], residuals=state.residuals[:-1])
    return x
