"""Non-intrusive polynomial chaos: a surrogate from runs of any model.

Xiu and Karniadakis, "The Wiener-Askey polynomial chaos for stochastic differential equations",
SIAM Journal on Scientific Computing 24, 2002.
"""

from collections.abc import Mapping
from typing import Any

from fem_inverse.ensemble import Ensemble
from fem_inverse.maps import Map
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Seed

from .polynomials import Basis
from .surrogate import Surrogate, run_model, surrogate_run


@record("Chaos")
class ChaosSurrogate(Surrogate):
    """The result of `polynomial_chaos`."""

    method = "Polynomial chaos"

    @staticmethod
    def expand(readings: Map, basis: Basis, run: Run) -> Array:
        points, weights = basis.design()
        return basis.projection(points, weights) @ run_model(run, readings, points)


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
    checkpoint: Folder = None,
    progress: bool = True,
) -> ChaosSurrogate:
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
        experiment: The experiment whose model it stands in for, if there are several.
        seed: Draws the points of the test.
        ensemble: Shares the runs out between its groups.
        checkpoint: A folder that keeps finished runs.
    """
    with surrogate_run(
        "polynomial_chaos", problem, experiment, ensemble, checkpoint, progress
    ) as run:
        settings = (degree, (tolerance, noise_tolerance), tests, outside, experiment, seed)
        return ChaosSurrogate.build(run, problem, over, *settings)
