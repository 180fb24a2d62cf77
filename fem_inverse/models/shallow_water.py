"""The nonlinear shallow-water equations in one and two dimensions, by discontinuous Galerkin.

The state is the level of the surface, then the components of the discharge per unit width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx import mesh as meshes
from mpi4py import MPI
from numpy.typing import ArrayLike
from ufl import dot, grad, inner, outer, sqrt

from fem_inverse.fem.fields import Field
from fem_inverse.fem.forms.interpolation import as_expression
from fem_inverse.fem.forms.series import time_series
from fem_inverse.fem.geometry import tag_groups
from fem_inverse.fem.model import Steady, Transient
from fem_inverse.problem.unknowns import Scalar

GRAVITY = 9.81
SLACK_FRICTION, SLACK_WAVES = 1e-3, 0.05
"""The speed of the water is rounded off below these Froude numbers, so that it has second
derivatives at rest. In the friction that changes the physics, so the number is small. In the speed
of waves it only adds numerical diffusion."""
DRY = (
    "The water dries out (see shallowest=), which this model cannot follow. Raise the level, "
    "lower the bed or weaken the forcing; next to a bore, use degree=0."
)
TOO_FAST = (
    "The time step breaks the CFL limit: a wave would cross more than a cell can hold. Take "
    'shorter steps, or scheme="sdirk2".'
)


@dataclass(frozen=True)
class Boundary:
    """A part of the boundary: a function of the coordinates, or facets. As it is, a free outflow.

    The values of its subclasses are numbers, UFL expressions, or functions of `(p)` or `(p, t)`.
    """

    where: Any

    def outside(self, level: Any, q: Any, n: Any, read: Any, t: Any) -> tuple[Any, Any]:
        """The level and discharge beyond it, from those inside. `read` makes a value UFL."""
        return level, q


@dataclass(frozen=True)
class Wall(Boundary):
    """Nothing passes, and the water slips along it."""

    def outside(self, level: Any, q: Any, n: Any, read: Any, t: Any) -> tuple[Any, Any]:
        return level, q - 2 * dot(q, n) * n


@dataclass(frozen=True)
class Inflow(Boundary):
    """A discharge per unit width that enters at right angles; if supercritical, at a level."""

    discharge: Any
    level: Any = None

    def outside(self, level: Any, q: Any, n: Any, read: Any, t: Any) -> tuple[Any, Any]:
        given = -read(self.discharge) * n
        if self.level is None:  # mirrored, so that exactly this much enters
            return level, 2 * given - dot(q, n) * n
        return read(self.level), given


@dataclass(frozen=True)
class Level(Boundary):
    """A given level of the surface, where the flow is subcritical."""

    level: Any

    def outside(self, level: Any, q: Any, n: Any, read: Any, t: Any) -> tuple[Any, Any]:
        return read(self.level), dot(q, n) * n


@dataclass(frozen=True)
class Tide(Level):
    """The level `level + amplitude sin(2πt/period - phase)`."""

    amplitude: Any
    period: Any
    phase: Any = 0.0

    def outside(self, level: Any, q: Any, n: Any, read: Any, t: Any) -> tuple[Any, Any]:
        if t is None:
            raise ValueError("A tide needs a transient model. Give times=, or use a Level.")
        mean, q = super().outside(level, q, n, read, t)
        angle = 2 * np.pi * t / read(self.period) - read(self.phase)
        return mean + read(self.amplitude) * ufl.sin(angle), q


def shallow_water(
    mesh: meshes.Mesh,
    parameters: Mapping[str, Scalar | Field] | None = None,
    *,
    level: Any,
    discharge: Any = 0.0,
    bed: Any = 0.0,
    manning: Any = None,
    friction: Any = None,
    zones: Any = None,
    boundaries: Sequence[Boundary] = (),
    times: ArrayLike | None = None,
    degree: int = 1,
    scheme: str | None = "ssprk2",
    shallowest: Any = None,
    **options: Any,
) -> Steady | Transient:
    """`h_t + div q = 0`, `q_t + div(q q/h) + g h grad(h + bed) = -K q|q|/h^(7/3)`. Collective.

    Units are metres and seconds. Coefficients are numbers, Functions, UFL expressions, or
    functions of `(p)` that give one, and so may be unknown. `options` go to the model.

    Args:
        level, discharge: The initial state; without `times`, the guess at the steady one.
        manning: Manning's n, so that `K = g n²`.
        friction: K itself, in place of `manning`.
        zones: Cell tags. Then n or K has one entry for each tag, in increasing order.
        boundaries: Where they overlap the later one holds. The rest is a wall.
        degree: 0 is first order and free of overshoots at a bore; 1 is second order.
        scheme: As for `Transient`. The explicit default keeps bores free of overshoots, and steps
            through `times`. None lets the library choose implicit steps.
        shallowest: The depth that counts as dry; by default 1% of that under `level`.
    """
    d = mesh.topology.dim
    if d not in (1, 2) or mesh.geometry.dim != d or degree not in (0, 1):
        raise ValueError("Shallow water needs a mesh of a line or a plane, and degree 0 or 1.")
    if manning is not None and friction is not None:
        raise ValueError("Give either manning= or friction=, which is g times its square.")
    if times is None and not boundaries:
        raise ValueError("Between walls any level is steady. Give boundaries=, or times=.")
    if mesh.comm.size > 1 and not mesh.comm.allreduce(mesh.topology.index_map(d).num_ghosts):
        raise ValueError("The mesh has no ghost cells. Build it with GhostMode.shared_facet.")
    V, n = fem.functionspace(mesh, ("DG", degree, (1 + d,))), ufl.FacetNormal(mesh)
    sides, ds = _sides(mesh, [Wall(None), *boundaries])
    dx, ds, dS = (measure(degree=2 * degree + 1) for measure in (ufl.dx(mesh), ds, ufl.dS(mesh)))
    masks = None if zones is None else _masks(mesh, zones)

    def reader(p: Any, t: Any = None) -> Any:
        def read(value: Any, shape: tuple[int, ...] = ()) -> Any:
            if callable(value) and not isinstance(value, ufl.core.expr.Expr):
                needed = sum(a.default is a.empty for a in signature(value).parameters.values())
                if needed == 2 and t is None:
                    raise ValueError("Only friction and boundaries of a transient model take t.")
                value = value(p, t) if needed == 2 else value(p)
            if shape == (1,) and getattr(value, "ufl_shape", None) == ():
                value = [value]
            return as_expression(value, mesh, shape, "a coefficient of the shallow-water model")

        return read

    def parts(u: Any) -> tuple[Any, Any]:
        return u[0], ufl.as_vector([u[1 + i] for i in range(d)])

    def balance(u: Any, v: Any, p: Any, t: Any = None) -> Any:
        read, (eta, q), (w, z) = reader(p, t), parts(u), parts(v)
        b = read(bed)
        h = eta - b
        # With the pressure as g h grad(level), a lake at rest is exact over any bed.
        form = -(dot(q, grad(w)) + inner(outer(q, q) / h, grad(z))) * dx
        form += GRAVITY * h * dot(grad(eta), z) * dx
        if (given := friction if manning is None else manning) is not None:
            K = read(given) if masks is None else dot(read(given, masks.ufl_shape), masks)
            size = sqrt(dot(q, q) + SLACK_FRICTION**2 * GRAVITY * h**3)
            K = K if manning is None else GRAVITY * K**2
            form += K * size * h ** (-7 / 3) * dot(q, z) * dx
        here, there = ((eta(side), q(side), h(side)) for side in "+-")
        mass, momentum, push = _fluxes(here, there, n("+"))
        form += (mass * ufl.jump(w) + dot(momentum, ufl.jump(z)) + dot(push, ufl.avg(z))) * dS
        for tag, side in sides.items():
            beyond, flow = side.outside(eta, q, n, read, t)
            mass, momentum, push = _fluxes((eta, q, h), (beyond, flow, beyond - b), n)
            form += (mass * w + dot(momentum + push / 2, z)) * ds(tag)
        return form

    def start(p: Any) -> Any:
        q = reader(p)(discharge, (d,))
        return ufl.as_vector([reader(p)(level), *(q[i] for i in range(d))])

    def depth(u: Any, p: Any) -> Any:
        return u[0] - reader(p)(bed)

    def wet(u: Any, p: Any) -> Any:
        # Velocities blow up before the depth is zero, and would hide the cause.
        least = depth(start(p), p) / 100 if shallowest is None else reader(p)(shallowest)
        return depth(u, p) > least

    requires = {DRY: wet}
    if times is None:
        steady = lambda u, v, p: balance(u, v, p)
        return Steady(steady, V, parameters, guess=start, requires=requires, **options)
    if scheme == "ssprk2":
        grid, width = np.asarray(times, dtype=float), _widths(mesh) / (2 * degree + 1)
        step = time_series(mesh, grid, np.diff(grid, append=grid[-1]))

        def stable(u: Any, p: Any) -> Any:
            q, h = parts(u)[1], depth(u, p)
            return step * _speed(dot(q, q) / h**2, h) <= width

        requires[TOO_FAST] = stable

    def form(u: Any, u_t: Any, v: Any, p: Any, t: Any) -> Any:
        return inner(u_t, v) * dx + balance(u, v, p, t)

    options |= {"times": times, "initial": start, "scheme": scheme, "requires": requires}
    return Transient(form, V, parameters, **options)


def _speed(squared_velocity: Any, h: Any) -> Any:
    """The speed of the fastest wave."""
    return sqrt(squared_velocity + SLACK_WAVES**2 * GRAVITY * h) + sqrt(GRAVITY * h)


def _fluxes(here: tuple, there: tuple, n: Any) -> tuple[Any, Any, Any]:
    """Rusanov's fluxes of mass and momentum, and the push of the jump in level.

    Over a continuous bed the push is the jump of `g h²/2`, so bores move at the right speed.
    """
    (eta0, q0, h0), (eta1, q1, h1) = here, there
    u0, u1, h = dot(q0, n) / h0, dot(q1, n) / h1, (h0 + h1) / 2
    speed = _speed((u0**2 + u1**2) / 2, h)
    mass = (dot(q0 + q1, n) - speed * (eta1 - eta0)) / 2
    return mass, (u0 * q0 + u1 * q1 - speed * (q1 - q0)) / 2, GRAVITY * h * (eta1 - eta0) * n


def _sides(mesh: meshes.Mesh, boundaries: Sequence[Boundary]) -> tuple[dict[int, Boundary], Any]:
    """The boundaries that hold somewhere, by their tags in a measure."""
    dimension = mesh.topology.dim - 1
    mesh.topology.create_connectivity(dimension, dimension + 1)
    facets = meshes.exterior_facet_indices(mesh.topology)
    tags = np.zeros(len(facets), np.int32)
    for tag, boundary in enumerate(boundaries):
        where = facets if boundary.where is None else boundary.where
        if callable(where):
            where = meshes.locate_entities_boundary(mesh, dimension, where)
        elif np.ndim(where) != 1:
            raise TypeError(f"{where!r} marks no facets. For a tag, give facet_tags.find(tag).")
        chosen = np.isin(facets, where)
        if not mesh.comm.allreduce(chosen.sum()):
            raise ValueError(
                f"The {type(boundary).__name__} lies on no boundary facet. Check where=."
            )
        tags[chosen] = tag
    used = sorted(set().union(*mesh.comm.allgather(tags.tolist())))
    marked = meshes.meshtags(mesh, dimension, facets, tags)
    return {tag: boundaries[tag] for tag in used}, ufl.ds(mesh, subdomain_data=marked)


def _by_cell(mesh: meshes.Mesh, values: np.ndarray) -> fem.Function:
    """The function with these values, or rows of them, in the cells."""
    function = fem.Function(fem.functionspace(mesh, ("DG", 0, values.shape[1:] or None)))
    entries = function.x.array.reshape(len(values), *values.shape[1:])
    entries[function.function_space.dofmap.list[:, 0]] = values
    return function


def _masks(mesh: meshes.Mesh, zones: Any) -> fem.Function:
    """One entry for each zone, which is 1 within it."""
    cells = np.arange(len(mesh.geometry.dofmaps[0]))
    masks = 1.0 * np.column_stack([np.isin(cells, group) for group in tag_groups(zones).values()])
    owned = mesh.topology.index_map(mesh.topology.dim).size_local
    misplaced = (masks[:owned].sum(axis=1) != 1).any()
    if zones.dim != mesh.topology.dim or mesh.comm.allreduce(misplaced):
        raise ValueError("Some cells are in no zone, or in two. Give zones= one tag for each cell.")
    return _by_cell(mesh, masks)


def _widths(mesh: meshes.Mesh) -> fem.Function:
    """Twice each cell's size over that of its boundary: a length, or a triangle's inradius."""
    order = {"interval": [0, 1], "triangle": [0, 1, 2]}.get(mesh.topology.cell_name(), [0, 1, 3, 2])
    corners = mesh.geometry.x[mesh.geometry.dofmaps[0][:, order]]
    edges = np.roll(corners, -1, axis=1) - corners
    lengths = np.linalg.norm(edges, axis=2)
    if mesh.topology.dim == 1:
        return _by_cell(mesh, lengths[:, 0])
    twice_area = np.abs(np.cross(corners - corners[:, :1], edges)[..., 2].sum(axis=1))
    return _by_cell(mesh, twice_area / lengths.sum(axis=1))


def tidal_channel(comm: MPI.Comm, *, cells: int = 25, duration: float = 60.0) -> Steady | Transient:
    """The channel of Trappler et al., "Parameter control in the presence of uncertainties".

    It is 100 m long, with a rough rising bed and a wall at its end. At its mouth the level is
    `20 + 5 sin(2πt/P)`. The friction is `K (1 + ripple sin(2πx/100))`, and "K", "P" and "ripple"
    are unknown. Their study takes K = 0.2, P = 15 and ripple = 1 as true, and fits K with none.
    Without friction the ebb nearly bares the far end, and on over 30 cells it does.
    """
    channel = meshes.create_interval(comm, cells, (0.0, 100.0))
    bed = fem.Function(fem.functionspace(channel, ("P", 1)))
    bed.interpolate(lambda y: y[0] / 10 + np.cos(y[0] / 3) / 2 + 3 / (1 + np.exp(150 - 3 * y[0])))
    ripples = fem.Function(bed.function_space)
    ripples.interpolate(lambda y: np.sin(np.pi * y[0] / 50))
    return shallow_water(
        channel,
        {"K": Scalar(0.2, bounds=(0, 1)), "P": Scalar(15.0), "ripple": Scalar(0.0)},
        level=20.0,
        bed=bed,
        friction=lambda p: p.K * (1 + p.ripple * ripples),
        boundaries=[Tide(lambda y: y[0] < 50, 20.0, 5.0, lambda p: p.P)],
        times=np.linspace(0, duration, 1 + int(np.ceil(cells * duration / 4))),
        degree=0,
    )
