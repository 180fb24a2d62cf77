"""Fields that a few numbers describe: constant on regions, or by a Karhunen-Loève expansion."""

from typing import Any

import numpy as np
from dolfinx import fem
from dolfinx.mesh import MeshTags, compute_midpoints
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from fem_inverse.errors import collectively
from fem_inverse.problem.model import Model
from fem_inverse.problem.parameterized import Coefficients, Parameterized
from fem_inverse.problem.priors.gaussian import GaussianMeasure
from fem_inverse.problem.priors.prior import Normal, Quadratic
from fem_inverse.problem.unknowns import check_names
from fem_inverse.spaces import Array, Space
from fem_inverse.spectrum import eigenpairs

from .fields import Field, entries_of, function_of, mass_matrix, pictures
from .forms.workspace import Workspace
from .priors.penalties import OnField


class FieldCoefficients(Coefficients):
    """The coefficients of a field on a function space, as an unknown for `parameterize`."""

    def __init__(
        self, space: fem.FunctionSpace, modes: Any, offset: Any, value: ArrayLike, **options: Any
    ) -> None:
        super().__init__(modes, entries_of(space, offset), value, **options)
        self.space = space

    def function(self, coefficients: ArrayLike, name: str = "field") -> fem.Function:
        """The field that has these coefficients. Collective."""
        entries = self.offset + self.expand(self.flatten(coefficients))
        return function_of(self.space, entries, name)

    def pictures(self, entries: Array, name: str) -> dict[str, Any]:
        return pictures(self.function(entries, name), name, self.log)


class PiecewiseConstant(FieldCoefficients):
    """One unknown number for each region. Collective.

    Args:
        space: A scalar space; a discontinuous one keeps the jumps sharp.
        regions: DOLFINx MeshTags on the cells, or a function of `x` that gives whole numbers and
            is called at the cells' midpoints. A cell in several groups of a mesh file belongs to
            the smallest of them.
        value, **options: As for `Scalar`.

    Attributes:
        tags: The number of each unknown's region, in increasing order.
    """

    of_variable = False

    def __init__(
        self, space: fem.FunctionSpace, regions: Any, value: ArrayLike = 0.0, **options: Any
    ) -> None:
        mesh, halo = space.mesh, Workspace.of(space).halo(space)
        dimension, cells = mesh.topology.dim, space.dofmap.list
        owned = np.arange(mesh.topology.index_map(dimension).size_local, dtype=np.int32)
        numbers = np.full(len(cells), np.nan)
        mesh.topology.create_connectivity(dimension, dimension)
        with collectively(mesh.comm):
            if len(space.value_shape) or space.ufl_element().is_mixed:
                raise ValueError("A piecewise constant field needs a scalar space.")
            if callable(regions):
                numbers[owned] = regions(compute_midpoints(mesh, dimension, owned).T)
            elif isinstance(regions, MeshTags) and regions.dim == dimension:
                numbers[regions.indices] = regions.values
            if not (numbers[owned] == np.round(numbers[owned])).all():
                raise ValueError(
                    "regions must give every cell a whole number, as cell tags or as a function "
                    "of x."
                )
        numbers = numbers[owned]
        self.tags = np.unique(np.concatenate(mesh.comm.allgather(np.unique(numbers)))).astype(int)
        # An entry that several regions share belongs to the last of them.
        region = np.zeros(halo.size, int)
        np.maximum.at(region, cells[owned], np.searchsorted(self.tags, numbers)[:, None])
        places = halo.collect(region, np.maximum), np.arange(halo.owned)
        modes = csr_array((np.ones(halo.owned), places), shape=(len(self.tags), halo.owned))
        super().__init__(space, modes, 0.0, value, **options)


class KarhunenLoeve(FieldCoefficients):
    """The leading modes of a Gaussian field, with standard normal coefficients. Collective.

    Args:
        prior: Such as `Matern`. Like it, the expansion is of the logarithm where the Field has
            `log=True`.
        terms: The number of modes.
        tolerance: The relative error that is allowed in each eigenvalue.

    Attributes:
        eigenvalues: The largest eigenvalues of the covariance operator, one for each mode.
        modes: The eigenfunctions, orthonormal in L², times the roots of their eigenvalues.
        prior: The standard normal prior of the coefficients, for the Problem.
    """

    def __init__(self, prior: Any, terms: int, *, tolerance: float = 1e-8) -> None:
        if not (isinstance(prior, Quadratic) and isinstance(prior, OnField)):
            raise TypeError(
                f"KarhunenLoeve takes the prior of a field, like Matern, not {prior!r}."
            )
        V = prior.space
        halo, mass = Workspace.of(V).halo(V), mass_matrix(V)
        if not (isinstance(terms, int | np.integer) and 1 <= terms <= halo.total):
            raise ValueError(f"terms must be a whole number from 1 to {halo.total}, not {terms}.")
        self._measure = GaussianMeasure(prior, Space(halo.comm, {"field": Field(V).block}))
        self._mass = lambda x: halo.collect(mass.apply(halo.spread(x)))
        covariance, space = self._measure.covariance, self._measure.space
        spectrum = eigenpairs(self._mass, covariance, space, rank=terms, tolerance=tolerance)
        if not spectrum.converged:
            raise ValueError(
                "The modes did not converge. Raise the tolerance, or the prior's length."
            )
        super().__init__(V, spectrum.vectors, prior.mean, 0.0)
        self.eigenvalues, self.prior, self._duals = spectrum.values, Normal(0, 1), spectrum.duals

    def coefficients(self, field: Any) -> Array:
        """The coefficients that come nearest in L² to a field, given like the value of a Field."""
        deviation = entries_of(self.space, field) - self.offset
        return self._measure.space.pair(self._duals, deviation)

    def captured(self, samples: int = 64) -> float:
        """The share of the prior's variance that the modes hold. The rest is found by sampling."""
        space = self._measure.space
        rows = self._measure.correlate(space.normal(0, samples))
        rows -= space.pair(rows, self._duals) @ self.modes
        rest = space.pair_rows(self._mass(rows), rows).mean()
        return float(self.eigenvalues.sum() / (self.eigenvalues.sum() + rest))


def parameterize(model: Model, /, **expansions: FieldCoefficients) -> Parameterized:
    """The model with the named Fields replaced by the coefficients of expansions. Collective.

    The Fields' own starting values and bounds no longer apply. Nothing is compiled.
    """
    check_names(expansions, model.parameters)
    for name, expansion in expansions.items():
        field = model.parameters[name]
        fits = isinstance(expansion, FieldCoefficients) and isinstance(field, Field)
        if not fits or field.space != expansion.space:
            raise ValueError(
                f"{name!r} must be a Field, and be given a PiecewiseConstant or KarhunenLoeve on "
                "that Field's function space."
            )
    return Parameterized(model, expansions)
