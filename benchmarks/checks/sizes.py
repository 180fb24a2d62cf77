"""The time and memory of each public method at a small, a usual and ten times the usual size.

The model is a plume in a wind, on quadrilaterals, which no demo or benchmark uses. Each row first
runs once unmeasured, to compile. Each measurement is then the first call on a new problem.
"""

import argparse
import ctypes
import gc
import re
import signal
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from mpi4py import MPI
from plume import (
    OUT,
    TRUTH,
    candidates,
    cloud,
    control,
    creep,
    derivatives,
    drum,
    evolving,
    field,
    fitted,
    ground,
    history,
    measured,
    mesh_file,
    noisy,
    places,
    profile_file,
    rivals,
    round_trip,
    scalars,
    scan,
    source,
    steady,
    survey,
    table_file,
    tank,
    through_emcee,
    through_jax,
    through_scipy,
    through_torch,
    to_refine,
    unfitted,
    with_multiplier,
    with_places,
)
from scipy import stats

import fem_inverse as fi
from fem_inverse.models.thin_plate import thin_plate_on_box

CONDITIONS = {"wind": stats.uniform(0.7, 0.6)}
quiet = partial(partial, progress=False)
RELU = fi.Network([[[1], [1]], [[10, -6]]], [[0.1, -0.2], [0]], "relu")
LARGE, MEDIUM, SMALL = (200, 10_000, 100_000), (200, 2000, 20_000), (50, 500, 5000)
h1, variation = lambda V: fi.H1(V, 1.0), lambda V: fi.TotalVariation(V, 5.0)

# The name; what the size counts; the sizes; the input for a size; and the call that is measured.
# fmt: off
ROWS = [
    ("read_measurements", "rows", (100, 50_000, 500_000), table_file,
     partial(fi.read_measurements, sigma=0.05)),
    ("read_resistivity", "electrodes", (20, 200, 2000), profile_file, fi.read_resistivity),
    ("read_mesh", "cells", LARGE, mesh_file, lambda path: fi.read_mesh(path, MPI.COMM_SELF)),
    ("model, data and prior", "cells", LARGE, int, field),
    ("model, data and prior", "sensors", LARGE, int, lambda n: field(2000, sensors=n)),
    ("solve", "cells", LARGE, field, lambda p: p.model().solve()),
    ("gradient and Hessian action", "cells", LARGE, field, derivatives),
    ("gradient and Hessian action", "steps", (10, 100, 1000),
     lambda n: field(2000, times=np.linspace(0, 1, n + 1)), derivatives),
    ("gradient and Hessian action, for_scipy", "cells", LARGE, field, through_scipy),
    ("gradient, for_torch", "cells", LARGE, field, through_torch),
    ("gradient, for_jax under jit", "cells", LARGE, field, through_jax),
    ("88 densities, emcee", "cells", SMALL, scalars, through_emcee),
    ("minimize", "cells", MEDIUM, field, fitted),
    ("minimize", "sensors", (20, 2000, 20_000), lambda n: field(2000, sensors=n), fitted),
    ("minimize, bounds", "cells", MEDIUM, partial(field, bounds=(-0.25, 0.25)), fitted),
    ("minimize, bounds, weak penalty", "cells", (100, 1000, 10_000),
     partial(source, bounds=(-0.25, 0.25), sensors=2000), fitted),
    ("minimize, L-BFGS", "cells", SMALL, field, quiet(fi.minimize, method="lbfgs")),
    ("minimize, total variation", "cells", SMALL, partial(field, prior=variation), fitted),
    ("minimize, scalars", "cells", MEDIUM, scalars, fitted),
    ("minimize, block state", "cells", MEDIUM, with_multiplier, fitted),
    ("minimize, field on a coarser mesh", "cells", MEDIUM, partial(steady, coarser=7), fitted),
    ("minimize, periodic", "cells", MEDIUM, partial(steady, periodic=True), fitted),
    ("minimize, complex", "cells", MEDIUM, partial(steady, absorption=3j), fitted),
    ("minimize, wave", "cells", SMALL, drum, fitted),
    ("minimize, internal variable", "cells", SMALL, creep, fitted),
    ("minimize, survey", "point sources", (3, 30, 300), survey, fitted),
    ("minimize, chosen steps", "cells", SMALL, evolving, fitted),
    ("minimize, history in time", "knots", (11, 51, 501), history, fitted),
    ("minimize, AR1 noise", "readings", MEDIUM, partial(noisy, noise=fi.noise.AR1(0.005, 0.7)),
     fitted),
    ("minimize, Student noise", "readings", MEDIUM,
     partial(noisy, noise=fi.noise.StudentT(0.005, 4)), fitted),
    ("minimize, resistivity", "electrodes", (8, 20, 200), ground, fitted),
    ("minimize, complete electrodes", "cells across", (12, 32, 101), tank, fitted),
    ("multistart", "cells", SMALL, scalars, quiet(fi.multistart)),
    ("save and load", "cells", LARGE, unfitted, round_trip),
    ("Fit.plot", "cells", LARGE, unfitted, lambda fit: fit.plot(OUT / "fit.png")),
    ("Fit.write", "cells", LARGE, unfitted, lambda fit: fit.write(OUT / "fit.vtu")),
    ("profile", "cells", SMALL, lambda n: fitted(scalars(n)), quiet(fi.profile)),
    ("ellipsoid", "cells", MEDIUM, lambda n: fitted(scalars(n)), fi.ellipsoid),
    ("residual_table", "sensors", (20, 2000, 20_000), lambda n: fitted(field(2000, sensors=n)),
     lambda fit: fit.residual_table()),
    ("compare_models", "cells", MEDIUM, rivals, fi.compare_models),
    ("discretization_shift", "cells", MEDIUM, lambda n: fitted(measured(field(n))),
     fi.discretization_shift),
    ("profile, with the mesh's error", "cells", SMALL, lambda n: fitted(measured(scalars(n))),
     quiet(fi.profile)),
    ("forecast of 3, with that error", "cells", SMALL, partial(with_places, count=3),
     lambda given: fi.forecast(*given)),
    ("Laplace.predict of 10, with that error", "cells", MEDIUM,
     partial(with_places, method=fi.laplace), lambda given: given[0].predict(given[1])),
    ("Laplace.predict, with that error", "points", (10, 200, 2000),
     partial(with_places, 2000, method=fi.laplace), lambda given: given[0].predict(given[1])),
    ("adapt", "times the precision", (0.1, 1, 10), to_refine,
     lambda given: fi.adapt(*given, progress=False)),
    ("ivanov", "cells", SMALL, partial(field, prior=h1), quiet(fi.ivanov)),
    ("choose_weight, linear", "cells", MEDIUM, source, quiet(fi.choose_weight)),
    ("choose_weight, nonlinear", "cells", SMALL, partial(field, prior=h1),
     quiet(fi.choose_weight, rule="discrepancy")),
    ("thin plate", "points", (200, 5000, 50_000), lambda n: fi.Measurements(*cloud(n)),
     lambda data: fi.choose_weight(thin_plate_on_box(MPI.COMM_SELF, data), progress=False)),
    ("error_study", "cells", SMALL, source, quiet(fi.error_study, truth=TRUTH, weight=1e-5)),
    ("laplace with std", "cells", (200, 1800, 18_000), lambda n: fitted(field(n)),
     lambda fit: fi.laplace(fit).std),
    ("sample, scalars", "steps", (10, 100, 1000), lambda n: (fitted(scalars(200)), n),
     lambda given: fi.sample(*given, progress=False)),
    ("sample, field", "cells", SMALL, lambda n: fitted(field(n)),
     quiet(fi.sample, steps=50, warmup=50)),
    ("randomized_fits, 20", "cells", SMALL, lambda n: fitted(field(n)),
     lambda fit: fi.randomized_fits(fit, 20, progress=False)),
    ("design of 10 from 200", "cells", MEDIUM, lambda n: candidates(n, 200),
     lambda given: fi.design(*given, 10, progress=False)),
    ("design of 10", "candidates", (20, 200, 2000), partial(candidates, 2000),
     lambda given: fi.design(*given, 10, progress=False)),
    ("data_worth", "candidates", (20, 200, 2000), partial(candidates, 2000),
     lambda given: fi.data_worth(given[0], places(given[0], 1), given[1])),
    ("polynomial_chaos", "cells", SMALL, scalars, quiet(fi.polynomial_chaos)),
    ("stochastic_galerkin", "cells", SMALL, scalars, quiet(fi.stochastic_galerkin)),
    ("calibrate", "scenarios", (4, 32, 320), lambda n: (scalars(500), n),
     lambda given: fi.calibrate(given[0], CONDITIONS, scenarios=given[1], progress=False)),
    ("explore", "runs", (12, 30, 300), lambda n: (scalars(500), n),
     lambda given: fi.explore(
         given[0], CONDITIONS, fi.criteria.Mean(), runs=given[1], progress=False)),
    ("semismooth_newton", "cells", MEDIUM, control, quiet(fi.semismooth_newton)),
    ("sqp", "cells", MEDIUM, control, quiet(fi.sqp)),
    ("nonsmooth_descent", "cells", SMALL, partial(control, f=RELU, bounds=(None, None)),
     quiet(fi.nonsmooth_descent)),
    ("train_network", "samples", (100, 2000, 20_000), cloud, lambda xy: fi.train_network(*xy)),
    ("MRI", "pixels", (64, 400, 4000), scan,
     lambda data: fi.sqp(fi.MRI(MPI.COMM_SELF, data), tolerance=1e-4, progress=False)),
]
# fmt: on
EXTRAS = {through_torch: "torch", through_jax: "jax", through_emcee: "emcee"}


