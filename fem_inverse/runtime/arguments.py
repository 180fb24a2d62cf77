"""Checks of users' arguments that many modules share."""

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
