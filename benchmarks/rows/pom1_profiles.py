"""All profiles of the Pom1 model, against pyPESTO with fides driving the same objective.

It fits the tables in $FEM_INVERSE_REFERENCE_DATA/pom1, or else simulated readings. The peer
gets the Fisher matrix and our tolerance, and chooses its steps itself, as we do. `tuned_peer_s` is
its time with a fixed step that was found, knowing the measured data's intervals, to just suffice.
"""

import json
import logging
import os
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path

import numpy as np
from mpi4py import MPI
from scipy.interpolate import CubicSpline

import fem_inverse as fi
from fem_inverse.models import pom1

ROOT = Path(__file__).resolve().parents[2]
DATA = os.environ.get("FEM_INVERSE_REFERENCE_DATA")
Z = 1.959963984540054  # the root of the 95% quantile of χ²


TUNED = {"default_step_size_absolute": 0.06, "default_step_size_relative": 0}


def ours(fit):
    result = fi.profile(fit, progress=False)
    return np.log([list(i) for i in result.intervals().values()]), result.counts.linearizations


def peer(fit, method="adaptive_step_order_1", **options):
    import fides
    import pypesto
    import pypesto.optimize
    import pypesto.profile

    space, at = fit.problem.space, lru_cache(1)(lambda *x: fit.problem.at(np.array(x)))
    objective = pypesto.Objective(
        fun=lambda x: at(*x).value,
        grad=lambda x: at(*x).gradient.copy(),
        hess=lambda x: at(*x).gauss_newton(np.eye(len(x))),
    )
    problem = pypesto.Problem(objective, space.lower, space.upper, x_guesses=[fit.x])
    optimizer = pypesto.optimize.FidesOptimizer(
        hessian_update=None, options={fides.Options.FATOL: 1e-3}, verbose=logging.ERROR
    )
    with fi.count() as counts:
        result = pypesto.optimize.minimize(problem, optimizer, n_starts=1, progress_bar=False)
        pypesto.profile.parameter_profile(
            problem,
            result,
            optimizer,
            next_guess_method=method,
            profile_options=pypesto.profile.ProfileOptions(**options),
            progress_bar=False,
        )
    ends = []
    for i, path in enumerate(result.profile_result.list[0]):
        # A spline in the signed root lets it take far fewer points than its own interpolation.
        values, kept = np.unique(path.x_path[i].round(9), return_index=True)
        rises = np.maximum(path.fval_path[kept] - fit.cost, 0)
        ends.append(CubicSpline(np.sign(values - fit.x[i]) * np.sqrt(2 * rises), values)([-Z, Z]))
    return np.array(ends), counts.linearizations


def measure(side, **options):
    comm = MPI.COMM_SELF
    fit = fi.minimize(
        pom1.measured(comm, Path(DATA, "pom1"), steps=32).replace(discrete_truth=True)
        if DATA
        else pom1.simulated(comm, steps=16)
    )
    times = []
    for _ in range(2):
        start = time.perf_counter()
        ends, linearizations = side(fit, **options)
        times.append(time.perf_counter() - start)
    return {"seconds": min(times), "ends": ends.tolist(), "linearizations": linearizations}


def main():
    if sys.argv[1:] == ["--peer"]:
        return print(json.dumps([measure(peer), measure(peer, method="fixed_step", **TUNED)]))
    environment = os.environ | {
        "FEM_INVERSE_ENVIRONMENT": str(ROOT / ".peers/pypesto"),
        "FEM_INVERSE_ENVIRONMENT_FILE": str(ROOT / "benchmarks/environments/pypesto.yml"),
    }
    command = [ROOT / "run", "python", __file__, "--peer"]
    output = subprocess.check_output(command, env=environment, text=True)
    (theirs, tuned), mine = json.loads(output.splitlines()[-1]), measure(ours)
    difference = np.max(np.abs(np.subtract(mine["ends"], theirs["ends"])) / np.diff(mine["ends"]))
    row = {"ours_s": mine["seconds"], "peer": "pypesto", "peer_s": theirs["seconds"]}
    row |= {"linearizations": mine["linearizations"], "peer_evaluations": theirs["linearizations"]}
    row |= {"tuned_peer_s": tuned["seconds"], "tuned_peer_evaluations": tuned["linearizations"]}
    print(json.dumps(row | {"difference": difference, "data": "measured" if DATA else "simulated"}))
    if not difference <= 1e-3:
        sys.exit(f"The intervals differ by {difference:.1e} of their width.")


if __name__ == "__main__":
    main()
