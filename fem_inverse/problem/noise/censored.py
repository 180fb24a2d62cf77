"""Readings below a detection limit."""

# Each noise names the arguments that its base takes as keywords.
# mypy: disable-error-code="override"

import copy
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from fem_inverse.spaces import Array

from .independent import IndependentNoise
from .jets import Table
from .noise import Argument

NODES = 16
"""So many Gauss-Hermite nodes give the information of a continuous noise to about a percent."""


class Censored(IndependentNoise):
    """A noise whose readings at or below a limit say only that they are that small.

    Their likelihood is the probability of that. Enter them as the limit, or as anything smaller.

    Args:
        noise: The independent noise that the readings would have without a limit.
        limit: The detection limit, as one number or one for each reading.
    """

    def __init__(self, noise: IndependentNoise, limit: ArrayLike) -> None:
        if not isinstance(noise, IndependentNoise) or "limit" in noise.arguments:
            raise TypeError(
                "Censored takes an independent noise without a limit, such as Gaussian(0.1), not "
                f"{noise!r}."
            )
        given: dict[str, Argument] = {
            a: {n: noise.parameters[n]} for a, n in noise.unknown_names.items()
        }
        given |= noise.known
        super().__init__(**{a: given[a] for a in noise.arguments}, limit=limit)
        if "limit" in self.unknown_names:
            raise ValueError("A detection limit cannot be estimated. Give it as a number.")
        self.noise, self.normalized, self.smooth = noise, noise.normalized, noise.smooth

    def impossible(self, y: Array) -> tuple[Any, str]:
        wrong, needed = self.noise.impossible(y)
        return wrong & (y > self.known["limit"]), needed

    def cost(self, y: Array, mu: Array, limit: Array, **own: Array) -> Array:
        below = -self.noise.log_cdf(limit, mu, **own)
        return np.where(y <= limit, below, self.noise.cost(y, mu, **own))

    def _below(self, mu: Array, arguments: dict[str, Array]) -> tuple[Array, list[Array]]:
        """The cost of a reading below the limit, and its gradient."""
        return self.differentiate(partial(self.cost, arguments["limit"]), mu, arguments)[:2]

    def information(self, mu: Array, **arguments: Array) -> Table:
        """The variance of the score, by quadrature over the readings above the limit."""
        cost, score = self._below(mu, arguments)
        chance, (nodes, weights) = np.exp(-cost), np.polynomial.hermite_e.hermegauss(NODES)
        own = {a: value for a, value in arguments.items() if a != "limit"}
        shares = (1 - chance) * weights[:, None] / weights.sum()
        y = self.noise.quantile(1 - (1 - chance) * ndtr(nodes[:, None]), mu, **own)
        scores = [
            np.nan_to_num(s, posinf=0, neginf=0) for s in self.derivatives(y, mu, **arguments)[0]
        ]
        return [
            [
                chance * a * b + (shares * p * q).sum(axis=0)
                for b, q in zip(score, scores, strict=True)
            ]
            for a, p in zip(score, scores, strict=True)
        ]

    def curvature(self, y: Array, mu: Array, **arguments: Array) -> Table:
        """Above the limit that of the noise itself, and below it a multiple of the squared score.

        For normal noise that multiple gives the second derivative in the prediction to within 12%.
        """
        own = {a: value for a, value in arguments.items() if a != "limit"}
        (cost, score), above = self._below(mu, arguments), self.noise.curvature(y, mu, **own)
        # Far below the limit the cost and the score vanish, and the curvature is taken as zero.
        factor = np.where(cost > 1e-12, 1 / (cost * (2 - np.exp(-cost))), 0.0)
        return [
            [
                np.where(y > arguments["limit"], entry, factor * a * b)
                for b, entry in zip(score, row, strict=False)
            ]
            for a, row in zip(score, above, strict=False)
        ]

    def quantile(self, q: Array, mu: Array, limit: Array, **own: Array) -> Array:
        return np.maximum(self.noise.quantile(q, mu, **own), limit)

    def tails(self, y: Array, mu: Array, limit: Array, **own: Array) -> Any:
        if (tails := self.noise.tails(np.maximum(y, limit), mu, **own)) is None:
            return None
        with np.errstate(all="ignore"):
            log_chance = self.noise.log_cdf(limit, mu, **own)
        tied: Any = (0.0, np.exp(log_chance), -np.expm1(log_chance))
        return [np.where(y > limit, a, b) for a, b in zip(tails, tied, strict=True)]

    def with_dual(self) -> Self:
        if (noise := self.noise.with_dual()) is self.noise:
            return self
        twin = copy.copy(self)
        twin.noise, twin.has_dual = noise, True
        return twin

    def advance(self, fraction: float) -> None:
        self.noise.advance(fraction)

    def identity(self) -> Any:
        return [type(self.noise).__name__, *super().identity()]
