"""Criteria on a cheap stand-in for the cost: their optima, and where one more run tells most."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from fem_inverse.spaces import Array

from . import criteria
from .chaos import Chaos
from .conditions import EXCHANGES, Conditions, extremes, unit_design
from .criteria import Criterion, expected_improvement
from .kriging import Kriging


def pairs(controls: Array, scenarios: Array) -> Array:
    """Points from controls and scenarios, whose leading axes broadcast."""
    shape = np.broadcast_shapes(controls.shape[:-1], scenarios.shape[:-1])
    parts = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in (controls, scenarios)]
    return np.concatenate(parts, axis=-1)


class Landscape:
    """A surrogate with the scenarios of one criterion. Nothing communicates.

    Args:
        count: The number of scenarios.
        precision: That of the searches, as a share of the controls' ranges.
    """

    def __init__(
        self,
        conditions: Conditions,
        surrogate: Kriging | Chaos,
        criterion: Criterion,
        count: int,
        precision: float,
        seed: int | list[int],
    ) -> None:
        self.surrogate, self.criterion, self.precision = surrogate, criterion, precision
        self.space, self.rng = conditions.nominal.space, np.random.default_rng(seed)
        self.scenarios = conditions.mean[None]
        self.lower, self.upper = conditions.lower, conditions.upper
        if criterion.over == "box":
            self.scenarios = conditions.spanning(count, "sobol", self.rng, 2 * count)
        elif criterion.over == "distribution":
            self.scenarios = conditions.draw(count, "sobol", self.rng)
        size = self.space.size
        shares = np.vstack([extremes(size), unit_design("sobol", 32 * size, size, self.rng)])
        self.candidates = self.space.lower + shares * (self.space.upper - self.space.lower)

    def _search(self, losses: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Many minimisers at once, and their minima: the best candidates, then a pattern search.

        Args:
            losses: Takes controls with the axes (search, trial, entry) to (search, trial).
        """
        space, first = self.space, losses(self.candidates[None])
        best, least = self.candidates[first.argmin(axis=1)], first.min(axis=1)
        radius = np.full(len(best), len(self.candidates) ** (-1 / space.size))
        for _ in range(60 * space.size):
            if radius.max() < self.precision:
                break
            axes = np.linalg.qr(self.rng.standard_normal((space.size, space.size)))[0]
            pattern = np.vstack([axes, -axes]) * (space.upper - space.lower)
            trials = space.clip(best[:, None] + radius[:, None, None] * pattern)
            found = losses(trials)
            gains = found.min(axis=1) < least
            best[gains], least[gains] = (
                trials[gains, found[gains].argmin(axis=1)],
                found[gains].min(1),
            )
            radius[~gains] /= 2
        return best, least

    @cached_property
    def minima(self) -> tuple[Array, Array]:
        """Each scenario's own best controls, and its cost there."""
        return self._search(lambda k: self.surrogate(pairs(k, self.scenarios[:, None])))

    @cached_property
    def units(self) -> Array:
        """What the costs are divided by. Where a surrogate dips to zero, its doubt stands in."""
        if not self.criterion.relative:
            return np.ones(len(self.scenarios))
        return np.maximum(self.minima[1], self._doubt_of_minima + 1e-100)

    @cached_property
    def _doubt_of_minima(self) -> Array:
        return self.surrogate.std(pairs(self.minima[0], self.scenarios))

    def costs(self, controls: Array) -> Array:
        """What the criterion sees, with the scenarios as a new last axis."""
        return self.surrogate(pairs(controls[..., None, :], self.scenarios)) / self.units

    def doubts(self, controls: Array, costs: Array) -> Array:
        """The standard deviations of those."""
        std = self.surrogate.std(pairs(controls[..., None, :], self.scenarios))
        if self.criterion.relative:
            std = np.hypot(std, costs * self._doubt_of_minima)
        return std / self.units

    def error(self, statistic: Callable[[Array], Array], costs: Array, doubts: Array) -> Array:
        """How far a statistic moves if all costs are off by one deviation, in the worst way."""
        shift = self.criterion.worse(costs) * doubts
        return np.abs(statistic(costs + shift) - statistic(costs - shift)) / 2

    def best(self) -> Array:
        """The controls with the least loss."""
        return self._search(lambda k: self.criterion.loss(self.costs(k)))[0][0]

    def sharpened(self) -> Array:
        """`best`, but for an extreme with the scenarios added that lie beyond all the others."""
        best, sign = self.best(), 1 if isinstance(self.criterion, criteria.GlobalMinimum) else -1
        for _ in range(EXCHANGES if self.criterion.over == "box" else 0):
            costs = sign * self.costs(best)
            scenario, cost = self._climb(best, self.scenarios[costs.argmin()], sign, costs.std())
            if not cost < costs.min() - 1e-6 * costs.std():
                break
            self.scenarios = np.vstack([self.scenarios, scenario])
            self.units = np.ones(len(self.scenarios))
            best = self.best()
        return best

    def _climb(self, k: Array, u: Array, sign: int, scale: float) -> tuple[Array, float]:
        """The nearest minimum of `sign` times the cost. For the least cost, k moves as well."""
        from scipy.optimize import minimize

        low, high = (self.space.lower, self.space.upper) if sign > 0 else (k, k)
        low, span = pairs(low, self.lower), pairs(high - low, self.upper - self.lower)
        found = minimize(
            lambda shares: sign * float(self.surrogate(low + span * shares)) / (scale or 1.0),
            (pairs(k, u) - low) / np.where(span > 0, span, 1.0),
            bounds=[(0, 1)] * len(span),
            options={"eps": 1e-5, "maxiter": 50},  # kriging has too few digits for a smaller step
        )
        return (low + span * found.x)[len(k) :], found.fun * (scale or 1.0)

    def proposal(self) -> Array:
        """Controls by expected improvement of the criterion, then the scenario most in doubt."""
        criterion = self.criterion
        if isinstance(criterion, criteria.MostLikelyMinimizer):  # improvement of the profile
            own, least = self.minima
            points = pairs(self.candidates[:, None], self.scenarios)
            points = np.concatenate([points, pairs(own, self.scenarios)[None]])
            gains = expected_improvement(least - self.surrogate(points), self.surrogate.std(points))
            return points.reshape(gains.size, -1)[gains.argmax()]
        best = self.best()
        near = best + 0.1 * (self.candidates[::4] - self.candidates.mean(axis=0))
        controls = np.vstack([best, self.space.clip(near), self.candidates])
        costs = self.costs(controls)
        doubts, losses = self.doubts(controls, costs), criterion.loss(costs)
        error = self.error(criterion.loss, costs, doubts)
        k = expected_improvement(losses.min() - losses, error).argmax()
        u = criterion.interest(costs[k], doubts[k]).argmax()
        point = pairs(controls[k], self.scenarios[u])
        # A ratio is in doubt through its denominator too.
        if criterion.relative and costs[k, u] * self._doubt_of_minima[u] > self.surrogate.std(
            point
        ):
            return pairs(self.minima[0][u], self.scenarios[u])
        return point
