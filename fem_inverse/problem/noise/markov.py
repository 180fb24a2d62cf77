"""Gaussian noise that is correlated in time for each sensor, at a cost linear in the readings."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from scipy import linalg

from fem_inverse.errors import SolveError, collectively
from fem_inverse.maps import Linear
from fem_inverse.problem.identity import digest
from fem_inverse.spaces import Array, Indices

from .gaussian import level_information, with_level
from .jets import differentiate
from .noise import LOG_ROOT_TWO_PI, Argument, LocalCost, Noise
from .series import Bidiagonal, Series


class Markov(Noise):
    """A base for Gaussian noise in which each reading depends on its sensor's last one alone.

    With the correlation φ between the two, the innovation `(r - φ r_last) / √(1 - φ²)` is white.
    So the whitening matrix has two entries in a row, and all work is linear in the readings.
    The arguments are σ and one that sets φ.
    """

    gaussian, normalized, scale_argument = True, True, "sigma"

    def __init__(self, **arguments: Argument) -> None:
        super().__init__(**arguments)
        self.require_positive("sigma")
        self._by_reading = self.known.get("sigma", np.ones(1)).size > 1
        if np.size(self.known.get(self.arguments[1], 1.0)) != 1:
            raise ValueError(f"{self.arguments[1]} must be one number for all readings.")

    @abstractmethod
    def correlation(self, lags: Array, argument: Any) -> Any:
        """The correlation of readings that are these lags apart."""

    @abstractmethod
    def clock(self, times: Array) -> Array:
        """What lags are differences of, given the times of each sensor in turn."""

    def check(self, name: str) -> None:
        super().check(name)
        if self.observation.times is None:
            raise ValueError(
                f"{type(self).__name__} noise is correlated in time, but {name!r} has no times."
            )

    def on(self, *readings: Any, **options: Any) -> Self:
        noise = super().on(*readings, **options)
        with collectively(noise.space.comm):
            sensors, times = sensors_and_times(noise.observation, noise.space.size, noise.labels)
            order = np.lexsort((times, sensors))
            sensors, times = sensors[order], times[order]
            for i in np.flatnonzero((np.diff(sensors) == 0) & (np.diff(times) == 0))[:1]:
                raise ValueError(
                    f"Rows {order[i]} and {order[i + 1]} are readings of one sensor at the time "
                    f"{times[i]:g}, so they have no order. If they are replicates, tell "
                    "them apart by a label for each reading, as Measurements(..., sensor=)."
                )
        if not noise.space.any(np.diff(sensors) == 0):
            raise ValueError(
                f"{type(self).__name__} noise is correlated in time, but no place is read twice."
            )
        noise._whole = order, sensors, self.clock(times)
        kept = noise.present[order]
        noise._series = Series(order[kept], sensors[kept], noise._whole[2][kept], noise.space.size)
        return noise

    _whole: tuple[Any, Any, Any]
    _series: Series

    def _entries(self, series: Series, argument: Any) -> tuple[Any, Any]:
        """For each lag, the factors of a reading and of the last one in their innovation."""
        phi = np.where(series.lags > 0, self.correlation(series.lags, argument), 0.0)
        own = 1 / np.sqrt((1 - phi) * (1 + phi))
        return own, -phi * own

    def _parts(self, arguments: dict[str, Array]) -> tuple[Any, Any, Array]:
        """The weights `1/σ` of the readings, the σ that all share, and the other argument."""
        sigma, argument = arguments["sigma"], arguments[self.arguments[1]]
        if self._by_reading:
            return 1 / np.where(self.present, sigma, 1.0), np.ones(1), argument
        return None, sigma, argument

    def _constant(self, weights: Any, own: Array) -> Array:
        """The terms of the cost that are free of the residuals and of the shared σ."""
        logs = np.log(own) @ self._series.counts + (0 if weights is None else np.log(weights).sum())
        return self.count * LOG_ROOT_TWO_PI - self.total(logs)

    def costs(self, predicted: Array, **arguments: Array) -> Array:
        (weights, sigma, argument), series = self._parts(arguments), self._series
        own, last = self._entries(series, argument)
        r = (predicted - self.values) * (1.0 if weights is None else weights)
        white = own[..., series.kinds] * r + last[..., series.kinds] * r[..., series.previous]
        squares, sigma = self.space.pair(white**2, self.present.astype(float)), sigma[..., 0]
        return squares / (2 * sigma**2) + self.count * np.log(sigma) + self._constant(weights, own)

    def expand(self, predicted: Array, **arguments: Array) -> LocalCost:
        (weights, (sigma,), argument), series = self._parts(arguments), self._series
        name, pair = self.arguments[1], self.space.pair
        entry = lambda i: differentiate(lambda a: self._entries(series, a)[i], [argument], [0])
        (own, (d_own,), ((dd_own,),)), (last, (d_last,), ((dd_last,),)) = entry(0), entry(1)
        matrix = lambda own, last: Bidiagonal(series, own / sigma, last / sigma, weights)
        W, r = matrix(own, last), predicted - self.values
        white = W.push(r)
        chi2, slope = pair(white, white), W.pull(white)
        value = chi2 / 2 + self.count * np.log(sigma) + self._constant(weights, own)
        if not np.isfinite(value):
            raise SolveError(
                f"{type(self).__name__} noise has no likelihood at sigma = {sigma:g} and {name} = "
                f"{argument[0]:g}. Give them bounds."
            )
        base = with_level(self, value, chi2, slope, W.normal, sigma)
        if name not in self.unknown_names:
            return base
        over_lags = lambda terms: float(self.total(terms @ series.counts))
        dW, d_log = matrix(d_own, d_last), d_own / own
        d_white = dW.push(r)
        d_chi2 = pair(white, d_white)

        @cache
        def border(exact: bool) -> tuple[Array | None, float, float]:
            """The second derivatives in the argument and the predictions, σ and itself."""
            if not exact:
                # The argument sets the size of the innovations, whose information is scaled like
                # that on σ, and their regression on the last readings, which is least squares.
                growth = level_information(chi2, self.count) / self.count
                regressor = matrix(0 * own, d_last - last * d_log).push(r)
                bend = pair(regressor, regressor) + 2 * growth * over_lags(d_log**2)
                return None, -2 * growth * over_lags(d_log) / sigma, bend
            bend = pair(d_white, d_white) + pair(white, matrix(dd_own, dd_last).push(r))
            bend += over_lags(d_log**2 - dd_own / own)
            return dW.pull(white) + W.pull(d_white), -2 * d_chi2 / sigma, bend

        def hessian(directions: Sequence[Array], exact: bool) -> list[Array]:
            *others, da = directions
            actions, (across, with_sigma, bend) = list(base.hessian(others, exact)), border(exact)
            along = bend * da
            if across is not None:
                actions[0] += across * da
                along = along + pair(others[0], across[None])
            if self.level:
                actions[1] = actions[1] + with_sigma * da
                along = along + with_sigma * others[1]
            return [*actions, along]

        return LocalCost(base.value, [*base.gradient, d_chi2 - over_lags(d_log)], hessian)

    def _whitening_matrix(self) -> Bidiagonal:
        weights, sigma, argument = self._parts(self.known)
        own, last = self._entries(self._series, argument)
        return Bidiagonal(self._series, own / sigma, last / sigma, weights)

    def residuals(self, predicted: Array) -> Array:
        return self._whitening_matrix().push(predicted - self.values)

    def precisions(self, predicted: Array) -> Array:
        return self._whitening_matrix().squared().pull(np.ones(self.space.size))

    def whitening(self, predicted: Array) -> Linear:
        W = self._whitening_matrix()
        return Linear(self.space, self.space, W.push, W.pull)

    def draw(self, predicted: Array, normal: Array) -> Array:
        series, order = Series(*self._whole, self.space.size), self._whole[0]
        entries = self._entries(series, self.known[self.arguments[1]])
        own, last = (entry[series.kinds[order]] for entry in entries)
        noise = np.empty_like(normal)
        bands = np.array([own, np.roll(last, -1)])
        noise[..., order] = linalg.solve_banded((1, 0), bands, normal[..., order].T).T
        return predicted + self.known["sigma"] * noise

    def identity(self) -> Any:
        series = self._series
        return [*super().identity(), digest(series.lags[series.kinds], self.space, field=False)]


def sensors_and_times(
    observation: Any, size: int, labels: Sequence[Any] = ()
) -> tuple[Indices, Array]:
    """For each of an observation's readings on this rank, the number of its sensor and its time.

    One sensor's readings have the same place, the same component and the same `labels`.
    """
    times = observation.times
    if observation.paired:
        keys = [
            *observation.x.T,
            *([] if observation.component is None else [observation.component]),
        ]
    else:
        each = size // len(times)
        keys, times = [np.tile(np.arange(each), len(times))], np.repeat(times, each)
    keys += [np.unique(label, return_inverse=True)[1] for label in labels]
    order, sensors = np.lexsort(keys), np.zeros(size, int)
    sensors[order[1:]] = np.cumsum(np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
    return sensors, times


class AR1(Markov):
    """Stationary autoregressive noise from each reading of a sensor to its next.

    Args:
        sigma: The standard deviation of each reading.
        rho: The correlation of successive readings, between -1 and 1, however far apart in time
            they are. Across a missing one it is `rho²`.
    """

    def __init__(self, sigma: Argument, rho: Argument) -> None:
        super().__init__(sigma=sigma, rho=rho)
        self.require("between -1 and 1", lambda rho: np.abs(rho) < 1, "rho")

    def clock(self, times: Array) -> Array:
        return np.arange(float(len(times)))

    def correlation(self, lags: Array, argument: Any) -> Any:
        return argument ** np.maximum(lags, 1)


class Exponential(Markov):
    """Noise whose correlation falls as `exp(-|t - s| / tau)` for each sensor (Ornstein-Uhlenbeck).

    Args:
        sigma: The standard deviation of each reading.
        tau: The correlation time.
    """

    def __init__(self, sigma: Argument, tau: Argument) -> None:
        super().__init__(sigma=sigma, tau=tau)
        self.require_positive("tau")

    def clock(self, times: Array) -> Array:
        return times

    def correlation(self, lags: Array, argument: Any) -> Any:
        return np.exp(-lags / argument)
