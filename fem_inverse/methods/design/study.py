"""What `design` and `data_worth` share: their arguments, and the points that they linearise at."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.maps import Map
from fem_inverse.methods.bayes.laplace import Laplace, laplace
from fem_inverse.methods.bayes.posterior import Posterior
from fem_inverse.methods.profiles.ellipsoid import quadratic_region
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.objective import is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Seed

from .candidates import Candidates, ModelOrName, candidate_blocks, own_blocks
from .goals import Wanted, goals_of
from .priors import SortedPriors
from .reduction import MOST_EXACT, Reduction

SAMPLES = 8
"""The default number of points to average over. Designs settle long before their criteria do."""
LINEAR = 1e-7
"""A map is linear if its slopes at two samples agree to this share, as iterative solves allow."""
RESOLVED = 5
"""Many candidates are resolved as finely as if so many of them were present readings. What a
typical one loses is then 2% of its noise's variance, however many are chosen."""

Source = Problem | Fit | Laplace | Posterior
Samples = int | Sequence[Mapping[str, ArrayLike] | Array] | Array | None


class Study:
    """The candidates, the goals and the points of one call. Collective.

    The arguments are those of `design`.

    Attributes:
        present: The readings that have been taken: the problem's own, unless those are on offer.
        blocks, tables: The readings on offer, and a table of the candidates of each kind.
        share: The weight of the readings on offer, for `Reduction.resolve`.
        points: Where the model is linearised, as rows.
        at: Gives the `Reduction` at the point of this number. Only the latest is kept.
    """

    def __init__(
        self,
        source: Source,
        kinds: Mapping[str, Candidates],
        of: Wanted,
        model: ModelOrName,
        samples: Samples,
        seed: Seed,
    ) -> None:
        problem = problem_of(source)
        if problem.observations.keys() - problem.data.keys():
            raise ValueError("A design is for readings and priors, and this problem has a cost=.")
        if isinstance(source, Problem):
            x, self.doubts = problem.initial, tuple[Doubt, ...]()
            problem = problem.refined(x)
        else:
            x = source.samples[0] if isinstance(source, Posterior) else source.x
            self.doubts = source.doubts or _doubts_about_curvature(source)
        self.problem = problem = problem.exact
        self.goals = goals_of(problem, x, of, model)
        self.blocks, self.tables = candidate_blocks(problem, x, kinds)
        is_offered = any(offer.where is None for offer in kinds.values())
        self.present = [] if is_offered else own_blocks(problem)
        self.share = RESOLVED / max(RESOLVED, sum(map(len, self.tables)))
        self.points = self._points(source, x, samples, seed)
        readings = sum(b.readings.codomain.dimension for b in (*self.blocks, *self.present))
        self.prior = prior = SortedPriors(problem, min(readings, MOST_EXACT))
        self.at = lru_cache(1)(lambda i: Reduction(prior, self.points[i], self.goals, self.present))

    def _points(self, source: Source, x: Array, samples: Samples, seed: Seed) -> Array:
        if samples is not None and not isinstance(samples, int | np.integer):
            if np.isscalar(samples) or isinstance(samples, Mapping) or not len(samples):
                raise ValueError("samples must be a whole number, or a list of values of unknowns.")
            return np.array([self.problem.vector(each) for each in samples])
        count = (0 if isinstance(source, Fit) else SAMPLES) if samples is None else int(samples)
        if count < 0:
            raise ValueError(f"samples must be zero or more, not {samples}.")
        if count == 0:
            return x[None]
        if isinstance(source, Posterior):
            points = source.states(count)
        elif isinstance(source, Problem):
            points = _from_prior(self.problem, count, seed)
        else:
            gaussian = source if isinstance(source, Laplace) else laplace(source)
            points = self.problem.space.clip(gaussian.sample(count, seed))
        return x[None] if count > 1 and self._is_linear(*points[:2]) else points

    def _is_linear(self, one: Array, other: Array) -> bool:
        """Whether all slopes along the line between two points are the same at both."""
        forecasts = dict.fromkeys(g.source for g in self.goals if isinstance(g.source, Map))
        maps = [(b.whitened, b.readings.codomain) for b in (*self.blocks, *self.present)]
        for at, space in [*maps, *((f.at, f.codomain) for f in forecasts)]:
            first, second = (at(x).tangent(other - one) for x in (one, other))
            change, size = (space.pair(rows, rows) for rows in (second - first, first))
            if self.problem.everyone.bcast(change > LINEAR**2 * size):
                return False
        return True


def problem_of(source: Source) -> Problem:
    if not isinstance(source, Source):
        given = type(source).__name__
        raise TypeError(f"Give a Problem, a fit, or the result of laplace or sample, not {given}.")
    return source if isinstance(source, Problem) else source.problem


def _from_prior(problem: Problem, count: int, seed: Seed) -> Array:
    """Samples of the priors, cut off at the bounds. What has no samples stays at its start."""
    rng, points = np.random.default_rng(seed), np.repeat(problem.initial[None], count, axis=0)
    for name, part in problem.space.slices.items():
        law = problem.distribution(name)
        if law.gaussian is not None:
            points[:, part] = law.gaussian.mean + law.gaussian.correlate(
                law.space.normal(rng, count)
            )
        elif law.marginal is not None:
            points[:, part] = law.sample(rng, count)
    return problem.space.clip(points)


def _doubts_about_curvature(source: Source) -> tuple[Doubt, ...]:
    """Why the variances at a fit of a few scalars may come from the mesh, or ignore a bound."""
    if type(source) is Fit and is_few(source.problem.space):
        with suppress(ValueError):  # A matrix that is not positive is refused later.
            doubts = quadratic_region(source, None, 0.95, fisher=True)[0].doubts
            return tuple(doubt for doubt in doubts if doubt.kind in ("bounds", "discretization"))
    return ()
