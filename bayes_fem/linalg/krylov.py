"""Krylov methods for well preconditioned operators, stopped on an estimate of the error."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions, petsc_options

logger = logging.getLogger("bayes_fem")

MOST_ITERATIONS = 2000
_SECONDS_BETWEEN_REPORTS = 5.0
# Relative to the right-hand side, a residual below this is rounding error.
_ROUNDING = 1e-15
# The share of the error that a multigrid cycle is taken to leave, until that is measured.
_FIRST_RATE = 0.4


@dataclass
class Progress:
    """The state of an iteration. An inexact operator may read it to choose its accuracy.

    Attributes:
        residual: The norm of the preconditioned residual.
        allowed: The absolute error that is allowed in the solution.
        amplification: The error for a residual of 1, estimated as the inverse of the least singular
            value met so far.
    """

    iterations: int = 0
    residual: float = math.inf
    allowed: float = 0.0
    amplification: float = 1.0
    converged: bool = False

    def require_convergence(self, what: str) -> None:
        """Raise `ConvergenceError`, with `what` as the solve's name, unless it has converged."""
        if not self.converged:
            raise ConvergenceError(
                f"{what} did not converge in {self.iterations} iterations: the estimated error is "
                f"{self.residual * self.amplification / max(self.allowed, 1e-300):.2g} times "
                "the tolerance; allow more iterations (ksp_max_it) or a larger rtol"
            )


def gmres(
    operator: Callable[[Array], Array],
    rhs: Array,
    allowed_error: float | Callable[[Array], float],
    comm: MPI.Intracomm,
    options: SolverOptions,
    *,
    restart: int = 30,
    most_iterations: int = MOST_ITERATIONS,
    progress: Progress | None = None,
) -> tuple[Array, Progress]:
    """Solve operator(x) = rhs for an array of any shape, starting from zero. Collective.

    Args:
        operator: With its preconditioner and scaling, so that the Euclidean norm is the right one.
        allowed_error: The absolute error to stop at, or a function that gives it for an iterate.
        options: Only its PETSc options and prefix are used.
        progress: A record to update, which may hold the amplification from an earlier solve.

    Returns:
        The last iterate and the record. The caller must check `Progress.converged`.
    """
    progress = progress or Progress()
    solution = np.zeros(rhs.shape)
    size, nonzeros = comm.allreduce(np.array([rhs.size, rhs.any()], dtype=np.int64))
    if not nonzeros:
        progress.converged = True
        return solution, progress
    layout = (rhs.size, int(size))
    with ExitStack() as stack:

        def owned[T: PETSc.Object](created: T) -> T:
            stack.callback(created.destroy)
            return created

        shell = _Shell(operator, rhs.shape)
        matrix = owned(PETSc.Mat().createPython((layout, layout), shell, comm=comm))
        b, x = (
            owned(PETSc.Vec().createWithArray(values.ravel(), layout, comm=comm))
            for values in (rhs, solution)
        )
        ksp = owned(PETSc.KSP().create(comm))
        ksp.setOptionsPrefix(options.prefix)
        ksp.setOperators(matrix)
        ksp.setType("gmres")
        ksp.pc.setType("none")
        ksp.setGMRESRestart(restart)
        ksp.setComputeSingularValues(True)
        ksp.setTolerances(max_it=most_iterations)
        _configure(ksp, options)
        ksp.setConvergenceTest(_ErrorTest(progress, allowed_error, rhs))
        try:
            ksp.solve(b, x)
        finally:
            if shell.failure is not None:
                raise shell.failure
    return solution, progress


def conjugate_gradients(
    matrix: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    allowed_error: float | Callable[[Array], float],
    weights: Array,
    comm: MPI.Intracomm,
    most_iterations: int,
    progress: Progress,
) -> tuple[Array, Progress]:
    """Solve matrix(x) = rhs by CG with a nearly exact preconditioner, from zero. Collective.

    PETSc's methods spend their last preconditioning on confirming convergence. This one predicts
    the error from the size of the last step, which saves one of the two to five that a solve takes.
    A complex `rhs` stands for a complex symmetric matrix, which must be close to a definite one.

    Args:
        allowed_error: The absolute error to stop at, or a function that gives it for an iterate.
        weights: The error is the Euclidean norm after multiplying by these.

    Returns:
        The last iterate and the updated `progress`. The caller must check `Progress.converged`.
    """
    solution, residual = np.zeros(rhs.shape, rhs.dtype), rhs.copy()
    direction, last_energy, last_size = solution, math.inf, math.inf
    rate, is_complex = _FIRST_RATE, np.iscomplexobj(rhs)
    while not progress.converged and progress.iterations < most_iterations:
        guess = precondition(residual)
        scaled = guess * weights
        energy, square = comm.allreduce(
            np.array([guess.ravel() @ residual.ravel(), np.vdot(scaled, scaled)])
        )
        if not (abs(energy) if is_complex else energy) > 0:
            progress.converged = (square if is_complex else energy) == 0
            break
        size = math.sqrt(square.real)
        if progress.iterations:
            guess += (energy / last_energy) * direction
            # One step that converges unusually fast must not make the estimate too hopeful.
            rate = max(size / last_size, rate / 2)
        direction, last_energy, last_size = guess, energy, size
        image = matrix(direction)
        curvature = comm.allreduce(direction.ravel() @ image.ravel())
        if not (abs(curvature) if is_complex else curvature) > 0:
            break
        length = energy / curvature
        solution += length * direction
        progress.iterations += 1
        # Complex products can cancel, and give a step of an odd length that gains little.
        progress.residual = size * (max(rate, abs(1 - length)) if is_complex else rate)
        progress.amplification = max(progress.amplification, abs(length))
        progress.allowed = allowed_error(solution) if callable(allowed_error) else allowed_error
        progress.converged = progress.residual * progress.amplification <= progress.allowed
        image *= length
        residual -= image
    return solution, progress


