"""The fit that intervals stand on: the program that it solved, and what to know about it."""

import numpy as np
from scipy.special import chdtrc

from fem_inverse.methods.regularization.ivanov import IvanovFit, constraint
from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained.program import Node, Program
from fem_inverse.optimize.fit import Fit

NO_OPTIMUM = ("max_iterations", "stalled", "kink", "discrepancy", "branch", "stored")
"""The kinds of doubt that say that a fit is not at an optimum. Other doubts are passed on."""
MISFIT_CHANCE = 1e-3
"""A model is said not to fit if noise alone gives so large a χ² with less than this chance."""


def program_of(fit: Fit, tolerance: float, all_at_once: bool = False) -> Program:
    """What the fit has minimised. Collective."""
    if not isinstance(fit, Fit):
        given = type(fit).__name__
        raise TypeError(f"Give the result of minimize or ivanov, or choice.fit, not {given}.")
    # Where an unknown of the model has run away the cost has levelled off, which is close enough.
    ran = {runaway.name for runaway in fit.runaways}
    stopped_early = any(doubt.kind in NO_OPTIMUM for doubt in fit.doubts)
    if not ran.isdisjoint(fit.problem.noise_unknowns) or (stopped_early and not ran):
        raise ValueError(f"Intervals need an optimum, but the fit did not converge: {fit.reason}")
    if isinstance(fit, IvanovFit):
        return constraint(fit.problem, fit.radius, fit.pointwise, tolerance, all_at_once)
    problem = fit.problem.with_duals()
    cost = AllAtOnce(problem.cost, problem.everyone, all_at_once)
    return Program(problem, problem.space, cost, tolerance)


def optimum_of(fit: Fit, program: Program) -> Node:
    """The fit as an iterate of its program. Collective."""
    node = Node(program, program.pack(fit.x, fit.factor if isinstance(fit, IvanovFit) else 0.0))
    # These limits are far above the error of any solve, and far below any threshold.
    if abs(node.value - fit.cost) > 0.01 + 1e-4 * abs(fit.cost):
        raise ValueError(
            f"The fit's cost is {fit.cost:.6g}, but the model now gives {node.value:.6g} there. If "
            "it has several solutions, as an all-at-once fit may find, give it a guess= near the "
            "fitted one. If it has been changed, fit again."
        )
    return node


def caveats(fit: Fit) -> list[str]:
    """The assumptions that a reader must know of before trusting any interval of this fit."""
    problem, notes, freedom = fit.problem, [], fit.problem.degrees_of_freedom
    is_known = all(noise.gaussian and not noise.parameters for noise in problem.noise.values())
    if is_known and freedom > 0 and chdtrc(freedom, fit.chi2) < MISFIT_CHANCE:
        notes.append(
            f"The model does not fit: χ² = {fit.chi2:.1f} for {freedom} degrees of freedom. The "
            f"intervals are too narrow, by about {np.sqrt(fit.chi2 / freedom):.2g} times if the "
            "noise is merely understated."
        )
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
