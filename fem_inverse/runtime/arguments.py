"""Checks of users' arguments that many modules share."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray


def real_array(value: Any, what: str) -> NDArray[np.float64]:
    """A copy of the value as an array of floats. NumPy alone would drop an imaginary part.

    It would also drop a mask, such as netCDF files give to their gaps. Masked entries become NaN.

    Args:
        what: Names the argument in the error, such as "The measured values".
    """
    if np.iscomplexobj(value):
        raise TypeError(
            f"{what} must be real, not complex. Treat the real and the imaginary part as two real "
            "quantities, or take .real if the imaginary part is not wanted."
        )
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return np.array(np.ma.array(value, dtype=float).filled(np.nan))
    return np.array(value, dtype=float)


def check_positive(**arguments: Any) -> None:
    """Refuse any of these numbers that is not positive and finite. None passes."""
    for name, value in arguments.items():
        if value is not None and not 0 < value < np.inf:
            raise ValueError(f"{name} must be a positive number, not {value}.")


def check_between(name: str, value: Any, low: float, high: float) -> None:
    """Refuse what is no number strictly between two ends."""
    if not (isinstance(value, int | float | np.number) and low < value < high):
        raise ValueError(f"{name} must lie between {low:g} and {high:g}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"There is no {name} {value!r}. Choose one of {list(choices)}.")
