"""The membrane of Aristoff and Bangerth's benchmark for Bayesian inversion."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from fem_inverse.fem.boundary import dirichlet
from fem_inverse.fem.expansions import PiecewiseConstant, parameterize
from fem_inverse.fem.fields import Field
from fem_inverse.fem.model import Steady
from fem_inverse.problem.measurements import Measurements
from fem_inverse.problem.observations import Points
from fem_inverse.problem.parameterized import Parameterized
from fem_inverse.problem.priors.prior import Normal
from fem_inverse.spaces import Array

SENSORS = np.array([(i / 14, j / 14) for i in range(1, 14) for j in range(1, 14)])
"""The benchmark's 169 points, in its order."""
SIGMA = 0.05
PRIOR = Normal(4.0, 2.0)
"""The benchmark's prior, `exp(-(ln θ)²/8) dθ`, as a density of ln θ. Its mean is not zero."""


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


def true_stiffness(regions: int = 8) -> Array:
    """1, with one soft square and one stiff one."""
    centres = (np.arange(regions) + 0.5) / regions
    soft, stiff = (1.0 * (np.abs(centres - middle) <= 0.125) for middle in (0.25, 0.75))
    return 10 ** (np.outer(stiff, stiff) - np.outer(soft, soft)).ravel()


def simulated_readings(comm: MPI.Comm, cells: int = 128, regions: int = 8) -> Measurements:
    """Readings like the benchmark's: of the true stiffness on a finer mesh, and free of noise."""
    sensors = Points(SENSORS)
    values = membrane(comm, cells, regions).predict(sensors, theta=true_stiffness(regions))
    return Measurements(sensors, values, SIGMA)
