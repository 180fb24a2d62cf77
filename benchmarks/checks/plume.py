"""The inputs that `sizes.py` times: a plume in a wind, and data for the other methods."""

import tempfile
from pathlib import Path

import basix.ufl
import meshio
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dot, grad

import fem_inverse as fi
from fem_inverse.models.allen_cahn import semilinear, tracking

FOLDER = tempfile.TemporaryDirectory()
OUT, dx = Path(FOLDER.name), ufl.dx(degree=2)
TRUTH = {"m": lambda x: np.sin(3 * x[0]) * np.cos(4 * x[1]) / 2}


def space(cells):
    n, shape = round((cells / 2) ** 0.5), mesh.CellType.quadrilateral
    domain = mesh.create_rectangle(MPI.COMM_SELF, [[0, 0], [2, 1]], [2 * n, n], shape)
    return fem.functionspace(domain, ("Q", 1))


def plume(u, v, k, wind, source):
    return (k * dot(grad(u), grad(v)) + (wind * u.dx(0) + u - source) * v) * dx


def observed(V, form, unknowns, truth, prior, sensors=60, times=None):
    walls, where = [fi.dirichlet(V, 0.0)], fi.random_points(V.mesh, sensors, seed=0)
    if times is None:
        model = fi.Steady(form, V, unknowns, bcs=walls)
    else:
        evolving = lambda u, u_t, v, p, t: u_t * v * dx + form(u, v, p)
        model = fi.Transient(evolving, V, unknowns, times=times, bcs=walls, scheme="backward_euler")
        where = fi.Points(where, times=times[1:])
    return fi.Problem(model, fi.simulate(model, where, truth, sigma=0.005, seed=1), prior=prior)


def field(cells, prior=lambda V: fi.Matern(V, 0.5, 0.7), bounds=(None, None), **options):
    """The log diffusivity is an unknown field."""
    V, form = space(cells), lambda u, v, p: plume(u, v, ufl.exp(p.m) / 5, 1, 1)
    return observed(V, form, {"m": fi.Field(V, bounds=bounds)}, TRUTH, {"m": prior(V)}, **options)


def source(cells, bounds=(None, None), sensors=300):
    """The source is an unknown field, so the problem is linear."""
    V, form = space(cells), lambda u, v, p: plume(u, v, 0.2, 1, p.m)
    return observed(
        V, form, {"m": fi.Field(V, bounds=bounds)}, TRUTH, {"m": fi.L2(V, 1.0)}, sensors
    )


def scalars(cells):
    """The diffusivity, the wind and the source are three unknown numbers."""
    ranges = {"k": (0.15, 0.3), "wind": (0.6, 1.4), "f": (0.6, 1.4)}
    unknowns = {name: fi.Scalar(np.mean(ends), bounds=ends) for name, ends in ranges.items()}
    form = lambda u, v, p: plume(u, v, p.k, p.wind, p.f)
    return observed(space(cells), form, unknowns, {"k": 0.2, "f": 0.9}, {})


def control(cells, f=ufl.sinh, bounds=(-5, 15)):
    V = space(cells)
    x, y = ufl.SpatialCoordinate(V.mesh)
    model = semilinear(V, fi.Field(V, bounds=bounds), f, dx=dx, bcs=[fi.dirichlet(V, 0.0)])
    return fi.Problem(model, cost=tracking(x * y - 0.5, dx=dx), prior={"u": fi.L2(V, 1e-3)})


def with_multiplier(cells):
    """A block state: the source is as strong as it takes to give the plume a mean of 0.1."""
    V = space(cells)
    R = fem.functionspace(V.mesh, basix.ufl.real_element(V.mesh.basix_cell(), ()))
    form = lambda u, v, p: plume(u[0], v[0], ufl.exp(p.m) / 5, 1, u[1]) + (u[0] - 0.1) * v[1] * dx
    W, walls = ufl.MixedFunctionSpace(V, R), [fi.dirichlet(V, 0.0)]
    return read(fi.Steady(form, W, {"m": fi.Field(V)}, bcs=walls), V, component=0)


