"""PDE models from weak forms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.unknowns import Scalar, merge
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.threads import exclusive
from fem_inverse.spaces import Array, Indices, Space
from fem_inverse.stepping.memory import Budget
from fem_inverse.stepping.plan import Plan, Readout, Stage
from fem_inverse.stepping.schemes import bracket, march, rounding, time_grid
from fem_inverse.stepping.steps import RATE, STATE, DofLayout, Step
from fem_inverse.stepping.sweeps import SteppedMap

from .boundary import Dirichlet
from .equations import MANY_SOLVES, assignment, pde
from .fields import Field, entries_of, function_of
from .files.output import write_paraview, write_paraview_series
from .forms.halo import Shared
from .forms.kinks import kinks_of, on_kink
from .forms.operators import Symbols
from .forms.workspace import Workspace
from .sensors.probes import build_probe
from .solvers.engines import Options


@dataclass(frozen=True, eq=False)
class Phase:
    """One Steady or Transient in a sequence.

    Attributes:
        start: The step that sets the initial state.
        continues: Whether it starts from the state before it, where there is one.
    """

    stage: Stage
    grid: Array | None = None
    start: Stage | None = None
    continues: bool = False


class PDEModel(Model):
    """A PDE model: one stage, or several in sequence. Immutable; its methods are collective.

    Attributes:
        parameters: The unknowns by name, without those that are fixed.
    """

    def __init__(self, V: fem.FunctionSpace, parameters: Mapping[str, Any], budget: Budget | None):
        for name, parameter in parameters.items():
            if not isinstance(parameter, Scalar | Field):
                raise TypeError(
                    f"The parameter {name!r} is {parameter!r}. Declare it as a Scalar or a Field."
                )
        self.V, self.workspace, self.budget = V, Workspace.of(V), budget or Budget()
        super().__init__(V.mesh.comm, parameters)
        self.phases: list[Phase] = []
        homes = {n: p.space if isinstance(p, Field) else p.shape for n, p in parameters.items()}
        self.symbols = Symbols(self.workspace, homes)
        self._probes: WeakKeyDictionary = WeakKeyDictionary()

    @exclusive
    def fix(self, /, **values: Any) -> Self:
        """The model with known values for some parameters, such as an experiment's conditions."""
        self._layout  # noqa: B018 (built here so that all copies share it)
        return super().fix(**values)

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
        model.phases, model.fixed = self.phases + later.phases, self.fixed | later.fixed
        return model

    @cached_property
    def _layout(self) -> tuple[Plan, list[Indices]]:
        """The plan, and for each phase the levels of its time grid."""
        stages: list[Stage] = []
        levels = []
        for phase, following in zip(self.phases, [*self.phases[1:], None], strict=True):
            if phase.grid is None and following and following.grid is not None:
                # A steady state that a transient stage starts from holds at its initial time.
                phase = replace(phase, stage=(phase.stage[0], [Step(float(following.grid[0]))]))
            if phase.start and not (phase.continues and stages):
                stages.append(phase.start)
            first = sum(len(steps) for _, steps in stages)
            own = [first + i for i, step in enumerate(phase.stage[1]) if step.observable]
            levels.append(np.array(own if phase.grid is None else [first - 1, *own]))
            stages.append(phase.stage)
        return Plan(stages, self.workspace.halo(self.V), self.budget), levels

    def _clock(self, observation: Observation) -> tuple[Indices, Array]:
        """For each time of an observation, the levels around it and their weights."""
        clocks = list(zip(self.phases, self._layout[1], strict=True))
        if observation.stage is not None:
            if not -len(clocks) <= observation.stage < len(clocks):
                raise ValueError(f"There is no stage {observation.stage} among {len(clocks)}.")
            clocks = [clocks[observation.stage]]
        times = observation.times
        if times is None:
            if any(phase.grid is not None for phase, _ in clocks):
                observation.check_single_reading()
            return np.full((1, 2), clocks[-1][1][-1]), np.array([[1.0, 0.0]])
        timed = [(phase.grid, levels) for phase, levels in clocks if phase.grid is not None]
        if not timed:
            raise ValueError("The readings have times, but the model is steady. Leave them out.")
        # At a time where one stage ends and the next begins, the next is read.
        owner = np.zeros(len(times), int)
        for number, ((before, _), (after, _)) in enumerate(pairwise(timed), 1):
            if before[-1] - after[0] > rounding(before, after):
                raise ValueError("The stages overlap in time. Say which is read with stage=.")
            owner[times >= after[0] - rounding(before, after)] = number
        around, weights = np.zeros((len(times), 2), int), np.zeros((len(times), 2))
        for number, (grid, levels) in enumerate(timed):
            earlier, later, share = bracket(grid, times[owner == number], "the simulation")
            around[owner == number] = np.column_stack([levels[earlier], levels[later]])
            weights[owner == number] = np.column_stack([1 - share, share])
        return around, weights

    @exclusive
    def observe(
        self, observations: Mapping[str, Observation], losses: Sequence[str] = ()
    ) -> SteppedMap:
        """The Map from the unknowns, on their natural scale, to one block for each observation.

        Args:
            losses: The observations that are costs; Gauss-Newton keeps their curvature.
        """
        probes, blocks = [], {}
        for name, observation in observations.items():
            if observation not in self._probes:
                self._probes[observation] = build_probe(observation, self.symbols, self._clock)
            probe, blocks[name] = self._probes[observation]
            probes.append(replace(probe, loss=name in losses))
        layouts: dict[str, DofLayout] = {
            name: self.workspace.halo(p.space)
            if isinstance(p, Field)
            else Shared(self.comm, p.block.size)
            for name, p in self.declared.items()
        }
        readout = Readout(self._layout[0], probes, Space(self.comm, blocks))
        return SteppedMap(readout, self.domain, layouts, self.fixed)

    def _evaluate(self, observations: Mapping[str, Observation], values: Mapping[str, Any]) -> Any:
        return self.fix_all(**values).observe(observations).at(np.zeros(0))

    def state(self) -> "Solution":
        """The states at all times, which is what `solve` gives."""
        return Solution(self, self._evaluate({}, {}))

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

    def flatten(self, states: Any) -> Array:
        """This rank's entries of one state or of a list of them, as `WholeField` reads them."""
        states = states if isinstance(states, list | tuple) else [states]
        return np.concatenate([entries_of(self.V, state) for state in states])


