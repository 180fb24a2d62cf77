"""Any continuous SciPy distribution as the prior of a Scalar."""

from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Linearization, loss_at
from fem_inverse.problem.unknowns import Logarithms, Parameter
from fem_inverse.spaces import Array, Block, Mask, Space

from .prior import Action, Penalty


class Distribution(Penalty):
    """Independent entries with a SciPy distribution, such as `scipy.stats.gamma(2, scale=0.1)`.

    It is the density of the natural value, with or without `log=True`: fits and profiles add its
    negative logarithm as it stands, and samplers add the Jacobian of the transform.

    Attributes:
        distribution: The frozen SciPy distribution. Its parameters may be arrays.
    """

    def __init__(self, distribution: Any) -> None:
        if not (hasattr(distribution, "logpdf") and hasattr(distribution, "dist")):
            raise TypeError(
                "Distribution takes a continuous SciPy distribution of one variable with its "
                f"parameters filled in, such as scipy.stats.gamma(2), not {distribution!r}."
            )
        self.distribution = distribution
        self.support = tuple(np.ravel(end).astype(float) for end in distribution.support())
        if np.isnan(self.support).any():
            raise ValueError(f"The parameters of this {distribution.dist.name} prior are invalid.")
        self._width = np.ravel(distribution.ppf(0.75) - distribution.ppf(0.25))
        shapes, *affine = distribution.dist._parse_args(*distribution.args, **distribution.kwds)
        self._location, self._scale, *self._shapes = (np.ravel(a) for a in (*affine, *shapes))

    def check(self, name: str, parameter: Parameter) -> None:
        if parameter.block.distributed is not None or len(self._width) not in (
            1,
            parameter.block.size,
        ):
            raise ValueError(
                f"This Distribution does not fit {name!r}. It is for a Scalar, with one set of "
                "parameters or one for each entry; a Field takes Matern."
            )
        start, (low, high) = parameter.initial, self.support
        if not ((low <= start) & (start <= high) & np.isfinite(self._cost(start))).all():
            raise ValueError(
                f"{name!r} starts at {start}, where its prior has no density. Start it between "
                f"{low} and {high}."
            )

    def _cost(self, values: Array) -> Array:
        # `logpdf` spends a hundred microseconds on checks, which would dominate a cheap chain.
        with np.errstate(all="ignore"):
            standard = (values - self._location) / self._scale
            arguments = np.broadcast_arrays(standard, *self._shapes) if self._shapes else [standard]
            return np.log(self._scale) - self.distribution.dist._logpdf(*arguments)

    def _natural(self, x: Array, block: Block) -> Array:
        with np.errstate(over="ignore"):
            values = np.exp(x) if isinstance(block, Logarithms) else x
        return np.minimum(np.maximum(values, self.support[0]), self.support[1])

    def bounds(self, block: Block) -> tuple[Array, ...]:
        """The support, in the variable that methods work on."""
        if not isinstance(block, Logarithms):
            return self.support
        with np.errstate(divide="ignore"):
            return tuple(np.log(np.maximum(end, 0.0)) for end in self.support)

    def costs(self, points: Array, block: Block) -> Array:
        """The negative log density at each row, which must lie within `bounds`."""
        return self._cost(self._natural(points, block)).sum(axis=-1)

    def at(self, x: Array, space: Space) -> Linearization:
        (block,) = space.blocks.values()
        (low, high), value = self.bounds(block), self._natural(x, block)
        if ((x < low) | (x > high)).any() or not np.isfinite(cost := self.costs(x, block)):
            raise SolveError(
                f"The {self.distribution.dist.name} prior has no density at {value}, or just "
                "beyond. Give the Scalar its support as bounds."
            )
        slope, curvature = self._derivatives(value)
        if isinstance(block, Logarithms):
            slope, curvature = value * slope, value * slope + value**2 * curvature
        convex = np.maximum(curvature, 0.0)
        return loss_at(
            float(cost), slope, space, lambda dx, exact: (curvature if exact else convex) * dx
        )

    def _derivatives(self, value: Array) -> tuple[Array, Array]:
        """SciPy has none, so they are those of a quartic through five points of the support."""
        below, above = value - self.support[0], self.support[1] - value
        room = np.minimum(below, above)
        # Where the density vanishes at an end, it varies on the scale of the distance from it.
        regular = np.isfinite(self._cost(np.where(below < above, *self.support)))
        step = 2e-3 * np.where(regular, self._width, np.minimum(self._width, room))
        shift = np.where(room >= 2 * step, 0, np.where(below < above, 2, -2))
        nodes = np.arange(-2.0, 3.0)[:, None] + shift
        costs = self._cost(value + step * nodes) - self._cost(value)
        powers = nodes.T[:, :, None] ** np.arange(5)
        coefficients = np.linalg.solve(powers, costs.T[:, :, None])[:, :, 0]
        return coefficients[:, 1] / step, 2 * coefficients[:, 2] / step**2

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return lambda dual: dual * self._width**2