def read(model, M, **where):
    """The problem of finding the field m of a model from 60 sensors."""
    sensors = fi.Points(fi.random_points(M.mesh, 60, seed=0), **where)
    data = fi.simulate(model, sensors, TRUTH, sigma=0.005, seed=1)
    return fi.Problem(model, data, prior={"m": fi.Matern(M, 0.5, 0.7)})


def steady(cells, coarser=1, periodic=False, absorption=0):
    """The plume, with its field on a coarser mesh, periodic in x, or oscillating in time."""
    V = space(cells)
    M = V if coarser == 1 else space(cells / coarser)
    form = lambda u, v, p: plume(u, v, ufl.exp(p.m) / 5, 1, 1 - absorption * u)
    bcs = [fi.dirichlet(V, 0.0, (lambda x: abs(x[1] - 0.5) > 0.4999) if periodic else None)]
    bcs += [fi.periodic(V, lambda x: np.isclose(x[0], 2), [-2, 0])] if periodic else []
    return read(fi.Steady(form, V, {"m": fi.Field(M)}, bcs=bcs), M)


def drum(cells):
    V, times = space(cells), np.linspace(0, 1, 41)
    form = lambda u, u_t, u_tt, v, p, t: u_tt * v * dx + plume(u, v, ufl.exp(p.m) / 5, 0, 1)
    options = {"times": times, "scheme": "midpoint"}
    model = fi.Transient(form, V, {"m": fi.Field(V)}, bcs=[fi.dirichlet(V, 0.0)], **options)
    return read(model, V, times=times[10::10])


def creep(cells):
    """An internal variable at the quadrature points relaxes towards the state."""
    V, times = space(cells), np.linspace(0, 1, 11)
    Q = fem.functionspace(V.mesh, basix.ufl.quadrature_element(V.mesh.basix_cell(), degree=2))

    def form(w, w_old, tests, p, t):
        (u, q), (v, r) = w, tests
        return plume(u, v, ufl.exp(p.m) / 5, 1, t + q) + (q - w_old[1] - ufl.tanh(u - q)) * r * dx

    W, walls = ufl.MixedFunctionSpace(V, Q), [fi.dirichlet(V, 0.0)]
    model = fi.Incremental(form, W, {"m": fi.Field(V)}, times=times, bcs=walls)
    return read(model, V, times=times[5::5], component=0)


def survey(sources):
    """Each experiment has a point source at another place."""
    V = space(2000)
    at = lambda p: fi.point_measure(V.mesh, p.at)
    form = lambda u, v, p: plume(u, v, ufl.exp(p.m) / 5, 1, 0) - v * at(p)
    unknowns = {"m": fi.Field(V), "at": fi.Scalar([1, 0.5])}
    model = fi.Steady(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)])
    sensors, places = (fi.random_points(V.mesh, n, seed=i) for i, n in enumerate((20, sources)))
    models = {str(i): model.fix(at=place) for i, place in enumerate(places)}
    data = {n: fi.simulate(m, sensors, TRUTH, sigma=0.05, seed=int(n)) for n, m in models.items()}
    return fi.Problem(models, data, prior={"m": fi.Matern(V, 0.5, 0.7)})


def candidates(cells, count):
    fit = fitted(field(cells))
    return fit, fi.random_points(fit["m"].function_space.mesh, count, seed=2)


def through_scipy(problem):
    f = fi.for_scipy(problem)
    return f.hessian_product(f.start, f.gradient(f.start))


def fitted(problem):
    return fi.minimize(problem, progress=False)


def cloud(n):
    x = np.random.default_rng(0).random((n, 2))
    return x, np.random.default_rng(1).normal(np.exp(-8 * (x[:, 0] - x[:, 1] ** 2) ** 2), 0.05)


