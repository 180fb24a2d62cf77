"""The regression suite, and that it notices what it should."""

import tomllib
from xml.etree import ElementTree

import pytest
from support import ROOT, launch

pytestmark = pytest.mark.serial
RUN = ROOT / "regression/run.py"


def test_every_demo_has_a_case():
    cases = tomllib.loads((ROOT / "regression/cases.toml").read_text("utf-8"))
    assert {case.get("demo", name) for name, case in cases.items()} == {
        p.stem for p in ROOT.glob("demos/*.py")
    }


def test_wrong_values_extra_work_and_crashes_fail(tmp_path):
    (tmp_path / "cases.toml").write_text("""
[river_friction]
solves = 1
expect.manning_n = { value = 0.04, rtol = 0.01, source = "a slip" }
[thin_plate]
arguments = ["--no-such-option"]
""")
    job = launch([RUN, "--ranks", 1, "--cases", tmp_path / "cases.toml", "--out", tmp_path])
    assert job.returncode == 1
    wrong, crash = (
        f.get("message") for f in ElementTree.parse(tmp_path / "junit.xml").iter("failure")
    )
    assert "not 0.04 (a slip)" in wrong
    assert "the ceiling is 1" in wrong
    assert "status 2" in crash
