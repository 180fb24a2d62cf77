"""Profile likelihoods: the least cost as a function of one quantity."""

import warnings
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained.program import Node
from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.merit import consistent_states, is_all_at_once
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.counters import Counts, count
from fem_inverse.runtime.doubts import ConvergenceWarning
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array

from .ellipsoid import covariance
from .follow import Follower
from .quantities import Quantity, Wanted, caveats, optimum_of, program_of, quantities, threshold
from .results import Branch, Profile, Profiles
from .steppers import METHODS


def profile(
    fit: Fit,
    of: Wanted = None,
    *,
    level: float = 0.95,
    method: str = "adaptive",
    formulation: str = "reduced",
    tolerance: float = 1e-3,
    max_points: int = 100,
    ensemble: Ensemble | None = None,
    progress: bool = True,
    checkpoint: str | Path | None = None,
) -> Profiles:
    """Confidence intervals from profile likelihoods. Collective.

    Args:
        fit: The result of `minimize`, or of `ivanov`, whose constraint then holds throughout.
        of: The name of a scalar unknown; an observation, which may read the state or the unknowns;
            a Map from `x`; or a list or dict of these. By default all scalar unknowns.
        level: The highest confidence level that will be asked for.
        method: "adaptive" predicts by a Newton step and corrects. "optimize0" and "optimize1"
            optimise from starts of order 0 and 1. "hessian_ode", "hessian_dae", "fisher_ode" and
            "fisher_dae" integrate the optimality conditions.
        formulation: "reduced", or "all_at_once", which solves no nonlinear state equation.
        tolerance: The error that is allowed in the cost at each point. The ends of an interval are
            then right to better than this share of its width.
        max_points: The most points on one branch.
        ensemble: Shares the branches out between its groups; the result is the same.
        checkpoint: A folder in which finished branches are kept, for the same call to resume from.
    """
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose one of {list(METHODS)}.")
    if not 0 < tolerance <= 0.1:
        raise ValueError(f"tolerance must lie between 0 and 0.1, not {tolerance}.")
    goal, relaxed = threshold(level), is_all_at_once(formulation)
    program = program_of(fit, tolerance, relaxed)
    problem = fit.problem
    wanted, groups = quantities(problem, of), problem.tasks(ensemble)
    kept = 80 * len(wanted) * problem.space.size  # x at about five points on each branch
    check_memory(groups.everyone, kept, f"Profiling {len(wanted)} quantities", "Ask for fewer.")

    @cache
    def optimum() -> tuple[Node, Counts]:
        with count() as counts:
            node = optimum_of(fit, program)
        return node, counts

    def branch(task: tuple[Quantity, int]) -> tuple[Branch, float, Counts, Counts]:
        (quantity, sign), (shared, setup) = task, optimum()
        with count() as counts:
            form = AllAtOnce(quantity.map, program.cost.comm, relaxed)
            # A nonsmooth penalty's dual variable belongs to one branch.
            own = replace(program_of(fit, tolerance, relaxed), quantity=form)
            y = np.concatenate([shared.y, consistent_states(form, fit.x)])
            origin = Node(own, y, shared.terms[0])
            row, std = origin.terms[1].gradient, np.nan
            if not isinstance(fit, IvanovFit):
                std = float(np.sqrt(covariance(origin, row[None], exact=True)[0, 0]))
            found = Follower(origin, quantity, sign, METHODS[method], goal).follow(std, max_points)
        bar.update(groups.groups)
        return found, std, counts, setup

    # Consecutive tasks go to different groups, and the sides alternate so as to balance them.
    tasks = [(q, sign * (-1) ** i) for i, q in enumerate(wanted) for sign in (-1, 1)]
    settings = {"the fit": problem.digest(fit.x), "the quantities": [q.name for q in wanted]}
    settings |= {"the level": level, "the follower": method, "the tolerance": tolerance}
    settings |= {"the formulation": formulation, "the radius": getattr(fit, "radius", None)}
    if checkpoint is not None:
        values = [quantity.map.at(fit.x).value[0] for quantity in wanted]
        settings |= {f"{q.name} at the fit": v for q, v in zip(wanted, values, strict=True)}
    with (
        Checkpoint(checkpoint, problem, "profile", settings | {"max_points": max_points}) as saved,
        progress_bar(groups.everyone, "branches", progress, len(tasks)) as bar,
    ):
        branches, stds, work, setups = zip(*saved.map(groups, branch, tasks), strict=True)
    profiles = {}
    for i, q in enumerate(wanted):
        sides = branches[2 * i : 2 * i + 2][:: (-1) ** i]
        profiles[q.name] = Profile(q.name, q.log, stds[2 * i], level, q.bounds, *sides)
    better, notes = _better(branches, tolerance)
    counts = Counts(*map(sum, zip(*map(astuple, [setups[0], *work]), strict=True)))
    result = Profiles(problem, profiles, method, better, notes + caveats(fit), counts)
    if not result.converged:
        causes = notes + [branch.detail for branch in branches if branch.ending == "failure"]
        warnings.warn(f"A profile is not complete: {causes[0]}", ConvergenceWarning, 2)
    return result


def _better(branches: tuple[Branch, ...], tolerance: float) -> tuple[Array | None, list[str]]:
    """The point with the least cost and a note about it, if that is clearly below the fit's."""
    best = min(branches, key=lambda branch: branch.rises.min())
    if best.rises.min() > -5 * tolerance:
        return None, []
    note = f"A better optimum exists, with a cost lower by at least {-best.rises.min():.3g}. "
    return best.x[best.rises.argmin()], [note + "Fit again with start=result.better."]
