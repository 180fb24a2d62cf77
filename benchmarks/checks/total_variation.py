"""Total variation against H¹ on a blocky log conductivity, each at its best weight."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 32, 32), ("P", 1))
form = lambda u, v, p: (ufl.exp(p.m) * ufl.inner(ufl.grad(u), ufl.grad(v)) - 10 * v) * ufl.dx
pde = fi.Steady(form, V, {"m": fi.Field(V)}, bcs=[fi.dirichlet(V, 0.0)])
truth = {"m": lambda x: 1.0 * (np.abs(x[:2] - 0.5) < 0.26).all(axis=0)}
data = fi.simulate(pde, fi.random_points(V.mesh, 400, 0), truth, sigma=0.002, seed=1)

for penalty, least in ((fi.TotalVariation(V, 1.0), 2e-7), (fi.H1(V, 1.0), 1e-8)):
    problem = fi.Problem(pde, data, prior={"m": penalty})
    sweep = fi.sweep_weights(problem, least * 2.0 ** np.arange(8))
    errors = [problem.space.norm(x - problem.pack(truth)) for x in sweep.x]
    best = np.argmin(errors)
    assert sweep.converged and 0 < best < len(errors) - 1, errors
    weight = sweep.table["weight"][best]
    iterations = fi.minimize(fi.with_weight(problem, weight)).iterations
    name = type(penalty).__name__
    print(f"{name}: error {errors[best]:.4f} at the weight {weight:.2g}, {iterations} iterations")
