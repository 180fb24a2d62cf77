"""The resistivity model, against the method of images and against a published profile."""

from dataclasses import replace

import numpy as np
import pytest
from dolfinx import fem, mesh
from scipy import spatial, special
from support import COMM, check_contract, demo, noisy

import fem_inverse as fi
from fem_inverse.models.resistivity import wavenumber_rule
from fem_inverse.models.triangulation import mesh_of_triangles

LINE = np.c_[2.0 * np.arange(10), np.zeros(10)]
BEYOND = np.geomspace(1, 400, 12)
# Wenner, Schlumberger, dipole-dipole, pole-dipole and pole-pole.
ARRAYS = np.array([[0, 9, 3, 6], [1, 8, 4, 5], [1, 0, 4, 5], [2, -1, 5, 6], [3, -1, 6, -1]])


def model_on(section, electrodes, arrays, degree=2):
    V, M = fem.functionspace(section, ("P", degree)), fem.functionspace(section, ("DG", 0))
    rho = fi.Field(M, 10.0, log=True)
    return fi.models.resistivity(V, electrodes, arrays, rho), fem.Function(M)


def resistances(potential, arrays=ARRAYS):
    pair = lambda i, j: np.where(
        (i < 0) | (j < 0), 0, potential(np.abs(LINE[i, 0] - LINE[j, 0] + 1e-300))
    )
    a, b, m, n = arrays.T
    return pair(a, m) - pair(a, n) - pair(b, m) + pair(b, n)


@pytest.fixture(scope="module")
def flat():
    return model_on(fi.models.section_mesh(COMM, LINE), LINE, ARRAYS)


def test_a_half_space_has_the_potential_of_a_point_source(flat):
    exact = resistances(lambda r: 10 / (2 * np.pi * r))
    assert flat[0].predict(fi.Output()) == pytest.approx(exact, rel=0.006)


def two_layers(below, arrays=ARRAYS):
    """A model of 10 Ω m over another resistivity, that resistivity, and the exact resistances."""
    x, z = np.r_[-BEYOND[::-1], np.arange(0, 18.1, 2 / 3), 18 + BEYOND], -np.r_[0, 0.4, BEYOND]
    nodes, depth = np.stack(np.meshgrid(x, z), -1).reshape(-1, 2), -z[4]
    section = mesh_of_triangles(COMM, nodes, spatial.Delaunay(nodes).simplices)
    (model, rho), reflection = model_on(section, LINE, arrays), (below - 10) / (below + 10)
    rho.interpolate(lambda x: np.where(-x[1] < depth, 10.0, below))
    n = np.arange(1, 2000)[:, None]
    images = lambda r: 1 / r + 2 * (reflection**n / np.hypot(r, 2 * n * depth)).sum(axis=0)
    return model, rho, resistances(lambda r: 10 / (2 * np.pi) * images(r), arrays)


@pytest.mark.parametrize("below", [1.0, 40.0])
def test_two_layers_have_the_potential_of_their_images(below):
    model, rho, exact = two_layers(below)
    assert model.predict(fi.Output(), rho=rho) == pytest.approx(exact, rel=0.01)


def test_the_richer_model_shows_the_error_of_the_wavenumbers_over_a_resistor():
    model, rho, exact = two_layers(300.0, np.array([[3, 6, 4, 5], [0, 9, 3, 6]]))
    error = lambda model: abs(model.fix(rho=rho).predict(fi.Output()) / exact - 1).max()
    assert error(model) > 5e-3 and error(model.richer(1, 0)) < 1e-3


def test_a_pole_pole_array_over_a_resistor_is_corrected_for_the_far_boundary():
    model, rho, exact = two_layers(1000.0, np.array([[3, -1, 4, -1], [0, -1, 9, -1]]))
    is_deep = lambda x: 1 * (x[1] < -BEYOND[2])
    layers = fi.PiecewiseConstant(rho.function_space, is_deep, 100.0, log=True)
    data = fi.Measurements(fi.Output(), exact, 0.01 * exact)
    fit = fi.minimize(fi.Problem(fi.parameterize(model, rho=layers), data))
    shift, error = fi.discretization_shift(fit), 1000 - fit["rho"][1]
    assert shift.sources["the far boundary"] > 0.5
    assert shift["rho"][1] == pytest.approx(error, rel=0.2)


def test_a_mesh_that_ends_near_the_electrodes_is_a_doubt():
    section = mesh.create_rectangle(COMM, [[-10, -10], [28, 0]], [19, 5])
    V, exact = fem.functionspace(section, ("P", 2)), resistances(lambda r: 10 / (2 * np.pi * r))
    model = fi.models.resistivity(V, LINE, ARRAYS, fi.Scalar(8.0, log=True))
    with pytest.warns(fi.ConvergenceWarning, match="Extend it to at least 40 "):
        fi.minimize(fi.Problem(model, fi.Measurements(fi.Output(), exact, 0.01 * abs(exact))))


