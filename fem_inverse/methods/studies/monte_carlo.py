"""The distribution of the error over the noise."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.ensemble import Ensemble
from fem_inverse.methods.regularization.linear import fits_of
from fem_inverse.methods.regularization.rules import Rule
from fem_inverse.methods.regularization.subspace import BLOCK
from fem_inverse.methods.regularization.tikhonov import Chooser, On, Tikhonov, hold_noise, weighable
from fem_inverse.optimize.fit import ConvergenceWarning
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names
from fem_inverse.results import plot
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array

from .norms import error_norms


@dataclass(frozen=True, eq=False, repr=False)
class ErrorStudy:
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

    @cached_property
    def comm(self) -> MPI.Comm:
        """The ranks that hold the result. `error_study` puts those of its ensemble here."""
        return self.problem.everyone

    @property
    def converged(self) -> bool:
        return bool(self.table["converged"].all())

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
        import pandas as pd
        from scipy.stats import binomtest

        check_names([error], self.errors.columns)
        sizes, limits = self.errors[error].abs(), np.ravel(thresholds)
        tests = [binomtest(int((sizes >= limit).sum()), len(sizes)) for limit in limits]
        rows = [(test.statistic, *test.proportion_ci(level)) for test in tests]
        index = pd.Index(limits, name="threshold")
        return pd.DataFrame(rows, index, ["probability", "low", "high"])

    def _verdict(self) -> str:
        failed = int((~self.table["converged"]).sum())
        note = f"; {failed} NOT CONVERGED, and left out" if failed else ""
        return f"{len(self.table)} samples at σ = {self.sigma:.3g}{note}"

    def __repr__(self) -> str:
        return f"{self._verdict()}\n{self.summary.to_string(float_format='{:.4g}'.format)}"

    def plot(self, path: str | Path | None = None, errors: Sequence[str] | None = None) -> Any:
        """Draw a histogram, a normal Q-Q plot and the tail of errors. The Figure is on rank 0."""
        names = list(self.errors.columns[:8] if errors is None else errors)
        check_names(names, self.errors.columns)
        panels = [
            partial(draw, values=self.errors[name].to_numpy(), name=plot.plain(name))
            for name in names
            for draw in (_histogram, _quantiles, _tail)
        ]
        return plot.figure(self.comm, panels, path, self._verdict())


def _histogram(axes: Any, values: Array, name: str) -> None:
    axes.hist(values, bins=min(50, 1 + int(np.sqrt(len(values)))))
    axes.set(title="histogram", xlabel=f"{name} error", ylabel="samples")
    axes.locator_params(axis="x", nbins=5)


def _quantiles(axes: Any, values: Array, name: str) -> None:
    from scipy.special import ndtri

    normal = ndtri((np.arange(len(values)) + 0.5) / len(values))
    axes.plot(normal, np.sort(values), ".", markersize=3)
    if len(values):
        axes.plot(normal, values.mean() + values.std() * normal, "k", linewidth=0.8)
    axes.set(title="Q-Q plot", xlabel="normal quantile", ylabel=f"{name} error")


def _tail(axes: Any, values: Array, name: str) -> None:
    axes.step(np.sort(np.abs(values)), 1 - np.arange(len(values)) / len(values))
    axes.set(title="tail", xlabel=f"{name} error", ylabel="share that is larger", yscale="log")
    axes.locator_params(axis="x", nbins=5)


class Sampler:
    """Fits to noisy readings of a known truth. Its studies share their work. Collective."""

    def __init__(
        self, problem: Problem, truth: Any, exact_data: bool, on: On, weighed: bool
    ) -> None:
        self.problem, self.truth = problem, problem.vector(truth)
        # A weight stands in for the noise level, which can then no longer be estimated beside it.
        fitted = weighable(hold_noise(problem, self.truth)) if weighed else problem
        on = on if weighed else list(problem.prior)  # sigma= shifts the balance with all
        self.estimates_noise = any(n.unknown in fitted.parameters for n in fitted.noise.values())
        parts = problem.space.split(self.truth)
        self.x = fitted.space.join({name: parts[name] for name in fitted.parameters})
        self.true = Tikhonov(hold_noise(problem, self.truth), on)
        predicted = fitted.forward.at(self.x).value
        self.exact = self.true.values if exact_data else predicted
        self.family = fits_of(fitted.with_readings(self.exact), on)
        self.measure = error_norms(fitted, self.x)
        miss = self.true.whitening * (predicted - self.exact)
        self.forward = self.true.rms(self.true.readings.pair(miss, miss)) if exact_data else np.nan

    def _weight(self, weight: Any, sigma: float, options: dict[str, Any]) -> float | Chooser:
        if isinstance(weight, str):
            known: dict[str, Any] = {"sigma": sigma, "norm": self.family.norm(self.x) or None}
            rule = Rule(weight, **known | options)
            if weight != "a_priori":
                self.family.scales  # noqa: B018 (found here, so that all samples share them)
                return rule
            return rule(self.family)[0]
        if options:
            raise TypeError(f"{list(options)} are no arguments here. Rules take them: weight=RULE.")
        if weight is None:  # the declared penalties, against noise of this level
            return (sigma / self.true.sigma) ** 2 / self.family.factor(1.0)
        if not 0 < weight < np.inf:
            raise ValueError(f"weight must be a positive number or a rule's name, not {weight}.")
        return float(weight)

    def _values(self, numbers: range, sigma: float, noise: Any, seed: int) -> Array:
        from scipy.special import ndtr

        streams = (np.random.SeedSequence(seed, spawn_key=(number,)) for number in numbers)
        draws = np.array([self.true.readings.normal(stream) for stream in streams])
        if noise is not None:
            draws = (noise.ppf(ndtr(draws)) - noise.mean()) / noise.std()
        whitening = self.true.whitening
        draws *= sigma / self.true.sigma / np.where(whitening > 0, whitening, np.inf)
        return np.add(draws, self.exact, out=draws)

    def study(
        self,
        samples: int,
        *,
        weight: float | str | None = None,
        sigma: float | None = None,
        noise: Any = None,
        seed: int = 0,
        ensemble: Ensemble | None = None,
        progress: bool = True,
        checkpoint: str | Path | None = None,
        **options: Any,
    ) -> ErrorStudy:
        """See `error_study`."""
        import pandas as pd

        problem, family = self.problem, self.family
        level = self.true.sigma if sigma is None else float(sigma)
        if not (isinstance(samples, int | np.integer) and samples > 0):
            raise ValueError(f"samples must be a positive integer, not {samples!r}.")
        if not 0 <= level < np.inf or (level == 0 and not isinstance(weight, float | int)):
            raise ValueError(f"sigma must be positive, or 0 with a number as weight; not {sigma}.")
        if sigma is not None and self.estimates_noise:
            raise ValueError("The problem estimates its noise level. Give sigma in the truth.")
        if noise is not None and not 0 < noise.std() < np.inf:
            raise ValueError("noise must be a SciPy distribution with a finite variance.")
        ensemble, chosen = problem.tasks(ensemble), self._weight(weight, level, options)
        draw = partial(self._values, sigma=level, noise=noise, seed=seed)

        @cache
        def prepare() -> None:
            if not callable(chosen):
                family.expect(samples, chosen)
            elif family.linear and (pilot := chosen(family.with_values(draw(range(1))[0])))[1]:
                family.expect(samples, pilot[0] / 30)

        def run(numbers: range) -> dict[str, Array]:
            prepare()
            fits = family.fit_all(draw(numbers), chosen, self.exact)
            errors = self.measure(np.where(fits.converged[:, None], fits.x, self.x))
            errors = {"empirical": fits.errors} | errors
            bar.update(len(numbers) * ensemble.groups)
            columns = {"weight": fits.weights, "converged": fits.converged}
            return columns | {k: np.where(fits.converged, e, np.nan) for k, e in errors.items()}

        longest = max(problem.space.dimension, family.readings.dimension)
        size = max(1, min(samples // 8, BLOCK // longest, 400 if family.linear else 4))
        batches = [range(i, min(i + size, samples)) for i in range(0, samples, size)]
        law = None if noise is None else str(noise.ppf([0.01, 0.3, 0.9]))
        settings: dict[str, Any] = {"the truth": problem.digest(self.truth), "seed": seed}
        settings |= {"weight": weight, "sigma": level, "noise": law, "on": family.names} | options
        settings |= {"samples": samples, "exact_data": not np.isnan(self.forward)}
        with (
            Checkpoint(checkpoint, problem, "error_study", settings) as saved,
            progress_bar(ensemble.everyone, "samples", progress, samples) as bar,
        ):
            parts = saved.map(ensemble, run, batches)
        table = pd.DataFrame({k: np.concatenate([part[k] for part in parts]) for k in parts[0]})
        if weight is None and (self.estimates_noise or not family.names):
            table["weight"] = np.nan
        study = ErrorStudy(problem, table.rename_axis("sample"), level, float(self.forward))
        vars(study)["comm"] = ensemble.everyone
        if not study.converged:
            warnings.warn(f"Of {study._verdict()}.", ConvergenceWarning, 3)
        return study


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
    checkpoint: str | Path | None = None,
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
    return Sampler(problem, truth, exact_data, on, weight is not None).study(
        samples,
        weight=weight,
        sigma=sigma,
        noise=noise,
        seed=seed,
        ensemble=ensemble,
        progress=progress,
        checkpoint=checkpoint,
        **options,
    )
