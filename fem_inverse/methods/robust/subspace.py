"""Active subspaces: the few directions of a control or a condition in which the cost changes.

P. G. Constantine, "Active Subspaces", SIAM (2015).
"""

from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.problem.parameterized import Coefficients, Parameterized
from fem_inverse.problem.priors.prior import Normal
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.results import plot
from fem_inverse.results.checkpoint import Vectors
from fem_inverse.results.result import Result, data_frame
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Action, Array, Seed, Vector

from .conditions import Conditions, Distributions, unit_design

QUANTILES = 4096
"""The moments of a condition, or of its logarithm, come from a midpoint rule of this size."""
NEGLIGIBLE = 1e-12
"""An eigenvalue below this share of the largest is rounding error."""


@record("ActiveSubspace")
class ActiveSubspace(Result):
    """The result of `active_subspace`. Printing is not collective; all else is.

    Attributes:
        name: The unknown whose directions these are.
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

    def lines(self) -> list[str]:
        table = self.to_frame().head(8).to_string(float_format="{:.4g}".format)
        return [f"active subspace of {self.name} from {self.samples} gradients", *table.split("\n")]

    def to_frame(self) -> Any:
        """A row for each direction, with its eigenvalue and the share of their sum up to it."""
        shares = np.cumsum(self.eigenvalues) / self.eigenvalues.sum()
        columns = {"eigenvalue": self.eigenvalues, "share so far": shares}
        return data_frame(columns, index=1 + np.arange(len(shares)))

    def panels(self) -> list[plot.Panel]:
        """The eigenvalues. A gap between them says where to cut."""

        def spectrum(axes: Any) -> None:
            axes.semilogy(1 + np.arange(len(self.eigenvalues)), self.eigenvalues, ".-")
            axes.set(xlabel="direction", ylabel="mean squared slope", title=plot.plain(self.name))

        return [spectrum]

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
    checkpoint: Folder = None,
    progress: bool = True,
) -> ActiveSubspace:
    """The eigenvectors of `E g gᵀ`, where g is the misfit's gradient in one unknown. Collective.

    Conditions follow their distributions. Other unknowns follow their Gaussian prior, or else are
    uniform between their bounds, or else keep their start. That spread sets the inner product.

    Args:
        name: A control or a condition: a field, or an array of scalars.
        samples: The number of gradients, each one forward and one adjoint solve.
        checkpoint: A folder in which to keep the gradients, and to resume from.
    """
    check_names([name], problem.parameters)
    space, groups, rng = problem.space, problem.tasks(ensemble), np.random.default_rng(seed)
    split = Conditions(problem, conditions) if conditions else None
    held = 32.0 * samples * (space.size + samples)
    check_memory(space.comm, held, f"A subspace from {samples} gradients", "Take fewer samples.")
    xs, centre, covariances = _spread(problem, split, samples, rng)
    if name not in covariances:
        raise ValueError(
            f"Nothing says how {name!r} varies. Make it a condition, or give it a Gaussian prior "
            "or, for scalars, bounds."
        )
    settings = {"samples": samples, "the points": problem.digest(xs)}
    with Run("active_subspace", problem, settings, checkpoint, progress, groups, samples) as run:
        found = run.map(lambda x: Vectors(problem.likelihood.at(x).adjoint(np.ones(1))), xs)
        gradients = np.array([gradient.array[space.slices[name]] for gradient in found])
        # The method of snapshots: the matrix has the size of the sample, not that of the field.
        images = covariances[name](gradients)
        gram = space.part(name).pair(gradients, images)
        values, vectors = np.linalg.eigh(gram / samples)
        kept = np.flatnonzero(values > NEGLIGIBLE * values[-1])[::-1]
        if not len(kept):
            raise ValueError(f"The misfit does not depend on {name!r}. Fix it.")
        values, vectors = values[kept], vectors[:, kept]
        vectors *= np.sign(vectors[0] + (vectors[0] == 0))  # the same signs on any number of ranks
        directions = space.join({name: (vectors / np.sqrt(samples * values)).T @ images}, len(kept))
        subspace = (problem, name, values, centre, directions, samples)
        return run.finish(ActiveSubspace(*subspace, doubts=problem.doubts_at(centre)))


def _spread(
    problem: Problem, split: Conditions | None, samples: int, rng: np.random.Generator
) -> tuple[Array, Array, dict[str, Action]]:
    """Samples of `x`, their mean, and the action of the covariance of each unknown that varies."""
    shares = unit_design("lhs", samples, split.space.size if split else 1, rng)
    xs, centre = np.repeat(problem.initial[None], samples, axis=0), problem.initial.copy()
    covariances: dict[str, Action] = {}
    for key, part in problem.space.slices.items():
        law = problem.distribution(key)
        if split is not None and key in split.space.blocks:
            scale = np.log if problem.parameters[key].log else np.asarray
            grid = (np.arange(QUANTILES)[:, None] + np.full(split.space.size, 0.5)) / QUANTILES
            xs[:, part] = scale(split.space.split(split.quantiles(shares))[key])
            fine = scale(split.space.split(split.quantiles(grid))[key])
            centre[part], covariances[key] = fine.mean(0), fine.var(0).__mul__
        elif prior := law.gaussian:
            deviations = prior.correlate(law.space.normal(rng, samples))
            xs[:, part] = law.space.clip(prior.mean + deviations)
            centre[part], covariances[key] = prior.mean, prior.covariance
        elif law.space.replicated and np.isfinite(span := law.upper - law.lower).all():
            xs[:, part] = law.lower + span * rng.random((samples, len(span)))
            centre[part], covariances[key] = law.lower + span / 2, (span**2 / 12).__mul__
    return xs, centre, covariances
