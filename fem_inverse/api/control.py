"""Public names: control and learned physics."""

from ..control.kinked import directional_derivative
from ..control.nonsmooth import NonsmoothControl, nonsmooth_descent
from ..control.result import OptimalControl
from ..control.semismooth import semismooth_newton
from ..control.sqp import sqp
from ..fem.networks import network_term, nonlinearity_samples
from ..learned.bloch import Bloch, LearnedBloch
from ..learned.mri import MRI, Scan, match_dictionary
from ..learned.network import Network
from ..learned.phantom import phantom
from ..learned.training import train_network
from ..map_model import MapModel, Output

__all__ = [
    "MRI",
    "Bloch",
    "LearnedBloch",
    "MapModel",
    "Network",
    "NonsmoothControl",
    "OptimalControl",
    "Output",
    "Scan",
    "directional_derivative",
    "match_dictionary",
    "network_term",
    "nonlinearity_samples",
    "nonsmooth_descent",
    "phantom",
    "semismooth_newton",
    "sqp",
    "train_network",
]
