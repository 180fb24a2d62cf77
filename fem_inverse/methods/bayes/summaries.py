"""What the Laplace approximation and the chains both give: values by name, and predictions."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.results.result import Result
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array


def named(problem: Problem, values: Array) -> Named:
    """A vector's blocks as numbers, arrays and new Functions, with no transform. Collective."""
    parts = problem.space.split(values).items()
    return Named({name: problem.parameters[name].wrap(part, name) for name, part in parts})


def field_panels(problem: Problem, vectors: dict[str, Array]) -> list[plot.Panel]:
    """A picture of each field in each vector. A vector's key is its title, with {} for the name."""
    observations = (data.observation for data in problem.data.values())
    sensors = next((where.x for where in observations if hasattr(where, "x")), None)
    return [
        partial(plot.field, picture=picture, title=pattern.format(title), sensors=sensors)
        for name, parameter in problem.parameters.items()
        if parameter.block.distributed is not None
        for pattern, vector in vectors.items()
        for title, picture in parameter.pictures(vector[problem.space.slices[name]], name).items()
    ]


@record("Prediction")
class Prediction(Result):
    """The posterior mean and standard deviation of some readings, without their noise.

    It has the doubts of the posterior that it comes from.

    Attributes:
        samples: The number of samples that they were estimated from; zero if they are exact.
    """

    mean: Array
    std: Array
    samples: int

    def lines(self) -> list[str]:
        lines = ["prediction" + (f" from {self.samples} samples" if self.samples else "")]
        lines += [f"{m:.6g} ± {s:.3g}" for m, s in zip(self.mean[:12], self.std, strict=False)]
        return lines + [f"and {len(self.mean) - 12} more"] * (len(self.mean) > 12)

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame({"mean": self.mean, "std": self.std}).rename_axis("reading")

    def panels(self) -> list[plot.Panel]:
        def panel(axes: Any) -> None:
            axes.errorbar(np.arange(len(self.mean)), self.mean, 2 * self.std, fmt=".")
            axes.set(xlabel="reading", title="mean ± 2 standard deviations")

        return [panel]

    def plot(self, path: str | Path | None = None, comm: MPI.Comm = MPI.COMM_SELF) -> Any:  # type: ignore[override]
        """Draw the readings with two standard deviations. With `comm`, only its rank 0 does."""
        return super().plot(path) if comm.rank == 0 else None
