"""The CPU time of a fit to a million readings under correlated noise, against white noise.

The model is as cheap as one can be, so that the noise takes as large a share as it can.
"""

import time

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx

import fem_inverse as fi
from fem_inverse.noise import AR1, Exponential, Gaussian

V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, 8), ("P", 3))
times = np.linspace(0, 1, 101)
model = fi.Transient(
    lambda u, ut, v, p, t: (ut * v + p.k * u.dx(0) * v.dx(0) - p.f * v) * dx,
    V,
    {"k": fi.Scalar(0.5, log=True), "f": fi.Scalar(8.0)},
    times=times,
    bcs=[fi.dirichlet(V, 0.0)],
    scheme="backward_euler",
)
where, sigma = fi.Points(np.linspace(0.01, 0.99, 10_000), times[1:]), fi.Scalar(0.3, log=True)
values = fi.simulate(model, where, {"k": 0.3, "f": 10.0}, noise=AR1(0.1, 0.7), seed=0).values


def seconds(noise):
    problem = fi.Problem(model, fi.Measurements(where, values, noise=noise))
    problem.at().gradient  # noqa: B018 (this compiles the forms and locates the sensors)
    best = np.inf
    for _ in range(3):
        start = time.process_time()
        assert fi.minimize(problem, progress=False).converged
        best = min(best, time.process_time() - start)
    return best


known, estimated = seconds(Gaussian(0.1)), seconds(Gaussian(sigma))
ratios = {
    "AR1, known": seconds(AR1(0.1, 0.7)) / known,
    "AR1, estimated": seconds(AR1(sigma, fi.Scalar(0.5, bounds=(-1, 1)))) / estimated,
    "Exponential, estimated": seconds(Exponential(sigma, fi.Scalar(0.02, log=True))) / estimated,
}
if MPI.COMM_WORLD.rank == 0:
    print(f"white: {known:.2f} s if σ is known, and {estimated:.2f} s if it is estimated")
    print("\n".join(f"{name}: {ratio:.2f} times that" for name, ratio in ratios.items()))
assert max(ratios.values()) <= 2
