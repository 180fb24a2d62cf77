"""Noise with heavy tails, under which outliers hardly move a fit."""

# Each noise names the arguments that its base takes as keywords.
# mypy: disable-error-code="override"

import copy
from typing import Any, Self

import numpy as np
import scipy
from scipy import special

from fem_inverse.spaces import Array

from .independent import IndependentNoise
from .jets import Table, chain, value_of
from .noise import Argument

DOF_STEP = 3e-4
"""The relative step of central differences in the degrees of freedom. It is near the fourth root of
the machine epsilon, which balances truncation and rounding in a second derivative."""

ROUNDING = 1e-4
"""Within this many scales of its kink the Laplace cost is a parabola. That raises the cost of such
a reading by half of this at most, and moves an estimate by under 1% of its standard deviation."""


class StudentT(IndependentNoise):
    """Student's t distribution around the prediction.

    Args:
        scale: What σ is for normal noise, which this becomes as `dof` grows.
        dof: The degrees of freedom. Fewer give heavier tails. The default is that of Lange, Little
            and Taylor, Robust statistical modeling using the t distribution, JASA 84, 1989.
    """

    normalized, scale_argument = True, "scale"

    def __init__(self, scale: Argument, dof: Argument = 4.0) -> None:
        super().__init__(scale=scale, dof=dof)
        self.require_positive("scale", "dof")

    def cost(self, y: Array, mu: Array, scale: Array, dof: Array) -> Array:
        width = np.log(scale) + np.log(dof) / 2 + special.betaln(dof / 2, 0.5)
        return (dof + 1) / 2 * np.log1p(np.square((y - mu) / scale) / dof) + width

    def information(self, mu: Array, scale: Array, dof: Array) -> Table:
        mixed = -2 / (scale * (dof + 1) * (dof + 3))
        tails = (special.polygamma(1, dof / 2) - special.polygamma(1, (dof + 1) / 2)) / 4
        tails -= (dof + 5) / (2 * dof * (dof + 1) * (dof + 3))
        # Beyond 1000 that difference loses its digits, and its leading term is right to 0.5%.
        tails = np.where(dof > 1e3, 3.5 / dof**4, tails)
        return [
            [(dof + 1) / (dof + 3) / scale**2, 0.0, 0.0],
            [0.0, 2 * dof / (dof + 3) / scale**2, mixed],
            [0.0, mixed, tails],
        ]

    def curvature(self, y: Array, mu: Array, scale: Array, dof: Array) -> Table:
        """The information, with the weights of iteratively reweighted least squares.

        Their mean is 1. Without them, steps would be tiny as long as all residuals are large.
        """
        table = self.information(mu, scale, dof)
        table[0][0] = table[0][0] * (dof + 1) / (dof + ((y - mu) / scale) ** 2)
        return table

    def log_cdf(self, y: Array, mu: Array, scale: Array, dof: Array) -> Array:
        """Its derivatives in the degrees of freedom have no closed form, and are differences."""
        standard = (y - mu) / np.where(scale > 0, scale, np.nan)
        z, nu = value_of(standard), value_of(dof)
        step = DOF_STEP * nu
        low, value, high = (np.log(special.stdtr(nu + i * step, z)) for i in (-1, 0, 1))
        ratio = lambda nu, log_cdf: np.exp(-self.cost(z, 0 * z, np.ones(1), nu) - log_cdf)
        slope = ratio(nu, value)
        mixed = (ratio(nu + step, high) - ratio(nu - step, low)) / (2 * step)
        bends = [
            [-slope * ((nu + 1) * z / (nu + z**2) + slope), mixed],
            [mixed, (high - 2 * value + low) / step**2],
        ]
        return chain(value, [standard, dof], [slope, (high - low) / (2 * step)], bends)

    def distribution(self, mu: Array, scale: Array, dof: Array) -> Any:
        return scipy.stats.t(dof, mu, scale)


class Laplace(IndependentNoise):
    """The double exponential distribution, whose fit has the least absolute deviations.

    Its cost has a kink where a prediction meets its reading, and a fit ends on several such kinks.
    So descents keep a dual variable, the slope of each reading's cost, as in Hintermüller and
    Stadler, An infeasible primal-dual algorithm for total bounded variation-based inf-convolution-
    type image restoration, SIAM J. Sci. Comput. 28, 2006.

    Args:
        scale: The mean absolute deviation. The standard deviation is √2 times as large.
    """

    normalized, smooth, scale_argument = True, False, "scale"

    def __init__(self, scale: Argument) -> None:
        super().__init__(scale=scale)
        self.require_positive("scale")
        self._fraction: float | None = None  # that of the step which the dual has yet to follow
        self._dual: tuple[Array, Array] | None = None  # the slopes, and the residuals there

    def cost(self, y: Array, mu: Array, scale: Array) -> Array:
        z = np.abs(mu - y) / scale
        inner = (np.square((mu - y) / scale) / ROUNDING + ROUNDING) / 2
        return np.where(z < ROUNDING, inner, z) + np.log(2 * scale)

    def information(self, mu: Array, scale: Array) -> Table:
        return [[scale**-2.0, 0.0], [0.0, scale**-2.0]]

    def with_dual(self) -> Self:
        twin = copy.copy(self)
        twin.has_dual = True
        return twin

    def advance(self, fraction: float) -> None:
        self._fraction = fraction

    def curvature(self, y: Array, mu: Array, scale: Array) -> Table:
        """The information until a descent has begun, and then what the dual variable gives."""
        table, z = self.information(mu, scale), (mu - y) / scale
        if self._fraction is not None:
            slopes = 0 * z
            if self._dual is not None and self._fraction:
                before = self._dual[1]
                change = _bend(*self._dual) * (z - before) / self._fraction
                slopes = np.clip(np.clip(before / ROUNDING, -1, 1) + change, -1, 1)
            self._dual, self._fraction = (slopes, z), None
        if self._dual is not None:
            table[0][0] = _bend(self._dual[0], z) / scale**2
        return table

    def log_cdf(self, y: Array, mu: Array, scale: Array) -> Array:
        z = (y - mu) / np.where(scale > 0, scale, np.nan)
        return np.where(z < 0, z - np.log(2), np.log1p(-np.exp(-np.abs(z)) / 2))

    def distribution(self, mu: Array, scale: Array) -> Any:
        return scipy.stats.laplace(mu, scale)


def _bend(slopes: Array, z: Array) -> Array:
    """The curvature of the rounded |z| in the primal-dual method, given the dual slopes."""
    outer = np.maximum(1 - slopes * np.sign(z), 1e-3) / np.maximum(np.abs(z), ROUNDING)
    return np.where(np.abs(z) < ROUNDING, 1 / ROUNDING, outer)
