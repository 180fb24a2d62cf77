"""Problems on coarse meshes whose PDEs have exact solutions.

Each function gives a `Case`. Its readings are those of the exact solution, so a fit to them misses
the truth by the discretisation error alone. benchmarks/checks/discretization.py uses them too.
"""

from typing import Any, NamedTuple

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import avg, div, dot, dx, grad, inner, jump, pi, sin

import fem_inverse as fi

COMM = MPI.COMM_WORLD
HALVES = (lambda x: x[0] < 1e-9, lambda x: x[1] > -1e-9)


class Case(NamedTuple):
    model: Any
    where: Any
    exact: np.ndarray
    truth: dict

    def problem(self, sigma=1e-4, seed=None, **options):
        """The problem with exact readings, or with noisy ones if there is a seed."""
        noise = 0 if seed is None else np.random.default_rng(seed).normal(0, sigma, self.exact.size)
        return fi.Problem(
            self.model, fi.Measurements(self.where, self.exact + noise, sigma), **options
        )

    def ratios(self, sigma=1e-4):
        """For each unknown, the estimated shift over the true one."""
        fit = fi.minimize(self.problem(sigma))
        shift = fi.discretization_shift(fit)
        assert shift.converged and not shift.caveats, shift
        return {name: shift[name] / (true - fit[name]) for name, true in self.truth.items()}


def sensors(dimension, count=20):
    return np.random.default_rng(0).uniform(0.1, 0.9, (count, dimension))


def box(cells, dimension=2, cell_type=None):
    if dimension == 1:
        return mesh.create_unit_interval(COMM, cells)
    create = mesh.create_unit_square if dimension == 2 else mesh.create_unit_cube
    return create(COMM, *[cells] * dimension, *[cell_type] * bool(cell_type))


def bump(domain):
    return np.prod([sin(pi * x) for x in ufl.SpatialCoordinate(domain)])


def bump_at(points):
    return np.sin(np.pi * points).prod(axis=1)


def unknown(start=1.3):
    return fi.Scalar(start, log=True)


def heat(cells=24, steps=50, scheme="backward_euler", dimension=2):
    """A sine that decays, with an unknown diffusivity."""
    V = fem.functionspace(domain := box(cells, dimension), ("P", 1))
    model = fi.Transient(
        lambda u, u_t, v, p, t: (u_t * v + p.k * inner(grad(u), grad(v))) * dx,
        V,
        {"k": unknown(0.08)},
        times=np.linspace(0, 1, steps + 1),
        initial=bump(domain),
        bcs=[fi.dirichlet(V, 0.0)],
        scheme=scheme,
    )
    points, times = sensors(dimension), np.linspace(0.1, 1, 10)
    exact = np.outer(np.exp(-0.1 * dimension * np.pi**2 * times), bump_at(points))
    return Case(model, fi.Points(points, times), exact.ravel(), {"k": 0.1})


def poisson(cells=8, dimension=2, element=("P", 1), cell_type=None, measure=dx):
    V = fem.functionspace(domain := box(cells, dimension, cell_type), element)
    source = dimension * pi**2 * bump(domain)
    form = lambda u, v, p: (p.k * inner(grad(u), grad(v)) - source * v) * measure
    model = fi.Steady(form, V, {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)])
    return Case(model, fi.Points(x := sensors(dimension)), bump_at(x), {"k": 1.0})


def nonlinear(cells=8, dimension=2):
    """A conductivity k + a u²."""
    V = fem.functionspace(domain := box(cells, dimension), ("P", 1))
    source = -div((1 + 2 * bump(domain) ** 2) * grad(bump(domain)))
    form = lambda u, v, p: ((p.k + p.a * u**2) * inner(grad(u), grad(v)) - source * v) * dx
    model = fi.Steady(form, V, {"k": unknown(), "a": unknown()}, bcs=[fi.dirichlet(V, 0.0)])
    return Case(model, fi.Points(x := sensors(dimension)), bump_at(x), {"k": 1.0, "a": 2.0})


def elasticity(cells=8):
    V = fem.functionspace(domain := box(cells), ("P", 1, (2,)))
    stress = lambda u, mu: 2 * mu * ufl.sym(grad(u)) + 3 * div(u) * ufl.Identity(2)
    load = -div(stress(ufl.as_vector([1, -2]) * bump(domain), 1))
    form = lambda u, v, p: (inner(stress(u, p.mu), grad(v)) - dot(load, v)) * dx
    model = fi.Steady(form, V, {"mu": unknown()}, bcs=[fi.dirichlet(V, 0.0)])
    where = fi.Points(x := sensors(2), component=[[0, 1]])
    return Case(model, where, np.outer(bump_at(x), [1, -2]).ravel(), {"mu": 1.0})


def l_shape(cells):
    square = mesh.create_rectangle(COMM, [(-1, -1), (1, 1)], (2 * cells, 2 * cells))
    left, top = (mesh.locate_entities(square, 2, half) for half in HALVES)
    return mesh.create_submesh(square, 2, np.union1d(left, top))[0]


