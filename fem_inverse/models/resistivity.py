"""Electrical resistivity tomography along a profile with topography, in 2.5 dimensions.

The ground does not vary across the profile, but the electrodes are points. The cosine transform
across it leaves a plane problem for each wavenumber k, `-div(grad u / ρ) + k² u / ρ = δ`, and the
potential on the profile is the integral of `u / π` over k. See A. Dey and H. F. Morrison,
"Resistivity modelling for arbitrarily shaped two-dimensional structures", Geophysical Prospecting
27 (1979), from which the condition on the far boundary is taken too.
"""

from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy import optimize, sparse, special

from fem_inverse.fem.fields import Field
from fem_inverse.fem.model import Steady
from fem_inverse.fem.point_measure import point_measure
from fem_inverse.problem.combined import Combined
from fem_inverse.problem.map_model import Output
from fem_inverse.problem.measurements import Measurements
from fem_inverse.problem.model import Model, Roundings
from fem_inverse.problem.observations import Points
from fem_inverse.problem.unknowns import Scalar
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array
from fem_inverse.tables.resistivity import ResistivityProfile

from .section import LEAST_EXTENT, centre_and_reach, extent_of, reaching_further

QUADRATURE_ERROR = 3e-3
"""The most that the sum over wavenumbers may miss the potential or the field of a source in a
half-space by. It is a tenth of the usual error of a reading."""
LEAST_TOLERANCE, LEAST_RATIO = 1e-5, 10.0
"""No rule is more accurate than this. Each holds out to so many times the shortest distance, as the
ground bends the current around longer ways too."""
POLE_POLE = 30.0
"""Other arrays read differences, in which the far field cancels. These need so much more range."""
RICHER_RULE = 10.0
"""With each degree, the check of the discretisation takes a rule that is so much more accurate."""
USUAL_ERROR = 0.03, 5e-4
"""The error of a reading whose file gives none: 3%, and the resistance of 50 µV at 0.1 A."""


def resistivity(
    V: fem.FunctionSpace,
    electrodes: ArrayLike,
    arrays: ArrayLike,
    rho: Field | Scalar,
    *,
    tolerance: float = QUADRATURE_ERROR,
) -> Combined:
    """The resistances of four-electrode arrays, which are read with `Output()`. Collective.

    The unknown is the resistivity "rho". The boundary is the insulating surface where it faces
    upwards or lies among the electrodes, and elsewhere lets the potential fall as in a half-space.

    Args:
        V: The space of the potential, on a vertical section such as `section_mesh` makes.
        electrodes, arrays: As in a `ResistivityProfile`.
        tolerance: The relative error of the sum over wavenumbers, which sets their number.
    """
    places, arrays = np.asarray(electrodes, float), np.asarray(arrays)
    known = np.isin(arrays, np.arange(-1, len(places))).all()
    if arrays.shape[1:] != (4,) or not (arrays.size and known):
        raise ValueError(
            f"Give rows of the electrodes a, b, m and n: from 0 to {len(places) - 1}, or -1 for a "
            "remote one."
        )
    # Each array is the sum of up to four pairs of a source and a sensor, with signs.
    sources, sensors = arrays[:, [0, 0, 1, 1]].astype(int), arrays[:, [2, 3, 2, 3]].astype(int)
    rows, pairs = np.nonzero((sources >= 0) & (sensors >= 0))
    sources, sensors = sources[rows, pairs], sensors[rows, pairs]
    distances = np.linalg.norm(places[sources] - places[sensors], axis=1)
    if not (distances.size and distances.min() > 0):
        raise ValueError("Each array must read its voltage away from where its current flows.")
    fed, sources = np.unique(sources, return_inverse=True)
    entries = np.array([1.0, -1, -1, 1])[pairs], (rows, sources * len(places) + sensors)
    signs = sparse.csr_array(entries, (len(arrays), len(fed) * len(places)))

    unknowns = {"rho": rho, "wavenumber": Scalar(1.0), "currents": Scalar(np.zeros(len(fed)))}
    plane = Steady(lambda u, v, p: _form(u, v, p, V, places, fed), V, unknowns)
    if not LEAST_TOLERANCE <= tolerance < 1:
        raise ValueError(f"The tolerance must lie between 1e-5 and 1, not {tolerance}.")
    is_pole_pole = (signs.sum(axis=1) != 0).any()
    far = max(distances.max(), LEAST_RATIO * distances.min()) * (POLE_POLE if is_pole_pole else 1)
    return _OverWavenumbers(plane, places, signs, (distances.min(), far, tolerance))


