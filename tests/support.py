"""What the tests share: meshes, the contract of a problem, and jobs of their own."""

import fcntl
import json
import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, graph, mesh
from mpi4py import MPI

import fem_inverse as fi

ROOT = Path(__file__).parent.parent
COMM = MPI.COMM_WORLD


@cache
def unit(dimension, n, comm_name="world"):
    """A unit interval, square or cube. Tests share them, as MPI has few communicators."""
    comm = COMM if comm_name == "world" else MPI.COMM_SELF
    make = (mesh.create_unit_interval, mesh.create_unit_square, mesh.create_unit_cube)
    return make[dimension - 1](comm, *[n] * dimension)


def space(dimension, n, element=("P", 1), comm_name="world"):
    return fem.functionspace(unit(dimension, n, comm_name), element)


def from_arrays(cell, cells, x, degree=1, ghosts=False):
    x, cells = np.array(x, float), np.array(cells, np.int64)
    domain = ufl.Mesh(basix.ufl.element("P", cell, degree, shape=x.shape[1:]))
    mine = slice(None if COMM.rank == 0 else 0)
    # ParMETIS fails on so few cells, so deal them out.
    holders = np.add.outer(range(len(cells)), range(COMM.size if ghosts else 1)) % COMM.size
    ranks = graph.adjacencylist(holders[mine].astype(np.int32))
    return mesh.create_mesh(COMM, cells[mine], domain, x[mine], lambda *_: ranks._cpp_object)


def on(axis, *values):
    return lambda x: np.any([np.isclose(x[axis], value) for value in values], axis=0)


def halves(domain):
    """Cell tags: 1 where x < 1/2, and 2 beyond."""
    dimension = domain.topology.dim
    owners = domain.topology.index_map(dimension)
    cells = np.arange(owners.size_local + owners.num_ghosts, dtype=np.int32)
    right = mesh.compute_midpoints(domain, dimension, cells)[:, 0] > 0.5
    return mesh.meshtags(domain, dimension, cells, 1 + right.astype(np.int32))


def integrate(form):
    compiled = fem.form(form)
    return compiled.mesh.comm.allreduce(fem.assemble_scalar(compiled))


def l2_distance(u, exact):
    return np.sqrt(integrate(ufl.inner(u - exact, u - exact) * ufl.dx(degree=8)))


def close(a, b, tolerance=1e-10):
    """Whether two arrays agree on all ranks, relative to the largest entry of the second."""
    error, size = (COMM.allreduce(np.abs(x).max(initial=0), MPI.MAX) for x in (a - b, b))
    return error <= tolerance * size


def noisy(model, observation, sigma=0.05):
    """Measurements that the starting values do not fit, so that every curvature counts."""
    data = fi.simulate(model, observation, sigma=sigma, seed=1)
    return data.with_values(1.3 * data.values + 0.1)


def check_contract(problem):
    """Taylor orders, transposes, symmetry, blocks, Gauss-Newton and the lack of hidden state."""
    space = problem.space
    x = space.clip(problem.initial + 0.03 * space.normal(2))
    check = fi.check_derivatives(problem, x, show=False)
    assert check.passed, check
    directions = space.normal(3, 3)
    mine = x.copy()
    point = problem.at(mine)
    mine += 1.0
    other = problem.at(space.clip(x + 0.05 * directions[0]))
    other.hessian(directions[1])
    fresh = problem.at(x)
    assert point.value == fresh.value
    assert close(point.gradient, fresh.gradient, 1e-12)
    for exact in (True, False):
        one_by_one = np.array([fresh.hessian(d, exact) for d in directions])
        assert close(point.hessian(directions, exact), one_by_one)
    forward = problem.forward.at(x)
    tangents = forward.tangent(directions)
    assert close(tangents[1], forward.tangent(directions[1]))
    loads = problem.forward.codomain.normal(4, 3)
    assert close(forward.adjoint(loads)[2], forward.adjoint(loads[2]))
    if len(problem.noise) == len(problem.experiments) and not problem.noise_unknowns:
        readings = problem.forward.codomain
        predicted = readings.split(forward.value)
        weights = readings.join({k: n.precisions(predicted[k]) for k, n in problem.noise.items()})
        prior = problem.penalty.at(x).curvature(np.ones(1), directions, True)
        assert close(point.gauss_newton(directions), forward.adjoint(weights * tangents) + prior)


def _environment(variables):
    # What this process's MPI has put in the environment would make a new job join it.
    return {k: v for k, v in os.environ.items() if not k.startswith(("PMI", "HYDRA"))} | variables


def start(arguments, **variables):
    """Start Python on one rank, and give the running process."""
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=_environment(variables))


def launch(arguments, ranks=1, timeout=300, cwd=ROOT, **variables):
    """Run Python in a job of its own, and give the finished process."""
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    command = ["timeout", str(timeout), *launcher, sys.executable, *map(str, arguments)]
    with open(__file__) as lock:
        if ranks > 1:  # Two parallel jobs at once would spin on each other's cores.
            fcntl.flock(lock, fcntl.LOCK_EX)
        return subprocess.run(
            command, capture_output=True, text=True, cwd=cwd, env=_environment(variables)
        )


def script(code, ranks=1, **options):
    return launch(["-c", textwrap.dedent(code)], ranks, **options)


def demo(name, *arguments, out, ranks=1):
    """Run a demo, and give its summary."""
    job = launch([ROOT / "demos" / f"{name}.py", *arguments, "--out", out], ranks)
    assert job.returncode == 0, job.stderr
    assert list(out.glob("*.png"))
    return json.loads((out / "summary.json").read_text())


# The start of a script: a small nonlinear problem.
LINE = """
import resource, numpy as np, ufl
from dolfinx import fem, mesh
from mpi4py import MPI
import fem_inverse as fi

def line(cells=8, steps=2):
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, cells), ("P", 1))
    def form(u, u_t, v, p, t):
        return ((u_t + u**3 - 1) * v + ufl.exp(p.m) * u.dx(0) * v.dx(0)) * ufl.dx
    times, bcs = np.linspace(0, 1, steps + 1), [fi.dirichlet(V, 0.0)]
    pde = fi.Transient(form, V, {"m": fi.Field(V)}, times=times, bcs=bcs, scheme="backward_euler")
    return fi.Problem(pde, fi.Measurements([0.3], [0.2], 0.01), prior={"m": fi.H1(V, 1.0)})
"""
