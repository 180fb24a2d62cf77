"""How the core grows: large 3D problems, long runs within a budget, and ensembles.

Each case prints one line of JSON, and runs unchanged under mpirun.
"""

import argparse
import json
import time

import numpy as np
import timing
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

comm = MPI.COMM_WORLD


def timed(call):
    comm.barrier()
    start = time.perf_counter()
    outcome = call()
    comm.barrier()
    return time.perf_counter() - start, outcome


def gradient_seconds(problem, repeats):
    """The best of some costs with gradients, each at a new point, after one that compiles."""
    shifts = 0.01 * np.arange(repeats + 1)
    return min([timed(lambda s=s: problem.at(problem.initial + s).gradient)[0] for s in shifts][1:])


def cube(n):
    """The conductivity problem in 3D, with (2n + 1)³ state unknowns and 30 sensors."""
    domain = mesh.create_unit_cube(comm, n, n, n)
    V, M = (fem.functionspace(domain, ("P", degree)) for degree in (2, 1))
    bcs = [fi.dirichlet(V, ufl.SpatialCoordinate(domain)[2], lambda x: abs(x[2] - 0.5) > 0.4999)]
    pde = fi.models.heat_conduction(V, fi.Field(M), bcs=bcs, dx=ufl.dx(degree=4))
    sensors = np.random.default_rng(0).uniform(0.1, 0.9, (30, 3))
    truth = {"m": lambda x: np.sin(3 * x[0]) * np.cos(4 * x[2]) * x[1]}
    data = fi.simulate(pde, sensors, truth, sigma=0.005, seed=1)
    return fi.Problem(pde, data, prior={"m": fi.Matern(M, std=0.5, length=0.5)})


def gradient(n=50):
    problem = cube(n)
    return {"state_unknowns": (2 * n + 1) ** 3, "seconds": gradient_seconds(problem, 2)}


def fit(n=50):
    problem = cube(n)
    seconds, result = timed(lambda: fi.minimize(problem))
    keys = {"converged": result.converged, "iterations": result.iterations, "cost": result.cost}
    return keys | {"seconds": seconds, "solves": result.counts.solves}


def allen_cahn(domain, steps, budget=None):
    V = fem.functionspace(domain, ("P", 1))

    def form(u, u_t, v, p, t):
        diffusion = ufl.exp(p.m) * ufl.inner(ufl.grad(u), ufl.grad(v))
        return (diffusion + (u_t + 5 * (u**3 - u) - p.q * ufl.cos(9 * t)) * v) * ufl.dx(degree=4)

    unknowns = {"m": fi.Field(V, -2.0), "q": fi.Scalar(1.0)}
    options = {"times": np.linspace(0, 1, steps + 1), "scheme": "backward_euler", "budget": budget}
    return fi.Transient(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)], **options)


def budget(states=0):
    """5,000 nonlinear steps on 2,001 nodes; 0 states means the default budget."""
    limit = fi.Budget(states=states) if states else None
    pde = allen_cahn(mesh.create_unit_interval(comm, 2000), 5000, limit).fix(q=1.0)
    problem = fi.Problem(pde, cost=fi.Functional(lambda u, p: u**2 * ufl.dx, [0.3, 0.6, 1.0]))
    d, before = problem.direction(m=lambda x: 1 + x[0]), timing.peak_megabytes()
    first, point = timed(lambda: (point := problem.at(), point.gradient)[0])
    second, action = timed(lambda: point.hessian(d))
    slope, curvature = problem.space.pair(np.array([point.gradient, action]), d)
    answers = {"cost": point.value, "slope": slope, "curvature": curvature}
    return answers | {"gradient_seconds": first, "hessian_seconds": second, "set_up_mb": before}


def ensemble(experiments=4):
    groups = fi.Ensemble(comm)
    pde = allen_cahn(mesh.create_unit_square(groups.comm, 64, 64), 50)
    models = {str(i): pde.fix(q=1 + i / 10) for i in range(experiments)}
    data = {name: fi.Measurements([[0.4, 0.5]], [0.2], 0.01) for name in models}
    problem = fi.Problem(models, data, ensemble=groups)
    return {"seconds": gradient_seconds(problem, 3), "cost": problem.at().value}


if __name__ == "__main__":
    cases = {case.__name__: case for case in (gradient, fit, budget, ensemble)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("size", type=int, nargs="*", help="cells a side, states or experiments")
    args = parser.parse_args()
    outcome = cases[args.case](*args.size)
    peaks = comm.gather(round(timing.peak_megabytes()))
    if comm.rank == 0:
        print(json.dumps(outcome | {"ranks": comm.size, "peak_mb": peaks}))
