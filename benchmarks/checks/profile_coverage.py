"""How often 95% intervals hold the truth, over seeded data sets of -k u'' + r u³ = 10."""

import argparse

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sets", type=int, default=400)
args = parser.parse_args()

ensemble = fi.Ensemble(MPI.COMM_WORLD)
V = fem.functionspace(mesh.create_unit_interval(ensemble.comm, 20), ("P", 1))
truth = {"k": 0.3, "r": 1.0}
model = fi.Steady(
    lambda u, v, p: (p.k * u.dx(0) * v.dx(0) + (p.r * u**3 - 10) * v) * dx,
    V,
    {name: fi.Scalar(value, log=True) for name, value in truth.items()},
    bcs=[fi.dirichlet(V, 0.0)],
)
sensors, middle = fi.Points(np.linspace(0.05, 0.95, 10)), fi.Points([0.5])
wanted = {"k": "k", "r": "r", "u(0.5)": middle}
truth["u(0.5)"] = model.predict(middle)[0]


def covered(seed):
    fit = fi.minimize(fi.Problem(model, fi.simulate(model, sensors, sigma=0.1, seed=seed)))
    intervals = fi.profile(fit, wanted).intervals()
    return [truth[name] in interval for name, interval in intervals.items()]


shares = np.mean(ensemble.map(covered, range(args.sets)), axis=0)
if ensemble.everyone.rank == 0:
    print(", ".join(f"{name}: {share:.2%}" for name, share in zip(wanted, shares, strict=True)))
assert ((shares >= 0.92) & (shares <= 0.98)).all()
