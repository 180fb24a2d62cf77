"""Gaussian random fields whose precision is the square of an elliptic operator."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.fem.fields import Field, function_of
from fem_inverse.fem.forms.assembly import Matrix
from fem_inverse.linalg.selected_inverse import inverse_diagonal
from fem_inverse.problem.priors.gaussian import diagonal, square_root
from fem_inverse.problem.priors.prior import Action
from fem_inverse.spaces import Array, Mask, Seed, Space

from .penalties import FieldPenalty

WHOLE_UP_TO = 200_000
"""Up to so many unknowns, each rank may hold a whole matrix."""


class BiLaplacian(FieldPenalty):
    """The Gaussian prior with precision `A M⁻¹ A`, where `A = gamma K + delta M + robin B`.

    K, M and B are the stiffness, mass and boundary mass matrices. Collective.

    Args:
        anisotropy: A positive definite matrix Θ. K is then that of `∇u · Θ ∇v`, and B is weighted
            by `√(n · Θ n)`.
    """

    factored = True

    def __init__(
        self,
        space: fem.FunctionSpace,
        gamma: float,
        delta: float,
        *,
        robin: float = 0.0,
        anisotropy: ArrayLike | None = None,
        mean: Any = 0.0,
    ) -> None:
        super().__init__(space, mean, gamma=gamma, delta=delta)
        if self.broken:
            raise ValueError("This prior needs a continuous space. On a discontinuous one use H1.")
        if not 0 <= robin < np.inf:
            raise ValueError(f"robin must be zero or a positive number, not {robin}.")
        self.M = self._matrix(1.0)
        if anisotropy is None:
            self.A = self._matrix(delta, gamma, robin)
        else:
            stiffness, boundary = self._stretched(np.array(anisotropy, dtype=float))
            self.A = Matrix.sum([(delta, self.M), (gamma, stiffness), (robin, boundary)])
        self._solve_mass, self._solve = self._inverse(self.M, mass=True), self._inverse(self.A)

    def _stretched(self, tensor: Array) -> list[Matrix]:
        shape = (self.space.mesh.geometry.dim,) * 2
        square = tensor.shape == shape and np.isfinite(tensor).all()
        if not (square and np.allclose(tensor, tensor.T) and np.linalg.eigvalsh(tensor)[0] > 0):
            raise ValueError(f"anisotropy must be a positive definite matrix of shape {shape}.")
        u, v = ufl.TrialFunction(self.space), ufl.TestFunction(self.space)
        theta, n = self.workspace.symbol("anisotropy", shape), ufl.FacetNormal(self.space.mesh)
        forms = [
            ufl.inner(ufl.dot(ufl.grad(u), theta), ufl.grad(v)) * ufl.dx,
            ufl.sqrt(ufl.dot(n, theta * n)) * ufl.inner(u, v) * ufl.ds,
        ]
        return [self.workspace.kernel(form).matrix({theta: tensor.ravel()}) for form in forms]

    def precision(self, x: Array) -> Array:
        return self._times(self.A, self._solve_mass(self._times(self.A, x)))

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        solve = self._solve if free is None else self._inverse(self.A, free)
        mask = 1.0 if free is None else free
        return lambda dual: solve(mask * self._times(self.M, solve(dual)))

    @cached_property
    def _vectors(self) -> Space:
        return Space(self.space.mesh.comm, {"field": Field(self.space).block})

    @cached_property
    def _white(self) -> Action:
        return square_root(lambda x: self._times(self.M, x), self._solve_mass, self._vectors)

    def correlate(self, noise: Array) -> Array:
        """Deviations from the mean, from rows of standard normal entries."""
        return self._solve(self._white(noise))

    def sample(self, seed: Seed) -> fem.Function:
        """A random field, which is the same on any number of ranks."""
        (deviation,) = self.correlate(self._vectors.normal(seed, 1))
        return function_of(self.space, self.mean + deviation, "sample")

    def variance(self) -> Array:
        """The variance of each owned entry, exactly."""
        halo = self.halo
        if halo.total <= WHOLE_UP_TO:
            # The covariance A⁻¹ M A⁻¹ is the slope of (A - t M)⁻¹, which a complex step gives.
            A, M = self.A.whole(), self.M.whole()
            step = 1e-30 * (A.diagonal() / M.diagonal()).min()
            if (found := inverse_diagonal(A - 1j * step * M)) is not None:
                return found.imag[halo.offset : halo.offset + halo.owned] / step
        return diagonal(self.preconditioner(self.mean, None), self._vectors)

    def pointwise_std(self) -> fem.Function:
        """The standard deviation of each nodal value, exactly."""
        return function_of(self.space, np.sqrt(self.variance()), "std")


class Matern(BiLaplacian):
    """A Matérn random field of smoothness `2 - d/2` in d dimensions. Collective.

    A Robin term keeps the variance from doubling at the boundary.

    Args:
        std: The pointwise standard deviation.
        length: The distance at which the correlation has fallen to about 0.14, or one an axis.
        axes: The directions that these lengths belong to, as orthogonal rows, or in the plane the
            angle of the first, in radians. By default those of the coordinates.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        std: float,
        length: ArrayLike,
        *,
        axes: ArrayLike | None = None,
        mean: Any = 0.0,
    ) -> None:
        lengths, dimension = np.array(length, dtype=float), space.mesh.topology.dim
        if not (0 < std < np.inf and ((lengths > 0) & (lengths < np.inf)).all()):
            raise ValueError(f"std and length must be positive numbers, not {std} and {lengths}.")
        tensor, typical = None, float(np.exp(np.log(lengths).mean()))
        if lengths.ndim or axes is not None:
            if lengths.shape != (dimension,) or space.mesh.geometry.dim != dimension:
                raise ValueError(
                    f"An anisotropic field needs {dimension} lengths, and a mesh that is not a "
                    "curve or surface in a higher dimension."
                )
            rows = _directions(axes, dimension)
            tensor = rows.T * (lengths / typical) ** 2 @ rows  # it keeps volumes, and so the std
        nu = 2 - dimension / 2
        kappa = math.sqrt(8 * nu) / typical
        gamma = math.sqrt(math.gamma(nu) / (4 * math.pi) ** (dimension / 2)) / (std * kappa**nu)
        robin = gamma * kappa / 1.42
        super().__init__(space, gamma, gamma * kappa**2, robin=robin, anisotropy=tensor, mean=mean)
        self.std, self.length = std, length


def _directions(axes: ArrayLike | None, dimension: int) -> Array:
    """Orthonormal rows."""
    rows = np.eye(dimension) if axes is None else np.array(axes, dtype=float)
    if rows.ndim == 0 and dimension == 2:
        rows = np.array([[np.cos(rows), np.sin(rows)], [-np.sin(rows), np.cos(rows)]])
    if rows.shape == (dimension, dimension) and rows.any(axis=1).all():
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        if np.allclose(rows @ rows.T, np.eye(dimension), atol=1e-6):
            return rows
    raise ValueError(f"axes must be {dimension} orthogonal rows, or in the plane an angle.")
