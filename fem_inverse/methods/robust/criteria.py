"""What "best" means when the cost J(k, U) of the controls k depends on random conditions U.

The criteria follow V. Trappler, É. Arnaud, L. Debreu and A. Vidard, "Parameter control in the
presence of uncertainties" (2018).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, dataclass_transform

import numpy as np
from scipy.special import ndtr

from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.arguments import check_between
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import Kind, stored
from fem_inverse.spaces import Array

from . import smoothing
from .smoothing import TINY, Smooth

__all__ = [
    "ConditionalValueAtRisk",
    "Criterion",
    "GlobalMinimum",
    "Mean",
    "MeanConditions",
    "MeanVariance",
    "MostLikelyMinimizer",
    "Probability",
    "RelativeRegret",
    "Variance",
    "WorstCase",
]


def expected_improvement(gain: Array, std: Array) -> Array:
    """The mean positive part of a normal variable with the mean `gain`.

    D. R. Jones, M. Schonlau and W. J. Welch, "Efficient global optimization of expensive black-box
    functions", Journal of Global Optimization 13 (1998), 455-492.
    """
    z = gain / np.maximum(std, TINY)  # Beyond |z| = 40 the density is zero, and z² may overflow.
    return gain * ndtr(z) + std * np.exp(-(np.minimum(np.abs(z), 40) ** 2) / 2) / np.sqrt(2 * np.pi)


class Criterion:
    """A statistic of costs, whose last axis runs over equally likely scenarios.

    Attributes:
        over: Which scenarios count: the "distribution", the whole "box", or the "mean" one.
        extreme: For a criterion over the box, 1 if it takes the greatest cost and -1 if the least.
        relative: Whether each cost is first divided by the least that its scenario allows.
        needs_zero: Whether a constant that is added to all costs would change the best controls.
        modal: Whether the controls are the mode of the scenarios' own minimisers, and so do not
            minimise a statistic at all.
        stages: How many ever sharper `smooth` versions are minimised in turn.
        weights: If the criterion is a weighted sum of the mean and the variance, their weights.
    """

    over: ClassVar[str] = "distribution"
    extreme: ClassVar[int] = 0
    relative: ClassVar[bool] = False
    needs_zero: ClassVar[bool] = False
    modal: ClassVar[bool] = False
    stages: ClassVar[int] = 1
    weights: Any = None

    def value(self, costs: Array) -> Array:
        """The statistic as it is reported."""
        return costs.mean(axis=-1)

    def loss(self, costs: Array) -> Array:
        """What is minimised, if that is not the value."""
        return self.value(costs)

    def smooth(self, costs: Array, stage: int) -> Callable[[Array], Smooth]:
        """The loss with two derivatives, its kinks rounded off over a width that suits `costs`."""
        return partial(smoothing.moments, of_mean=1.0, of_variance=0.0)

    def worse(self, costs: Array) -> Array:
        """The direction, 1 or -1, in which each cost raises the loss."""
        return np.ones_like(costs)

    def interest(self, costs: Array, std: Array) -> Array:
        """How much a run in each scenario would tell, if its cost is known to `std`."""
        return std

    def doubts(self, costs: Array) -> list[Doubt]:
        """Why the costs of these scenarios cannot decide the criterion, if they cannot."""
        return []


def _beyond_the_sample(level: float, costs: Array) -> list[Doubt]:
    """A quantile is not known if less than half a scenario lies beyond it."""
    count, enough = len(costs), 10 / (1 - level)
    message = f"{count} scenarios do not reach that level. Give {enough:.0f} or more"
    return [Doubt("few_scenarios", message)] * (count * (1 - level) < 0.5)


@dataclass_transform(frozen_default=True)
def _criterion(kind: Kind) -> Kind:
    """Make a criterion plain data, which compares by value and is stored under its name."""
    dataclass(frozen=True)(kind)
    return stored(kind.__name__)(kind)


@_criterion
class GlobalMinimum(Criterion):
    """`min over u of J(k, u)`: the conditions are fitted too. Not robust."""

    over, extreme = "box", -1

    def value(self, costs: Array) -> Array:
        return costs.min(axis=-1)

    def interest(self, costs: Array, std: Array) -> Array:
        return expected_improvement(costs.min() - costs, std)


@_criterion
class MeanConditions(Criterion):
    """`J(k, E U)`: the classical fit. Not robust."""

    over = "mean"


@_criterion
class WorstCase(Criterion):
    """`max over u of J(k, u)`. An unbounded distribution is cut off where 0.1% lies beyond."""

    over, extreme, stages = "box", 1, smoothing.STAGES

    def value(self, costs: Array) -> Array:
        return costs.max(axis=-1)

    def smooth(self, costs: Array, stage: int) -> Callable[[Array], Smooth]:
        return partial(smoothing.maximum, width=smoothing.kink_width(costs, stage))

    def interest(self, costs: Array, std: Array) -> Array:
        return expected_improvement(costs - costs.max(), std)


class MomentSum(Criterion):
    """A sum of mean and variance, with the `weights` that a subclass gives."""

    def value(self, costs: Array) -> Array:
        moments = zip(self.weights, (costs.mean(axis=-1), costs.var(axis=-1)), strict=True)
        return np.sum([weight * moment for weight, moment in moments if weight], axis=0)

    def smooth(self, costs: Array, stage: int) -> Callable[[Array], Smooth]:
        return partial(smoothing.moments, of_mean=self.weights[0], of_variance=self.weights[1])

    def _slopes(self, costs: Array) -> Array:
        return self.weights[0] + 2 * self.weights[1] * (costs - costs.mean(axis=-1, keepdims=True))

    def worse(self, costs: Array) -> Array:
        return np.sign(self._slopes(costs))

    def interest(self, costs: Array, std: Array) -> Array:
        return std * np.abs(self._slopes(costs))


@_criterion
class Mean(MomentSum):
    """`E J(k, U)`."""

    weights = (1.0, 0.0)


@_criterion
class Variance(MomentSum):
    """`Var J(k, U)`. Penalties do not vary, so nothing regularises a field here."""

    weights = (0.0, 1.0)


@_criterion
class MeanVariance(MomentSum):
    """`E J + weight Var J`: a point of their Pareto front."""

    weight: float

    def __post_init__(self) -> None:
        check_between("weight", self.weight, 0, np.inf)

    @property
    def weights(self) -> tuple[float, float]:
        return 1.0, self.weight


@_criterion
class ConditionalValueAtRisk(Criterion):
    """The mean of the costs above their `level` quantile: for 0.9, of the worst tenth."""

    level: float = 0.9
    stages = smoothing.STAGES

    def __post_init__(self) -> None:
        check_between("level", self.level, 0, 1)

    def value(self, costs: Array) -> Array:
        tail = costs.shape[-1] * (1 - self.level)
        shares = np.clip(tail - np.arange(np.ceil(tail)), 0, 1)
        return -np.sort(-costs, axis=-1)[..., : len(shares)] @ shares / tail

    def smooth(self, costs: Array, stage: int) -> Callable[[Array], Smooth]:
        width = smoothing.kink_width(costs, stage)
        return partial(smoothing.tail_mean, level=self.level, width=width)

    def interest(self, costs: Array, std: Array) -> Array:
        return std * ndtr((costs - np.quantile(costs, self.level)) / np.maximum(std, TINY))

    def doubts(self, costs: Array) -> list[Doubt]:
        return _beyond_the_sample(self.level, costs)


@_criterion
class Probability(Criterion):
    """`P[J(k, U) ≤ threshold]`, which is maximised."""

    threshold: float
    needs_zero, stages = True, smoothing.STAGES

    def __post_init__(self) -> None:
        check_between("threshold", self.threshold, -np.inf, np.inf)

    def value(self, costs: Array) -> Array:
        return (costs <= self.threshold).mean(axis=-1)

    def loss(self, costs: Array) -> Array:
        # A share of scenarios is constant between its steps. To guide a search there, less than one
        # step is added for the distance of the nearest cost above the threshold, or of the largest.
        following = np.where(costs > self.threshold, costs, costs.max(axis=-1, keepdims=True))
        gap = following.min(axis=-1) - self.threshold
        tie = gap / (np.abs(gap) + abs(self.threshold) + TINY)
        return tie / costs.shape[-1] - self.value(costs)

    def smooth(self, costs: Array, stage: int) -> Callable[[Array], Smooth]:
        width = smoothing.step_width(costs, self.threshold, stage)
        return partial(smoothing.exceedance, threshold=self.threshold, width=width)

    def interest(self, costs: Array, std: Array) -> Array:
        """High where it is in doubt on which side of the threshold a cost lies."""
        return std**3 / (std**2 + (costs - self.threshold) ** 2 + TINY)

    def doubts(self, costs: Array) -> list[Doubt]:
        unmet = Doubt("threshold", "no scenario meets the threshold. Raise it")
        return [] if self.value(costs) else [unmet]


@_criterion
class RelativeRegret(Criterion):
    """How `J(k, U)` compares with `J*(U)`, the least cost in each scenario, which must be positive.

    Args:
        alpha: Maximise `P[J ≤ alpha J*]`.
        level: Or minimise this quantile of `J/J*`: the least alpha that holds so often.
    """

    alpha: Any = None
    level: Any = None
    relative, needs_zero, stages = True, True, smoothing.STAGES

    def __post_init__(self) -> None:
        if (self.alpha is None) == (self.level is None):
            raise ValueError("Give RelativeRegret either alpha= or level=.")
        if self.level is None:
            check_between("alpha", self.alpha, 1, np.inf)
        else:
            check_between("level", self.level, 0, 1)

    def __repr__(self) -> str:
        given = f"alpha={self.alpha}" if self.level is None else f"level={self.level}"
        return f"RelativeRegret({given})"

    def value(self, costs: Array) -> Array:
        if self.level is None:
            return Probability(self.alpha).value(costs)
        return np.quantile(costs, self.level, axis=-1, method="hazen")

    def loss(self, costs: Array) -> Array:
        return Probability(self.alpha).loss(costs) if self.level is None else self.value(costs)

    def smooth(self, costs: Array, stage: int) -> Callable[[Array], Smooth]:
        if self.level is None:
            return Probability(self.alpha).smooth(costs, stage)
        width = smoothing.step_width(costs, float(self.value(costs)), stage)
        return partial(smoothing.quantile, level=self.level, width=width)

    def interest(self, costs: Array, std: Array) -> Array:
        return Probability(self.alpha or float(self.value(costs))).interest(costs, std)

    def doubts(self, costs: Array) -> list[Doubt]:
        if self.level is None:
            return Probability(self.alpha).doubts(costs)
        return _beyond_the_sample(self.level, costs)


@_criterion
class MostLikelyMinimizer(Criterion):
    """The mode of the distribution of `argmin J(·, U)`. The value reported is the mean cost."""

    modal = True


def check_criterion(criterion: Any, problem: Problem) -> None:
    """Refuse what is no criterion, or would give other controls in other units of the problem."""
    if not isinstance(criterion, Criterion):
        raise TypeError(f"{criterion!r} is no criterion. Give one such as fi.criteria.Mean().")
    terms = [f"the noise of {name!r}" for name, n in problem.noise.items() if not n.unitless]
    terms += [f"the prior of {name!r}" for name, prior in problem.prior.items() if prior.natural]
    if criterion.needs_zero and terms:
        raise ValueError(
            f"{criterion} would depend on your units, since {terms[0]} adds a constant such as "
            "n log σ to the cost. Give sigma as a number and use Normal priors, or choose a "
            "criterion that ignores constants, such as ConditionalValueAtRisk."
        )


def check_least_costs(least: Array) -> Array:
    """The least cost of each scenario, provided that relative regret can divide by it."""
    if not (least > 0).all():
        raise ValueError(
            f"Relative regret divides by each scenario's least cost, but one is {least.min():g}. "
            "Choose another criterion."
        )
    return least
