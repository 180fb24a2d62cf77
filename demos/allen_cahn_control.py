"""Steer a stationary Allen-Cahn state to a two-phase target, with exact and with learned physics.

Minimise ‖y - g‖²/2 + α‖u‖²/2 with -Δy + f(y) = u, no flux and |u| ≤ 50 on (0, 2)², where f is
(y³ - y)/0.004 or a network that has learned it. States follow the branch that starts at the target.
"""

import argparse
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.models.allen_cahn import double_well, semilinear, tracking

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--n", type=int, default=64, help="cells a side")
parser.add_argument("--small", action="store_true", help="a tiny size, for a quick check")
parser.add_argument("--out", type=Path, default=Path("out/allen_cahn_control"), metavar="DIR")
args = parser.parse_args()
n, decays = (24, [0.0]) if args.small else (args.n, [1e-6, 1e-7, 1e-8, 1e-10, 1e-12, 0.0])

report = fi.Report(args.out, MPI.COMM_WORLD)
V = fem.functionspace(mesh.create_rectangle(report.comm, [(0, 0), (2, 2)], (n, n)), ("P", 1))


def trefoil(x):
    radius, angle = np.hypot(x[0] - 1, x[1] - 1), np.arctan2(x[1] - 1, x[0] - 1)
    return np.tanh((0.6 + 0.12 * np.cos(3 * angle) - radius) / 0.04)


target = fem.Function(V)
target.interpolate(trefoil)
control, cost, penalty = (
    fi.Field(V, 50 * target, bounds=(-50, 50)),
    tracking(target),
    fi.L2(V, 1e-5),
)


def problem(f):
    pde = semilinear(V, control, f, guess=target, dx=ufl.dx(degree=4))
    return fi.Problem(pde, cost=cost, prior={"u": penalty})


def gap(a, b):
    difference = fem.Function(V)
    difference.x.array[:] = np.abs(a.x.array - b.x.array)
    return difference


def norm(f):
    return np.sqrt(report.comm.allreduce(fem.assemble_scalar(fem.form(f**2 * ufl.dx))))


exact, by_sqp = (solve(problem(double_well)) for solve in (fi.semismooth_newton, fi.sqp))
report.print("Semismooth Newton:", exact, "\nSQP:", by_sqp)
exact.plot(report / "control.png")
y, u = exact.solve().final, exact["u"]

states, errors = np.linspace(-1.25, 1.25, 201), {"network": [], "state": [], "control": []}
for decay in decays:  # less weight decay gives a more accurate network
    network = fi.train_network(states, double_well(states), 8, decay=decay)
    learned = fi.sqp(problem(network))
    y_N, u_N = learned.solve().final, learned["u"]
    errors["network"].append(np.abs(network(states) - double_well(states)).max())
    errors["state"].append(norm(gap(y_N, y)))
    errors["control"].append(norm(gap(u_N, u)))
    report.print(network, "converged" if learned.converged else "NOT CONVERGED")

pairs = {"learned state": y_N, "exact state": y, "difference of states": gap(y_N, y)}
pairs |= {"learned control": u_N, "exact control": u, "difference of controls": gap(u_N, u)}
report.fields("states_and_controls.png", pairs)


def curves(title, transform):
    def draw(axes):
        axes.plot(states, transform(double_well(states)), label="exact")
        axes.plot(states, transform(network(states)), "--", label="network")
        axes.set(title=title, xlabel="y")
        axes.legend()

    return draw


def potential(f):
    integral = (np.cumsum(f) - (f + f[0]) / 2) * (states[1] - states[0])
    return integral - integral.min()


def distances(axes):
    for name in ("state", "control"):
        axes.loglog(errors["network"], errors[name], "o-", label=name)
    axes.loglog(errors["network"], np.divide(errors["network"], 10), "k:", label="slope 1")
    axes.set(title="learned against exact optimum", xlabel="max |N - f|", ylabel="L² distance")
    axes.legend()


panels = curves("f", lambda f: f), curves("double-well potential", potential), distances
report.figure("network.png", *panels)
report.summary(
    iterations=exact.iterations,
    kkt_residual=exact.kkt_residual,
    cost=exact.cost,
    converged=exact.converged and by_sqp.converged,
    sqp={"iterations": by_sqp.iterations, "kkt_residual": by_sqp.kkt_residual, "cost": by_sqp.cost},
    errors=errors,
)
