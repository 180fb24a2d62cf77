"""Heat conduction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.fem.boundary import Dirichlet
from fem_inverse.fem.fields import Field
from fem_inverse.fem.model import Steady, Transient
from fem_inverse.problem.unknowns import Scalar


def heat_conduction(
    V: fem.FunctionSpace,
    m: Field | Scalar,
    *,
    bcs: Sequence[Dirichlet] = (),
    source: Any = 0.0,
    times: ArrayLike | None = None,
    dx: Any = ufl.dx,
    **options: Any,
) -> Steady | Transient:
    """`u_t - div(exp(m) grad u) = source`, with the log-conductivity "m" unknown.

    There is no flux where `bcs` say nothing. Without `times` it is the steady state. `options` go
    to `Steady` or `Transient`.
    """

    def steady(u: Any, v: Any, p: Any) -> Any:
        return (ufl.exp(p.m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - source * v) * dx

    def transient(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        return u_t * v * dx + steady(u, v, p)

    if times is None:
        return Steady(steady, V, {"m": m}, bcs=bcs, **options)
    return Transient(transient, V, {"m": m}, times=times, bcs=bcs, **options)


def laser_flash(
    comm: MPI.Comm,
    thickness: float,
    pulse: float,
    span: tuple[float, float],
    parameters: dict[str, Scalar],
    *,
    radius: float | None = None,
    spot: float | None = None,
    cells: int = 16,
    steps: int | None = None,
) -> Transient:
    """A slab or a disc whose front face, x = 0, takes a pulse of heat from t = 0 to `pulse`.

    All faces lose heat. The temperature is scaled so that without losses it would rise to the
    intensity, or to 1 if there is none.

    Args:
        span: The first and last time that will be read.
        parameters: "diffusivity", "biot" (by the thickness), optionally "intensity", and any
            others that the readings need.
        radius: Makes it an axisymmetric disc, with the coordinates (x, r).
        spot: The radius of the laser's spot on the disc; by default it covers the face.
        cells: The number of cubic elements through the thickness; half as many span the radius.
        steps: By default the library chooses the time steps. A number fixes how many follow the
            pulse; they grow as the response slows down.
    """
    if not (thickness > 0 and 0 < pulse < span[1]):
        raise ValueError(
            f"The thickness ({thickness}) and the pulse ({pulse}) must be positive, and the "
            f"readings (up to {span[1]}) must outlast the pulse. Check the units."
        )
    spot = radius if spot is None else spot
    if radius is None and spot is None:
        body, share = mesh.create_interval(comm, cells, (0.0, thickness)), 1.0
    elif radius is not None and spot is not None and 0 < spot <= radius:
        body, share = _disc(comm, thickness, radius, spot, cells), (spot / radius) ** 2
    else:
        raise ValueError(f"The spot ({spot}) must be positive and within the radius ({radius}).")
    V, x = fem.functionspace(body, ("P", 3)), ufl.SpatialCoordinate(body)
    sizes = (thickness, pulse, thickness / pulse / share, spot or 0)
    depth, duration, flux, edge = (fem.Constant(body, float(size)) for size in sizes)
    r, front = 1, ufl.FacetNormal(body)[0] < -0.5
    if radius is not None:
        r, front = x[1], ufl.And(front, x[1] < edge)

    def form(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        lit = ufl.And(ufl.And(t > 0, t <= duration), front)
        return (
            (u_t * v + p.diffusivity * ufl.inner(ufl.grad(u), ufl.grad(v))) * r * ufl.dx
            + p.diffusivity * p.biot / depth * u * v * r * ufl.ds
            - p.get("intensity", 1) * ufl.conditional(lit, flux, 0) * v * r * ufl.ds
        )

    before = [span[0]] if span[0] < 0 else []
    if steps is None:
        return Transient(form, V, parameters, times=[*before, 0, pulse, span[1]])
    # Lengths that double now and then, rather than grow at every step, share factorisations.
    lengths = np.repeat(2.0 ** np.arange(6), -(-steps // 6))
    after = pulse + (span[1] - pulse) * np.cumsum(lengths) / lengths.sum()
    times = np.concatenate([before, np.linspace(0, pulse, 9), after])
    return Transient(form, V, parameters, times=times, scheme="sdirk2")


def _disc(comm: MPI.Comm, thickness: float, radius: float, spot: float, cells: int) -> mesh.Mesh:
    """Half of a disc's cross-section, with a line of nodes at the edge of the spot."""
    rings, corners = max(2, cells // 2), [(0.0, 0.0), (thickness, radius)]
    disc = mesh.create_rectangle(comm, corners, (cells, rings), mesh.CellType.quadrilateral)
    if spot < radius:
        nearest = np.clip(round(rings * spot / radius), 1, rings - 1) * radius / rings
        r = disc.geometry.x[:, 1]
        r[:] = np.interp(r, [0, nearest, radius], [0, spot, radius])
    return disc
