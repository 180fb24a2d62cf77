"""A UFL form as an operator `F(u, u_t, p, t)` with all its derivatives.

The form is kept as the functional `z · F`, so that each derivative is a second derivative of that.
Its terms are sorted by what they depend on. This is the one place that reads structure from forms.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ufl
from dolfinx import fem

from fem_inverse.fem.series import Series
from fem_inverse.problem.unknowns import Named
from fem_inverse.spaces import Array
from fem_inverse.stepping.steps import RATE, SLOTS, STATE, Variable

from . import symbolic
from .calculus import differentiate, may_be_steep, normalize
from .derivatives import Mixed, Vector, entries
from .evaluation import BoundForm
from .symbolic import Expr, Form, inputs, substitute
from .workspace import Workspace


class Symbols:
    """What the user's functions are called with: `u`, `u_t`, `p` and `t`."""

    def __init__(self, workspace: Workspace, homes: Mapping[str, Any]) -> None:
        self.workspace = workspace
        self.u, self.u_t = (workspace.symbol(role, workspace.V) for role in ("u", "u_t"))
        self.t = workspace.symbol("t", ())
        self.p = Named({name: workspace.symbol(("p", name), home) for name, home in homes.items()})
        self.variables: dict[Variable, Expr] = {STATE: self.u, RATE: self.u_t}
        self.variables.update(self.p.items())

    def call(self, function: Any, what: str, *signatures: str) -> Any:
        """Call a user's function with the signature that has its number of arguments."""
        if isinstance(function, ufl.core.expr.Expr | ufl.Form) or not callable(function):
            return function
        arguments = inspect.signature(function).parameters.values()
        needed = sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)
        known = vars(self) | {"v": ufl.TestFunction(self.workspace.V)}
        for names in (signature.split(", ") for signature in signatures):
            if len(names) == needed:
                return function(*(known[name] for name in names))
        choices = " or ".join(f"({signature})" for signature in signatures)
        raise TypeError(
            f"The function for {what} takes {needed} arguments. It must take {choices}."
        )


@dataclass(eq=False)
class Part:
    """Terms that share their structure. `slot` is set if they are a fixed matrix times it."""

    functional: Form
    slot: int | None = None
    derivatives: dict[tuple[int, int], Mixed] = field(default_factory=dict)


