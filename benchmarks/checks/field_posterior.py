"""Laplace and pCN on the conductivity problem, and Matérn fields at a boundary."""

import warnings
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy import linalg

import fem_inverse as fi

READINGS = fi.read_measurements(Path(__file__).parents[2] / "demos/data/conductivity.csv")
warnings.simplefilter("ignore", fi.ConvergenceWarning)  # short chains suffice for a rate


def conductivity(n, data=READINGS):
    square = mesh.create_unit_square(MPI.COMM_SELF, n, n)
    V, M = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))
    y = ufl.SpatialCoordinate(square)[1]
    ends = fi.dirichlet(V, y, lambda x: np.isclose(x[1], 0) | np.isclose(x[1], 1))
    pde = fi.models.heat_conduction(V, fi.Field(M), bcs=[ends], dx=ufl.dx(degree=4))
    return fi.Problem(pde, data, prior={"m": fi.BiLaplacian(M, 0.1, 0.5)})


def dense_eigenvalues_and_std(fit):
    """From the Jacobian itself, one row for each reading."""
    problem = fit.problem
    jacobian = problem.forward.at(fit.x).adjoint(np.diag(problem.noise["data"].weights))
    precision = problem.prior["m"].precision(np.eye(len(fit.x)))
    values = linalg.eigvalsh(jacobian @ linalg.solve(precision, jacobian.T, assume_a="pos"))
    return values[::-1], np.sqrt(linalg.inv(jacobian.T @ jacobian + precision).diagonal())


for n in (16, 64):
    fit = fi.minimize(conductivity(n))
    values, std = dense_eigenvalues_and_std(fit)
    fifty, full = fi.laplace(fit, rank=50), fi.laplace(fit)
    print(
        f"n = {n}: 50 eigenvalues off by {np.abs(fifty.eigenvalues / values[:50] - 1).max():.1e} "
        f"after {fifty.spectrum.actions} actions; at rank {full.rank}, the standard deviation by "
        f"{np.abs(full.std['m'].x.array / std - 1).max():.1e}; "
        f"eigenvalues 1, 2 and 10: {values[[0, 1, 9]]}"
    )

noisier = READINGS.with_values(READINGS.values, sigma=0.05)
for method, step in (("pcn", 0.08), ("laplace_pcn", 0.4)):
    options = {"method": method, "step_size": step, "chains": 1, "warmup": 160, "progress": False}
    sizes = (8, 16, 32, 64)
    rates = [fi.sample(conductivity(n, noisier), 1500, **options).acceptance for n in sizes]
    print(f"{method}, β = {step}, n = {sizes}: acceptance {np.round(rates, 3)}", flush=True)

for domain in (
    mesh.create_unit_interval(MPI.COMM_SELF, 256),
    mesh.create_unit_square(MPI.COMM_SELF, 48, 48),
):
    std = fi.Matern(fem.functionspace(domain, ("P", 1)), 1.0, 0.4).pointwise_std().x.array
    print(f"Matérn in {domain.topology.dim}D: std from {std.min():.3f} to {std.max():.3f}")
