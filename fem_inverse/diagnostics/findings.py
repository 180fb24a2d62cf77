"""What is wrong with a fit's assumptions, as data and in words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from fem_inverse.problem.noise.counts import CountNoise
from fem_inverse.problem.noise.markov import Markov
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array, Indices

from . import residuals
from .origins import Origins

CHANCE = 0.006
"""The chance that one of the five checks fails on clean data. Together they stay within 3%."""
VISIBLE_ERROR = 3.0
"""An error of the readings with this norm, in units of their noise, can show in the residuals."""
NOTICEABLE = 1.1
"""Intervals that are too narrow by less than this factor still cover the truth 92% of the time.
With very many readings such a flaw can be proved, but is not worth a report."""
MOST_NAMED = 8
"""The print names so many outliers or sensors, the worst first."""


@stored("Finding")
@dataclass(frozen=True)
class Finding:
    """One way in which the residuals contradict the model or its noise.

    Attributes:
        kind: "overdispersion", "outliers", "bias", "correlation" or "spread".
        message: What was seen, in a sentence.
        remedy: What to do about it, with the noise model that would suit.
        factor: About how many times too narrow it makes the intervals.
        culprits: The outliers, or the biased sensors and experiments, in words, the worst first.
        rows: For outliers, the name of each one's measurements and its row in them.
    """

    kind: str
    message: str
    remedy: str
    factor: float = 1.0
    culprits: tuple[str, ...] = field(default=(), repr=False)
    rows: tuple[tuple[str, int], ...] = field(default=(), repr=False)

    def lines(self) -> list[str]:
        named, more = self.culprits[:MOST_NAMED], len(self.culprits) - MOST_NAMED
        details = [*named, *[f"and {more} more"] * (more > 0), self.remedy]
        return [f"{self.kind.capitalize()}: {self.message}", *(f"  {line}" for line in details)]


def too_narrow(findings: Sequence[Finding], shift: Any = None) -> list[str]:
    """The note that every method prints under its intervals, if the findings call for one.

    Args:
        shift: The check of the discretisation, if there was one.
    """
    factors = {finding.kind: finding.factor for finding in findings}
    # Bias and correlation are two views of errors that persist, so only the larger one counts.
    persistence = max(factors.get("bias", 1.0), factors.get("correlation", 1.0))
    variance = factors.get("overdispersion", 1.0) ** 2 + factors.get("outliers", 1.0) ** 2 - 1
    factor = persistence * np.sqrt(variance)
    seen = f"the residuals show {' and '.join(', '.join(factors).rsplit(', ', 1))}"
    if findings and shift and sum(shift.sources.values()) > VISIBLE_ERROR:
        cause = "The discretisation error is large enough to cause that"
        return [
            f"{seen.capitalize()}. {cause}. If it stays on a finer mesh, the intervals are off."
        ]
    if factor >= NOTICEABLE:
        # The factor for errors that persist is that of a mean, which they harm the most.
        about = "up to about" if persistence > 1 else "about"
        return [f"The intervals are too narrow, by {about} {_rounded(factor)} times: {seen}."]
    return [f"The intervals may be off: {seen}."] if findings else []


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def examine(
    problem: Problem, x: Array, predictions: Mapping[str, Array], chi2: float | None = None
) -> tuple[Finding, ...]:
    """Check the residuals at a fit. It needs no solve, and given `chi2` it is not collective.

    Of readings that no rank holds whole, such as those of a `WholeField`, only the size of the
    residuals is checked.

    Args:
        chi2: The sum of all squared residuals.
    """
    if not (noise := problem.noise_at(x)):
        return ()
    whole = [name for name in noise if noise[name].space.replicated]
    shared_out = 0.0
    if len(whole) < len(noise):
        part = lambda names: sum(noise[name].chi2(predictions[name]) for name in names)
        shared_out = (
            part(n for n in noise if n not in whole) if chi2 is None else chi2 - part(whole)
        )
    z = {name: -noise[name].quantile_residuals(predictions[name]) for name in whole}
    sets = [_Examined(problem, name, z[name], predictions[name]) for name in whole]
    squares = {each.name: each.squares for each in sets}
    checks = (
        _overdispersion(problem, x, squares, shared_out),
        _outliers(problem, sets),
        _spread(sets),
        _bias(sets),
        _correlation(sets),
    )
    return tuple(finding for check in checks for finding in check)


def _count(problem: Problem) -> int:
    return sum(noise.count for noise in problem.noise.values())


def _most_spent(problem: Problem) -> float:
    """The share of all degrees of freedom that the fit may have taken from the readings.

    Unknowns that have a prior are taken to use up half of them at most.
    """
    count, fitted = _count(problem), problem.parameters.keys() - set(problem.noise_unknowns)
    held = sum(problem.space.blocks[name].dimension for name in fitted & problem.prior.keys())
    left = max(problem.degrees_of_freedom, 0)
    return 1 - (left - min(held, left / 2)) / count


class _Examined:
    """The residuals of one set of measurements, put through the tests in turn.

    Each test sees what the earlier ones leave, so that one flaw is not reported as several.

    Args:
        z: The quantile residuals, positive where a reading is above its prediction.

    Attributes:
        growth: The ratio of the largest spread to the least, if it grows with the prediction.
        outliers: Their rows.
        squares: The sum of the other squared residuals.
        biases, bias_factor: The score and the words for each biased group, and its design effect.
        products: The sum of the products of successive residuals, less any bias, and its variance.
        raw_products: That sum with the biases left in, and what it is at a correlation of 1.
        pairs, series: The numbers of those products, and of the series that have any.
        level: The size of the residuals in units of a given σ; otherwise 1.
    """

    def __init__(self, problem: Problem, name: str, z: Array, predicted: Array) -> None:
        self.name, self.origins, self.noise = name, Origins(problem, name), problem.noise[name]
        self.z, self.predicted, rows = z, predicted, np.flatnonzero(self.noise.present)
        chance, share = CHANCE * len(rows) / _count(problem), _most_spent(problem)
        spent, is_known, z = share * len(rows), not self.noise.parameters, z[rows]

        # Uneven noise looks like outliers, and a fit that outliers have moved like uneven noise.
        own, least = predicted[rows], 1.0 * is_known
        spreads = (
            residuals.spread_by_size(z, own, least, 0.0, chance) if self.noise.gaussian else None
        )
        if spreads is not None and len(
            worst := residuals.outliers(z / spreads, spent, False, chance)
        ):
            others, drag = np.delete([z, own], worst, axis=1), residuals.drag_of(z[worst], share)
            if residuals.spread_by_size(others[0], others[1], least, drag, chance) is None:
                spreads = None
        self.growth = 1.0 if spreads is None else spreads.max() / spreads.min()
        if spreads is not None:
            z, is_known = z / spreads, False

        worst = residuals.outliers(z, spent, is_known, chance)
        self.outliers, drag = (
            self._without_echoes(rows[worst], rows),
            residuals.drag_of(z[worst], share),
        )
        z, rows = np.delete(z, worst), np.delete(rows, worst)
        self.squares = float(self.z[rows] @ self.z[rows] - drag**2)

        self.biases: list[tuple[float, str]] = []
        self.bias_factor = 1.0
        means = self._find_biases(z, rows, spent, is_known, drag, chance / 2)

        self._multiply_successive(z, rows, means, drag)
        self.level = float(np.sqrt(np.mean(z**2) / (1 - share))) if is_known and share < 1 else 1.0

    def _without_echoes(self, outliers: Indices, rows: Indices) -> Indices:
        """The outliers, less those that only return to the model after another.

        Noise that is correlated in time judges a reading by the one before, so a single mistake
        gives two large innovations. The second reading is no further off than ordinary ones.
        """
        if not (len(outliers) and isinstance(self.noise, Markov)) or self.origins.times is None:
            return outliers
        first, second = residuals.successive(self.origins.series[rows], self.origins.times[rows])
        follows = np.isin(outliers, rows[second][np.isin(rows[first], outliers)])
        misses = np.abs(self.noise.values - self.predicted) / self.noise.known.get("sigma", 1.0)
        is_ordinary = misses[outliers] <= misses[np.setdiff1d(rows, outliers)].max()
        return outliers[~(follows & is_ordinary)]

    def _multiply_successive(self, z: Array, rows: Indices, means: Any, drag: float) -> None:
        self.products, self.raw_products, self.pairs, self.series = np.zeros(2), np.zeros(2), 0, 0
        if self.origins.times is not None:
            series = self.origins.series[rows]
            first, second = residuals.successive(series, self.origins.times[rows])
            centred = z - means
            products = centred[first] * centred[second]
            # In units of its own scatter, a set whose σ is far off does not outweigh the others.
            scale = np.mean(z**2) or 1.0
            self.products = (
                np.array([products.sum() - drag**2, products @ products / scale]) / scale
            )
            squares = (z[first] @ z[first] + z[second] @ z[second]) / 2
            self.raw_products = np.array([z[first] @ z[second], squares]) / scale
            self.pairs, self.series = len(first), len(np.unique(series[first]))

    def _find_biases(
        self, z: Array, rows: Indices, spent: float, is_known: bool, drag: float, chance: float
    ) -> Array | float:
        """Note the biased experiments and sensors, and give the mean of each reading's sensor."""
        origins, test = self.origins, (spent, 1.0 * is_known, drag, chance)
        sensors = residuals.group_means(z, origins.sensors[rows], *test)
        experiments = residuals.group_means(z, origins.experiments[rows], *test)
        belongs = np.searchsorted(
            origins.experiments[rows][experiments.first], origins.experiments[rows][sensors.first]
        )
        # An experiment is to blame if most of its sensors are off, and it has more than one.
        follow = sensors.means / np.where(experiments.biased, experiments.means, np.inf)[belongs]
        blamed = np.bincount(belongs, follow > 0.5) > np.maximum(np.bincount(belongs) / 2, 1)
        for groups, biased, describe in (
            (experiments, blamed, origins.describe_experiment),
            (sensors, sensors.biased & ~blamed[belongs], origins.describe_sensor),
        ):
            for i in np.flatnonzero(biased):
                side = "above" if groups.means[i] > 0 else "below"
                words = f"its {groups.counts[i]} readings lie {abs(groups.means[i]):.2g} σ {side}"
                words = f"{describe(rows[groups.first[i]])}: {words} the model on average"
                self.biases.append((groups.scores[i], words))
        if not self.biases:
            return 0.0
        groups = experiments if blamed.any() else sensors
        # If each group has an offset of its own, its readings count for fewer: the design effect.
        # An offset of all readings alike is one that the unknowns could not take up.
        if len(groups.means) > 1 or origins.has_others:
            effect = np.sum((groups.counts * groups.means) ** 2) / (z @ z)
            self.bias_factor = float(np.sqrt(np.maximum(effect, 1.0)))
        if not sensors.biased.any():
            return 0.0
        return sensors.means[np.unique(origins.sensors[rows], return_inverse=True)[1]]


