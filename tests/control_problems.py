"""Control problems with known answers, for the tests and for benchmarks/checks/control.py."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from support import COMM, space
from ufl import dx, pi, sin

import fem_inverse as fi
from fem_inverse.models.allen_cahn import allen_cahn, semilinear, tracking

RELU = fi.Network([[[1]], [[50]]], [[0], [0]], "relu")


def laplace(f):
    return ufl.div(ufl.grad(f))


def interpolated(V, expression):
    return fi.Field(V).wrap(fi.Field(V, expression).initial, "f")


def boxed(n, alpha=1e-3):
    """-Δy + y³ = u + source, with a lower bound that varies. Gives the problem and its y and u."""
    V = space(2, n)
    x = ufl.SpatialCoordinate(V.mesh)
    y, wave = sin(pi * x[0]) * sin(pi * x[1]), 20 * sin(2 * pi * x[0]) * sin(pi * x[1])
    lower = -8 - 6 * x[1]
    u, p = ufl.max_value(lower, ufl.min_value(wave, 10)), alpha * wave
    pde = semilinear(
        V,
        fi.Field(V, bounds=(lower, 10)),
        lambda y: y**3,
        source=-laplace(y) + y**3 - u,
        bcs=[fi.dirichlet(V, 0.0)],
        dx=dx(degree=4),
    )
    cost = tracking(y - laplace(p) + 3 * y**2 * p, dx=dx(degree=4))
    return fi.Problem(pde, cost=cost, prior={"u": fi.L2(V, alpha)}), y, u


def kinked(n, alpha=1e-3):
    """-Δy + 50 max(y, 0) = u + source, whose optimal state is zero on the left half.

    There the multiplier χ is 25 and the adjoint has the sign of strong stationarity. So neither
    one-sided derivative vanishes, and the kink holds the state.
    """
    V = space(2, n)
    x = ufl.SpatialCoordinate(V.mesh)
    y = 100 * ufl.max_value(x[0] - 0.5, 0) ** 3 * (1 - x[0]) * sin(pi * x[1])
    u = 10 * sin(pi * x[0]) * sin(pi * x[1])
    z, chi = -alpha * u, ufl.conditional(x[0] > 0.5, 50, 25)
    source, walls = -laplace(y) + 50 * y - u, [fi.dirichlet(V, 0.0)]
    pde = semilinear(V, fi.Field(V), RELU, source=source, bcs=walls, dx=dx(degree=2))
    cost = tracking(y + laplace(z) - chi * z, dx=dx(degree=4))
    return fi.Problem(pde, cost=cost, prior={"u": fi.L2(V, alpha)}), y, u


def phases(n, f=None):
    """The problem of demos/allen_cahn_control.py; `f` takes the place of the double well."""
    V = fem.functionspace(mesh.create_rectangle(COMM, [(0, 0), (2, 2)], (n, n)), ("P", 1))
    x, g = V.tabulate_dof_coordinates().T - 1, fem.Function(V)
    outline = 0.6 + 0.12 * np.cos(3 * np.arctan2(x[1], x[0]))
    g.x.array[:] = np.tanh((outline - np.hypot(x[0], x[1])) / 0.04)
    u, options = fi.Field(V, 50 * g, bounds=(-50, 50)), {"guess": g, "dx": dx(degree=4)}
    pde = allen_cahn(V, u, **options) if f is None else semilinear(V, u, f, **options)
    return fi.Problem(pde, cost=tracking(g), prior={"u": fi.L2(V, 1e-5)})


def hidden_nonlinearity(dimension, n, sensors, seed=0):
    """Fit a network through the PDE, to readings with 1% noise from a mesh that is twice as fine.

    Gives the fit, and its relative errors over the states seen: in L², and in the maximum norm.
    """
    start = fi.Network.random([1, 5, 1], seed=0)
    unknowns = {"w": fi.Scalar(start.parameters, scale=1), "power": fi.Scalar(1.0)}

    def hidden(y, sin=sin):
        return 2 * y**3 + 4 * sin(2 * y)

    def model(cells, f):
        V = space(dimension, cells, ("P", 2))

        def form(y, v, p):
            return (ufl.inner(ufl.grad(y), ufl.grad(v)) + (f(y, p) - p.power) * v) * dx(degree=4)

        return fi.Steady(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)])

    true = model(2 * n, lambda y, p: hidden(y))
    learned = model(n, lambda y, p: 10 * fi.network_term(start, y, weights=p.w))
    points = np.random.default_rng(0).uniform(0.05, 0.95, (sensors, dimension))
    powers = {str(power): dimension * power for power in (-18, -12, -7, -3, 3, 7, 12, 18)}
    data = {
        name: fi.simulate(true, points, {"power": power}, sigma=0.01, seed=100 * seed + number)
        for number, (name, power) in enumerate(powers.items())
    }
    models = {name: learned.fix(power=power) for name, power in powers.items()}
    problem = fi.Problem(models, data, prior={"w": fi.Normal(0, 3)})
    fit = fi.minimize(problem, max_iterations=2000, progress=False)
    seen = np.concatenate([d.values for d in data.values()])
    y = np.linspace(seen.min(), seen.max(), 200)
    error = 10 * start.with_parameters(fit["w"])(y) - hidden(y, np.sin)
    return fit, [
        np.linalg.norm(error, p) / np.linalg.norm(hidden(y, np.sin), p) for p in (2, np.inf)
    ]
