"""Heat conduction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from numpy.typing import ArrayLike

from ..fem.boundary import Dirichlet
from ..fem.fields import Field
from ..fem.model import Steady, Transient
from ..parameters import Scalar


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
    cells: int = 16,
    steps: int = 150,
) -> Transient:
    """A slab whose front face, x = 0, takes a pulse of heat from t = 0 to `pulse`.

    Both faces lose heat. The temperature is scaled so that without losses it would rise to 1.

    Args:
        span: The first and last time that will be read.
        parameters: "diffusivity" and "biot", and any others that the readings need.
        cells: The number of cubic elements.
        steps: The number of time steps after the pulse. They grow as the response slows down.
    """
    if not (thickness > 0 and 0 < pulse < span[1]):
        raise ValueError(
            f"The thickness ({thickness}) and the pulse ({pulse}) must be positive, and the "
            f"readings (up to {span[1]}) must outlast the pulse. Check the units."
        )
    slab = mesh.create_interval(comm, cells, (0.0, thickness))
    V, x = fem.functionspace(slab, ("P", 3)), ufl.SpatialCoordinate(slab)[0]
    depth, duration = fem.Constant(slab, float(thickness)), fem.Constant(slab, float(pulse))

    def form(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        lit = ufl.And(ufl.And(t > 0, t <= duration), x < depth / 2)
        return (
            (u_t * v + p.diffusivity * u.dx(0) * v.dx(0)) * ufl.dx
            + p.diffusivity * p.biot / depth * u * v * ufl.ds
            - ufl.conditional(lit, depth / duration, 0) * v * ufl.ds
        )

    # Lengths that double now and then, rather than grow at every step, share factorisations.
    lengths = np.repeat(2.0 ** np.arange(6), -(-steps // 6))
    after = pulse + (span[1] - pulse) * np.cumsum(lengths) / lengths.sum()
    before = [span[0]] if span[0] < 0 else []
    times = np.concatenate([before, np.linspace(0, pulse, 9), after])
    return Transient(form, V, parameters, times=times, scheme="sdirk2")
