import json

import pytest
from support import ROOT, demo, launch

pytestmark = pytest.mark.serial


def test_heat_conductivity(tmp_path):
    summary = demo("heat_conductivity", "--laplace", out=tmp_path)
    assert summary["converged"]
    assert summary["cost"] == pytest.approx(122.1901603, rel=1e-7)  # hIPPYlib's
    dense = {1: 3.998771e6, 2: 3.250027e5, 3: 9.070441e4, 10: 1756.747, 30: 51.74747, 50: 10.25893}
    assert {n: summary["eigenvalues"][n - 1] for n in dense} == pytest.approx(dense, rel=1e-3)


def test_heat_conductivity_on_a_3d_mesh_is_the_same_on_two_ranks(tmp_path, reference_data):
    mesh = reference_data / "meshes/two_cubes_3d_v41.msh"
    one, two = (demo("heat_conductivity", "--mesh", mesh, out=tmp_path, ranks=n) for n in (1, 2))
    assert two["converged"]
    assert two["cost"] == pytest.approx(one["cost"], rel=1e-9)


@pytest.mark.parametrize("ranks", [1, 2])
def test_laser_flash_on_an_instruments_export(tmp_path, reference_data, ranks):
    shot = ["--data", reference_data / "laser_flash/Rob_Training1_1_228.TXT"]
    summary = demo(
        "laser_flash", *shot, "--thickness", 2.034, "--pulse", 1.8, out=tmp_path, ranks=ranks
    )
    assert summary["diffusivity_mm2_per_s"] == pytest.approx(38.5, rel=0.01)  # the series solution


def test_the_benchmarks_run(tmp_path):
    only = ["--only", "heat", "conductivity", "--json", tmp_path / "rows.json"]
    job = launch([ROOT / "benchmarks/run.py", "--smoke", *only])
    assert job.returncode == 0, job.stderr
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert {"name", "ours_s", "peer", "peer_s", "ratio"} <= rows[0].keys()
