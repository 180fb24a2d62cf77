"""One friction coefficient for a channel whose true friction varies, under an uncertain period.

This is the study of Trappler, Arnaud, Debreu and Vidard, "Parameter control in the presence of
uncertainties". One set of runs gives every estimate. Under mpirun the ranks share the runs out.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from scipy import stats

import fem_inverse as fi
from fem_inverse.models.shallow_water import tidal_channel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=150, help="the budget for all estimates")
parser.add_argument("--fresh", type=int, default=32, help="scenarios for the comparison")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--small", action="store_true", help="a coarse mesh and few runs")
parser.add_argument("--out", type=Path, default=Path("out/robust_friction"), metavar="DIR")
args = parser.parse_args()
cells, runs, fresh = (10, 30, 2) if args.small else (25, args.runs, args.fresh)

ensemble = fi.Ensemble(MPI.COMM_WORLD)
report = fi.Report(args.out, MPI.COMM_WORLD)
channel = tidal_channel(ensemble.comm, cells=cells)
gauges = fi.Points(np.arange(2.6, 100, 5), np.arange(1, 61), component=0)
levels = channel.predict(gauges, K=0.2, P=15.0, ripple=1.0)
problem = fi.Problem(channel.fix(ripple=0.0), fi.Measurements(gauges, levels, sigma=1.0))
period = {"P": stats.uniform(14.7, 0.6)}

C = fi.criteria
guides = {"mean": C.Mean(), "worst_case": C.WorstCase(), "regret": C.RelativeRegret(level=0.9)}
others = {
    "global_minimum": C.GlobalMinimum(),
    "variance": C.Variance(),
    "tail_mean": C.ConditionalValueAtRisk(0.9),
    "under_200": C.Probability(200),
    "regret_1_percent": C.RelativeRegret(alpha=1.01),
    "likeliest_minimizer": C.MostLikelyMinimizer(),
}
criteria = {"mean_conditions": C.MeanConditions()} | guides | ({} if args.small else others)
study = fi.explore(problem, period, guides.values(), runs=runs, seed=args.seed, ensemble=ensemble)
estimates = {name: study.estimate(criterion) for name, criterion in criteria.items()}
report.print(study)
for name, fit in estimates.items():
    doubt = "" if fit.converged else "  NOT CONVERGED"
    report.print(f"  {name:20} K = {fit['K']:.4f}   {fit.criterion} = {fit.value:.5g}{doubt}")

design = "random" if args.small else "sobol"
table = fi.compare(problem, period, estimates, scenarios=fresh, design=design, ensemble=ensemble)
report.print(f"\n{table}")
pictures = [lambda: study.plot(report / "landscape.png", estimates)]
if not args.small:
    pictures.append(lambda: table.plot(report / "comparison.png"))
    pictures.append(lambda: study.pareto_front().plot(report / "pareto.png"))
ensemble.share(lambda draw: draw(), pictures)
report.summary(
    **{f"K_{name}": fit["K"] for name, fit in estimates.items()},
    **{name: fit.value for name, fit in estimates.items()},
    converged=all(fit.converged for fit in estimates.values()),
)
