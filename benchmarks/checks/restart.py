"""Kill each long method at 20 random moments, resume it, and compare with an unbroken run.

Every fourth signal is SIGTERM, and the others are SIGKILL. The checkpoint as it stands after the
tenth is also finished on two ranks, which then share the mesh.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import arviz_stats.base  # noqa: F401 (imported once here, not by each of the many workers)
import numpy as np
import sklearn.gaussian_process  # noqa: F401
import ufl
from scipy import stats

METHODS = ("fit", "profiles", "chains", "study", "calibration", "design")


def work(method, folder, ready=None):
    """Run a method, and write the numbers to compare beside its checkpoint."""
    from dolfinx import fem, mesh  # MPI starts here, so that the driver can fork and launch jobs
    from mpi4py import MPI

    import fem_inverse as fi

    warnings.simplefilter("ignore", fi.ConvergenceWarning)
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, 32), ("P", 1))
    unknowns = {"k": fi.Scalar(0.5, bounds=(0.2, 2)), "q": fi.Scalar(10.0), "m": fi.Field(V)}

    def form(u, u_t, v, p, t):
        return (p.k * ufl.exp(p.m) * u.dx(0) * v.dx(0) + (u_t + u**3 - p.q) * v) * ufl.dx(degree=4)

    times = np.linspace(0, 1, {"fit": 601, "profiles": 121, "calibration": 11}.get(method, 2))
    pde = fi.Transient(
        form, V, unknowns, times=times, bcs=[fi.dirichlet(V, 0.0)], scheme="backward_euler"
    )
    truth = {"m": lambda x: np.sin(4 * x[0]) / 2}
    data = fi.simulate(pde, np.linspace(0.05, 0.95, 12), truth, sigma=0.05, seed=0)
    field = fi.Problem(pde.fix(k=0.5, q=10.0), data, prior={"m": fi.H1(V, 0.1)})
    scalars, conditions = fi.Problem(pde.fix(m=0.0), data), {"q": stats.uniform(8, 4)}
    fit = fi.minimize(scalars) if method == "profiles" else None
    keep = {"checkpoint": folder, "progress": False}
    if ready is not None:
        ready.set()
    if method == "fit":
        numbers = [field.digest(fi.minimize(field, **keep).x)]
    elif method == "profiles":
        profiles = fi.profile(fit, **keep)
        numbers = [list(profiles[name].interval()) for name in "kq"]
    elif method == "chains":
        numbers = fi.sample(scalars, steps=300, **keep).draws["k"]
    elif method == "study":
        numbers = fi.error_study(field, truth, 60, **keep).table["L2"]
    elif method == "calibration":
        numbers = [
            fi.calibrate(scalars, conditions, fi.criteria.WorstCase(), scenarios=16, **keep)["k"]
        ]
    else:
        runs = fi.explore(scalars, conditions, [fi.criteria.Mean()], runs=40, **keep)
        numbers = [runs.estimate(fi.criteria.Mean())["k"]]
    if MPI.COMM_WORLD.rank == 0:
        Path(f"{folder}.json").write_text(json.dumps(np.ravel(numbers).tolist()))


def attempt(method, folder, seconds=None, ending=signal.SIGKILL):
    """Run on one rank for so many seconds. Gives how long it worked, and whether it finished."""
    ready = multiprocessing.Event()
    worker = multiprocessing.get_context("fork").Process(target=work, args=(method, folder, ready))
    worker.start()
    while worker.is_alive() and not ready.wait(0.01):
        pass
    start = time.perf_counter()
    worker.join(seconds)
    if worker.is_alive():
        os.kill(worker.pid, ending)
        worker.join()
    if worker.exitcode not in (0, -ending, 143, ending):  # the last is PETSc's, outside the method
        sys.exit(f"{method} failed with status {worker.exitcode}")
    return time.perf_counter() - start, worker.exitcode == 0


def check(method, scratch, rng):
    def difference(name):
        found, whole = (
            np.array(json.loads((scratch / f"{n}.json").read_text())) for n in (name, "whole")
        )
        return float(np.abs(found - whole).max() / np.abs(whole).max())

    attempt(method, scratch / "whole")
    seconds, _ = attempt(method, scratch / "warm")
    kills, errors, broken = 0, [], scratch / "broken"
    while kills < 20:
        ending = signal.SIGTERM if kills % 4 == 3 else signal.SIGKILL
        if attempt(method, broken, rng.uniform(0, seconds / 4), ending)[1]:
            errors.append(difference("broken"))
            shutil.rmtree(broken)
            continue
        kills += 1
        if kills >= 10 and broken.exists() and not (scratch / "moved").exists():
            shutil.copytree(broken, scratch / "moved")
    attempt(method, broken)
    two = ["timeout", "300", "mpirun", "-n", "2", sys.executable, __file__, method]
    subprocess.run([*two, "--resume", scratch / "moved"], check=True)
    return {"one rank": max([*errors, difference("broken")]), "two ranks": difference("moved")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS, help=", ".join(METHODS))
    parser.add_argument("--resume", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for method in args.methods:
        if args.resume:
            work(method, args.resume)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            differences = check(method, Path(scratch), np.random.default_rng(0))
        print(method, "differs by", differences, flush=True)
        if differences["one rank"] > 1e-10 or differences["two ranks"] > 1e-4:
            sys.exit(f"{method} does not resume to the unbroken result")
