"""Sample the posterior of a membrane's stiffness: the benchmark of Aristoff and Bangerth.

The stiffness has 64 values, and the deflection is read at 169 points. Hamiltonian chains run
until every value has an effective sample size of 400, or with --data of 1,000. Under mpirun the
ranks share the chains.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.models.membrane import PRIOR, SIGMA, membrane, simulated_readings, true_stiffness

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="CSV", help="readings: x, y, z; else simulated")
parser.add_argument("--column", default="z", help="the column of the deflections in that file")
parser.add_argument("--ess", type=float, help="the effective sample size to reach")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="keep and resume the chains")
parser.add_argument("--small", action="store_true", help="2 × 2 values on a coarse mesh")
parser.add_argument("--out", type=Path, default=Path("out/membrane_posterior"), metavar="DIR")
args = parser.parse_args()

report, ensemble = fi.Report(args.out, MPI.COMM_WORLD), fi.Ensemble(MPI.COMM_WORLD)
cells, regions, ess = (8, 2, 200) if args.small else (32, 8, 1000 if args.data else 400)
pde = membrane(ensemble.comm, cells, regions)
if args.data:
    data = fi.read_measurements(args.data, {"value": args.column}, sigma=SIGMA)
else:
    data = simulated_readings(ensemble.comm, 4 * cells, regions)

posterior = fi.sample(
    # The published benchmark is the posterior of this discrete model.
    fi.Problem(pde, data, prior={"theta": PRIOR}, discrete_truth=True),
    method="hamiltonian",
    ess=args.ess or ess,
    seed=args.seed,
    ensemble=ensemble,
    checkpoint=args.checkpoint,
)
report.print(posterior)
posterior.plot(report / "chains.png")

logs, field = np.log10(posterior.draws["theta"]), pde.parameters["theta"].function
shown = {} if args.data else {"true log₁₀ θ": np.log10(true_stiffness(regions))}
shown |= {
    "mean of log₁₀ θ": logs.mean(axis=(0, 1)),
    "its standard deviation": logs.std(axis=(0, 1)),
}
flag = "" if posterior.converged else " (NOT CONVERGED)"
report.fields("stiffness.png", {title + flag: field(values) for title, values in shown.items()})
report.summary(
    posterior_mean=posterior.mean["theta"],
    standard_error=posterior.table.mcse[:-1],
    min_ess=posterior.min_ess,
    max_r_hat=posterior.max_r_hat,
    gradient_evaluations=posterior.gradient_evaluations,
    converged=posterior.converged,
)
