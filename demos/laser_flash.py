"""Thermal diffusivity from a laser-flash thermogram.

A pulse heats the front of a disc and a detector follows the centre of the rear. Diffusivity, Biot
number, the laser's intensity, the detector's offset and the noise level are fitted together, with
a slab for the disc. With --posterior the disc is axisymmetric, and the unknowns are also sampled
through a stochastic Galerkin surrogate. Units are mm and ms.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, metavar="FILE", help="time (ms), signal; else simulated")
parser.add_argument("--thickness", type=float, metavar="MM", help="of the disc (simulated: 2)")
parser.add_argument("--pulse", type=float, metavar="MS", help="its duration (simulated: 1.5)")
parser.add_argument("--blind", type=float, default=5.0, metavar="MS", help="left out after t = 0")
parser.add_argument("--posterior", action="store_true", help="sample the axisymmetric model")
parser.add_argument("--diameter", type=float, metavar="MM", help="of the disc (default: 10)")
parser.add_argument("--spot", type=float, metavar="MM", help="the laser's diameter, if smaller")
parser.add_argument("--steps", type=int, help="of all four chains together (default: a million)")
parser.add_argument("--verify", action="store_true", help="compare with delayed acceptance")
parser.add_argument("--small", action="store_true", help="a coarse model and short chains")
parser.add_argument("--out", type=Path, default=Path("out/laser_flash"), metavar="DIR")
args = parser.parse_args()
if args.data and None in (args.thickness, args.pulse):
    parser.error("--data needs --thickness and --pulse")
if not args.posterior and (args.verify or {args.diameter, args.spot, args.steps} != {None}):
    parser.error("--diameter, --spot, --steps and --verify need --posterior")

comm = MPI.COMM_WORLD
report = fi.Report(args.out, comm)
thickness = 2.0 if args.thickness is None else args.thickness
pulse = 1.5 if args.pulse is None else args.pulse
shape = {"cells": 6, "steps": 36} if args.small else {"cells": 8 if args.posterior else 16}
centre = [thickness]
if args.posterior:
    diameter = 10.0 if args.diameter is None else args.diameter
    shape |= {"radius": diameter / 2, "spot": args.spot and args.spot / 2}
    centre = [[thickness, 0.0]]


def detector(times):
    return fi.Points(centre, times, of=lambda u, p: p.offset + u)


def model(times, diffusivity, intensity, offset):
    unknowns = {
        "diffusivity": fi.Scalar(diffusivity, log=True),
        "biot": fi.Scalar(0.05, bounds=(0, None)),
        "intensity": fi.Scalar(intensity),
        "offset": fi.Scalar(offset, scale=abs(intensity)),
    }
    span = (times.min(), times.max())
    return fi.models.laser_flash(comm, thickness, pulse, span, unknowns, **shape)


if args.data:
    table = fi.read_readings(args.data, {"time": 0, "value": 1})
    times, signal = table.columns["time"], table.columns["value"]
else:
    times = np.linspace(-20, 200, 441)
    truth = model(times, diffusivity=0.03, intensity=5.0, offset=-0.2)
    signal = fi.simulate(truth, detector(times), {"biot": 0.1}, sigma=0.05, seed=0).values

# The flash itself dazzles the detector.
seen = (times <= 0) | (times >= args.blind)
times, signal = times[seen], signal[seen]

# Parker's formula for a slab without losses gives the start, from the time of half the rise.
offset = np.median(signal[times <= max(0, times.min())])
rise = np.percentile(signal, 95) - offset
half_time = times[(times > 0) & (signal > offset + rise / 2)].min()
pde = model(times, 0.1388 * thickness**2 / half_time, rise, offset)

noise = fi.Scalar(0.02 * rise, log=True)
problem = fi.Problem(pde, {"rear face": fi.Measurements(detector(times), signal, noise)})
fit = fi.minimize(problem)
diffusivity = 1000 * fit["diffusivity"]
report.print(fit, f"\nDiffusivity: {diffusivity:.2f} mm²/s")
fit.plot(report / "fit.png")
summary = {"diffusivity_mm2_per_s": diffusivity, "biot": fit["biot"], "sigma": fit["sigma"]}
summary["converged"] = fit.converged

if args.posterior:  # the priors are flat
    ranges = fi.ranges_around(fit, 12)
    surrogate = fi.stochastic_galerkin(problem, ranges, noise_tolerance=1e-3)
    cheap = problem.replace(model=surrogate)
    steps = args.steps if args.steps is not None else 20_000 if args.small else 10**6
    posterior = fi.sample(fi.minimize(cheap, fit.x), steps // 4, method="random_walk")
    low, high = 1000 * posterior.interval("diffusivity")
    report.print(f"\n{surrogate}\n\n{posterior}\nDiffusivity, 95%: {low:.2f} to {high:.2f} mm²/s")
    surrogate.plot(report / "surrogate.png")
    posterior.plot(report / "posterior.png")
    summary |= {
        "converged": fit.converged and surrogate.converged and posterior.converged,
        "posterior_mean": dict(posterior.mean),
        "posterior_std": dict(posterior.std),
        "diffusivity_interval_mm2_per_s": [low, high],
        "min_ess": posterior.min_ess,
        "surrogate_degree": surrogate.degree,
    }
    if args.verify:
        exact = fi.sample(fit, coarse=cheap, subchain=100, method="random_walk", seed=1)
        errors = np.hypot(exact.table["mcse"], posterior.table["mcse"])
        gap = ((exact.table["mean"] - posterior.table["mean"]).abs() / errors)[:-1].max()
        report.print(f"\n{exact}\nThe means differ by up to {gap:.1f} standard errors.")
        summary |= {"delayed_acceptance_mean": dict(exact.mean), "gap_in_standard_errors": gap}
        summary["converged"] &= exact.converged
report.summary(**summary)
