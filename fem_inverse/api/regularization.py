"""Public names: regularization."""

from ..fem import norms  # noqa: F401 (tells the studies how fields are measured)
from ..fem.direct import Direct
from ..fem.penalties import H2
from ..fem.total_variation import TotalVariation
from ..regularization.choice import (
    WeightChoice,
    WeightSweep,
    choose_weight,
    sweep_weights,
    with_weight,
)
from ..studies.monte_carlo import ErrorStudy, error_study
from ..studies.rates import ErrorSweep, error_sweep, fit_rate

__all__ = [
    "H2",
    "Direct",
    "ErrorStudy",
    "ErrorSweep",
    "TotalVariation",
    "WeightChoice",
    "WeightSweep",
    "choose_weight",
    "error_study",
    "error_sweep",
    "fit_rate",
    "sweep_weights",
    "with_weight",
]