class Overtime(BaseException):
    """Not an Exception, which a method might catch."""


def interrupt(*_):
    raise Overtime


def megabytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(call, given, cap):
    """One entry of the table: the time, and how far the resident memory rose."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    signal.alarm(cap)
    try:
        result = call(given)
    except Overtime:
        return f"over {cap} s"
    finally:
        signal.alarm(0)
    seconds, growth = time.perf_counter() - start, megabytes("VmHWM") - before
    mark = "" if np.all(getattr(result, "converged", True)) else " †"
    return f"{float(f'{seconds:.2g}'):g} s, {growth:.0f} MB{mark}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names start so")
    parser.add_argument("--cap", type=int, default=60, help="the most seconds for one call")
    options = parser.parse_args()
    rows = [row for row in ROWS if row[0].startswith(tuple(options.only))]
    if not rows or MPI.COMM_WORLD.size > 1:
        sys.exit(f"Run on one rank, with rows from {sorted({row[0] for row in ROWS})}.")
    signal.signal(signal.SIGALRM, interrupt)
    print("| method | sizes | small | usual | ten times |\n|---|---|---|---|---|")
    for name, unit, sizes, build, call in rows:
        if call in EXTRAS and not find_spec(EXTRAS[call]):
            print(f"| {name} | it needs ./run --extras |")
            continue
        measure(call, build(sizes[0]), 300)
        entries = " | ".join(measure(call, build(size), options.cap) for size in sizes)
        print(f"| {name} | {' / '.join(f'{n:,}' for n in sizes)} {unit} | {entries} |", flush=True)


if __name__ == "__main__":
    main()
