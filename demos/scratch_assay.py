"""How fast cells move and divide as they close a scratch: Fisher-KPP against Porous-Fisher.

The table has the columns Position (µm) and Time (hours), the counts Num_Cells1, Num_Cells2 and
Num_Cells3 of three replicates in strips of 50 by 1,430 µm, and their mean density AvgDens. The
density at time 0 starts the models, and they are fitted to the later sums of the counts. The first
strip is left out, as in Lagergren et al., PLoS Comput. Biol. 16, 2020. D is in µm²/h and r in 1/h.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fem_inverse as fi

AREA = 3 * 50 * 1430  # of the three strips whose counts are summed, in µm²
NOISES = {
    "poisson": fi.noise.Poisson(),
    "negative_binomial": fi.noise.NegativeBinomial(size=fi.Scalar(30.0, log=True)),
    "power": fi.noise.Power(sigma=fi.Scalar(5.0, log=True), power=0.2),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="CSV", help="the table; else it is simulated")
parser.add_argument("--noise", choices=NOISES, default="poisson", help="(default: poisson)")
parser.add_argument("--small", action="store_true", help="a coarse mesh, and no profiles")
parser.add_argument("--out", type=Path, default=Path("out/scratch_assay"), metavar="DIR")
args = parser.parse_args()

comm = MPI.COMM_WORLD
report, noise = fi.Report(args.out, comm), NOISES[args.noise]
FISHER = {"D": fi.Scalar(500.0, log=True), "r": fi.Scalar(0.05, log=True)}
POROUS = FISHER | {"m": fi.Scalar(1.0, bounds=(0, None))}


def model(unknowns):
    cells = 1 if args.small else 2
    return fi.models.scratch_assay(comm, strips, density, duration, unknowns, refinement=cells)


def count(u, p):
    return AREA * u


if args.data:
    replicates = ["Num_Cells1", "Num_Cells2", "Num_Cells3"]
    wanted = {name: fi.Column((name,)) for name in ["Position", "Time", "AvgDens", *replicates]}
    table = fi.read_table(args.data, wanted).columns
    x, t = table["Position"], table["Time"]
    first, later = (x > x.min()) & (t == 0), (x > x.min()) & (t > 0)
    if not (first.any() and later.any()):
        parser.error(f"{args.data} needs rows at time 0, and rows at later times")
    order = np.argsort(x[first])
    strips, density, duration = x[first][order], table["AvgDens"][first][order], t.max()
    where = fi.Points(x[later], t[later], of=count, paired=True)
    data = fi.Measurements(where, sum(table[name] for name in replicates)[later], noise=noise)
else:
    strips, duration = np.arange(75.0, 1900, 50), 48.0
    density = 7e-4 * (1.02 + np.tanh((np.abs(strips - 975) - 300) / 60)) / 2
    where = fi.Points(strips, [12, 24, 36, 48], of=count)
    data = fi.simulate(model(FISHER), where, {"D": 700.0, "r": 0.06}, noise=noise, seed=0)

fits, summary = {}, {}
for name, unknowns in {"Fisher-KPP": FISHER, "Porous-Fisher": POROUS}.items():
    key = name.lower().replace("-", "_")
    fit = fits[name] = fi.minimize(fi.Problem(model(unknowns), {"cells": data}))
    report.print(f"{name}\n{fit}\n")
    fit.plot(report / f"{key}.png")
    summary[key] = {"estimate": dict(fit.values), "converged": fit.converged}
    if fit.converged and not args.small:
        profiles = fi.profile(fit, list(unknowns))
        report.print(f"{profiles}\n")
        summary[key]["intervals"] = {n: list(ends) for n, ends in profiles.intervals().items()}
        summary[key]["converged"] = profiles.converged

report.print(fi.compare_models(fits))
fisher = fits["Fisher-KPP"]
converged = all(entry["converged"] for entry in summary.values())
report.summary(D=fisher["D"], r=fisher["r"], converged=converged, **summary)
