"""Checks of users' arguments that many modules share."""

from typing import Any

import numpy as np

from fem_inverse.spaces import Array


def real_array(value: Any, what: str) -> Array:
    """A copy of the value as an array of floats. NumPy alone would drop an imaginary part.

    Args:
        what: Names the argument in the error, such as "The measured values".
    """
    if np.iscomplexobj(value):
        raise TypeError(
            f"{what} must be real, not complex. Treat the real and the imaginary part as two real "
            "quantities, or take .real if the imaginary part is not wanted."
        )
    return np.array(value, dtype=float)
