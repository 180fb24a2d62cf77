"""PDE inverse problems on FEniCSx: one weak form gives fits, profiles, posteriors and controls."""

from . import _requirements  # noqa: F401 (first: it explains what is missing)

# isort: split
from . import errors, models
from .bayes.laplace import laplace
from .bayes.prior import sample_prior
from .bayes.sampling import sample
from .control.kinked import directional_derivative
from .control.nonsmooth import nonsmooth_descent
from .control.semismooth import semismooth_newton
from .control.sqp import sqp
from .counters import count
from .distributions import Distribution
from .ensemble import Ensemble
from .errors import SolveError
from .fem import norms  # noqa: F401 (tells the studies how fields are measured)
from .fem.boundary import dirichlet
from .fem.direct import Direct
from .fem.expansions import KarhunenLoeve, PiecewiseConstant, parameterize
from .fem.fields import Field
from .fem.galerkin import stochastic_galerkin
from .fem.geometry import extreme_facets, random_points
from .fem.matern import BiLaplacian, Matern
from .fem.meshes import read_mesh
from .fem.model import Steady, Transient
from .fem.networks import network_term, nonlinearity_samples
from .fem.output import write_paraview
from .fem.penalties import H1, H2, L2
from .fem.points import bounding_box
from .fem.series import time_series
from .fem.total_variation import TotalVariation
from .learned.bloch import Bloch, LearnedBloch
from .learned.mri import MRI, Scan, match_dictionary
from .learned.network import Network
from .learned.phantom import phantom
from .learned.training import train_network
from .map_model import MapModel, Output
from .measurements import Measurements, read_measurements, simulate
from .observations import Functional, Patches, Points, WholeField
from .optimize.fit import ConvergenceWarning, Fit, minimize
from .optimize.multistart import multistart
from .parameters import Scalar
from .priors import Normal
from .problem import Problem
from .profiles.ellipsoid import ellipsoid
from .profiles.profile import profile
from .regularization.choice import choose_weight, sweep_weights, with_weight
from .regularization.ivanov import ivanov
from .report import Report
from .robust import criteria
from .robust.averages import calibrate, pareto_front
from .robust.comparison import compare
from .robust.exploration import explore
from .robust.subspace import active_subspace
from .stepping.memory import Budget
from .storage import load, save
from .studies.monte_carlo import error_study
from .studies.rates import error_sweep, fit_rate
from .surrogates.chaos import polynomial_chaos
from .surrogates.expansion import Expansion
from .surrogates.polynomials import Basis
from .surrogates.ranges import ranges_around
from .surrogates.surrogate import ExtrapolationWarning, Surrogate
from .tables import Column, read_readings, read_table
from .verify import check_derivatives

__all__ = [
    "H1",
    "H2",
    "L2",
    "MRI",
    "Basis",
    "BiLaplacian",
    "Bloch",
    "Budget",
    "Column",
    "ConvergenceWarning",
    "Direct",
    "Distribution",
    "Ensemble",
    "Expansion",
    "ExtrapolationWarning",
    "Field",
    "Fit",
    "Functional",
    "KarhunenLoeve",
    "LearnedBloch",
    "MapModel",
    "Matern",
    "Measurements",
    "Network",
    "Normal",
    "Output",
    "Patches",
    "PiecewiseConstant",
    "Points",
    "Problem",
    "Report",
    "Scalar",
    "Scan",
    "SolveError",
    "Steady",
    "Surrogate",
    "TotalVariation",
    "Transient",
    "WholeField",
    "active_subspace",
    "bounding_box",
    "calibrate",
    "check_derivatives",
    "choose_weight",
    "compare",
    "count",
    "criteria",
    "directional_derivative",
    "dirichlet",
    "ellipsoid",
    "error_study",
    "error_sweep",
    "explore",
    "extreme_facets",
    "fit_rate",
    "ivanov",
    "laplace",
    "load",
    "match_dictionary",
    "minimize",
    "models",
    "multistart",
    "network_term",
    "nonlinearity_samples",
    "nonsmooth_descent",
    "parameterize",
    "pareto_front",
    "phantom",
    "polynomial_chaos",
    "profile",
    "random_points",
    "ranges_around",
    "read_measurements",
    "read_mesh",
    "read_readings",
    "read_table",
    "sample",
    "sample_prior",
    "save",
    "semismooth_newton",
    "simulate",
    "sqp",
    "stochastic_galerkin",
    "sweep_weights",
    "time_series",
    "train_network",
    "with_weight",
    "write_paraview",
]

errors.abort_on_uncaught_exceptions()
