"""Smooth scattered data with a thin plate, whose weight and mesh choose themselves.

Without --data the readings are of sin(2πx² + 3πy) exp(x³ + y), at random points of the unit square.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.models.thin_plate import thin_plate_on_box

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--points", type=lambda n: int(float(n)), metavar="N", help="by default 1e6")
parser.add_argument("--sigma", type=float, metavar="S", help="the noise level; by default 1")
parser.add_argument("--data", type=Path, metavar="CSV", help="x, value, and y and z if they apply")
parser.add_argument("--small", action="store_true", help="10,000 points")
parser.add_argument("--out", type=Path, default=Path("out/thin_plate"), metavar="DIR")
args = parser.parse_args()
if args.data and (args.points, args.sigma) != (None, None):
    parser.error("--points and --sigma are for simulated readings, not for --data")
if any(value is not None and not value > 0 for value in (args.points, args.sigma)):
    parser.error("--points and --sigma must be positive")

report = fi.Report(args.out, MPI.COMM_WORLD)
if args.data:
    data, box = fi.read_measurements(args.data), None
else:
    rng, sigma = np.random.default_rng(0), args.sigma or 1.0
    x, y = rng.random((2, args.points or (10**4 if args.small else 10**6)))
    exact = np.sin(2 * np.pi * x**2 + 3 * np.pi * y) * np.exp(x**3 + y)
    data = fi.Measurements(np.column_stack([x, y]), rng.normal(exact, sigma), sigma)
    box = [(0, 0), (1, 1)]

choice = fi.choose_weight(thin_plate_on_box(MPI.COMM_WORLD, data, box), "self_consistent")
report.print(choice)
choice.plot(report / "surface.png")
fi.write_paraview(report / "surface.vtu", {"u": choice["u"]})

summary = {"weight": choice.weight, "residual": choice.residual, "converged": choice.converged}
if not args.data:
    summary["error"] = np.sqrt(np.mean((choice.problem.forward.at(choice.x).value - exact) ** 2))
    report.print(f"  root-mean-square error at the points  {summary['error']:.3g}")
report.summary(**summary)
