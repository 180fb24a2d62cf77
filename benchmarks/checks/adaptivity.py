"""How many dofs adaptive and uniform meshes need for a tenth of a standard deviation.

The problem is the L-shape of tests/exact_problems.py. Its readings are exact, so the errors here
are true ones. Uniform meshes grow by a tenth from side to side, so that they overshoot little.
"""

import argparse
import sys
from pathlib import Path

import fem_inverse as fi

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from exact_problems import COMM, corner, l_shape

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--degree", type=int, default=1)
parser.add_argument("--sigma", type=float, default=2e-3)
args = parser.parse_args()


def problem_on(domain):
    return corner(degree=args.degree, domain=domain).problem(args.sigma)


def show(name, dofs, error):
    if COMM.rank == 0:
        print(f"{name}: {dofs} dofs, error {error:.4f} standard deviations", flush=True)


result = fi.adapt(problem_on, l_shape(2))
for level in result.levels:
    show("adaptive", level.dofs, abs(level.values[0]) / level.deviations[0])
cells, error = 8, 1.0
while error > 0.1:
    fit = fi.minimize(problem_on(l_shape(cells)))
    error = abs(fit["q"]) / result.levels[-1].deviations[0]
    show("uniform", fit.problem.model().V.dofmap.index_map.size_global, error)
    cells = round(cells * (1.1 if error < 0.25 else 2))
