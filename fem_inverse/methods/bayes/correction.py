"""Removing a surrogate's error from a posterior, by a better surrogate or by the full model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError
from fem_inverse.methods.surrogates.chaos import polynomial_chaos
from fem_inverse.optimize.fit import minimize
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array

from .laplace import ranges_around

Attempt = tuple[str, Problem, Problem | None]
"""The name of some chains, the problem that they sample, and the one that makes their proposals."""


def attempts(
    problem: Problem, coarse: Problem | None, guess: Array, ensemble: Ensemble | None
) -> Iterator[Attempt]:
    """The ways to sample a problem, from the cheapest to one that has no surrogate error.

    Each is prepared only when it is asked for, because the one before was not accurate enough.
    """
    yield "chains", problem, coarse
    # Rebuilding fails if the model has no solution somewhere in the new ranges, or the posterior
    # has no Laplace approximation. Delayed acceptance needs neither.
    refined = None
    with suppress(SolveError, ValueError):
        refined = _refined(problem, guess, ensemble)
    if refined:
        yield "chains on a surrogate rebuilt around the posterior", refined, coarse
    exact = problem.exact
    if exact.chooses_steps:  # A rough fit finds where the time steps must be accurate.
        exact = minimize(exact, guess, tolerance=1e-3, progress=False).problem
    yield "chains on the full model", exact, coarse or refined or problem


def _refined(problem: Problem, guess: Array, ensemble: Ensemble | None) -> Problem:
    """The problem with new surrogates around the true mode, for the noise that was found there."""
    exact, models = problem.exact, dict(problem.models)
    fit = minimize(exact, guess, method="gauss_newton", progress=False)
    known = exact.fix(**{name: fit[name] for name in exact.noise_unknowns})
    over = {name: ends for name, ends in ranges_around(fit).items() if name in known.parameters}
    for name, model in problem.models.items():
        if model.exact is not model:
            new = polynomial_chaos(known, over, experiment=name, ensemble=ensemble, progress=False)
            models[name] = replace(new, outside="model, quietly")
    return problem.replace(model=models.get("", models))
