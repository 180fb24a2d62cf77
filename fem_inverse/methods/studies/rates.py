"""Errors over a range of one setting, and the powers by which they fall."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.methods.regularization.tikhonov import On
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array

from .monte_carlo import Resampler
from .results import ErrorSweep


@stored("Rate")
class Rate(NamedTuple):
    """The power p in `error ≈ C valueᵖ`, and its confidence interval."""

    rate: float
    low: float
    high: float


def fit_rate(values: ArrayLike, errors: ArrayLike, level: float = 0.95) -> Rate:
    """Fit a power law to errors, by least squares in logarithms.

    The interval covers the scatter about the line and the sampling error. It needs three values.

    Args:
        errors: One for each value, or a row of samples for each, whose root mean square is fitted.
            Samples in one column may be correlated. NaN marks a missing one.
    """
    from scipy.stats import t

    x = np.array(values, dtype=float).ravel()
    squares = np.square(np.array(errors, dtype=float))
    if len(np.unique(x)) < 2 or not (x > 0).all() or squares.shape[:1] != x.shape:
        raise ValueError("A rate needs two or more positive values that differ, each with errors.")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}.")
    squares = squares.reshape(len(x), -1)
    if not (np.nansum(squares, axis=1) > 0).all():
        return Rate(np.nan, np.nan, np.nan)
    means = np.nanmean(squares, axis=1)
    x, y = np.log(x) - np.log(x).mean(), np.log(means) / 2
    slope, quantile, samples = x @ y / (x @ x), (1 + level) / 2, squares.shape[1]
    scatter = np.sum((y - y.mean() - slope * x) ** 2) / max(len(x) - 2, 1) / (x @ x)
    variance = t.ppf(quantile, len(x) - 2) ** 2 * scatter
    if samples > 1:  # by the delta method, from what each column adds to the slope
        shares = x / (x @ x) @ np.nan_to_num(squares / means[:, None] - 1) / 2
        variance += t.ppf(quantile, samples - 1) ** 2 * shares.var(ddof=1) / samples
    width = np.sqrt(variance)
    return Rate(float(slope), float(slope - width), float(slope + width))


def error_sweep(
    problem: Problem | Callable[[Any], Problem],
    truth: Mapping[str, Any] | Array,
    over: Mapping[str, ArrayLike],
    samples: int = 100,
    *,
    theory: Mapping[str, float] | None = None,
    exact_data: bool = False,
    on: On = None,
    checkpoint: str | Path | None = None,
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
            sampler = Resampler(built, truth, exact_data, on, weighed)
        folder = None if checkpoint is None else Path(checkpoint, str(number))
        study = sampler.study(
            samples, checkpoint=folder, **options | ({name: value} if own else {})
        )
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
