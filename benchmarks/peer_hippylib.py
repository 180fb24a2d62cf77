"""hIPPYlib's side, on legacy FEniCS."""

import logging
from functools import partial

import dolfin as dl
import hippylib as hp
import numpy as np
import ufl
from problems import QUADRATURE_DEGREE, diffusion, on_sides
from timing import serve

dl.set_log_active(False)
for logger in ("FFC", "UFL"):
    logging.getLogger(logger).setLevel(logging.WARNING)
dx = ufl.dx(metadata={"quadrature_degree": QUADRATURE_DEGREE})
NEWTON = {
    "snes_linesearch_type": "basic",
    "snes_lag_jacobian": 20,
    "snes_atol": 1e-10,
    "ksp_type": "bcgs",
    "pc_type": "ilu",
    "ksp_rtol": 1e-4,
}


def direct(kind, package):
    solver = hp.PETScLUSolver(dl.MPI.comm_world, "petsc")
    solver.ksp().getPC().setType(kind)
    solver.ksp().getPC().setFactorSolverType(package)
    return solver


def krylov(method, preconditioner):
    solver = hp.PETScKrylovSolver(dl.MPI.comm_world, method, preconditioner)
    solver.parameters["relative_tolerance"] = 1e-9
    return solver


def padded(points):
    points = np.atleast_2d(points)
    return np.pad(points, [(0, 0), (0, 3 - points.shape[1])]).T


def assign(vector, values):
    vector.set_local(values)
    vector.apply("insert")


def condition(V, value, fixed):
    bc = dl.DirichletBC(V, value, lambda x, on_boundary: on_boundary and fixed(padded(x))[0])
    bc.get_boundary_values()  # finds the facets now, once
    return bc


class BoundaryValues(dl.Function):
    """hIPPYlib tells a boundary value the time by setting its attribute `t`."""

    def advance(self, time):
        assign(self.vector(), self.formula(time))

    t = property(fset=advance)


class HalfSquare(hp.ContinuousStateObservation):
    """Counts prescribed values of u in the cost, which passing conditions to the base would not."""

    def __init__(self, V, zero):
        super().__init__(V, dx, [], noise_variance=1.0)
        self.zero = zero

    def grad(self, i, x, out):
        super().grad(i, x, out)
        if i == hp.STATE:
            self.zero.apply(out)

    def apply_ij(self, i, j, direction, out):
        super().apply_ij(i, j, direction, out)
        if i == j == hp.STATE:
            self.zero.apply(out)


def derivatives(solver, incremental_solver, problem, n):
    create = [dl.UnitIntervalMesh, dl.UnitSquareMesh, dl.UnitCubeMesh]
    mesh = create[problem.dimension - 1](*[n] * problem.dimension)
    Q = dl.FunctionSpace(mesh, "Lagrange", 1)
    V = dl.VectorFunctionSpace(mesh, "Lagrange", 1) if problem.vector else Q
    position, nodes = ufl.SpatialCoordinate(mesh), padded(Q.tabulate_dof_coordinates())
    bc = zero = condition(V, dl.Constant(np.zeros(V.ufl_element().value_shape())), problem.fixed)
    if problem.boundary:
        values = BoundaryValues(V)
        values.formula = partial(problem.boundary, nodes)
        bc = condition(V, values, problem.fixed)
        bc.function_arg = values  # where hIPPYlib looks for it; FEniCS 2019.1 does not set it
    misfit = HalfSquare(V, zero)

    def steady(u, m, v):
        return problem.integrand(u, m, v, position, None) * dx

    def step(u, old, m, v, t):
        change = (u - old) / problem.dt * v
        return (change + problem.integrand(u, m, v, position, dl.Constant(t))) * dx

    if problem.steps:
        step.dt, initial = problem.dt, dl.Function(V)
        assign(initial.vector(), problem.initial(nodes))
        parts = [V, Q, V], step, bc, zero, initial, 0.0, problem.steps * problem.dt
        if problem.linear:
            pde = hp.TimeDependentPDEVariationalProblem(*parts, is_fwd_linear=True)
        else:
            pde = hp.SNES_TimeDependentPDEVariationalProblem(*parts, solver_params=NEWTON)
        pde.solverA, pde.solverAadj = solver(), solver()
        misfit = hp.MisfitTD([misfit] * len(problem.observed), pde.times[list(problem.observed)])
    else:
        pde = hp.PDEVariationalProblem([V, Q, V], steady, bc, zero, problem.linear)
        pde.solver = solver()
    pde.solver_fwd_inc, pde.solver_adj_inc = incremental_solver(), incremental_solver()

    model = hp.Model(pde, None, misfit)
    x, d, out = model.generate_vector(), pde.generate_parameter(), pde.generate_parameter()
    operator = None

    def gradient(values):
        nonlocal operator
        operator = None
        assign(x[hp.PARAMETER], values)
        model.solveFwd(x[hp.STATE], x)
        model.solveAdj(x[hp.ADJOINT], x)
        pde.evalGradientParameter(x, out)
        return misfit.cost(x), out.get_local()

    def hessian(values):
        nonlocal operator
        if operator is None:
            model.setPointForHessianEvaluations(x)
            operator = hp.ReducedHessian(model, misfit_only=True)
        assign(d, values)
        operator.mult(d, out)
        return out.get_local()

    return {"x": nodes, "gradient": gradient, "hessian": hessian}


