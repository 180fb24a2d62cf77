"""Criteria on a cheap stand-in for the cost: their optima, and where one more run tells most."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from fem_inverse.spaces import Array

from .chaos import CostPolynomial
from .conditions import EXCHANGES, Conditions, extremes, unit_design
from .criteria import Criterion, expected_improvement
from .kriging import Kriging
from .smoothing import TINY

DIFFERENCE_STEP = 1e-3
"""The step of central differences on a surrogate, as a share of each range. Kriging's matrix is
nearly singular, so its predictions have too few digits for a smaller one."""


def pairs(controls: Array, scenarios: Array) -> Array:
    """Points from controls and scenarios, whose leading axes broadcast."""
    shape = np.broadcast_shapes(controls.shape[:-1], scenarios.shape[:-1])
    parts = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in (controls, scenarios)]
    return np.concatenate(parts, axis=-1)


def minimize_in_box(
    loss: Callable[[Array], tuple[float, Array]], start: Array, low: Array, high: Array, size: float
) -> tuple[Array, float]:
    """The nearest minimiser of a loss with its gradient, and the minimum, by SciPy's L-BFGS-B.

    Its tolerances are absolute, so it works in the unit cube, and on the loss divided by `size`.
    """
    from scipy.optimize import minimize

    span, size = high - low, size or 1.0

    def scaled(shares: Array) -> tuple[float, Array]:
        value, gradient = loss(low + span * shares)
        return value / size, span * gradient / size

    shares = (start - low) / np.where(span > 0, span, 1.0)
    found = minimize(scaled, shares, jac=True, bounds=[(0, 1)] * len(span))
    return np.minimum(low + span * found.x, high), found.fun * size


class Landscape:
    """A surrogate with the scenarios of one criterion. Nothing communicates.

    Args:
        count: The number of scenarios.
        precision: That of the searches, as a share of the controls' ranges.
    """

    def __init__(
        self,
        conditions: Conditions,
        surrogate: Kriging | CostPolynomial,
        criterion: Criterion,
        count: int,
        precision: float,
        seed: int | list[int],
    ) -> None:
        self.surrogate, self.criterion, self.precision = surrogate, criterion, precision
        self.space, self.rng = conditions.nominal.space, np.random.default_rng(seed)
        self.lower, self.upper = conditions.lower, conditions.upper
        self.scenarios = conditions.sample(criterion.over, count, "sobol", self.rng, 2 * count)
        size = self.space.size
        shares = np.vstack([extremes(size), unit_design("sobol", 32 * size, size, self.rng)])
        self.candidates = self.space.lower + shares * (self.space.upper - self.space.lower)

    def _search(self, losses: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The minimisers and minima of many losses, by pattern searches from the best candidates.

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
            best[gains] = trials[gains, found[gains].argmin(axis=1)]
            least[gains] = found[gains].min(axis=1)
            radius[~gains] /= 2
        return best, least

    @cached_property
    def minima(self) -> tuple[Array, Array]:
        """Each scenario's own best controls, and its cost there."""
        return self._search(lambda k: self.surrogate(pairs(k, self.scenarios[:, None])))

    @cached_property
    def units(self) -> Array:
        """What the costs are divided by: for a relative criterion, each scenario's least cost.

        A surrogate may dip to zero or below, so it is taken as at least its standard deviation.
        """
        if not self.criterion.relative:
            return np.ones(len(self.scenarios))
        return np.maximum(self.minima[1], self._std_of_minima + TINY)

    @cached_property
    def _std_of_minima(self) -> Array:
        return self.surrogate.std(pairs(self.minima[0], self.scenarios))

    def costs(self, controls: Array) -> Array:
        """What the criterion sees, with the scenarios as a new last axis."""
        return self.surrogate(pairs(controls[..., None, :], self.scenarios)) / self.units

    def std(self, controls: Array, costs: Array) -> Array:
        """The surrogate's standard deviations of the `costs` at these controls."""
        std = self.surrogate.std(pairs(controls[..., None, :], self.scenarios))
        if self.criterion.relative:
            std = np.hypot(std, costs * self._std_of_minima)
        return std / self.units

    def error(self, statistic: Callable[[Array], Array], costs: Array, std: Array) -> Array:
        """How far a statistic moves if all costs are off by one deviation, in the worst way."""
        shift = self.criterion.worse(costs) * std
        return np.abs(statistic(costs + shift) - statistic(costs - shift)) / 2

    def best(self) -> Array:
        """The controls with the least loss."""
        return self._search(lambda k: self.criterion.loss(self.costs(k)))[0][0]

    def sharpened(self) -> Array:
        """The best controls. For an extreme cost, the scenario where it occurs is sought as well.

        That scenario joins the others and the controls are sought again, until it adds no more than
        a millionth of the costs' spread.
        """
        best, sign = self.best(), -self.criterion.extreme
        for _ in range(EXCHANGES if sign else 0):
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
        low, high = (self.space.lower, self.space.upper) if sign > 0 else (k, k)
        span = pairs(self.space.upper - self.space.lower, self.upper - self.lower)
        steps = np.diag(DIFFERENCE_STEP * span)

        def loss(point: Array) -> tuple[float, Array]:
            slopes = (self.surrogate(point + steps) - self.surrogate(point - steps)) / 2
            return sign * float(self.surrogate(point)), sign * slopes / steps.diagonal()

        ends = pairs(low, self.lower), pairs(high, self.upper)
        point, least = minimize_in_box(loss, pairs(k, u), *ends, scale)
        return point[len(k) :], least

    def proposal(self) -> Array:
        """The point for the next run.

        Its controls have the greatest expected improvement of the criterion, and its scenario is
        the one that the criterion is most interested in there.
        """
        criterion = self.criterion
        if criterion.modal:  # the run that is expected to lower a scenario's least cost most
            own, least = self.minima
            points = pairs(self.candidates[:, None], self.scenarios)
            points = np.concatenate([points, pairs(own, self.scenarios)[None]])
            gains = expected_improvement(least - self.surrogate(points), self.surrogate.std(points))
            return points.reshape(gains.size, -1)[gains.argmax()]
        best = self.best()
        near = best + 0.1 * (self.candidates[::4] - self.candidates.mean(axis=0))
        controls = np.vstack([best, self.space.clip(near), self.candidates])
        costs = self.costs(controls)
        std, losses = self.std(controls, costs), criterion.loss(costs)
        error = self.error(criterion.loss, costs, std)
        k = expected_improvement(losses.min() - losses, error).argmax()
        u = criterion.interest(costs[k], std[k]).argmax()
        point = pairs(controls[k], self.scenarios[u])
        # Regret is a ratio. If the scenario's least cost is the less certain part, run that.
        of_denominator = costs[k, u] * self._std_of_minima[u] if criterion.relative else 0.0
        if of_denominator > self.surrogate.std(point):
            return pairs(self.minima[0][u], self.scenarios[u])
        return point
