"""Fits from many starts, to find the least of several minima."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.problem.problem import Problem
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Seed

from .fit import ConvergenceWarning, Fit, minimize


@dataclass(frozen=True, eq=False, repr=False)
class Multistart:
    """The result of `multistart`.

    Attributes:
        fits: By rising cost, those that converged first.
        failures: Why the model could not be solved at some starts, by their number.
    """

    fits: list[Fit]
    failures: dict[int, str]

    @property
    def best(self) -> Fit:
        return self.fits[0]

    def __repr__(self) -> str:
        costs = [fit.cost for fit in self.fits if fit.converged]
        agreeing = np.isclose(costs, self.best.cost, rtol=1e-6, atol=1e-9).sum()
        starts = len(self.fits) + len(self.failures)
        head = f"{starts} starts: {len(costs)} converged, {agreeing} of them"
        head += f" to the least cost; {len(self.failures)} could not be solved."
        lower = [fit.cost for fit in self.fits if fit.cost < self.best.cost - 1e-6 * abs(fit.cost)]
        head += (
            f" A fit that did not converge reached the lower cost {min(lower):.10g}."
            if lower
            else ""
        )
        return f"{head}\n{self.best}"


def _draw(problem: Problem, count: int, seed: Seed) -> Array:
    """The declared start, then a Latin hypercube between finite bounds, or normal around it."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    space, rng, x = problem.space, np.random.default_rng(seed), problem.initial
    noise = np.sqrt(space.weights) * space.normal(rng, count)
    smooth = problem.preconditioner(x, {})(noise)
    starts = np.tile(x, (count, 1))
    for name, block in space.blocks.items():
        part = space.slices[name]
        if block.distributed is None:
            unit = qmc.LatinHypercube(block.size, rng=rng).random(count)
            lower, span = space.lower[part], space.upper[part] - space.lower[part]
            with np.errstate(invalid="ignore"):
                spread = x[part] + ndtri(unit) / np.sqrt(block.weights)
                starts[:, part] = np.where(np.isfinite(span), lower + unit * span, spread)
        else:
            size = space.norm(space.join({name: x[part]})) or 1.0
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
    checkpoint: str | Path | None = None,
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

    def run(x: Array) -> Fit | str:
        try:
            fit = minimize(problem, x, progress=False, **options)
        except SolveError as error:
            return str(error)
        finally:
            bar.update(ensemble.groups)
        return replace(fit, problem=None)  # type: ignore[arg-type]  # it must travel as plain data

    settings = {"the starts": problem.digest(np.array(vectors))}
    settings |= {name: value for name, value in options.items() if name != "callback"}
    with (
        Checkpoint(checkpoint, problem, "multistart", settings) as saved,
        progress_bar(ensemble.everyone, "starts", progress, len(vectors)) as bar,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", ConvergenceWarning)
        outcomes = saved.map(ensemble, run, vectors)
    fits = [replace(fit, problem=problem) for fit in outcomes if isinstance(fit, Fit)]
    failures = {i: outcome for i, outcome in enumerate(outcomes) if isinstance(outcome, str)}
    if not fits:
        raise SolveError(f"The model could not be solved at any start. At the first: {failures[0]}")
    fits.sort(key=lambda fit: (not fit.converged, fit.cost))
    if not fits[0].converged:
        warnings.warn(f"No start converged. The best: {fits[0].reason}", ConvergenceWarning, 2)
    return Multistart(fits, failures)
