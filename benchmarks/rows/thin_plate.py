"""A thin plate with a self-consistent weight for 10⁶ points, against one SciPy fit to 10⁴.

Our time runs from the arrays to the fit, with all meshes, point searches and factorisations.
"""

import json
import resource
import time

import numpy as np
from mpi4py import MPI
from scipy.interpolate import RBFInterpolator

import fem_inverse as fi
from fem_inverse.models.thin_plate import thin_plate_on_box

FEW = 10**4
rng = np.random.default_rng(0)
points = rng.random((10**6, 2))
x, y = points.T
exact = np.sin(2 * np.pi * x**2 + 3 * np.pi * y) * np.exp(x**3 + y)
values = rng.normal(exact, 1.0)


def ours(count):
    data = fi.Measurements(points[:count], values[:count], 1.0)
    return fi.choose_weight(thin_plate_on_box(MPI.COMM_SELF, data, [(0, 0), (1, 1)]))


def error(fitted):
    return float(np.sqrt(np.mean((fitted - exact[: len(fitted)]) ** 2)))


few = ours(FEW)  # also compiles the forms
start = time.perf_counter()
choice = ours(len(points))
ours_s = time.perf_counter() - start
peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

start = time.perf_counter()
smoothing = 8 * np.pi * FEW * few.weight  # SciPy's kernel r² log r is 8π fundamental solutions
peer = RBFInterpolator(points[:FEW], values[:FEW], kernel="thin_plate_spline", smoothing=smoothing)
peer_s = time.perf_counter() - start

row = {"ours_s": ours_s, "peer": "SciPy RBFInterpolator", "peer_s": peer_s}
row |= {"weight": choice.weight, "peak_gb": peak_gb, "error": error(choice.fit.predictions["data"])}
# SciPy's plate covers the whole plane, so on the same points the two differ near the boundary.
inner = (np.abs(points[:FEW] - 0.5) < 0.35).all(axis=1)
gap = (few.fit.predictions["data"] - peer(points[:FEW]))[inner]
row["inner_difference"] = float(np.sqrt(np.mean(gap**2)))
assert choice.converged and 4.0e-8 < choice.weight < 4.8e-8 and peak_gb < 2, row
assert row["inner_difference"] < error(few.fit.predictions["data"]) / 3, row
print(json.dumps(row))