def _overdispersion(
    problem: Problem, x: Array, squares: Mapping[str, float], shared_out: float
) -> Iterator[Finding]:
    """The χ² test, of all readings together and failing that of each set on its own.

    Args:
        squares: The sum of the squared residuals of each set that every rank holds whole, but for
            its outliers.
        shared_out: That of the other sets together.
    """
    space, noise = problem.space, problem.noise
    free = space.split((x > space.lower) & (x < space.upper))
    unheld = problem.parameters.keys() - problem.prior.keys() - set(problem.noise_unknowns)
    spent = sum(free[name].sum() for name in unheld if space.blocks[name].distributed is None)
    # An estimated level makes χ² the number of readings, whatever the fit has spent.
    is_estimated = any(each.parameters for each in noise.values())
    freedom = _count(problem) if is_estimated else max(_count(problem) - spent, 1)
    tests = {"": (sum(squares.values()) + shared_out, freedom, CHANCE * 0.8)}
    if len(noise) > 1:
        by_size = sorted(squares, key=lambda name: -squares[name] / noise[name].count)
        tests |= {n: (squares[n], noise[n].count, CHANCE * 0.2 / len(noise)) for n in by_size}
    for name, (chi2, freedom, chance) in tests.items():
        if chi2 > NOTICEABLE**2 * freedom and special.chdtrc(freedom, chi2) < chance:
            factor, which = float(np.sqrt(chi2 / freedom)), f" of {name!r}" if name else ""
            message = (
                f"the model misses the data{which} by {_rounded(factor)} times what their noise "
                "explains."
            )
            concerned = [noise[name]] if name else list(noise.values())
            remedy = "estimate the noise level, as with sigma=Scalar(0.1, log=True)"
            if any(isinstance(each, CountNoise) for each in concerned):
                remedy = "take noise.NegativeBinomial(size=Scalar(10, log=True))"
            yield Finding(
                "overdispersion",
                message,
                f"If the model is right and its mesh fine enough, {remedy}.",
                factor,
            )
            return


