"""The membrane of Aristoff and Bangerth's benchmark for Bayesian inversion."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from ..fem.boundary import dirichlet
from ..fem.expansions import Parameterized, PiecewiseConstant, parameterize
from ..fem.fields import Field
from ..fem.model import Steady

SENSORS = np.array([(i / 14, j / 14) for i in range(1, 14) for j in range(1, 14)])
"""The benchmark's 169 points, in its order."""


def membrane(comm: MPI.Comm, cells: int = 32, regions: int = 8) -> Parameterized:
    """`-div(theta grad u) = 10` on the unit square, clamped at its edge, with bilinear elements.

    The stiffness "theta" is constant on each of `regions` × `regions` squares, with x running
    fastest. The defaults are the benchmark's.
    """
    if not 0 < regions <= cells or cells % regions:
        raise ValueError(f"The cells ({cells}) must be a multiple of the regions ({regions}).")
    square = mesh.create_unit_square(comm, cells, cells, mesh.CellType.quadrilateral)
    V, M = fem.functionspace(square, ("Q", 1)), fem.functionspace(square, ("DG", 0))

    def form(u: Any, v: Any, p: Any) -> Any:
        return (p.theta * ufl.inner(ufl.grad(u), ufl.grad(v)) - 10 * v) * ufl.dx(degree=2)

    def region(x: Any) -> Any:
        return np.floor(regions * x[0]) + regions * np.floor(regions * x[1])

    pde = Steady(form, V, {"theta": Field(M, 1.0)}, bcs=[dirichlet(V, 0.0)])
    return parameterize(pde, theta=PiecewiseConstant(M, region, 1.0, log=True))
