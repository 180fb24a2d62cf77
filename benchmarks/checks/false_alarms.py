"""How often the diagnostics report something on clean data, and whether they name gross outliers.

The model is a sum of two decays in time, with amplitudes that vary along a line of sensors. It is
written in NumPy, since the diagnostics see only readings, predictions and noise.
"""

import argparse
from collections import Counter

import numpy as np
from mpi4py import MPI

import fem_inverse as fi
from fem_inverse import noise
from fem_inverse.maps import Explicit, Stack
from fem_inverse.spaces import Block

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sets", type=int, default=400, help="data sets of each design and noise")
parser.add_argument("--only", nargs="+", metavar="NOISE", help="some of the noises, by name")
args = parser.parse_args()
ensemble = fi.Ensemble(MPI.COMM_WORLD)


class Decays(fi.Map):
    """a exp(-rate t) + b x exp(-t / 4)."""

    def __init__(self, domain, name, where):
        x, t = np.meshgrid(where.x[:, 0], where.times)
        self.x, self.t, self.domain = x.ravel(), t.ravel(), domain
        self.codomain = fi.Space(domain.comm, {name: Block(x.size)})

    def at(self, unknowns):
        a, b, rate = unknowns
        fast, slow = np.exp(-rate * self.t), self.x * np.exp(-self.t / 4)
        J = np.column_stack([fast, slow, -a * self.t * fast])
        return Explicit(a * fast + b * slow, lambda dx: dx @ J.T, lambda w: w @ J)


class Model(fi.Model):
    def observe(self, observations, losses=()):
        domain = fi.Space(self.comm, {name: p.block for name, p in self.declared.items()})
        return self.with_fixed(Stack([Decays(domain, *item) for item in observations.items()]))


def unknown(value):
    return fi.Scalar(value, log=True)


def design(sensors, times):
    return fi.Points(np.linspace(1, 2, sensors), np.linspace(0, 3, times))


model = Model(ensemble.comm, {"a": unknown(100.0), "b": unknown(20.0), "rate": unknown(1.5)})
DESIGNS = {"2 × 8": design(2, 8), "3 × 30": design(3, 30), "40 × 4": design(40, 4)}
DESIGNS["12 × 200"] = design(12, 200)
NOISES = {
    "σ known": noise.Gaussian(1.0),
    "σ estimated": noise.Gaussian(unknown(1.0)),
    "relative": noise.Relative(unknown(0.03)),
    "Student's t": noise.StudentT(unknown(1.0)),
    "Poisson": noise.Poisson(),
    "AR(1)": noise.AR1(unknown(1.0), 0.6),
}


def fitted(data):
    return fi.minimize(fi.Problem(model, data), method="gauss_newton", progress=False)


def say(text):
    if ensemble.everyone.rank == 0:
        print(text, flush=True)


shares, kinds = [], Counter()
for row, (title, scatter) in enumerate(NOISES.items()):
    if args.only and title not in args.only:
        continue
    for column, where in enumerate(DESIGNS.values()):

        def found(number, case=(row, column), where=where, scatter=scatter):
            data = fi.simulate(model, where, noise=scatter, seed=[*case, number])
            return [finding.kind for finding in fitted(data).findings]

        reports = ensemble.map(found, range(args.sets))
        kinds.update(kind for report in reports for kind in report)
        shares.append(np.mean([bool(report) for report in reports]))
    cells = zip(DESIGNS, shares[-len(DESIGNS) :], strict=True)
    say(f"{title:12}" + "".join(f"  {name}: {share:.2%}" for name, share in cells))
say(f"false alarms in {np.mean(shares):.2%} of {args.sets * len(shares)} data sets: {dict(kinds)}")

clean = fi.simulate(model, DESIGNS["12 × 200"], sigma=1.0, seed=0)
rows, values = [17, 480, 1033, 1700, 2391], clean.values.copy()
values[rows] += [50, -50, 50, 50, -50]
for title in ("σ known", "σ estimated", "Student's t"):
    fit = fitted(fi.Measurements(clean.observation, values, noise=NOISES[title]))
    named = sorted(row for finding in fit.findings for _, row in finding.rows)
    say(f"{title}: of the outliers {rows}, it names {named}")
    assert named == rows or not fit.problem.noise["data"].gaussian
assert np.mean(shares) <= 0.05 and (args.sets < 400 or max(shares) <= 0.05)
