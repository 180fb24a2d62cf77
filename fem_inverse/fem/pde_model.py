"""What all PDE models share, and the richer model that shows their discretisation error."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from dolfinx import fem
from scipy import sparse

from fem_inverse.maps import Linear, Map
from fem_inverse.problem.accuracy import Accuracy
from fem_inverse.problem.identity import by_block, digest
from fem_inverse.problem.model import Experiment, Model, Roundings
from fem_inverse.problem.observations import Observation, WholeField
from fem_inverse.problem.unknowns import Scalar, merge
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.threads import exclusive
from fem_inverse.spaces import Array, Block, Space
from fem_inverse.stepping.error_estimates import Solved
from fem_inverse.stepping.grids import subdivided
from fem_inverse.stepping.memory import Budget
from fem_inverse.stepping.plan import Readout
from fem_inverse.stepping.schemes import INCREMENTAL, rounding
from fem_inverse.stepping.steps import DofLayout, Equation, Probe
from fem_inverse.stepping.survey import Member, Survey, operator_inputs
from fem_inverse.stepping.sweeps import SteppedMap, Trajectory
from fem_inverse.stepping.timeline import Phase, Timeline

from . import identity
from .boundary import is_one_cell_thick
from .enrichment import Enrichment, halvings_for_stability
from .fields import Field, entries_of
from .files.paraview import write_paraview
from .forms.blocks import BlockSpace, spaces_of
from .forms.halo import Shared
from .forms.interpolation import Interpolation, as_state, is_nodal
from .forms.motion import PerGeometry, geometry_version
from .forms.stand_ins import layout_of
from .forms.symbols import Symbols
from .forms.workspace import Workspace
from .interfaces import blind_spots
from .kinks import doubts_about_kinks, kinks_of, on_kink
from .near_sources import doubts_near_sources
from .outline import Moves, curves_of, roundings_of
from .polygons import doubts_about_polygons, ripple_of
from .sensors.own_mesh import as_it_is
from .sensors.probes import build_probe, field_read
from .solution import Solution
from .time_steps import choose_steps, graded_into_early_readings, jumps
from .tolerance import loosely_solved
from .transfer.symbols import MeshSymbols

CHEAPER_FROM = 15_000
"""From so many nodes on, a fit's first steps on linear elements repay the making of their forms."""


