"""Gaussian random fields whose precision is the square of an elliptic operator."""

import math
from typing import Any

import numpy as np
from dolfinx import fem

from ..priors import Action
from ..spaces import Array, Mask
from .penalties import FieldPenalty


class BiLaplacian(FieldPenalty):
    """The Gaussian prior with precision `A M⁻¹ A`, where `A = gamma K + delta M + robin B`.

    K, M and B are the stiffness, mass and boundary mass matrices. Collective.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        gamma: float,
        delta: float,
        *,
        robin: float = 0.0,
        mean: Any = 0.0,
    ) -> None:
        super().__init__(space, mean, gamma=gamma, delta=delta)
        if self.broken:
            raise ValueError("This prior needs a continuous space. On a discontinuous one use H1.")
        self.A, self.M = self._matrix(delta, gamma, robin), self._matrix(1.0)
        self._solve_mass, self._solve = self._inverse(self.M, mass=True), self._inverse(self.A)

    def precision(self, x: Array) -> Array:
        return self._times(self.A, self._solve_mass(self._times(self.A, x)))

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        solve = self._solve if free is None else self._inverse(self.A, free)
        mask = 1.0 if free is None else free
        return lambda dual: solve(mask * self._times(self.M, solve(dual)))


class Matern(BiLaplacian):
    """A Matérn random field of smoothness `2 - d/2` in d dimensions. Collective.

    A Robin term keeps the variance from doubling at the boundary.

    Args:
        std: The pointwise standard deviation.
        length: The distance at which the correlation has fallen to about 0.14.
    """

    def __init__(
        self, space: fem.FunctionSpace, std: float, length: float, *, mean: Any = 0.0
    ) -> None:
        if not (0 < std < np.inf and 0 < length < np.inf):
            raise ValueError(f"std and length must be positive numbers, not {std} and {length}.")
        dimension = space.mesh.topology.dim
        nu = 2 - dimension / 2
        kappa = math.sqrt(8 * nu) / length
        gamma = math.sqrt(math.gamma(nu) / (4 * math.pi) ** (dimension / 2)) / (std * kappa**nu)
        super().__init__(space, gamma, gamma * kappa**2, robin=gamma * kappa / 1.42, mean=mean)
        self.std, self.length = std, length
