"""Laser flash: a million steps on a Galerkin surrogate, against the finite element chain.

Our time includes the fit that places the surrogate, its construction and tests, the warm-up and
the diagnostics. The finite element chain is timed on 400 steps. The surrogate's means and standard
deviations must agree with delayed acceptance, which has no surrogate error, within 4 standard
errors.
"""

import json
import warnings
from time import perf_counter

import numpy as np
from mpi4py import MPI

import fem_inverse as fi

STEPS, TIMED = 10**6, 400
unknowns = {
    "diffusivity": fi.Scalar(0.035, log=True),
    "biot": fi.Scalar(0.05, bounds=(0, None)),
    "intensity": fi.Scalar(4.5),
    "offset": fi.Scalar(0.0),
}
truth = {"diffusivity": 0.03, "biot": 0.1, "intensity": 5.0, "offset": -0.2}
pde = fi.models.laser_flash(
    MPI.COMM_SELF, 2.0, 1.5, (-20, 200), unknowns, radius=5.0, cells=8, steps=150
)
rear = fi.Points([[2.0, 0.0]], np.linspace(-20, 200, 441), of=lambda u, p: p.offset + u)
data = fi.simulate(pde, rear, truth, sigma=0.05, seed=0)
problem = fi.Problem(pde, data.with_values(data.values, fi.Scalar(0.1, log=True)))


def full_chain(steps):
    start = perf_counter()
    with warnings.catch_warnings(action="ignore", category=fi.ConvergenceWarning):
        fi.sample(fit, steps // 4, method="random_walk", warmup=0, progress=False)
    return perf_counter() - start


fit = fi.minimize(problem)
full_chain(32)  # compiles and imports
overhead = full_chain(32)
peer = (full_chain(32 + TIMED) - overhead) * STEPS / TIMED

start = perf_counter()
fit = fi.minimize(problem)
ranges = fi.ranges_around(fit, 12)
surrogate = fi.stochastic_galerkin(problem, ranges, noise_tolerance=1e-3, progress=False)
cheap, built = problem.replace(model=surrogate), perf_counter()
chains = {"method": "random_walk", "progress": False}
posterior = fi.sample(fi.minimize(cheap, fit.x), STEPS // 4, **chains)
ours = perf_counter() - start

exact = fi.sample(fit, 400, coarse=cheap, subchain=100, seed=1, **chains)
print(surrogate, posterior, exact, sep="\n\n")
a, b = posterior.table[:-1], exact.table[:-1]
means = np.abs(a["mean"] - b["mean"]) / np.hypot(a.mcse, b.mcse)
spreads = np.abs(np.log(a["std"] / b["std"])) / np.sqrt(0.5 / a.ess + 0.5 / b.ess)
if not (posterior.converged and exact.converged and max(*means, *spreads) < 4):
    raise SystemExit(f"The posteriors differ, in standard errors:\n{means}\n{spreads}")
entry = {"ours_s": ours, "peer": "finite element chain", "peer_s": peer}
entry |= {"construction_s": built - start, "degree": surrogate.degree}
entry |= {"standard_errors_in_means": max(means), "standard_errors_in_stds": max(spreads)}
print(json.dumps(entry))
