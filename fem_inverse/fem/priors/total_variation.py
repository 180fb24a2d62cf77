"""Total variation, and the dual variable with which Newton's method copes with it."""

import copy
from typing import Any

import basix
import numpy as np
import ufl
from dolfinx import fem

from fem_inverse.fem.forms.assembly import Matrix, Pattern
from fem_inverse.maps import Linearization, loss_at
from fem_inverse.problem.priors.prior import Action
from fem_inverse.spaces import Array, Indices, Mask, Space, allsum

from .penalties import OnField, places


class TotalVariation(OnField):
    """The penalty `weight ∫ √(|∇(m - mean)|² + ε²) - ε`, which keeps edges sharp. Collective.

    The space is scalar, and continuous or piecewise constant. On piecewise constants the integral
    is that of the jumps over the facets.

    Args:
        smoothing: ε times the width of the mesh: a slope that changes `m` by less than this over
            the whole mesh counts as flat.
    """

    _ignores_constants = True

    def __init__(
        self, space: fem.FunctionSpace, weight: float, *, smoothing: float = 0.01, mean: Any = 0.0
    ) -> None:
        super().__init__(space, mean, weight=weight, smoothing=smoothing)
        element = space.ufl_element()
        constant = element.embedded_superdegree == 0
        if space.value_shape or not (constant or element in ufl.H1):
            raise ValueError(
                'TotalVariation needs a scalar space that is continuous, or else ("DG", 0).'
            )
        self.weight, self.epsilon = weight, smoothing / self.width
        u, v = ufl.TrialFunction(space), ufl.TestFunction(space)
        self._mass = self.workspace.matrix(ufl.inner(u, v) * ufl.dx, facets=constant)
        # At each quadrature point the slope is a small matrix times a few entries of the field.
        self._dofs, self._stencils, volumes = self._jumps() if constant else self._gradients()
        self._volumes, self._volume = weight * volumes, allsum(space.mesh.comm, volumes.sum())
        pairs = np.broadcast_arrays(self._dofs[:, :, None], self._dofs[:, None, :])
        self._places = places(self._mass.pattern, *pairs)
        self._margin = 0.5
        self._iterate: tuple[Array, Array] | None = None  # the slopes, and the dual variable

    def _gradients(self) -> tuple[Indices, Array, Array]:
        mesh, degree = self.space.mesh, self.space.ufl_element().embedded_superdegree
        # On boxes a slope keeps the full degree. With fewer points a checkerboard would be free.
        slope = degree - 1 if mesh.ufl_cell().is_simplex else degree
        points, weights = basix.make_quadrature(mesh.basix_cell(), 2 * slope)
        cells = np.arange(mesh.topology.index_map(mesh.topology.dim).size_local, dtype=np.int32)
        stencils, scales = (
            fem.Expression(expression, points, comm=mesh.comm).eval(mesh, cells)
            for expression in (
                ufl.grad(ufl.TestFunction(self.space)),
                ufl.JacobianDeterminant(mesh),
            )
        )
        dofs = np.repeat(self.space.dofmap.list[cells], len(points), axis=0)
        volumes = np.abs(scales).reshape(len(cells), len(points)) * weights
        return dofs, stencils.reshape(len(dofs), mesh.geometry.dim, dofs.shape[1]), volumes.ravel()

    def _jumps(self) -> tuple[Indices, Array, Array]:
        u, v = ufl.TrialFunction(self.space), ufl.TestFunction(self.space)
        areas = self.workspace.matrix(ufl.jump(u) * ufl.jump(v) * ufl.dS)
        pattern: Pattern = areas.pattern
        pairs = np.column_stack([pattern.row_indices(), pattern.indices])
        facets = (pairs[:, 0] < pairs[:, 1]) & (areas.data < 0)
        centres = self.space.tabulate_dof_coordinates()[pairs[facets]]
        distances = np.linalg.norm(centres[:, 0] - centres[:, 1], axis=1)
        stencils = np.array([[1.0, -1.0]]) / distances[:, None, None]
        return pairs[facets], stencils, -areas.data[facets] * distances

    def _slopes(self, x: Array) -> Array:
        return np.einsum("pdk,pk->pd", self._stencils, self.halo.spread(x - self.mean)[self._dofs])

    def _sizes(self, slopes: Array) -> Array:
        return np.sqrt(np.square(slopes).sum(axis=1, keepdims=True) + self.epsilon**2)

    def _hessian(self, slopes: Array, dual: Array) -> Matrix:
        """The Hessian if `dual` is the unit slope, and semidefinite for any in the unit ball."""
        sizes, stencils = self._sizes(slopes), self._stencils
        along, across = (np.einsum("pd,pdk->pk", w, stencils) for w in (slopes / sizes, dual))
        coupling = along[:, :, None] * across[:, None, :]
        blocks = stencils.mT @ stencils - (coupling + coupling.mT) / 2
        blocks *= (self._volumes[:, None] / sizes)[:, :, None]
        data = np.bincount(self._places, blocks.ravel(), len(self._mass.data))
        return Matrix(self._mass.pattern, data.astype(float))

    def _dual(self, slopes: Array) -> Array:
        return slopes / self._sizes(slopes) if self._iterate is None else self._iterate[1]

    def at(self, x: Array, space: Space) -> Linearization:
        slopes = self._slopes(x)
        sizes = self._sizes(slopes)
        excess = np.square(slopes).sum(axis=1) / (sizes[:, 0] + self.epsilon)  # sizes - ε
        loads = np.einsum("pd,pdk->pk", self._volumes[:, None] * slopes / sizes, self._stencils)
        gradient = np.bincount(self._dofs.ravel(), loads.ravel(), self.halo.size).astype(float)
        matrices: list[Matrix] = []

        def hessian(dx: Array, exact: bool) -> Array:
            matrices[:] = matrices or [self._hessian(slopes, self._dual(slopes))]
            return self._times(matrices[0], dx)

        value = float(allsum(space.comm, self._volumes @ excess))
        return loss_at(value, self.halo.collect(gradient), space, hessian)

    def sparse_hessian(self, x: Array) -> Matrix:
        """The Hessian, with enough mass that constants leave it regular."""
        slopes = self._slopes(x)
        typical = allsum(self.halo.comm, self._volumes @ self._sizes(slopes)[:, 0]) / self._volume
        mass = self.weight**2 / (float(typical) * self.width**2)
        return Matrix.sum([(1.0, self._hessian(slopes, self._dual(slopes))), (mass, self._mass)])

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return self._inverse(self.sparse_hessian(x), free)

    def with_dual(self) -> "TotalVariation":
        twin = copy.copy(self)
        twin._margin, twin._iterate = 0.5, None
        return twin

    def advance(self, x: Array, fraction: float) -> None:
        """A Newton step on `dual √(|∇m|² + ε²) = ∇m`, and back into the unit ball."""
        slopes = self._slopes(x)
        before, dual = self._iterate or (slopes, np.zeros_like(slopes))
        sizes = self._sizes(before)
        growth = (before * (slopes - before)).sum(axis=1, keepdims=True) / sizes
        dual = (slopes - dual * growth) / sizes
        # On the sphere there is no curvature along a slope, and steps are wild. So the dual keeps
        # a margin from it, which is adapted like the damping of Levenberg and Marquardt.
        self._margin = min(0.5, self._margin * (0.6 if fraction == 1 else 4))
        excess = np.linalg.norm(dual, axis=1, keepdims=True) / (1 - self._margin)
        self._iterate = slopes, dual / np.maximum(1, excess)
