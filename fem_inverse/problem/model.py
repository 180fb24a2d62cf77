"""What a Problem needs from a model. `Steady` and `Transient` are models; so can others be."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mpi4py import MPI

from fem_inverse.maps import Map
from fem_inverse.spaces import Array

from .observations import Observation
from .unknowns import Parameter


class Model(Protocol):
    """Turns named parameters into readings. Its methods are collective."""

    comm: MPI.Comm

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """The unknowns, without those that are fixed."""

    def fix(self, **values: Any) -> "Model":
        """The model with known values for some parameters."""

    def observe(self, observations: Mapping[str, Observation], losses: Sequence[str] = ()) -> Map:
        """The Map from the unknowns, on their natural scale, to one block for each observation."""

    def flatten(self, states: Any) -> Array:
        """This rank's entries of states, as `WholeField` reads them."""
