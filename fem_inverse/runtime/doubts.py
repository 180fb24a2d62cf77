"""Reasons not to trust a result. They are data, so they can pass from one result to the next."""

from dataclasses import dataclass

from .records import stored


class ConvergenceWarning(UserWarning):
    """A method returned a result that has doubts. The result says so too."""


@stored("Doubt")
@dataclass(frozen=True)
class Doubt:
    """One reason not to trust a result.

    Attributes:
        kind: A short label that programs can test for, such as "max_iterations" or "kink".
        message: A sentence that names the cause and the remedy.
        source: The method or model that raised the doubt, such as "minimize".
    """

    kind: str
    message: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message
