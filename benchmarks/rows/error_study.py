"""One more Monte Carlo sample of the source problem, against a fit from scratch.

A sample includes its noise and four norms of its error. The fit starts from a built model, with
the sensors located and the matrix factorised.
"""

import json
import time

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse.fem_methods.norms import error_norms
from fem_inverse.methods.studies.monte_carlo import Resampler

CELLS, STEPS, READINGS, WEIGHT, SAMPLES = 32, 100, 10**4, 1.056e-5, 4000
V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, CELLS, CELLS), ("P", 1))
model = fi.models.parabolic_source(
    V, fi.Field(V), np.linspace(0, 1, STEPS + 1), scheme="backward_euler"
)
truth = {"f": lambda x: 1.0 * (np.abs(x[:2] - 0.47) < 0.27).all(axis=0)}
sensors = fi.Points(np.random.default_rng(0).random((READINGS, 2)))
penalty = {"f": fi.L2(V, 1.0)}


def problem(sample):
    stream = np.random.SeedSequence(0, spawn_key=(sample,))
    return fi.Problem(
        model, fi.simulate(model, sensors, truth, sigma=0.01, seed=stream), prior=penalty
    )


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


problems = [fi.with_weight(problem(sample), WEIGHT) for sample in range(4)]
fits, seconds = zip(*(timed(lambda p=p: fi.minimize(p)) for p in problems), strict=True)
sampler = Resampler(problem(0), truth, exact_data=False, on=None, weighed=True, norms=error_norms)
first_s = timed(lambda: sampler.study(SAMPLES, weight=WEIGHT, progress=False))[1]
study, again_s = timed(lambda: sampler.study(SAMPLES, weight=WEIGHT, progress=False))

exact = model.predict(sensors, **truth)
errors = [np.sqrt(np.mean((fit.predictions["data"] - exact) ** 2)) for fit in fits]
np.testing.assert_allclose(study.table["empirical"][: len(fits)], errors, rtol=1e-5)
row = {"ours_s": again_s / SAMPLES, "peer": "our own fit from scratch", "peer_s": min(seconds)}
print(json.dumps(row | {"decomposition_s": first_s - again_s}))
