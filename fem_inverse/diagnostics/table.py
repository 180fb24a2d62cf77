"""The residuals of a fit, as a table and as pictures."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtri

from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.spaces import Array

from .findings import Finding
from .origins import Origins

MOST_SETS = 7
"""Up to so many sets of measurements get a panel of their own residuals."""


def residual_table(
    problem: Problem, x: Array, predictions: Mapping[str, Array], leverages: Array
) -> Any:
    """A DataFrame with a row for each reading, the same on every rank. Collective."""
    import pandas as pd

    tables, by_name = {}, problem.forward.codomain.split(leverages)
    for name, noise in problem.noise_at(x).items():
        origins, block, every = Origins(problem, name), noise.space.blocks[name], slice(None)
        columns = {
            "experiment": origins.experiment_of(every),
            "sensor": origins.sensor_of(every) if noise.space.replicated else None,
            "time": np.nan if origins.times is None else origins.times,
            **dict(zip("xyz", origins.coordinates.T, strict=False)),
            "value": noise.measured,
            "prediction": predictions[name],
            "residual": np.where(noise.present, -noise.residuals(predictions[name]), np.nan),
            "leverage": np.where(noise.present, by_name[name], np.nan),
        }
        if origins.data.lines is not None:
            columns |= {"file": origins.data.file, "line": origins.data.lines}
        table = pd.DataFrame(columns, block.labels() if block.labels else None)
        if not noise.space.replicated:
            table = pd.concat(problem.comm.allgather(table)).sort_index(kind="stable")
        tables[name] = table.reset_index(drop=True)
    return pd.concat(tables, names=["measurements", "row"])


def residual_panels(
    problem: Problem, x: Array, predictions: Mapping[str, Array], findings: Sequence[Finding]
) -> list[plot.Panel]:
    """Quantile residuals in time or space, against the predictions and normal ones. Collective."""
    panels: list[plot.Panel] = []
    pairs = {}
    for name, noise in problem.noise_at(x).items():
        z = np.where(noise.present, -noise.quantile_residuals(predictions[name]), np.nan)
        pairs[name] = np.array([predictions[name], z])
        if not noise.space.replicated:
            pairs[name] = np.hstack(problem.comm.allgather(pairs[name]))
        elif len(problem.noise) <= MOST_SETS and (
            curves := plot.curves(problem.data[name], len(z))
        ):
            panels.append(partial(_along, name=name, curves=curves, z=z))
    marked = [pairs[name][:, row] for finding in findings for name, row in finding.rows]
    panels.append(partial(_against_predictions, pairs=list(pairs.values()), marked=marked))
    return [*panels, partial(_normal_plot, z=np.concatenate([z for _, z in pairs.values()]))]


def _band(axes: Any) -> None:
    """Shade where 95% of the residuals should lie."""
    axes.axhspan(-1.96, 1.96, color="0.92", zorder=0)
    axes.axhline(0, color="k", linewidth=0.8)
    axes.set(ylabel="standardised residual")


def _along(axes: Any, name: str, curves: plot.Curves, z: Array) -> None:
    for label, rows in curves.rows.items():
        rows = rows[:: 1 + len(z) // plot.MOST_MARKERS]
        axes.plot(curves.along[rows], z[rows], ".-", markersize=3, linewidth=0.5, label=label)
    if len(curves.rows) > 1:
        axes.legend(axes.lines, curves.rows, fontsize="small")
    _band(axes)
    axes.set(title=plot.plain(name), xlabel=curves.label, xscale=curves.scale)


def _against_predictions(axes: Any, pairs: list[Array], marked: list[Array]) -> None:
    step = 1 + sum(pair.shape[1] for pair in pairs) // plot.MOST_MARKERS
    for pair in pairs:
        axes.plot(*pair[:, ::step], ".", markersize=3)
    if marked:
        axes.plot(*np.transpose(marked), "o", color="C3", fillstyle="none", label="outliers")
        axes.legend()
    _band(axes)
    axes.set(title="all readings", xlabel="prediction")


def _normal_plot(axes: Any, z: Array) -> None:
    z = np.sort(z[~np.isnan(z)])
    expected = ndtri((np.arange(len(z)) + 0.5) / len(z))
    # The tails are what this plot is for, so only the middle is thinned.
    shown = (np.arange(len(z)) % (1 + len(z) // plot.MOST_MARKERS) == 0) | (np.abs(expected) > 3)
    axes.plot(expected[shown], z[shown], ".", markersize=3)
    axes.axline((0, 0), slope=1, color="k", linewidth=0.8)
    axes.set(title="normal plot", xlabel="normal quantile", ylabel="standardised residual")
