"""The distribution of the error over the noise, by fits to many noisy copies of known readings."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.special import ndtr

from fem_inverse.ensemble import Ensemble
from fem_inverse.methods.regularization.krylov import BLOCK_ENTRIES
from fem_inverse.methods.regularization.linear import fits_of
from fem_inverse.methods.regularization.rules import Rule
from fem_inverse.methods.regularization.tikhonov import Chooser, On, Tikhonov, hold_noise, weighable
from fem_inverse.problem.problem import Problem
from fem_inverse.results.result import data_frame
from fem_inverse.results.run import Folder, Run
from fem_inverse.spaces import Array

from .results import ErrorStudy, failed_samples

FEWEST_BATCHES = 8
"""Samples are dealt out to groups, and saved, in at least this many batches."""
LINEAR_BATCH, NONLINEAR_BATCH = 400, 4
"""The most samples in a batch. Linear fits are products of matrices, which gain from many rows."""
WEIGHT_SPREAD = 30
"""A rule is expected to give no sample a weight below the first one's by more than this factor."""
Norms = Callable[[Problem, Array], Callable[[Array], dict[str, Array]]]
"""Given the truth, it gives the function from rows of `x` to their errors, as columns by name."""


class Resampler:
    """Fits to noisy readings of a known truth. Its studies share their work. Collective.

    Args:
        truth, exact_data, on: As for `error_study`.
        weighed: Whether the studies will give a weight or a rule.

    Attributes:
        true: The problem with its true noise levels.
        family: The problem that is fitted to each sample.
        exact: The readings without noise.
    """

    def __init__(
        self, problem: Problem, truth: Any, exact_data: bool, on: On, weighed: bool, norms: Norms
    ) -> None:
        self.truth = problem.vector(truth)
        self.problem = problem = problem.refined(self.truth)  # the fits will end near the truth
        known = hold_noise(problem, self.truth)
        # A weight stands in for the noise level, which can then no longer be estimated beside it.
        fitted = weighable(known) if weighed else problem
        on = on if weighed else list(problem.prior)  # sigma= shifts the balance with all priors
        self.estimates_noise = not weighed and known is not problem
        parts = problem.space.split(self.truth)
        self.x = fitted.space.join({name: parts[name] for name in fitted.parameters})
        self.true, self.noise = Tikhonov(known, on), problem.noise_at(self.truth)
        predicted = fitted.forward.at(self.x).value
        self.exact = self.true.values if exact_data else predicted
        # Rules take their search range from the family's data, which should look like samples.
        typical = fitted.with_readings(self.exact) if self.true.gaussian else fitted
        self.family = fits_of(typical, on)
        self.measure = norms(fitted, self.x)
        miss = self.true.chi2(predicted - self.exact)
        self.forward = self.true.rms(miss) if exact_data else np.nan

    def _weight(self, weight: Any, sigma: float, options: dict[str, Any]) -> float | Chooser:
        """The weight of all samples, or the rule that finds it for each."""
        if isinstance(weight, str):
            known: dict[str, Any] = {"sigma": sigma, "norm": self.family.norm(self.x) or None}
            rule = Rule(weight, **known | options)
            if weight == "a_priori":
                return rule(self.family)[0]
            self.family.scales  # noqa: B018 (found here, so that all samples share them)
            return rule
        if options:
            raise TypeError(f"{list(options)} are no arguments here. Rules take them: weight=RULE.")
        if weight is None:  # the declared penalties, against noise of this level
            return (sigma / self.true.sigma) ** 2 / self.family.factor(1.0)
        if not 0 < weight < np.inf:
            raise ValueError(f"weight must be a positive number or a rule's name, not {weight}.")
        return float(weight)

    def _readings(self, numbers: range, sigma: float, law: Any, seed: int) -> Array:
        """The noisy readings of these samples, as rows. Each sample has a stream of its own."""
        readings = self.true.readings
        streams = (np.random.SeedSequence(seed, spawn_key=(number,)) for number in numbers)
        rows = np.array([readings.normal(stream) for stream in streams])
        if law is not None:
            rows = (law.ppf(ndtr(rows)) - law.mean()) / law.std()
        if sigma != self.true.sigma:
            rows *= sigma / self.true.sigma
        for name, part in readings.slices.items():
            rows[:, part] = self.noise[name].draw(self.exact[part], rows[:, part])
            rows[:, part][:, ~self.noise[name].present] = 0.0
        return rows

    def _check(self, samples: int, weight: Any, sigma: float | None, law: Any) -> None:
        if not (isinstance(samples, int | np.integer) and samples > 0):
            raise ValueError(f"samples must be a positive integer, not {samples!r}.")
        noiseless = sigma == 0 and isinstance(weight, float | int)
        if not (sigma is None or 0 < sigma < np.inf or noiseless):
            raise ValueError(f"sigma must be positive, or 0 with a number as weight; not {sigma}.")
        if sigma is not None and self.estimates_noise:
            raise ValueError("The problem estimates its noise level. Give sigma in the truth.")
        if (sigma is not None or law is not None) and not self.true.gaussian:
            raise ValueError("sigma= and noise= alter Gaussian noise. Change the problem's own.")
        if law is not None and not 0 < law.std() < np.inf:
            raise ValueError("noise must be a SciPy distribution with a finite variance.")

    def _batches(self, samples: int) -> list[range]:
        longest = max(self.problem.space.dimension, self.family.readings.dimension)
        most = LINEAR_BATCH if self.family.linear else NONLINEAR_BATCH
        size = max(1, min(samples // FEWEST_BATCHES, BLOCK_ENTRIES // longest, most))
        return [range(i, min(i + size, samples)) for i in range(0, samples, size)]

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
        checkpoint: Folder = None,
        **options: Any,
    ) -> ErrorStudy:
        """See `error_study`."""
        self._check(samples, weight, sigma, noise)
        problem, family, batches = self.problem, self.family, self._batches(samples)
        level = self.true.sigma if sigma is None else float(sigma)
        chosen = self._weight(weight, level, options)
        draw = partial(self._readings, sigma=level, law=noise, seed=seed)

        @cache  # a run that finds all its batches in the checkpoint does not need it
        def prepare() -> None:
            if not callable(chosen):
                family.expect(samples, chosen)
            elif family.linear and (pilot := chosen(family.with_values(draw(range(1))[0])))[1]:
                family.expect(samples, pilot[0] / WEIGHT_SPREAD)

        def fit_batch(numbers: range) -> dict[str, Array]:
            prepare()
            fits = family.fit_all(draw(numbers), chosen, self.exact)
            norms = self.measure(np.where(fits.converged[:, None], fits.x, self.x))
            errors = {"empirical": fits.errors} | norms
            columns = {"weight": fits.weights, "converged": fits.converged}
            return columns | {k: np.where(fits.converged, e, np.nan) for k, e in errors.items()}

        law = None if noise is None else str(noise.ppf([0.01, 0.3, 0.9]))
        settings: dict[str, Any] = {"the truth": problem.digest(self.truth), "seed": seed}
        settings |= {"weight": weight, "sigma": level, "noise": law, "on": family.names} | options
        settings |= {"samples": samples, "exact_data": not np.isnan(self.forward)}
        groups, total = problem.tasks(ensemble), len(batches)
        with Run("error_study", problem, settings, checkpoint, progress, groups, total) as run:
            family.on_step = partial(run.step, steps=0)
            parts = run.map(fit_batch, batches)
            columns = {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}
            table = data_frame(columns).rename_axis("sample")
            if weight is None and (self.estimates_noise or not family.names):
                table["weight"] = np.nan
            doubts = failed_samples(table)
            return run.finish(ErrorStudy(problem, table, level, float(self.forward), doubts=doubts))
