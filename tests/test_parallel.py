"""Jobs of their own: long runs and failures."""

import pytest
from support import LINE, script

pytestmark = pytest.mark.serial


def test_thousands_of_steps_and_of_gradients():
    code = """
line(steps=3000).at().gradient
problem, peaks = line(steps=1), []
for i in range(3000):
    problem.at(problem.initial + 1e-4 * i).gradient
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
assert peaks[-1] < 1.02 * peaks[500], (peaks[500], peaks[-1])
"""
    job = script(LINE + code, 2)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("fi.minimize(line(), callback=lambda *_: 1 / (MPI.COMM_WORLD.rank - 1))", "ZeroDivision"),
        ("fi.read_measurements('absent.csv')", "absent.csv"),
    ],
)
def test_a_failure_ends_the_job_with_its_cause(code, cause):
    job = script(LINE + code, 2, timeout=60)
    assert job.returncode not in (0, 124)
    assert cause in job.stderr


def test_three_ranks_with_fewer_cells_than_ranks():
    code = """
def evaluate(comm):
    domain = fi.read_mesh("tests/two_triangles.msh", comm).mesh
    V = fem.functionspace(domain, ("P", 2))
    form = lambda u, v, p: (p.k * ufl.dot(ufl.grad(u), ufl.grad(v)) + (u - p.f) * v) * ufl.dx
    pde = fi.Steady(form, V, {"k": fi.Scalar(2.0), "f": fi.Field(V, 1.0)}, bcs=[fi.dirichlet(V, 0)])
    flux = fi.Functional(lambda u, p: p.k * ufl.dot(ufl.grad(u), ufl.FacetNormal(domain)) * ufl.ds)
    data = [fi.Measurements([[0.1, 0.05]], [0.1], 0.1), fi.Measurements(flux, [-1.0], 0.1)]
    point = (problem := fi.Problem(pde, data)).at()
    d = problem.space.normal(0)
    return [point.value, *problem.space.pair(np.array([point.gradient, point.hessian(d)]), d)]
np.testing.assert_allclose(evaluate(MPI.COMM_WORLD), evaluate(MPI.COMM_SELF), rtol=1e-10)
"""
    job = script(LINE + code, 3)
    assert job.returncode == 0, job.stderr
