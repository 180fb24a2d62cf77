"""Cells that move and divide."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.fem.model import Transient
from fem_inverse.problem.unknowns import Scalar


def scratch_assay(
    comm: MPI.Comm,
    positions: ArrayLike,
    density: ArrayLike,
    duration: float,
    parameters: dict[str, Scalar],
    *,
    capacity: float = 1.7e-3,
    refinement: int = 2,
) -> Transient:
    """The density u of cells that close a scratch: `u_t = (D (u/K)^m u_x)_x + r u (1 - u/K)`.

    No cells cross the first or the last position. See Jin, Shah, Penington, McCue, Chopin and
    Simpson, Reproducibility of scratch assays is affected by the initial degree of confluence,
    J. Theor. Biol. 390, 2016.

    Args:
        positions, density: The density at t = 0, linear between these increasing positions.
        parameters: The diffusivity "D" and the growth rate "r" make it the Fisher-KPP model. With
            the exponent "m" too, it is the Porous-Fisher model.
        capacity: The density K at which growth stops; by default that of PC-3 cells in 1/µm².
        refinement: The number of quadratic elements from one position to the next.
    """
    x, start = np.ravel(positions).astype(float), np.ravel(density).astype(float)
    if not (len(x) == len(start) > 1 and (np.diff(x) > 0).all() and (start >= 0).all()):
        raise ValueError(
            "Give at least two increasing positions, and for each a density that is not negative."
        )
    line = mesh.create_interval(comm, refinement * (len(x) - 1), (0.0, len(x) - 1.0))
    line.geometry.x[:, 0] = np.interp(line.geometry.x[:, 0], np.arange(len(x)), x)
    V, K = fem.functionspace(line, ("P", 2)), fem.Constant(line, float(capacity))
    initial = fem.Function(V)
    initial.interpolate(lambda points: np.interp(points[0], x, start))

    def form(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        # Elements may undershoot at a front, and a negative density has no power.
        D = p.D * (ufl.max_value(u, 0) / K) ** p.m if "m" in p else p.D
        return (u_t * v + D * u.dx(0) * v.dx(0) - p.r * u * (1 - u / K) * v) * ufl.dx

    return Transient(form, V, parameters, times=[0, duration], initial=initial)
