"""The Laplace approximation: the Gaussian with the cost's Hessian at a fit."""

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.methods.regularization.ivanov import IvanovFit
from fem_inverse.optimize.fit import ConvergenceWarning, Fit, minimize
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.priors.gaussian import CHUNK, row_pairs
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named, check_names
from fem_inverse.results import plot
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, Seed, Vector
from fem_inverse.spectrum import Spectrum

from .centre import spent_readings, unknown_levels
from .reference import Reference, curvatures, gaussian_priors, informed
from .summaries import Prediction, field_panels, named
from .target import Target

EXACT_UP_TO = 20_000
"""Beyond so many entries or readings, variances come from samples instead of a solve for each."""
SAMPLES = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Laplace:
    """The result of `laplace`. Printing is not collective; all else is.

    It is Gaussian in the flat vector, and so log-normal where `log=True`.

    Attributes:
        x: Its centre, which is the fit.
        spectrum: The eigenpairs of the data's Hessian against the prior's precision.
        reason: Why it is, or is not, to be trusted.
        scalars: For each Scalar, its fitted entries and their standard deviations.
    """

    problem: Problem
    x: Vector
    spectrum: Spectrum
    converged: bool
    reason: str
    scalars: dict[str, tuple[Array, Array]]
    _curvatures: dict[str, Array]

    @property
    def eigenvalues(self) -> Array:
        """How far the data outweigh the prior, direction by direction."""
        return self.spectrum.values

    @property
    def rank(self) -> int:
        return len(self.spectrum.values)

    @property
    def error(self) -> float:
        """By what share any standard deviation may be off, for want of more rank."""
        return _excess(self.spectrum)

    @cached_property
    def _gaussian(self) -> Reference:
        priors = gaussian_priors(self.problem, self.x, self._curvatures)
        return Reference(self.problem.space, priors, self.x, self.spectrum)

    def covariance(self, duals: Array) -> Array:
        """The covariance of the flat vector, applied to each row."""
        return self._gaussian.covariance(duals)

    def variance(self, samples: int | None = None, seed: Seed = 0) -> Array:
        """The variance of each entry of the flat vector.

        Args:
            samples: Estimate the part that the data do not inform from so many samples, to
                `√(2/samples)` of that part. By default it is exact.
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
        return named(self.problem, self._deviation)

    def interval(self, name: str, level: float = 0.95) -> Array:
        """The ends of a Scalar's equal-tailed credible interval."""
        from scipy.special import ndtri

        check_names([name], self.scalars)
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level}.")
        parameter, (value, std) = self.problem.parameters[name], self.scalars[name]
        reach = np.outer([-1, 1], ndtri((1 + level) / 2) * std)
        ends = value * np.exp(reach / value) if parameter.log else value + reach
        return np.array([parameter.wrap(end, name) for end in ends])

    def sample(self, count: int, seed: Seed = 0) -> Array:
        """Independent samples as rows of flat vectors, which `problem.unpack` names."""
        space = self.problem.space
        what = f"Drawing {count} samples"
        check_memory(space.comm, 48 * count * space.size, what, "Draw fewer at a time.")
        return self.x + self._gaussian.deviations(seed, count)

    def predict(self, observation: Observation, experiment: str | None = None) -> Prediction:
        """Any readings at the fit, and their standard deviations by linearisation."""
        readings = self.problem.observe(observation, experiment)
        linear, space, size = readings.at(self.x), self.problem.space, readings.codomain.size
        if readings.codomain.replicated and size <= SAMPLES:
            units = (np.eye(min(CHUNK, size - i), size, i) for i in range(0, size, CHUNK))
            rows = map(linear.adjoint, units)
            variance = np.concatenate([row_pairs(space, w, self.covariance(w)) for w in rows])
            return Prediction(linear.value, np.sqrt(np.maximum(variance, 0.0)), 0, self.converged)
        rng, rounds = np.random.default_rng(0), -(-SAMPLES // CHUNK)
        changes = (linear.tangent(self._gaussian.deviations(rng, CHUNK)) for _ in range(rounds))
        variance = np.mean([np.square(change).mean(axis=0) for change in changes], axis=0)
        return Prediction(linear.value, np.sqrt(variance), rounds * CHUNK, self.converged)

    def __repr__(self) -> str:
        verdict = (
            "Laplace approximation" if self.converged else "NOT CONVERGED: Laplace approximation"
        )
        lines = [f"{verdict} of rank {self.rank}: {self.reason}"]
        if self.rank and not self._curvatures:
            first, last = self.eigenvalues[[0, -1]]
            informed = np.sum(self.eigenvalues > 1)
            lines.append(
                f"  eigenvalues from {first:.4g} to {last:.4g}, {informed} of them above 1"
            )
        for name, (values, stds) in self.scalars.items():
            pairs = [f"{v:.6g} ± {s:.3g}" for v, s in zip(values[:6], stds[:6], strict=True)]
            lines.append(f"  {name}  {', '.join(pairs)}{', ...' * (len(values) > 6)}")
        return "\n".join(lines)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the unknowns with their uncertainty, and the eigenvalues."""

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
        panels = [*field_panels(self.problem, vectors)]
        panels += [partial(intervals, name=name) for name in self.scalars]
        if self.problem.parameters.keys() - self._curvatures:  # else there is no prior to beat
            panels.append(eigenvalues)
        return plot.figure(
            self.problem.everyone, panels, path, "" if self.converged else "NOT CONVERGED"
        )


def laplace(
    fit: Fit | Problem,
    *,
    rank: int | None = None,
    accuracy: float = 0.005,
    tolerance: float = 1e-3,
    max_rank: int = 1000,
    hessian: str = "gauss_newton",
    seed: Seed = 0,
) -> Laplace:
    """Approximate the posterior by a Gaussian: the prior, updated in the directions that the data
    inform. Collective.

    Args:
        fit: Or a problem, which is fitted first.
        rank: Use at most so many directions, whatever the accuracy.
        accuracy: The share by which any standard deviation may be off. It decides the rank.
        tolerance: The relative error that is allowed in each eigenvalue.
        max_rank: Without `rank`, give up at so many directions.
        hessian: "gauss_newton", which is always positive, or "full".
    """
    if hessian not in ("gauss_newton", "full"):
        raise ValueError(f'hessian must be "gauss_newton" or "full", not {hessian!r}.')
    if not 0 < accuracy < 0.4:
        raise ValueError(f"accuracy must lie between 0 and 0.4, not {accuracy}.")
    if not isinstance(fit, Fit | Problem):
        raise TypeError(f"laplace takes a Problem or a Fit, such as choice.fit, not {fit!r}.")
    if isinstance(fit, IvanovFit):
        raise ValueError("An Ivanov fit is no mode of the posterior. Use minimize, or profile.")
    fit = minimize(fit) if isinstance(fit, Problem) else fit
    problem, space, point = fit.problem, fit.problem.space, fit.problem.at(fit.x)
    scales = curvatures(problem, point)
    priors = gaussian_priors(problem, fit.x, scales)
    options = {"rank": rank, "tolerance": tolerance, "max_rank": max_rank, "seed": seed}
    above = 1e-9 if rank else (1 + accuracy) ** 2 - 1
    spectrum = informed(point, Reference(space, priors), hessian == "full", above=above, **options)
    if spectrum.values.min(initial=0.0) < -1 + 1e-3 * (len(scales) > 0):
        raise ValueError(
            "The Hessian at the fit is not positive definite: the data and priors leave a "
            "combination of the unknowns open, or the fit is no minimum. Give priors, fix an "
            'unknown, or use hessian="gauss_newton".'
        )
    excess = _excess(spectrum)
    reason = f"standard deviations are at most {excess:.2%} off for want of more rank"
    scalars = _scalars(problem, Reference(space, priors, fit.x, spectrum))
    doubts = {
        "the fit did not converge": not fit.converged,
        "the fit lies on a bound, which a Gaussian ignores. Use sample": space.any(
            (fit.x <= space.lower) | (fit.x >= space.upper)
        ),
        "the data outweigh the prior so far that rounding swamps it. Narrow the prior": (
            spectrum.values.max(initial=0.0) > 1e11
        ),
        f"{reason}. Raise max_rank or the tolerance": not spectrum.converged,
    }
    doubt = next((text for text, applies in doubts.items() if applies), None)
    doubt = doubt or _cut_off(fit, scalars) or _overfitted(fit, scalars, spectrum)
    if doubt is not None:
        warnings.warn(f"The Laplace approximation is in doubt: {doubt}", ConvergenceWarning, 2)
    return Laplace(problem, fit.x, spectrum, doubt is None, doubt or reason, scalars, scales)


def _cut_off(fit: Fit, scalars: dict[str, tuple[Array, Array]]) -> str | None:
    """A doubt, if a Scalar's bound, or the end of its prior, lies within a standard deviation."""
    space = Target(fit.problem).space
    room = space.split(np.minimum(fit.x - space.lower, space.upper - fit.x))
    for name, (value, std) in scalars.items():
        if (room[name] * (value if fit.problem.parameters[name].log else 1) < std).any():
            return (
                f"{name!r} is within a standard deviation of a bound, which a Gaussian ignores. "
                "Use sample"
            )
    return None


def _overfitted(
    fit: Fit, scalars: dict[str, tuple[Array, Array]], spectrum: Spectrum
) -> str | None:
    """A doubt, if a fitted noise level lies over a tenth below the peak of its marginal."""
    levels = unknown_levels(fit.problem)
    spent = spent_readings(fit.problem, fit.x, spectrum) if levels else {}
    for level, names in levels.items():
        (value, std), used = scalars[level], sum(spent[name] for name in names)
        # The marginal's potential has the slope -used in log σ, which moves its peak this far.
        if used * (std[0] / value[0]) ** 2 > 0.1:
            return (
                f"the fit spends {used:.0f} readings on matching their noise, so {level!r} and all "
                f"standard deviations are too low. Use sample, or fix {level!r}"
            )
    return None


def _excess(spectrum: Spectrum) -> float:
    return float(np.sqrt(1 + spectrum.remainder) - 1)


def _scalars(problem: Problem, gaussian: Reference) -> dict[str, tuple[Array, Array]]:
    found, values = {}, problem.entries(gaussian.mean)
    for name, parameter in problem.parameters.items():
        if parameter.block.distributed is None:
            vectors = gaussian.vectors[:, problem.space.slices[name]]
            gain = gaussian.values / (1 + gaussian.values) @ np.square(vectors)
            std = np.sqrt(np.maximum(gaussian.measures[name].variance() - gain, 0.0))
            found[name] = values[name], std * values[name] if parameter.log else std
    return found
