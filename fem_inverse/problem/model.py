"""The contract of a model: named unknowns, and a Map from them to readings."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.maps import Explicit, Linearization, Map, Stack, select
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Mask, Space

from .accuracy import Accuracy
from .identity import check_same_on_all_ranks, digest, entrywise, probes
from .observations import Observation, as_observation
from .unknowns import Parameter, check_names

if TYPE_CHECKING:
    from .problem import Problem

Experiment: TypeAlias = "tuple[Model, Mapping[str, Observation]]"
"""A model, and what is read of it by the names of the blocks of readings."""
Rounding: TypeAlias = Callable[[], AbstractContextManager[float]]
"""Within this context a mesh is moved towards the true shape that it stands for. It gives the
share of the way that the mesh has gone."""
Roundings: TypeAlias = Mapping[tuple[str, Hashable], Rounding]
"""Such contexts, by the source of error that each shows and by its mesh."""
FACETS = "the facets on curves"
"""The usual such source."""
TILT, BENDS = "the facets' tilt", "the sharpest bends"
"""The sources whose contexts show only how large the error may be, and not its sign."""

PROBE_DISTANCES = (0.01, -0.01, 0.5, -0.5, 3.0)
"""Where the default identity evaluates a model, in units of each unknown's scale from its start.
Two nonlinearities may agree near the start, so some points are far; but none changes a sign."""


class Ripple(NamedTuple):
    """How far readings beside a curved wall may be off, as the wall's facets ripple around it.

    Attributes:
        relative: For each sensor, the share of its reading.
        moved: The observation with its sensors moved by as much as the wall is off, in some ways.
    """

    relative: Array
    moved: Sequence[Observation]


class Model(ABC):
    """Turns named parameters into readings. Immutable; its methods are collective.

    A subclass implements `observe`. The other methods are written here once, or are hooks whose
    defaults suit most models.

    Args:
        comm: The ranks that evaluate the model together.
        parameters: The unknowns by name, each a `Scalar` or a `Field`.

    Attributes:
        declared: All parameters by name, whether they have been fixed or not.
        fixed: This rank's entries of those that have been fixed, on their natural scale.
        recycles_curvature: Whether Newton's method should improve its preconditioner with the
            Hessian actions of earlier iterates. Set it to False if `preconditioner` is so good that
            they would only spoil it.
    """

    recycles_curvature = True

    def __init__(self, comm: MPI.Comm, parameters: Mapping[str, Parameter]) -> None:
        self.comm, self.declared = comm, dict(parameters)
        self.fixed: dict[str, Array] = {}

    @abstractmethod
    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the unknowns, on their natural scale, to one block for each observation.

        Its domain has the blocks of `domain`; see `with_fixed`.

        Args:
            losses: The observations that are costs. Gauss-Newton must keep their curvature.
        """

    def operator_key(self) -> Hashable | None:
        """Hook: equal for models of this class that gain from `observe_together`; else None.

        Those are models that differ only in what drives them. They must have the same unknowns.
        """
        return None

    def observe_together(
        self, experiments: Sequence[Experiment], losses: Sequence[str] = ()
    ) -> Map:
        """Hook: as `observe`, for experiments whose models have this one's `operator_key`."""
        return Stack([model.observe(observations, losses) for model, observations in experiments])

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The unknowns by name, without those that are fixed."""
        return {name: p for name, p in self.declared.items() if name not in self.fixed}

    @property
    def domain(self) -> Space:
        """The Space with one block for each unknown."""
        return Space(self.comm, {name: p.block for name, p in self.parameters.items()})

    def fix(self, /, **values: Any) -> Self:
        """The model with known values for some parameters, such as an experiment's conditions."""
        check_names(values, self.declared)
        entries = {name: self.declared[name].flatten(value) for name, value in values.items()}
        scalars = [name for name in entries if self.declared[name].block.distributed is None]
        check_same_on_all_ranks(
            self.comm,
            lambda: {"the values of parameters": {n: entrywise(entries[n]) for n in scalars}},
        )
        model = copy.copy(self)
        model.fixed = self.fixed | entries
        return model

    def fix_all(self, /, **values: Any) -> Self:
        """The model without unknowns. Those that are not given keep their starting values."""
        return self.fix(**{name: p.initial for name, p in self.parameters.items()} | values)

    def with_fixed(self, f: Map) -> Map:
        """A Map of all declared parameters as a Map of the unknowns, with the others filled in."""
        if list(f.domain.blocks) == list(self.parameters):
            return f
        return f @ _InsertFixed(self.domain, f.domain, self.fixed)

    def predict(self, observation: Observation | ArrayLike, /, **values: Any) -> Array:
        """The readings without noise. Parameters that are not given keep their starting values."""
        observation = as_observation(observation)
        if self.reads_complex(observation):
            return np.ascontiguousarray(self.predict(observation.split(), **values)).view(complex)
        return self.fix_all(**values).observe({"readings": observation}).at(np.zeros(0)).value

    def reads_complex(self, observation: Observation) -> bool:
        """Hook: whether the readings are complex. `observe` is then given `observation.split()`."""
        return False

    def angles(self, observation: Observation) -> Mask | bool:
        """Hook: which readings are known only up to turns of 2π; one answer, or one for each."""
        return observation.is_phase

    def solve(self, /, **values: Any) -> Any:
        """The state. Parameters that are not given keep their starting values."""
        return self.fix_all(**values).state()

    def state(self) -> Any:
        """Hook: what `solve` gives. It is called on a model whose parameters are all fixed."""
        raise TypeError(f"{type(self).__name__} has no state. Use predict, or give it state().")

    def flatten(self, states: Any) -> Array:
        """Hook: this rank's entries of measured states that were not given as numbers."""
        return np.ravel(states)

    def write(self, path: str | Path, fields: Mapping[str, Any], /) -> Path:
        """Hook: write fields of this model into one file for ParaView."""
        raise TypeError(f"{type(self).__name__} has no mesh to write. Use save for the result.")

    @property
    def exact(self) -> "Model":
        """Hook: the model that this one stands in for, if it is a surrogate; otherwise itself."""
        return self

    @property
    def may_hide_error(self) -> bool:
        """Hook: whether a symmetry may keep the first richer model from showing any error."""
        return False

    @property
    def has_small_kinks(self) -> bool:
        """Hook: whether its readings have a slight kink wherever one of many points switches."""
        return False

    def region(self) -> dict[str, Array]:
        """Hook: for a surrogate, the lower and upper natural values that it covers, by name."""
        return {}

    def doubts_at(self, problem: "Problem", experiment: str, x: Array) -> tuple[Doubt, ...]:
        """Hook: the doubts about results at a point of a problem, such as a kink that it lies on.

        Args:
            experiment: The name of this model in `problem.models`.
        """
        return ()

    @property
    def chooses_steps(self) -> bool:
        """Hook: whether the model chooses time steps, and so overrides the next two hooks."""
        return False

    def for_accuracy(self, accuracy: Accuracy) -> "Model":
        """Hook: this model, on time steps that are accurate enough for some readings and noise.

        The steps may be chosen at first use, but never change after that.
        """
        return self

    def time_grids(self) -> list[Array]:
        """Hook: the grid of each stage whose time steps the model has chosen."""
        return []

    def with_shorter_steps(self) -> "Model":
        """Hook: the model with each of its time steps halved, and kept so for any readings."""
        return self

    def richer(self, degrees: int, halvings: int) -> "Model":
        """Hook: the model with the same unknowns and a smaller discretisation error.

        The change in its readings is what intervals are widened by. A model that has no error of
        the kind that is asked for gives itself. One that cannot tell raises NotImplementedError,
        and results then say that they were not checked.

        Args:
            degrees: By how much the degree of the elements rises: 0, 1 or 2. Each should at least
                halve the error. An explicit scheme has shorter steps for all three alike.
            halvings: How often the time steps that the user chose are halved.
        """
        if halvings and not degrees:
            return self
        raise NotImplementedError(f"{type(self).__name__} has no richer version")

    def cheaper(self) -> "Model":
        """Hook: a far cheaper model with the same unknowns for a fit's first steps, or itself."""
        return self

    def roundings(self) -> Roundings:
        """Hook: for each mesh that lacks the true shape, as on curves, a way to make up for it."""
        return {}

    def ripple(self, observation: Observation) -> Ripple | None:
        """Hook: what is left of that error in the readings of sensors beside a curve, if any."""
        return None

    def discretization(self) -> Any:
        """Hook: plain data that is equal for models with the same discretisation error.

        Readings that `simulate` made on one of them need no check on the others.
        """
        return type(self).__name__

    def kinks(self) -> Any:
        """Hook: what the nonsmooth methods need to know of the model's kinks, or None."""
        return None

    def preconditioner(
        self, problem: "Problem", x: Array, free: Mask | None
    ) -> Callable[[Array], Array] | None:
        """Hook: an approximate inverse of the whole Hessian of a problem with this model alone.

        It acts on rows of dual vectors, restricted to the `free` entries. None leaves the
        preconditioning to the priors.
        """
        return None

    def identity(self, observations: Mapping[str, Observation]) -> Any:
        """Hook: what the model is and what these observations read, as plain JSON data.

        Stored results and checkpoints are refused if it has changed; see `identity.py`. The
        default knows nothing of the model's inside, so it evaluates the readings at five points.
        A model that is dear to evaluate should describe itself instead.
        """
        readings, unknowns = self.observe(observations), self.parameters.items()
        logs = self.domain.join({name: p.log for name, p in unknowns}) > 0
        start = self.domain.join(
            {n: np.log(p.initial) if p.log else p.initial for n, p in unknowns}
        )
        with np.errstate(all="ignore"):
            points = probes(self.domain, start, PROBE_DISTANCES)
            found = readings.values(np.where(logs, np.exp(points), points))
        return [digest(row, readings.codomain) for row in found]


class _InsertFixed(Map):
    """The affine map that puts the fixed parameters beside the unknowns."""

    vectorized = True

    def __init__(self, domain: Space, codomain: Space, fixed: Mapping[str, Array]) -> None:
        self.domain, self.codomain, self.fixed = domain, codomain, codomain.join(fixed)
        self.unknowns = select(codomain, domain.blocks).at(self.fixed)

    def values(self, points: Array) -> Array:
        return self.fixed + self.unknowns.adjoint(points)

    def at(self, x: Array) -> Linearization:
        return Explicit(self.values(x), self.unknowns.pull, self.unknowns.push)
