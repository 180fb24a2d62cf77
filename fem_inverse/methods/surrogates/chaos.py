"""Non-intrusive polynomial chaos: a surrogate from runs of any model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.maps import Map
from fem_inverse.problem.problem import Problem
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Readings, Seed

from .polynomials import Basis
from .surrogate import Runner, Surrogate, run


class ChaosRun(NamedTuple):
    point: Array
    readings: Readings


@dataclass(frozen=True, eq=False, repr=False)
class Chaos(Surrogate):
    """The result of `polynomial_chaos`."""

    method = "Polynomial chaos"

    @staticmethod
    def expand(readings: Map, basis: Basis, runner: Runner, progress: bool) -> Array:
        points, weights = basis.design()
        return basis.projection(points, weights) @ runner(readings, points)


def polynomial_chaos(
    problem: Problem,
    over: Mapping[str, Any] | None = None,
    degree: int | None = None,
    *,
    tolerance: float = 1e-2,
    noise_tolerance: float = 0.1,
    tests: int = 20,
    outside: str = "model",
    experiment: str | None = None,
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    checkpoint: str | Path | None = None,
    progress: bool = True,
) -> Chaos:
    """A polynomial surrogate of any model whose unknowns are scalars, from runs of it. Collective.

    Args:
        over: For unknowns by name, on their natural scale: a frozen SciPy distribution, a list with
            one for each entry, or `(lower, upper)`, which is log-uniform where `log=True`. By
            default the bounds if both are finite, else the prior.
        degree: The total degree. By default it rises until the tolerances are met.
        tolerance: The acceptable error, relative to the variation of the readings.
        noise_tolerance: The acceptable norm of error / σ over a set of measurements.
        tests: The number of random points at which it is compared with the model.
        outside: Beyond its region, "model" runs the full model, warns once and counts; "raise"
            raises `SolveError`, so that a chain rejects the point.
        experiment: Whose model it is, if there are several.
        seed: Draws the points of the test.
        ensemble: Shares the runs out between its groups.
        checkpoint: A folder that keeps finished runs.
    """
    if not isinstance(problem, Problem):
        raise TypeError("A surrogate is built for a Problem. Give Problem(model, data).")
    groups = problem.tasks(ensemble)

    def runner(readings: Map, points: Array) -> Array:
        with progress_bar(groups.everyone, "runs", progress, len(points)) as bar:

            def task(point: Array) -> ChaosRun:
                value = run(readings, point)
                bar.update(groups.groups)
                return ChaosRun(point, readings.codomain.split(value))

            runs = saved.map(groups, task, list(points))
        if len(runs) != len(points) or not np.allclose([r.point for r in runs], points, 1e-10, 0):
            raise ValueError(
                f"{checkpoint} holds runs at other points. Give the same ranges, degree and seed "
                "as before, or another folder."
            )
        return np.array([readings.codomain.join(each.readings) for each in runs])

    with Checkpoint(checkpoint, problem, "polynomial_chaos", {"experiment": experiment}) as saved:
        settings = (degree, (tolerance, noise_tolerance), tests, outside, experiment, seed)
        return Chaos.build(problem, over, *settings, runner, progress)
