"""The Laplace approximation: the Gaussian with the cost's Hessian at a fit."""

from collections.abc import Iterator
from dataclasses import field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from fem_inverse.diagnostics.findings import Finding, too_narrow
from fem_inverse.maps import Linearization
from fem_inverse.methods.discretization.hidden_valleys import doubts_about_hidden_valleys
from fem_inverse.methods.discretization.shift import Shift, shift_of
from fem_inverse.methods.discretization.spread import Scatter
from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.fit import Fit, minimize
from fem_inverse.optimize.modes import budget_beside, check_search
from fem_inverse.optimize.parabola import (
    doubts_about_predictions,
    doubts_about_shape,
    model_entries,
    widest_predictions,
)
from fem_inverse.optimize.scaling import NOISE
from fem_inverse.problem.assembly import Observed
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.priors.gaussian import CHUNK
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named, check_names, entry_labels, entry_places
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame, digits
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.arguments import check_between, check_choice, check_positive
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Seed, Vector
from fem_inverse.spectrum import Spectrum

from .centre import spent_readings, unknown_levels
from .existence import find_open_tail
from .jumps import only
from .low_rank import LowRankGaussian, curvatures, informed
from .missed_modes import STARTS, missed_modes
from .offsets import doubts_about_offsets
from .summaries import (
    SURROGATE_TESTS,
    Prediction,
    far_end_doubts,
    normal_reach,
    numerical_lines,
    shortened,
    surrogate_doubts,
    with_reach,
)
from .target import TargetDensity

EXACT_UP_TO = 20_000
"""Beyond this many entries, variances come from samples instead of a solve for each entry."""
SAMPLES = 2000
"""This many samples give a standard deviation to 1.6%."""
MAX_EIGENVALUE = 1e11
"""A variance is the prior's less an update, so this ratio of the two leaves about four digits."""
MAX_SHARE_OUTSIDE = 0.16
"""The Gaussian may put this much mass beyond the bounds: what lies past one standard deviation."""
MAX_NOISE_BIAS = 0.1
"""A fitted noise level may lie this far, relatively, below the peak of its marginal."""
MAX_SHORTFALL = 1.18
"""An uncertain noise level turns the marginals into Student's, whose 95% intervals may be this many
times as long as the Gaussian's. Those then still hold 90%."""
PROBE = 0.01
"""At this part of a standard deviation, the cost of even a sharply curved ridge is a parabola."""
MAX_CURVATURE_RATIO = 10.0
"""Residuals and robust noise make the cost's curvature differ from Gauss-Newton's, but by less."""


