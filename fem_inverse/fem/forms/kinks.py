"""The kinks of a model, such as those of ReLU, and the models that stand in for it near them.

Each max or min is `b ± max(s, 0)`, with a switching function `s`. The stand-ins rewrite that term
about a reference solution, and keep the model's conditions, solvers and observations.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from fem_inverse.fem.fields import Field, function_of, mass_matrix
from fem_inverse.spaces import Array, allsum
from fem_inverse.stepping.steps import RATE, STATE, Variable

from . import symbolic
from .interpolation import interpolation, is_nodal
from .operators import FormOperator
from .symbolic import Expr

Values = Mapping[str, Array]
TOUCHING = 1e-6
"""Nearer to a kink than this, relative to `scale`, a smooth method cannot tell the sides apart."""


def _sign(kink: Expr) -> int:
    return 1 if isinstance(kink, ufl.classes.MaxValue) else -1


def _switch(kink: Expr) -> Expr:
    a, b = kink.ufl_operands
    return _sign(kink) * (a - b)


class Kinks:
    """The kinks of one equation of a model. Collective."""

    def __init__(self, model: Any, equation: Any) -> None:
        operator: FormOperator = equation.residual
        self.model, self.operator, self.symbols = model, operator, operator.symbols
        self.workspace = operator.workspace
        self.halo = self.workspace.halo(model.V)
        used = {n: s for n, s in self.symbols.variables.items() if n in operator.variables}
        self.variables = used | {STATE: self.symbols.u}
        self.reference, self.probe = (
            {name: self._like(symbol) for name, symbol in self.variables.items()} for _ in range(2)
        )
        self.band, self.width, self.shift = (self._like(self.symbols.t) for _ in range(3))
        self.time = 0.0
        # A cell whose dofs are all prescribed may lie on a kink for ever, and does no harm.
        self.movable, parameters = self._like(self.symbols.u), self.symbols.p.values()
        self.movable.x.array[:] = 1.0
        direct = any(symbolic.kinks(i.integrand(), parameters) for i, _ in operator.kinks)
        if not direct and not any(g.variables for g in equation.boundary):
            self.movable.x.array[equation.fixed] = 0.0

    def _like(self, symbol: Expr) -> Expr:
        if isinstance(symbol, fem.Function):
            return fem.Function(symbol.function_space)
        return fem.Constant(self.workspace.mesh, np.zeros(symbol.ufl_shape))

    def _load(self, places: Mapping[Variable, Expr], values: Mapping[Any, Any]) -> None:
        for name, place in places.items():
            if isinstance(place, fem.Function):
                place.x.array[: self.workspace.halo(place.function_space).owned] = values[name]
            else:
                place.value.reshape(-1)[:] = values[name]

    def _at(self, places: Mapping[Variable, Expr], kink: Expr) -> Expr:
        return ufl.replace(_switch(kink), {self.variables[n]: p for n, p in places.items()})

    def _near(self, kink: Expr) -> Any:
        return ufl.le(abs(self._at(self.reference, kink)), self.band)

    def _integrals(self, integrands: Callable[[list[Expr]], list[Expr]]) -> Callable[[], Array]:
        """Integrals of functions of the kinks, at the quadrature points that the model uses."""
        rows = [
            [integral.reconstruct(integrand=integrand) for integrand in integrands(kinks)]
            for integral, kinks in self.operator.kinks
        ]
        operator = FormOperator(self.symbols, [ufl.Form(list(c)) for c in zip(*rows, strict=True)])

        def values() -> Array:
            local: Any = operator.bind({}).on(np.array([self.time]), None, True).value()  # type: ignore[arg-type]
            return allsum(self.workspace.comm, local[0, 0])

        return values

    def _on_kink(self, kinks: list[Expr]) -> Expr:
        one = ufl.conditional(ufl.inner(self.movable, self.movable) > 1e-20, 1.0, 0.0)
        return reduce(lambda rest, k: ufl.conditional(self._near(k), one, rest), kinks, 0.0)

    @cached_property
    def _sizes(self) -> Callable[[], Array]:
        def integrands(kinks: list[Expr]) -> list[Expr]:
            pairs = [(self._at(self.reference, k), self._at(self.probe, k)) for k in kinks]
            squares = sum(s**2 + (s - rest) ** 2 for s, rest in pairs) / len(kinks)
            return [squares, ufl.as_ufl(1.0), self._on_kink(kinks)]

        return self._integrals(integrands)

    def center(self, state: Array, values: Values, rate: Array | float = 0.0) -> float:
        """Take a solution as the reference, and give the typical size of the switches there."""
        self._load(self.reference, {**self.model.fixed, **values, STATE: state, RATE: rate})
        self._load(self.probe, dict.fromkeys(self.variables, 0.0))
        squares, volume, _ = self._sizes()
        return float(np.sqrt(squares / volume))

    def touches(self, state: Array, values: Values, rate: Array, time: float) -> bool:
        """Whether this solution lies on a kink at some quadrature point."""
        self.time = time
        return self.measure(TOUCHING * self.center(state, values, rate)) > 0

    def measure(self, band: float) -> float:
        """The measure of the set where the reference is within `band` of a kink."""
        self.band.value = band
        return float(self._sizes()[2])

    def overlap(self, band: float, active: Values) -> tuple[float, float]:
        """The measure of the active set, and of its part within `band` of a kink."""
        self.band.value = band
        fields = {n: p for n, p in self.model.parameters.items() if isinstance(p, Field)}
        marks = [function_of(p.space, active[n], n) for n, p in fields.items()]
        parts = [mark[i] if i else mark for mark in marks for i in np.ndindex(mark.ufl_shape)]
        if not parts:
            return 0.0, 0.0
        mark = reduce(ufl.max_value, parts)
        whole, shared = self._integrals(lambda kinks: [mark, mark * self._on_kink(kinks)])()
        return float(whole), float(shared)

    def _stand_in(self, rectify: Callable[[Expr, Expr, Expr], Expr]) -> Any:
        """The model with `rectify(kink, s, s0)` for max(s, 0), where `s0` is at the reference."""
        found = {kink for _, kinks in self.operator.kinks for kink in kinks}
        z, test = self.operator.z, ufl.TestFunction(self.model.V)

        def rule(node: Expr, operands: list[Expr]) -> Expr | None:
            if node not in found:
                return test if node is z else None
            s = _sign(node) * (operands[0] - operands[1])
            return operands[1] + _sign(node) * rectify(node, s, self._at(self.reference, node))

        residual = FormOperator(self.symbols, symbolic.rewrite(self.operator.functional, rule))
        equation = replace(self.model.phases[0].equation, residual=residual)
        if is_nodal(self.model.V):
            guess = interpolation(self.symbols, self.reference[STATE], self.model.V)
            equation = replace(equation, guess=guess)
        return self.model.with_equation(equation)

    def _positive(self, s: Expr) -> Expr:
        return ufl.conditional(s > 0, s, 0.0)

    def _blend(self, s: Expr, below: Expr, between: Expr, above: Expr) -> Expr:
        inner = ufl.conditional(s < -self.width, below, between)
        return ufl.conditional(s > self.width, above, inner)

    @cached_property
    def smoothed(self) -> Any:
        """The model whose kinks within `band` are rounded over `width`; the others keep a side."""

        def rounded(s: Expr) -> Expr:
            return self._blend(s, 0.0, (s + self.width) ** 2 / (4 * self.width), s)

        def rectify(kink: Expr, s: Expr, s0: Expr) -> Expr:
            near = rounded(s) - rounded(s0) + self._positive(s0)
            return ufl.conditional(self._near(kink), near, ufl.conditional(s0 > 0, s, 0.0))

        return self._stand_in(rectify)

    @cached_property
    def linearized(self) -> Any:
        """The model whose kinks are straight. Within `band`, `choose` sets their slopes."""

        def rectify(kink: Expr, s: Expr, s0: Expr) -> Expr:
            side = self._at(self.probe, kink) - self.shift * s0
            chosen = self._blend(side, 0.0, (side + self.width) / (2 * self.width), 1.0)
            slope = ufl.conditional(self._near(kink), chosen, ufl.conditional(s0 > 0, 1.0, 0.0))
            return self._positive(s0) + slope * (s - s0)

        return self._stand_in(rectify)

    def smooth(self, band: float, width: float) -> None:
        self.band.value, self.width.value = band, width

    def choose(self, state: Array, values: Values, band: float, width: float | None) -> None:
        """Take the slopes of the rounded kinks at a probe, or without `width` of its side."""
        self._load(self.probe, {**self.model.fixed, **values, STATE: state})
        self.smooth(band, width or 1e-100)
        self.shift.value = float(width is None)

    def reaction(self, multiplier: Array) -> Array:
        """`multiplier · ∂F/∂u` for the slopes as chosen, scaled so that its 2-norm is in L²."""
        equation = self.linearized.phases[0].equation
        local = {n: self._local(place) for n, place in self.reference.items()}
        state = local.pop(STATE)[None, None]
        at = equation.residual.bind(local).on(np.zeros(1), lambda slot: state, True)
        load = at.adjoint(self.halo.spread(multiplier)[None, None], [STATE], True)[STATE][0, 0]
        load[equation.fixed] = 0.0
        mass = self.halo.collect(mass_matrix(self.model.V).local.diagonal())
        return self.halo.collect(load) / np.sqrt(mass)

    def _local(self, place: Expr) -> Array:
        if isinstance(place, fem.Constant):
            return place.value.flatten()
        halo = self.workspace.halo(place.function_space)
        return halo.spread(place.x.array[: halo.owned].copy())

    def function(self, state: Array) -> fem.Function:
        return function_of(self.model.V, state, "derivative")


def kinks_of(model: Any) -> Kinks | None:
    """The kinks of a steady model, if it has any."""
    if all(not phase.equation.residual.kinks for phase in model.phases):
        return None
    if len(model.phases) > 1 or model.phases[0].grid is not None:
        raise ValueError(
            "The nonsmooth methods need a Steady model. For a transient one, take a smooth "
            "activation such as softplus."
        )
    return Kinks(model, model.phases[0].equation)


def on_kink(model: Any, values: Values) -> bool:
    """Whether the solution at these parameters touches a kink, at any step. Collective."""
    equations = [phase.equation for phase in model.phases]
    kinks = {equation: Kinks(model, equation) for equation in equations if equation.residual.kinks}
    owned = model.workspace.halo(model.V).owned
    for piece in model.trajectory(**values).forward_pieces() if kinks else ():
        window, states = piece.segment.window, piece.segment.states
        if (found := kinks.get(window.equation)) is not None:
            slots = [window.gather(slot, states)[:, 0, :owned] for slot in (STATE, RATE)]
            for state, rate, time in zip(*slots, window.times, strict=True):
                if found.touches(state, values, rate, time):
                    return True
    return False
