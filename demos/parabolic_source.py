"""Recover a heat source from noisy temperatures, with a weight that chooses itself.

u_t - Δu = f(x) on the unit square, with u = 0 at the start and on the boundary, is read at the
time T = 1. The bundled readings are of a source that is 1 on [0.2, 0.74]² and 0 elsewhere.
"""

import argparse
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
bundled = Path(__file__).parent / "data/parabolic_source.csv"
parser.add_argument("--data", type=Path, default=bundled, metavar="CSV", help="x, y, value")
parser.add_argument("--small", action="store_true", help="a coarse mesh and few time steps")
parser.add_argument("--out", type=Path, default=Path("out/parabolic_source"), metavar="DIR")
args = parser.parse_args()

cells, steps, spread, noise = (16, 3, 5, 1.0) if args.small else (64, 50, 100, 0.1)
report = fi.Report(args.out, MPI.COMM_WORLD)
V = fem.functionspace(mesh.create_unit_square(MPI.COMM_WORLD, cells, cells), ("P", 1))
source, penalty = fi.Field(V), {"f": fi.L2(V, 1.0)}


def heating(T):
    # The study is of this discrete model, so a scheme is named to keep its steps.
    times = np.linspace(0, T, steps + 1)
    return fi.models.parabolic_source(V, source, times, scheme="backward_euler")


data = fi.read_measurements(args.data, sigma=fi.Scalar(1.0, log=True))  # σ is not known
problem = fi.Problem(heating(1.0), data, prior=penalty)
choice = fi.choose_weight(problem, "self_consistent")
report.print(choice)
choice.plot(report / "choice.png")

weights = choice.weight * np.array([spread, 1 / spread, 1])
sweep = fi.sweep_weights(problem, weights)
titles = [
    f"{name}: {w:.2g}"
    for name, w in zip(["too large", "too small", "chosen"], weights, strict=True)
]
report.fields("weights.png", {title: sweep[i]["f"] for i, title in enumerate(titles)})

# Shorter heating smooths less. Each time gets readings of the square at the same relative noise.
square = {"f": lambda x: 1.0 * (np.abs(x[:2] - 0.47) < 0.27).all(axis=0)}
sources = {}
for T in (1, 0.1, 0.01, 0.001):
    model = heating(T)
    size = np.sqrt(np.mean(model.predict(data.observation, **square) ** 2))
    readings = fi.simulate(model, data.observation, square, sigma=noise * size, seed=0)
    found = fi.choose_weight(fi.Problem(model, readings, prior=penalty), "self_consistent")
    sources[f"T = {T}, weight {found.weight:.2g}"] = found["f"]
report.fields("times.png", sources)

report.summary(
    weight=choice.weight,
    residual=choice.residual,
    source_norm=choice.norm,
    converged=choice.converged,
)