def relaxed_gmres(
    operator: Callable[[Array, float], Array],
    rhs: Array,
    accuracy: float,
    allowed_error: Callable[[Array], float],
    comm: MPI.Intracomm,
    options: SolverOptions,
    expected_amplification: float,
) -> tuple[Array, Progress]:
    """GMRES for an inexact operator, which is asked for fewer digits as it converges. Collective.

    A Krylov vector enters the solution with a factor of about the current residual, so later
    products may be less accurate. None may be so inaccurate that it could make the operator
    singular.

    Args:
        operator: Takes x and the error that it may make, as a share of the norm of x.
        accuracy: The absolute error that all products together may leave in the residual.
        allowed_error: Gives the absolute error to stop at, for an iterate.
        expected_amplification: The `Progress.amplification` that `accuracy` allows for. Products
            become more accurate if the true one proves larger.

    Returns:
        The last iterate and its `Progress`. The caller must check `Progress.converged`.
    """
    progress, start = Progress(), global_norm(comm, rhs)

    def relaxed(x: Array) -> Array:
        norm = global_norm(comm, x)
        # Krylov vectors have the norm 1. Any other x is an iterate, passed in at a restart.
        weight = min(progress.residual, start) if abs(norm - 1) < 1e-10 else norm
        surprise = max(progress.amplification / expected_amplification, 1)
        relative = min(accuracy / (2 * weight * surprise), 0.07 / progress.amplification)
        return operator(x, relative) if norm else x

    vector_bytes = 8 * comm.allreduce(rhs.size)
    restart = int(np.clip(options.budget(comm).dense_vectors / vector_bytes, 10, 500))
    return gmres(relaxed, rhs, allowed_error, comm, options, restart=restart, progress=progress)


def _configure(ksp: PETSc.KSP, options: SolverOptions) -> None:
    """Apply the user's PETSc options, and refuse those that have no effect."""
    with petsc_options(options.prefix, options.petsc):
        try:
            ksp.setFromOptions()
            ksp.setUp()
        except PETSc.Error as error:
            raise InputError(f"PETSc cannot use the options {dict(options.petsc)}") from error
        # The solver stops on its own estimate of the error, so these would do nothing.
        ignored = {"ksp_rtol", "ksp_atol"}
        for name in options.petsc:
            if name in ignored or not PETSc.Options().used(options.prefix + name):
                remedy = "; set the accuracy with rtol" if name in ignored else ""
                raise InputError(f"the PETSc option {name!r} has no effect here{remedy}")


class _Shell:
    """The context of a PETSc shell matrix, which keeps any exception that its operator raises."""

    def __init__(self, operator: Callable[[Array], Array], shape: tuple[int, ...]) -> None:
        self._operator, self._shape = operator, shape
        self.failure: BaseException | None = None

    def mult(self, _: PETSc.Mat, x: PETSc.Vec, y: PETSc.Vec) -> None:
        try:
            y.array_w[:] = self._operator(x.array_r.reshape(self._shape)).ravel()
        except BaseException as error:
            # PETSc would replace it with an error code of its own.
            self.failure = error
            raise


class _ErrorTest:
    """A KSP convergence test on the estimated error: the residual times the amplification."""

    def __init__(
        self, progress: Progress, allowed_error: float | Callable[[Array], float], rhs: Array
    ) -> None:
        self._progress, self._allowed_error, self._shape = progress, allowed_error, rhs.shape
        self._reported_at = time.monotonic()
        # The right-hand side is a first guess at the solution.
        progress.allowed = allowed_error(rhs) if callable(allowed_error) else allowed_error

    def __call__(self, ksp: PETSc.KSP, iterations: int, residual: float) -> int:
        state, reasons = self._progress, PETSc.KSP.ConvergedReason
        state.iterations, state.residual = iterations, residual
        if not math.isfinite(residual):
            return reasons.DIVERGED_NANORINF
        if iterations == 0:
            self._floor = _ROUNDING * residual
            self._residual_at_update = residual
        elif residual > 0:
            least = ksp.computeExtremeSingularValues()[1]
            if least > 0:
                state.amplification = max(state.amplification, 1 / least)
            self._update_allowed_error(ksp)
        self._report()
        # Before the first step, the amplification may not be known at all.
        margin = max(state.amplification, 0 if iterations else 30)
        state.converged = residual * margin <= state.allowed or residual <= self._floor
        return reasons.CONVERGED_RTOL if state.converged else reasons.ITERATING

    def _update_allowed_error(self, ksp: PETSc.KSP) -> None:
        """Update it only near convergence or after a large gain: the iterate costs a step."""
        state = self._progress
        if callable(self._allowed_error) and (
            state.residual * state.amplification <= state.allowed
            or state.residual < self._residual_at_update / 100
        ):
            self._residual_at_update = state.residual
            iterate = ksp.buildSolution()
            state.allowed = self._allowed_error(iterate.array_r.reshape(self._shape))
            iterate.destroy()

    def _report(self) -> None:
        if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at, state = time.monotonic(), self._progress
            excess = state.residual * state.amplification / max(state.allowed, 1e-300)
            logger.info("iteration %d: error %.1e times the tolerance", state.iterations, excess)
