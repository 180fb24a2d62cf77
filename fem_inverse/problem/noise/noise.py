"""The contract of a noise model, and the likelihood that is built from several of them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.errors import collectively
from fem_inverse.maps import Explicit, Linear, Linearization, Map, loss_at, real_line
from fem_inverse.problem.identity import digest
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.unknowns import Scalar
from fem_inverse.runtime.arguments import real_array
from fem_inverse.spaces import Array, Mask, Space, allsum

Argument: TypeAlias = ArrayLike | Scalar | Mapping[str, Scalar]
"""A parameter of a noise: a number, one for each reading, or unknown."""

LOG_ROOT_TWO_PI = float(np.log(2 * np.pi) / 2)


class LocalCost(NamedTuple):
    """A cost with its first and second derivatives at one point.

    Its variables are the predicted readings, followed by the noise's unknown arguments.

    Attributes:
        gradient: One array for each variable.
        hessian: `hessian(directions, exact)` takes a block of rows for each variable, and gives
            the Hessian's action likewise. If `exact` is false, it gives that of the Fisher
            information, which is never negative.
    """

    value: float
    gradient: Sequence[Any]
    hessian: Callable[[Sequence[Array], bool], Sequence[Array]]


class Noise(ABC):
    """How measured values scatter around the predicted ones. Immutable; methods are collective.

    Most noise is independent from reading to reading, and subclasses `IndependentNoise`. A Problem
    attaches each noise to its block of readings with `on`, and keeps the results in
    `problem.noise`. The methods from `residuals` on need known arguments, as `problem.noise_at(x)`
    gives them.

    Args:
        **arguments: The noise's own parameters. Each is a number, one number for each reading, or
            unknown: a `Scalar`, which takes the argument's name, or `{name: Scalar}`.

    Attributes:
        known: The arguments that have values, as arrays.
        unknown_names: For each other argument, the name of its unknown in the Problem.
        parameters: Those unknowns, by that name.
        gaussian: Whether the noise is Gaussian, with a covariance that the prediction does not
            change. The cost is then `chi2 / 2` plus terms that are free of the prediction.
        independent: Whether the readings are independent, so that `precisions` is the whole Fisher
            information.
        normalized: Whether the cost has all its constants, so that it gives `log_likelihood`.
        unitless: Whether the cost is the same in any units of the readings. It is not if it has a
            term such as `n log σ`, and then only its differences have a meaning.
        smooth: False if the cost has kinks. Its Hessian then says nothing of how well the unknowns
            are determined, and intervals take the Fisher information instead.
        scale_argument: The argument, if any, to which every deviation is proportional, as to σ.
        space: The Space of the block of readings. This and what follows are set by `on`.
        values: The measured values, with zero in the place of a missing one.
        present: Which readings have a value.
        count: How many readings have a value, on all ranks together.
        missing: How many have none, with those that were skipped when they were read.
    """

    gaussian = False
    independent = False
    normalized = False
    unitless = False
    smooth = True
    scale_argument: str | None = None

    def __init__(self, **arguments: Any) -> None:
        self.arguments = list(arguments)
        self.known: dict[str, Array] = {}
        self.unknown_names: dict[str, str] = {}
        self.parameters: dict[str, Scalar] = {}
        for argument, given in arguments.items():
            given = {argument: given} if isinstance(given, Scalar) else given
            if not isinstance(given, Mapping):
                self.known[argument] = real_array(given, argument).ravel()
            elif [isinstance(s, Scalar) and not s.shape for s in given.values()] == [True]:
                (self.unknown_names[argument],) = given
                self.parameters |= given
            else:
                raise ValueError(f"An unknown {argument} must be one Scalar, or {{name: Scalar}}.")

    def require(self, what: str, holds: Callable[[Array], Any], *arguments: str) -> None:
        """Refuse arguments whose values, or starting values, are not `what` they must be."""
        for argument in arguments:
            name = self.unknown_names.get(argument)
            values = self.parameters[name].initial if name else self.known[argument]
            for value in values[~holds(values) & ~np.isnan(values)][:1]:
                raise ValueError(
                    f"{argument} of {type(self).__name__} noise must be {what}, not {value:g}."
                )

    def require_positive(self, *arguments: str) -> None:
        self.require("positive and finite", lambda a: (a > 0) & (a < np.inf), *arguments)

    @abstractmethod
    def costs(self, predicted: Array, **arguments: Array) -> Array:
        """The negative log-likelihood of each row of predictions, up to a constant.

        It is NaN where there is none. An unknown argument comes as a column with one row for each.
        """

    @abstractmethod
    def expand(self, predicted: Array, **arguments: Array) -> LocalCost:
        """The same for one vector of predictions, with its derivatives."""

    @abstractmethod
    def residuals(self, predicted: Array) -> Array:
        """Predicted less measured values, whitened: uncorrelated and of variance 1 if all is well.

        They are zero where a reading is missing.
        """

    @abstractmethod
    def precisions(self, predicted: Array) -> Array:
        """The diagonal of the Fisher information in the predictions: 1/σ² for Gaussian noise."""

    @abstractmethod
    def draw(self, predicted: Array, normal: Array) -> Array:
        """Noisy readings, made from standard normal numbers: one row of them for each data set."""

    def whitening(self, predicted: Array) -> Linear:
        """A linear Map W for which WᵀW is the Fisher information in the predictions.

        Correlated noise overrides this, since its W is not diagonal.
        """
        weights = np.sqrt(self.precisions(predicted))
        return Linear(self.space, self.space, lambda y: weights * y, lambda w: weights * w)

    def quantile_residuals(self, predicted: Array) -> Array:
        """Like `residuals`, but standard normal if all is well, whatever the noise.

        Each is the normal quantile of the chance of a larger reading. Counts and censored readings
        have a probability of their own, within which they get a seeded random place. See Dunn and
        Smyth, Randomized quantile residuals, J. Comput. Graph. Stat. 5, 1996.
        """
        return self.residuals(predicted)

    def log_likelihood(self, predicted: Array) -> float:
        """The log density of the readings with all its constants, to compare noise models by."""
        if not self.normalized:
            raise ValueError(
                f"The cost of {type(self).__name__} is known up to a constant only. Include all "
                "constants, and set normalized = True in the class."
            )
        with np.errstate(all="ignore"):
            return -float(self.costs(predicted, **self.known))

    def with_dual(self) -> Self:
        """The noise for one descent. If it is not smooth, a copy that keeps a dual variable."""
        return self

    def advance(self, fraction: float) -> None:  # noqa: B027 (most have no dual)
        """Hear that a descent has reached its next iterate, by this fraction of a step."""

    def total(self, local: Any) -> Any:
        """A sum over all readings, from the sum over those that this rank holds."""
        return local if self.space.replicated else allsum(self.space.comm, local)

    def chi2(self, predicted: Array) -> float:
        """The sum of the squared `residuals`."""
        residuals = self.residuals(predicted)
        return float(self.space.pair(residuals, residuals))

    @property
    def measured(self) -> Array:
        """The measured values, with NaN in the place of a missing one."""
        return np.where(self.present, self.values, np.nan)

    @property
    def level(self) -> str | None:
        """The name of the unknown to which all deviations are proportional, if there is one."""
        return self.unknown_names.get(self.scale_argument or "")

    def on(
        self,
        space: Space,
        values: Array,
        observation: Observation,
        skipped: int = 0,
        labels: Sequence[Any] = (),
    ) -> Self:
        """A copy for these measured values, of which NaN marks a missing one.

        `simulate` attaches a noise with all values missing, and then calls `draw`. A subclass
        extends it to prepare what depends on the readings, such as their order in time.

        Args:
            space: Has the block of readings alone.
            labels: Arrays that tell sensors at one place apart, such as the names of replicates.
        """
        (name,), noise = space.blocks, copy.copy(self)
        noise.space, noise.observation, noise.present = space, observation, ~np.isnan(values)
        noise.values, noise.labels = np.where(noise.present, values, 0.0), labels
        with collectively(space.comm):
            noise.check(name)
        noise.count = round(space.pair(noise.present.astype(float), np.ones(space.size)))
        noise.missing = space.dimension - noise.count + skipped
        return noise

    def check(self, name: str) -> None:
        """Refuse readings or arguments that do not suit this noise. It must not communicate."""
        size = self.space.size
        if len(self.values) != size:
            raise ValueError(
                f"{name!r} has {len(self.values)} values, but its observation makes {size} "
                "readings."
            )
        for argument, known in self.known.items():
            if known.size not in (1, size):
                raise ValueError(
                    f"{name!r} has {known.size} values of {argument} for {size} readings."
                )
            for row in np.flatnonzero(np.isnan(known) & self.present)[:1]:
                raise ValueError(f"{argument} is nan in row {row} of {name!r}. Give it a value.")
        wrong, needed = self.impossible(self.values)
        for row in np.flatnonzero(wrong & self.present)[:1]:
            raise ValueError(
                f"The value in row {row} of {name!r} is {self.values[row]:g}, but "
                f"{type(self).__name__} noise is for {needed}."
            )
        for row in np.flatnonzero(np.isinf(self.values))[:1]:
            raise ValueError(
                f"The value in row {row} of {name!r} is infinite. Use NaN for a missing one."
            )

    def impossible(self, y: Array) -> tuple[Any, str]:
        """Which of these values the noise never gives, and words for those that it does give."""
        return False, ""

    def fix(self, values: Mapping[str, Array]) -> Self:
        """The noise with known values for those of its unknowns that are named here."""
        noise, names = copy.copy(self), self.unknown_names.items()
        noise.known = self.known | {a: values[name] for a, name in names if name in values}
        noise.unknown_names = {a: name for a, name in names if name not in values}
        noise.parameters = {name: p for name, p in self.parameters.items() if name not in values}
        return noise

    def subset(self, rows: Any) -> Self:
        """The noise of some of the readings."""
        noise = copy.copy(self)
        noise.known = {
            a: known[rows] if known.size > 1 else known for a, known in self.known.items()
        }
        return noise

    def identity(self) -> Any:
        """What tells this noise from others, as plain JSON data; see `identity.py`."""
        entries = lambda known: digest(np.where(self.present, known, 0.0), self.space, field=False)
        known = {argument: entries(values) for argument, values in self.known.items()}
        return [type(self).__name__, known | self.unknown_names]

    space: Space
    observation: Observation
    labels: Sequence[Any]
    values: Array
    present: Mask
    count: int
    missing: int


class NegativeLogLikelihood(Map):
    """The sum of the noise models' costs, plus the blocks that are costs themselves.

    Args:
        domain: Has the blocks of readings and of costs, and the unknowns of the noise.
        noise: The noise of each block of readings.
        costs: The names of the blocks that are added as they are.
    """

    vectorized = True

    def __init__(self, domain: Space, noise: Mapping[str, Noise], costs: list[str]) -> None:
        self.domain, self.codomain, self.noise = domain, real_line(domain), noise
        self._costs = domain.ones(costs) if costs else None

    def with_noise(self, noise: Mapping[str, Noise]) -> Self:
        """The same sum, with the noise of each of its blocks taken from these."""
        twin = copy.copy(self)
        twin.noise = {name: noise[name] for name in self.noise}
        return twin

    def _arguments(self, noise: Noise, x: Array) -> dict[str, Array]:
        slices = self.domain.slices
        return noise.known | {a: x[..., slices[name]] for a, name in noise.unknown_names.items()}

    def values(self, points: Array) -> Array:
        total: Any = 0.0 if self._costs is None else self.domain.pair(points, self._costs)
        with np.errstate(all="ignore"):  # arguments without a density give NaN
            for name, noise in self.noise.items():
                predicted = points[:, self.domain.slices[name]]
                total = total + noise.costs(predicted, **self._arguments(noise, points))
        return total[:, None]

    def at(self, x: Array) -> Linearization:
        space, terms = self.domain, []
        gradient = np.zeros(space.size) if self._costs is None else self._costs.copy()
        value = 0.0 if self._costs is None else float(space.pair(self._costs, x))
        for name, noise in self.noise.items():
            places = [space.slices[n] for n in (name, *noise.unknown_names.values())]
            with np.errstate(all="ignore"):  # a Point refuses a cost that is not finite
                term = noise.expand(x[places[0]], **self._arguments(noise, x))
            value += term.value
            for place, part in zip(places, term.gradient, strict=True):
                gradient[place] += part
            terms.append((places, term.hessian))

        def hessian(dx: Array, exact: bool) -> Array:
            if len(space.blocks) == len(terms) == 1:  # spares two passes over many readings
                return terms[0][1]([dx], exact)[0]
            action = np.zeros_like(dx)
            for places, own in terms:
                for place, part in zip(places, own([dx[:, p] for p in places], exact), strict=True):
                    action[:, place] += part
            return action

        readings = {name: x[space.slices[name]] for name in self.noise}
        return _WithReadings(loss_at(value, gradient, space, hessian), readings)


class _WithReadings(Explicit):
    """The linearisation of a likelihood, which keeps the predicted readings by their names."""

    def __init__(self, loss: Linearization, readings: dict[str, Array]) -> None:
        super().__init__(loss.value, loss.push, loss.pull, loss.curvature)
        self._readings = readings

    def labelled(self) -> dict[str, Array]:
        return self._readings
