"""A quick sample of the generated comparison with plain DOLFINx; see `combinations.py`."""

import pytest
from combinations import check, sample

from fem_inverse.fem.forms import compiler


# One family shares its compiled forms. That of this seed is nonlinear, with a mixed element.
@pytest.mark.parametrize("combination", sample(families=1, each=4, seed=19), ids=", ".join)
def test_readings_match_dolfinx_and_derivatives_match_differences(combination, monkeypatch):
    monkeypatch.setattr(compiler, "FLAGS", ["-O0"])
    check(combination)
