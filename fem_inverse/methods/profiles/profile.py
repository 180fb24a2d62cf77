"""Profile likelihoods: the least cost as a function of one quantity."""

from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.methods.discretization.hidden_valleys import doubts_about_hidden_valleys
from fem_inverse.methods.discretization.shift import shift_of
from fem_inverse.methods.discretization.true_profile import TrueProfile
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained.program import Node
from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.merit import consistent_states, is_all_at_once
from fem_inverse.optimize.modes import check_search
from fem_inverse.optimize.saddles import CLEARLY
from fem_inverse.optimize.scaling import nudged
from fem_inverse.problem.objective import is_few
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.arguments import check_choice
from fem_inverse.runtime.counters import Counts, count
from fem_inverse.runtime.memory import check_memory

from .arms import Arms
from .ellipsoid import covariance
from .far_ends import with_far_ends, without_drift
from .follow import Follower
from .optimum import caveats, optimum_of, program_of, refit_for_ends
from .quantities import Wanted, quantities
from .results import Branch, Profile, Profiles, doubts_about
from .steppers import METHODS
from .thresholds import Pivot, pivots
from .valleys import (
    STARTS,
    affordable_starts,
    affordable_work,
    doubts_about_forks,
    doubts_about_valleys,
    find_valleys,
)

CLEARLY_LOWER = 5
"""A point is a better optimum if its cost is below the fit's by this many tolerances."""