def test_a_source_on_a_ridge_feeds_a_wedge():
    """In a wedge of the angle θ the potential of a source on its edge is ρ / (2 θ r)."""
    slope, along = 0.5, np.arange(-5.0, 6)
    ridge = lambda x: np.c_[x, 100 - slope * np.abs(x)]
    section = fi.models.section_mesh(COMM, ridge(along), ridge(np.array([-1e3, 1e3])))
    model, _ = model_on(section, ridge(along), [[5, -1, 7, 9], [5, -1, 3, 0]])
    inverse_distances = np.array([1 / 2 - 1 / 4, 1 / 2 - 1 / 5]) / np.hypot(1, slope)
    exact = 10 * inverse_distances / (2 * (np.pi - 2 * np.arctan(slope)))
    assert model.predict(fi.Output()) == pytest.approx(exact, rel=0.006)


def test_a_uniform_ground_has_its_own_apparent_resistivity(flat):
    values = resistances(lambda r: 25 / (2 * np.pi * r)) * [1, np.nan, 1, -1, 1]
    profile = fi.ResistivityProfile(LINE, ARRAYS, values)
    model, data = fi.models.apparent_resistivity(flat[0], profile)
    assert np.exp(model.predict(fi.Output())) == pytest.approx([10] * 3, rel=1e-10)
    assert np.exp(data.values) == pytest.approx([25] * 3, rel=0.006) and data.skipped == 2
    assert data.sigma == pytest.approx(0.03 + 5e-4 / np.abs(values[::2]))
    given = fi.models.apparent_resistivity(flat[0], replace(profile, apparent=True))[1]
    assert np.exp(given.values) == pytest.approx(values[values > 0])


@pytest.mark.thorough
def test_derivatives_in_the_resistivity(flat):
    model, _ = fi.models.apparent_resistivity(flat[0], fi.ResistivityProfile(LINE, ARRAYS, 1.0))
    check_contract(fi.Problem(model, noisy(model, fi.Output())))


@pytest.mark.parametrize(("near", "far", "tolerance"), [(1e-3, 0.02, 3e-3), (5, 4000, 1e-3)])
def test_the_wavenumbers_integrate_the_bessel_function(near, far, tolerance):
    wavenumbers, weights = wavenumber_rule(near, far, tolerance)
    r = np.geomspace(near, far, 301)
    integrals = special.k0(np.outer(r, wavenumbers)) @ weights
    assert integrals == pytest.approx(np.pi / (2 * r), rel=tolerance)


@pytest.mark.thorough
def test_the_slag_dump_has_the_response_of_cubic_elements(reference_data):
    given = np.load(reference_data / "resistivity" / "slagdump_pygimli.npz")
    section = mesh_of_triangles(COMM, given["forward_nodes"], given["forward_cells"])
    model, rho = model_on(section, given["electrodes"][:, :2], given["abmn"])
    cells = section.topology.original_cell_index
    rho.x.array[rho.function_space.dofmap.list[:, 0]] = given["forward_rho"][cells]
    ours = given["geometric_factor"] * model.predict(fi.Output(), rho=rho)
    errors = ours / np.load(reference_data / "resistivity" / "slagdump_response_p3.npy") - 1
    assert np.abs(errors).max() < 0.006


def test_bad_input_is_refused(flat):
    V, rho = flat[0].models[0].V, fi.Scalar(1.0)
    with pytest.raises(ValueError, match="from 0 to 9"):
        fi.models.resistivity(V, LINE, ARRAYS + 1, rho)
    with pytest.raises(ValueError, match="away from where its current flows"):
        fi.models.resistivity(V, LINE, [[0, 1, 1, 2]], rho)
    with pytest.raises(ValueError, match="boreholes"):
        fi.models.section_mesh(COMM, [[0, 0], [0, -1], [1, 0]])


@pytest.mark.serial
@pytest.mark.thorough
def test_the_demo_finds_the_bedrock_of_the_borehole(reference_data, tmp_path):
    file = reference_data / "resistivity" / "bedrock.dat"
    summary = demo("resistivity", "--data", file, "--log", 155, out=tmp_path)
    log = summary["log"]  # The borehole has 10 Ω m down to 32 m, and 250 Ω m from 34 m on.
    assert summary["mean_square_misfit"] <= 1
    assert np.interp(np.sqrt(10 * 250), log["resistivity"], log["depth"]) == pytest.approx(
        33, abs=7
    )
