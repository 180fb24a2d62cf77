"""What pip cannot install, and how to get it."""

from importlib.util import find_spec

if missing := [name for name in ("dolfinx", "petsc4py", "mpi4py") if find_spec(name) is None]:
    raise ImportError(
        f"fem_inverse needs DOLFINx 0.11 with petsc4py and mpi4py, but cannot find "
        f"{', '.join(missing)}. Get them with `conda install -c conda-forge fenics-dolfinx=0.11 "
        "mpich`, `spack install py-fenics-dolfinx+petsc4py` or a cluster module. In a checkout "
        "of fem_inverse, `./run python ...` builds a complete environment by itself."
    )