class PDEModel(Model):
    """A PDE model: one stage, or several in sequence. Immutable; its methods are collective.

    Attributes:
        V: The function space of the state.
        timeline: The stages, with their equations and time grids.
    """

    timeline: Timeline
    _accuracy: Accuracy | None = None
    # This gives the steps for that accuracy, which are chosen at first use.
    _steps: Callable[[], Timeline]

    def __init__(self, V: fem.FunctionSpace, parameters: Mapping[str, Any], budget: Budget | None):
        for name, parameter in parameters.items():
            if not isinstance(parameter, Scalar | Field):
                raise TypeError(
                    f"The parameter {name!r} is {parameter!r}. Declare it as a Scalar or a Field."
                )
        self.workspace, self.budget = Workspace.of(V), budget or Budget()
        self.V = self.workspace.V
        super().__init__(self.workspace.comm, parameters)
        homes = {n: p.space if isinstance(p, Field) else p.shape for n, p in parameters.items()}
        self.symbols: Symbols = MeshSymbols(self.workspace, homes)
        self._probes: WeakKeyDictionary = WeakKeyDictionary()
        self._richer_models: WeakValueDictionary = WeakValueDictionary()

    @property
    def phases(self) -> list[Phase]:
        return self.timeline.phases

    def _timeline(self, phases: Sequence[Phase]) -> Timeline:
        return Timeline(phases, self.workspace.halo(self.V), self.budget)

    def with_equation(self, equation: Equation) -> Self:
        # Only for a model of one stage, whose kinks are to be replaced.
        (phase,), model = self.phases, copy.copy(self)
        model.timeline = self._timeline([replace(phase, equation=equation)])
        return model

    @exclusive
    def then(self, later: "PDEModel") -> "PDEModel":
        """This model followed by another, which starts from this one's final state."""
        if later.V is not self.V:
            raise ValueError("The stages of a sequence must share one function space object.")
        before, after = self.phases[-1].grid, later.phases[0].grid
        gap = 0.0 if before is None or after is None else after[0] - before[-1]
        if before is not None and after is not None and gap > rounding(before, after):
            raise ValueError(
                f"One stage ends at t = {before[-1]:.15g}, but the next starts at "
                f"t = {after[0]:.15g}. Start it where the other ends, or fill the gap."
            )
        budget = self.budget if later.budget == Budget() else later.budget
        model = PDEModel(self.V, merge([self.declared, later.declared], self.comm), budget)
        for name in self.declared.keys() & later.declared.keys():
            same = np.array_equal(self.fixed.get(name, []), later.fixed.get(name, []))
            if self.comm.allreduce(not same):
                raise ValueError(f"The stages fix {name!r} differently. Fix it on the sequence.")
        model.timeline = model._timeline(self.phases + later.phases)
        model.fixed = self.fixed | later.fixed
        return model

    def probe(self, observation: Observation) -> tuple[Probe, Block]:
        # Its levels are positions in the observation's times. The block is that of its readings.
        meshes, version, found = self._probes.get(observation, ((), None, None))
        if version != list(map(geometry_version, meshes)):
            found = build_probe(observation, self.symbols, self.timeline)
            meshes = self._meshes_of([found[0]])
            self._probes[observation] = meshes, list(map(geometry_version, meshes)), found
        return found

    def _meshes_of(self, probes: Sequence[Any]) -> list[Any]:
        """The state's mesh, and the others on which some probes read fields."""
        read = [probe.operator.workspace.mesh for probe in probes if probe.operator]
        return list(dict.fromkeys([self.V.mesh, *read]))

    def _read_as_they_are(self, observations: Mapping[str, Observation]) -> list[str]:
        """The fields that some of the observations read on their own meshes."""
        operators = [self.probe(observation)[0].operator for observation in observations.values()]
        read = set().union(*(operator.variables for operator in operators if operator))
        return [name for name in self.declared if as_it_is(name) in read]

    @exclusive
    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Any:
        """The Map from the unknowns, on their natural scale, to one block for each observation.

        Args:
            losses: The observations that are costs; Gauss-Newton keeps their curvature.
        """
        readings, space = self._member(observations, losses).alone, self.domain
        if len(readings.domain.blocks) == len(space.blocks):
            return readings
        wider, twice = readings.domain, [n for n in space.blocks if as_it_is(n) in readings.layouts]

        def repeat(x: Array) -> Array:
            parts = space.split(x)
            return wider.join(parts | {as_it_is(name): parts[name] for name in twice}, len(x))

        def add(w: Array) -> Array:
            parts = wider.split(w)
            return space.join(
                {n: parts[n] + parts.get(as_it_is(n), 0) for n in space.blocks}, len(w)
            )

        return readings @ Linear(space, wider, repeat, add)

    def operator_key(self) -> Hashable | None:
        """Linear models that `fix` made of one, with the same values in their matrices."""
        if (held := operator_inputs(self.timeline)) is None:
            return None
        prints = tuple(hash(self.fixed[n].tobytes()) for n in sorted(self.fixed) if n in held)
        return self.timeline, frozenset(self.fixed), *self.comm.allgather(prints)

    @exclusive
    def observe_together(
        self, experiments: Sequence[Experiment], losses: Sequence[str] = ()
    ) -> Map:
        pairs: Any = experiments
        if any(model._read_as_they_are(observations) for model, observations in pairs):
            return super().observe_together(experiments, losses)
        return Survey([model._member(observations, losses) for model, observations in pairs])

    def _member(self, observations: Mapping[str, Observation], losses: Sequence[str]) -> Member:
        for observation in observations.values():
            if observation.times is not None:  # a time outside the simulation is refused at once
                self.timeline.check(observation.times, observation.stage)
            elif any(
                self.phases[n].grid is not None for n in self.timeline.chosen(observation.stage)
            ):
                observation.check_single_reading()
        steps = self.steps_for(observations)
        return Member(steps, self.map_on(steps, observations, losses))

    def map_on(
        self,
        timeline: Callable[[], Timeline],
        observations: Mapping[str, Observation],
        losses: Sequence[str] = (),
    ) -> SteppedMap:
        # As `observe`, on the steps that `timeline` gives at the first solve.
        codomain = Space(self.comm, {name: self.probe(o)[1] for name, o in observations.items()})

        def read_out() -> Readout:
            probes = [
                replace(timeline().place(self.probe(o)[0], o.times, o.stage), loss=n in losses)
                for n, o in observations.items()
            ]
            return Readout(timeline().plan, probes, codomain)

        layouts: dict[str, DofLayout] = {
            name: layout_of(self.symbols.homes[name], self.workspace)
            if isinstance(p, Field)
            else Shared(self.comm, p.block.size)
            for name, p in self.declared.items()
        }
        blocks, known = dict(self.domain.blocks), dict(self.fixed)
        for name in self._read_as_they_are(observations):
            field: Any = self.declared[name]
            layouts[as_it_is(name)] = Workspace.of(field.space).halo(field.space)
            given: Any = known if name in known else blocks
            given[as_it_is(name)] = given[name]
        mesh, *others = self._meshes_of([self.probe(o)[0] for o in observations.values()])
        readout = PerGeometry(mesh, read_out, *others)
        return SteppedMap(readout, Space(self.comm, blocks), codomain, layouts, known)

    @property
    def may_hide_error(self) -> bool:
        """Across one cell a state may be even, while the next degree adds only an odd function."""
        return is_one_cell_thick(self.V.mesh)

    @property
    def has_small_kinks(self) -> bool:
        return any(p.scheme == INCREMENTAL and p.equation.residual.has_kinks() for p in self.phases)

    @property
    def chooses_steps(self) -> bool:
        return bool(self.timeline.adaptive)

    def for_accuracy(self, accuracy: Accuracy) -> Self:
        if not self.chooses_steps:
            return self
        before = self._accuracy
        previous: Callable[[], Timeline | None] = lambda: None
        if before is not None and accuracy.purpose == "start":
            if set(accuracy.observations.values()) <= set(before.observations.values()):
                return self
            if before.purpose != "start":  # other readings of a fitted model refine the fit's steps
                accuracy = replace(accuracy, values=before.values, fitted=before)
                previous = self._steps
        elif before is not None and accuracy.purpose != "rough" and accuracy.grids is None:
            previous = self._steps
        model = copy.copy(self)
        model._accuracy = accuracy
        model._steps = cache(lambda: choose_steps(self, accuracy, previous()))
        return model

    def steps_for(self, observations: Mapping[str, Observation]) -> Callable[[], Timeline]:
        """Gives the timeline for these readings: the model's own, or one that is chosen once."""
        if not self.chooses_steps:
            return lambda: self.timeline
        return self.for_accuracy(Accuracy(observations))._steps

    @exclusive
    def time_grids(self) -> list[Array]:
        timeline = self.steps_for({})()
        return [timeline.grid(number) for number in timeline.adaptive]

    @exclusive
    def with_shorter_steps(self) -> Self:
        model, phases = copy.copy(self), self.steps_for({})().phases
        halved = [p if p.grid is None else p.on(subdivided(p.grid, 1)) for p in phases]
        model.timeline = self._timeline([replace(phase, adaptive=False) for phase in halved])
        return model

    @exclusive
    def richer(self, degrees: int, halvings: int) -> "PDEModel":
        """The model with elements of a higher degree, or with halved steps of a named scheme."""
        named = [phase for phase in self.phases if phase.grid is not None and not phase.adaptive]
        shortened = any(halvings or halvings_for_stability(self.V, phase) for phase in named)
        if not (degrees or shortened):
            return self
        # The models that `fix` made of one share their richer equations, and so their operator.
        key = self.timeline, degrees, halvings
        first: Any = self._richer_models.get(key)
        if self.comm.allreduce(first is None):  # ranks collect their garbage at different times
            first = RicherModel(self, degrees, halvings)
        self._richer_models[key], model = first, copy.copy(first)
        model.original, model.fixed, model.copy_of = self, self.fixed, first
        return model

    def cheaper(self) -> Model:
        """A large steady model of Lagrange elements, with linear ones in their place."""
        if isinstance(self.V, BlockSpace) or any(phase.grid is not None for phase in self.phases):
            return self
        element, size = self.V.ufl_element(), self.V.dofmap.index_map.size_global
        is_lagrange = element.family_name == "P" and not (element.is_mixed or element.discontinuous)
        facets = any(getattr(phase.equation.residual, "facets", True) for phase in self.phases)
        if is_lagrange and element.degree > 1 and size >= CHEAPER_FROM and not facets:
            with suppress(NotImplementedError):
                return self.richer(1 - element.degree, 0)
        return self

    def roundings(self) -> Roundings:
        return roundings_of(self.V, self.curves())

    def curves(self) -> tuple[Moves, Moves]:
        # The moves that take the mesh's straight facets to the curves that they stand for.
        forms = [getattr(phase.equation.residual, "functional", None) for phase in self.phases]
        return curves_of(self.workspace, [i for form in forms if form for i in form.integrals()])

    def discretization(self) -> Any:
        """The element, the mesh, and the scheme and the times of each stage."""
        times = [[p.scheme, digest(p.grid) if p.scheme else None] for p in self.phases]
        elements = ", ".join(repr(V.ufl_element()) for V in spaces_of(self.V))
        return [elements, identity.of_mesh(self.V.mesh), times]

    def trajectory(self, /, **values: Any) -> Trajectory:
        # The solved steps, for methods that look at each of them.
        return self.fix_all(**values).observe({}).at(np.zeros(0))

    @exclusive
    def state(self) -> Solution:
        """The states at all times, which is what `solve` gives."""

        @exclusive
        def solve(moments: Mapping[int, Array]) -> Solved:
            timeline = self.timeline
            if self.chooses_steps:
                fitted = self._accuracy is not None and self._accuracy.purpose != "start"
                previous = self._steps() if fitted else None
                timeline = choose_steps(self, Accuracy({}), previous, moments)
            return Solved(timeline, self.map_on(lambda: timeline, {}).at(np.zeros(0)))

        phases = self.timeline.adaptive.items()
        switches = {n: jumps(phase.equation, phase.times, self.fixed) for n, phase in phases}
        return Solution(self.V, self.timeline, solve, switches)

    def doubts_at(self, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
        return (
            *doubts_about_kinks(self, problem, experiment, x),
            *loosely_solved(self, problem, experiment, x),
        )

    write = staticmethod(write_paraview)
    kinks, on_kink, ripple = kinks_of, on_kink, ripple_of

    @exclusive
    def identity(self, observations: Mapping[str, Observation]) -> Any:
        """The mesh, the forms, the conditions and the times, with the values that they read now."""
        workspace = self.workspace
        spaces = [p.space for _, p in sorted(self.declared.items()) if isinstance(p, Field)]
        fixed = Space(self.comm, {name: self.declared[name].block for name in sorted(self.fixed)})
        return [
            identity.of_space(workspace),
            [identity.of_phase(workspace, phase) for phase in self.phases],
            [identity.of_reading(workspace, o, self.probe(o)[0]) for o in observations.values()],
            by_block(fixed, fixed.join(self.fixed)),
            *(identity.of_space(Workspace.of(M)) for M in spaces if M.mesh is not workspace.mesh),
        ]

    def flatten(self, states: Any) -> Array:
        """This rank's entries of one state or of a list of them, as `WholeField` reads them.

        A block state is a tuple. A Function on one of its parts stands for that part alone.
        """
        if isinstance(self.V, BlockSpace):
            if isinstance(states, list):
                return np.concatenate(list(map(self.flatten, states)))
            part = isinstance(states, fem.Function) and states.function_space in self.V.parts
            return entries_of(states.function_space if part else self.V, states)
        states = states if isinstance(states, list | tuple) else [states]
        return np.concatenate([entries_of(self.V, state) for state in states])


class RicherModel(PDEModel):
    """A model's equations, discretised more finely. It has the same unknowns. Collective.

    Where the original chooses its time steps, this one takes the same steps for the same readings,
    so that the two differ by the error of the mesh alone. Only an early reading gets more.

    Args:
        degrees, halvings: As for `Model.richer`.
    """

    copy_of: "RicherModel"
    """The model whose equations this one shares, which is kept for as long as its copies are."""

    def __init__(self, original: PDEModel, degrees: int, halvings: int) -> None:
        self.enrichment = Enrichment.of(original.V, degrees) if degrees else None
        V = self.enrichment.V if self.enrichment else original.V
        super().__init__(V, original.declared, original.budget)
        self.original, self.halvings, self.fixed = original, halvings, original.fixed
        self.symbols = original.symbols
        if self.enrichment:
            self.symbols = self.enrichment.symbols(original.symbols)
        self.timeline = self._richer(original.timeline)

    def _richer(self, timeline: Timeline) -> Timeline:
        return self._timeline([self._phase(phase) for phase in timeline.phases])

    def _phase(self, phase: Phase) -> Phase:
        if phase.grid is not None and not phase.adaptive:
            # A model that differs by its steps alone is compared with the original as it is.
            in_time_only = self.halvings and not self.enrichment
            more = 0 if in_time_only else halvings_for_stability(self.original.V, phase)
            phase = phase.on(subdivided(phase.grid, self.halvings + more))
        return replace(phase.converted(self._equation), adaptive=False)

    def _equation(self, equation: Equation) -> Equation:
        if self.enrichment is None:
            return equation
        if equation.enriched is None:
            raise NotImplementedError("the model's equation was not made from a weak form")
        return equation.enriched(self.enrichment)

    def doubts_at(self, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
        """Why this model may not show the error of the original."""
        if not self.enrichment:
            return ()
        phases, sensors = self.original.phases, problem.observations_of(experiment).values()
        residuals, values = [p.equation.residual for p in phases], problem.entries(x) | self.fixed
        near = doubts_near_sources(residuals, values, sensors)
        polygons = doubts_about_polygons(self.original, problem, experiment, x)
        return (*polygons, *blind_spots(phases), *near)

    def steps_for(self, observations: Mapping[str, Observation]) -> Callable[[], Timeline]:
        if not self.original.chooses_steps:
            return super().steps_for(observations)
        chosen = self.original.steps_for(observations)
        graded = lambda: graded_into_early_readings(self.original, chosen(), observations)
        return cache(lambda: self._richer(graded()))

    def probe(self, observation: Observation) -> tuple[Probe, Block]:
        if not (self.enrichment and isinstance(observation, WholeField)):
            return super().probe(observation)
        # The readings remain the values at the nodes of the original space.
        probe, block = self.original.probe(observation)
        V, u = field_read(observation, self.original.V)[0], self.symbols.u
        u = u if observation.part is None else u[observation.part]
        if not is_nodal(V):
            raise NotImplementedError("WholeField reads dofs that are not values at points")
        operator = Interpolation(self.symbols, as_state(u, V, "", V.mesh), V)
        # A rank has only its own cells' share of a node, which is what it gets for a state of 1.
        one = Interpolation(self.symbols, as_state(1.0, V, "", self.V.mesh), V)
        shares: Any = one.bind({}).on(np.zeros(1), lambda slot: np.zeros(0), False).value()
        owned = probe.matrix.shape[0]
        matrix = sparse.diags_array(1 / shares[0, 0, :owned], shape=(owned, operator.size)).tocsr()
        return replace(probe, operator=operator, matrix=matrix), block

    def flatten(self, states: Any) -> Array:
        return self.original.flatten(states)
