"""Thermal diffusivity from a laser-flash thermogram.

A pulse heats the front of a disc and a detector follows the rear. Diffusivity, Biot number, the
detector's scale and offset, and the noise level are fitted together. Units are mm and ms.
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
parser.add_argument("--out", type=Path, default=Path("out/laser_flash"), metavar="DIR")
args = parser.parse_args()
if args.data and None in (args.thickness, args.pulse):
    parser.error("--data needs --thickness and --pulse")

comm = MPI.COMM_WORLD
report = fi.Report(args.out, comm)
thickness = 2.0 if args.thickness is None else args.thickness
pulse = 1.5 if args.pulse is None else args.pulse


def detector(u, p):
    return p.offset + p.scale * u


def model(times, diffusivity, scale, offset):
    unknowns = {
        "diffusivity": fi.Scalar(diffusivity, log=True),
        "biot": fi.Scalar(0.05, bounds=(0, None)),
        "scale": fi.Scalar(scale),
        "offset": fi.Scalar(offset, scale=abs(scale)),
    }
    return fi.models.laser_flash(comm, thickness, pulse, (times.min(), times.max()), unknowns)


if args.data:
    table = fi.read_readings(args.data, {"time": 0, "value": 1})
    times, signal = table.columns["time"], table.columns["value"]
else:
    times = np.linspace(-20, 200, 441)
    rear = fi.Points([thickness], times, of=detector)
    truth = model(times, diffusivity=0.03, scale=5.0, offset=-0.2)
    signal = fi.simulate(truth, rear, {"biot": 0.1}, sigma=0.05, seed=0).values

# The flash itself dazzles the detector.
seen = (times <= 0) | (times >= args.blind)
times, signal = times[seen], signal[seen]

# Parker's formula for a slab without losses gives the start, from the time of half the rise.
offset = np.median(signal[times <= max(0, times.min())])
rise = np.percentile(signal, 95) - offset
half_time = times[(times > 0) & (signal > offset + rise / 2)].min()
pde = model(times, 0.1388 * thickness**2 / half_time, rise, offset)

noise = fi.Scalar(0.02 * rise, log=True)
data = fi.Measurements(fi.Points([thickness], times, of=detector), signal, noise)
fit = fi.minimize(fi.Problem(pde, {"rear face": data}))
diffusivity = 1000 * fit["diffusivity"]
report.print(fit, f"\nDiffusivity: {diffusivity:.2f} mm²/s")
fit.plot(report / "fit.png")
report.summary(
    diffusivity_mm2_per_s=diffusivity, biot=fit["biot"], sigma=fit["sigma"], converged=fit.converged
)
