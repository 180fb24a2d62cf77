"""How much work was done. Counts show a loss of speed without a clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace

from .records import stored


@stored("Counts")
@dataclass(slots=True)
class Counts:
    """Work on this rank. A solve with k right-hand sides counts k times."""

    compilations: int = 0
    matrix_assemblies: int = 0
    vector_assemblies: int = 0
    factorizations: int = 0
    solves: int = 0
    krylov_iterations: int = 0
    steps: int = 0
    linearizations: int = 0
    assembly_seconds: float = 0.0
    solver_seconds: float = 0.0

    def copy(self) -> "Counts":
        return replace(self)

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, f.name) - getattr(other, f.name) for f in fields(self)))


TOTAL = Counts()


@contextmanager
def count() -> Iterator[Counts]:
    """Count the work in a `with` block. The counts are filled in when it ends."""
    before, counts = TOTAL.copy(), Counts()
    try:
        yield counts
    finally:
        for name, value in asdict(TOTAL - before).items():
            setattr(counts, name, value)