def conductivity(solver, problem, n):
    mesh = dl.UnitSquareMesh(n, n)
    V, Q = dl.FunctionSpace(mesh, "Lagrange", 2), dl.FunctionSpace(mesh, "Lagrange", 1)
    bc, zero = (
        condition(V, value, lambda x: on_sides(x, 1))
        for value in (dl.Expression("x[1]", degree=1), dl.Constant(0.0))
    )

    def residual(u, m, v):
        return (diffusion(u, m, v) - dl.Constant(0.0) * v) * dx  # FEniCS needs a right-hand side

    pde = hp.PDEVariationalProblem([V, Q, V], residual, bc, zero, is_fwd_linear=True)
    pde.solver, pde.solver_fwd_inc, pde.solver_adj_inc = solver(), solver(), solver()
    prior = hp.BiLaplacianPrior(
        Q, problem.gamma, problem.delta, solver_type="lu", lu_method="petsc"
    )
    table = np.loadtxt(problem.data, delimiter=",", skiprows=1)
    (sigma,) = set(table[:, 3])
    readings = hp.assemblePointwiseObservation(V, table[:, :2].copy())
    misfit = hp.DiscreteStateObservation(readings, noise_variance=sigma**2)
    assign(misfit.d, table[:, 2].copy())
    model = hp.Model(pde, prior, misfit)
    settings = hp.ReducedSpaceNewtonCG_ParameterList()
    settings["rel_tolerance"] = problem.tolerance
    settings["max_iter"] = 50
    settings["cg_max_iter"] = 300  # the default cuts the last Newton steps short
    settings["print_level"] = -1

    def fit():
        newton = hp.ReducedSpaceNewtonCG(model, settings)
        newton.solve(model.generate_vector())
        if not newton.converged:
            raise RuntimeError(newton.termination_reasons[newton.reason])
        return newton.final_cost

    return {"fit": fit}


if __name__ == "__main__":
    # Krylov methods win where a matrix serves one solve, which is all but the steady Hessians.
    cg, bicgstab = partial(krylov, "cg", "icc"), partial(krylov, "bicgstab", "ilu")
    lu, cholmod = partial(direct, "lu", "petsc"), partial(direct, "cholesky", "cholmod")
    serve(
        heat=partial(derivatives, cg, cg),
        allen_cahn=partial(derivatives, cg, cg),
        elasticity=partial(derivatives, cg, cholmod),
        advection=partial(derivatives, bicgstab, bicgstab),
        burgers=partial(derivatives, bicgstab, bicgstab),
        rod=partial(derivatives, lu, lu),
        conductivity=partial(conductivity, cholmod),
    )
