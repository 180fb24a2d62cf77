"""Intervals for what has not been measured: its true value, and a new reading of it."""

from collections.abc import Mapping
from functools import reduce, singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from fem_inverse.diagnostics.findings import too_narrow
from fem_inverse.errors import SolveError
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.accuracy import Accuracy
from fem_inverse.problem.angles import in_one_turn
from fem_inverse.problem.measurements import Measurements
from fem_inverse.problem.model import Model
from fem_inverse.problem.noise.censored import Censored
from fem_inverse.problem.noise.gaussian import GaussianNoise
from fem_inverse.problem.noise.markov import Markov
from fem_inverse.problem.noise.noise import Noise
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame, digits, ends_in_words
from fem_inverse.results.run import Run
from fem_inverse.runtime.arguments import check_between, check_choice, check_positive
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Space

from .bayes.laplace import Laplace
from .bayes.posterior import Posterior
from .bayes.summaries import Prediction, shortened
from .discretization.widening import widened
from .profiles.ellipsoid import ellipsoid
from .profiles.profile import profile
from .profiles.quantities import quantities
from .profiles.thresholds import pivots

NOISE_DRAWS = 32
"""Each state of the chains is given so many stratified draws of the noise. Their error in the ends
of an interval is then far below that of the states."""
MOST_DRAWN = 2**24
"""Fewer are drawn where all together would be more numbers than this, which take 128 MB."""
ANGLES = 33
"""So many points of a quarter circle give an end of a new reading to 0.03% of its distance."""


@record("Forecast")
class Forecast(Result):
    """The result of `forecast`. Only `plot` is collective.

    Attributes:
        estimate: The readings at the fit or, from chains, their posterior mean.
        true_value: The lower and the upper ends of the intervals of the readings without noise.
        new_reading: The same with noise, or None if none was given.
        method: What the intervals come from.
        notes: Why they may mislead.
    """

    problem: Problem
    estimate: Array
    true_value: Array
    new_reading: Array | None
    level: float
    method: str
    notes: list[str]
    _curves: plot.Curves | None

    def lines(self) -> list[str]:
        ends = lambda pair, i: ends_in_words(*pair[:, i])
        rows = []
        for i, estimate in enumerate(self.estimate):
            count = digits(estimate, np.ptp(self.true_value[:, i]))
            rows.append(f"{estimate:<11.{count}g}  true value {ends(self.true_value, i)}")
            if self.new_reading is not None:
                rows[-1] += f"  new reading {ends(self.new_reading, i)}"
        return [f"{100 * self.level:g}% forecast by {self.method}", *shortened(rows), *self.notes]

    def to_frame(self) -> Any:
        """A row for each reading, with its estimate and the ends of its intervals."""
        columns = {"estimate": self.estimate, "low": self.true_value[0], "high": self.true_value[1]}
        if self.new_reading is not None:
            columns |= {"reading low": self.new_reading[0], "reading high": self.new_reading[1]}
        return data_frame(columns).rename_axis("reading")

    def panels(self) -> list[plot.Panel]:
        """The estimates within their intervals, against time, a coordinate or their number."""
        numbers = np.arange(len(self.estimate))
        curves = self._curves or plot.Curves(
            numbers.astype(float), "reading", "linear", {"": numbers}
        )
        bands = {"new reading": (self.new_reading, 0.15), "true value": (self.true_value, 0.4)}

        def panel(axes: Any) -> None:
            for number, (name, rows) in enumerate(curves.rows.items()):
                along, colour = curves.along[rows], f"C{number}"
                is_curve = self._curves is not None and np.ptp(along) > 0
                draw = axes.fill_between if is_curve else axes.vlines
                for label, (ends, alpha) in bands.items():
                    style = {"color": colour, "alpha": alpha, "linewidth": 0 if is_curve else 6}
                    if ends is not None:
                        draw(along, *ends[:, rows], label=None if number else label, **style)
                label = name if len(curves.rows) > 1 else ""
                axes.plot(
                    along, self.estimate[rows], "-" if is_curve else "_", c=colour, label=label
                )
            axes.legend(fontsize="small")
            title = f"forecast, with {100 * self.level:g}% intervals"
            axes.set(title=title, xlabel=curves.label, xscale=curves.scale)

        return [panel]


class Question(NamedTuple):
    """The arguments of `forecast`, once they are checked.

    Attributes:
        noise: That of a new reading, attached to the readings, or None.
    """

    where: Observation
    model: str | Model | None
    noise: Noise | None
    level: float
    method: str
    samples: int


class Answer(NamedTuple):
    """What each method adds to a `Forecast`."""

    estimate: Array
    true_value: Array
    new_reading: Array | None
    method: str
    notes: list[str]
    doubts: tuple[Doubt, ...]


