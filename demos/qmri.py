"""Quantitative MRI: T1, T2 and proton density from a quarter of k-space.

Dictionary matching gives the start. SQP then fits the data with the Bloch equations, and with a
network that has learned them. Errors are relative, in L², over the pixels that hold tissue.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--n", type=int, default=128, help="pixels a side of the generated phantom")
parser.add_argument(
    "--data",
    type=Path,
    metavar="NPZ",
    help="your own scan: the arrays kspace, mask, flip_angles, repetition_time and sigma",
)
parser.add_argument("--small", action="store_true", help="a tiny size, for a quick check")
parser.add_argument("--out", type=Path, default=Path("out/qmri"), metavar="DIR")
args = parser.parse_args()

report = fi.Report(args.out, MPI.COMM_WORLD)
if args.data:
    arrays, truth = np.load(args.data), None
    sequence = fi.Bloch(arrays["flip_angles"], float(arrays["repetition_time"]))
    scan = fi.Scan(arrays["kspace"], arrays["mask"], sequence, float(arrays["sigma"]))
else:
    truth = fi.phantom(16 if args.small else args.n)
    scan = fi.Scan.simulate(truth, share=0.25, sigma=0.005, seed=0)

images, fits = {"dictionary": fi.match_dictionary(scan)}, {}
for name, signal in {"bloch": scan.sequence, "network": scan.sequence.learn()}.items():
    fits[name] = fi.sqp(
        fi.MRI(report.comm, scan, signal, start=images["dictionary"]), tolerance=1e-4
    )
    images[name] = fits[name].values
    report.print(f"{name}:", fits[name])

reference = truth or images["bloch"]
tissue = reference["rho"] > 0.05 * reference["rho"].max()
labels = {name: name + " (NOT CONVERGED)" * (not fit.converged) for name, fit in fits.items()}


def show(axes, image, title, top):
    drawn = axes.imshow(np.where(tissue, image, 0), vmin=0, vmax=top, cmap="magma")
    axes.figure.colorbar(drawn, ax=axes, shrink=0.85)
    axes.set(title=title, xticks=[], yticks=[])


def figure(file, rows, tops):
    panels = [
        partial(show, image=row[key], title=f"{key}, {labels.get(name, name)}", top=tops[key])
        for name, row in rows.items()
        for key in reference
    ]
    report.figure(file, *panels)


tops = {key: 1.1 * reference[key][tissue].max() for key in reference}
figure("images.png", ({"truth": truth} if truth else {}) | images, tops)
errors = {}
if truth:
    gaps = {name: {k: np.abs(row[k] - truth[k]) for k in truth} for name, row in images.items()}
    figure("errors.png", gaps, {key: top / 5 for key, top in tops.items()})
    for name, gap in gaps.items():
        errors[name] = {
            k: np.linalg.norm(gap[k][tissue]) / np.linalg.norm(truth[k][tissue]) for k in gap
        }
        report.print(f"{name:12}", *(f"{key} {error:.1%} " for key, error in errors[name].items()))
report.summary(errors=errors, converged=all(fit.converged for fit in fits.values()))
