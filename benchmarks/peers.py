"""The posterior mean by other methods, each stopped as soon as it is within 1e-6 of the answer."""

import importlib.util
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from scipy.sparse.linalg import LinearOperator, cg

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.shifts import ShiftedSolves
from bayes_fem.posterior.precision import precision_action
from benchmarks.cases import Case, Grid, heading, report, smooth_q, timed

ACCURACY = 1e-6


class _Stop(Exception):
    pass


class Race:
    """Times an iteration, not counting the checks, until it is accurate or has taken too long."""

    def __init__(self, case: Case, patience: float) -> None:
        self.case, self.data = case, case.data()
        self._ours = case.best_posterior(self.data).seconds
        self._exact = case.posterior(self.data, rtol=1e-9).mean.x.array
        self._limit = patience * self._ours

    def run(self, method: Callable[["Race"], None]) -> str:
        self._steps, self._error = 0, 1.0
        self.restart_clock()
        with suppress(_Stop):
            method(self)
        ratio = (time.perf_counter() - self._start) / self._ours
        if self._error > ACCURACY:
            return f"> {ratio:.0f}× (error {self._error:.0e} after {self._steps} steps)"
        return f"{ratio:.0f}× ({self._steps} steps)"

    def restart_clock(self) -> None:
        self._start = time.perf_counter()

    def check(self, nodal_values: Array) -> None:
        seconds, error = timed(
            lambda: np.linalg.norm(nodal_values - self._exact) / np.linalg.norm(self._exact)
        )
        self._start += seconds
        self._steps, self._error = self._steps + 1, error
        if error <= ACCURACY or time.perf_counter() - self._start > self._limit:
            raise _Stop


def _prior_preconditioned_cg(race: Race, space: Any, B: Any, prior: Any, rhs: Array) -> None:
    size = (len(rhs), len(rhs))
    operator, preconditioner = (LinearOperator(size, each, dtype=float) for each in (B, prior))
    cg(
        operator,
        rhs,
        rtol=0,
        maxiter=10**6,
        M=preconditioner,
        callback=lambda u: race.check(space.embedding.extend(u)),
    )


def textbook(race: Race) -> None:
    """CG preconditioned by the prior, with factorised inner solves."""
    space = race.case.grid.space()
    race.restart_clock()
    problem, options = race.case.problem(space), SolverOptions(1e-10)
    equations = problem.linear_problem(race.data, n=race.case.n).equations
    free, many = problem.space, options.for_solves(100)
    rhs = free.apply_mass(problem.A.inverse(options).apply(free.dual(race.data, "")))
    prior = problem.prior.covariance_of_duals(many)
    _prior_preconditioned_cg(race, free, precision_action(equations, many), prior, rhs)


def sinc(race: Race) -> None:
    """The same for Example 2, with A0^(1/4) by sinc quadrature (Bonito and Pasciak)."""
    space = race.case.grid.space()
    race.restart_clock()
    problem, options = race.case.problem(space), SolverOptions(1e-10)
    free, pencil, many = problem.space, problem.A.laplacian.pencil, options.for_solves(100)
    noise, s = problem.noise.covariance, 0.75
    # The error is about exp(−π²/step): this is the largest step that can reach the accuracy.
    step = np.pi**2 / np.log(1 / ACCURACY)
    logs = step * np.arange(
        -np.ceil(np.log(1 / ACCURACY) / (1 - s) / step), np.ceil(np.log(1 / ACCURACY) / s / step)
    )
    shifts, solves = pencil.lowest * np.exp(logs), ShiftedSolves(pencil.grid, None, options)
    shifts = np.append(
        shifts,
        shifts[-1] * np.exp(step * np.arange(1, np.log(pencil.highest / pencil.lowest) / step)),
    )

    def whiten(vector: Array) -> Array:
        rhs = pencil.grid.stiffness @ vector[None]
        total = sum(shift ** (1 - s) * solves.solve(shift, rhs)[0] for shift in shifts)
        r = noise.variable.mean * vector + free.solve_mass(noise.variable.deviation(vector))
        return step * np.sin(np.pi * s) / np.pi * total + r

    forward, precision = (
        each.action(many) for each in (problem.A**-1, problem.prior.covariance**-1)
    )

    def B(u: Array) -> Array:
        return free.apply_mass(forward(whiten(whiten(forward(u)))) + race.case.lam * precision(u))

    rhs = free.apply_mass(forward(whiten(whiten(free.vector(race.data, "")))))
    _prior_preconditioned_cg(race, free, B, problem.prior.covariance_of_duals(many), rhs)