def corner(cells=8, degree=1, angle=1.5 * np.pi, domain=None):
    """The harmonic function r^λ sin λθ with λ = π / angle, for an L-shape or for half of a slit.

    The unknown is a source, whose true value is zero.
    """
    slit, power = angle > 1.9 * np.pi, np.pi / angle
    if slit:
        domain = mesh.create_rectangle(COMM, [(-1, 0), (1, 1)], (2 * cells, cells))
    domain = domain or l_shape(cells)
    V, (x, y) = fem.functionspace(domain, ("P", degree)), ufl.SpatialCoordinate(domain)
    turn = ufl.atan2(-x - y, y - x) + 3 * pi / 4  # θ, with its jump outside the domain
    value = (x * x + y * y) ** (power / 2) * sin(power * turn)
    walls = lambda x: (x[0] > -1e-9) | (x[0] < -1 + 1e-9) | (x[1] > 1 - 1e-9)
    where = walls if slit else None
    form = lambda u, v, p: (inner(grad(u), grad(v)) - p.q * v) * dx
    model = fi.Steady(form, V, {"q": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, value, where)])
    z = (sensors(2) * [2, 1] - [1, 0]) @ [1, 1j]
    return Case(model, fi.Points(np.c_[z.real, z.imag]), (z**power).imag, {"q": 0.0})


def layers(cells=10, edge=0.41):
    """Two materials whose interface lies inside a cell."""
    V = fem.functionspace(domain := box(cells, 1), ("P", 1))
    x, edge_at = ufl.SpatialCoordinate(domain)[0], fem.Constant(domain, edge)
    form = lambda u, v, p: ufl.conditional(x < edge_at, 1, p.k) * u.dx(0) * v.dx(0) * dx
    model = fi.Steady(form, V, {"k": unknown(0.2)}, bcs=[fi.dirichlet(V, x)])
    points = sensors(1)[:, 0]
    kink = edge / (edge + (1 - edge) / 0.1)
    return Case(model, fi.Points(points), np.interp(points, [0, edge, 1], [0, kink, 1]), {"k": 0.1})


def stokes(cells=4, bubbles=False):
    """Taylor-Hood or MINI elements, with conditions on subspaces and the pressure pinned."""
    domain = box(cells)
    linear, quadratic, bubble = (
        basix.ufl.element(name, "triangle", n) for name, n in [("P", 1), ("P", 2), ("Bubble", 3)]
    )
    scalar = basix.ufl.enriched_element([linear, bubble]) if bubbles else quadratic
    element = basix.ufl.mixed_element([basix.ufl.blocked_element(scalar, (2,)), linear])
    W, stream = fem.functionspace(domain, element), bump(domain) ** 2 / pi
    flow = ufl.as_vector([stream.dx(1), -stream.dx(0)])
    force = -div(grad(flow)) + grad(bump(domain))

    def form(w, test, p):
        (u, pressure), (v, q) = ufl.split(w), ufl.split(test)
        terms = p.nu * inner(grad(u), grad(v)) - pressure * div(v) - q * div(u) - dot(force, v)
        return terms * dx(degree=4)

    pin = fi.dirichlet(W.sub(1), 0.0, lambda x: x[0] + x[1] < 1e-9)
    model = fi.Steady(form, W, {"nu": unknown()}, bcs=[fi.dirichlet(W.sub(0), 0.0), pin])
    x = sensors(2)
    exact = np.sin(np.pi * x[:, 0]) ** 2 * np.sin(2 * np.pi * x[:, 1])
    return Case(model, fi.Points(x, component=0), exact, {"nu": 1.0})


def interior_penalty(cells=8, dimension=2, penalty=8.0, fixed=False):
    """Discontinuous elements, with a penalty and a quadrature degree that suit degree 1 only."""
    V = fem.functionspace(domain := box(cells, dimension), ("DG", 1))
    n, source = ufl.FacetNormal(domain), dimension * pi**2 * bump(domain)
    h = fem.Constant(domain, 1 / cells) if fixed else ufl.CellDiameter(domain)

    def form(u, v, p):
        inside = penalty / avg(h) * jump(u) * jump(v)
        inside -= dot(avg(grad(u)), jump(v, n)) + dot(avg(grad(v)), jump(u, n))
        outside = 2 * penalty / h * u * v - dot(grad(u), n) * v - dot(grad(v), n) * u
        volume = (p.k * inner(grad(u), grad(v)) - source * v) * dx(degree=2)
        return volume + p.k * inside * ufl.dS(degree=2) + p.k * outside * ufl.ds(degree=2)

    model = fi.Steady(form, V, {"k": unknown()})
    return Case(model, fi.Points(x := sensors(dimension)), bump_at(x), {"k": 1.0})


def darcy(cells=6):
    """Raviart-Thomas fluxes with piecewise constant pressures, which are read."""
    parts = [basix.ufl.element("RT", "triangle", 1), basix.ufl.element("DG", "triangle", 0)]
    W = fem.functionspace(domain := box(cells), basix.ufl.mixed_element(parts))

    def form(w, test, p):
        (flux, u), (tau, v) = ufl.split(w), ufl.split(test)
        balance = (div(flux) - 2 * pi**2 * bump(domain)) * v
        return (dot(flux, tau) / p.k - u * div(tau) + balance) * dx(degree=3)

    model = fi.Steady(form, W, {"k": unknown()})
    return Case(model, fi.Points(x := sensors(2), component=2), bump_at(x), {"k": 1.0})


def artificial_diffusion(cells=20):
    """Transport that is stabilised by a diffusion of the order of the cells' size."""
    V = fem.functionspace(domain := box(cells, 1), ("P", 1))
    h, source = ufl.CellDiameter(domain), bump(domain).dx(0) - 0.1 * bump(domain).dx(0).dx(0)
    form = lambda u, v, p: ((p.k + h / 2) * u.dx(0) * v.dx(0) + (u.dx(0) - source) * v) * dx
    model = fi.Steady(form, V, {"k": unknown(0.2)}, bcs=[fi.dirichlet(V, 0.0)])
    return Case(model, fi.Points(x := sensors(1)), bump_at(x), {"k": 0.1})
