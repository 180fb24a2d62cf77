"""The same equations on elements of a higher degree, which show the error of a model's own.

The mesh stays, so the user's tags, measures and Functions and the unknown fields all remain valid.
The forms are rewritten from what the user's functions gave when the model was built. Calling those
functions again would be wrong, since a variable that they close over may have moved on since.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from ufl import classes
from ufl.algorithms import (
    estimate_total_polynomial_degree,
    expand_derivatives,
    extract_coefficients,
    extract_type,
)

from fem_inverse.runtime.memory import check_memory
from fem_inverse.stepping.timeline import Phase

from .boundary import Dirichlet, dirichlet_on
from .forms.blocks import BlockSpace, argument_in, is_real, path_to, spaces_of
from .forms.elements import components, leaves
from .forms.series import written_out
from .forms.stand_ins import StandIn, StandInSpace
from .forms.symbolic import Expr, Form, by_terminal
from .forms.symbols import Symbols
from .forms.workspace import Workspace
from .interfaces import DEGREE_FOR_JUMPS, switches
from .periodic import Periodic

HIGHEST_RISE = 2
"""The most degrees that the check adds. Explicit steps are made short enough for as many."""
FAMILIES = ("P", "DPC", "serendipity", "RT", "BDM", "N1E", "N2E", "Regge", "HHJ")
"""The families of Basix that have an element of every higher degree."""
LENGTHS = (
    classes.CellDiameter,
    classes.Circumradius,
    classes.MinCellEdgeLength,
    classes.MaxCellEdgeLength,
)
FACET_LENGTHS = (classes.MinFacetEdgeLength, classes.MaxFacetEdgeLength, classes.CellVolume)
"""Further measures of a cell's size in integrals over facets. The volume serves there as a length,
once it is divided by the facet's area."""
BYTES_PER_ENTRY = 60
"""For an entry of the cell matrices: its indices, a few matrices, and the solver's own copy."""
MULTIGRID_FILL = 4
"""The levels of algebraic multigrid hold a few times the entries of the matrix."""
LARGEST_SECOND_MODEL = 1e8
"""The most entries in the factors of a model that is two degrees higher. So many take some
tens of seconds to make, and that model only adds a third or less to the error that is found."""


def raised(element: Any, degrees: int) -> Any:
    """The element that is so many degrees higher, in each of its parts."""
    if element.is_mixed:
        return basix.ufl.mixed_element([raised(part, degrees) for part in element.sub_elements])
    if element.sub_elements:
        shape = (element.cell.topological_dimension,) * 2
        shape = shape if element.is_symmetric else element.reference_value_shape
        part = raised(element.sub_elements[0], degrees)
        return basix.ufl.blocked_element(part, shape, symmetry=element.is_symmetric or None)
    if element.is_quadrature and (element.degree or 0) > 0:
        # Products of two functions of the higher degree need a rule that is twice as much higher.
        return basix.ufl.quadrature_element(element.cell_type, degree=element.degree + 2 * degrees)
    if element.is_quadrature or element.is_real:
        raise NotImplementedError(
            "a part of the state has no basis functions whose degree can rise"
        )
    family, cell = element.element_family, element.cell_type
    if family.name in FAMILIES:
        degree = element.degree + degrees
        return basix.ufl.element(family, cell, degree, discontinuous=element.discontinuous)
    if element.map_type != basix.MapType.identity or family.name == "bubble":
        raise NotImplementedError("an element of the state has no counterpart of a higher degree")
    # Bubbles, macro elements and Crouzeix-Raviart are chosen to be stable beside a pressure.
    # Lagrange elements that are one more degree higher are so too, and have no locking.
    shape = element.reference_value_shape
    return basix.ufl.element("P", cell, _full_degree(element) + 1 + degrees, shape=shape or None)


def _full_degree(element: Any) -> int:
    """The highest degree up to which an element holds all polynomials, or at least 1.

    Basix records none for a sum of elements, so the polynomials are counted.
    """
    if element.embedded_subdegree > 0:
        return int(element.embedded_subdegree)
    size = element.dim // int(np.prod(element.reference_value_shape))
    count = lambda degree: basix.ufl.element("P", element.cell_type, degree).dim
    return max(n for n in range(1, element.embedded_superdegree + 1) if n == 1 or count(n) <= size)


def degree_of(V: fem.FunctionSpace) -> int:
    """The highest degree of the polynomials in any part of a space."""
    parts = [leaf.element for leaf in components(V)]
    return int(max((p.embedded_superdegree for p in parts if not p.is_quadrature), default=0))


