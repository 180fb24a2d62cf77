"""Every profile method in both formulations, on the simulated Pom1 readings.

With --data DIR it times the default on the measured ones instead: run that on one rank and on two.
"""

import argparse
import time
from itertools import product

import numpy as np
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.methods.profiles.steppers import METHODS
from fem_inverse.models import pom1

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", metavar="DIR")
args = parser.parse_args()

ensemble = fi.Ensemble(MPI.COMM_WORLD)
problem = (
    pom1.measured(ensemble.comm, args.data, steps=32).replace(discrete_truth=True)
    if args.data
    else pom1.simulated(ensemble.comm, steps=16)
)
fit = fi.minimize(problem)


def ends(**options):
    result = fi.profile(fit, ensemble=ensemble, progress=False, **options)
    return np.array([list(i) for i in result.intervals().values()]), result.counts.linearizations


exact = ends(tolerance=1e-6)[0]
runs = [("reduced", "adaptive")] * 3 if args.data else product(["reduced", "all_at_once"], METHODS)
for formulation, method in runs:
    start = time.perf_counter()
    found, linearizations = ends(method=method, formulation=formulation)
    seconds, error = time.perf_counter() - start, np.max(np.abs(found - exact) / np.diff(exact))
    if ensemble.everyone.rank == 0:
        print(f"{formulation:12}{method:12}{seconds:6.2f} s {linearizations:4} {error:8.1e}")
    assert error < 5e-4
if ensemble.everyone.rank == 0:
    print(found)
