"""Ranking fits of the same readings by information criteria, evidence and likelihood ratios."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, softmax

from fem_inverse.errors import SolveError
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.fit import Fit, minimize
from fem_inverse.problem.noise.censored import Censored
from fem_inverse.problem.objective import is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame
from fem_inverse.results.run import Run
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record, stored
from fem_inverse.spaces import Array

from .evidence import NoEvidence, log_evidence, log_likelihood

SAME_LIKELIHOOD = 0.05
"""Log-likelihoods this close count as equal. Two fits may differ by so much in their time steps
alone, and it is a fortieth of what a likelihood-ratio test at 5% needs."""
CRITERIA = {"AIC": 1.0, "BIC": 1.0, "log evidence": -2.0}
"""The factor that puts each criterion on the scale of a deviance, where less is better."""


@stored("LikelihoodRatio")
class LikelihoodRatio(NamedTuple):
    """Wilks's test of a model against a larger one that contains it.

    Attributes:
        statistic: Twice the gain in log-likelihood.
        freedom: The number of further unknowns.
        p_value: The chance of so large a gain if the smaller model is true.
    """

    smaller: str
    larger: str
    statistic: float
    freedom: int
    p_value: float

    def __str__(self) -> str:
        return (
            f"{self.larger} against {self.smaller}: likelihood ratio {self.statistic:.4g} for "
            f"{self.freedom} more unknown{'s' * (self.freedom > 1)}, p = {self.p_value:.2g}"
        )


@record("Ranking")
class Ranking(Result):
    """The result of `compare_models`. Only `plot` is collective.

    Attributes:
        table: A DataFrame with a row for each model, the least AIC first. It has the "unknowns",
            "log likelihood", "AIC", "BIC" and "log evidence", and the "probability" of each model
            if all are equally likely beforehand. The last two are NaN where there is no evidence.
        ratios: The test of each nested pair.
        notes: Why a figure is missing, or what it assumes.
    """

    table: Any
    ratios: list[LikelihoodRatio]
    notes: list[str]

    def excess(self, criterion: str) -> Any:
        """How far each model is behind the best, on the scale of a deviance."""
        if criterion not in CRITERIA:
            raise ValueError(f"There is no criterion {criterion!r}. Choose from {list(CRITERIA)}.")
        deviances = CRITERIA[criterion] * self.table[criterion]
        return deviances - deviances.min()

    def best(self, criterion: str = "AIC") -> str:
        """The name of the best model by "AIC", "BIC" or "log evidence"."""
        if (excess := self.excess(criterion)).isna().any():
            raise ValueError(f"Not every model has an evidence. {' '.join(self.notes)}")
        return str(excess.idxmin())

    def lines(self) -> list[str]:
        known = [criterion for criterion in CRITERIA if self.table[criterion].notna().all()]
        winners = ", ".join(f"{self.best(criterion)} by {criterion}" for criterion in known)
        short = dict.fromkeys(["unknowns", "probability"], "{:.3g}".format)
        shown = self.table.dropna(axis=1, how="all")
        table = shown.to_string(float_format="{:.2f}".format, formatters=short, na_rep="none")
        headline = f"the best of {len(self.table)} models is {winners}"
        return [headline, *table.splitlines(), *map(str, self.ratios), *self.notes]

    def to_frame(self) -> Any:
        return self.table

    def panels(self) -> list[plot.Panel]:
        """How far each model is behind the best, by each criterion."""

        def bars(axes: Any, criterion: str) -> None:
            excess = self.excess(criterion).dropna()[::-1]
            drawn = axes.barh([plot.plain(name) for name in excess.index], excess)
            axes.bar_label(drawn, fmt="%.1f", padding=2)
            axes.margins(x=0.2)
            title = criterion if CRITERIA[criterion] > 0 else f"−2 × {criterion}"
            axes.set(title=title, xlabel="above the best")

        return [partial(bars, criterion=c) for c in CRITERIA if self.table[c].notna().any()]


def compare_models(fits: Mapping[str, Fit], *, nested: Sequence[tuple[str, str]] = ()) -> Ranking:
    """Rank fits of the same readings by AIC, BIC and Laplace's evidence. Collective.

    The fits may differ in their models, their noise and their priors. AIC, BIC and likelihood
    ratios are defined at the greatest likelihood, so scalars with priors are fitted again without.

    Args:
        fits: The results of `minimize`, by the name of their model.
        nested: Pairs of names `(smaller, larger)`, where the first model is a special case of the
            second. Those that differ only in which parameters are fixed are found without it.
    """
    _check(fits, nested)
    first = next(iter(fits.values())).problem
    readings, rows, notes = sum(noise.count for noise in first.noise.values()), {}, []
    doubts = [replace(doubt, source=name) for name, fit in fits.items() for doubt in fit.doubts]
    with Run("compare_models", first) as run:
        peaks = {name: _without_priors(fit) for name, fit in fits.items()}
        for name, fit in fits.items():
            try:
                evidence = log_evidence(fit, run)
            except NoEvidence as cause:
                evidence = np.nan
                notes.append(f"{name} has no evidence: {cause}.")
            unknowns, likelihood = _unknowns(peaks[name]), log_likelihood(peaks[name])
            aic, bic = (price * unknowns - 2 * likelihood for price in (2, np.log(readings)))
            rows[name] = unknowns, likelihood, aic, bic, evidence
            if peaks[name].problem.prior:
                notes.append(
                    f"AIC and BIC of {name} count the effective unknowns under its priors."
                )
        table = data_frame(rows, ["unknowns", "log likelihood", *CRITERIA]).T
        table["probability"] = softmax(table["log evidence"].to_numpy())
        found = [pair for pair in permutations(fits, 2) if _is_nested(*map(peaks.get, pair))]
        ratios = []
        for pair in dict.fromkeys([*map(tuple, nested), *found]):
            if any(peaks[name].problem.prior for name in pair):
                notes.append(f"{' and '.join(pair)} need their priors, and so have no ratio test.")
            else:
                ratios.append(_ratio(table, *pair))
        doubts += _unfinished(ratios)
        table = table.sort_values("AIC", kind="stable")
        if seen := [finding.kind for finding in fits[table.index[0]].findings]:
            notes.append(
                f"Even the residuals of {table.index[0]} show {', '.join(seen)}, so the "
                "differences may be overstated. Compare again under a noise that suits."
            )
        return run.finish(Ranking(table, ratios, notes, doubts=(*doubts,), held_by=first.everyone))


def _check(fits: Mapping[str, Fit], nested: Sequence[tuple[str, str]]) -> None:
    if not isinstance(fits, Mapping) or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise TypeError('Give fits by name, as in compare_models({"leaky": one, "tight": other}).')
    if len(fits) < 2:
        raise ValueError("Give at least two fits to compare.")
    for pair in nested:
        if isinstance(pair, str) or len(pair) != 2 or not set(pair) <= fits.keys():
            raise ValueError(f"nested takes a list of pairs of {list(fits)}, not {pair!r}.")
    for name, fit in fits.items():
        if isinstance(fit, IvanovFit) or fit.problem.experiments.keys() != fit.problem.data.keys():
            raise ValueError(
                f"The fit {name!r} has an Ivanov constraint or a term in cost=, so it is no fit of "
                "a likelihood and priors. Compare fits that minimize made of measurements alone."
            )
    (first, (values, limits)), *others = ((n, _readings(fit.problem)) for n, fit in fits.items())
    # Readings that went through a file or a change of units may differ in their last digits.
    same = lambda a, b: len(a) == len(b) and np.allclose(a, b, rtol=1e-10, atol=0)
    for name, (own, own_limits) in others:
        if not same(own_limits, limits):
            raise ValueError(
                f"{first!r} and {name!r} do not censor the same readings at the same limits "
                f"({len(limits)} and {len(own_limits)} readings), so their ranking would depend on "
                "the unit of the values. Give both noise.Censored with the same limit."
            )
        if not same(own, values):
            raise ValueError(
                f"{first!r} and {name!r} were fitted to different readings ({len(values)} and "
                f"{len(own)} values), so their likelihoods cannot be compared. Fit both to the "
                "same values, in the same unit. In the place of logarithms, use noise.LogNormal."
            )


def _readings(problem: Problem) -> tuple[Array, Array]:
    """The measured values, and the limits of those that are censored. Collective.

    Each is in order of size, however the readings are grouped.
    """
    parts: list[tuple[Array, Array]] = []
    for noise in problem.noise.values():
        limit = noise.known["limit"] if isinstance(noise, Censored) else -np.inf
        below = noise.present & (noise.values <= limit)
        own = noise.values[noise.present & ~below], np.broadcast_to(limit, below.shape)[below]
        parts += [own] if noise.space.replicated else problem.comm.allgather(own)
    values, limits = (np.sort(np.concatenate(each)) for each in zip(*parts, strict=True))
    return values, limits


def _without_priors(fit: Fit) -> Fit:
    """The fit of greatest likelihood. If the readings alone give none, the fit itself."""
    if not (fit.problem.prior and is_few(fit.problem.space)):
        return fit
    bare = fit.problem.replace(prior={})
    if bare.degrees_of_freedom < 1:
        return fit
    try:
        peak = minimize(bare, fit.x, progress=False)
    except SolveError:
        return fit
    return peak if peak.converged else fit


def _unknowns(fit: Fit) -> float:
    """Their number or, under priors, the trace of the hat matrix and those of the noise."""
    problem = fit.problem
    if not problem.prior:
        return problem.space.dimension
    leverages = fit.hat_matrix().leverages()
    trace = problem.forward.codomain.pair(leverages, np.ones_like(leverages))
    return float(trace) + len(problem.noise_unknowns)


def _is_nested(smaller: Any, larger: Any) -> bool:
    """Whether the larger problem has the same likelihood at the fitted and the fixed values."""
    small, large = smaller.problem, larger.problem
    if not small.parameters.keys() < large.parameters.keys():
        return False
    values = {name: v for model in small.models.values() for name, v in model.fixed.items()}
    for own, other in zip(small.noise.values(), large.noise.values(), strict=False):
        values |= {name: own.known[a] for a, name in other.unknown_names.items() if a in own.known}
    values |= small.entries(smaller.x)
    sizes = [(len(values.get(name, ())), block.size) for name, block in large.space.blocks.items()]
    if large.comm.allreduce(any(given != needed for given, needed in sizes)):
        return False
    try:
        x = large.pack({name: values[name] for name in large.parameters})
        there = replace(larger, x=x, predictions=large.predictions(large.at(x)))
    except (ValueError, SolveError):  # The larger model does not allow those values.
        return False
    return abs(log_likelihood(there) - log_likelihood(smaller)) < SAME_LIKELIHOOD


def _ratio(table: Any, smaller: str, larger: str) -> LikelihoodRatio:
    gain = table.loc[larger] - table.loc[smaller]
    freedom, statistic = round(gain["unknowns"]), 2 * float(gain["log likelihood"])
    if freedom < 1:
        raise ValueError(
            f"{smaller!r} has no fewer unknowns than {larger!r}, so it is not nested in it. Give "
            "each pair as (smaller, larger)."
        )
    p_value = float(chdtrc(freedom, max(statistic, 0.0)))
    return LikelihoodRatio(smaller, larger, statistic, freedom, p_value)


def _unfinished(ratios: Sequence[LikelihoodRatio]) -> Iterator[Doubt]:
    for smaller, larger, statistic, *_ in ratios:
        if statistic < -2 * SAME_LIKELIHOOD:
            message = (
                f"it fits worse than {smaller}, so either it does not contain that model or it has "
                "found a local minimum. Start it from the estimates of the smaller model"
            )
            yield Doubt("nested", message, larger)