def _check_size(mesh: Any, element: Any, degrees: int) -> None:
    """Refuse an element whose matrices would not fit in memory, or take too long. Collective."""
    cells, dimension = mesh.topology.index_map(mesh.topology.dim), mesh.topology.dim
    # Entries couple neighbouring cells too, if some part is discontinuous.
    broken = any(leaf.element.discontinuous for leaf in leaves(element))
    entries = element.dim**2 * (1 + broken * (dimension + 1))
    # Nested dissection multiplies the entries by about this factor. Large Lagrange spaces in 3D are
    # solved by multigrid instead.
    fill = [1, np.log2(cells.size_global + 1) / 2, cells.size_global ** (1 / 3) / 2][dimension - 1]
    if dimension == 3 and not (broken or element.is_mixed) and element.family_name == "P":
        fill = min(fill, MULTIGRID_FILL)
    what = f"a model of degree {element.embedded_superdegree}"
    check_memory(mesh.comm, cells.size_local * entries * (BYTES_PER_ENTRY + 8 * fill), what, "")
    if degrees > 1 and cells.size_global * entries * fill > LARGEST_SECOND_MODEL:
        raise NotImplementedError(f"{what} would take too long")


class Enrichment:
    """A function space of a higher degree, for all models on the original one. Collective.

    Attributes:
        original, V: The two spaces.
        degrees: By how much the degree is higher.
    """

    def __init__(self, original: fem.FunctionSpace, degrees: int) -> None:
        self.original, self.degrees = original, degrees
        if not isinstance(original, BlockSpace):
            self.V = self._richer(original)
            return
        parts = [V.clone() if is_real(V) else self._richer(V) for V in original.parts]
        self.V = Workspace.of(ufl.MixedFunctionSpace(*parts)).V

    def _richer(self, V: fem.FunctionSpace) -> Any:
        element = raised(V.ufl_element(), self.degrees)
        _check_size(V.mesh, element, self.degrees)
        return fem.functionspace(V.mesh, element)

    @classmethod
    def of(cls, V: fem.FunctionSpace, degrees: int) -> "Enrichment":
        """The one that is kept with the space, so that its forms are compiled only once."""
        return Workspace.of(V).keep(("enrichment", degrees), lambda: cls(V, degrees))

    def symbols(self, original: Symbols) -> "RicherSymbols":
        """The counterparts of one model's symbols."""
        return RicherSymbols(self, original)


