"""PDE inverse problems on FEniCSx: one weak form gives fits, profiles, posteriors and controls."""

from .runtime import requirements  # noqa: F401 (first: it explains what is missing)

# isort: split
from . import errors, models, noise
from .diagnostics.findings import Finding
from .ensemble import Ensemble
from .errors import SolveError
from .fem.boundary import dirichlet
from .fem.direct import Direct
from .fem.expansions import KarhunenLoeve, PiecewiseConstant, parameterize
from .fem.fields import Field
from .fem.files.meshes import read_mesh
from .fem.files.paraview import write_paraview
from .fem.forms.interpolation import as_expression
from .fem.forms.motion import displaced
from .fem.forms.series import time_series
from .fem.forms.switches import smooth_step
from .fem.geometry import bounding_box, extreme_facets, random_points, tag_groups
from .fem.incremental import Incremental
from .fem.model import Steady, Transient
from .fem.periodic import periodic
from .fem.point_measure import point_measure
from .fem.priors.matern import BiLaplacian, Matern
from .fem.priors.penalties import H1, H2, L2
from .fem.priors.total_variation import TotalVariation
from .fem.report import Report
from .fem.sensors.reactions import Reaction
from .fem_methods.adaptivity.adapt import adapt
from .fem_methods.error_studies import error_study, error_sweep
from .fem_methods.galerkin import stochastic_galerkin
from .fem_methods.network_terms import network_term, nonlinearity_samples
from .maps import Map
from .methods.bayes.laplace import laplace, ranges_around
from .methods.bayes.prior import sample_prior
from .methods.bayes.randomized import randomized_fits
from .methods.bayes.sampling import sample
from .methods.control.kinked import directional_derivative
from .methods.control.nonsmooth import nonsmooth_descent
from .methods.control.semismooth import semismooth_newton
from .methods.control.sqp import sqp
from .methods.design.candidates import Candidates
from .methods.design.design import design
from .methods.design.worth import data_worth
from .methods.discretization.shift import discretization_shift
from .methods.forecasts import forecast
from .methods.interop.arrays import for_scipy
from .methods.interop.autodiff import for_jax, for_torch
from .methods.networks.network import Network
from .methods.networks.training import train_network
from .methods.profiles.ellipsoid import ellipsoid
from .methods.profiles.profile import profile
from .methods.regularization.choice import choose_weight, sweep_weights, with_weight
from .methods.regularization.ivanov import ivanov
from .methods.robust import criteria
from .methods.robust.averages import calibrate, pareto_front
from .methods.robust.comparison import compare
from .methods.robust.exploration import explore
from .methods.robust.subspace import active_subspace
from .methods.selection.ranking import compare_models
from .methods.studies.rates import fit_rate
from .methods.surrogates.chaos import polynomial_chaos
from .methods.surrogates.expansion import Expansion
from .methods.surrogates.polynomials import Basis
from .methods.surrogates.surrogate import ExtrapolationWarning, Surrogate
from .methods.verify import check_derivatives
from .models.mri.bloch import Bloch, LearnedBloch
from .models.mri.phantom import phantom
from .models.mri.reconstruction import MRI, Scan, match_dictionary
from .optimize.fit import Fit, minimize
from .optimize.multistart import multistart
from .problem.combined import Combined
from .problem.map_model import MapModel, Output
from .problem.measurements import Measurements, read_measurements, simulate
from .problem.model import Model
from .problem.noise.independent import IndependentNoise
from .problem.noise.noise import Noise
from .problem.observations import Functional, GlobalValues, Patches, Points, WholeField
from .problem.priors.distributions import Distribution, IndependentPrior
from .problem.priors.multivariate import MultivariateNormal, SmoothInTime
from .problem.priors.prior import Normal, Prior
from .problem.problem import Problem
from .problem.unknowns import Scalar
from .results.result import Result
from .results.storage import load, save
from .runtime.counters import count
from .runtime.doubts import ConvergenceWarning, Doubt
from .runtime.records import record
from .runtime.termination import exit_on_sigterm
from .spaces import Space
from .stepping.memory import Budget
from .stepping.steps import Newton
from .tables import Column, Dates, read_readings, read_table
from .tables.resistivity import ResistivityProfile, read_resistivity

__all__ = [
    "H1",
    "H2",
    "L2",
    "MRI",
    "Basis",
    "BiLaplacian",
    "Bloch",
    "Budget",
    "Candidates",
    "Column",
    "Combined",
    "ConvergenceWarning",
    "Dates",
    "Direct",
    "Distribution",
    "Doubt",
    "Ensemble",
    "Expansion",
    "ExtrapolationWarning",
    "Field",
    "Finding",
    "Fit",
    "Functional",
    "GlobalValues",
    "Incremental",
    "IndependentNoise",
    "IndependentPrior",
    "KarhunenLoeve",
    "LearnedBloch",
    "Map",
    "MapModel",
    "Matern",
    "Measurements",
    "Model",
    "MultivariateNormal",
    "Network",
    "Newton",
    "Noise",
    "Normal",
    "Output",
    "Patches",
    "PiecewiseConstant",
    "Points",
    "Prior",
    "Problem",
    "Reaction",
    "Report",
    "ResistivityProfile",
    "Result",
    "Scalar",
    "Scan",
    "SmoothInTime",
    "SolveError",
    "Space",
    "Steady",
    "Surrogate",
    "TotalVariation",
    "Transient",
    "WholeField",
    "active_subspace",
    "adapt",
    "as_expression",
    "bounding_box",
    "calibrate",
    "check_derivatives",
    "choose_weight",
    "compare",
    "compare_models",
    "count",
    "criteria",
    "data_worth",
    "design",
    "directional_derivative",
    "dirichlet",
    "discretization_shift",
    "displaced",
    "ellipsoid",
    "error_study",
    "error_sweep",
    "explore",
    "extreme_facets",
    "fit_rate",
    "for_jax",
    "for_scipy",
    "for_torch",
    "forecast",
    "ivanov",
    "laplace",
    "load",
    "match_dictionary",
    "minimize",
    "models",
    "multistart",
    "network_term",
    "noise",
    "nonlinearity_samples",
    "nonsmooth_descent",
    "parameterize",
    "pareto_front",
    "periodic",
    "phantom",
    "point_measure",
    "polynomial_chaos",
    "profile",
    "random_points",
    "randomized_fits",
    "ranges_around",
    "read_measurements",
    "read_mesh",
    "read_readings",
    "read_resistivity",
    "read_table",
    "record",
    "sample",
    "sample_prior",
    "save",
    "semismooth_newton",
    "simulate",
    "smooth_step",
    "sqp",
    "stochastic_galerkin",
    "sweep_weights",
    "tag_groups",
    "time_series",
    "train_network",
    "with_weight",
    "write_paraview",
]

errors.abort_on_uncaught_exceptions()
exit_on_sigterm()
