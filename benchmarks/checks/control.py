"""The convergence figures of docs/control.md and docs/networks.md.

Name any of box, kink and hidden to run only those. Runs on any number of ranks.
"""

import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from control_problems import boxed, hidden_nonlinearity, kinked, phases
from support import COMM, l2_distance

import fem_inverse as fi


def show(text):
    if COMM.rank == 0:
        print(text, flush=True)


def errors(result, y, u):
    state, control = l2_distance(result.solve().final, y), l2_distance(result["u"], u)
    return f"state {state:.2e}  control {control:.2e}"


parts = sys.argv[1:] or ["box", "kink", "hidden"]
for n in (32, 64, 128) if "box" in parts else ():
    manufactured, *exact = boxed(n)
    for name, problem in {"manufactured": manufactured, "Allen-Cahn": phases(n)}.items():
        for solver in (fi.semismooth_newton, fi.sqp):
            result = solver(problem, progress=False)
            assert result.converged, result
            last = " ".join(f"{residual.total:.0e}" for residual in result.residuals[-4:])
            accuracy = errors(result, *exact) if problem is manufactured else f"{result.cost:.10g}"
            show(f"{name} {n} {solver.__name__}: {result.iterations} steps, {last}; {accuracy}")

for n in (8, 16, 32) if "kink" in parts else ():
    problem, *exact = kinked(n)
    result = fi.nonsmooth_descent(problem, progress=False)
    assert result.converged, result
    measures = " ".join(f"{k} {value:.2g}" for k, value in result.stationarity._asdict().items())
    show(f"kink {n}: {result.iterations} steps; {errors(result, *exact)}; {measures}")

for dimension, seed in product((1, 2), range(3)) if "hidden" in parts else ():
    fit, (mean, worst) = hidden_nonlinearity(dimension, 8, 60, seed)
    assert fit.converged, fit
    show(f"hidden f in {dimension}D: {fit.iterations} steps; L² {mean:.1%}, maximum {worst:.1%}")
