"""Recover a conductivity field from noisy temperatures at points.

The temperature solves div(exp(m) grad u) = 0. It is 0 on the lowest boundary and 1 on the highest,
and there is no flux through the rest.
"""

import argparse
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
geometry = parser.add_mutually_exclusive_group()
geometry.add_argument("--n", type=int, default=64, help="cells a side of the unit square")
geometry.add_argument("--small", dest="n", action="store_const", const=8, help="the same as --n 8")
geometry.add_argument("--mesh", type=Path, help="a Gmsh or XDMF mesh; data are simulated on it")
parser.add_argument("--data", type=Path, metavar="CSV", help="readings: x, y, value, sigma")
parser.add_argument("--laplace", action="store_true", help="add the posterior's uncertainty")
parser.add_argument("--out", type=Path, default=Path("out/heat_conductivity"), metavar="DIR")
args = parser.parse_args()

comm = MPI.COMM_WORLD
report = fi.Report(args.out, comm)
if args.mesh:
    domain = fi.read_mesh(args.mesh, comm).mesh
else:
    domain = mesh.create_unit_square(comm, args.n, args.n)
V, M = fem.functionspace(domain, ("P", 2)), fem.functionspace(domain, ("P", 1))

low, high = fi.bounding_box(domain)
up, size = domain.geometry.dim - 1, max(high - low)
height = (ufl.SpatialCoordinate(domain)[up] - low[up]) / (high[up] - low[up])
ends = [fi.dirichlet(V, height, fi.extreme_facets(domain, up, side)) for side in ("low", "high")]
pde = fi.models.heat_conduction(V, fi.Field(M), bcs=ends, dx=ufl.dx(degree=4))


def truth(x):
    """A good conductor beside a poor one."""
    spots = [(low + share * (high - low))[:, None] for share in (0.35, 0.7)]
    good, poor = (np.exp(-40 * ((x[: up + 1] - c) ** 2).sum(axis=0) / size**2) for c in spots)
    return good - poor


if args.mesh and not args.data:
    sensors = fi.random_points(domain, 300, seed=0)
    data = fi.simulate(pde, sensors, {"m": truth}, sigma=0.002, seed=1)
    prior = fi.Matern(M, std=0.5, length=0.5 * size)
else:
    data = fi.read_measurements(args.data or Path(__file__).parent / "data/conductivity.csv")
    prior = fi.Matern(M, std=0.5, length=0.5 * size) if args.mesh else fi.BiLaplacian(M, 0.1, 0.5)

fit = fi.minimize(fi.Problem(pde, data, prior={"m": prior}))
report.print(fit)
fit.plot(report / "fit.png")
fit.write(report / "fit.vtu")
summary = {"cost": fit.cost, "converged": fit.converged, "iterations": fit.iterations}
if args.laplace:
    posterior = fi.laplace(fit)
    report.print(posterior)
    posterior.plot(report / "laplace.png")
    fi.write_paraview(report / "laplace.vtu", {"standard deviation": posterior.std["m"]})
    summary |= {"eigenvalues": posterior.eigenvalues[:50], "rank": posterior.rank}
    summary["converged"] &= posterior.converged
report.summary(**summary)
