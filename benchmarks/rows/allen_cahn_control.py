"""Box-constrained Allen-Cahn control, against dolfinx-adjoint with SciPy's L-BFGS-B.

Both sides start from the same control, and are stopped as soon as their cost is within a relative
1e-7 of the least. `ours_s` is the slower of our two solvers. The row also has their times to a KKT
residual of 1e-8.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from time import perf_counter

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

ROOT = Path(__file__).resolve().parents[2]
ALPHA, BOUND, EPSILON, GAP = 1e-5, 50.0, 0.004, 1e-7
dx = ufl.dx(degree=4)


def target(x):
    radius, angle = np.hypot(x[0] - 1, x[1] - 1), np.arctan2(x[1] - 1, x[0] - 1)
    return np.tanh((0.6 + 0.12 * np.cos(3 * angle) - radius) / 0.04)


def space(n):
    return fem.functionspace(
        mesh.create_rectangle(MPI.COMM_SELF, [(0, 0), (2, 2)], (n, n)), ("P", 1)
    )


def ours(n):
    import fem_inverse as fi
    from fem_inverse.models.allen_cahn import allen_cahn, tracking

    warnings.simplefilter("ignore", fi.ConvergenceWarning)
    V = space(n)
    g = fem.Function(V)
    g.interpolate(target)
    pde = allen_cahn(V, fi.Field(V, BOUND * g.x.array, bounds=(-BOUND, BOUND)), guess=g, dx=dx)
    problem = fi.Problem(pde, cost=tracking(g), prior={"u": fi.L2(V, ALPHA)})
    found = {"cost": fi.sqp(problem, progress=False).cost}  # this compiles too

    def timed(solver, **options):
        start = perf_counter()
        result = solver(problem, progress=False, **options)
        return perf_counter() - start, result

    for solver in (fi.semismooth_newton, fi.sqp):
        solver(problem, max_iterations=1, progress=False)
        found[f"{solver.__name__}_converged_s"], result = timed(solver)
        if not result.converged or abs(result.cost / found["cost"] - 1) > 1e-9:
            sys.exit(f"Our solvers do not converge to one cost: {result}")
        for steps in range(result.iterations, 0, -1):
            seconds, early = timed(solver, max_iterations=steps)
            if early.cost > found["cost"] * (1 + GAP):
                break
            found[f"{solver.__name__}_s"] = seconds
    return found


def peer(n, goal):
    import dolfinx_adjoint as da
    import pyadjoint
    from scipy.optimize import Bounds, minimize

    V = space(n)
    y, u, g, trial = (da.Function(V) for _ in range(4))
    g.interpolate(target)
    y.x.array[:], u.x.array[:], v = g.x.array, BOUND * g.x.array, ufl.TestFunction(V)
    start, control = u.x.array.copy(), pyadjoint.Control(u)
    F = (ufl.inner(ufl.grad(y), ufl.grad(v)) + ((y * y - 1) * y / EPSILON - u) * v) * dx
    # Of CG, CHOLMOD and PETSc's LU, with the Jacobian lagged or not, this is the fastest.
    linear = {"ksp_type": "cg", "pc_type": "icc", "ksp_rtol": 1e-9}
    newton = {"snes_linesearch_type": "none", "snes_atol": 1e-10}
    solver = da.NonlinearProblem(
        F,
        u=y,
        petsc_options=linear | newton,
        adjoint_petsc_options=linear,
        jit_options={"cffi_extra_compile_args": ["-O3", "-march=native"]},
    )
    solver.solve()
    cost = da.assemble_scalar(((y - g) ** 2 + ALPHA * u**2) / 2 * ufl.dx)
    functional = pyadjoint.ReducedFunctional(cost, control)
    pyadjoint.pause_annotation()
    # The L² metric, with the best factor of those tried. At ALPHA the first step fails.
    scale = np.sqrt(1e-3 * fem.assemble_vector(fem.form(v * ufl.dx)).array)
    costs = []

    def evaluate(w):
        trial.x.array[:] = w / scale
        costs.append(float(functional(trial)))
        if costs[-1] <= goal * (1 + GAP):
            raise StopIteration
        return costs[-1], functional.derivative().x.array / scale

    evaluate(scale * start)  # compiles
    began, box = perf_counter(), Bounds(-BOUND * scale, BOUND * scale)
    options = {"ftol": 0, "gtol": 0, "maxcor": 20, "maxfun": 1000}
    try:
        minimize(evaluate, scale * start, jac=True, method="L-BFGS-B", bounds=box, options=options)
    except StopIteration:
        return {
            "peer_s": perf_counter() - began,
            "peer_cost": costs[-1],
            "evaluations": len(costs) - 1,
        }
    sys.exit(f"The peer stopped at the cost {min(costs)}, above our {goal}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=128, help="cells a side")
    parser.add_argument("--goal", type=float, help="be the peer, and stop at this cost")
    args = parser.parse_args()
    if args.goal is not None:
        return print(json.dumps(peer(args.n, args.goal)))
    row = ours(args.n)
    environment = os.environ | {
        "FEM_INVERSE_ENVIRONMENT": str(ROOT / ".peers/dolfinx-adjoint"),
        "FEM_INVERSE_ENVIRONMENT_FILE": str(ROOT / "benchmarks/environments/dolfinx-adjoint.yml"),
    }
    command = [ROOT / "run", "python", __file__, "--n", str(args.n), "--goal", str(row["cost"])]
    job = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    row |= json.loads(job.stdout.splitlines()[-1])
    if abs(row["peer_cost"] / row["cost"] - 1) > 1.01 * GAP:
        sys.exit(f"The answers differ: {row}")
    slower = max(row["sqp_s"], row["semismooth_newton_s"])
    print(json.dumps({"ours_s": slower, "peer": "dolfinx-adjoint", **row}))


if __name__ == "__main__":
    main()