class Solution:
    """The states of a model. Its methods are collective, and give new Functions."""

    def __init__(self, model: PDEModel, trajectory: Any) -> None:
        self._model, self._trajectory = model, trajectory

    @exclusive
    def at(self, time: float | None = None, stage: int | None = None) -> fem.Function:
        """The state at a time, or at the end."""
        (levels,), (weights,) = self._model._clock(Observation(time, stage))
        parts = zip(levels, weights, strict=True)
        entries = sum(weight * self._trajectory.state(level) for level, weight in parts if weight)
        return function_of(self._model.V, np.asarray(entries), "u")

    @property
    def final(self) -> fem.Function:
        """The state at the end."""
        return self.at()

    def __iter__(self) -> Iterator[tuple[float, fem.Function]]:
        """Each time of the last stage with its state, in one Function that is refilled."""
        grid, levels = self._model.phases[-1].grid, self._model._layout[1][-1]
        times = dict(zip(levels, [0.0] if grid is None else grid, strict=True))
        u, halo = fem.Function(self._model.V, name="u"), self._model.workspace.halo(self._model.V)
        for level, entries in enumerate(self._trajectory.states()):
            if level in times:
                u.x.array[:] = halo.spread(entries)
                yield float(times[level]), u

    def write(self, path: str | Path) -> None:
        """Write the states of the last stage for ParaView."""
        write_paraview_series(path, ((time, {"u": u}) for time, u in self))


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
        self.phases = [Phase((equation, [Step(0.0)]))]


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
        first = Step(float(grid[0]), state=(0.0, 1.0), rate=(1.0,), reached=float(grid[0]))
        start = replace(assignment(self.symbols, initial, self.budget), requires=equation.requires)
        self.phases = [Phase((equation, steps), grid, (start, [first]), continues=initial is None)]