def table_file(rows):
    np.savetxt(OUT / "t.csv", np.column_stack(cloud(rows)), "%.6g", ";", header="x;y;value")
    return OUT / "t.csv"


def mesh_file(cells):
    domain = space(cells).mesh
    quads = domain.geometry.dofmaps[0][:, [0, 1, 3, 2]]
    tags = {f"gmsh:{kind}": [1 + np.arange(len(quads)) % 3] for kind in ("physical", "geometrical")}
    grid = meshio.Mesh(domain.geometry.x, [("quad", quads)], cell_data=tags)
    grid.write(OUT / "m.msh", "gmsh22", binary=False)
    return OUT / "m.msh"


def derivatives(problem):
    point = problem.at()
    return point.hessian(point.gradient)


def unfitted(cells):
    """A Fit that costs little to make."""
    return fi.minimize(field(cells, sensors=1), tolerance=0.1, progress=False)


def round_trip(fit):
    fi.save(fit, OUT / "fit.h5")
    return fi.load(OUT / "fit.h5", fit.problem)


def scan(pixels):
    return fi.Scan.simulate(fi.phantom(round(pixels**0.5)), share=0.4, sigma=0.01, seed=3)


def measured(problem):
    """The problem with its readings declared as real, so that the mesh's error is checked."""
    ((name, data),) = problem.data.items()
    return problem.replace(data=fi.Measurements(problem.observations[name], data.values, 0.005))


def places(fit, count):
    return fi.Points(fi.random_points(fit.problem.model().V.mesh, count, seed=3))


def with_places(cells, count=10, build=field, method=lambda fit: fit):
    """A result for real readings, and points to predict."""
    fit = fitted(measured(build(cells)))
    return method(fit), places(fit, count)


def evolving(cells, times=None, noise=None, readings=10):
    """The plume builds up, and 20 sensors follow it. Without `times` it chooses its steps."""
    V, unknowns = space(cells), {"k": fi.Scalar(0.3, log=True), "f": fi.Scalar(1.2)}
    form = lambda u, u_t, v, p, t: u_t * v * dx + plume(u, v, p.k, 1, p.f)
    steps = {"times": [0, 1]} if times is None else {"times": times, "scheme": "sdirk2"}
    model = fi.Transient(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)], **steps)
    where = fi.Points(fi.random_points(V.mesh, 20, seed=0), np.linspace(0.1, 1, readings))
    own = {"sigma": 0.005} if noise is None else {"noise": noise}
    return fi.Problem(model, fi.simulate(model, where, {"k": 0.2, "f": 1.0}, seed=1, **own))


