"""The fit that intervals stand on: the program that it solved, and what to know about it."""

from fem_inverse.diagnostics.findings import too_narrow
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.constrained.program import Node, Program
from fem_inverse.optimize.fit import Fit

NO_OPTIMUM = ("max_iterations", "stalled", "kink", "discrepancy", "branch", "stored")
"""The kinds of doubt that say that a fit is not at an optimum. Other doubts are passed on."""


def program_of(fit: Fit, tolerance: float, all_at_once: bool = False) -> Program:
    """What the fit has minimised. Collective."""
    if not isinstance(fit, Fit):
        given = type(fit).__name__
        raise TypeError(f"Give the result of minimize or ivanov, or choice.fit, not {given}.")
    # Where an unknown has run away the cost has levelled off, which is close enough. Only a noise
    # level takes the cost to minus infinity with it.
    ran = {runaway.name for runaway in fit.runaways}
    stopped_early = any(doubt.kind in NO_OPTIMUM for doubt in fit.doubts)
    levels = {noise.level for noise in fit.problem.noise.values()}
    if not ran.isdisjoint(levels) or (stopped_early and not ran):
        raise ValueError(f"Intervals need an optimum, but the fit did not converge: {fit.reason}")
    return fit.program(tolerance, all_at_once)


def optimum_of(fit: Fit, program: Program) -> Node:
    """The fit as an iterate of its program. Collective."""
    node = fit.node(program)
    fit.require_cost(node.value)
    return node


def caveats(fit: Fit) -> list[str]:
    """The assumptions that a reader must know of before trusting any interval of this fit."""
    problem, notes = fit.problem, too_narrow(fit.findings)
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
    return notes
