"""Labels, stored values and seeded draws on one rank and on all of them."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem
from dolfinx import mesh as meshes
from mpi4py import MPI
from support import COMM, ROOT

import fem_inverse as fi
from fem_inverse.fem.fields import mass_matrix
from fem_inverse.fem.forms.numbering import cell_order
from fem_inverse.fem.forms.workspace import block_of
from fem_inverse.problem.priors.gaussian import square_root
from fem_inverse.spaces import Space


def build(kind, cell, comm):
    make = meshes.create_unit_cube if "hedron" in cell else meshes.create_unit_square
    mesh = make(comm, *[3, 3, 2] if "hedron" in cell else [5, 4], meshes.CellType[cell])
    mesh.geometry.x[:] *= [1, 1.1, 1.23]  # so that refinement finds no edges of equal length
    mesh.topology.create_entities(1)
    if "refined" in kind:
        edges = meshes.locate_entities(mesh, 1, lambda x: x[0] < (0.45 if "partly" in kind else 2))
        mesh = meshes.refine(mesh, edges)[0]
    if "submesh" in kind:
        dimension = mesh.topology.dim - ("facet" in kind)
        region = lambda x: x[2] < 1e-9 if "facet" in kind else x[0] < 0.9
        mesh = meshes.create_submesh(
            mesh, dimension, meshes.locate_entities(mesh, dimension, region)
        )[0]
    return mesh


def stored(mesh, family, degree):
    """What a file would hold of one function, in the order of the labels."""
    V = fem.functionspace(mesh, basix.ufl.element(family, mesh.basix_cell(), degree))
    u, block = fem.Function(V), block_of(V)
    # It lies in the space, since the rules for moments are not symmetric.
    u.interpolate(
        lambda x: (
            (1 + np.arange(V.value_size))[:, None]
            + (family == "P" or degree > 1) * (x[0] + 3 * x[1])
        )
    )
    values, frame = u.x.array[: block.size], block.frame()
    values = values if frame is None else frame @ values
    labels, values = (np.concatenate(mesh.comm.allgather(a)) for a in (block.labels(), values))
    assert len(set(labels)) == len(labels)
    return np.sort(labels), values[labels.argsort()]


@pytest.mark.parametrize(
    "kind, cell",
    [
        *[(kind, "triangle") for kind in ("plain", "refined", "partly refined", "refined submesh")],
        *[(kind, "tetrahedron") for kind in ("plain", "refined")],
        *[(kind, "hexahedron") for kind in ("submesh", "facet submesh")],
    ],
)
def test_stored_values_do_not_depend_on_the_ranks(kind, cell):
    shared, whole = (build(kind, cell, comm) for comm in (COMM, MPI.COMM_SELF))
    vector_valued = [] if "facet" in kind else [("RT", 1), ("RT", 2), ("N1curl", 1), ("N1curl", 2)]
    for element in [("P", 3), ("DG", 2), *vector_valued]:
        np.testing.assert_allclose(stored(shared, *element), stored(whole, *element), atol=1e-11)
    np.testing.assert_allclose(fi.random_points(shared, 9, 0), fi.random_points(whole, 9, 0))


def test_meshes_that_were_generated_or_read_keep_the_order_of_their_cells():
    squares = [
        meshes.create_unit_square(COMM, 4, 3, diagonal=d)
        for d in meshes.DiagonalType
        if d.name != "shared_facet"
    ]
    files = [fi.read_mesh(ROOT / "meshes" / name, COMM).mesh for name in ("plate.msh", "basin.msh")]
    for mesh in [
        *squares,
        *files,
        meshes.create_unit_interval(COMM, 8),
        build("plain", "tetrahedron", COMM),
    ]:
        assert (cell_order(mesh)[0] == mesh.topology.original_cell_index).all()


@pytest.mark.parametrize(
    "kind, cell, element",
    [
        ("refined submesh", "triangle", ("P", 1)),
        ("refined", "triangle", ("RT", 2)),
        ("plain", "tetrahedron", ("N1curl", 2)),
    ],
)
def test_random_fields_and_saved_fits_do_not_depend_on_the_ranks(kind, cell, element, folder):
    problems, draws = [], []
    x = np.array([[0.21, 0.33, 0.5], [0.62, 0.71, 0.2], [0.77, 0.14, 0.9]])
    sensors = fi.Points(x[:, : 3 if cell == "tetrahedron" else 2], component=0)
    for comm in (COMM, MPI.COMM_SELF):
        V = fem.functionspace(build(kind, cell, comm), element)
        pde = fi.Steady(lambda u, v, p: ufl.inner(u - p.f, v) * ufl.dx, V, {"f": fi.Field(V)})
        data = fi.Measurements(sensors, [1.0, 2.0, -1.0], 0.1)
        problems.append(problem := fi.Problem(pde, data, prior={"f": fi.L2(V, 1.0)}))
        (draw,) = problem.distribution("f").sample(np.random.default_rng(0), 1)
        draws.append(pde.predict(sensors, f=draw))
    np.testing.assert_allclose(*draws, 1e-6)
    fi.save(fi.minimize(problems[0], progress=False), folder / "fit.h5")
    expected = fi.minimize(problems[1], progress=False).x
    np.testing.assert_allclose(fi.load(folder / "fit.h5", problems[1]).x, expected, atol=1e-6)


@pytest.mark.serial
def test_a_square_root_in_a_frame_gives_the_covariance():
    V = fem.functionspace(build("partly refined", "triangle", COMM), ("RT", 2))
    space, M = Space(COMM, {"f": fi.Field(V).block}), mass_matrix(V).local.toarray()
    root = square_root(lambda x: x @ M, lambda w: w @ np.linalg.inv(M), space)(np.eye(len(M)))
    np.testing.assert_allclose(root.T @ root, M, atol=1e-8 * M.max())


def test_a_global_number_has_one_label():
    mesh = build("refined", "triangle", COMM)
    block = block_of(fem.functionspace(mesh, basix.ufl.real_element("triangle", (2,))))
    assert np.concatenate(COMM.allgather(block.labels())).tolist() == [0, 1]
    assert block.frame() is None
