"""Public names: control and learned physics."""

from ..control.kinked import directional_derivative
from ..control.nonsmooth import NonsmoothControl, nonsmooth_descent
from ..control.result import OptimalControl
from ..control.semismooth import semismooth_newton
from ..control.sqp import sqp
from ..fem.networks import network_term, nonlinearity_samples
from ..learned.network import Network
from ..learned.training import train_network
from ..map_model import MapModel, Output

__all__ = [
    "MapModel",
    "Network",
    "NonsmoothControl",
    "OptimalControl",
    "Output",
    "directional_derivative",
    "network_term",
    "nonlinearity_samples",
    "nonsmooth_descent",
    "semismooth_newton",
    "sqp",
    "train_network",
]
