"""Ivanov regularisation: the best fit among the unknowns that are not too large."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.constrained import Node, Program, settle
from fem_inverse.optimize.descent import Descent
from fem_inverse.optimize.fit import ConvergenceWarning, Fit
from fem_inverse.problem.priors.prior import Quadratic
from fem_inverse.problem.problem import Problem
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.counters import Counts, count
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Space


@dataclass(frozen=True, eq=False, repr=False)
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

    def __repr__(self) -> str:
        kind = "pointwise bound" if self.pointwise else "ball of radius"
        state = "active" if self.active else "inactive, so it does not regularise this fit"
        return f"{super().__repr__()}\n  Ivanov  {kind} {self.radius:.6g}: {state}"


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
    centre, blocks = _centre(problem), dict(space.blocks)
    for name in problem.prior:
        part = space.slices[name]
        lower = np.maximum(space.lower[part], centre[part] - radius)
        upper = np.minimum(space.upper[part], centre[part] + radius)
        blocks[name] = replace(blocks[name], lower=lower, upper=upper)
    boxed = Space(space.comm, blocks)
    if space.any(boxed.lower > boxed.upper):
        raise ValueError(f"No value within the bounds is within {radius:g} of the prior's mean.")
    return Program(problem.replace(prior={}), boxed, cost, tolerance)


def _fit(
    problem: Problem, radius: float, pointwise: bool, x: Array, factor: float, options: Any
) -> IvanovFit:
    tolerance, max_iterations = options
    program, centre = constraint(problem, radius, pointwise, tolerance), _centre(problem)
    space, constrained = program.space, problem.space.join(dict.fromkeys(problem.prior, 1.0))
    size = np.sqrt(2 * problem.penalty.at(x).value[0])
    if not pointwise and size > radius:
        x = x - constrained * (1 - radius / size) * (x - centre)
    node, move, failure, history, _ = settle(
        Node(program, program.pack(space.clip(x), factor)), max_iterations=max_iterations
    )
    slope = -move.weight * radius
    if pointwise:
        at_radius = np.isclose(np.abs(node.x + move.step - centre), radius, rtol=1e-9, atol=0)
        slope = -space.pair(np.abs(move.pressure), constrained * at_radius)
    reason = failure or f"the cost is least to within {tolerance:.0e}"
    fit = Fit.of(problem, Descent(problem.at(node.x), not failure, reason, history), Counts())
    plain: dict[str, Any] = {field.name: getattr(fit, field.name) for field in fields(fit)}
    plain |= {"cost": node.value, "factor": float(move.weight), "slope": float(slope)}
    active = bool(-slope * radius > tolerance)
    return IvanovFit(**plain, radius=float(radius), pointwise=pointwise, active=active)


def _first_radius(problem: Problem, x: Array, pointwise: bool) -> float:
    """The length of a steepest-descent step, which is shorter than any good fit's."""
    space, point = problem.space, problem.replace(prior={}).at(x)
    constrained = space.join(dict.fromkeys(problem.prior, 1.0))
    step = constrained * problem.preconditioner(x, {})(point.gradient)
    fall, curvature = space.pair(np.array([point.gradient, point.gauss_newton(step)]), step)
    if not curvature > 0:
        return 1.0
    return (space.norm(step) if pointwise else np.sqrt(fall)) * fall / curvature


def _discrepancy(solve: Any, radius: float, target: float, tolerance: float) -> IvanovFit:
    """Newton's method for `χ = √target` in the radius, kept within a bracket."""
    low, high, first = 0.0, np.inf, radius
    for _ in range(60):
        fit = solve(radius)
        if not fit.converged:
            return fit
        if abs(fit.chi2 - target) <= max(1e-3 * target, 4 * tolerance):
            return replace(fit, reason=f"χ² meets the discrepancy target {target:.6g}")
        low, high = (radius, high) if fit.chi2 > target else (low, radius)
        if fit.chi2 > target and not fit.active:
            cause = "no radius fits that well. Is the noise larger than stated?"
            break
        if high < 1e-3 * first:
            cause = "the prior's mean already fits better. Is the noise smaller than stated?"
            break
        chi = np.sqrt(fit.chi2)
        radius -= (chi - np.sqrt(target)) * chi / min(fit.slope, -1e-300)
        if not low < radius < min(high, 4 * fit.radius):
            radius = 4 * low if high == np.inf else (low + high) / 2 if low else high / 10
    else:
        cause = "χ² jumps with the radius, as it can where there are several optima."
    return replace(fit, converged=False, reason=f"χ² = {target:.6g} is not reached: {cause}")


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
    checkpoint: str | Path | None = None,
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
        checkpoint: A folder in which the discrepancy principle keeps its finished fits.
    """
    if not problem.prior or not all(isinstance(p, Quadratic) for p in problem.prior.values()):
        raise ValueError(
            "Ivanov regularisation takes its norm from quadratic priors. Give one, such as "
            'prior={"m": L2(M, 1.0)}.'
        )
    for name, value in {"radius": radius, "safety": safety, "tolerance": tolerance}.items():
        if value is not None and not 0 < value < np.inf:
            raise ValueError(f"{name} must be a positive number, not {value}.")
    noise, x = problem.noise.values(), problem.vector(start)
    if radius is None and (not noise or any(n.unknown for n in noise)):
        raise ValueError("The discrepancy principle needs known noise. Give sigma, or a radius.")
    settings = {"pointwise": pointwise, "tolerance": tolerance, "start": problem.digest(x)}
    fits: list[IvanovFit] = []
    with (
        Checkpoint(checkpoint, problem, "ivanov", settings | {"safety": safety}) as saved,
        count() as counts,
        progress_bar(problem.everyone, "Ivanov fits", progress) as bar,
    ):

        def solve(radius: float) -> IvanovFit:
            key, near = f"radius {radius:.9e}", (fits[-1].x, fits[-1].factor) if fits else (x, 0.0)
            if (fit := saved.load(key)) is None:
                fit = _fit(problem, radius, pointwise, *near, (tolerance, max_iterations))
                if fit.converged:
                    saved.save(key, fit, force=True)
            fits.append(fit)
            bar.update()
            return fit

        if radius is None:
            target = safety**2 * sum(n.count for n in noise)
            fit = _discrepancy(solve, _first_radius(problem, x, pointwise), target, tolerance)
        else:
            fit = solve(radius)
    if not fit.converged:
        warnings.warn(f"The Ivanov fit did not converge: {fit.reason}", ConvergenceWarning, 2)
    return replace(fit, counts=counts, chosen=radius is None)
