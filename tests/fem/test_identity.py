"""Models that differ in anything have different identities, and the ranks make no difference."""

import itertools

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from support import COMM, halves, on

import fem_inverse as fi
from fem_inverse.problem.identity import same

CHANGES = {"length": 2.0, "source": 3.0, "side": 1, "steps": 3, "scheme": "sdirk2", "k": 2.0}
CHANGES |= {"initial": 0.7, "tag": 2}


def identity(comm=COMM, **changes):
    given = {"length": 1.0, "source": 1.0, "side": 0, "steps": 2, "scheme": "backward_euler"}
    given |= {"k": 1.0, "initial": 0.5, "tag": 1} | changes
    domain = mesh.create_rectangle(comm, [(0, 0), (1, given["length"])], (4, 2))
    V, source = fem.functionspace(domain, ("P", 1)), fem.Constant(domain, given["source"])
    pde = fi.Transient(
        lambda u, u_t, v, p, t: (u_t + p.k * u - source) * v * ufl.dx,
        V,
        {"k": fi.Scalar(1.0)},
        times=np.linspace(0, 1, given["steps"] + 1),
        initial=given["initial"],
        bcs=[fi.dirichlet(V, 1.0, on(0, given["side"]))],
        scheme=given["scheme"],
    )
    with fi.count() as counts:
        found = pde.fix(k=given["k"]).identity({"y": fi.Patches(halves(domain), [given["tag"]])})
    assert counts.solves == 0
    return found


def test_every_change_of_a_model_changes_its_identity():
    found = [identity(), *(identity(**{name: value}) for name, value in CHANGES.items())]
    assert not any(same(*pair) for pair in itertools.combinations(found, 2))
    assert same(found[0], identity(MPI.COMM_SELF))


def test_the_order_in_which_data_were_created_does_not_count():
    V = fem.functionspace(mesh.create_unit_interval(COMM, 4), ("P", 1))

    def of(order, values):
        made = [fem.Function(V) for _ in order]
        f, g, h = (made[number] for number in order)
        f.x.array[:], g.x.array[:], h.x.array[:] = values
        return fi.Steady(lambda u, v, p: (f * u - g * h) * v * ufl.dx, V, {}).identity({})

    first = of([0, 1, 2], [1, 2, 3])
    assert all(same(first, of(order, [1, 2, 3])) for order in itertools.permutations(range(3)))
    assert not same(first, of([1, 0, 2], [2, 1, 3]))


@pytest.mark.skipif(COMM.size == 1, reason="needs several ranks")
def test_a_constant_that_differs_between_ranks_is_refused():
    V = fem.functionspace(mesh.create_unit_interval(COMM, 4), ("P", 1))
    source = fem.Constant(V.mesh, 1.0)
    pde = fi.Steady(lambda u, v, p: (u - source) * v * ufl.dx, V, {})
    assert pde.predict(fi.Points([0.5])) == pytest.approx(1)
    source.value = COMM.rank
    with pytest.raises(ValueError, match="differ in the value of a Constant"):
        pde.solve()


def test_a_fit_from_before_a_constant_changed_is_refused():
    V = fem.functionspace(mesh.create_unit_interval(COMM, 4), ("P", 1))
    source = fem.Constant(V.mesh, 1.0)
    pde = fi.Steady(lambda u, v, p: (u - p.k * source) * v * ufl.dx, V, {"k": fi.Scalar(0.0)})
    fit = fi.minimize(fi.Problem(pde, fi.Measurements(fi.Points([0.5]), [2.0], 0.01)))
    source.value = 2.0
    with pytest.raises(ValueError, match="fit again"):
        fi.laplace(fit)
