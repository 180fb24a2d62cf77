"""Thin-plate smoothing of scattered data."""

from collections.abc import Callable
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.fem.direct import Direct
from fem_inverse.fem.fields import Field
from fem_inverse.fem.priors.penalties import H2, L2
from fem_inverse.problem.measurements import Measurements
from fem_inverse.problem.observations import Points
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Scalar
from fem_inverse.spaces import Array

CELLS = {1: 1000, 2: 256**2, 3: 16**3}
"""By dimension, the most cells that a box is cut into by default."""

FLAT = 1e14
"""Points whose covariance has a larger condition number lie in one plane, up to rounding."""


def _points(data: Measurements) -> Array:
    """The points that have a value, provided that they fix the affine part of the surface."""
    if not isinstance(data, Measurements) or not isinstance(points := data.observation, Points):
        raise TypeError("A thin plate takes readings at points: Measurements(points, values).")
    if len(points.x) != len(data.values) or points.x.shape[1] > 3:
        raise ValueError(
            f"There are {len(data.values)} values for points of shape {points.x.shape}. Give one "
            "row of up to three coordinates for each value."
        )
    x = points.x[~np.isnan(data.values) & np.isfinite(points.x).all(axis=1)]
    if len(x) <= x.shape[1] or np.linalg.cond(np.atleast_2d(np.cov(x.T))) > FLAT:
        raise ValueError(
            f"The {len(x)} points with a value do not span {x.shape[1]} dimensions, so they leave "
            "the plate's tilt open. Add points, or drop a coordinate."
        )
    return x


def thin_plate(
    domain: mesh.Mesh,
    data: Measurements,
    *,
    degree: int = 2,
    bounds: tuple[Any, Any] = (None, None),
) -> Problem:
    """The problem of smoothing point readings by a surface "u" that bends little. Collective.

    The penalty is the H² seminorm of the domain scaled to unit volume, so weights have no units.
    Find one with `choose_weight`, or set it with `with_weight`.

    Args:
        data: The readings. Where they have no noise level, it becomes the unknown "sigma".
        degree, bounds: Those of the Lagrange elements, and on their nodal values.
    """
    _points(data)
    V, d = fem.functionspace(domain, ("P", degree)), domain.topology.dim
    present = data.values[np.isfinite(data.values)]
    if data.sigma is None:
        data = data.with_values(data.values, Scalar(present.std() or 1.0, log=True))
    level, (lower, upper) = Field(V, present.mean()), bounds
    start = level.initial
    start = start if lower is None else np.maximum(start, level.flatten(lower))
    start = start if upper is None else np.minimum(start, level.flatten(upper))
    volume = domain.comm.allreduce(L2(V, 1.0).precision(np.ones((1, level.block.size))).sum())
    # The seminorm ignores a constant mean, which keeps the digits of data with a large offset.
    bending = H2(V, volume ** (4 / d - 1), mean=level.initial)
    return Problem(Direct(Field(V, start, bounds=bounds)), data, prior={"u": bending})


def thin_plate_on_box(
    comm: MPI.Comm,
    data: Measurements,
    box: ArrayLike | None = None,
    *,
    cells: int | None = None,
    **options: Any,
) -> Callable[[float], Problem]:
    """`thin_plate` as a function of the mesh size, for `choose_weight` to tie to the weight.

    Args:
        box: Its lowest and its highest corner; by default the least box around the points.
        cells: About the most squares or cubes to cut it into, however small the mesh size.
        **options: Passed to `thin_plate`.
    """
    d = _points(data).shape[1]
    x = data.observation.x  # type: ignore[attr-defined]
    corners = [np.nanmin(x, axis=0), np.nanmax(x, axis=0)] if box is None else box
    low, high = np.reshape(corners, (2, d)).astype(float)
    if not (low < high).all():
        raise ValueError(f"box must be its lowest corner and then its highest, not {box!r}.")
    sides = (high - low) / np.prod(high - low) ** (1 / d)
    finest = (cells or CELLS[d]) ** (-1 / d)

    @lru_cache(maxsize=1)
    def cut(*counts: int) -> Problem:
        if d == 1:
            domain = mesh.create_interval(comm, counts[0], [low[0], high[0]])
        else:
            create = mesh.create_rectangle if d == 2 else mesh.create_box
            domain = create(comm, [low, high], counts)
        return thin_plate(domain, data, **options)

    # The small offset keeps rounding from adding a cell where the size divides a side.
    return lambda h: cut(*(max(ceil(side / max(h, finest) - 1e-9), 2) for side in sides))
