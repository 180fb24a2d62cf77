"""Public names: robust calibration."""

from ..robust import criteria
from ..robust.averages import calibrate, pareto_front
from ..robust.comparison import compare
from ..robust.estimates import RobustFit
from ..robust.exploration import explore
from ..robust.subspace import active_subspace

__all__ = [
    "RobustFit",
    "active_subspace",
    "calibrate",
    "compare",
    "criteria",
    "explore",
    "pareto_front",
]