def noisy(readings, noise):
    return evolving(200, np.linspace(0, 1, 21), noise, readings // 20)


def history(knots):
    """The strength of the source is an unknown series in time."""
    V, times = space(500), np.linspace(0, 1, knots)
    strength = lambda p: fi.time_series(V.mesh, times, p.f)
    form = lambda u, u_t, v, p, t: u_t * v * dx + plume(u, v, 0.2, 1, strength(p))
    unknowns, walls = {"f": fi.Scalar(np.ones(knots))}, [fi.dirichlet(V, 0.0)]
    model = fi.Transient(form, V, unknowns, times=times, bcs=walls, scheme="backward_euler")
    where = fi.Points(fi.random_points(V.mesh, 5, seed=0), np.linspace(0.1, 1, 10))
    data = fi.simulate(model, where, {"f": 1 + np.sin(6 * times)}, sigma=0.005, seed=1)
    return fi.Problem(model, data, prior={"f": fi.SmoothInTime(times, 1.0, 0.3, mean=1.0)})


def to_refine(sharpness):
    """A first mesh, and the problem on any mesh with readings so many times as precise as 0.005."""
    fine = scalars(20_000)
    where = fine.observations["data"]
    data = fi.Measurements(where, fine.model().predict(where, k=0.2, f=0.9), 0.005 / sharpness)

    def problem_on(domain):
        V, form = fem.functionspace(domain, ("P", 1)), lambda u, v, p: plume(u, v, p.k, p.wind, p.f)
        return fi.Problem(fi.Steady(form, V, fine.parameters, bcs=[fi.dirichlet(V, 0.0)]), data)

    return problem_on, mesh.create_rectangle(MPI.COMM_SELF, [[0, 0], [2, 1]], [8, 4])


def rivals(cells):
    problem = scalars(cells)
    return {"free": fitted(problem), "known wind": fitted(problem.fix(wind=1.0))}


def wenner(count):
    """The electrodes of a level line, and all its Wenner arrays with spacings of up to 6."""
    rows = [[a, a + 3 * s, a + s, a + 2 * s] for s in range(1, 7) for a in range(count - 3 * s)]
    return np.column_stack([2.0 * np.arange(count), np.zeros(count)]), np.array(rows)


def profile_file(count):
    electrodes, rows = wenner(count)
    with (OUT / "line.dat").open("w") as file:
        np.savetxt(file, electrodes, "%g", header=f"{count}\n# x z", comments="")
        table = np.column_stack([rows + 1, np.ones(len(rows))])
        np.savetxt(file, table, "%g", header=f"{len(rows)}\n# a b m n r", comments="")
    return OUT / "line.dat"


def ground(count):
    electrodes, rows = wenner(count)
    section = fi.models.section_mesh(MPI.COMM_SELF, electrodes)
    V, M = fem.functionspace(section, ("P", 2)), fem.functionspace(section, ("DG", 0))
    model = fi.models.resistivity(V, electrodes, rows, fi.Field(M, 10.0, log=True))
    ohms = model.predict(
        fi.Output(), rho=lambda x: 10 * np.exp(np.tanh(-x[1] / 3) * np.sin(x[0] / 9))
    )
    line = fi.ResistivityProfile(electrodes, rows, ohms)
    prior = {"rho": fi.H1(M, 4.0, mean=np.log(10))}
    return fi.Problem(*fi.models.apparent_resistivity(model, line), prior=prior)


def tank(across):
    """16 electrodes, with currents and voltages between neighbours."""
    disc, tags = fi.models.disc_with_electrodes(
        MPI.COMM_SELF, 1, 16, cells=across // 8, across=across
    )
    V, units = fem.functionspace(disc, ("P", 1)), np.eye(16)
    unknowns = {
        "conductivity": fi.Field(V, 1.0, log=True),
        "impedance": fi.Scalar(np.full(16, 0.01)),
    }
    model = fi.models.complete_electrode(V, tags, unknowns).fix(impedance=np.full(16, 0.01))
    pairs = [[i, j, (j + 1) % 16] for i in range(16) for j in range(16)]
    voltages = fi.models.electrode_voltages(model, units - np.roll(units, 1, axis=1), pairs)
    truth = {"conductivity": lambda x: np.exp(TRUTH["m"](x))}
    data = fi.simulate(voltages, fi.Output(), truth, sigma=0.002, seed=1)
    return fi.Problem(voltages, data, prior={"conductivity": fi.Matern(V, 0.5, 0.7)})


def through_emcee(problem):
    import emcee

    f = fi.for_scipy(problem)
    start = f.start * (1 + 0.01 * np.random.default_rng(0).normal(size=(8, len(f.start))))
    return emcee.EnsembleSampler(8, len(f.start), f.log_probability).run_mcmc(start, 10)


def through_torch(problem):
    import torch

    m = torch.zeros(problem.space.size, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(fi.for_torch(problem)(m=m), m)


def through_jax(problem):
    import jax

    cost = fi.for_jax(problem)
    return jax.jit(jax.grad(lambda m: cost(m=m)))(np.zeros(problem.space.size)).block_until_ready()
