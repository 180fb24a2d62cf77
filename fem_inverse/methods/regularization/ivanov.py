"""Ivanov regularisation: the best fit among the unknowns that are not too large."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained.program import Node, Program
from fem_inverse.optimize.constrained.search import settle
from fem_inverse.optimize.descent import Descent
from fem_inverse.optimize.fit import Fit
from fem_inverse.optimize.scaling import NOISE
from fem_inverse.optimize.time_grids import with_checked_steps
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.arguments import check_positive
from fem_inverse.runtime.counters import Counts
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array

DISCREPANCY_ACCURACY = 1e-3
"""The relative error that is allowed in χ². The noise makes χ² itself scatter by far more."""
SMALLEST_RADIUS = 1e-3
"""Below this part of the first step's length, a ball holds little but the prior's mean."""


@record("IvanovFit")
class IvanovFit(Fit):
    """The result of `ivanov`. Its `cost` is the negative log-likelihood alone.

    Attributes:
        radius: That of the constraint, as given or as chosen.
        pointwise: Whether it bounds each entry, and not the norm.
        factor: What must multiply the priors for Tikhonov regularisation to have the same optimum.
            It is zero for pointwise bounds.
        slope: The derivative of the least cost with respect to the radius.
        active: Whether the constraint binds.
        chosen: Whether the discrepancy principle chose the radius.
    """

    radius: float
    pointwise: bool
    factor: float
    slope: float
    active: bool
    chosen: bool = False

    def lines(self) -> list[str]:
        kind = "pointwise bound" if self.pointwise else "ball of radius"
        state = "active" if self.active else "inactive, so it does not regularise this fit"
        return [*super().lines(), f"Ivanov  {kind} {self.radius:.6g}: {state}"]

    def program(self, tolerance: float, all_at_once: bool = False) -> Program:
        return constraint(self.problem, self.radius, self.pointwise, tolerance, all_at_once)

    def node(self, program: Program) -> Node:
        return Node(program, program.pack(self.x, self.factor))


def _centre(problem: Problem) -> Array:
    priors: Any = problem.prior
    return problem.space.join({name: prior.mean for name, prior in priors.items()})


def constraint(
    problem: Problem, radius: float, pointwise: bool, tolerance: float, all_at_once: bool = False
) -> Program:
    """The likelihood under an Ivanov constraint. Collective."""
    space, cost = problem.space, AllAtOnce(problem.likelihood, problem.everyone, all_at_once)
    if not pointwise:
        return Program(problem, space, cost, tolerance, radius**2 / 2, 0.2 * tolerance / radius**2)
    centre, reach = _centre(problem), np.where(space.ones(problem.prior), radius, np.inf)
    lower, upper = np.maximum(space.lower, centre - reach), np.minimum(space.upper, centre + reach)
    boxed = space.with_bounds(lower, upper)
    if space.any(boxed.lower > boxed.upper):
        raise ValueError(f"No value within the bounds is within {radius:g} of the prior's mean.")
    return Program(problem.replace(prior={}), boxed, cost, tolerance)


def _fit(
    problem: Problem, radius: float, pointwise: bool, near: tuple, tolerance: float, settled: Any
) -> IvanovFit:
    """The fit at one radius.

    Args:
        near: The unknowns to start from, and a guess of the ball's multiplier.
        settled: `settle` with its options.
    """
    x, factor = near
    program, centre = constraint(problem, radius, pointwise, tolerance), _centre(problem)
    space, constrained = program.space, problem.space.ones(problem.prior)
    size = np.sqrt(2 * problem.penalty.at(x).value[0])
    if not pointwise and size > radius:
        x = x - constrained * (1 - radius / size) * (x - centre)
    node, move, failure, history, _ = settled(Node(program, program.pack(space.clip(x), factor)))
    slope = -move.weight * radius
    if pointwise:
        at_radius = np.isclose(np.abs(node.x + move.step - centre), radius, rtol=NOISE, atol=0)
        slope = -space.pair(np.abs(move.bound_multipliers), constrained * at_radius)
    doubts = (Doubt("stalled", failure),) if failure else ()
    checked = f"the cost is least to within {tolerance:.0e}"
    found = {"cost": node.value, "factor": float(move.weight), "slope": float(slope)}
    found |= {"radius": float(radius), "pointwise": pointwise}
    found["active"] = bool(-slope * radius > tolerance)
    descent = Descent(problem.at(node.x), history, doubts, checked)
    return IvanovFit.of(problem, descent, Counts(), **found)


def _first_radius(problem: Problem, x: Array, pointwise: bool) -> float:
    """The length of a steepest-descent step, which is shorter than any good fit's."""
    space, point = problem.space, problem.replace(prior={}).at(x)
    constrained = space.ones(problem.prior)
    step = constrained * problem.preconditioner(x, {})(point.gradient)
    fall, curvature = space.pair(np.array([point.gradient, point.gauss_newton(step)]), step)
    if not curvature > 0:
        return 1.0
    return (space.norm(step) if pointwise else np.sqrt(fall)) * fall / curvature


