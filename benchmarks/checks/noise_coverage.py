"""How often the 95% profile interval of k holds the truth under each noise, over seeded data sets.

The model is -k u'' + u³ = 10, with u_t added for noise that is correlated in time. The readings
are 20 u. All parameters of the noise are estimated along with k.
"""

import argparse

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx

import fem_inverse as fi
from fem_inverse import noise


def positive(value, least=None, most=None):
    return fi.Scalar(value, log=True, bounds=(least, most))


x = np.linspace(0.02, 0.98, 60)
NOISES = {
    "Relative": noise.Relative(positive(0.1, 1e-3), positive(1.0, 1e-2)),
    "Power": noise.Power(positive(0.3), fi.Scalar(0.5)),
    "LogNormal": noise.LogNormal(positive(0.05)),
    "StudentT": noise.StudentT(positive(1.0), positive(4.0, 1, 100)),
    "Poisson": noise.Poisson(),
    "NegativeBinomial": noise.NegativeBinomial(positive(20.0, most=1e4)),
    "Censored": noise.Censored(noise.Gaussian(positive(2.0)), limit=20),
    "Correlated": noise.Correlated(np.exp(-np.abs(x - x[:, None]) / 0.1), positive(1.0)),
    "AR1": noise.AR1(positive(1.0), fi.Scalar(0.7, bounds=(-1, 1))),
    "Exponential": noise.Exponential(positive(1.0), positive(0.2, 1e-3)),
    "Laplace": noise.Laplace(positive(1.0)),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sets", type=int, default=400)
parser.add_argument("--only", nargs="+", choices=NOISES, default=list(NOISES))
args = parser.parse_args()

ensemble = fi.Ensemble(MPI.COMM_WORLD)
V = fem.functionspace(mesh.create_unit_interval(ensemble.comm, 8), ("P", 3))
truth, walls = {"k": 0.3}, [fi.dirichlet(V, 0.0)]
unknowns = {"k": positive(truth["k"])}


def form(u, v, p):
    return (p.k * u.dx(0) * v.dx(0) + (u**3 - 10) * v) * dx


def reading(u, p):
    return 20 * u


times = np.array([0, 0.05, 0.1, 0.2, 0.3])
near = fi.Steady(form, V, unknowns, bcs=walls).solve().final  # spares most of Newton's steps
steady = fi.Steady(form, V, unknowns, bcs=walls, guess=near), fi.Points(x, of=reading)
transient = (
    fi.Transient(
        lambda u, u_t, v, p, t: u_t * v * dx + form(u, v, p),
        V,
        unknowns,
        times=times,
        bcs=walls,
        scheme="backward_euler",
    ),
    fi.Points(x[::2], times[1:], of=reading),
)


def covered(name, seed):
    """Whether the interval holds the truth, and whether it has converged."""
    model, sensors = transient if name in ("AR1", "Exponential") else steady
    data = fi.simulate(model, sensors, noise=NOISES[name], seed=seed)
    profiles = fi.profile(fi.minimize(fi.Problem(model, data), progress=False), "k", progress=False)
    return truth["k"] in profiles.interval(), profiles.converged


shares = {}
for name in args.only:
    found = ensemble.map(lambda seed, name=name: covered(name, seed), range(args.sets))
    shares[name], converged = np.mean(found, axis=0)
    if ensemble.everyone.rank == 0:
        print(f"{name}: {shares[name]:.2%} hold the truth, {converged:.2%} converged", flush=True)
assert all(0.92 <= share <= 0.98 for share in shares.values())
