"""PDE models from weak forms."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.problem.accuracy import Accuracy
from fem_inverse.problem.identity import by_block, check_same_on_all_ranks, digest
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.unknowns import Scalar, merge
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.threads import exclusive
from fem_inverse.spaces import Array, Block, Indices, Space
from fem_inverse.stepping.error_estimates import Solved
from fem_inverse.stepping.grids import subdivided
from fem_inverse.stepping.memory import Budget
from fem_inverse.stepping.plan import Readout
from fem_inverse.stepping.schemes import SCHEMES, march, rounding, time_grid
from fem_inverse.stepping.steps import RATE, STATE, DofLayout, Equation, Probe
from fem_inverse.stepping.sweeps import SteppedMap, Trajectory
from fem_inverse.stepping.timeline import Phase, Timeline

from . import identity
from .boundary import Dirichlet
from .equations import MANY_SOLVES, assignment, pde
from .fields import Field, entries_of
from .files.output import write_paraview
from .forms.halo import Shared
from .forms.kinks import kinks_of, on_kink
from .forms.motion import PerGeometry, geometry_version
from .forms.operators import Symbols
from .forms.workspace import Workspace
from .sensors.probes import build_probe
from .solution import Solution
from .solvers.engines import Options
from .time_steps import barriers, choose_steps


class PDEModel(Model):
    """A PDE model: one stage, or several in sequence. Immutable; its methods are collective.

    Attributes:
        V: The function space of the state.
        timeline: The stages, with their equations and time grids.
    """

    timeline: Timeline
    _accuracy: Accuracy | None = None
    _steps: Callable[
        [], Timeline
    ]  # gives the steps for that accuracy, which are chosen at first use

    def __init__(self, V: fem.FunctionSpace, parameters: Mapping[str, Any], budget: Budget | None):
        for name, parameter in parameters.items():
            if not isinstance(parameter, Scalar | Field):
                raise TypeError(
                    f"The parameter {name!r} is {parameter!r}. Declare it as a Scalar or a Field."
                )
        self.V, self.workspace, self.budget = V, Workspace.of(V), budget or Budget()
        super().__init__(V.mesh.comm, parameters)
        homes = {n: p.space if isinstance(p, Field) else p.shape for n, p in parameters.items()}
        self.symbols = Symbols(self.workspace, homes)
        self._probes: WeakKeyDictionary = WeakKeyDictionary()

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
        if (
            before is not None
            and after is not None
            and after[0] - before[-1] > rounding(before, after)
        ):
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
        version = geometry_version(self.V.mesh)
        if self._probes.get(observation, [None])[0] != version:
            self._probes[observation] = version, build_probe(observation, self.symbols, _positions)
        return self._probes[observation][1]

    @exclusive
    def observe(
        self, observations: Mapping[str, Observation], losses: Sequence[str] = ()
    ) -> SteppedMap:
        """The Map from the unknowns, on their natural scale, to one block for each observation.

        Args:
            losses: The observations that are costs; Gauss-Newton keeps their curvature.
        """
        for observation in observations.values():
            if observation.times is not None:  # a time outside the simulation is refused at once
                self.timeline.check(observation.times, observation.stage)
            elif any(
                self.phases[n].grid is not None for n in self.timeline.chosen(observation.stage)
            ):
                observation.check_single_reading()
        return self.map_on(self.steps_for(observations), observations, losses)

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
            name: self.workspace.halo(p.space)
            if isinstance(p, Field)
            else Shared(self.comm, p.block.size)
            for name, p in self.declared.items()
        }
        readout = PerGeometry(self.V.mesh, read_out)
        return SteppedMap(readout, self.domain, codomain, layouts, self.fixed)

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
                accuracy, previous = replace(accuracy, values=before.values), self._steps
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
        halved = [p if p.grid is None else replace(p, grid=subdivided(p.grid, 1)) for p in phases]
        model.timeline = self._timeline([replace(phase, adaptive=False) for phase in halved])
        return model

    @exclusive
    def richer(self, degrees: int, halvings: int) -> "PDEModel":
        """The model with elements of a higher degree, or with halved steps of a named scheme."""
        from .richer import richer  # It holds a subclass of this one.

        return richer(self, degrees, halvings)

    def discretization(self) -> Any:
        """The element, the mesh, and the scheme and the times of each stage."""
        times = [[p.scheme, digest(p.grid) if p.scheme else None] for p in self.phases]
        return [repr(self.V.ufl_element()), identity.of_mesh(self.V.mesh), times]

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

        return Solution(self.V, self.timeline, solve)

    def doubts_at(self, problem: Any, experiment: str, x: Array) -> tuple[Doubt, ...]:
        """A smooth method cannot judge a point at which the state lies on a kink."""
        entries = problem.entries(x)
        if not self.on_kink({name: entries[name] for name in self.parameters}):
            return ()
        message = (
            "the state lies on a kink of the model (ReLU, max or min), where a smooth method "
            "cannot tell whether it is optimal. Use nonsmooth_descent"
        )
        return (Doubt("kink", message, "model"),)

    write = staticmethod(write_paraview)
    kinks, on_kink = kinks_of, on_kink

    @exclusive
    def identity(self, observations: Mapping[str, Observation]) -> Any:
        """The mesh, the forms, the conditions and the times, with the values that they read now."""
        workspace = self.workspace
        fixed = Space(self.comm, {name: self.declared[name].block for name in sorted(self.fixed)})
        return [
            identity.of_space(workspace),
            [identity.of_phase(workspace, phase) for phase in self.phases],
            [identity.of_reading(workspace, o, self.probe(o)[0]) for o in observations.values()],
            by_block(fixed, fixed.join(self.fixed)),
        ]

    def flatten(self, states: Any) -> Array:
        """This rank's entries of one state or of a list of them, as `WholeField` reads them."""
        states = states if isinstance(states, list | tuple) else [states]
        return np.concatenate([entries_of(self.V, state) for state in states])


