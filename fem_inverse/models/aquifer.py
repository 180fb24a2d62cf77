"""Groundwater flow to a well."""

from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from fem_inverse.fem.boundary import dirichlet
from fem_inverse.fem.model import Transient
from fem_inverse.problem.unknowns import Scalar

INNER, OUTER = 1e-3, 1e4
"""The radii of the well and of the aquifer, relative to the nearest and the farthest piezometer.
The well is then a line, and the cone of depression reaches the rim in no real test."""

STEPS, EARLIER = 4, 2
"""The time steps in each doubling of time, and the doublings before the first reading. They give
Theis's solution to about 1e-4 of the fall of the head."""


def pumping_test(
    comm: MPI.Comm,
    thickness: float,
    rate: float,
    distances: Any,
    times: Any,
    parameters: dict[str, Scalar],
    *,
    cells: int = 36,
) -> Transient:
    """The change of head h at the distance r from a well that pumps a confined aquifer from t = 0.

    It solves `H Ss h_t = k H (r h_r)_r / r - h / c`, which gives the solutions of Theis and, with a
    leaky cover, of Hantush and Jacob. Any consistent units will do.

    Args:
        thickness, rate: The aquifer's thickness H, and the volume pumped in unit time.
        distances, times: Those of the piezometers, and the times at which they are read.
        parameters: The conductivity "k", the specific storage "Ss" and, if the cover leaks, its
            resistance "c".
        cells: The number of cubic elements, which grow in proportion to the distance.
    """
    near, far, duration = np.min(distances), np.max(distances), np.max(times)
    if not (
        min(thickness, near, duration) > 0 and np.isfinite([thickness, far, duration, rate]).all()
    ):
        raise ValueError(
            f"The thickness ({thickness}), the distances ({distances}) and the duration "
            f"({duration}) must be positive, and these and the rate ({rate}) finite."
        )
    well, rim = INNER * near, OUTER * far
    ray = mesh.create_unit_interval(comm, cells)
    ray.geometry.x[:, 0] = well * (rim / well) ** ray.geometry.x[:, 0]
    V, r = fem.functionspace(ray, ("P", 3)), ufl.SpatialCoordinate(ray)[0]
    H, Q = (fem.Constant(ray, float(value)) for value in (thickness, rate))

    def form(h: Any, h_t: Any, v: Any, p: Any, t: Any) -> Any:
        flow = H * (p.Ss * h_t * v + p.k * h.dx(0) * v.dx(0))
        leak = h / p.c * v if "c" in p else 0
        return (flow + leak) * r * ufl.dx + Q / (2 * np.pi) * v * ufl.ds

    held = dirichlet(V, 0.0, lambda x: x[0] > rim * (1 - 1e-9))
    # The cone grows alike in each doubling of time, whatever the aquifer, and so do these steps.
    first = np.min(times, where=np.greater(times, 0), initial=duration)
    ends = duration / 2.0 ** np.arange(np.ceil(np.log2(duration / first)) + EARLIER, -1, -1)
    steps = np.interp(
        np.arange(STEPS * len(ends) + 1) / STEPS, np.arange(len(ends) + 1), [0, *ends]
    )
    return Transient(form, V, parameters, times=steps, bcs=[held], scheme="sdirk3")
