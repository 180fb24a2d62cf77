"""Check, on import, the requirements that pip can neither install nor verify."""

from importlib import import_module
from importlib.util import find_spec

DOLFINX = "0.11"
"""The release that the library is written for. Each minor release changes DOLFINx's interface."""

_REMEDY = (
    f"Get it with `conda install -c conda-forge fenics-dolfinx={DOLFINX} 'petsc=*=real*' mpich`, "
    f"`spack install py-fenics-dolfinx@{DOLFINX}+petsc4py` or a cluster module. In a checkout of "
    "fem_inverse, `./run python ...` builds a complete environment by itself."
)


def _shortfall() -> str:
    """What is wrong with the installed stack, or nothing."""
    if missing := [name for name in ("dolfinx", "petsc4py", "mpi4py") if find_spec(name) is None]:
        return f"cannot find {', '.join(missing)}"
    version = import_module("dolfinx").__version__
    if version.split(".")[:2] != DOLFINX.split("."):
        return f"finds DOLFINx {version}"
    scalar = import_module("petsc4py.PETSc").ScalarType.__name__
    return "" if scalar == "float64" else f"finds a PETSc that is built for {scalar}"


if shortfall := _shortfall():
    raise ImportError(
        f"fem_inverse needs DOLFINx {DOLFINX} with mpi4py, and petsc4py for real numbers in double "
        f"precision, but {shortfall}. {_REMEDY}"
    )
