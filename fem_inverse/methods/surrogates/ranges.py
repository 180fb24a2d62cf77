"""The distributions that a surrogate is built on, and the points at which it is tested."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.methods.bayes.laplace import laplace
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.priors.distributions import Distribution
from fem_inverse.problem.priors.prior import Normal, Penalty
from fem_inverse.problem.unknowns import Parameter
from fem_inverse.spaces import Array, Seed

from .polynomials import TAIL


def ranges_around(fit: Fit, deviations: float = 8.0) -> dict[str, tuple[Any, Any]]:
    """Ranges for a surrogate that hold the posterior, as far as it is near to normal. Collective.

    They reach so many standard deviations of the Laplace approximation to each side of a fit, in
    the logarithm where `log=True`, and keep within the bounds.
    """
    if not 0 < deviations < np.inf:
        raise ValueError(f"deviations must be a positive number, not {deviations}.")
    problem = fit.problem
    reach = deviations * np.sqrt(laplace(fit).variance())
    lower, upper = (problem.unpack(problem.space.clip(fit.x + s * reach)) for s in (-1, 1))
    return {name: (lower[name], upper[name]) for name in problem.parameters}


def distributions(
    parameters: Mapping[str, Parameter], priors: Mapping[str, Penalty], over: Mapping[str, Any]
) -> list[Any]:
    """One SciPy distribution for each entry of the unknowns, on their natural scale."""
    found = []
    for name, parameter in parameters.items():
        if parameter.block.distributed is not None:
            raise ValueError(
                f"A polynomial surrogate cannot vary the field {name!r}. Fix it, or describe it by "
                "a few scalars, such as Karhunen-Loève coefficients."
            )
        given = over[name] if name in over else _default(name, parameter, priors.get(name))
        found += _entries(name, parameter, given)
    if not found:
        raise ValueError("The model has no unknowns, so there is nothing for a surrogate to vary.")
    return found


def _default(name: str, parameter: Parameter, prior: Penalty | None) -> Any:
    """The bounds if they are finite, else the prior."""
    from scipy import stats

    block = parameter.block
    if np.isfinite(block.upper - block.lower).all():
        return parameter.limits
    if isinstance(prior, Normal):
        pairs = np.broadcast(prior.mean, prior.std, parameter.initial)
        if parameter.log:
            return [stats.lognorm(std, scale=np.exp(mean)) for mean, std, _ in pairs]  # type: ignore[call-overload]
        return [stats.norm(mean, std) for mean, std, _ in pairs]
    if isinstance(prior, Distribution):
        return prior.distribution
    raise ValueError(
        f"The surrogate needs a range for {name!r}, which has neither two bounds nor a prior "
        f"distribution. Give over={{{name!r}: (lower, upper)}}, or a SciPy distribution."
    )


def _entries(name: str, parameter: Parameter, given: Any) -> list[Any]:
    from scipy import stats

    if hasattr(given, "dist"):  # its own parameters may be arrays, with one entry for each
        shapes = [parameter.flatten(value) for value in given.args]
        named = {key: parameter.flatten(value) for key, value in given.kwds.items()}
        return [
            given.dist(*(s[i] for s in shapes), **{key: v[i] for key, v in named.items()})
            for i in range(parameter.block.size)
        ]
    listed = isinstance(given, list | tuple | np.ndarray)
    if listed and len(given) == parameter.block.size and all(hasattr(g, "dist") for g in given):
        return list(given)
    if not listed or len(given) != 2 or any(g is None or hasattr(g, "dist") for g in given):
        raise TypeError(
            f"over= gives {given!r} for {name!r}. Give (lower, upper), a SciPy distribution, "
            "or a list with one for each entry."
        )
    lower, upper = map(parameter.flatten, given)
    if not (((0 if parameter.log else -np.inf) < lower) & (lower < upper) & (upper < np.inf)).all():
        raise ValueError(
            f"The range of {name!r} must be finite, with lower < upper, and positive if log=True."
        )
    pairs = zip(lower, upper, strict=True)
    return [stats.loguniform(a, b) if parameter.log else stats.uniform(a, b - a) for a, b in pairs]


class Trials(NamedTuple):
    """Points for a test. Those of weight zero lie near the edge of the region."""

    points: Array
    weights: Array


def trials(variables: list[Any], count: int, seed: Seed) -> Trials:
    """A weighted Latin hypercube sample, and the far tails along each axis."""
    from scipy.stats import norm, qmc

    dimension = len(variables)
    shares = qmc.LatinHypercube(dimension, rng=np.random.default_rng(seed)).random(count)
    # Most of the error of an unbounded variable lies in its tails, which plain draws would miss.
    unbounded = np.array([np.isinf(v.support()).any() for v in variables])
    spread = 1 + unbounded / np.sqrt(max(1, unbounded.sum()))
    z = spread * norm.ppf(shares)
    weights = np.exp(np.square(z) @ (spread**-2 - 1) / 2)
    shares = np.clip(norm.cdf(z), TAIL, 1 - TAIL)
    drawn = np.column_stack([v.ppf(s) for v, s in zip(variables, shares.T, strict=True)])
    middle, axes = [v.median() for v in variables], np.eye(dimension, dtype=bool)
    ends = [np.where(axes, [v.ppf(q) for v in variables], middle) for q in (TAIL, 1 - TAIL)]
    return Trials(np.vstack([drawn, *ends]), np.pad(weights / weights.sum(), (0, 2 * dimension)))