class _OverWavenumbers(Combined):
    """The sum of a plane model's readings over wavenumbers.

    A conductor on a resistor carries the current far beyond the electrodes. So a rule that is more
    accurate than the default also holds out to distances that are as many times greater.

    Args:
        rule: The least and the greatest distance at the default tolerance, and the tolerance.
        signs: The matrix from the potentials of each source at each electrode to the resistances.
    """

    def __init__(self, plane: Any, places: Array, signs: Any, rule: tuple[float, ...]) -> None:
        self._plane, self._places, self._signs, self._rule = plane, places, signs, rule
        near, far, tolerance = rule
        far *= max(QUADRATURE_ERROR / tolerance, 1.0)
        wavenumbers, weights = wavenumber_rule(near, far, max(tolerance, LEAST_TOLERANCE))
        units = np.eye(signs.shape[1] // len(places))
        experiments = [plane.fix(wavenumber=k, currents=one) for k in wavenumbers for one in units]
        super().__init__(experiments, Points(places), sparse.kron(weights[None] / np.pi, signs))

    def richer(self, degrees: int, halvings: int) -> Model:
        """The sum is part of the discretisation, so it gets more wavenumbers with each degree."""
        if not degrees:
            return self
        rule = *self._rule[:2], self._rule[2] / RICHER_RULE**degrees
        other = _OverWavenumbers(self._plane.richer(degrees, 0), self._places, self._signs, rule)
        other.fixed = self.fixed
        return other

    def roundings(self) -> Roundings:
        section = self._plane.V.mesh
        further = partial(reaching_further, section, *centre_and_reach(self._places))
        return {**super().roundings(), ("the far boundary", section): further}

    def doubts_at(self, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
        doubts = super().doubts_at(problem, experiment, x)
        centre, reach = centre_and_reach(self._places)
        if (extent := extent_of(self._plane.V.mesh, centre)) >= LEAST_EXTENT * reach:
            return doubts
        message = (
            f"the mesh ends {extent:.3g} from the middle electrode, too near for the error of that "
            f"to be found. Extend it to at least {LEAST_EXTENT * reach:.3g} at the sides and below"
        )
        return (*doubts, Doubt("unchecked", message, "model"))


def _form(u: Any, v: Any, p: Any, V: fem.FunctionSpace, places: Array, fed: Any) -> Any:
    centre, reach = (fem.Constant(V.mesh, value) for value in centre_and_reach(places))
    x, n = ufl.SpatialCoordinate(V.mesh) - centre, ufl.FacetNormal(V.mesh)
    r, k = ufl.sqrt(ufl.dot(x, x)), p.wavenumber
    # Far away u is K0(k r). Its rate of decay is written without the Bessel functions, which C
    # lacks: this has the same limits for small and large k r, and is within 3% between them.
    decay = ufl.dot(x, n) / r**2 / ufl.ln(1 + 1 / (k * r))
    far = ufl.conditional(ufl.And(n[1] < 1e-6, r > reach), decay, 0)
    rule = {"degree": 2 * V.ufl_element().degree}
    flow = (ufl.dot(ufl.grad(u), ufl.grad(v)) + k**2 * u * v) / p.rho * ufl.dx(**rule)
    outflow = far * u * v / p.rho * ufl.ds(**rule)
    return flow + outflow - v * point_measure(V.mesh, places[fed], p.currents)


@cache
def wavenumber_rule(near: float, far: float, tolerance: float) -> tuple[Array, Array]:
    """The fewest wavenumbers, with weights, that integrate K0(k r) for r from `near` to `far`.

    They are fitted by least squares to the integral π / 2r and to its slope in r, as dipoles read
    differences.
    """
    ratio = max(far / near, LEAST_RATIO)
    r = np.geomspace(1, ratio, 40)[:, None]

    def fitted(logs: Array) -> tuple[Array, Array]:
        kr = np.exp(logs) * r
        terms = np.vstack([r * special.k0(kr), r * kr * special.k1(kr)]) * 2 / np.pi
        weights = np.linalg.lstsq(terms, np.ones(len(terms)))[0]
        return terms @ weights - 1, weights

    options = {"bounds": np.log([0.01 / ratio, 10]), "ftol": 0.01, "gtol": None}
    for size in count(int(1.8 + np.log(ratio))):
        start = np.log(np.geomspace(0.4 / ratio, 3, size))
        logs = optimize.least_squares(lambda logs: fitted(logs)[0], start, **options).x
        errors, weights = fitted(logs)
        if np.abs(errors).max() <= tolerance:
            break
    return np.exp(logs) / near, weights / near


def apparent_resistivity(
    resistances: Combined, profile: ResistivityProfile
) -> tuple[Combined, Measurements]:
    """The logarithms of the apparent resistivities, as a model and as measurements. Collective.

    The geometric factors are those of the model itself, so that a uniform ground gives exactly its
    resistivity. A reading that is not positive has no logarithm, and counts as missing.
    """
    readings = resistances.observe({"resistances": Output()})
    factors = 1 / readings.at(np.ones(readings.domain.size)).value
    values = profile.values * (1.0 if profile.apparent else factors)
    values = np.where(values > 0, values, np.nan)
    errors = profile.errors
    if errors is None:
        errors = USUAL_ERROR[0] + USUAL_ERROR[1] * np.abs(factors) / values
    # A missing reading is left out of the model too, lest its logarithm fail.
    kept = np.flatnonzero(~np.isnan(values))
    if not kept.size:
        raise ValueError("No apparent resistivity is positive. Check the order of a, b, m and n.")
    weights = sparse.diags_array(factors).tocsr()[kept]
    origin: dict = {
        "file": profile.file,
        "lines": None if profile.lines is None else profile.lines[kept],
    }
    origin["skipped"] = len(values) - len(kept)
    data = Measurements(Output(), np.log(values[kept]), errors[kept], **origin)
    return Combined(resistances, Output(), weights, function=np.log), data