class RicherSymbols(Symbols):
    """The symbols of a richer model, and the translation of a model's forms into them."""

    def __init__(self, enrichment: Enrichment, original: Symbols) -> None:
        self.enrichment, self.original = enrichment, original
        homes = {name: self._home(home) for name, home in original.homes.items()}
        super().__init__(Workspace.of(enrichment.V), homes)
        self._counterparts = {old: self.variables[n] for n, old in original.variables.items()}
        self._counterparts[original.t] = self.t
        self._counterparts[argument_in(enrichment.original, 0)] = argument_in(enrichment.V, 0)
        self._counterparts = by_terminal(self._counterparts)

    def _home(self, home: Any) -> Any:
        """A stand-in for a function on another mesh gets a higher degree too."""
        if not isinstance(home, StandInSpace):
            return home
        return home.transfer.richer(self.enrichment.degrees, degree_of(self.enrichment.V)).space

    def call(self, function: Callable[..., Any] | Any, what: str, *signatures: str) -> Any:
        return self.translated(self.original.recall(function, what, *signatures))

    def translated(self, value: Any) -> Any:
        """A form, an expression or a list of them in the richer symbols. Numbers are kept."""
        if isinstance(value, list | tuple):
            return [self.translated(part) for part in value]
        if isinstance(value, ufl.Form):
            return ufl.Form([self._integral(integral) for integral in value.integrals()])
        return self._expression(value) if isinstance(value, classes.Expr) else value

    def residual(self, form: Form) -> Form:
        """The translation of a weak form, provided that it can hold for a higher degree."""
        in_cells = [V for V in spaces_of(self.enrichment.original) if not is_real(V)]
        in_cells = [V for V in in_cells if V.mesh.topology.dim == self.workspace.mesh.topology.dim]
        degrees = [leaf.element.degree for V in in_cells for leaf in components(V)]
        if form.integrals_by_type("interior_facet") and 0 in degrees:
            raise NotImplementedError(
                "the form is one of finite volumes, which need not hold for a higher degree"
            )
        return self.translated(form)

    def conditions(self, bcs: Sequence[Dirichlet | Periodic]) -> list[Dirichlet | Periodic]:
        """The same conditions on the richer space."""
        old, new = self.enrichment.original, self.enrichment.V
        subspace = lambda bc: reduce(lambda V, i: V.sub(i), path_to(old, bc.space), new)
        return [
            replace(bc, space=subspace(bc))
            if isinstance(bc, Periodic)
            else dirichlet_on(subspace(bc), bc.value, *bc.entities)
            for bc in bcs
        ]

    def _expression(self, expression: Expr) -> Expr:
        expression = written_out(expression, self.original.workspace.owns)
        for known in extract_coefficients(expression):
            if isinstance(known, StandIn) and known not in self._counterparts:
                self._counterparts[known] = known.in_space(self._home(known.function_space))
        return ufl.replace(expression, self._counterparts)

    def _integral(self, integral: ufl.Integral) -> ufl.Integral:
        integrand = ufl.replace(self._expression(integral.integrand()), self._sizes(integral))
        return integral.reconstruct(integrand=integrand, metadata=self._rule(integral, integrand))

    def _sizes(self, integral: ufl.Integral) -> dict[Expr, Expr]:
        """The sizes of the cells, as small as the higher degree makes them in effect.

        On facets they divide a penalty, which must grow like p (p + 1) for the form to stay
        coercive. In cells they scale a stabilisation, whose error must shrink to be seen.
        """
        old, new = degree_of(self.enrichment.original), degree_of(self.enrichment.V)
        kinds, factor = list(LENGTHS), 0.5**self.enrichment.degrees
        if "facet" in integral.integral_type():
            kinds, factor = [*LENGTHS, *FACET_LENGTHS], max(old * (old + 1), 1) / (new * (new + 1))
        found = extract_type(integral.integrand(), tuple(kinds))
        return {size: factor * size for size in found}

    def _rule(self, integral: ufl.Integral, integrand: Expr) -> dict[str, Any]:
        """The metadata, with a Gauss rule that is as much more exact as a new integrand needs."""
        data = [f for f in extract_coefficients(integral) if f not in self._counterparts]
        if any(leaf.element.is_quadrature for f in data for leaf in leaves(f.ufl_element())):
            raise NotImplementedError("a quadrature element fixes the points of integration")
        given = integral.metadata()
        metadata = {key: value for key, value in given.items() if "quadrature" not in key}
        degree = given.get("quadrature_degree", -1)
        if degree >= 0 and given.get("quadrature_rule", "default") == "default":
            least = 2 * degree_of(self.enrichment.V)  # for the mass matrix
            metadata["quadrature_degree"] = max(degree + 2 * self.enrichment.degrees, least)
        if _may_be_rough(integrand):
            dimension = integral.ufl_domain().topological_dimension
            dimension -= "facet" in integral.integral_type()
            dense = DEGREE_FOR_JUMPS[dimension] * (1 + self.enrichment.degrees)
            usual = metadata.get("quadrature_degree")
            usual = usual or estimate_total_polynomial_degree(expand_derivatives(integrand))
            metadata["quadrature_degree"] = max(dense, usual)
        return metadata


def _may_be_rough(integrand: Expr) -> bool:
    """Whether an integrand can jump or peak within a cell, as a comparison or exp(-x²) can."""
    functions = extract_type(integrand, classes.MathFunction)
    of_position = any(extract_type(f, classes.SpatialCoordinate) for f in functions)
    return of_position or bool(switches(integrand))


def halvings_for_stability(V: Any, phase: Phase) -> int:
    """How often a phase's steps must be halved to stay as stable at the highest degree.

    The largest eigenvalue of a derivative grows like (p + 1)². A form with fluxes between cells is
    taken to be of first order, and any other of second. For a wave the square root of that counts,
    and a factor of two for a mass that can no longer be lumped. Implicit steps need no halving.
    """
    if phase.grid is None or phase.adaptive or not phase.traits.explicit:
        return 0
    residual: Any = phase.equation.residual
    growth = 1 + HIGHEST_RISE / (degree_of(V) + 1)
    if phase.inertia:
        return int(np.ceil(np.log2(2 * growth**2)))
    return int(np.ceil(np.log2(growth ** (2 if residual.facets else 4))))
