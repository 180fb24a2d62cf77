import dataclasses
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from support import COMM, ROOT, close, integrate, space
from ufl import SpatialCoordinate, dx

import fem_inverse as fi
from fem_inverse.results.checkpoint import Checkpoint


def problem_on(comm_name="world", n=4, source=1.0, sigma=0.01, weight=0.1, **field):
    V = space(2, n, ("P", 2), comm_name)
    pde = fi.models.heat_conduction(
        V, fi.Field(V, **field), source=source, bcs=[fi.dirichlet(V, 0)]
    )
    x = SpatialCoordinate(V.mesh)
    whole = fi.Measurements(fi.WholeField(), x[0] * x[1] / 9, fi.Scalar(0.1, log=True))
    points = fi.Measurements([[0.3, 0.4], [0.8, 0.5]], [0.05, 0.03], sigma)
    return fi.Problem(pde, {"image": whole, "points": points}, prior={"m": fi.H1(V, weight)})


def moment(fit):
    return integrate(fit["m"] * SpatialCoordinate(fit["m"].function_space.mesh)[0] ** 3 * dx)


def test_a_fit_loads_on_another_number_of_ranks(folder):
    fit = fi.minimize(problem_on())
    fi.save(fit, folder / "shared.h5")
    alone = fi.load(folder / "shared.h5", problem_on("self"))
    assert moment(alone) == pytest.approx(moment(fit), rel=1e-12)
    assert (str(alone), alone.history) == (str(fit), fit.history)
    fi.save(alone, folder / f"alone{COMM.rank}.h5")
    COMM.barrier()
    back = fi.load(folder / "alone0.h5", fit.problem)
    assert np.array_equal(back.x, fit.x)
    assert np.array_equal(back.predictions["image"], fit.predictions["image"])


def test_a_file_of_format_1_still_loads():
    fit = fi.load(ROOT / "tests/fit_format_1.h5", problem_on())
    assert close(fit.x, fi.minimize(fit.problem).x, 1e-6)


@pytest.mark.parametrize(
    ("change", "aspect"),
    [
        ({"n": 3}, "unknowns"),
        ({"sigma": 0.02}, "noise"),
        ({"source": 1.001}, "model"),
        ({"weight": 0.11}, "priors"),
        ({"bounds": (-9, 9)}, "bounds"),
    ],
)
def test_another_problem_is_refused(folder, change, aspect):
    with Checkpoint(folder, problem_on(), "method", {}):
        before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match=f"another problem.*{aspect}"):
        Checkpoint(folder, problem_on(**change), "method", {})
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
trees = st.recursive(
    leaves, lambda t: st.lists(t) | st.tuples(t, t) | st.dictionaries(st.text(), t)
)


@pytest.mark.serial
@given(trees)
def test_plain_data_comes_back_as_it_was(tmp_path, tree):
    assert fi.load(fi.save(tree, tmp_path / "tree.h5")) == tree


@pytest.mark.serial
def test_tables_and_arrays_come_back_as_they_were(tmp_path):
    table = pd.DataFrame({"norm": ["L²", "H¹"], "n": [1, 2], "error": [0.1, np.nan]})
    saved = [
        table.set_index("norm"),
        table.set_index(["norm", "n"]),
        np.zeros((0, 2)),
        np.array(1j),
    ]
    back = fi.load(fi.save(saved, tmp_path / "tables.h5"))
    for old, new in zip(saved[:2], back, strict=False):
        pd.testing.assert_frame_equal(old, new)
    assert (back[2].shape, back[3]) == ((0, 2), 1j)


@pytest.mark.serial
def test_damage_is_found_and_a_failed_write_spoils_nothing(tmp_path):
    path = fi.save({"values": np.arange(4000.0)}, tmp_path / "result.h5", MPI.COMM_SELF)
    good = path.read_bytes()
    with pytest.raises(TypeError, match="cannot be saved"):
        fi.save({"values": print}, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [good]
    middle = len(good) // 2
    for bad in (b"", good[:middle], good[:middle] + b"\x07" + good[middle + 1 :]):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="damaged"):
            fi.load(path)
    path.write_bytes(good)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 99
    with pytest.raises(ValueError, match="Upgrade"):
        fi.load(path)


def test_the_packages_records_have_distinct_names():
    """Files name a record without its module, so that modules are free to move."""
    modules = [m for name, m in sys.modules.items() if name.startswith("fem_inverse.")]
    found = [(m, k) for m in modules for k in vars(m).values() if isinstance(k, type)]
    own = {k for m, k in found if k.__module__ == m.__name__}
    names = [k.__name__ for k in own if dataclasses.is_dataclass(k) or hasattr(k, "_fields")]
    assert sorted(names) == sorted(set(names))
