"""The ready-made models use only what a user's own model could."""

import ast

import pytest
from support import ROOT

import fem_inverse as fi

ONLY_IN_ANNOTATIONS = {"Array", "Dirichlet", "Observation", "Parameterized", "Roundings", "Seed"}


@pytest.mark.serial
@pytest.mark.parametrize("path", sorted(ROOT.glob("fem_inverse/models/*.py")), ids=lambda p: p.stem)
def test_a_model_imports_only_exported_names(path):
    imports = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
    own = [node for node in imports if (node.module or "").startswith("fem_inverse")]
    names = {alias.name for node in own for alias in node.names}
    assert names - ONLY_IN_ANNOTATIONS <= set(fi.__all__)
