"""A bay's field of Manning's n from tide gauges, when the tide at its mouth is uncertain.

The classical fit takes the tide to be the mean one, and the robust fit minimises the mean cost
over scenarios. Both are judged on fresh ones. Under mpirun the ranks share the scenarios out.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from scipy import stats

import fem_inverse as fi
from fem_inverse.models.shallow_water import Tide, shallow_water

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scenarios", type=int, default=16, help="for the robust fit")
parser.add_argument("--fresh", type=int, default=256, help="scenarios for the comparison")
parser.add_argument("--small", action="store_true", help="few steps and scenarios")
parser.add_argument("--out", type=Path, default=Path("out/tidal_basin"), metavar="DIR")
args = parser.parse_args()
steps, scenarios, fresh = (3, 2, 16) if args.small else (16, args.scenarios, args.fresh)

ensemble = fi.Ensemble(MPI.COMM_WORLD)
report = fi.Report(args.out, MPI.COMM_WORLD)
bay = fi.read_mesh(Path(__file__).parents[1] / "meshes" / "basin.msh", ensemble.comm)
M, x = fem.functionspace(bay.mesh, ("P", 1)), ufl.SpatialCoordinate(bay.mesh)

PERIOD = 6 * 3600.0
times = np.linspace(0, PERIOD * steps / 16, steps + 1)
unknowns = {
    "n": fi.Field(M, 0.04, log=True),
    "amplitude": fi.Scalar(1.0),
    "phase": fi.Scalar(0.0),
}
mouth = bay.facet_tags.find(bay.names["sea"])
model = shallow_water(
    bay.mesh,
    unknowns,
    level=0.0,
    bed=-4 + x[0] / 12000,
    manning=lambda p: p.n,
    boundaries=[Tide(mouth, 0.0, lambda p: p.amplitude, PERIOD, lambda p: p.phase)],
    times=times,
    degree=0,
    scheme="backward_euler",
)


def marsh(x):
    return 0.035 + 0.04 * np.exp(-((x[0] - 4000) ** 2 + (x[1] - 1200) ** 2) / 2000**2)


places = [
    (1600, 300),
    (3100, -200),
    (3100, 1400),
    (5100, 100),
    (5100, 2300),
    (7700, 900),
    (10400, 300),
]
data = fi.simulate(
    model, fi.Points(places, times[1:], component=0), {"n": marsh}, sigma=0.02, seed=0
)
prior = fi.Matern(M, std=0.4, length=4000, mean=np.log(0.04))
problem = fi.Problem(model, data, prior={"n": prior})
tide = {"amplitude": stats.uniform(0.5, 1.0), "phase": stats.uniform(-0.3, 0.6)}

options = {"ensemble": ensemble, "tolerance": 1e-4}
classical = fi.calibrate(problem, tide, fi.criteria.MeanConditions(), **options)
start = time.perf_counter()
robust = fi.calibrate(problem, tide, scenarios=scenarios, start=classical, **options)
seconds = time.perf_counter() - start
estimates = {"mean conditions": classical, "robust": robust}
table = fi.compare(problem, tide, estimates, scenarios=fresh, design="sobol", ensemble=ensemble)

report.print(f"{classical}\n{robust}\n\nThe robust fit took {seconds:.2f} s.\n\n{table}")
fields = {"true n": problem.unpack(problem.pack(n=marsh))["n"]}
fields |= {f"n: {name}": fit["n"] for name, fit in estimates.items()}
report.fields("friction.png", fields, sensors=np.array(places), vmin=0.02, vmax=0.08)
pictures = [
    lambda: table.plot(report / "comparison.png"),
    lambda: robust.plot(report / "robust.png"),
]
ensemble.share(lambda draw: draw(), pictures)
report.summary(
    classical_cost=classical.value,
    robust_cost=robust.value,
    fresh_misfit_classical=table.values["misfit"]["mean conditions"],
    fresh_misfit_robust=table.values["misfit"]["robust"],
    gap_error=table.gap_errors["misfit"]["robust"],
    converged=classical.converged and robust.converged,
)