def profile(
    fit: Fit,
    of: Wanted = None,
    *,
    level: float = 0.95,
    method: str = "adaptive",
    formulation: str = "reduced",
    tolerance: float = 1e-3,
    max_points: int = 100,
    search: int | None = None,
    ensemble: Ensemble | None = None,
    progress: bool = True,
    checkpoint: Folder = None,
) -> Profiles:
    """Confidence intervals from profile likelihoods. Collective.

    They are widened to take in the discretisation error; see `discretization_shift`.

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
        search: With up to 50 scalars, the number of fits from the prior that look for other valleys
            below the threshold. By default up to 8, as far as they take no more solves than the
            fit or the profiles. The print says how many were made.
        ensemble: Shares the branches out between its groups; the result is the same.
        checkpoint: A folder in which finished branches are kept, for the same call to resume from.
    """
    check_choice("method", method, METHODS)
    if not 0 < tolerance <= 0.1:
        raise ValueError(f"tolerance must lie between 0 and 0.1, not {tolerance}.")
    check_search(search)
    least_root, relaxed = np.sqrt(Pivot().quantile(level)), is_all_at_once(formulation)
    program, problem = program_of(fit, tolerance, relaxed), fit.problem
    wanted, groups = quantities(problem, of, fit.x), problem.tasks(ensemble)
    ivanov = isinstance(fit, IvanovFit)
    kept = 80 * len(wanted) * problem.space.size  # x is kept at about five points on each branch.
    check_memory(groups.everyone, kept, f"Profiling {len(wanted)} quantities", "Ask for fewer.")

    def threshold(pivot: Pivot, sign: int) -> float:
        return max(least_root, *sign * pivot.roots(level)) ** 2 / 2

    def branch(task: tuple[int, int]) -> tuple[Branch, float, Counts]:
        quantity, sign = wanted[task[0]], task[1]
        goal = threshold(distributions[task[0]], sign)
        with count() as counts:
            form = AllAtOnce(quantity.map, program.cost.comm, relaxed)
            # Each branch needs a program of its own, for the dual variable of a nonsmooth penalty.
            own = replace(program_of(fit, tolerance, relaxed), quantity=form)
            y = np.concatenate([optimum.y, consistent_states(form, fit.x)])
            origin, std = Node(own, y, optimum.terms[0]), np.nan
            if not ivanov:
                std = float(np.sqrt(covariance(origin, origin.terms[1].gradient[None], True)[0, 0]))
            follower = Follower(origin, quantity, sign, METHODS[method], goal, run)
            return follower.follow(std, max_points, arms), std, counts

    # Consecutive tasks go to different groups, and the sides alternate so as to balance them.
    tasks = [(i, sign * (-1) ** i) for i in range(len(wanted)) for sign in (-1, 1)]
    settings = {"the fit": problem.digest(fit.x), "the quantities": [q.name for q in wanted]}
    settings |= {"the level": level, "the follower": method, "the tolerance": tolerance}
    settings |= {"the formulation": formulation, "max_points": max_points}
    settings |= {"the radius": fit.radius if isinstance(fit, IvanovFit) else None}
    if checkpoint is not None:
        settings |= {f"{q.name} at the fit": q.map.at(fit.x).value[0] for q in wanted}
    with Run("profile", problem, settings, checkpoint, progress, groups) as run:
        with count() as setup:
            optimum = optimum_of(fit, program)
            distributions = pivots(optimum, problem, wanted)
            arms = None if ivanov or relaxed or search == 0 else Arms.of(fit)
        run.stage("branches", len(tasks))
        # A branch that was kept for the threshold of χ² would be too short for Student's.
        outcomes = run.map(branch, tasks, "Student" if problem.noise_unknowns else None)
        branches, stds, work, *_ = zip(*outcomes, strict=False)
        refit, end_doubts = refit_for_ends(fit, branches, formulation)
        if refit is not None:
            same: dict[str, Any] = {"level": level, "method": method, "formulation": formulation}
            same |= {"tolerance": tolerance, "max_points": max_points, "search": search}
            folder = checkpoint and Path(checkpoint, "finer_steps")
            return run.finish(profile(refit, of, **same, ensemble=ensemble, checkpoint=folder))
        profiles, shift = {}, shift_of(fit)
        truth = TrueProfile(shift)
        moves, slacks, unchecked, unsettled = shift.of([q.map for q in wanted], stds[::2])
        for i, (q, pivot) in enumerate(zip(wanted, distributions, strict=True)):
            lower, upper = branches[2 * i : 2 * i + 2][:: (-1) ** i]
            std = stds[2 * i] * np.sqrt(pivot.inflation)
            curve = (q.name, q.log, std, level, q.bounds, lower, upper)
            move, slack = float(moves[i]), float(slacks[i])
            if q.entry is not None and not problem.space.ones(problem.noise_unknowns)[q.entry]:
                move = without_drift(move, shift, lower, upper)
                if is_few(problem.space):  # Beside a field it also holds the error of the slopes.
                    slack = max(without_drift(abs(slack), shift, b, b) for b in (lower, upper))
            shifted = Profile(*curve, pivot, move, slack)
            profiles[q.name], too_narrow = with_far_ends(shifted, truth, q, verify=not ivanov)
            end_doubts += too_narrow
        counts = Counts(*map(sum, zip(*map(astuple, [setup, *work]), strict=True)))
        starts = groups.everyone.bcast(affordable_starts(problem, counts))
        # The search solves the state equation, and knows nothing of an Ivanov constraint.
        starts, budget = starts * (fit.converged and not relaxed), affordable_work(fit, counts)
        if search is not None:
            starts, budget = STARTS if search is True else int(search), np.inf
        highest = max(threshold(pivot, sign) for pivot in distributions for sign in (-1, 1))
        starts *= not ivanov
        valleys = find_valleys(fit, starts, budget, highest, run)
        if starts:  # The search is that of `find_valleys`, which the fit has kept.
            limits = {"starts": starts, "most": starts, "budget": budget}
            end_doubts += doubts_about_hidden_valleys(shift, fit=fit, **limits)
        rises = np.concatenate([each.rises for each in (*branches, valleys)])
        lowest = np.vstack([each.x for each in (*branches, valleys)])[rises.argmin()]
        is_better = rises.min() < -CLEARLY_LOWER * tolerance
        if is_better:  # Far along a flat branch, the solves may have lost their digits.
            scatter = np.ptp(problem.cost.values(np.array(nudged(problem.space, lowest))))
            is_better = groups.everyone.bcast(not CLEARLY * scatter > -rises.min())
        better = lowest if is_better else None
        doubts = [*fit.doubts, *end_doubts, *shift.doubts]
        doubts += doubts_about(profiles.values(), is_better, -rises.min())
        doubts += unsettled
        doubts += doubts_about_valleys(valleys, wanted, profiles)
        plain = [
            q for q, pivot in zip(wanted, distributions, strict=True) if not pivot.is_noise_level
        ]
        doubts += doubts_about_forks(branches, plain, profiles, least_root**2 / 2)
        if problem.exact is not problem:  # A surrogate must hold out to the ends too.
            doubts += [doubt for branch in branches for doubt in problem.doubts_at(branch.x[-1])]
        notes = [*caveats(fit, shift), *unchecked]
        unique = tuple({(d.kind, d.source): d for d in doubts}.values())
        found = (
            profiles,
            method,
            better,
            notes,
            counts,
            shift,
            valleys.x if len(valleys.x) else None,
        )
        return run.finish(Profiles(problem, *found, doubts=unique, checked=valleys.checked))
