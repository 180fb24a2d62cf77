"""The Map that evaluates the polynomials of a surrogate, with their derivatives."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from fem_inverse.maps import Explicit, Linearization, Map
from fem_inverse.spaces import Array

from .polynomials import Basis


class PolynomialReadings(Map):
    """Readings from the polynomials within the region, and from the full model outside it.

    Args:
        leave: It is called with each point outside the region, and may refuse it.
    """

    vectorized = True

    def __init__(
        self, basis: Basis, coefficients: Array, exact: Map, losses: Sequence[str], leave: Callable
    ) -> None:
        self.basis, self.coefficients, self.exact, self.leave = basis, coefficients, exact, leave
        self.domain, self.codomain = exact.domain, exact.codomain
        self.losses, self.curved = self.codomain.ones(losses), bool(losses)

    def values(self, points: Array) -> Array:
        if (inside := self.basis.covers(points)).all():
            return self.basis(points) @ self.coefficients
        values = np.empty((len(points), self.codomain.size))
        values[inside] = self.basis(points[inside]) @ self.coefficients
        values[~inside] = super().values(points[~inside])
        return values

    def at(self, x: Array) -> Linearization:
        if not self.basis.covers(point := np.array(x, dtype=float)):
            self.leave(point)
            return self.exact.at(x)
        basis, coefficients, space = self.basis, self.coefficients, self.codomain
        jacobian: Callable[[], Array] = cache(lambda: basis.derivatives(point) @ coefficients)

        def curvature(w: Array, dx: Array, exact: bool) -> Array | float:
            if not (exact or self.curved):
                return 0.0
            weights = space.pair(coefficients, w if exact else self.losses * w)
            return dx @ basis.derivatives(point, weights)

        return Explicit(
            basis(point)[0] @ coefficients,
            lambda dx: dx @ jacobian(),
            lambda w: space.pair(w, jacobian()),
            curvature,
        )
