"""Quadratic penalties for fields."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

from fem_inverse.fem.fields import entries_of
from fem_inverse.fem.forms.assembly import Matrix, Pattern
from fem_inverse.fem.forms.workspace import Workspace
from fem_inverse.fem.sensors.points import bounding_box
from fem_inverse.fem.solvers.engines import Options
from fem_inverse.fem.solvers.pool import Pool
from fem_inverse.problem.priors.prior import Action, Prior, Quadratic, check_logarithmic_mean
from fem_inverse.problem.unknowns import Parameter
from fem_inverse.spaces import Array, Indices, Mask
from fem_inverse.stepping.memory import Budget

JACOBI = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-13, "ksp_atol": 0}
DIRECT = {"ksp_type": "preonly", "pc_type": "cholesky", "pc_factor_mat_solver_type": "mumps"}


def places(pattern: Pattern, rows: Indices, columns: Indices) -> Indices:
    """Where these local entries lie in the data of a pattern's matrices."""
    if not rows.size:
        return np.zeros(0, int)
    numbers = pattern.matrix(np.arange(len(pattern.indices), dtype=float))
    return numbers[rows.ravel(), columns.ravel()].astype(int)


class OnField(Prior):
    """What the penalties share: sums of the mass, stiffness and boundary mass matrices."""

    _instead_of_multigrid: Options | None = None
    _ignores_constants = False

    def __init__(self, space: fem.FunctionSpace, mean: Any, **positive: float) -> None:
        for name, value in positive.items():
            if not value > 0 or (value == np.inf and name != "length"):
                raise ValueError(f"{name} must be a positive number, not {value}.")
        self.workspace = Workspace.of(space)
        self.space, self.halo, self.mean = (
            space,
            self.workspace.halo(space),
            entries_of(space, mean),
        )
        self.broken = space.ufl_element().discontinuous

    @cached_property
    def width(self) -> float:
        """The longest side of the mesh's bounding box."""
        low, high = bounding_box(self.space.mesh)
        return float(max(high - low))

    def check(self, name: str, parameter: Parameter) -> None:
        if getattr(parameter, "space", None) != self.space:
            raise ValueError(
                f"The prior for {name!r} must be built on that Field's function space."
            )
        if parameter.log and not self._ignores_constants:
            gap = np.abs(self.mean - np.log(parameter.initial)).min(initial=np.inf)
            check_logarithmic_mean(name, self.halo.comm.allreduce(gap, MPI.MIN))

    def sparse_hessian(self, x: Array) -> Matrix | None:
        """The Hessian, with enough mass to be regular; None if it is not sparse."""
        return None

    def preconditioner_with(
        self, misfits: Callable[[Pattern], Any], x: Array, free: Mask | None, factor: float = 1.0
    ) -> Action | None:
        if (hessian := self.sparse_hessian(x)) is None:
            return None
        return self._inverse(Matrix.sum([(factor, hessian), *misfits(hessian.pattern)]), free)

    def _matrix(self, mass: float, stiffness: float = 0.0, boundary: float = 0.0) -> Matrix:
        u, v = ufl.TrialFunction(self.space), ufl.TestFunction(self.space)
        gradients = ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx(self.space.mesh)
        if self.broken:  # jumps stand in for the gradient between cells
            width = ufl.avg(ufl.CellDiameter(self.space.mesh))
            gradients += ufl.inner(ufl.jump(u), ufl.jump(v)) / width * ufl.dS
        forms = [ufl.inner(u, v) * ufl.dx, gradients, ufl.inner(u, v) * ufl.ds]
        facets = self.broken and stiffness > 0
        terms = zip((mass, stiffness, boundary), forms, strict=True)
        return Matrix.sum([(w, self.workspace.matrix(form, facets)) for w, form in terms if w])

    def _times(self, matrix: Matrix, x: Array) -> Array:
        return self.halo.collect(matrix.apply(self.halo.spread(x)))

    def _inverse(self, matrix: Matrix, free: Mask | None = None, mass: bool = False) -> Action:
        """Solves with the matrix, or with its rows and columns for the free entries."""
        if free is not None:
            local, pattern = self.halo.spread(1.0 * free), matrix.pattern
            rows, columns = pattern.row_indices(), pattern.indices
            matrix = Matrix(
                pattern, matrix.data * np.maximum(local[rows] * local[columns], rows == columns)
            )
        none, facets = np.zeros(0, int), matrix.pattern.facets
        pool = Pool.shared(self.workspace, none, facets, None, Budget(), True)
        if pool.traits.iterative:
            options = JACOBI if mass else self._instead_of_multigrid
            pool = Pool.shared(self.workspace, none, facets, options, Budget(), True)
        factorization, halo = pool.factorize(None, lambda: matrix), self.halo
        padding = [(0, 0), (0, halo.size - halo.owned)]
        return lambda b: factorization.solve(np.pad(b, padding) if padding[1][1] else b)[
            :, : halo.owned
        ]


class FieldPenalty(OnField, Quadratic):
    """A quadratic penalty on a field."""


