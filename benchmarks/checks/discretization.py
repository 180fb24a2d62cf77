"""The check of the discretisation error: its accuracy, the coverage that it gives, and its cost.

./run python benchmarks/checks/discretization.py [shifts | coverage | cost] [part of a name]
"""

import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from ufl import SpatialCoordinate, dx, exp, grad, inner

import fem_inverse as fi

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))
import exact_problems as exact  # noqa: E402

DATA_SETS = 200
SHIFTS = {
    "heat, backward Euler": exact.heat,
    "heat, sdirk2": partial(exact.heat, scheme="sdirk2"),
    "heat, chosen steps": partial(exact.heat, scheme=None),
    "heat in 1D, explicit": partial(exact.heat, 8, 60, "ssprk2", dimension=1),
    "nonlinear conductivity": exact.nonlinear,
    "elasticity": exact.elasticity,
    "Poisson in 3D": partial(exact.poisson, 5, 3),
    "quadrilaterals": partial(exact.poisson, cell_type=mesh.CellType.quadrilateral),
    "Crouzeix-Raviart": partial(exact.poisson, element=("CR", 1)),
    "one quadrature point": partial(exact.poisson, measure=dx(degree=1)),
    "L-shape, P1": exact.corner,
    "L-shape, P2": partial(exact.corner, 4, 2),
    "slit, P1": partial(exact.corner, angle=2 * np.pi),
    "slit, P2": partial(exact.corner, 4, 2, 2 * np.pi),
    "Stokes, Taylor-Hood": exact.stokes,
    "Stokes, MINI": partial(exact.stokes, 8, bubbles=True),
    "interior penalty": exact.interior_penalty,
    "fixed, weak penalty": partial(exact.interior_penalty, penalty=4.0, fixed=True),
    "Raviart-Thomas": exact.darcy,
    "artificial diffusion": exact.artificial_diffusion,
}
# For each: a coarse problem, the same on a fine mesh, and the noise.
COVERAGE = {
    "heat": (partial(exact.heat, 12, 20, "sdirk2"), partial(exact.heat, 96, 40, "sdirk2"), 0.02),
    "nonlinear": (exact.nonlinear, partial(exact.nonlinear, 128), 0.005),
    "L-shape": (partial(exact.corner, 4), partial(exact.corner, 96), 0.005),
}


def shifts(name):
    ratios = SHIFTS[name]().ratios()
    print(f"{name:24}", *(f"{unknown}: {ratio:.2f}" for unknown, ratio in ratios.items()))


def intervals(case, sigma, seed, method, **options):
    fit = fi.minimize(case.problem(sigma, seed, **options))
    return {name: tuple(ends) for name, ends in method(fit).intervals().items()}


def coverage(name):
    coarse, fine, sigma = COVERAGE[name]
    case, covered = coarse(), {}
    for seed in range(DATA_SETS):
        for label, truth in (("default", False), ("discrete_truth", True)):
            found = intervals(case, sigma, seed, fi.profile, discrete_truth=truth)
            for unknown, (low, high) in found.items():
                covered.setdefault((unknown, label), []).append(low <= case.truth[unknown] <= high)
    case = fine()
    wide, plain = (intervals(case, sigma, 0, fi.ellipsoid, discrete_truth=t) for t in (False, True))
    for unknown in case.truth:
        shares = [np.mean(covered[unknown, label]) for label in ("discrete_truth", "default")]
        growth = np.ptp(wide[unknown]) / np.ptp(plain[unknown]) - 1
        print(f"{name}, {unknown}: covered in {shares[0]:.1%} unwidened and in {shares[1]:.1%}")
        print(f"  on the fine mesh it is {growth:.1%} wider")


def cost(_):
    """Processor time of the README's fit and of its check, each time on a new mesh."""
    for _ in range(4):
        domain = mesh.create_unit_square(exact.COMM, 32, 32)
        V, M = fem.functionspace(domain, ("P", 2)), fem.functionspace(domain, ("P", 1))
        ends = fi.dirichlet(V, SpatialCoordinate(domain)[1], lambda x: abs(x[1] - 0.5) > 0.499)
        data = fi.read_measurements(ROOT / "demos/data/conductivity.csv")
        heat = lambda u, v, p: exp(p.m) * inner(grad(u), grad(v)) * dx
        start = time.process_time()
        pde = fi.Steady(heat, V, {"m": fi.Field(M)}, bcs=[ends])
        problem = fi.Problem(pde, data, prior={"m": fi.Matern(M, std=1.0, length=0.3)})
        built = time.process_time()
        fit = fi.minimize(problem)
        fitted = time.process_time()
        shift = fi.discretization_shift(fit)
        check, solve = time.process_time() - fitted, fitted - built
        print(f"problem {built - start:.3f} s, fit {solve:.3f} s, check {check:.3f} s", end=": ")
        print(f"{check / solve:.2f} fits, for a shift of {shift.distance:.2g}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", fi.ConvergenceWarning)
    parts = {"shifts": (shifts, SHIFTS), "coverage": (coverage, COVERAGE), "cost": (cost, [""])}
    for part in sys.argv[1:2] or parts:
        measure, names = parts[part]
        for name in (name for name in names if "".join(sys.argv[2:]) in name):
            measure(name)
