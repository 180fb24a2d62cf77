"""Normal noise whose standard deviation follows the prediction, and log-normal noise."""

# Each noise names the arguments that its base takes as keywords.
# mypy: disable-error-code="override"

from abc import abstractmethod
from typing import Any

import numpy as np
import scipy
from scipy.special import log_ndtr

from fem_inverse.spaces import Array

from .independent import IndependentNoise
from .jets import Table
from .noise import LOG_ROOT_TWO_PI, Argument


class Heteroscedastic(IndependentNoise):
    """A base for normal noise whose standard deviation is a formula."""

    normalized = True

    @abstractmethod
    def std(self, mu: Array, **arguments: Array) -> Array:
        """The standard deviation of each reading."""

    def cost(self, y: Array, mu: Array, **arguments: Array) -> Array:
        sigma = self.std(mu, **arguments)
        return np.square((y - mu) / sigma) / 2 + np.log(sigma) + LOG_ROOT_TWO_PI

    def information(self, mu: Array, **arguments: Array) -> Table:
        sigma, slopes, _ = self.differentiate(self.std, mu, arguments)
        table = [[2 * a * b / sigma**2 for b in slopes] for a in slopes]
        table[0][0] = table[0][0] + sigma**-2.0
        return table

    def log_cdf(self, y: Array, mu: Array, **arguments: Array) -> Array:
        return log_ndtr((y - mu) / self.std(mu, **arguments))

    def distribution(self, mu: Array, **arguments: Array) -> Any:
        return scipy.stats.norm(mu, self.std(mu, **arguments))

    def residuals(self, predicted: Array) -> Array:
        return np.where(
            self.present, (predicted - self.values) / self.std(predicted, **self.known), 0.0
        )

    def quantile_residuals(self, predicted: Array) -> Array:
        return self.residuals(predicted)

    def draw(self, predicted: Array, normal: Array) -> Array:
        return predicted + self.std(predicted, **self.known) * normal


class Relative(Heteroscedastic):
    """Normal noise in two parts: `σ² = (relative × prediction)² + absolute²`.

    Args:
        relative: The standard deviation of the part that grows with the prediction; 0.05 for 5%.
        absolute: That of the part that remains where the prediction is zero.
    """

    def __init__(self, relative: Argument, absolute: Argument = 0.0) -> None:
        super().__init__(relative=relative, absolute=absolute)
        self.require("zero or more", lambda a: a >= 0, "relative", "absolute")
        if not np.any(self.known.get("absolute", 1.0)):
            self.scale_argument = "relative"

    def std(self, mu: Array, relative: Array, absolute: Array) -> Array:
        variance = np.square(relative * mu) + np.square(absolute)
        # Without this, each negative value of an unknown would be as likely as its opposite.
        return np.where((relative < 0) | (absolute < 0), np.nan, np.sqrt(variance))


class Power(Heteroscedastic):
    """Normal noise with the standard deviation `sigma × |prediction| ** power`."""

    scale_argument = "sigma"

    def __init__(self, sigma: Argument, power: Argument) -> None:
        super().__init__(sigma=sigma, power=power)
        self.require_positive("sigma")

    def std(self, mu: Array, sigma: Array, power: Array) -> Array:
        return sigma * np.abs(mu) ** power


class LogNormal(IndependentNoise):
    """Positive readings whose logarithms are normal. The prediction is their median.

    Args:
        sigma: The standard deviation of the natural logarithm of a reading.
    """

    normalized = True

    def __init__(self, sigma: Argument) -> None:
        super().__init__(sigma=sigma)
        self.require_positive("sigma")

    def impossible(self, y: Array) -> tuple[Any, str]:
        return y <= 0, "positive readings. For those below a detection limit, use Censored"

    def cost(self, y: Array, mu: Array, sigma: Array) -> Array:
        return np.square(np.log(mu / y) / sigma) / 2 + np.log(sigma * y) + LOG_ROOT_TWO_PI

    def information(self, mu: Array, sigma: Array) -> Table:
        return [[(mu * sigma) ** -2.0, 0.0], [0.0, 2 / sigma**2]]

    def log_cdf(self, y: Array, mu: Array, sigma: Array) -> Array:
        return np.where(mu > 0, log_ndtr(-np.log(mu / y) / sigma), 0.0) + 0 * np.log(sigma)

    def distribution(self, mu: Array, sigma: Array) -> Any:
        return scipy.stats.lognorm(sigma, scale=mu)
