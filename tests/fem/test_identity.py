"""Models that differ in anything have different identities, and the ranks make no difference."""

import itertools

import numpy as np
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
