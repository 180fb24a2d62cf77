"""The fit that intervals stand on: the program that it solved, and what to know about it."""

from collections.abc import Iterable

from fem_inverse.diagnostics.findings import too_narrow
from fem_inverse.errors import SolveError
from fem_inverse.methods.discretization.shift import Shift
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.constrained.program import Node, Program
from fem_inverse.optimize.fit import Fit, minimize
from fem_inverse.optimize.time_grids import UNCHECKED, finer_for_intervals
from fem_inverse.runtime.doubts import Doubt

from .results import Branch

NO_OPTIMUM = ("max_iterations", "stalled", "kink", "discrepancy", "branch", "stored")
"""The kinds of doubt that say that a fit is not at an optimum. Other doubts are passed on."""


def _is_optimum(fit: Fit) -> bool:
    # Where an unknown has run away the cost has levelled off, which is close enough. Only a noise
    # level takes the cost to minus infinity with it.
    ran = {runaway.name for runaway in fit.runaways}
    stopped_early = any(doubt.kind in NO_OPTIMUM for doubt in fit.doubts)
    levels = {noise.level for noise in fit.problem.noise.values()}
    return ran.isdisjoint(levels) and (bool(ran) or not stopped_early)


def require_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        given = type(fit).__name__
        raise TypeError(f"Give the result of minimize or ivanov, or choice.fit, not {given}.")


def program_of(fit: Fit, tolerance: float, all_at_once: bool = False) -> Program:
    """What the fit has minimised. Collective."""
    require_fit(fit)
    if not _is_optimum(fit):
        raise ValueError(f"Intervals need an optimum, but the fit did not converge: {fit.reason}")
    return fit.program(tolerance, all_at_once)


def optimum_of(fit: Fit, program: Program) -> Node:
    """The fit as an iterate of its program. Collective."""
    node = fit.node(program)
    fit.require_cost(node.value)
    return node


def refit_for_ends(
    fit: Fit, branches: Iterable[Branch], formulation: str
) -> tuple[Fit | None, list[Doubt]]:
    """The fit on finer time steps, if its own are too long where the branches cross the threshold.

    Where there should be such a fit and none can be made, the doubts say so. Collective.
    """
    ends = [branch.x[-1] for branch in branches if branch.ending == "threshold"]
    try:
        if (finer := finer_for_intervals(fit.problem, fit.x, ends)) is None:
            return None, []
        if not isinstance(fit, IvanovFit):
            refit = minimize(finer, fit.x, formulation=formulation)
            if _is_optimum(refit):
                return refit, []
    except SolveError as error:
        return None, [Doubt("time_steps", f"{UNCHECKED} {error}", "profile")]
    message = (
        "the time steps suit the fit, but are too long at an end of an interval. Fit "
        "problem.refined(x), for the last x of that branch"
    )
    return None, [Doubt("time_steps", message, "profile")]


def caveats(fit: Fit, shift: Shift) -> list[str]:
    """The assumptions that a reader must know of before trusting any interval of this fit."""
    problem, notes = fit.problem, too_narrow(fit.findings, shift)
    if problem.experiments.keys() - problem.data.keys():
        notes.append("The level holds only if the terms in cost= are negative log-likelihoods.")
    if not isinstance(fit, IvanovFit):
        if problem.prior:
            notes.append("The cost includes the priors, which narrow the intervals as data would.")
    elif fit.chosen:
        notes.append(
            "The radius is the least that fits, so the intervals are too narrow. Give ivanov a "
            "radius that is known to contain the truth."
        )
    elif fit.active:
        notes.append(
            "The Ivanov constraint binds the fit. The intervals assume that the truth meets it."
        )
    return notes + shift.notes()
