"""Metropolis-Hastings with a stochastic Galerkin surrogate, for a rod of unknown conductivity.

The temperature solves -(exp(θ) u')' = 1 and is zero at both ends, and θ is uniform on [-1, 1]. The
solution is exp(-θ) x (1 - x) / 2, so quadrature gives the exact posterior. The example is from
Rynn, "Using Surrogate Models to Accelerate Bayesian Inverse Uncertainty Quantification".
"""

import argparse
from pathlib import Path
from time import perf_counter

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a coarse mesh and short chains")
parser.add_argument("--out", type=Path, default=Path("out/surrogate_mcmc"), metavar="DIR")
args = parser.parse_args()
cells, full_steps, steps = (8, 200, 2000) if args.small else (200, 4000, 125_000)

comm = MPI.COMM_WORLD
report = fi.Report(args.out, comm)
ensemble = fi.Ensemble(comm)  # the model is small, so the ranks share out the chains instead
V = fem.functionspace(mesh.create_unit_interval(ensemble.comm, cells), ("P", 2))
rod = fi.Steady(
    lambda u, v, p: (ufl.exp(p.theta) * u.dx(0) * v.dx(0) - v) * ufl.dx,
    V,
    {"theta": fi.Scalar(0.0, bounds=(-1, 1))},
    bcs=[fi.dirichlet(V, 0.0)],
)
x, sigma = np.linspace(0.1, 0.9, 9), 0.02
data = fi.simulate(rod, x, {"theta": 0.3}, sigma=sigma, seed=0)
problem = fi.Problem(rod, data)

theta, weights = np.polynomial.legendre.leggauss(200)


def density(readings):
    """The posterior at the nodes, from the readings there."""
    likelihood = np.exp(-np.square((readings - data.values) / sigma).sum(axis=1) / 2)
    return likelihood / (weights @ likelihood)


exact = density(np.outer(np.exp(-theta), x * (1 - x) / 2))
mean = weights @ (exact * theta)

loose = {"tolerance": np.inf, "noise_tolerance": np.inf}  # low degrees are poor on purpose
degrees, distances, biases = range(1, 11), [], []
for degree in degrees:
    rough = fi.stochastic_galerkin(problem, degree=degree, **loose)
    found = density(rough.expansion("data")(theta))
    distances.append(np.sqrt(weights @ (np.sqrt(found) - np.sqrt(exact)) ** 2 / 2))
    biases.append(abs(weights @ (found * theta) - mean))


def run(build, steps):
    """Chains on a model, and for their beginnings the length, seconds and error of the mean."""
    start = perf_counter()
    own = problem.replace(model=build())
    built = perf_counter()
    options = {"chains": 8, "warmup": 64, "ess": 100, "ensemble": ensemble}
    posterior = fi.sample(own, steps, correct_surrogate=False, **options)  # to show its bias
    pace = (perf_counter() - built) / (steps + 64)
    lengths = np.unique(np.geomspace(10, steps, 30).round().astype(int))
    means = posterior.draws["theta"].cumsum(axis=1)[:, lengths - 1] / lengths
    errors = np.sqrt(np.square(means - mean).mean(axis=0))
    curve = {"steps": lengths, "seconds": built - start + pace * (lengths + 64) / 8}
    return posterior, curve | {"error": errors}


curves = {}
posterior, curves["degree 8"] = run(lambda: fi.stochastic_galerkin(problem, degree=8), steps)
_, curves["degree 2"] = run(lambda: fi.stochastic_galerkin(problem, degree=2, **loose), steps)
full, curves["finite elements"] = run(lambda: rod, full_steps)
report.print(f"{posterior.problem.model()}\n\n{posterior}\n\nExact mean: {mean:.6f}")


def histogram(axes):
    axes.hist(posterior.draws["theta"].ravel(), 60, density=True, alpha=0.5, label="degree 8")
    axes.plot(theta, exact, "k", label="exact")
    axes.set(title="posterior", xlabel="θ", xlim=(-0.1, 0.8))
    axes.legend()


def in_degree(axes):
    axes.semilogy(degrees, distances, "o-", label="Hellinger distance")
    axes.semilogy(degrees, biases, "s-", label="error of the mean")
    axes.set(title="convergence in the degree", xlabel="degree")
    axes.legend()


def against(key, title, label):
    def draw(axes):
        for name, curve in curves.items():
            axes.loglog(curve[key], curve["error"], label=name)
        if key == "steps":
            axes.loglog([10, steps], 0.3 / np.sqrt([10, steps]), "k:", label="slope -1/2")
        axes.set(title=title, xlabel=label, ylabel="rms error of a chain's mean")
        axes.legend()

    return draw


report.figure("posterior.png", histogram)
report.figure("samples.png", against("steps", "convergence in the samples", "steps"))
report.figure("degree.png", in_degree)
report.figure(
    "time.png", against("seconds", "time against error", "seconds, construction included")
)
report.summary(
    exact_mean=mean,
    exact_std=np.sqrt(weights @ (exact * (theta - mean) ** 2)),
    surrogate_mean=posterior.mean["theta"],
    surrogate_std=posterior.std["theta"],
    finite_element_mean=full.mean["theta"],
    hellinger_by_degree=np.round(distances, 10),
    converged=posterior.converged,
)
