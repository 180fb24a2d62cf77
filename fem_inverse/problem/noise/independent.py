"""Noise that is independent from reading to reading, given by the density of one reading."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from fem_inverse.problem.identity import entrywise
from fem_inverse.spaces import Array, allsum

from .noise import LocalCost, Noise


class IndependentNoise(Noise):
    """A base for noise models that are written entry by entry, in plain NumPy.

    The four methods get the measured values `y`, the predictions `mu` and the noise's arguments by
    name, as arrays that broadcast against each other. Missing readings are left out beforehand.
    Derivatives are with respect to `mu`, and then to the arguments in the order in which they were
    given to `__init__`. Those at the end that are never estimated may be left out.
    """

    independent = True

    @abstractmethod
    def cost(self, y: Array, mu: Array, **arguments: Array) -> Array:
        """The negative log density of each reading, up to a constant."""

    @abstractmethod
    def derivatives(self, y: Array, mu: Array, **arguments: Array) -> tuple[Any, Any]:
        """The gradient of `cost` as a list, and its Hessian as a list of lists."""

    @abstractmethod
    def information(self, mu: Array, **arguments: Array) -> Any:
        """The Fisher information, which is the expected Hessian, as a list of lists."""

    @abstractmethod
    def quantile(self, q: Array, mu: Array, **arguments: Array) -> Array:
        """The reading that is not exceeded with probability `q`."""

    def _kept(self, predicted: Array, arguments: dict[str, Array]) -> tuple[Array, Array, dict]:
        """The values, predictions and arguments of the readings that are present."""
        keep = lambda a: a[..., self.present] if a.shape[-1] == len(self.present) else a
        return keep(self.values), keep(predicted), {k: keep(a) for k, a in arguments.items()}

    def _spread(self, kept: Any) -> Array:
        """Numbers for the readings that are present, with zeros for the others."""
        entries = np.zeros(self.space.size)
        entries[self.present] = kept
        return entries

    def _total(self, local: Array) -> Array:
        return local if self.space.replicated else allsum(self.space.comm, local)

    def costs(self, predicted: Array, **arguments: Array) -> Array:
        y, mu, own = self._kept(predicted, arguments)
        terms = self.cost(y, mu, **own)
        return self._total(terms.sum(axis=-1))

    def expand(self, predicted: Array, **arguments: Array) -> LocalCost:
        y, mu, own = self._kept(predicted, arguments)
        first, second = self.derivatives(y, mu, **own)
        variables = [0, *(1 + self.arguments.index(a) for a in self.unknown_names)]
        if variables[-1] >= len(first):
            raise ValueError(
                f"{type(self).__name__} gives no derivatives in {self.arguments[variables[-1] - 1]}"
                ", so that cannot be estimated. Give it a value."
            )
        tables = {
            exact: [[self._spread(table[i][j]) for j in variables] for i in variables]
            for exact, table in ((True, second), (False, self.information(mu, **own)))
        }

        def collect(rows: list[Any]) -> list[Array]:
            """All readings share an argument, so their derivatives in it add up."""
            return [rows[0], *(self._total(r.sum(axis=-1, keepdims=True)) for r in rows[1:])]

        def hessian(directions: Sequence[Array], exact: bool) -> list[Array]:
            return collect([sum(map(np.multiply, row, directions)) for row in tables[exact]])

        gradient = collect([self._spread(first[i]) for i in variables])
        return LocalCost(float(self.costs(predicted, **arguments)), gradient, hessian)

    def precisions(self, predicted: Array) -> Array:
        _, mu, own = self._kept(predicted, self.known)
        return self._spread(self.information(mu, **own)[0][0])

    def residuals(self, predicted: Array) -> Array:
        """The score in units of its standard deviation: Pearson's residual for counts."""
        y, mu, own = self._kept(predicted, self.known)
        score, information = self.derivatives(y, mu, **own)[0][0], self.information(mu, **own)[0][0]
        return self._spread(score / np.sqrt(information))

    def draw(self, predicted: Array, normal: Array) -> Array:
        return self.quantile(ndtr(normal), predicted, **self.known)

    def identity(self) -> Any:
        """The class may have been edited, so its cost at some fixed predictions counts too."""
        known = self.known | {a: self.parameters[n].initial for a, n in self.unknown_names.items()}
        with np.errstate(all="ignore"):
            costs = self.costs(np.outer([0.5, 1.01, 2.0], self.values), **known)
        return [*super().identity(), entrywise(costs)]
