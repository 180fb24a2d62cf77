"""Quadratic penalties for fields."""

from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from ..parameters import Parameter
from ..priors import Action, Quadratic
from ..spaces import Array, Mask
from ..stepping.memory import Budget
from .assembly import Matrix
from .fields import entries_of
from .points import bounding_box
from .solvers import Pool
from .workspace import Workspace

JACOBI = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-13, "ksp_atol": 0}


class FieldPenalty(Quadratic):
    """What the penalties share: sums of the mass, stiffness and boundary mass matrices."""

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

    def check(self, name: str, parameter: Parameter) -> None:
        if getattr(parameter, "space", None) != self.space:
            raise ValueError(
                f"The prior for {name!r} must be built on that Field's function space."
            )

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
        if mass and pool.traits.iterative:
            pool = Pool.shared(self.workspace, none, facets, JACOBI, Budget(), True)
        factorization, halo = pool.factorize(None, lambda: matrix), self.halo
        padding = [(0, 0), (0, halo.size - halo.owned)]
        return lambda b: factorization.solve(np.pad(b, padding) if padding[1][1] else b)[
            :, : halo.owned
        ]


class H1(FieldPenalty):
    """The penalty `weight/2 (‖∇(m - mean)‖² + ‖m - mean‖²/length²)`. Collective.

    `length=np.inf` gives the seminorm. On a discontinuous space the squared jumps, divided by the
    cell size, count as gradient. `mean` is given like the value of a `Field`.
    """

    def __init__(
        self, space: fem.FunctionSpace, weight: float, *, length: float = 1.0, mean: Any = 0.0
    ) -> None:
        super().__init__(space, mean, weight=weight, length=length)
        self.weight, self.length = weight, length
        self.matrix = self._matrix(weight / length**2, weight)

    def precision(self, x: Array) -> Array:
        return self._times(self.matrix, x)

    @cached_property
    def _regular(self) -> Matrix:
        """The matrix, with enough mass that constants do not make it nearly singular."""
        low, high = bounding_box(self.space.mesh)
        return self._matrix(self.weight / min(self.length, max(high - low)) ** 2, self.weight)

    @cached_property
    def _covariance(self) -> Action:
        return self._inverse(self._regular)

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return self._covariance if free is None else self._inverse(self._regular, free)


class L2(FieldPenalty):
    """The penalty `weight/2 ‖m - mean‖²`. Collective."""

    def __init__(self, space: fem.FunctionSpace, weight: float, *, mean: Any = 0.0) -> None:
        super().__init__(space, mean, weight=weight)
        self.weight, self.matrix = weight, self._matrix(weight)

    def precision(self, x: Array) -> Array:
        return self._times(self.matrix, x)

    @cached_property
    def _covariance(self) -> Action:
        return self._inverse(self.matrix, mass=True)

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return self._covariance if free is None else self._inverse(self.matrix, free, mass=True)
