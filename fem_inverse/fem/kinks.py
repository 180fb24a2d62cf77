"""The kinks of a model, such as those of ReLU, and the models that stand in for it near them.

A max, min or abs can be written as `b ± max(s, 0)`, with a switching function `s` that is zero on
the kink. The nonsmooth methods need two models that replace `max(s, 0)` near a reference solution:
one rounds it off, and one makes it a straight line. Both keep the model's conditions, solvers and
observations. `switches` finds the kinks.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import ufl
from dolfinx import fem
from ufl.algorithms import extract_coefficients
from ufl.corealg.traversal import traverse_unique_terminals

from fem_inverse.errors import SolveError
from fem_inverse.problem.observations import Observation
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, allsum
from fem_inverse.stepping.steps import RATE, STATE, Variable

from .fields import Field, entries_of, function_of, mass_matrix
from .forms import symbolic
from .forms.interpolation import Interpolation, is_nodal
from .forms.operators import FormOperator
from .forms.stand_ins import StandInSpace
from .forms.switches import Kink, branches
from .forms.symbolic import Expr, Parts, by_terminal, parts_of
from .point_measure import anchor_of
from .sensors.expressions import PointOperator

Values = Mapping[str, Array]
TOUCHING = 1e-6
"""Nearer to a kink than this, relative to the typical size of the switch, a smooth method
cannot tell the sides apart."""
CHANCE = 100 * TOUCHING
"""A state that merely crosses a kink is that near to it on a share of the domain of about
`TOUCHING`. It rests on the kink if the share is much larger."""
FEW_POINTS = 0.02
"""What takes the place of `CHANCE` for a return mapping. An optimum often has a few quadrature
points just at yield, which the descent allows for. Even on a coarse mesh their share is lower."""
NUDGE = 1e-3
"""A relative change of the unknowns that moves a switch well out of the band of `TOUCHING`."""


class Kinks:
    """The kinks in one operator: an equation's residual, a boundary value or a reading. Collective.

    Attributes:
        reference: The state and unknowns about which the kinks are examined and rewritten.
        probe: A second state and unknowns, which choose the side of a kink that is touched.
        band: A kink whose switch is smaller than this at the reference counts as touched.
        width: The values of the switch over which a kink is rounded.
    """

    def __init__(self, model: Any, equation: Any, operator: FormOperator) -> None:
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
        free = np.ones(self.halo.size)
        direct = any(
            set(parameters).intersection(traverse_unique_terminals(kink.switch))
            for _, kinks in operator.kinks
            for kink in kinks
        )
        if not direct and not any(g.variables for g in equation.boundary):
            free[equation.fixed] = 0.0
        self._load({STATE: self.movable}, {STATE: free[: self.halo.owned]})

    def _like(self, symbol: Expr) -> Expr:
        if isinstance(symbol, Parts):
            return Parts(map(self._like, symbol), symbol.function_space)
        if isinstance(symbol, fem.Function):
            return fem.Function(symbol.function_space)
        return fem.Constant(self.workspace.mesh, np.zeros(symbol.ufl_shape))

    def _load(self, places: Mapping[Variable, Expr], values: Mapping[Any, Any]) -> None:
        for name, place in places.items():
            if isinstance(place, Parts):
                entries = self.halo.split(np.broadcast_to(values[name], self.halo.owned))
                self._load(dict(enumerate(place)), dict(enumerate(entries)))
            elif isinstance(place, fem.Function) and isinstance(place.function_space, StandInSpace):
                transfer = place.function_space.transfer
                place.x.array[:] = transfer.spread(np.broadcast_to(values[name], transfer.owned))
            elif isinstance(place, fem.Function):
                place.x.array[: self.workspace.halo(place.function_space).owned] = values[name]
            else:
                place.value.reshape(-1)[:] = values[name]

    def _replacing(self, places: Mapping[Variable, Expr]) -> dict[Expr, Expr]:
        return by_terminal({self.variables[name]: place for name, place in places.items()})

    def _at(self, places: Mapping[Variable, Expr], kink: Kink) -> Expr:
        return ufl.replace(kink.switch, self._replacing(places))

    def _near(self, kink: Kink) -> Any:
        return ufl.le(abs(self._at(self.reference, kink)), self.band)

    def _integrals(self, integrands: Callable[[list[Kink]], list[Expr]]) -> Callable[[], Array]:
        """Integrals of functions of the kinks, at the quadrature points that the model uses."""
        places, rows = self._replacing(self.reference), []
        for integral, kinks in self.operator.kinks:
            anchor = ufl.replace(anchor_of(integral), places)
            rows.append([_with_integrand(integral, anchor * f) for f in integrands(kinks)])
        operator = FormOperator(self.symbols, [ufl.Form(list(c)) for c in zip(*rows, strict=True)])
        return lambda: allsum(self.workspace.comm, self._value(operator))

    def _value(self, operator: Any) -> Array:
        return operator.bind({}).on(np.array([self.time]), None, True).value()[0, 0]

    def _on_kink(self, kinks: list[Kink]) -> Expr:
        """1 where the reference is within `band` of a kink and is free to move, and else 0."""
        marks = list(parts_of(self.movable))
        if isinstance(self.movable, Parts):  # only the parts that the kinks switch on count
            held = {f for kink in kinks for f in extract_coefficients(kink.switch)}
            marks = [m for m, part in zip(marks, self.symbols.u, strict=True) if part in held]
        one = ufl.conditional(sum(ufl.inner(m, m) for m in marks) > 1e-20, 1.0, 0.0) if marks else 1
        return reduce(lambda rest, k: ufl.conditional(self._near(k), one, rest), kinks, 0.0)

    @cached_property
    def _sizes(self) -> Callable[[], Array]:
        def integrands(kinks: list[Kink]) -> list[Expr]:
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

    def contact(self, point: "SolvedStep", nudged: "SolvedStep | None") -> Array:
        """The measure of the set where a point lies on a kink, and that of the whole domain.

        With `nudged`, the set holds only the places where that second point has left the kink.
        """
        self.time = point.time
        self.band.value = TOUCHING * self.center(point.state, point.values, point.rate)
        _, volume, touched = self._sizes()
        if nudged is not None:
            slots = {STATE: nudged.state, RATE: nudged.rate}
            self._load(self.probe, {**self.model.fixed, **nudged.values, **slots})
            (touched,) = self._left()
        return np.array([touched, volume])

    @cached_property
    def _left(self) -> Callable[[], Array]:
        def left(rest: Expr, kink: Kink) -> Expr:
            away = abs(self._at(self.probe, kink)) > self.band
            return ufl.conditional(ufl.And(self._near(kink), away), 1.0, rest)

        return self._integrals(lambda kinks: [reduce(left, kinks, 0.0)])

    def measure(self, band: float) -> float:
        """The measure of the set where the reference is within `band` of a kink."""
        self.band.value = band
        return float(self._sizes()[2])

    def overlap(self, band: float, active: Values) -> tuple[float, float]:
        """The measure of the active set, and of its part within `band` of a kink."""
        self.band.value = band
        fields = {n: p for n, p in self.model.parameters.items() if isinstance(p, Field)}
        marks = [self._like(self.symbols.p[name]) for name in fields]
        self._load(dict(zip(fields, marks, strict=True)), active)
        parts = [mark[i] if i else mark for mark in marks for i in np.ndindex(mark.ufl_shape)]
        if not parts:
            return 0.0, 0.0
        mark = reduce(ufl.max_value, parts)
        whole, shared = self._integrals(lambda kinks: [mark, mark * self._on_kink(kinks)])()
        return float(whole), float(shared)

    def _stand_in(self, rectify: Callable[[Kink, Expr, Expr], Expr]) -> Any:
        """The model with `rectify(kink, s, s0)` for max(s, 0), where `s0` is at the reference."""
        found = {kink.node: kink for _, kinks in self.operator.kinks for kink in kinks}
        tests = by_terminal({self.operator.z: self.workspace.argument(self.operator.z, 0)})

        def rule(node: Expr, operands: list[Expr]) -> Expr | None:
            if node not in found:
                return tests.get(node)
            kink, (a, b) = found[node], branches(node, operands)
            s, s0 = kink.sign * (a - b), self._at(self.reference, kink)
            return b + kink.sign * rectify(kink, s, s0)

        residual = FormOperator(self.symbols, symbolic.rewrite(self.operator.functional, rule))
        equation = replace(self.model.phases[0].equation, residual=residual, enriched=None)
        if is_nodal(self.model.V):
            guess = Interpolation(self.symbols, self.reference[STATE], self.model.V)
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

        def rectify(kink: Kink, s: Expr, s0: Expr) -> Expr:
            near = rounded(s) - rounded(s0) + self._positive(s0)
            return ufl.conditional(self._near(kink), near, ufl.conditional(s0 > 0, s, 0.0))

        return self._stand_in(rectify)

    @cached_property
    def linearized(self) -> Any:
        """The model whose kinks are straight. Within `band`, `choose` sets their slopes."""

        def rectify(kink: Kink, s: Expr, s0: Expr) -> Expr:
            side = self._at(self.probe, kink) - self.shift * s0
            chosen = self._blend(side, 0.0, (side + self.width) / (2 * self.width), 1.0)
            slope = ufl.conditional(self._near(kink), chosen, ufl.conditional(s0 > 0, 1.0, 0.0))
            return self._positive(s0) + slope * (s - s0)

        return self._stand_in(rectify)

    def smooth(self, band: float, width: float) -> None:
        """Round the kinks that the reference is within `band` of, over `width`."""
        self.band.value, self.width.value = band, width

    def choose(self, state: Array, values: Values, band: float, width: float | None) -> None:
        """Set the slopes of `linearized` on the touched kinks from a second point, the probe.

        With a `width`, each slope is that of the rounded kink at the probe. Without one it is 0 or
        1, according to the side towards which the switch moves from the reference to the probe.
        """
        self._load(self.probe, {**self.model.fixed, **values, STATE: state})
        self.smooth(band, width or 1e-100)
        self.shift.value = float(width is None)

    def reaction(self, multiplier: Array) -> Array:
        """`multiplier · ∂F/∂u` for the slopes as chosen, scaled so that its 2-norm is in L²."""
        equation = self.linearized.phases[0].equation
        places = dict(self.reference)
        state = self.halo.spread(entries_of(self.model.V, places.pop(STATE)))[None, None]
        local = {name: self.operator.local_values(place) for name, place in places.items()}
        at = equation.residual.bind(local).on(np.zeros(1), lambda slot: state, True)
        load = at.adjoint(self.halo.spread(multiplier)[None, None], [STATE], True)[STATE][0, 0]
        load[equation.fixed] = 0.0
        mass = self.halo.collect(mass_matrix(self.model.V).local.diagonal())
        return self.halo.collect(load) / np.sqrt(mass)

    def function(self, state: Array) -> fem.Function:
        return function_of(self.model.V, state, "derivative")


class SensorKinks(Kinks):
    """The kinks of an expression that is read at points. Sums over them stand for integrals."""

    operator: PointOperator

    def _integrals(self, integrands: Callable[[list[Kink]], list[Expr]]) -> Callable[[], Array]:
        kinks = [kink for _, found in self.operator.kinks for kink in found]
        places = self.operator.points, np.zeros(self.operator.size, int)
        operators = [PointOperator(self.symbols, f, *places) for f in integrands(kinks)]
        return lambda: allsum(
            self.workspace.comm, np.array([self._value(f).sum() for f in operators])
        )


def kinks_of(model: Any) -> Kinks | None:
    """The kinks of a steady model, if it has any."""
    if all(not phase.equation.residual.kinks for phase in model.phases):
        return None
    if len(model.phases) > 1 or model.phases[0].grid is not None:
        raise ValueError(
            "The nonsmooth methods need a Steady model. For a transient one, take a smooth "
            "activation such as softplus."
        )
    equation = model.phases[0].equation
    if not all(kink.sign for _, kinks in equation.residual.kinks for kink in kinks):
        raise ValueError(
            "The nonsmooth methods need each kink to be the larger or the smaller of two "
            "expressions. Write it with max_value, min_value or abs."
        )
    return Kinks(model, equation, equation.residual)


def _with_integrand(integral: ufl.Integral, integrand: Expr) -> ufl.Integral:
    """On an interior facet, fields that have no side yet are taken from the positive one."""

    def restrict(node: Expr, operands: list[Expr]) -> Expr | None:
        if isinstance(node, ufl.classes.Restricted):
            return node
        return node("+") if isinstance(node, ufl.Coefficient) else None

    form: Any = ufl.Form([integral.reconstruct(integrand=integrand)])
    if integral.integral_type() == "interior_facet":
        form = symbolic.rewrite(form, restrict)
    return form.integrals()[0]


class SolvedStep(NamedTuple):
    """The state and its rate at one step of a solve, with the unknowns.

    Attributes:
        operators: Those that are evaluated at this step: its equation's, and those of readings.
    """

    equation: Any
    operators: list[Any]
    state: Array
    rate: Array
    time: float
    values: Values


def _points(
    model: Any, values: Values, observations: Mapping[str, Observation]
) -> Iterator[SolvedStep]:
    owned = model.workspace.halo(model.V).owned
    trajectory = model.fix_all(**values).observe(observations).at(np.zeros(0))
    for piece in trajectory.forward_pieces():
        window, states = piece.segment.window, piece.segment.states
        slots = [window.gather(slot, states)[:, 0, :owned] for slot in (STATE, RATE)]
        equation, probes = window.equation, trajectory.readout.probes
        for level, (state, rate, time) in enumerate(zip(*slots, window.times, strict=True)):
            read = [probes[s.probe].operator for s, _ in piece.samples if level in s.levels]
            operators = [equation.residual, *equation.boundary, *read]
            yield SolvedStep(equation, operators, state, rate, time, values)


def on_kink(
    model: Any, values: Values, observations: Mapping[str, Observation] | None = None
) -> bool:
    """Whether the solution rests on a kink that a change of the unknowns moves it off. Collective.

    A kink that the unknowns cannot move, as in a body that is still at rest, does no harm.

    Args:
        observations: If given, the kinks in what these read are examined, and not the model's own.
    """
    read = [model.probe(observation)[0].operator for observation in (observations or {}).values()]
    kind = lambda operator: SensorKinks if isinstance(operator, PointOperator) else Kinks
    kinks = [
        (equation, kind(operator)(model, equation, operator))
        for equation in dict.fromkeys(e for phase in model.phases for e in phase.equations)
        for operator in read or (equation.residual, *equation.boundary)
        if operator and operator.kinks
    ]

    chance = FEW_POINTS if model.has_small_kinks and not observations else CHANCE

    def rests(others: Iterable[SolvedStep | None]) -> bool:
        measures = np.zeros((len(kinks), 2))
        for point, other in zip(_points(model, values, observations or {}), others, strict=False):
            for measure, (equation, found) in zip(measures, kinks, strict=True):
                if equation is point.equation and found.operator in point.operators:
                    measure += found.contact(point, other)
        return bool((measures[:, 0] > chance * measures[:, 1]).any())

    def leaves(direction: int) -> bool:
        # Unknowns change by different shares, lest a kink in their ratio or difference stay put.
        nudged = {
            name: x + direction * NUDGE * np.sqrt(number) * np.where(x == 0, 1.0, x)
            for number, (name, x) in enumerate(values.items(), 1)
        }
        try:
            return rests(_points(model, nudged, observations or {}))
        except SolveError:
            return True

    values = {name: model.declared[name].flatten(value) for name, value in values.items()}
    return bool(kinks) and rests(repeat(None)) and (leaves(1) or leaves(-1))


def doubts_about_kinks(model: Any, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
    """A smooth method cannot judge a point at which the state lies on a kink."""
    entries = problem.entries(x)
    values = {name: entries[name] for name in model.parameters}
    if model.on_kink(values):
        place, remedy = "the model (ReLU, max or min)", "Use nonsmooth_descent"
        remedy = "Try a start nearby, or other load steps" if model.has_small_kinks else remedy
    elif model.on_kink(values, problem.observations_of(experiment)):
        place = "a reading or a cost (abs, max, min or a norm)"
        remedy = "Round it off, as sqrt(s**2 + small) does for abs(s)"
    else:
        return ()
    message = (
        f"the state lies on a kink of {place}, where a smooth method cannot tell whether it is "
        f"optimal. {remedy}"
    )
    return (Doubt("kink", message, "model"),)