def hippylibx(race: Race) -> None:
    """Its own model classes and CG. A penalty stands in for the prior's Dirichlet condition."""
    import hippylibX as hpx
    from hippylibX.algorithms.cgsolverSteihaug import (
        CGSolverSteihaug,
        CGSolverSteihaug_ParameterList,
    )
    from hippylibX.modeling.prior import SqrtPrecisionPDE_Prior

    V, n = race.data.function_space, race.case.n
    q, dx = smooth_q(V.mesh), ufl.dx(degree=4)
    nodes = fem.locate_dofs_topological(V, 1, mesh.exterior_facet_indices(V.mesh.topology))
    bcs = [fem.dirichletbc(0.0, nodes, V)]
    precision, penalty = fem.Constant(V.mesh, n), 1e14

    def build() -> tuple[Any, Any]:
        pde = hpx.PDEVariationalProblem(
            [V] * 3,
            lambda z, u, p: (ufl.inner(ufl.grad(z), ufl.grad(p)) + (q * z - u) * p) * dx,
            bcs,
            bcs,
            is_fwd_linear=True,
        )
        prior = SqrtPrecisionPDE_Prior(
            V, lambda u, v: ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx + penalty * u * v * ufl.ds
        )
        misfit = hpx.NonGaussianContinuousMisfit(
            [V] * 3, lambda z, _: precision / 2 * (z - race.data) ** 2 * dx, bcs
        )
        model = hpx.Model(pde, prior, misfit)
        x, gradient = model.generate_vector(), model.generate_vector(hpx.PARAMETER)
        model.solveFwd(x[hpx.STATE], x)
        model.solveAdj(x[hpx.ADJOINT], x)
        model.evalGradientParameter(x, gradient)
        model.setPointForHessianEvaluations(x, gauss_newton_approx=True)
        return model, gradient

    build()  # Compiling forms is not counted, for either side.
    race.restart_clock()
    model, gradient = build()
    settings = CGSolverSteihaug_ParameterList()
    for name, value in {
        "rel_tolerance": 0,
        "abs_tolerance": 0,
        "max_iter": 10**6,
        "print_level": -1,
    }.items():
        settings[name] = value
    solver, hessian = CGSolverSteihaug(settings, V.mesh.comm), hpx.ReducedHessian(model)
    step, inverse = model.generate_vector(hpx.PARAMETER), model.Rsolver()

    class Checking:
        def solve(self, residual: Any, preconditioned: Any) -> None:
            race.check(-step.array)
            inverse.solve(residual, preconditioned)

    solver.set_operator(hessian.mat)
    solver.set_preconditioner(Checking())
    solver.solve(gradient, step)


def peers(large: bool) -> None:
    """On one rank."""
    methods = {"Textbook CG": textbook}
    if importlib.util.find_spec("hippylibX"):
        methods["hIPPYlibx"] = hippylibx
    grid = Grid(2, 66_000)
    heading(f"Example 1 on {grid}: time over ours, at equal accuracy", "λ", *methods)
    for lam in (1e-6, 1e-10, 1e-14):
        race = Race(Case(grid, lam), patience=1000 if large else 120)
        report(f"{lam:g}", *(race.run(method) for method in methods.values()))
    case = Case(Grid(2, 10_000), 1e-10, example=2)
    heading(f"Example 2 on {case.grid}: time over ours", "λ", "Sinc quadrature in textbook CG")
    report(f"{case.lam:g}", Race(case, patience=100).run(sinc))
