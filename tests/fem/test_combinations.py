"""A quick sample of the generated comparison with plain DOLFINx; see `combinations.py`."""

import pytest
from combinations import Combination, check, sample

from fem_inverse.fem.forms import compiler

ONE_FAMILY = [
    Combination(f"{geometry} quadrilateral", "mixed", "ds_tagged", "cubic", condition, observation)
    for geometry, condition, observation in [
        ("affine", "zero", "box"),
        ("distorted", "natural", "points_of"),
        ("distorted", "unknown", "points"),
    ]
]


@pytest.mark.parametrize("combination", ONE_FAMILY + sample(1, 3), ids=", ".join)
def test_readings_match_dolfinx_and_derivatives_match_differences(combination, monkeypatch):
    monkeypatch.setattr(compiler, "FLAGS", ["-O0"])
    check(combination)
