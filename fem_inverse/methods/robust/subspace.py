"""Active subspaces: the few directions of a control or a condition in which the cost changes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.problem.parameterized import Coefficients, Parameterized
from fem_inverse.problem.priors.gaussian import GaussianMeasure
from fem_inverse.problem.priors.prior import Normal, Quadratic
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.results import plot
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Seed, Space, Vector

from .conditions import Conditions, Distributions, unit_design


@dataclass(frozen=True, eq=False, repr=False)
class ActiveSubspace:
    """The result of `active_subspace`. Printing is not collective; all else is.

    Attributes:
        name: The unknown that it is of.
        eigenvalues: The mean squared slope of the misfit along each direction, largest first.
        centre: The `x` that holds that unknown's mean.
        directions: Changes of `x`, one standard deviation long and uncorrelated.
    """

    problem: Problem
    name: str
    eigenvalues: Array
    centre: Vector
    directions: Vector
    samples: int

    def __repr__(self) -> str:
        shares = np.cumsum(self.eigenvalues) / self.eigenvalues.sum()
        lines = [f"Active subspace of {self.name} from {self.samples} gradients"]
        rows = enumerate(zip(self.eigenvalues[:8], shares, strict=False), 1)
        return "\n".join(lines + [f"  {i}  {v:.4g}  ({s:.2%} so far)" for i, (v, s) in rows])

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the eigenvalues; a gap says where to cut."""

        def spectrum(axes: Any) -> None:
            axes.semilogy(1 + np.arange(len(self.eigenvalues)), self.eigenvalues, ".-")
            axes.set(xlabel="direction", ylabel="mean squared slope", title=plot.plain(self.name))

        return plot.figure(self.problem.everyone, [spectrum], path)

    def reduce(self, rank: int, bound: float | None = None) -> Problem:
        """The problem in which the unknown is a `Scalar` of coordinates along the first directions.

        They have mean 0 and variance 1, and a Gaussian prior becomes theirs. The unknown's own
        bounds no longer apply.

        Args:
            bound: Keep each coordinate within so many standard deviations, as `explore` needs.
        """
        if not 1 <= rank <= len(self.eigenvalues):
            raise ValueError(f"rank must be from 1 to {len(self.eigenvalues)}, not {rank}.")
        problem, name, part = self.problem, self.name, self.problem.space.slices[self.name]
        modes, bounds = self.directions[:rank, part], (bound and -bound, bound)
        coordinates = {name: Coefficients(modes, self.centre[part], 0.0, bounds=bounds)}
        models = {
            key: Parameterized(model, coordinates) if name in model.parameters else model
            for key, model in problem.models.items()
        }
        prior = {n: Normal(0, 1) if n == name else p for n, p in problem.prior.items()}
        return problem.replace(model=models.get("", models), prior=prior)

    def expand(self, coordinates: Array) -> Any:
        """The unknown, on its natural scale, that has these coordinates."""
        coordinates = np.ravel(coordinates)
        x = self.centre + coordinates @ self.directions[: len(coordinates)]
        return self.problem.unpack(x)[self.name]


def active_subspace(
    problem: Problem,
    name: str,
    conditions: Distributions | None = None,
    *,
    samples: int = 32,
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    progress: bool = True,
) -> ActiveSubspace:
    """The eigenvectors of `E g gᵀ`, where g is the misfit's gradient in one unknown. Collective.

    Conditions follow their distributions. Other unknowns follow their Gaussian prior, or else are
    uniform between their bounds, or else keep their start. That spread sets the inner product.

    Args:
        name: A control or a condition: a field, or an array of scalars.
        samples: The number of gradients, each one forward and one adjoint solve.
    """
    check_names([name], problem.parameters)
    space, groups, rng = problem.space, problem.tasks(ensemble), np.random.default_rng(seed)
    split = Conditions(problem, conditions) if conditions else None
    held = 32.0 * samples * (space.size + samples)
    check_memory(space.comm, held, f"A subspace from {samples} gradients", "Take fewer samples.")
    shares = unit_design("lhs", samples, split.space.size if split else 1, rng)
    xs, centre = np.tile(problem.initial, (samples, 1)), problem.initial.copy()
    covariances: dict[str, Any] = {}
    for key, block in space.blocks.items():
        part, own = space.slices[key], Space(space.comm, {key: block})
        if split is not None and key in split.space.blocks:
            scale = np.log if problem.parameters[key].log else np.asarray
            grid = (np.arange(4096)[:, None] + np.full(split.space.size, 0.5)) / 4096
            draws, fine = (
                scale(split.space.split(split.quantiles(s))[key]) for s in (shares, grid)
            )
            xs[:, part], centre[part], covariances[key] = draws, fine.mean(0), fine.var(0).__mul__
        elif isinstance(prior := problem.prior.get(key), Quadratic):
            measure = GaussianMeasure(prior, own)
            xs[:, part] = own.clip(measure.mean + measure.correlate(own.normal(rng, samples)))
            centre[part], covariances[key] = measure.mean, measure.covariance
        elif own.replicated and np.isfinite(span := own.upper - own.lower).all():
            xs[:, part] = own.lower + span * rng.random((samples, own.size))
            centre[part], covariances[key] = own.lower + span / 2, (span**2 / 12).__mul__
    if name not in covariances:
        raise ValueError(
            f"Nothing says how {name!r} varies. Make it a condition, or give it a Gaussian prior "
            "or, for scalars, bounds."
        )
    with progress_bar(groups.everyone, "active subspace", progress, samples) as bar:

        def gradient(x: Array) -> Array:
            bar.update(groups.groups)
            return problem.likelihood.at(x).adjoint(np.ones(1))[space.slices[name]]

        gradients = np.array(groups.map(gradient, xs))
    # The method of snapshots: the matrix has the size of the sample, not that of the field.
    images = covariances[name](gradients)
    gram = Space(space.comm, {name: space.blocks[name]}).pair(gradients, images)
    values, vectors = np.linalg.eigh(gram / samples)
    kept = np.flatnonzero(values > 1e-12 * values[-1])[::-1]
    if not len(kept):
        raise ValueError(f"The misfit does not depend on {name!r}. Fix it.")
    values, vectors = values[kept], vectors[:, kept]
    vectors *= np.sign(vectors[0] + (vectors[0] == 0))  # the same signs on any number of ranks
    directions = space.join({name: (vectors / np.sqrt(samples * values)).T @ images}, len(kept))
    return ActiveSubspace(problem, name, values, centre, directions, samples)
