"""Fits from many starts, to find the least of several minima."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import scipy
from mpi4py import MPI

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.problem.problem import Problem
from fem_inverse.results.plot import Panel
from fem_inverse.results.result import Result, data_frame
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Seed

from .fit import Fit, minimize
from .scaling import digits_scale, typical_metric

SAME_COST = 1e-6
"""Fits agree if their costs do to this relative accuracy, which is well above their tolerance."""


@record("Multistart", lambda old: old | {"doubts": old["fits"][0].doubts})
class Multistart(Result):
    """The result of `multistart`. Its doubts are those of the best fit.

    Attributes:
        fits: By rising cost, those that converged first.
        failures: Why the model could not be solved at some starts, by their number.
    """

    fits: list[Fit]
    failures: dict[int, str]

    @property
    def best(self) -> Fit:
        return self.fits[0]

    @property
    def everyone(self) -> MPI.Comm:
        return self.best.everyone

    def lines(self) -> list[str]:
        costs, best = [fit.cost for fit in self.fits if fit.converged], self.best.cost
        agreeing = np.isclose(costs, best, rtol=SAME_COST, atol=SAME_COST**1.5).sum()
        head = f"{len(self.fits) + len(self.failures)} starts: {len(costs)} converged, {agreeing} "
        lines = [f"{head}of them to the least cost; {len(self.failures)} could not be solved"]
        if (least := min(fit.cost for fit in self.fits)) < best - SAME_COST * abs(least):
            lines.append(f"A fit that did not converge reached the lower cost {least:.10g}.")
        return lines + self.best.lines()[1:]

    def to_frame(self) -> Any:
        """A row for each fit, with its cost, its verdict and its scalars."""
        row = lambda fit: {"cost": fit.cost, "converged": fit.converged, **fit.to_frame().estimate}
        return data_frame(map(row, self.fits))

    def panels(self) -> list[Panel]:
        return self.best.panels()


def _draw(problem: Problem, count: int, seed: Seed) -> Array:
    """The declared start, then a Latin hypercube between finite bounds, or normal around it."""
    space, rng, x = problem.space, np.random.default_rng(seed), problem.initial
    noise = np.sqrt(space.weights) * space.normal(rng, count)
    smooth = problem.preconditioner(x, {})(noise)
    weights = space.weights
    with suppress(SolveError):  # The other starts may still be solved if the declared one is not.
        point = problem.at(x)
        diagonal = space.join(problem.scalar_curvatures(point))
        weights = typical_metric(problem, point, diagonal, digits_scale(problem, point.value))
    starts = np.repeat(x[None], count, axis=0)
    for name, block in space.blocks.items():
        part = space.slices[name]
        if block.distributed is None:
            unit = scipy.stats.qmc.LatinHypercube(block.size, rng=rng).random(count)
            lower, span = space.lower[part], space.upper[part] - space.lower[part]
            with np.errstate(invalid="ignore"):
                spread = x[part] + scipy.special.ndtri(unit) / np.sqrt(weights[part])
                starts[:, part] = np.where(np.isfinite(span), lower + unit * span, spread)
        else:
            own = space.ones([name])
            size = space.norm(own * x) or space.pair(own, weights) ** -0.5
            for start, change in zip(starts, smooth[:, part], strict=True):
                start[part] += 0.5 * size * change / space.norm(space.join({name: change}))
    starts[0] = x
    return space.clip(starts)


def multistart(
    problem: Problem,
    starts: int | Sequence[Mapping[str, Any] | Array] = 8,
    *,
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    progress: bool = True,
    checkpoint: Folder = None,
    **options: Any,
) -> Multistart:
    """Fit from several starts. Collective.

    Args:
        starts: The starts, or how many to draw from `seed`.
        ensemble: Shares the starts out between its groups; the result is the same.
        checkpoint: A folder in which finished starts are kept, for the same call to resume from.
        **options: Passed to `minimize`.
    """
    starts = int(starts) if isinstance(starts, np.integer) else starts
    if not (starts if isinstance(starts, int) else len(starts)) > 0:
        raise ValueError("Give at least one start.")
    ensemble = problem.tasks(ensemble)
    drawn = _draw(problem, starts, seed) if isinstance(starts, int) else map(problem.vector, starts)
    vectors = list(drawn)

    def fit_from(x: Array) -> Fit | str:
        try:
            fit = minimize(problem, x, progress=False, **options)
        except SolveError as error:
            return str(error)
        return replace(fit, problem=None)  # type: ignore[arg-type]  # it must travel as plain data

    def again(first: Fit | str) -> Fit | str:
        if isinstance(first, str) or not first.converged:
            return first
        if isinstance(fit := fit_from(first.x), str):
            return fit
        return replace(fit, history=first.history[:-1] + fit.history)

    settings = {"the starts": problem.digest(np.array(vectors))}
    settings |= {name: value for name, value in options.items() if name != "callback"}
    with Run("multistart", problem, settings, checkpoint, progress, ensemble, len(vectors)) as run:
        outcomes = run.map(fit_from, vectors)
        ends = [fit.x for fit in outcomes if isinstance(fit, Fit) and fit.converged]
        if problem.chooses_steps and ends:
            # Each fit has had time steps of its own. Their costs are compared on common ones.
            problem = reduce(Problem.refined, ends, problem.refined(ends[0], "rough"))
            outcomes = run.map(again, outcomes)
    fits = [replace(fit, problem=problem) for fit in outcomes if isinstance(fit, Fit)]
    failures = {i: outcome for i, outcome in enumerate(outcomes) if isinstance(outcome, str)}
    if not fits:
        raise SolveError(f"The model could not be solved at any start. At the first: {failures[0]}")
    fits.sort(key=lambda fit: (not fit.converged, fit.cost))
    return run.finish(Multistart(fits, failures, doubts=fits[0].doubts))
