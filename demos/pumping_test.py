"""An aquifer's conductivity and storage from the heads that piezometers read in a pumping test.

Each file has the time since pumping began and the change of head in m, in its first two columns.
The noise is estimated too. Results are in m and days: k in m/day, Ss in 1/m and c in days.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--well",
    nargs=2,
    action="append",
    metavar=("FILE", "DISTANCE"),
    help="a piezometer's readings and its distance in m, once for each; else simulated",
)
parser.add_argument("--thickness", type=float, metavar="M", help="of the aquifer (simulated: 10)")
parser.add_argument("--rate", type=float, metavar="M3_PER_DAY", help="pumped (simulated: 800)")
parser.add_argument("--time-unit", choices=["min", "d"], help="that of the files")
parser.add_argument("--leaky", action="store_true", help="also fit the resistance c of the cover")
parser.add_argument("--noise", choices=["white", "ar1"], default="white", help="(default: white)")
parser.add_argument("--small", action="store_true", help="a coarse mesh")
parser.add_argument("--out", type=Path, default=Path("out/pumping_test"), metavar="DIR")
args = parser.parse_args()
if args.well and None in (args.thickness, args.rate, args.time_unit):
    parser.error("--well needs --thickness, --rate and --time-unit")
try:
    distances = [float(distance) for _, distance in args.well or [("", 30), ("", 90)]]
except ValueError:
    parser.error("--well takes a file and then a distance in m, such as --well heads.txt 30")

comm = MPI.COMM_WORLD
report = fi.Report(args.out, comm)
thickness = 10.0 if args.thickness is None else args.thickness
rate = 800.0 if args.rate is None else args.rate
names = ["k", "Ss", "c"] if args.leaky else ["k", "Ss"]


def aquifer(times, **start):
    unknowns = {name: fi.Scalar(start[name], log=True) for name in names}
    cells = 20 if args.small else 36
    return fi.models.pumping_test(comm, thickness, rate, distances, times, unknowns, cells=cells)


def noise(sigma, rho):
    return fi.noise.AR1(sigma, rho) if args.noise == "ar1" else fi.noise.Gaussian(sigma)


unknown_noise = noise(fi.Scalar(0.03, log=True), fi.Scalar(0.5, bounds=(-1, 1)))
if args.well:
    days = {"time": 1 / 1440 if args.time_unit == "min" else 1.0}
    wells = [
        fi.read_measurements(file, {"time": 0, "value": 1}, at=r, noise=unknown_noise, factors=days)
        for (file, _), r in zip(args.well, distances, strict=True)
    ]
else:
    times, wells = np.geomspace(1e-3, 0.5, 30), []
    truth = aquifer(times, k=50.0, Ss=3e-5, c=400.0)
    for seed, r in enumerate(distances):
        where = fi.Points([r], times)
        heads = fi.simulate(truth, where, noise=noise(0.01, 0.8), seed=seed).values
        wells.append(fi.Measurements(where, heads, noise=unknown_noise))

# Late in a test the head has fallen by a few times Q / (2π k H), which gives a start for k.
fall = -np.nanmean(np.concatenate([well.values for well in wells]))
if not fall * rate > 0:
    parser.error("pumping lowers the head: give its change, not the drawdown, and a rate above 0")
times = np.concatenate([well.observation.times for well in wells])
model = aquifer(times, k=rate / (np.pi * thickness * fall), Ss=1e-4, c=1000.0)
data = {f"piezometer {i + 1}, {r:g} m": wells[i] for i, r in enumerate(distances)}

fit = fi.minimize(fi.Problem(model, data))
report.print(fit)
fit.plot(report / "fit.png")
summary = {"estimate": {name: fit[name] for name in names}, "converged": fit.converged}
summary["noise"] = {name: fit[name] for name in fit.problem.noise_unknowns}
if fit.converged or fit.runaways:
    profiles = fi.profile(fit, names)
    report.print(f"\n{profiles}")
    profiles.plot(report / "profiles.png")
    summary["intervals"] = {name: list(ends) for name, ends in profiles.intervals().items()}
    summary["converged"] = profiles.converged
report.summary(**summary)