def _positions(observation: Observation) -> tuple[Indices, Array]:
    """Read each time at a level of its own. `Timeline.place` later finds the steps around it."""
    count = 1 if observation.times is None else len(observation.times)
    return np.arange(count)[:, None], np.ones((count, 1))


class Steady(PDEModel):
    """The problem `form(u, v, p) = 0` for all test functions `v`. Collective.

    Args:
        form: Gives the residual as a UFL form; it may be nonlinear. `p.name` is a parameter.
        V: The state's function space.
        parameters: The unknowns by name, each a `Scalar` or a `Field`.
        bcs: Conditions made by `dirichlet`.
        guess: Where Newton's method starts: a number, Function or UFL expression, or a function
            of `(p)` that gives one. By default zero, or the state of the stage before.
        nullspace: States that the operator does not see, such as `[1.0]` for a pure Neumann
            problem. The solution is made orthogonal to them in L².
        requires: UFL conditions that the state must meet at every node, as functions of `(u, p)`
            or `(u, p, t)`, each under the message of the `SolveError` that is raised otherwise.
        petsc_options: Replace the default linear solver, for all derived problems too.
        budget: Limits what is stored for derivatives.
    """

    @exclusive
    def __init__(
        self,
        form: Callable[..., Any],
        V: fem.FunctionSpace,
        parameters: Mapping[str, Scalar | Field] | None = None,
        *,
        bcs: Sequence[Dirichlet] = (),
        guess: Any = None,
        nullspace: Sequence[Any] = (),
        requires: Mapping[str, Callable[..., Any]] | None = None,
        petsc_options: Options | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(V, parameters or {}, budget)
        residual = self.symbols.call(form, "a steady form", "u, v, p")
        # Fitting a field takes many Hessian actions at each point, all with one Jacobian.
        fields = any(isinstance(parameter, Field) for parameter in self.declared.values())
        equation = pde(
            self.symbols,
            residual,
            bcs,
            implicit=[STATE],
            reuse=2 * MANY_SOLVES if fields else 1,
            guess=guess,
            nullspace=nullspace,
            requires=requires,
            options=petsc_options,
            budget=self.budget,
        )
        self.timeline = self._timeline([Phase(equation)])


class Transient(PDEModel):
    """The problem `form(u, u_t, v, p, t) = 0` for all test functions `v`. Collective.

    Args:
        times: The first and the last time, and between them any at which the form may jump. A
            solution is listed and written at these times. With a `scheme`, they are the time grid.
        initial: A number, Function or UFL expression, or a function of `(p)` that gives one. In a
            sequence it may be a function of `(u, p)`, where `u` is the state before. By default
            that state, or zero.
        scheme: By default the library chooses the steps, so that their error is well below the
            noise, or without data 1e-4 of the solution. Naming a scheme takes one step from each of
            the `times` to the next: "backward_euler"; "sdirk2" or "sdirk3", which are L-stable and
            of second and third order; or "ssprk2", which is explicit and of second order.

    The other arguments are those of `Steady`.
    """

    @exclusive
    def __init__(
        self,
        form: Callable[..., Any],
        V: fem.FunctionSpace,
        parameters: Mapping[str, Scalar | Field] | None = None,
        *,
        times: ArrayLike,
        initial: Any = None,
        bcs: Sequence[Dirichlet] = (),
        scheme: str | None = None,
        nullspace: Sequence[Any] = (),
        requires: Mapping[str, Callable[..., Any]] | None = None,
        petsc_options: Options | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(V, parameters or {}, budget)
        grid = time_grid(times)
        check_same_on_all_ranks(self.comm, lambda: {"the times": digest(grid)})
        steps = march(scheme, grid if scheme else grid[[0, -1]])
        equation = pde(
            self.symbols,
            self.symbols.call(form, "a transient form", "u, u_t, v, p, t"),
            bcs,
            implicit=[STATE, RATE] if steps[0].state[0] else [RATE],
            reuse=len(steps) / len({step.rate[0] for step in steps}) if scheme else MANY_SOLVES,
            nullspace=nullspace,
            requires=requires,
            options=petsc_options,
            budget=self.budget,
        )
        start = replace(assignment(self.symbols, initial, self.budget), requires=equation.requires)
        phase = Phase(equation, grid, grid, scheme, start, initial is None, adaptive=scheme is None)
        if scheme and SCHEMES[scheme].cubic:
            phase = replace(phase, barriers=barriers(equation, grid, {}))
        self.timeline = self._timeline([phase])
