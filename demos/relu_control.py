"""Optimal control of -Δy + N(y) = u, for a monotone and for a non-monotone ReLU network N.

Minimise ‖y - g‖²/2 + α‖u‖²/2 on the unit square, with α = 1e-5 and y = 0 on the boundary. The
control lies in [-1000, 1000] for the first network, and in [-200, 1000] for the second.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.models.allen_cahn import semilinear, tracking

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--n", type=int, default=64, help="cells a side")
parser.add_argument("--small", action="store_true", help="a tiny size, for a quick check")
parser.add_argument("--out", type=Path, default=Path("out/relu_control"), metavar="DIR")
args = parser.parse_args()
n = 8 if args.small else args.n

report = fi.Report(args.out, MPI.COMM_WORLD)
V = fem.functionspace(mesh.create_unit_square(report.comm, n, n), ("P", 1))
target = fem.Function(V)
target.interpolate(
    lambda x: 14 * np.sin(2 * np.pi * x[0]) * np.sin(np.pi * x[1]) * np.exp(x[0] / 2)
)

# Four neurons, with kinks at y = 0, 3, 8 and -4. Only the last layers differ.
cases = {"monotone": ([10, 30, -25, -5], -1000), "nonmonotone": ([20, -32, 40, -5], -200)}


def graph(axes, network):
    y = np.linspace(-12, 12, 241)
    axes.plot(y, network(y))
    axes.set(title="ReLU network", xlabel="y", ylabel="N(y)")


def costs(axes, result):
    axes.semilogy([iterate.cost - result.cost for iterate in result.history[:-1]], ".-")
    title = f"cost above its last value, {result.cost:.6g}"
    axes.set(title=title if result.converged else "NOT CONVERGED", xlabel="iteration")


summary = {}
for name, (last, lower) in cases.items():
    network = fi.Network([[[1], [1], [1], [-1]], [last]], [[0, -3, -8, -4], [0]], "relu")
    pde = semilinear(V, fi.Field(V, bounds=(lower, 1000)), network, bcs=[fi.dirichlet(V, 0.0)])
    result = fi.nonsmooth_descent(
        fi.Problem(pde, cost=tracking(target), prior={"u": fi.L2(V, 1e-5)})
    )
    report.print(f"{name}:", result)
    report.figure(
        f"{name}_cost.png", partial(graph, network=network), partial(costs, result=result)
    )
    fields = {"control": result["u"], "state": result.solve().final}
    report.fields(f"{name}.png", fields | {"active set": result.active_set("u")})
    summary[name] = {"cost": result.cost, "converged": result.converged}
    summary[name] |= {"iterations": result.iterations, **result.stationarity._asdict()}
report.summary(**summary)
