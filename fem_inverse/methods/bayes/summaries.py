"""What the Laplace approximation and the chains both give: values by name, and predictions."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.spaces import Array


def named(problem: Problem, values: Array) -> Named:
    """The blocks of a vector as they are, as numbers, arrays and new Functions. Collective."""
    parts = problem.space.split(values).items()
    return Named({name: problem.parameters[name].wrap(part, name) for name, part in parts})


def field_panels(problem: Problem, vectors: dict[str, Array]) -> list[plot.Panel]:
    """A picture of each field in each vector, whose title is a format for the field's name."""
    observations = (data.observation for data in problem.data.values())
    sensors = next((where.x for where in observations if hasattr(where, "x")), None)
    return [
        partial(plot.field, picture=picture, title=pattern.format(title), sensors=sensors)
        for name, parameter in problem.parameters.items()
        if parameter.block.distributed is not None
        for pattern, vector in vectors.items()
        for title, picture in parameter.pictures(vector[problem.space.slices[name]], name).items()
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The posterior mean and standard deviation of some readings, without their noise.

    Attributes:
        samples: From how many samples they were estimated; zero if they are exact.
        converged: That of the posterior which they come from.
    """

    mean: Array
    std: Array
    samples: int
    converged: bool

    def __repr__(self) -> str:
        source = f" from {self.samples} samples" if self.samples else ""
        lines = [f"{'Prediction' if self.converged else 'NOT CONVERGED prediction'}{source}"]
        lines += [
            f"  {m:.6g} ± {s:.3g}" for m, s in zip(self.mean[:12], self.std[:12], strict=True)
        ]
        return "\n".join(lines + [f"  and {len(self.mean) - 12} more"] * (len(self.mean) > 12))

    def plot(self, path: str | Path | None = None, comm: MPI.Comm = MPI.COMM_SELF) -> Any:
        """Draw the readings with two standard deviations. With `comm`, only its rank 0 does."""

        def panel(axes: Any) -> None:
            axes.errorbar(np.arange(len(self.mean)), self.mean, 2 * self.std, fmt=".")
            axes.set(xlabel="reading", title="mean ± 2 standard deviations")

        return plot.figure(comm, [panel], path, "" if self.converged else "NOT CONVERGED")
