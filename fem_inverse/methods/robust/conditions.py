"""The split of a problem's unknowns into controls, which we choose, and conditions, which vary."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import scipy

from fem_inverse.maps import Linear, Map
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import check_names, entry_labels
from fem_inverse.results.result import Result
from fem_inverse.runtime.arguments import check_choice
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Seed, Space

Distributions = Mapping[str, Any]
"""A frozen SciPy distribution for each condition, on its natural scale."""
TAIL = 1e-3
"""The probability that the box of conditions leaves out beyond an unbounded end."""
EXCHANGES = 10
"""How often a worse scenario may be found and added before the worst case counts as unsettled."""


def unit_design(design: str, count: int, dimension: int, seed: Seed) -> Array:
    """Points in the unit cube: a scrambled Sobol sequence, a Latin hypercube, or independent."""
    check_choice("design", design, ("sobol", "lhs", "random"))
    if not isinstance(count, int | np.integer) or count < 2:
        raise ValueError(f"Give a whole number of at least 2 scenarios or runs, not {count!r}.")
    rng = np.random.default_rng(seed)
    if design == "sobol":
        sequence = scipy.stats.qmc.Sobol(dimension, bits=52, rng=rng)
        return sequence.random_base2(int(count - 1).bit_length())[:count]
    if design == "lhs":
        return scipy.stats.qmc.LatinHypercube(dimension, rng=rng).random(count)
    return rng.random((count, dimension))


def extremes(dimension: int, most: int = 8) -> Array:
    """The corners of the unit cube, or the centres of its faces if the corners are too many."""
    if 2**dimension <= most:
        return np.array(list(itertools.product([0.0, 1.0], repeat=dimension)))
    return (1 + np.vstack([np.eye(dimension), -np.eye(dimension)])) / 2


class Conditions:
    """Independent distributions for some scalars of a problem. Collective.

    A scenario is a row with the natural value of every entry of every condition.

    Attributes:
        space, labels: The Space of the scenarios, and the name of each of its entries.
        marginals: The distribution of each entry.
        mean, lower, upper: The mean scenario, and the box in which extremes are sought.
        nominal: The problem at mean conditions. Its unknowns are the controls.
    """

    def __init__(self, problem: Problem, distributions: Distributions) -> None:
        if not isinstance(distributions, Mapping) or not distributions:
            raise TypeError('Give conditions by name, as in {"period": scipy.stats.norm(15, 0.1)}.')
        check_names(distributions, problem.parameters)
        if len(distributions) == len(problem.parameters):
            raise ValueError("Every unknown is a condition, so none is left to calibrate.")
        self.problem, self.distributions = problem, distributions
        self.space = problem.space.part(*distributions)
        self.labels = entry_labels({name: problem.parameters[name] for name in distributions})
        self.marginals = [m for n, d in distributions.items() for m in self._marginals(n, d)]
        self.mean = np.array([marginal.mean() for marginal in self.marginals])
        ends = np.array([marginal.support() for marginal in self.marginals])
        tails = np.array([marginal.ppf([TAIL, 1 - TAIL]) for marginal in self.marginals])
        logs = self.space.join({n: problem.parameters[n].log for n in distributions}) > 0
        unbounded = np.isinf(ends) | (logs[:, None] & (ends == 0))
        self.lower, self.upper = np.where(unbounded, tails, ends).T
        for label, mean, low, log in zip(self.labels, self.mean, ends[:, 0], logs, strict=True):
            if not np.isfinite(mean):
                raise ValueError(f"The distribution of {label} has no mean. Check its parameters.")
            if log and low < 0:
                raise ValueError(
                    f"{label} has log=True, but its distribution reaches below zero. Give one on "
                    "the natural scale, such as scipy.stats.lognorm."
                )
        self.nominal = self.fix(self.mean)

    def _marginals(self, name: str, distribution: Any) -> list[Any]:
        block = self.space.blocks[name]
        if block.distributed is not None:
            raise ValueError(
                f"The condition {name!r} is a field. Reduce it to a few numbers first, with "
                "KarhunenLoeve or active_subspace."
            )
        given = distribution if isinstance(distribution, list | tuple) else [distribution]
        for d in given:
            if not (hasattr(d, "dist") and hasattr(d, "pdf") and np.shape(d.median()) == ()):
                raise TypeError(
                    f"The condition {name!r} needs a frozen, continuous SciPy distribution of one "
                    f"number, such as scipy.stats.uniform(0, 1), or a list of them; not {d!r}."
                )
        if len(given) not in (1, block.size):
            raise ValueError(f"{name!r} has {block.size} entries, but {len(given)} distributions.")
        return list(given) * (block.size // len(given))

    def fix(self, scenario: Array) -> Problem:
        """The problem in one scenario."""
        return self.problem.fix(**self.space.split(scenario))

    def describe(self, scenario: Array) -> str:
        return ", ".join(f"{n} = {v:.6g}" for n, v in zip(self.labels, scenario, strict=True))

    def quantiles(self, shares: Array) -> Array:
        """The scenarios at points of the unit cube."""
        return np.column_stack([m.ppf(s) for m, s in zip(self.marginals, shares.T, strict=True)])

    @staticmethod
    def count(scenarios: Any) -> int:
        """How many scenarios `draw` will give. It is zero for an argument that `draw` refuses."""
        if isinstance(scenarios, Mapping):
            return max((len(np.atleast_1d(values)) for values in scenarios.values()), default=0)
        return int(scenarios) if isinstance(scenarios, int | np.integer) else 0

    def draw(self, scenarios: int | Mapping[str, Any], design: str, seed: Seed) -> Array:
        """So many scenarios, or those whose values are given by name."""
        if not isinstance(scenarios, Mapping):
            return self.quantiles(unit_design(design, scenarios, self.space.size, seed))
        given = {n: np.array(v, dtype=float, ndmin=1) for n, v in scenarios.items()}
        count = self.count(given)
        sizes = {name: count * block.size for name, block in self.space.blocks.items()}
        if count < 2 or sizes != {n: np.isfinite(v).sum() for n, v in given.items()}:
            raise ValueError(
                f"Give the same number, 2 or more, of finite values for {list(sizes)}."
            )
        return self.space.join({n: v.reshape(count, -1) for n, v in given.items()}, count)

    def sample(self, over: str, scenarios: Any, design: str, seed: Seed, corners: int = 8) -> Array:
        """The scenarios for a criterion `over` the "mean", the "box" or the "distribution"."""
        if over == "mean":
            return self.mean[None]
        if over != "box" or isinstance(scenarios, Mapping):
            return self.draw(scenarios, design, seed)
        size = self.space.size  # the box is filled evenly, and its extremes are added
        shares = np.vstack([extremes(size, corners), unit_design(design, scenarios, size, seed)])
        return self.lower + shares * (self.upper - self.lower)

    def join(self, controls: Array, scenario: Array | None = None) -> Array:
        """The whole problem's `x`, by default with mean conditions."""
        space = self.problem.space
        x = self.problem.pack(self.space.split(self.mean if scenario is None else scenario))
        return space.join(space.split(x) | self.nominal.space.split(controls))

    def controls(self, given: Any) -> Array:
        """The controls in a result, in values by name, or in the whole problem's `x`."""
        if isinstance(given, Result):
            parts = given.problem.space.split(given.x)  # type: ignore[attr-defined]
        else:
            parts = self.problem.space.split(self.problem.vector(given))
        check_names(self.nominal.parameters, parts)
        return self.nominal.space.join({name: parts[name] for name in self.nominal.parameters})

    def refined(self, controls: Iterable[Array]) -> "Conditions":
        """The same, with time steps that are accurate at these controls and mean conditions."""
        problem = reduce(Problem.refined, map(self.join, controls), self.problem)
        return self if problem is self.problem else Conditions(problem, self.distributions)

    def surrogate_doubts(self, controls: Array) -> tuple[Doubt, ...]:
        """The doubts of a model that stands in for another, at mean conditions.

        Methods that take no derivatives ask for these alone, as a kink does them no harm.
        """
        return () if self.problem.exact is self.problem else self.nominal.doubts_at(controls)

    def confine(self, cost: Map, sign: float = 1.0) -> Map:
        """`sign` times a cost, as a Map whose bounds keep the conditions in their box."""
        blocks = dict(cost.domain.blocks)
        for name, part in self.space.slices.items():
            ends = np.array([self.lower[part], self.upper[part]])
            low, high = np.log(ends) if self.problem.parameters[name].log else ends
            blocks[name] = replace(blocks[name], lower=low, upper=high, weights=(high - low) ** -2)
        signed = Linear(cost.codomain, cost.codomain, lambda y: sign * y, lambda w: sign * w)
        boxed = Space(cost.domain.comm, blocks)
        return signed @ cost @ Linear(boxed, cost.domain, np.copy, np.copy)