def forecast(
    source: Fit | Laplace | Posterior,
    where: Observation,
    model: Model | str | None = None,
    *,
    noise: Noise | float | str | bool | None = None,
    level: float = 0.95,
    method: str = "profile",
    samples: int = 1000,
) -> Forecast:
    """Intervals for readings that were not taken, also of a model that has none. Collective.

    Args:
        source: A fit, or the result of `laplace` or of `sample`.
        where: What would be read.
        model: Another model, whose unknowns are among the problem's; or the name of one of its
            experiments. By default it is the problem's only model.
        noise: For the interval of a new reading too: True for the noise of the problem's readings,
            or the name of one set of them; a standard deviation; or a `Noise`, whose unknowns are
            among the problem's.
        method: For a fit, "profile" or "ellipsoid".
        samples: For chains, the most states at which the model is solved.
    """
    if not isinstance(source, Fit | Laplace | Posterior):
        raise TypeError(
            f"forecast takes a fit, or the result of laplace or sample, not {type(source).__name__}"
            '. For profiles or an ellipsoid give the fit, with method="profile" or "ellipsoid".'
        )
    if not isinstance(where, Observation):
        raise TypeError(f"Give what is read as an observation, such as Points, not {where!r}.")
    check_between("level", level, 0, 1)
    check_choice("method", method, ("profile", "ellipsoid"))
    check_positive(samples=samples)
    problem = source.problem
    space = problem.observe(where, model).codomain
    if not space.replicated:
        raise ValueError("A whole field has no forecast. Choose Points, Patches or a Functional.")
    if isinstance(model, Model):  # Its time steps must suit the estimates, and not its own start.
        entries = problem.entries(source.samples[0] if isinstance(source, Posterior) else source.x)
        values = {name: entries[name] for name in model.parameters}
        model = model.for_accuracy(Accuracy({"readings": where}, values))
    question = Question(where, model, _noise(problem, noise, space, where), level, method, samples)
    with Run("forecast", problem) as run:
        estimate, true_value, new_reading, used, notes, doubts = _answer(source, question)
        curves = plot.curves(Measurements(where, estimate), space.size)
        found = (estimate, true_value, new_reading, level, used, notes, curves)
        return run.finish(Forecast(problem, *found, doubts=doubts))


def _noise(problem: Problem, given: Any, space: Space, where: Observation) -> Noise | None:
    """The noise of one new reading, attached as `simulate` does it."""
    if given is None or given is False:
        return None
    if given is True or isinstance(given, str):
        given = shared_noise(problem, list(problem.noise) if given is True else [given])
    noise = _marginal(given if isinstance(given, Noise) else GaussianNoise(given))
    for name in sorted(noise.parameters.keys() - problem.parameters.keys()):
        raise ValueError(f"The problem has not estimated the noise's {name!r}. Give it a value.")
    if any(not (known >= 0).all() for known in noise.known.values() if noise.gaussian):
        raise ValueError("The standard deviation of a new reading cannot be negative or NaN.")
    return noise.on(space, np.full(space.size, np.nan), where)


def _marginal(noise: Noise) -> Noise:
    """The noise of each reading on its own."""
    if isinstance(noise, Markov):
        level = noise.level
        return GaussianNoise({level: noise.parameters[level]} if level else noise.known["sigma"])
    if not noise.independent:
        raise ValueError(
            f"{type(noise).__name__} noise describes certain readings together. Give the noise of "
            "each new one, as in noise=0.01."
        )
    return noise


def shared_noise(problem: Problem, names: list[str]) -> Noise:
    """The noise that all readings of these sets of measurements share."""
    kinds, shared = set(), None
    for name in names:
        check_choice("set of measurements", name, problem.noise)
        noise = _marginal(problem.noise[name])
        for argument, known in noise.known.items():
            if known.size > 1 and np.ptp(known[problem.noise[name].present]) > 0:
                raise ValueError(
                    f"Each reading of {name!r} has its own {argument}. Give that of the new ones, "
                    "as in noise=0.01."
                )
        shared = noise.subset(np.flatnonzero(problem.noise[name].present)[:1])
        kinds.add((type(shared), str(shared.known), str(shared.unknown_names)))
    if shared is None or len(kinds) > 1:
        raise ValueError(f"There is no one noise of all readings. Give noise= one of {names}.")
    return shared


@singledispatch
def _answer(source: Result, question: Question) -> Answer:
    """The intervals, by the method that is registered for the kind of source."""
    raise NotImplementedError


@_answer.register
def _from_fit(fit: Fit, question: Question) -> Answer:
    where, model, noise, level, method, _ = question
    problem, by_profile = fit.problem, method == "profile"
    found: Any = (profile if by_profile else ellipsoid)(
        fit, problem.observe(where, model), level=level
    )
    estimate, *ends = found.to_frame()[["estimate", "low", "high"]].to_numpy().T
    reach = ndtri((1 + level) / 2)
    # An estimated σ is too small and is uncertain, which Student's quantile allows for.
    if noise is not None and noise.level:
        (pivot,) = pivots(fit.node(fit.program(1e-7)), problem, quantities(problem, noise.level))
        reach = np.sqrt(pivot.quantile(level) * pivot.inflation)
    reading = _with_noise(estimate, np.array(ends), noise, problem.entries(fit.x), reach)
    used = "profile likelihood" if by_profile else "the ellipsoid"
    return Answer(estimate, np.array(ends), reading, used, found.notes, found.doubts)


