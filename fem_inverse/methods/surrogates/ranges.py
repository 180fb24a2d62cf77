"""The distributions that a surrogate is built on, and the points at which it is tested."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Parameter, check_names
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array, Seed

from .polynomials import TAIL


def distributions(problem: Problem, names: Iterable[str], over: Mapping[str, Any]) -> list[Any]:
    """One SciPy distribution for each entry of the unknowns, on their natural scale.

    It is that of `over`, or else uniform between two finite bounds, or else the prior.
    """
    if not isinstance(over, Mapping):
        raise TypeError('Give ranges by name, as in over={"k": (0.5, 2.0)}.')
    check_names(over, problem.parameters)
    found = []
    for name, law in ((name, problem.distribution(name)) for name in names):
        if not law.space.replicated:
            raise ValueError(
                f"A polynomial surrogate cannot vary the field {name!r}. Fix it, or describe it by "
                "a few scalars, such as Karhunen-Loève coefficients."
            )
        bounded = np.isfinite(law.space.upper - law.space.lower).all()
        if name not in over and not bounded and (law.prior is None or law.marginal is None):
            raise ValueError(
                f"The surrogate needs a range for {name!r}, which has neither two bounds nor a "
                f"prior distribution. Give over={{{name!r}: (lower, upper)}}, or a distribution."
            )
        given = over.get(name, law.parameter.limits if bounded else law.marginal)
        found += _entries(name, law.parameter, given)
    if not found:
        raise ValueError("The model has no unknowns, so there is nothing for a surrogate to vary.")
    return found


def _entries(name: str, parameter: Parameter, given: Any) -> list[Any]:
    if hasattr(given, "dist"):  # its own parameters may be arrays, with one entry for each
        shapes = [parameter.flatten(np.squeeze(value)) for value in given.args]
        named = {key: parameter.flatten(np.squeeze(value)) for key, value in given.kwds.items()}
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
    pairs, stats = zip(lower, upper, strict=True), scipy.stats
    return [stats.loguniform(a, b) if parameter.log else stats.uniform(a, b - a) for a, b in pairs]


@stored("Trials")
class ValidationPoints(NamedTuple):
    """Where a surrogate is tested. The points of weight zero lie near the edge of its region."""

    points: Array
    weights: Array


def trials(variables: list[Any], count: int, seed: Seed) -> ValidationPoints:
    """A weighted Latin hypercube sample, and the far tails along each axis."""
    dimension, rng = len(variables), np.random.default_rng(seed)
    shares = scipy.stats.qmc.LatinHypercube(dimension, rng=rng).random(count)
    # Most of the error of an unbounded variable lies in its tails, which plain draws would miss.
    unbounded = np.array([np.isinf(v.support()).any() for v in variables])
    spread = 1 + unbounded / np.sqrt(max(1, unbounded.sum()))
    z = spread * scipy.special.ndtri(shares)
    weights = np.exp(np.square(z) @ (spread**-2 - 1) / 2)
    shares = np.clip(scipy.special.ndtr(z), TAIL, 1 - TAIL)
    drawn = np.column_stack([v.ppf(s) for v, s in zip(variables, shares.T, strict=True)])
    middle, axes = [v.median() for v in variables], np.eye(dimension, dtype=bool)
    ends = [np.where(axes, [v.ppf(q) for v in variables], middle) for q in (TAIL, 1 - TAIL)]
    weights = np.pad(weights / weights.sum(), (0, 2 * dimension))
    return ValidationPoints(np.vstack([drawn, *ends]), weights)
