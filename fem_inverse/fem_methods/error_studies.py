"""Error studies, which join the Monte Carlo method to the norms of finite element fields."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.ensemble import Ensemble
from fem_inverse.methods.regularization.tikhonov import On
from fem_inverse.methods.studies.monte_carlo import Resampler
from fem_inverse.methods.studies.rates import fit_rate
from fem_inverse.methods.studies.results import ErrorStudy, ErrorSweep
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.results.run import Folder
from fem_inverse.spaces import Array

from .norms import error_norms


def error_study(
    problem: Problem,
    truth: Mapping[str, Any] | Array,
    samples: int = 1000,
    *,
    weight: float | str | None = None,
    sigma: float | None = None,
    noise: Any = None,
    exact_data: bool = False,
    on: On = None,
    seed: int = 0,
    ensemble: Ensemble | None = None,
    progress: bool = True,
    checkpoint: Folder = None,
    **options: Any,
) -> ErrorStudy:
    """Fit many noisy copies of the truth's readings, and measure the errors. Collective.

    Args:
        truth: The true values by name. Unknowns that are left out are true as declared.
        weight: A number or a rule, as for `choose_weight`; a rule is applied to each sample. By
            default the penalties are as declared.
        sigma: The noise level, in place of that of the measurements.
        noise: A frozen SciPy distribution for its shape, such as `uniform()`; by default normal.
        exact_data: The problem's measured values are free of noise, as from a closed form or a
            finer mesh, and take the place of the model's readings at the truth.
        ensemble: Shares the samples out between its groups; the result is the same.
        checkpoint: A folder in which finished samples are kept, for the same call to resume from.
        on, **options: As for `choose_weight`. "a_priori" takes the norm of the truth.
    """
    sampler = Resampler(problem, truth, exact_data, on, weight is not None, error_norms)
    options |= {"ensemble": ensemble, "progress": progress, "checkpoint": checkpoint}
    return sampler.study(samples, weight=weight, sigma=sigma, noise=noise, seed=seed, **options)


def error_sweep(
    problem: Problem | Callable[[Any], Problem],
    truth: Mapping[str, Any] | Array,
    over: Mapping[str, ArrayLike],
    samples: int = 100,
    *,
    theory: Mapping[str, float] | None = None,
    exact_data: bool = False,
    on: On = None,
    checkpoint: Folder = None,
    **options: Any,
) -> ErrorSweep:
    """Run `error_study` at each value of one setting, and fit the rates. Collective.

    All studies draw the same random numbers, which keeps the curves smooth.

    Args:
        problem: A function that builds the problem for a value, such as a number of readings, a
            mesh size or a time step. To sweep "sigma" or "weight", the problem itself.
        over: The name of the setting, and its values: `{"n": [1000, 10000]}`.
        theory: The rates that are expected, by the name of the error.
        exact_data: As for `error_study`. It adds the error "forward", that of the model itself.
        checkpoint: A folder in which each study keeps its samples, in a folder of its own.
        **options: Passed to `error_study`.
    """
    import pandas as pd

    if not isinstance(over, Mapping) or len(over) != 1:
        raise ValueError('Give one setting with its values, as in over={"n": [1000, 10000]}.')
    ((name, given),) = over.items()
    values, own = np.ravel(given).tolist(), name in ("sigma", "weight")
    fit_rate(values, np.ones(len(values)))  # refuses them before any work is done
    if not own and not callable(problem):
        raise TypeError(f"To sweep {name!r}, give a function that builds the problem for a value.")
    weighed = name == "weight" or options.get("weight") is not None
    sampler, tables, rows, doubts = None, [], [], []
    for number, value in enumerate(values):
        if sampler is None or callable(problem):
            built = problem(value) if callable(problem) else problem
            sampler = Resampler(built, truth, exact_data, on, weighed, error_norms)
        folder = None if checkpoint is None else Path(checkpoint, str(number))
        swept = {name: value} if own else {}
        study = sampler.study(samples, checkpoint=folder, **options | swept)
        forward = {"forward": study.forward} if exact_data else {}
        check_names(theory or {}, [*study.errors.columns, *forward])
        tables.append(study.table)
        doubts += [replace(doubt, source=f"{name} = {value:g}") for doubt in study.doubts]
        counts = {"weight": study.table["weight"].median(), "failed": samples - len(study.errors)}
        rows.append(dict(study.summary["rms"]) | forward | counts)
    table = pd.DataFrame(rows, pd.Index(values, name=name)).drop(columns=name, errors="ignore")
    errors = {k: [t[k] for t in tables] for k in study.errors} | {k: table[k] for k in forward}
    rates = pd.DataFrame([fit_rate(values, e) for e in errors.values()], list(errors))
    rates["theory"] = [(theory or {}).get(error, np.nan) for error in errors]
    everything = pd.concat(tables, keys=values, names=[name])
    return ErrorSweep(table, rates, everything, doubts=tuple(doubts), held_by=study.everyone)
