"""PDE inverse problems on FEniCSx: write the weak form once, and get exact derivatives and fits."""

from . import _requirements  # noqa: F401, I001 (first: it explains what is missing)
from . import errors, models
from .api.bayes import *  # noqa: F403
from .api.control import *  # noqa: F403
from .api.profiles import *  # noqa: F403
from .api.regularization import *  # noqa: F403
from .api.robust import *  # noqa: F403
from .api.surrogates import *  # noqa: F403
from .counters import count
from .ensemble import Ensemble
from .errors import SolveError
from .fem.boundary import dirichlet
from .fem.fields import Field
from .fem.geometry import extreme_facets, random_points
from .fem.matern import BiLaplacian, Matern
from .fem.meshes import read_mesh
from .fem.model import Steady, Transient
from .fem.output import write_paraview
from .fem.penalties import H1, L2
from .fem.points import bounding_box
from .fem.series import time_series
from .measurements import Measurements, read_measurements, simulate
from .observations import Functional, Patches, Points, WholeField
from .optimize.fit import ConvergenceWarning, Fit, minimize
from .optimize.multistart import multistart
from .parameters import Scalar
from .priors import Normal
from .problem import Problem
from .report import Report
from .stepping.memory import Budget
from .storage import load, save
from .tables import Column, read_readings, read_table
from .verify import check_derivatives

__all__ = [
    "H1",
    "L2",
    "BiLaplacian",
    "Budget",
    "Column",
    "ConvergenceWarning",
    "Ensemble",
    "Field",
    "Fit",
    "Functional",
    "Matern",
    "Measurements",
    "Normal",
    "Patches",
    "Points",
    "Problem",
    "Report",
    "Scalar",
    "SolveError",
    "Steady",
    "Transient",
    "WholeField",
    "bounding_box",
    "check_derivatives",
    "count",
    "dirichlet",
    "extreme_facets",
    "load",
    "minimize",
    "models",
    "multistart",
    "random_points",
    "read_measurements",
    "read_mesh",
    "read_readings",
    "read_table",
    "save",
    "simulate",
    "time_series",
    "write_paraview",
]

errors.abort_on_uncaught_exceptions()