def _discrepancy(
    solve: Callable[[float], IvanovFit], radius: float, target: float, tolerance: float
) -> IvanovFit:
    """Newton's method for `χ = √target` in the radius, kept within a bracket."""
    low, high, first = 0.0, np.inf, radius
    for _ in range(60):
        fit = solve(radius)
        if not fit.converged:
            return fit
        if abs(fit.chi2 - target) <= max(DISCREPANCY_ACCURACY * target, 4 * tolerance):
            return replace(fit, checked=f"χ² meets the discrepancy target {target:.6g}")
        low, high = (radius, high) if fit.chi2 > target else (low, radius)
        if fit.chi2 > target and not fit.active:
            cause = "no radius fits that well. Is the noise larger than stated?"
            break
        if high < SMALLEST_RADIUS * first:
            cause = "the prior's mean already fits better. Is the noise smaller than stated?"
            break
        chi = np.sqrt(fit.chi2)
        radius -= (chi - np.sqrt(target)) * chi / min(fit.slope, -1e-300)
        if not low < radius < min(high, 4 * fit.radius):
            radius = 4 * low if high == np.inf else (low + high) / 2 if low else high / 10
    else:
        cause = "χ² jumps with the radius, as it can where there are several optima."
    doubt = Doubt("discrepancy", f"χ² = {target:.6g} is not reached: {cause}")
    return replace(fit, doubts=(doubt,))


@with_checked_steps
def ivanov(
    problem: Problem,
    radius: float | None = None,
    start: Mapping[str, Any] | Array | None = None,
    *,
    pointwise: bool = False,
    safety: float = 1.0,
    tolerance: float = 1e-3,
    max_iterations: int = 200,
    progress: bool = True,
    checkpoint: Folder = None,
) -> IvanovFit:
    """Maximise the likelihood, with the priors as a constraint and not as a cost. Collective.

    The constraint is `‖x - mean‖ ≤ radius` in the priors' norm, `√(2 penalty)`. For `L2(M, 1)`
    that is the L² norm. `profile` keeps to the constraint of the result.

    Args:
        radius: By default the discrepancy principle chooses it, so that `χ² = safety² n` for `n`
            readings.
        pointwise: Bound `|x - mean|` at each entry of the unknowns that have a prior instead. The
            priors then give nothing but their means.
        tolerance: The error that is allowed in the least cost, which is `χ²/2`.
        checkpoint: A folder to keep the progress in. The same call then resumes from it.
    """
    if not problem.prior or not all(p.quadratic for p in problem.prior.values()):
        raise ValueError(
            "Ivanov regularisation takes its norm from quadratic priors. Give one, such as "
            'prior={"m": L2(M, 1.0)}.'
        )
    check_positive(radius=radius, safety=safety, tolerance=tolerance)
    noise, x = problem.noise.values(), problem.vector(start)
    if radius is None and (not noise or problem.noise_unknowns):
        raise ValueError("The discrepancy principle needs known noise. Give sigma, or a radius.")
    settings = {"pointwise": pointwise, "tolerance": tolerance, "start": problem.digest(x)}
    settings["safety"] = safety
    fits: list[IvanovFit] = []
    with Run("ivanov", problem, settings, checkpoint, progress) as run:

        def solve(radius: float) -> IvanovFit:
            key, near = f"radius {radius:.9e}", (fits[-1].x, fits[-1].factor) if fits else (x, 0.0)
            if (fit := run.load(key)) is None:
                settled = partial(settle, max_iterations=max_iterations, run=run, key=f"to {key}")
                fit = _fit(problem, radius, pointwise, near, tolerance, settled)
                if fit.converged:
                    run.save(key, fit, force=True)
            fits.append(fit)
            return fit

        if radius is None:
            target = safety**2 * sum(n.count for n in noise)
            fit = _discrepancy(solve, _first_radius(problem, x, pointwise), target, tolerance)
        else:
            fit = solve(radius)
        return run.finish(replace(fit, counts=run.counts, chosen=radius is None))
