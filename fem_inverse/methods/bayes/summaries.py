"""What the Laplace approximation and the chains both give: values, predictions and doubts."""

from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.results.result import Result
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array

SURROGATE_TESTS = 8
"""The number of a posterior's samples at which a surrogate is compared with its model. The error
varies smoothly over the posterior, and each test costs a solve."""


def named(problem: Problem, values: Array) -> Named:
    """A vector's blocks as numbers, arrays and new Functions, with no transform. Collective."""
    parts = problem.space.split(values).items()
    return Named({name: problem.parameters[name].wrap(part, name) for name, part in parts})


def shortened(rows: list[str], most: int = 12) -> list[str]:
    return rows if len(rows) <= most else [*rows[:most], f"and {len(rows) - most} more"]


def surrogate_doubts(problem: Problem, samples: Array) -> tuple[Doubt, ...]:
    """The doubts at the first of a few of the samples where a surrogate is off. Collective."""
    if problem.exact is problem:
        return ()
    tested = samples[:: -(-len(samples) // SURROGATE_TESTS)]
    return next(filter(None, map(problem.doubts_at, tested)), ())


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
        rows = [f"{mean:.6g} ± {std:.3g}" for mean, std in zip(self.mean, self.std, strict=True)]
        source = f" from {self.samples} samples" if self.samples else ""
        return [f"prediction{source}", *shortened(rows)]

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
