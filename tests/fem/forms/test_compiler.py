"""The cache of compiled forms survives interrupted jobs, concurrent jobs and purges."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, jit, mesh
from mpi4py import MPI

from fem_inverse.fem.forms import compiler

pytestmark = pytest.mark.serial


@pytest.fixture(params=["form", "expression"])
def compute(request, tmp_path, monkeypatch):
    """Compiles and evaluates something that equals 1/2, with an empty cache."""
    monkeypatch.setitem(jit.DOLFINX_DEFAULT_JIT_OPTIONS, "cache_dir", (tmp_path, ""))
    monkeypatch.setattr(compiler, "FLAGS", ["-O0"])
    rod = mesh.create_unit_interval(MPI.COMM_SELF, 1)
    x, middle = ufl.SpatialCoordinate(rod)[0], np.array([[0.5]])
    if request.param == "form":
        return lambda: fem.assemble_scalar(compiler.compile_form(x * ufl.dx, rod.comm))
    cells = np.zeros(1, np.int32)
    return lambda: compiler.compile_expression(x, middle, rod.comm).eval(rod, cells).item()


def test_a_job_that_is_overtaken_while_it_compiles_succeeds(compute, monkeypatch):
    import ffcx.compiler

    generate, others = ffcx.compiler.compile_ufl_objects, []

    def overtaken(*arguments, **options):
        # To the second job, the half-written files of this one look like those of a killed job.
        monkeypatch.setattr(ffcx.compiler, "compile_ufl_objects", generate)
        others.append(compute())
        return generate(*arguments, **options)

    monkeypatch.setattr(ffcx.compiler, "compile_ufl_objects", overtaken)
    assert [compute(), *others] == pytest.approx([0.5, 0.5])


def test_a_module_that_a_purge_has_damaged_is_built_again(compute, tmp_path):
    compute()
    (marker,) = tmp_path.rglob("*.cached")
    marker.unlink()
    assert compute() == pytest.approx(0.5)