class SparsePenalty(FieldPenalty):
    """A quadratic penalty whose precision is the sparse `matrix`."""

    matrix: Matrix

    def precision(self, x: Array) -> Array:
        return self._times(self.matrix, x)

    @cached_property
    def _regular(self) -> Matrix:
        return self.matrix

    def sparse_hessian(self, x: Array) -> Matrix:
        """The Hessian, with enough mass that what the penalty ignores leaves it regular."""
        return self._regular

    @cached_property
    def _covariance(self) -> Action:
        return self._inverse(self._regular)

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return self._covariance if free is None else self._inverse(self._regular, free)


class L2(SparsePenalty):
    """The penalty `weight/2 ‖m - mean‖²`. Collective."""

    def __init__(self, space: fem.FunctionSpace, weight: float, *, mean: Any = 0.0) -> None:
        super().__init__(space, mean, weight=weight)
        self.weight, self.matrix = weight, self._matrix(weight)

    @cached_property
    def _covariance(self) -> Action:
        return self._inverse(self.matrix, mass=True)

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        # A mass matrix is so well conditioned that its inverse serves any set of free entries.
        return self._covariance


class H1(SparsePenalty):
    """The penalty `weight/2 (‖∇(m - mean)‖² + ‖m - mean‖²/length²)`. Collective.

    `length` is by default the width of the mesh, so that its unit does not matter, and `np.inf`
    gives the seminorm. On a discontinuous space the squared jumps, divided by the cell size, count
    as gradient. `mean` is given like the value of a `Field`.
    """

    def __init__(
        self,
        space: fem.FunctionSpace,
        weight: float,
        *,
        length: float | None = None,
        mean: Any = 0.0,
    ) -> None:
        super().__init__(space, mean, weight=weight, length=np.inf if length is None else length)
        self.weight, self.length = weight, length or self.width
        self._ignores_constants = length == np.inf
        self.matrix = self._matrix(weight / self.length**2, weight)

    @cached_property
    def _regular(self) -> Matrix:
        return self._matrix(self.weight / min(self.length, self.width) ** 2, self.weight)


class H2(SparsePenalty):
    """The bending energy `weight/2 ‖∇∇(m - mean)‖²`, which ignores affine functions. Collective.

    The space must be continuous and of degree 2 or more. Its functions have kinks between cells,
    which the C⁰ interior penalty method accounts for.
    """

    _instead_of_multigrid = DIRECT  # which does not converge for fourth-order operators
    _ignores_constants = True

    def __init__(self, space: fem.FunctionSpace, weight: float, *, mean: Any = 0.0) -> None:
        super().__init__(space, mean, weight=weight)
        mesh, element = space.mesh, space.ufl_element()
        if space.ufl_element() not in ufl.H1 or element.embedded_subdegree < 2:
            raise ValueError(
                'H2 needs a continuous space of degree 2 or more, such as ("P", 2). '
                "For linear elements use BiLaplacian or Matern."
            )
        u, v, n = ufl.TrialFunction(space), ufl.TestFunction(space), ufl.FacetNormal(mesh)
        hessian = lambda w: ufl.grad(ufl.grad(w))
        kink = lambda w: ufl.jump(ufl.grad(w), n)
        moment = lambda w: ufl.avg(ufl.dot(ufl.dot(hessian(w), n), n))
        degree = 2 * element.embedded_subdegree
        # A wider margin would stiffen quadratic elements, which cannot avoid kinks.
        facets = 1.25 * _kink_penalty(space) * ufl.inner(kink(u), kink(v))
        facets -= ufl.inner(moment(u), kink(v)) + ufl.inner(kink(u), moment(v))
        form = ufl.inner(hessian(u), hessian(v)) * ufl.dx(degree=degree)
        bending = self.workspace.matrix(form + facets * ufl.dS(degree=degree))
        self.weight, self.matrix = weight, Matrix.sum([(weight, bending)])

    @cached_property
    def _regular(self) -> Matrix:
        u, v = ufl.TrialFunction(self.space), ufl.TestFunction(self.space)
        mass = self.workspace.matrix(ufl.inner(u, v) * ufl.dx, facets=True)
        # The lowest bending mode of a free square plate has the eigenvalue 181 / width⁴.
        return Matrix.sum([(1.0, self.matrix), (100 * self.weight / self.width**4, mass)])


def _kink_penalty(space: fem.FunctionSpace) -> Any:
    """What the trace inequality needs to keep the form semidefinite, on cells of any shape."""
    mesh, degree = space.mesh, space.ufl_element().embedded_subdegree
    d, simplex = mesh.topology.dim, mesh.ufl_cell().is_simplex
    normal = ufl.dot(ufl.FacetNormal(mesh), ufl.Jacobian(mesh))
    thinness = 1 / ufl.sqrt(ufl.dot(normal, normal))  # one over the cell's height above the facet
    if not simplex:
        return d * (degree + 1) ** 2 * ufl.avg(thinness)
    if d > 1 and mesh.ufl_domain().is_piecewise_linear_simplex_domain():
        ratio = ufl.FacetArea(mesh) / ufl.CellVolume(mesh)
    else:
        ratio = d**1.5 * thinness  # at least that ratio
    return (d + 1) * (degree - 1) * (degree - 2 + d) / (2 * d) * ufl.avg(ratio)
