"""How large the error of a recovered heat source is, and how fast more readings reduce it.

u_t - Δu = f(x) on the unit square is read at T = 1 with noise of 0.01. The source is 1 on
[0.2, 0.74]², and the weight follows the a-priori rule. The samples are shared between the ranks.
"""

import argparse
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a coarse mesh, and few samples")
parser.add_argument("--out", type=Path, default=Path("out/error_study"), metavar="DIR")
args = parser.parse_args()

cells, steps, samples, most = (16, 6, 400, 5) if args.small else (32, 20, 10_000, 6)
ensemble = fi.Ensemble(MPI.COMM_WORLD)
report = fi.Report(args.out, MPI.COMM_WORLD)
V = fem.functionspace(mesh.create_unit_square(ensemble.comm, cells, cells), ("P", 1))
# The study is of this discrete model, so a scheme is named to keep its steps.
times = np.linspace(0, 1, steps + 1)
model = fi.models.parabolic_source(V, fi.Field(V), times, scheme="backward_euler")
# Each node gets the share of its surroundings that lies in the square.
truth = {"f": lambda x: np.clip((0.27 - np.abs(x[:2] - 0.47)) * cells + 0.5, 0, 1).prod(axis=0)}


def problem(n):
    sensors = np.random.default_rng(0).random((n, 2))
    data = fi.Measurements(sensors, np.zeros(n), sigma=0.01)  # the study supplies the values
    return fi.Problem(model, data, prior={"f": fi.L2(V, 1.0)})


options, shown = {"weight": "a_priori", "norm": 0.54, "ensemble": ensemble}, ["empirical", "H-1"]
study = fi.error_study(problem(10_000), truth, samples, **options)
report.print(study)
study.plot(report / "distribution.png", shown)

counts = {"n": np.geomspace(1e3, 10**most, 2 * most - 5).round().astype(int)}
bounds = {"empirical": -1 / 3, "H-1": -1 / 6}
sweep = fi.error_sweep(problem, truth, counts, 8 if args.small else 24, theory=bounds, **options)
report.print(sweep)
sweep.plot(report / "rates.png", shown)

report.summary(
    weight=study.table["weight"].median(),
    empirical_error=study.summary["rms"]["empirical"],
    h_minus_1_error=study.summary["rms"]["H-1"],
    empirical_rate=sweep.rates["rate"]["empirical"],
    h_minus_1_rate=sweep.rates["rate"]["H-1"],
    converged=study.converged and sweep.converged,
)