def _outliers(problem: Problem, sets: Sequence[_Examined]) -> Iterator[Finding]:
    found = [(abs(each.z[row]), each, int(row)) for each in sets for row in each.outliers]
    if not found:
        return
    found.sort(key=lambda outlier: -outlier[0])
    culprits = tuple(
        f"{each.origins.describe(row)}: {each.noise.values[row]:.6g}, where the model has "
        f"{each.predicted[row]:.6g} ({size:.3g} σ)"
        for size, each, row in found
    )
    some = "1 reading lies" if len(found) == 1 else f"{len(found)} readings lie"
    remedy = "Check them for mistakes."
    if any(each.noise.gaussian for _, each, _ in found):
        remedy += " Under noise.StudentT they would hardly move the fit."
    # An estimated σ has grown with the outliers, and so has widened the intervals already.
    excess = sum(z**2 for z, each, _ in found if not each.noise.parameters)
    factor = float(np.sqrt(1 + excess / _count(problem)))
    rows = tuple((each.name, row) for _, each, row in found)
    message = f"{some} far beyond the scatter of the others."
    yield Finding("outliers", message, remedy, factor, culprits, rows)


def _spread(sets: Sequence[_Examined]) -> Iterator[Finding]:
    if (growth := max((each.growth for each in sets), default=1.0)) > 1:
        message = f"the residuals grow with the prediction, by {_rounded(growth)} times."
        yield Finding("spread", message, "Take noise.Relative, noise.Power or noise.LogNormal.")


