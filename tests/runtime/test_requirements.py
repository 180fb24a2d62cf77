import runpy

import dolfinx
import numpy as np
import pytest
from petsc4py import PETSc

from fem_inverse.runtime import requirements

pytestmark = pytest.mark.serial


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (dolfinx, "__version__", "0.10.0.post2", "finds DOLFINx 0.10.0.post2"),
        (dolfinx, "__version__", "0.12.0.dev0", "finds DOLFINx 0.12"),
        (PETSc, "ScalarType", np.complex128, "built for complex128"),
        (PETSc, "ScalarType", np.float32, "built for float32"),
    ],
)
def test_an_unsuitable_stack_is_refused_on_import(monkeypatch, module, name, value, message):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(ImportError, match=f"{message}.*conda install"):
        runpy.run_path(requirements.__file__)
