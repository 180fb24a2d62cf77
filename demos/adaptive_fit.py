"""Fit a conductivity on an L-shaped plate, on meshes that are refined where the fit needs it.

The temperature solves -div(k grad u) = 1. For k = 1 it is r^(2/3) sin(2θ/3) - r²/4, whose gradient
is infinite at the re-entrant corner. The boundary values and the readings are taken from that
solution without noise, so whatever the estimate misses is due to the mesh.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
noise = parser.add_mutually_exclusive_group()
noise.add_argument("--sigma", type=float, default=1e-3, help="the noise of the readings")
noise.add_argument("--small", dest="sigma", action="store_const", const=5e-3, help="--sigma 0.005")
parser.add_argument("--degree", type=int, default=2, help="the degree of the elements")
parser.add_argument("--out", type=Path, default=Path("out/adaptive_fit"), metavar="DIR")
args = parser.parse_args()

comm = MPI.COMM_WORLD
report = fi.Report(args.out, comm)
square = mesh.create_rectangle(comm, [(-1, -1), (1, 1)], (4, 4))
halves = [mesh.locate_entities(square, 2, h) for h in (lambda x: x[0] <= 0, lambda x: x[1] >= 0)]
plate = mesh.create_submesh(square, 2, np.union1d(*halves))[0]


def temperature(x, y, sin=np.sin, atan2=np.arctan2):
    angle = atan2(-x - y, y - x) + 3 * np.pi / 4  # θ, with its jump outside the plate
    return (x * x + y * y) ** (1 / 3) * sin(2 * angle / 3) - (x * x + y * y) / 4


sensors = np.array([[-43, 37], [41, 33], [-37, -44], [-13, 21], [7, 62], [-66, 9]]) / 100
data = fi.Measurements(sensors, temperature(*sensors.T), args.sigma)


def problem_on(domain):
    V = fem.functionspace(domain, ("P", args.degree))
    edge = fi.dirichlet(V, temperature(*ufl.SpatialCoordinate(domain), ufl.sin, ufl.atan2))
    form = lambda u, v, p: (p.k * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx
    return fi.Problem(fi.Steady(form, V, {"k": fi.Scalar(2.0, log=True)}, bcs=[edge]), data)


adaptive = fi.adapt(problem_on, plate)
report.print(adaptive)
adaptive.plot(report / "meshes.png")
adaptive.fit.write(report / "fit.vtu")
table = adaptive.to_frame()
report.print(table)

# Uniform refinement gets twenty times as many cells, and may run out of them.
with warnings.catch_warnings(action="ignore", category=fi.ConvergenceWarning):
    uniform = fi.adapt(problem_on, plate, fraction=1, max_cells=20 * adaptive.levels[-1].cells)
report.print("With uniform refinement:", uniform)


def errors(axes):
    for label, result in {"adaptive": adaptive, "uniform": uniform}.items():
        rows = result.to_frame()
        (line,) = axes.loglog(rows["dofs"], abs(rows["shift"]), label=f"{label}, estimated")
        true = abs(np.log(rows["estimate"])) * rows["estimate"] / rows["std"]
        axes.loglog(rows["dofs"], true, "o", color=line.get_color(), label=f"{label}, true")
    axes.axhline(adaptive.tolerance, color="k", linestyle=":")
    axes.set(xlabel="dofs of the state", ylabel="error of k, in standard deviations")
    axes.margins(y=0.25)
    axes.legend(loc="upper right", fontsize="small")


report.figure("errors.png", adaptive.panels()[-2], errors)
last = table.iloc[-1]
report.summary(
    converged=adaptive.converged,
    k=adaptive["k"],
    true_error=abs(adaptive["k"] - 1) / last["std"],
    dofs=table["dofs"].tolist(),
    uniform_dofs=uniform.levels[-1].dofs,
    uniform_shift=abs(uniform.levels[-1].shifts[0]),
)
