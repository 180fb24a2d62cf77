"""PDE models from weak forms."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.problem.identity import by_block, check_same_on_all_ranks, digest
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.unknowns import Scalar, merge
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.threads import exclusive
from fem_inverse.spaces import Array, Block, Indices, Space
from fem_inverse.stepping.memory import Budget
from fem_inverse.stepping.plan import Readout
from fem_inverse.stepping.schemes import march, rounding, time_grid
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


class PDEModel(Model):
    """A PDE model: one stage, or several in sequence. Immutable; its methods are collective.

    Attributes:
        V: The function space of the state.
        timeline: The stages, with their equations and time grids.
    """

    timeline: Timeline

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
        timed = before is not None and after is not None
        if timed and after[0] - before[-1] > rounding(before, after):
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

    def _probe(self, observation: Observation) -> tuple[Probe, Block]:
        """A probe whose levels are positions in the observation's times, and its block."""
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
        blocks = {name: self._probe(observation)[1] for name, observation in observations.items()}
        for observation in (o for o in observations.values() if o.times is None):
            read = self.timeline.chosen(observation.stage)
            if any(self.phases[number].grid is not None for number in read):
                observation.check_single_reading()
        codomain = Space(self.comm, blocks)

        def read_out() -> Readout:
            probes = [
                replace(self.timeline.place(self._probe(o)[0], o.times, o.stage), loss=n in losses)
                for n, o in observations.items()
            ]
            return Readout(self.timeline.plan, probes, codomain)

        layouts: dict[str, DofLayout] = {
            name: self.workspace.halo(p.space)
            if isinstance(p, Field)
            else Shared(self.comm, p.block.size)
            for name, p in self.declared.items()
        }
        readout = PerGeometry(self.V.mesh, read_out)
        readout()  # a time outside the simulation is refused at once
        return SteppedMap(readout, self.domain, codomain, layouts, self.fixed)

    def trajectory(self, /, **values: Any) -> Trajectory:
        # The solved steps, for methods that look at each of them.
        return self.fix_all(**values).observe({}).at(np.zeros(0))

    def state(self) -> Solution:
        """The states at all times, which is what `solve` gives."""
        return Solution(self.V, self.timeline, self.trajectory())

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
            [identity.of_reading(workspace, o, self._probe(o)[0]) for o in observations.values()],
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
        times: The time grid, starting with the initial time. It need not be even.
        initial: A number, Function or UFL expression, or a function of `(p)` that gives one. In a
            sequence it may be a function of `(u, p)`, where `u` is the state before. By default
            that state, or zero.
        scheme: "backward_euler"; "sdirk2", second order and L-stable, at two solves a step; or
            "ssprk2", second order and explicit.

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
        scheme: str = "backward_euler",
        nullspace: Sequence[Any] = (),
        requires: Mapping[str, Callable[..., Any]] | None = None,
        petsc_options: Options | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(V, parameters or {}, budget)
        grid = time_grid(times)
        check_same_on_all_ranks(self.comm, lambda: {"the times": digest(grid)})
        steps = march(scheme, grid)
        equation = pde(
            self.symbols,
            self.symbols.call(form, "a transient form", "u, u_t, v, p, t"),
            bcs,
            implicit=[STATE, RATE] if steps[0].state[0] else [RATE],
            reuse=len(steps) / len({step.rate[0] for step in steps}),
            nullspace=nullspace,
            requires=requires,
            options=petsc_options,
            budget=self.budget,
        )
        start = replace(assignment(self.symbols, initial, self.budget), requires=equation.requires)
        self.timeline = self._timeline([Phase(equation, grid, scheme, start, initial is None)])
