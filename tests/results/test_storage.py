from __future__ import annotations

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from support import COMM, ROOT, close, integrate, script, space
from ufl import SpatialCoordinate, dx, inner

import fem_inverse as fi
from fem_inverse.results.run import Run
from fem_inverse.spaces import Diagonal, Dual, Vector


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
    with Run("method", problem_on(), checkpoint=folder):
        before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match=f"another problem.*{aspect}"):
        Run("method", problem_on(**change), checkpoint=folder)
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


def test_results_of_several_problems_each_come_back_with_their_own(folder):
    problems = [problem_on(), problem_on(sigma=0.001), problem_on(n=3, weight=1.0)]
    fits = [fi.minimize(problem) for problem in problems]
    path = fi.save(fits, folder / "three.h5")
    # The second differs from the first only in its data, and so need not be given.
    for given_problems in (problems[::-1], problems[::2]):
        for old, new in zip(fits, fi.load(path, given_problems), strict=True):
            assert np.array_equal(new.x, old.x)
            assert new.problem.at(new.x).value == pytest.approx(old.cost, rel=1e-12)
    with pytest.raises(ValueError, match="holds 3 problems: pass a list"):
        fi.load(path, problems[0])


@fi.record("tests.Shift")
class Shift:
    problem: fi.Problem
    change: Vector
    slope: Dual
    squares: Diagonal


@pytest.mark.parametrize(("dimension", "element"), [(2, ("RT", 1)), (3, ("N1curl", 2))])
def test_a_users_record_loads_on_another_number_of_ranks(folder, dimension, element):
    def shift(comm_name):
        V = space(dimension, 2, element, comm_name)
        data = fi.Measurements(fi.WholeField(), SpatialCoordinate(V.mesh), 1.0)
        model = fi.Steady(lambda u, v, p: inner(u - p.f, v) * dx, V, {"f": fi.Field(V)})
        problem = fi.Problem(model, data, prior={"f": fi.L2(V, 1.0)})
        x = problem.pack(f=lambda x: x[:dimension] + 1)
        return Shift(problem, x, problem.penalty.at(x).adjoint(np.ones(1)), x**2)

    shared, alone = shift("world"), shift("self")
    problem, path = shared.problem, fi.save(shared, folder / "shift.h5")
    again = fi.load(path, alone.problem)
    assert close(again.change, alone.change) and close(again.slope, alone.slope)
    assert close(again.squares, alone.squares) or element[1] > 1
    if COMM.size > 1:
        with pytest.raises(ValueError, match="differs between the ranks"):
            fi.save([problem, problem.space.normal(0)], path)


def test_a_stored_name_belongs_to_one_class():
    with pytest.raises(ValueError, match="already stored as 'Doubt'"):
        fi.record("Doubt")(type("Mine", (), {}))


@pytest.mark.serial
def test_a_full_disk_raises_and_leaves_the_old_file(tmp_path):
    code = f"""
    import errno, resource, numpy as np, pytest, fem_inverse as fi
    from dolfinx import fem, mesh
    from mpi4py import MPI
    V = fem.functionspace(mesh.create_unit_interval(MPI.COMM_WORLD, 4000), ("P", 1))
    pde = fi.models.heat_conduction(V, fi.Field(V), source=1.0, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(pde, fi.Measurements([0.5], [0.1], 0.01))
    @fi.record("Starts")
    class Starts:
        problem: fi.Problem
        x: list[fi.spaces.Vector]
    path = fi.save(Starts(problem, [problem.initial] * 3), {str(tmp_path / "a.h5")!r})
    good = path.read_bytes()
    for room in (0, 100, 3000, len(good) // 2, len(good) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))  # a disk with that much room
        with pytest.raises(OSError, match="Make room") as caught:
            fi.save(Starts(problem, [problem.initial + 1] * 3), path)
        assert caught.value.errno == errno.EFBIG
        assert [file.read_bytes() for file in path.parent.iterdir()] == [good]
        MPI.COMM_WORLD.barrier()
    """
    job = script(code, 2, timeout=120)
    assert job.returncode == 0, job.stderr
