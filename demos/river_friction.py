"""Manning's n from the depths along a steady, subcritical reach of a river.

The table has the columns x_m, depth_m, bed_m and discharge_m2_per_s. Without one, the depths are
those of MacDonald's exact solution for n = 0.03, with 2 mm of noise.
"""

import argparse
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.integrate import cumulative_simpson

import fem_inverse as fi
from fem_inverse.models.shallow_water import GRAVITY, Inflow, Level, shallow_water

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="CSV", help="the survey; else simulated")
parser.add_argument("--small", action="store_true", help="a coarse mesh")
parser.add_argument("--out", type=Path, default=Path("out/river_friction"), metavar="DIR")
args = parser.parse_args()
report = fi.Report(args.out, MPI.COMM_WORLD)

if args.data:
    headers = {"x": "x_m", "depth": "depth_m", "bed": "bed_m", "q": "discharge_m2_per_s"}
    table = fi.read_table(args.data, {key: fi.Column((name,)) for key, name in headers.items()})
    x, depth, z, q = (table.columns[key][np.argsort(table.columns["x"])] for key in headers)
else:
    x, q = np.linspace(0, 2000, 401), np.full(401, 2.0)
    depth = 9 / 8 + np.sin(np.pi * x / 500) / 4
    lost = cumulative_simpson(0.03**2 * q**2 / depth ** (10 / 3), x=x, initial=0)
    z = 8 - depth - q**2 / (2 * GRAVITY * depth**2) - lost
    depth += np.random.default_rng(0).normal(0, 0.002, len(x))
if q.mean() < 0:  # let x run downstream
    x, depth, z, q = -x[::-1], depth[::-1], z[::-1], -q[::-1]
if len(x) < 3 or np.diff(x).min() <= 0 or depth.min() <= 0 or np.ptp(q) >= 0.1 * q.mean():
    parser.error("a steady reach needs 3 or more distinct x, positive depths and one discharge")
if np.median(q**2 / (GRAVITY * depth**3)) >= 1:
    parser.error("the flow is supercritical, so the level downstream does not control it")

# A line of so few cells is solved soonest by one rank, so under mpirun each has it whole.
reach = mesh.create_interval(MPI.COMM_SELF, 100 if args.small else 1000, (x[0], x[-1]))
bed = fem.Function(fem.functionspace(reach, ("P", 1)))
bed.interpolate(lambda y: np.interp(y[0], x, z))
# Manning's formula for uniform flow gives the start.
slope = max((z[0] + depth[0] - z[-1] - depth[-1]) / np.ptp(x), 1e-6)
start = depth.mean() ** (5 / 3) * np.sqrt(slope) / q.mean()
river = shallow_water(
    reach,
    {"n": fi.Scalar(start, log=True)},
    level=bed + fem.Constant(reach, depth.max()),
    discharge=q.mean(),
    bed=bed,
    manning=lambda p: p.n,
    boundaries=[
        Inflow(lambda y: y[0] < x.mean(), q.mean()),
        Level(lambda y: y[0] > x.mean(), z[-1] + depth[-1]),
    ],
)
gauges = fi.Points(x, of=lambda u, p: u[0] - bed)
noise = fi.Scalar(0.01, log=True, bounds=(1e-6, None))
fit = fi.minimize(fi.Problem(river, {"depth (m)": fi.Measurements(gauges, depth, noise)}))
report.print(fit, f"\nManning's n: {fit['n']:.5f} s/m^(1/3)")
if report.comm.rank == 0:
    fit.plot(report / "fit.png")
report.summary(manning_n=fit["n"], sigma=fit["sigma"], converged=fit.converged)
