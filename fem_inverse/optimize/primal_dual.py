"""Primal-dual Newton steps for nonsmooth penalties.

Near a kink the Hessian holds over a tiny distance only, and Newton's method crawls. A penalty that
carries a dual variable from iterate to iterate gives a curvature that holds much further, and that
tends to the Hessian. Cost and gradient stay as they are, and so do line search and stopping.
"""

from collections.abc import Callable

from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem

from .descent import Iterate

Callback = Callable[[Point, Iterate], None]


def primal_dual(problem: Problem, callback: Callback | None = None) -> tuple[Problem, Callback]:
    """The problem and the callback to give to one run of `descend`. Collective."""
    prior = {name: penalty.with_dual() for name, penalty in problem.prior.items()}

    def advance(point: Point, iterate: Iterate) -> None:
        for name, penalty in prior.items():
            penalty.advance(point.x[problem.space.slices[name]], iterate.fraction)
        if callback is not None:
            callback(point, iterate)

    return problem if prior == problem.prior else problem.replace(prior=prior), advance