class FormOperator:
    """An operator from a form with a test function, or from a list of functionals. Collective.

    Args:
        scale: Factors for the entries of the output.
    """

    def __init__(
        self, symbols: Symbols, form: Form | list[Form], scale: Array | None = None
    ) -> None:
        self.symbols, self.workspace, self.scale = symbols, symbols.workspace, scale
        self.z, functional = self._weigh(form)
        self.size = entries(self.z)
        self.functional = functional
        # The user's own Functions and Constants are read afresh for each point, and then kept.
        own = [symbol for symbol in inputs(functional) if not self.workspace.owns(symbol)]
        self.known = {self._stand_in(number, data): data for number, data in enumerate(own)}
        if own:
            functional = substitute(functional, {data: s for s, data in self.known.items()})
        self.clocked: dict[Expr, Callable[[Array], Array]] = {symbols.t: lambda t: t[:, None]}
        self.clocked |= {s: data.at for s, data in self.known.items() if isinstance(data, Series)}
        present = set(inputs(functional))
        self.variables = {name for name, symbol in symbols.variables.items() if symbol in present}
        self.facets = functional is not None and bool(
            functional.integrals_by_type("interior_facet")
        )
        self.steep = functional is not None and any(
            may_be_steep(power)
            for power in ufl.algorithms.extract_type(
                functional, (ufl.classes.Power, ufl.classes.Sqrt)
            )
        )
        self.parts, self.source, self.rest = self._sort(functional)
        self._linear: dict[tuple[int, ...], bool] = {}
        self._mixed: dict[tuple[int, int], list[tuple[Part, Mixed, bool]]] = {}

    @cached_property
    def kinks(self) -> list[tuple[ufl.Integral, list[Expr]]]:
        """The cell integrals that hold a max or min of the variables, as ReLU is, with those."""
        cells = self.functional.integrals_by_type("cell") if self.functional else ()
        found = [(i, symbolic.kinks(i.integrand(), self.symbols.variables.values())) for i in cells]
        return [(integral, nodes) for integral, nodes in found if nodes]

    def _weigh(self, form: Form | list[Form]) -> tuple[Expr, Form | None]:
        workspace = self.workspace
        if form is None:
            return workspace.symbol("z", workspace.V), None
        if isinstance(form, list):
            z = workspace.symbol("z", (len(form),))
            integrals = [
                integral.reconstruct(integrand=z[number] * integral.integrand())
                for number, functional in enumerate(map(normalize, form))
                for integral in (functional.integrals() if functional else ())
            ]
            functional = symbolic.form_of(integrals)
        else:
            (test,) = form.arguments()
            z = workspace.symbol("z", test.ufl_function_space())
            functional = normalize(form, [self.symbols.u, self.symbols.u_t])
            functional = functional and substitute(functional, {test: z})
        return z, functional and workspace.check_measures(functional)

    def _stand_in(self, number: int, data: Expr) -> Expr:
        if not isinstance(data, fem.Function | fem.Constant):
            raise TypeError(f"The form holds {data!r}, which has no values. Use a fem.Function.")
        if isinstance(data, fem.Function) and len(data.function_space.component()):
            raise TypeError("A form cannot hold w.sub(i). Use ufl.split(w)[i], or collapse it.")
        home = data.function_space if isinstance(data, fem.Function) else data.ufl_shape
        return self.workspace.symbol(("known", number), home)

    def _sort(self, functional: Form | None) -> tuple[list[Part], Vector | None, Vector | None]:
        """Split off what is free of the state, and what is a fixed matrix times `u` or `u_t`."""
        slots = [self.symbols.u, self.symbols.u_t]
        sources, rest = [], []
        products: list[list[Form]] = [[], []]
        for term in symbolic.terms(functional) if functional else ():
            slopes = [differentiate(term, s, self.workspace.twin(s, "d")) for s in slots]
            moving = {symbol for slope in slopes for symbol in inputs(slope)}
            if moving & {*slots, *self.clocked} or _switches(term, slots):
                rest.append(term)
                continue
            sources.append(substitute(term, {s: ufl.zero(*s.ufl_shape) for s in slots}))
            for found, slope, s in zip(products, slopes, slots, strict=True):
                found.append(slope and substitute(slope, {self.workspace.twin(s, "d"): s}))
        source, remainder = symbolic.total(sources), symbolic.total(rest)
        parts = [Part(symbolic.total(found), slot) for slot, found in enumerate(products)]
        parts = [part for part in (*parts, Part(source), Part(remainder)) if part.functional]
        self._switching = [s for s in SLOTS if remainder and _switches(remainder, [slots[s]])]

        def vector(part: Form | None) -> Vector | None:
            form = differentiate(part, self.z, self.workspace.argument(self.z, 0))
            return form and Vector(self.workspace, form, self.z)

        return parts, vector(source), vector(remainder)

    def mixed(self, output: Expr, source: Expr) -> list[tuple[Part, Mixed, bool]]:
        """The second derivatives that do not vanish, and whether each is to be transposed."""
        key = (id(output), id(source))
        if key not in self._mixed:
            order = [id(s) for s in (self.z, *self.symbols.variables.values())]
            transpose = order.index(id(output)) > order.index(id(source))
            row, column = (source, output) if transpose else (output, source)
            facets = self.facets and any(column is self.symbols.variables[s] for s in SLOTS)
            found = []
            for part in self.parts:
                if (id(row), id(column)) not in part.derivatives:
                    linear = [self.z] + (
                        [] if part.slot is None else [self.symbols.variables[part.slot]]
                    )
                    mixed = Mixed(self.workspace, part.functional, row, column, linear, facets)
                    part.derivatives[id(row), id(column)] = mixed
                found.append((part, part.derivatives[id(row), id(column)], transpose))
            self._mixed[key] = [entry for entry in found if not entry[1].vanishes]
        return self._mixed[key]

    def _slope_inputs(self, slots: Iterable[int]) -> set[Expr]:
        slopes = [self.mixed(self.z, self.symbols.variables[slot]) for slot in slots]
        return {symbol for found in slopes for _, mixed, _ in found for symbol in mixed.inputs}

    def has_constant_slopes(self, slots: Iterable[int]) -> bool:
        """Whether its derivatives in these slots are the same at all levels."""
        return self._slope_inputs(slots).isdisjoint(
            [self.symbols.u, self.symbols.u_t, *self.clocked]
        )

    def is_linear(self, slots: Iterable[int]) -> bool:
        key = tuple(slots)
        if key not in self._linear:
            curved = self._slope_inputs(key) & {self.symbols.variables[slot] for slot in key}
            self._linear[key] = not curved and not set(key).intersection(self._switching)
        return self._linear[key]

    def bind(self, parameters: Mapping[str, Array]) -> BoundForm:
        values = {self.symbols.p[n]: v for n, v in parameters.items() if n in self.variables}
        for symbol, data in self.known.items():
            if isinstance(data, fem.Constant):
                values[symbol] = data.value.flatten()
            else:
                halo = self.workspace.halo(data.function_space)
                values[symbol] = halo.spread(data.x.array[: halo.owned].copy())
        return BoundForm(self, values)


def _switches(form: Form, symbols: list[Expr]) -> bool:
    """Whether a condition looks at these symbols: a jump that no derivative would reveal."""
    conditions = ufl.algorithms.extract_type(form, ufl.classes.Condition)
    found = {s for c in conditions for s in ufl.algorithms.extract_coefficients(c)}
    return bool(found.intersection(symbols))