@record("Laplace")
class Laplace(Result):
    """The result of `laplace`. Printing is not collective; all else is.

    It is Gaussian in the flat vector, and so log-normal where `log=True`.

    Attributes:
        x: Its centre, which is the fit.
        spectrum: The eigenpairs of the data's Hessian against the prior's precision.
        scalars: For each Scalar, its fitted entries and their standard deviations.
        shift: How far the discretisation error moves the fit. `interval` and `predict` take that
            in, while `std`, `covariance` and `sample` are those of the discrete model.
        findings: What the residuals of the fit say against the model and its noise.
        spent: For each unknown noise level, how many readings the fit has spent on matching noise.
    """

    problem: Problem
    x: Vector
    spectrum: Spectrum
    scalars: dict[str, tuple[Array, Array]]
    _curvatures: dict[str, Array]
    shift: Shift | None = None
    findings: tuple[Finding, ...] = ()
    spent: dict[str, float] = field(default_factory=dict)

    @property
    def eigenvalues(self) -> Array:
        """How far the data outweigh the prior, direction by direction."""
        return self.spectrum.values

    @property
    def rank(self) -> int:
        return len(self.spectrum.values)

    @property
    def error(self) -> float:
        """The relative error that the eigenvalues left out can cause in a standard deviation."""
        return float(np.sqrt(1 + self.spectrum.remainder) - 1)

    @cached_property
    def _gaussian(self) -> LowRankGaussian:
        prior = LowRankGaussian(self.problem, self.x, self._curvatures)
        return prior.updated(self.x, self.spectrum)

    def covariance(self, duals: Array) -> Array:
        """The covariance of the flat vector, applied to each row."""
        return self._gaussian.covariance(duals)

    def variance(self, samples: int | None = None, seed: Seed = 0) -> Array:
        """The variance of each entry of the flat vector.

        Args:
            samples: Estimate the part that the data do not inform from this many samples,
                with a relative error of `√(2/samples)`. By default it is exact.
        """
        if samples is not None and samples < 1:
            raise ValueError(f"samples must be positive, not {samples}.")
        return self._gaussian.variance(samples, seed)

    @cached_property
    def _deviation(self) -> Array:
        variance = self.variance(None if self.problem.space.dimension <= EXACT_UP_TO else SAMPLES)
        return self.problem.natural.at(self.x).tangent(np.sqrt(np.maximum(variance, 0.0)))

    @cached_property
    def mean(self) -> Named:
        """The fit, by name."""
        return self.problem.unpack(self.x)

    @cached_property
    def std(self) -> Named:
        """Standard deviations by name, pointwise for a field; to first order where `log=True`.

        Beyond 20,000 unknowns they come from 2,000 samples, with a standard error under 1.6%.
        """
        return self.problem.named(self._deviation)

    def interval(self, name: str, level: float = 0.95) -> Array:
        """The ends of a Scalar's equal-tailed credible interval, widened by its shift."""
        check_names([name], self.scalars)
        ends = self._gaussian_interval(name, level)
        return self.shift.widen(name, ends) if self.shift else ends

    @np.errstate(over="ignore")  # An unknown that the data leave open has no upper end.
    def _gaussian_interval(self, name: str, level: float) -> Array:
        parameter, (value, std) = self.problem.parameters[name], self.scalars[name]
        reach = normal_reach(level) * std
        ends = value * np.exp(reach / value) if parameter.log else value + reach
        if name in self.spent:  # A noise level is skew, and its marginal is known.
            count, freedom = self._freedom(name)
            ends = value * np.sqrt(
                count / special.chdtri(freedom, special.ndtr(normal_reach(level)))
            )
            ends = ends.clip(*parameter.limits)
        return np.array([parameter.wrap(end, name) for end in ends])

    def _freedom(self, level: str) -> tuple[float, float]:
        """The n and ν for which `n (fitted level / level)²` is χ² with ν degrees of freedom.

        The level's curvature gives n, which is the number of readings unless it has a prior.
        """
        value, std = self.scalars[level]
        count = float(value[0] / std[0]) ** 2 / 2
        return count, max(count - self.spent[level] - 1, 1.0)

    def sample(self, count: int, seed: Seed = 0) -> Array:
        """Independent samples as rows of flat vectors, which `problem.unpack` names."""
        space = self.problem.space
        what = f"Drawing {count} samples"
        check_memory(space.comm, 48 * count * space.size, what, "Draw fewer at a time.")
        return self.x + self._gaussian.deviations(seed, count)

    @property
    def scatter(self) -> Scatter:
        # What the check of a prediction's error needs.
        return Scatter(self.sample, self.covariance)

    def predict(
        self, observation: Observation, experiment: str | Model | None = None
    ) -> Prediction:
        """Any readings at the fit, and their standard deviations by linearisation."""
        readings = self.problem.exact.observe(observation, experiment)
        linear, space, size = readings.at(self.x), self.problem.space, readings.codomain.size
        if readings.codomain.replicated and size <= SAMPLES:
            units = (np.eye(min(CHUNK, size - i), size, i) for i in range(0, size, CHUNK))
            rows = map(linear.adjoint, units)
            variance = np.concatenate([space.pair_rows(w, self.covariance(w)) for w in rows])
            deviations = np.sqrt(variance.clip(0.0))
            found = Prediction.of(self, readings, linear.value, deviations, 0)
            with Run("predict", self.problem) as run:
                doubts = found.doubts or self._doubts_about(readings, linear, deviations)
                return found if self.doubts else run.finish(replace(found, doubts=doubts))
        rng, rounds = np.random.default_rng(0), -(-SAMPLES // CHUNK)
        changes = (linear.tangent(self._gaussian.deviations(rng, CHUNK)) for _ in range(rounds))
        variance = np.mean([np.square(change).mean(axis=0) for change in changes], axis=0)
        return Prediction.of(self, readings, linear.value, np.sqrt(variance), rounds * CHUNK)

    def _doubts_about(
        self, readings: Observed, linear: Linearization, deviations: Array
    ) -> tuple[Doubt, ...]:
        """Why the widest intervals of some readings may not be those of the posterior."""
        problem, x, units = self.problem.exact, self.x, np.eye(len(deviations))
        rows = widest_predictions(problem, linear.value, deviations)
        lines = {i: self.covariance(linear.adjoint(units[[i]]))[0] / deviations[i] for i in rows}
        doubts = doubts_about_predictions(problem, x, readings, deviations, lines, self.covariance)
        named = {f"prediction {row}": line for row, line in lines.items()}

        def remainder(point: Array) -> Array:
            rest = readings.at(point).value - linear.value - linear.tangent(point - x)
            return rest[rows] / deviations[rows]

        own = self._gaussian, self.problem, self.spectrum
        return doubts or doubts_about_offsets(*own, named, "predict", remainder)

    def _doubts_about_scalars(self) -> tuple[Doubt, ...]:
        """Why the intervals of the model's Scalars may not be those of the posterior."""
        problem, x = self.problem, self.x
        entries = model_entries(problem, entry_places(problem.parameters, problem.space))
        if doubts := doubts_about_shape(problem, x, entries, self.covariance, "laplace"):
            return doubts
        columns = {name: self.covariance(np.eye(1, len(x), i))[0] for name, i in entries.items()}
        lines = {name: column / np.sqrt(column[entries[name]]) for name, column in columns.items()}
        return doubts_about_offsets(self._gaussian, problem, self.spectrum, lines, "laplace")

    def lines(self) -> list[str]:
        lines = [f"Laplace approximation of rank {self.rank}"]
        if self.rank and not self._curvatures:
            (first, last), above = self.eigenvalues[[0, -1]], np.sum(self.eigenvalues > 1)
            lines.append(f"eigenvalues from {first:.4g} to {last:.4g}, {above} of them above 1")
        rows = self.to_frame().itertuples()
        lines += shortened(
            [f"{n}  {mean:.{digits(mean, std)}g} ± {std:.3g}" for n, mean, std in rows]
        )
        lines += too_narrow(self.findings, self.shift)
        return lines + numerical_lines(self.shift, self.scalars, self._gaussian_interval)

    def to_frame(self) -> Any:
        """The mean and standard deviation of each entry of the Scalars."""
        columns = np.hstack([np.zeros((2, 0)), *self.scalars.values()])
        return data_frame(columns.T, entry_labels(self.problem.parameters), ["mean", "std"])

    def panels(self) -> list[plot.Panel]:
        """The unknowns with their uncertainty, and the eigenvalues."""

        def eigenvalues(axes: Any) -> None:
            axes.semilogy(1 + np.arange(self.rank), np.abs(self.eigenvalues), ".")
            axes.axhline(1, color="k", linewidth=0.8)
            axes.set(title="eigenvalues: data against prior", xlabel="number")

        def intervals(axes: Any, name: str) -> None:
            values, ends = self.scalars[name][0], self.interval(name).reshape(2, -1)
            axes.errorbar(np.arange(len(values)), values, abs(ends - values), fmt="o", capsize=3)
            axes.set(title=f"{plot.plain(name)}, with 95% intervals", xlabel="entry")
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

        natural = self.problem.natural.at(self.x).value
        bound = " (upper bound)" if self.error > 0.01 else ""
        vectors = {"{}": natural, "standard deviation of {}" + bound: self._deviation}
        panels = plot.field_panels(self.problem, vectors, expansions=False)
        panels += [partial(intervals, name=name) for name in self.scalars]
        if self.problem.parameters.keys() - self._curvatures:  # eigenvalues need a real prior
            panels.append(eigenvalues)
        return panels


def laplace(
    fit: Fit | Problem,
    *,
    rank: int | None = None,
    accuracy: float = 0.005,
    tolerance: float = 1e-3,
    max_rank: int = 1000,
    hessian: str = "gauss_newton",
    search: int | None = None,
    seed: Seed = 0,
    checkpoint: Folder = None,
    progress: bool = True,
) -> Laplace:
    """Approximate the posterior by a Gaussian: the prior, updated in the directions that the data
    inform. Collective.

    Args:
        fit: A fit, whose doubts the result inherits, or a problem, which is fitted first.
        rank: Use at most this many directions, whatever the accuracy.
        accuracy: The share by which any standard deviation may be off. It decides the rank.
        tolerance: The relative error that is allowed in each eigenvalue.
        max_rank: Without `rank`, give up at this many directions.
        hessian: "gauss_newton", which is always positive, or "full".
        search: With up to 50 scalars, the number of fits from the prior that look for other modes.
            By default 4, and more if they find any, as far as they take no more solves than the fit
            or the approximation.
        checkpoint: A folder in which to keep the work, and from which to resume it.
    """
    check_choice("Hessian", hessian, ("gauss_newton", "full"))
    check_between("accuracy", accuracy, 0, 0.4)
    check_search(search)
    if not isinstance(fit, Fit | Problem):
        raise TypeError(f"laplace takes a Problem or a Fit, such as choice.fit, not {fit!r}.")
    if isinstance(fit, IvanovFit):
        raise ValueError("An Ivanov fit is no mode of the posterior. Use minimize, or profile.")
    options = {"rank": rank, "tolerance": tolerance, "max_rank": max_rank, "seed": seed}
    # Leaving out an eigenvalue λ changes a variance by at most the factor 1 + λ.
    options["above"] = 1e-9 if rank else (1 + accuracy) ** 2 - 1
    problem, settings = fit if isinstance(fit, Problem) else fit.problem, {"hessian": hessian}
    with Run("laplace", problem, settings, checkpoint, progress) as run:
        if isinstance(fit, Problem):
            fit = minimize(fit, checkpoint=checkpoint and Path(checkpoint) / "fit")
            problem = fit.problem
        result = _unjudged(fit, run, hessian == "full", **options)
        result = replace(result, spent=_spent_by_level(result))
        checked = f"the limited rank puts standard deviations at most {result.error:.2%} off"
        own = [Doubt(kind, text, "laplace") for kind, text in _doubts(result, checked)]
        if hessian != "full" and (ratio := _curvature_ratio(result)) > MAX_CURVATURE_RATIO:
            message = (
                f"the cost curves {ratio:.2g} times as much as the slopes of the readings tell, as "
                "where one vanishes, so standard deviations are too large. Use sample, or profile"
            )
            own.append(Doubt("curvature", message, "laplace"))
        if problem.exact is not problem and fit.converged:
            own += surrogate_doubts(problem, problem.space.clip(result.sample(SURROGATE_TESTS)))
        limits: dict[str, Any] = {"starts": STARTS, "budget": budget_beside(fit, run.counts)}
        if search is not None:
            starts = STARTS if search is True else int(search)
            limits = {"starts": starts, "most": starts}
        if limits["starts"] and fit.converged and all(doubt.kind != "improper" for doubt in own):
            limits["fit"], spread = fit, result.covariance
            searched, elsewhere = missed_modes(problem, fit.x, "laplace", None, spread, **limits)
            elsewhere += doubts_about_hidden_valleys(shift_of(fit), **limits)
        else:
            searched, elsewhere = only(fit.x).checked, []
        own, checked = own + elsewhere, f"{checked}; {searched}"
        shift = with_reach(shift_of(fit), result._gaussian_interval, result.scatter)
        doubts = (*fit.doubts, *shift.doubts, *own)
        doubts = doubts or result._doubts_about_scalars()
        doubts = doubts or far_end_doubts(shift, result._gaussian_interval, result.covariance)
        result = replace(result, shift=shift, findings=fit.findings)
        return run.finish(replace(result, doubts=doubts, checked=checked))


def _unjudged(fit: Fit, run: Run, exact: bool, **options: Any) -> Laplace:
    """The Laplace approximation with no verdict yet. `options` go to `eigenpairs`."""
    problem, point = fit.problem, fit.problem.at(fit.x)
    fit.require_cost(point.value)
    prior = LowRankGaussian(problem, fit.x, lent := curvatures(problem, point))
    spectrum = informed(point, prior, run, exact, **options)
    # Where the Hessian is singular, the update takes out the whole of a lent prior.
    if spectrum.values.min(initial=0.0) < -1 + 1e-3 * (len(lent) > 0):
        # An eigenvector has norm 1 in the prior's precision, so these are its blocks' shares.
        flat, space = spectrum.values.argmin(), problem.space
        shares = spectrum.vectors[flat] * spectrum.duals[flat]
        names = [n for n in space.blocks if space.pair(shares, space.ones([n])) > 0.01]
        cause, remedy = "", "or fix an unknown"
        if exact:
            cause = ", or the fit is no minimum"
            remedy = 'fix an unknown, or use hessian="gauss_newton"'
        raise ValueError(
            "The Hessian at the fit is not positive definite: the data and priors leave a "
            f"combination of {names} open{cause}. Give priors, {remedy}."
        )
    small = problem.space.scalars
    deviations = np.sqrt(prior.updated(fit.x, spectrum).variance(names=small).clip(0.0))
    values, stds = problem.entries(fit.x), problem.natural.at(fit.x).tangent(deviations)
    scalars = {name: (values[name], stds[problem.space.slices[name]]) for name in small}
    return Laplace(problem, fit.x, spectrum, scalars, lent)


def ranges_around(fit: Fit, deviations: float = 8.0) -> dict[str, tuple[Any, Any]]:
    """Ranges for a surrogate that hold the posterior, as far as it is near to normal. Collective.

    They reach this many standard deviations of the Laplace approximation to each side of a fit, in
    the logarithm where `log=True`, and keep within the bounds.
    """
    check_positive(deviations=deviations)
    with Run("ranges_around", problem := fit.problem) as run:
        reach = deviations * np.sqrt(_unjudged(fit, run, False, above=0.01).variance())
    lower, upper = (problem.unpack(problem.space.clip(fit.x + sign * reach)) for sign in (-1, 1))
    return {name: (lower[name], upper[name]) for name in problem.parameters}


def _spent_by_level(result: Laplace) -> dict[str, float]:
    noise, levels = result.problem.noise, unknown_levels(result.problem)
    spent = spent_readings(result.problem, result.x, result._gaussian) if levels else {}
    return {s: sum(spent[name] for name in noise if noise[name].level == s) for s in levels}


def _doubts(result: Laplace, rank_error: str) -> Iterator[tuple[str, str]]:
    """The kind and the message of each reason why the Gaussian may not be the posterior."""
    problem, x, spectrum = result.problem, result.x, result.spectrum
    if tail := find_open_tail(problem.exact, x, result.covariance):
        yield "improper", tail.message
    if not spectrum.converged:
        yield "max_rank", f"{rank_error}. Raise max_rank or the tolerance"
    if spectrum.values.max(initial=0.0) > MAX_EIGENVALUE:
        yield "rounding", "the data outweigh the prior so far that rounding swamps it. Narrow it"
    if cut := _cut_by_bounds(result):
        yield "bounds", f"{cut}, which a Gaussian ignores. Use sample"
    for level, used in result.spent.items():
        count, freedom = result._freedom(level)
        longer = special.stdtrit(freedom, 0.975) / special.ndtri(0.975) * np.sqrt(count / freedom)
        # The marginal's potential has the extra slope -used in log σ, which moves its peak.
        if used / (2 * count) > MAX_NOISE_BIAS:
            cause = f"the fit spends {used:.0f} readings on matching their noise"
            effect = f"{level!r} and all standard deviations are too low"
            yield "noise_level", f"{cause}, so {effect}. Use sample, or fix {level!r}"
        elif longer > MAX_SHORTFALL:
            cause = f"{level!r} rests on so few readings that the posterior has long tails"
            yield "noise_level", f"{cause}, and the intervals are too short. Use sample, or profile"


def _curvature_ratio(result: Laplace) -> float:
    """The cost's curvature over that of Gauss-Newton, along a random change of the scalars.

    It takes a solve, as a model need not have second derivatives. It is zero where that is no use.
    """
    problem, x, space = result.problem, result.x, result.problem.space
    if not result.scalars or not all(noise.smooth for noise in problem.noise.values()):
        return 0.0
    change = PROBE * space.ones(space.scalars) * result._gaussian.deviations(0, 1)[0]
    step, point = TargetDensity(problem).space.clip(x + change) - x, problem.at(x)
    with np.errstate(all="ignore"):
        rise = problem.cost.values((x + step)[None])[0, 0] - point.value
    rise -= space.pair(point.gradient, step) + NOISE * abs(point.value)
    expected = space.pair(point.gauss_newton(step), step) / 2
    return float(rise / expected) if expected > 0 else 0.0


def _cut_by_bounds(result: Laplace) -> str | None:
    """How the bounds, or the ends of a prior's support, cut the Gaussian, if they do."""
    problem, support = result.problem, TargetDensity(result.problem).space
    room = np.minimum(result.x - support.lower, support.upper - result.x)
    if support.any(room <= 0):
        return "the fit lies on a bound"
    for name, (value, std) in result.scalars.items():
        if (support.split(room)[name] * (value if problem.parameters[name].log else 1) < std).any():
            return f"{name!r} is within a standard deviation of a bound"
    # Entries that are each clear of their bounds can still break one in most samples.
    share = result._gaussian.share_outside(support, 2 * CHUNK) if support.bounded else 0.0
    many = support.dimension > 1 and share > MAX_SHARE_OUTSIDE
    return f"{share:.0%} of its samples break a bound" if many else None
