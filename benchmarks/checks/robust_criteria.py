"""Every criterion on the tidal channel against brute force, and kriging's 150 runs over seeds.

Brute force is one table of runs on a grid, filled in by a spline whose error is measured at
further runs, and searched on a fine grid with plain NumPy. It shares no code with the methods.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from scipy import stats
from scipy.interpolate import RectBivariateSpline

import fem_inverse as fi
from fem_inverse.models.shallow_water import tidal_channel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--table", type=Path, default=Path("out/channel_table.npy"), help="a cache")
parser.add_argument("--seeds", type=int, default=10, help="of the kriging route")
parser.add_argument("--scenarios", type=int, default=32, help="of the adjoint route; 0 skips it")
parser.add_argument("--skip", type=int, default=0, help="so many criteria, by the adjoint route")
args = parser.parse_args()

channel = tidal_channel(MPI.COMM_SELF)
gauges = fi.Points(np.arange(2.6, 100, 5), np.arange(1, 61), component=0)
levels = channel.predict(gauges, K=0.2, P=15.0, ripple=1.0)
problem = fi.Problem(channel.fix(ripple=0.0), fi.Measurements(gauges, levels, sigma=1.0))
period = {"P": stats.uniform(14.7, 0.6)}


def run(k, p):
    return np.sum((channel.predict(gauges, K=k, P=p) - levels) ** 2) / 2


ks, ps = np.linspace(0, 1, 41) ** 1.5, np.linspace(14.7, 15.3, 21)
if not args.table.exists():
    args.table.parent.mkdir(parents=True, exist_ok=True)
    np.save(args.table, [[run(k, p) for p in ps] for k in ks])
spline = RectBivariateSpline(ks, ps, np.load(args.table))
checks = np.random.default_rng(0).uniform((0.05, 14.7), (0.5, 15.3), (20, 2))
print(f"spline error {max(abs(spline(k, p).item() / run(k, p) - 1) for k, p in checks):.1e}")

K, P = np.linspace(0, 1, 4001), 14.7 + 0.6 * (np.arange(2000) + 0.5) / 2000
J, closed = spline(K, P), spline(K, np.linspace(14.7, 15.3, 601))
ratios, C = J / J.min(axis=0), fi.criteria
own = K[J.argmin(axis=0)]
BRUTE = {  # each criterion's value for every K, and the sign that makes it a loss
    C.Mean(): (J.mean(axis=1), 1),
    C.WorstCase(): (closed.max(axis=1), 1),
    C.RelativeRegret(level=0.9): (np.quantile(ratios, 0.9, axis=1), 1),
    C.RelativeRegret(alpha=1.002): ((ratios <= 1.002).mean(axis=1), -1),
    C.GlobalMinimum(): (closed.min(axis=1), 1),
    C.MeanConditions(): (spline(K, 15.0)[:, 0], 1),
    C.Variance(): (J.var(axis=1), 1),
    C.MeanVariance(0.01): (J.mean(axis=1) + 0.01 * J.var(axis=1), 1),
    C.ConditionalValueAtRisk(0.9): (np.sort(J, axis=1)[:, -200:].mean(axis=1), 1),
    C.Probability(200): ((J <= 200).mean(axis=1), -1),
    C.MostLikelyMinimizer(): (stats.gaussian_kde(own)(K), -1),
}
GUIDES = list(BRUTE)[:3]


def shortfall(criterion, k):
    """How much worse than the best K this one is, as a share of the best value."""
    values, sign = BRUTE[criterion]
    return abs(np.interp(k, K, values) / (sign * (sign * values).min()) - 1)


def show(route, fit):
    values, sign = BRUTE[fit.criterion]
    best = (sign * values).argmin()
    print(
        f"{route:8}{fit.criterion!s:36} K {fit['K']:.4f} (brute force {K[best]:.4f})  value "
        f"{fit.value:.5g} ({values[best]:.5g})  short by {shortfall(fit.criterion, fit['K']):.3%}"
        + ("" if fit.converged else "  NOT CONVERGED"),
        flush=True,
    )


worst = []
for seed in range(args.seeds):
    study = fi.explore(problem, period, GUIDES, runs=150, seed=seed, progress=False)
    gaps = [shortfall(c, study.estimate(c)["K"]) for c in list(BRUTE)[:4]]
    print(
        f"seed {seed}: mean, worst case, regrets short by", *map("{:.4%}".format, gaps), flush=True
    )
    worst.append(max(gaps))
    if seed == 0:
        for criterion in BRUTE:
            show("kriging", study.estimate(criterion))
        for criterion in (C.Mean(), C.Variance()):
            show("chaos", study.estimate(criterion, "chaos"))
        front = study.pareto_front()
        (means, _), (variances, _) = BRUTE[C.Mean()], BRUTE[C.Variance()]
        found = zip(*(np.interp(front.x[:, 0], K, v) for v in (means, variances)), strict=True)
        beaten = max(np.minimum(1 - means / m, 1 - variances / v).max() for m, v in found)
        print(f"Pareto front of {len(front.x)} points, beaten in both by at most {beaten:.3%}")
for criterion in list(BRUTE)[args.skip :] if args.scenarios else ():
    options = {"scenarios": args.scenarios, "tolerance": 1e-3, "progress": False}
    show("adjoint", fi.calibrate(problem, period, criterion, **options))
passed = sum(gap <= 0.01 for gap in worst)
print(f"{passed} of {len(worst)} seeds are within 1%")
assert passed >= 0.9 * len(worst)
