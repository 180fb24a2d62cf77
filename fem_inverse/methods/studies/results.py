"""The results of `error_study` and `error_sweep`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import Fields, record
from fem_inverse.spaces import Array

MOST_DRAWN = 8
"""By default a plot shows this many errors, as more panels would be too small to read."""


def failed_samples(samples: Any) -> tuple[Doubt, ...]:
    """The doubt about a table of samples, if the fit or the rule failed in some of them."""
    failed = int((~samples["converged"]).sum())
    cause = f"{failed} of {len(samples)} samples have NOT CONVERGED and are left out, which may "
    cause += "bias the statistics. Check the fit or the rule on such readings"
    return (Doubt("failed_samples", cause, "error_study"),) if failed else ()


def _study_from_format_1(old: Fields) -> Fields:
    return old | {"doubts": failed_samples(old["samples" if "samples" in old else "table"])}


@record("ErrorStudy", _study_from_format_1)
class ErrorStudy(Result):
    """The result of `error_study`. Only `plot` is collective.

    Attributes:
        table: A DataFrame with a row for each sample: its weight, whether it converged, and its
            errors. "empirical" is the root-mean-square error of the fitted readings; a field has
            "L2", "H1" and "H-1", and a scalar its signed error under its name.
        sigma: The noise level.
        forward: The empirical norm of the model's error at the truth, if the data were exact.
    """

    problem: Problem
    table: Any
    sigma: float
    forward: float

    @property
    def comm(self) -> MPI.Comm:
        """The ranks that hold the result: those of its ensemble, if it had one."""
        return self.everyone

    @property
    def errors(self) -> Any:
        """The errors of the samples that converged, which alone enter the statistics."""
        return self.table[self.table["converged"]].drop(columns=["weight", "converged"])

    @property
    def summary(self) -> Any:
        """For each error its root mean square, mean, standard deviation and some quantiles."""
        errors = self.errors
        table = errors.quantile([0.05, 0.5, 0.95]).T.set_axis(["5%", "median", "95%"], axis=1)
        first = {"rms": (errors**2).mean() ** 0.5, "mean": errors.mean(), "std": errors.std()}
        return table.assign(**first)[[*first, *table]]

    def tail(self, error: str, thresholds: ArrayLike, level: float = 0.95) -> Any:
        """`P(|error| ≥ threshold)` for each threshold, with Clopper and Pearson's interval."""
        check_names([error], self.errors.columns)
        sizes, limits = self.errors[error].abs(), np.ravel(thresholds)
        tests = [scipy.stats.binomtest(int((sizes >= limit).sum()), len(sizes)) for limit in limits]
        rows = [(test.statistic, *test.proportion_ci(level)) for test in tests]
        return data_frame(rows, limits, ["probability", "low", "high"]).rename_axis("threshold")

    def lines(self) -> list[str]:
        rows = self.summary.to_string(float_format="{:.4g}".format).splitlines()
        return [f"{len(self.table)} samples at σ = {self.sigma:.3g}", *rows]

    def to_frame(self) -> Any:
        return self.summary

    def panels(self, errors: Sequence[str] | None = None) -> list[plot.Panel]:
        """A histogram, a normal Q-Q plot and the tail of each error, or of those that are named."""
        names = list(self.errors.columns[:MOST_DRAWN] if errors is None else errors)
        check_names(names, self.errors.columns)
        return [
            partial(draw, values=self.errors[name].to_numpy(), name=plot.plain(name))
            for name in names
            for draw in (_histogram, _quantiles, _tail)
        ]


def _histogram(axes: Any, values: Array, name: str) -> None:
    axes.hist(values, bins=min(50, 1 + int(np.sqrt(len(values)))))
    axes.set(title="histogram", xlabel=f"{name} error", ylabel="samples")
    axes.locator_params(axis="x", nbins=5)


def _quantiles(axes: Any, values: Array, name: str) -> None:
    normal = scipy.special.ndtri((np.arange(len(values)) + 0.5) / len(values))
    axes.plot(normal, np.sort(values), ".", markersize=3)
    if len(values):
        axes.plot(normal, values.mean() + values.std() * normal, "k", linewidth=0.8)
    axes.set(title="Q-Q plot", xlabel="normal quantile", ylabel=f"{name} error")


def _tail(axes: Any, values: Array, name: str) -> None:
    axes.step(np.sort(np.abs(values)), 1 - np.arange(len(values)) / len(values))
    axes.set(title="tail", xlabel=f"{name} error", ylabel="share that is larger", yscale="log")
    axes.locator_params(axis="x", nbins=5)


@record("ErrorSweep", _study_from_format_1)
class ErrorSweep(Result):
    """The result of `error_sweep`. Only `plot` is collective.

    Attributes:
        table: A DataFrame of root-mean-square errors by the swept value, with the median weight
            and the number of samples that failed.
        rates: For each error its fitted rate, 95% interval and the theory's rate.
        samples: The tables of all the `ErrorStudy`s, by the swept value and the sample.
    """

    table: Any
    rates: Any
    samples: Any

    def lines(self) -> list[str]:
        rates = self.rates.to_string(float_format="{:.3f}".format, na_rep="")
        table, name = self.table.to_string(float_format="{:.4g}".format), self.table.index.name
        return f"errors at {len(self.table)} values\n{table}\nRates in {name}:\n{rates}".split("\n")

    def to_frame(self) -> Any:
        return self.table

    def panels(self, errors: Sequence[str] | None = None) -> list[plot.Panel]:
        """Each error, or those that are named, with its fitted and its predicted slope."""
        names = list(self.rates.index[:MOST_DRAWN] if errors is None else errors)
        check_names(names, self.rates.index)
        return [partial(self._draw, name=name) for name in names]

    def _draw(self, axes: Any, name: str) -> None:
        x, y = self.table.index.to_numpy(float), self.table[name].to_numpy()
        rate, low, high, theory = self.rates.loc[name]
        axes.plot(x, y, "o", label="root mean square")
        axes.set(xscale="log", xlabel=plot.plain(self.table.index.name))
        axes.set(ylabel=f"{plot.plain(name)} error")
        if np.isnan(rate):
            return
        line = lambda p: np.exp(np.log(y).mean() + p * (np.log(x) - np.log(x).mean()))
        interval = "" if np.isnan(low) else f" ± {(high - low) / 2:.3f}"
        axes.loglog(x, line(rate), "C0", label=f"rate {rate:.3f}{interval}")
        if not np.isnan(theory):
            axes.plot(x, line(theory), "k--", label=f"theory {theory:.3f}")
        axes.legend()
