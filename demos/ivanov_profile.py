"""How well is the mean of a coefficient known where there are sensors, and where there are none?

The state solves -0.003 Δu + exp(m) u = 1. The true m has a bump in each of two regions, and only
the left is observed. A Tikhonov penalty counts as data, and so gives a narrow interval even on the
right. An Ivanov constraint only rules out what is too large, and leaves that profile flat.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx, exp, grad, inner

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--n", type=int, default=40, help="cells a side, a multiple of 10")
parser.add_argument("--radius", type=float, default=4.0, help="the known bound on the H¹ norm of m")
parser.add_argument("--small", action="store_true", help="a coarse mesh and nine sensors")
parser.add_argument("--out", type=Path, default=Path("out/ivanov_profile"), metavar="DIR")
args = parser.parse_args()

report, ensemble = fi.Report(args.out, MPI.COMM_WORLD), fi.Ensemble(MPI.COMM_WORLD)
domain = mesh.create_unit_square(ensemble.comm, *[10 if args.small else args.n] * 2)
V, CENTRES = fem.functionspace(domain, ("P", 1)), {"observed": 0.2, "unobserved": 0.8}


def absorption(u, v, p):
    return (0.003 * inner(grad(u), grad(v)) + (exp(p.m) * u - 1) * v) * dx(degree=3)


def truth(x):
    spots = [np.exp(-((x[0] - c) ** 2 + (x[1] - 0.5) ** 2) / 0.06) for c in CENTRES.values()]
    return 0.3 * spots[0] + spots[1]


def mean_around(centre):
    cells = mesh.locate_entities(domain, 2, lambda x: abs(x[:2].T - [centre, 0.5]).max(1) < 0.101)
    tags = mesh.meshtags(domain, 2, cells, np.ones(len(cells), np.int32))
    return fi.Patches(tags, of=lambda u, p: p.m)


pde = fi.Steady(absorption, V, {"m": fi.Field(V)})
across, along = (3, 3) if args.small else (5, 6)
sensors = [(x, y) for x in np.linspace(0.05, 0.35, across) for y in np.linspace(0.3, 0.7, along)]
data = fi.simulate(pde, sensors, {"m": truth}, sigma=0.01, seed=0)
problem = fi.Problem(pde, data, prior={"m": fi.H1(V, 1.0)})
means = {name: mean_around(centre) for name, centre in CENTRES.items()}
true = {name: pde.predict(mean, m=truth)[0] for name, mean in means.items()}

factor = fi.ivanov(problem).factor  # on the penalty, as the discrepancy principle chooses it
fits = {
    "Tikhonov": fi.minimize(problem.replace(prior={"m": fi.H1(V, factor)})),
    "Ivanov": fi.ivanov(problem, args.radius),
}
profiles = {kind: fi.profile(fit, means, ensemble=ensemble) for kind, fit in fits.items()}
for kind in fits:
    report.print(f"\n{kind}\n{fits[kind]}\n{profiles[kind]}")
report.print("\nThe true means:", ", ".join(f"{name} {mean:.3f}" for name, mean in true.items()))


def compare(axes, name):
    for kind, result in profiles.items():
        values, rises = result[name].curve()
        axes.plot(values, 2 * rises, label=kind)
    axes.axhline(3.84, color="k", linewidth=0.8, label="95% threshold")
    axes.axvline(true[name], color="C3", linestyle=":", label="truth")
    axes.set(title=f"{name} region", xlabel="mean of m", ylabel="twice the rise of the cost")
    axes.set(ylim=(-0.2, 5.5))
    axes.legend(ncols=2, fontsize="small", loc="upper center")


report.figure("profiles.png", *(partial(compare, name=name) for name in means))
fields = {kind: fit["m"] for kind, fit in fits.items()}
report.fields(
    "fields.png", {"true m": problem.unpack(problem.pack(m=truth)).m} | fields, vmin=0, vmax=1
)
report.summary(
    truth=true,
    factor=factor,
    intervals={k: {n: list(i) for n, i in p.intervals().items()} for k, p in profiles.items()},
    converged=all(result.converged for result in profiles.values()),
)