@_answer.register
def _from_laplace(gaussian: Laplace, question: Question) -> Answer:
    where, model, noise, level, *_ = question
    found, entries = gaussian.predict(where, model), gaussian.problem.entries(gaussian.x)
    ends = found.interval(level)
    reading = _with_noise(found.mean, ends, noise, entries, ndtri((1 + level) / 2))
    notes = [*too_narrow(gaussian.findings, gaussian.shift), *found.notes]
    return Answer(found.mean, ends, reading, "the Laplace approximation", notes, found.doubts)


@_answer.register
def _from_chains(chains: Posterior, question: Question) -> Answer:
    where, model, noise, level, _, most = question
    problem, states = chains.problem, chains.states(most)
    readings = problem.exact.observe(where, model)
    rows = in_one_turn(readings.values(states), readings.angles)
    if failed := int(np.isnan(rows).any(axis=1).sum()):
        raise SolveError(
            f"The model has no solution at {failed} of {len(rows)} states of the chains. Make it "
            "solvable there, or exclude that region by bounds or a prior."
        )
    found = Prediction.of(chains, readings, rows.mean(axis=0), rows.std(axis=0), len(rows))
    tails = [(1 - level) / 2, (1 + level) / 2]
    interval = lambda draws: widened(np.quantile(draws, tails, 0), found.shift, found.slack)
    reading = None
    if noise is not None:
        count = int(np.clip(MOST_DRAWN // rows.size, 1, NOISE_DRAWS))
        # Each state has one draw in each of `count` equally likely strata, at a place of its own.
        places = (np.random.default_rng(0).permutation(len(rows)) + 0.5) / len(rows)
        normals = ndtri((np.arange(count) + places[:, None]) / count)[..., None] + 0 * rows[0]
        each = zip(map(problem.entries, states), rows, normals, strict=True)
        reading = interval(np.vstack([noise.fix(own).draw(row, z) for own, row, z in each]))
    used = f"{len(rows)} states of the chains"
    notes = [*too_narrow(chains.findings, chains.shift), *found.notes]
    return Answer(found.mean, interval(rows), reading, used, notes, found.doubts)


def _with_noise(
    estimate: Array, ends: Array, noise: Noise | None, entries: Mapping[str, Array], reach: float
) -> Array | None:
    """The interval of a new reading, from that of the true value and the noise.

    The true value and the noise are each taken as a function of a standard normal number. Each end
    is the furthest reading for which those two numbers lie on a circle, as in the first-order
    reliability method: Hasofer and Lind, Exact and invariant second-moment code format, J. Eng.
    Mech. Div. 100, 1974. So the ends are readings that the noise can give. They are exact for a
    linear model with Gaussian noise, and for a log-linear one with log-normal noise.

    Args:
        reach: The normal quantile at which the noise is taken if the true value is certain.
    """
    if noise is None:
        return None
    sides, noise = np.array([[-1.0], [1.0]]), noise.fix(entries)
    uncensored = noise.noise if isinstance(noise, Censored) else noise
    is_never_negative = uncensored.impossible(-np.ones_like(estimate))[0]
    least = np.where(is_never_negative, np.finfo(float).tiny, -np.inf)
    ends = np.maximum(ends, least)
    closed = np.where(np.isfinite(ends), ends, estimate)

    def reading(angle: Any) -> Array:
        true = np.maximum(_towards(closed, estimate, np.cos(angle)), least)
        return noise.draw(true, sides * reach * np.sin(angle) + 0 * true)

    # For a linear model with Gaussian noise, the furthest reading is at this angle.
    linear = np.arctan2(np.abs(reading(np.pi / 2) - estimate), np.abs(closed - estimate))
    angles = [linear, *np.linspace(0, np.pi / 2, ANGLES)]
    furthest = sides * reduce(np.maximum, (sides * reading(angle) for angle in angles))
    # A reading at a detection limit stands for all below, so an open end does not pass the limit.
    lowest = np.maximum(ends, noise.known["limit"]) if isinstance(noise, Censored) else ends
    return np.where(np.isfinite(ends), furthest, lowest)


def _towards(ends: Array, estimate: Array, share: Array) -> Array:
    """The true values at a share of the normal quantile that gives `ends`.

    They follow the shifted log-normal distribution that has these ends and this median.
    """
    distances = ends - estimate
    with np.errstate(all="ignore"):
        skew = np.log(-distances / distances[::-1])
        way = np.expm1(share * skew) / np.expm1(skew)
    return estimate + distances * np.where(np.isfinite(skew) & np.isfinite(way), way, share)