def _bias(sets: Sequence[_Examined]) -> Iterator[Finding]:
    found = sorted((bias for each in sets for bias in each.biases), reverse=True)
    counts = [each.noise.count for each in sets]
    if found:
        factor = float(np.sqrt(np.average([each.bias_factor**2 for each in sets], weights=counts)))
        message = "some readings lie to one side of the model."
        remedy = "Check their calibration and their place, or give the model an offset for them."
        yield Finding("bias", message, remedy, factor, tuple(words for _, words in found))


def _correlation(sets: Sequence[_Examined]) -> Iterator[Finding]:
    """The test of positive correlation between the successive residuals of each sensor.

    The sum of their products is compared with its own scatter, which holds for uneven noise too.
    """
    total, variance = sum((each.products for each in sets), np.zeros(2))
    if not total > -special.ndtri(CHANCE) * np.sqrt(variance):
        return
    products, squares = np.sum([each.raw_products for each in sets], axis=0)
    length = 1 + sum(each.pairs for each in sets) / sum(each.series for each in sets)
    factor = residuals.mean_inflation(products / squares, length)
    # Residuals far below a given σ, as those of exact readings, leave the intervals wide enough.
    level = min(max(each.level for each in sets if each.pairs), 1.0)
    if factor * level >= NOTICEABLE:
        message = f"successive residuals of a sensor have the correlation {products / squares:.2f}."
        remedy = "The model misses something that changes slowly."
        if all(each.noise.gaussian and each.noise.independent for each in sets):
            remedy = "If the model is right, take noise.AR1, or noise.Exponential for uneven times."
        yield Finding("correlation", message, remedy, factor * level)
