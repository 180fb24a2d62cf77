"""How an interval takes in the shift of its estimate. Every method's intervals are widened here."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.spaces import Array

MARGIN = 1.5
"""An interval takes in this multiple of the shift. That is enough if the estimated shift is at
least two thirds of the true one, and the checks of the manual find no less than 0.7."""
VISIBLE_SHARE = 0.005
"""A smaller share of the width rounds to 0%, and is not printed."""


def moves(shift: ArrayLike, slack: ArrayLike) -> Array:
    """The four moves of an estimate that its interval allows for, along the first axis.

    Args:
        slack: The part of the shift that only the second richer model and the trend have shown. As
            much may be left, of either sign. That matters where the shift itself is near zero.
    """
    shift = np.asarray(shift, dtype=float)
    return np.array([np.zeros_like(shift), MARGIN * shift, shift - slack, shift + slack])


def widened(
    ends: ArrayLike,
    shift: ArrayLike,
    slack: ArrayLike,
    log: bool = False,
    bounds: Any = (-np.inf, np.inf),
) -> Array:
    """The least interval that holds a given one after each of its `moves`.

    Args:
        ends: The lower and the upper end along the first axis, on the natural scale.
        shift, slack: Those of the estimate, or with `log` those of its logarithm.
        bounds: The widening stops at these, on the natural scale.
    """
    (low, high), reach = np.asarray(ends, dtype=float), moves(shift, slack)
    down, up = reach.min(axis=0), reach.max(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        lower, upper = (low * np.exp(down), high * np.exp(up)) if log else (low + down, high + up)
    lower, upper = np.maximum(lower, bounds[0]), np.minimum(upper, bounds[1])
    return np.array([np.minimum(low, lower), np.maximum(high, upper)])


def numerical_share(plain: ArrayLike, wide: ArrayLike) -> Array:
    """The share of a widened interval that is due to the widening; zero if it has no end."""
    with np.errstate(all="ignore"):
        share = 1 - np.diff(plain, axis=0)[0] / np.diff(wide, axis=0)[0]
    return np.where(np.isfinite(share), share, 0.0)


def share_in_words(share: float) -> str:
    """What follows an interval in a print."""
    return f"  ({share:.0%} of the width is numerical)" if share >= VISIBLE_SHARE else ""
