"""The mean and a few variances on a finer mesh, by correcting those of the coarse mesh.

With the derivative J of the readings and the covariances C of u and N of the noise, the mean is
C Jᵀa, where (J C Jᵀ + N) a = y. The *kriging weights* a have one entry for each reading on any
mesh, and the coarse mesh nearly inverts that matrix. So the fine mesh needs only a few products
with J, Jᵀ and C, whereas a solver of its own would need one for each reading, or large factors.
"""

from collections.abc import Callable, Iterator

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import paired
from bayes_fem.model.factored import factorable
from bayes_fem.model.misfit_terms import ReadingsTerm
from bayes_fem.model.types import Field
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.solver import Solver

_MOST_PASSES = 12
# A correction is the last if it is below this share of the change that the finer mesh has made.
_LAST = 0.5
# A variance that is corrected by less than this share needs no further pass.
_SLIGHT = 0.02
# Errors in C of these sizes hardly change the mean, and a variance.
_MEAN_RTOL, _VARIANCE_RTOL = 1e-5, 1e-3
# With fewer readings, the fine mesh's own solver takes no more products.
_LEAST_READINGS = 20


class Correction:
    """Solves a `fine` problem with the help of a coarse one. All its methods are collective.

    They raise `ConvergenceError` if the meshes differ too much, as the data see them.

    Args:
        solver: That of the `coarse` problem. Its residuals need more digits than a mean does.
    """

    @staticmethod
    def suits(problem: LinearProblem) -> bool:
        """Whether a problem's readings are the same on a finer mesh, and this route is quicker."""
        readings, data = problem.equations.readings, problem.data
        if readings is None or data.is_field or len(data.covariates):
            return False
        # The first product with readings in factors costs as much as all the others.
        return len(readings) >= _LEAST_READINGS and factorable(readings.observation) is None

    def __init__(self, coarse: LinearProblem, solver: Solver, fine: LinearProblem) -> None:
        old, new = coarse.equations.readings, fine.equations.readings
        assert old is not None and new is not None
        self._coarse, self._solver, self._fine, self._old, self._new = (
            coarse,
            solver,
            fine,
            old,
            new,
        )

    def mean(self, moved: Callable[[Array], Array], mean: Field, squares: Callable) -> Array:
        """The fine posterior mean, as a vector of the fine problem's `fields`.

        Args:
            moved: Takes a vector of the coarse space to the same function on the fine one.
            mean: The coarse mean on the fine mesh.
            squares: Gives the squared norm of each part of a field on the fine mesh.
        """
        fine, space = self._fine, self._fine.equations.space
        weights = self._solved(self._coarse.data.values[None])[0]
        nothing, data = np.zeros((1, len(space.root_volumes))), fine.data.values[None]
        for fields, _, _, change in self._passes(nothing, data, weights, _MEAN_RTOL):
            found = (step := moved(change[0])) - fields[0]
            whole = space.combined([(1.0, fine.fields.field(found, "")), (-1.0, mean)])
            if (squares(space.function(step, "")) <= _LAST**2 * squares(whole)).all():
                return found
        raise ConvergenceError("the corrections of the mean do not converge")

    def variances(self, coarse: Array, fine: Array) -> Array:
        """Those of some linear functionals of u, given their dual vectors on both meshes."""
        response = self._solver.respond(coarse, "u")
        assert response.quadratic_forms is not None
        weights, before = (
            self._old.weights * self._old.apply(response.state),
            response.quadratic_forms,
        )
        for _, forms, excess, _ in self._passes(fine, 0.0, weights, _VARIANCE_RTOL):
            found = forms - excess
            if (excess <= np.maximum(_LAST * abs(found - before), _SLIGHT * found)).all():
                return found / self._fine.n
        raise ConvergenceError("the corrections of the variances do not converge")

    def _passes(
        self, duals: Array, data: Array | float, weights: Array, rtol: float
    ) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Improve the kriging weights a of each row by conjugate gradients, for N = 1/W, C = C0/λ.

        Args:
            duals, data: A functional e of u, or else the data y, for each row.
            weights: The coarse mesh's a, for its own entries of the readings.

        Yields:
            The fields C (e − Jᵀa); the variances of the errors of predicting e with those weights;
            about how much the next weights lower these; and the coarse vector that they add to the
            mean.
        """
        old, new, equations = self._old, self._new, self._fine.equations
        space, options = equations.space, self._fine.options.for_solves(3 * len(duals))
        forward = equations.forward_map(options.tighter(1e-2))
        covariance = equations.prior.covariance_of_duals(options.with_rtol(rtol))

        def products(duals: Array | float, weights: Array) -> tuple[Array, Array, Array]:
            own = _reordered(weights, old, new)
            errors = duals - forward.apply_adjoint(new.apply_adjoint(own))
            fields, noise = covariance(errors) / equations.lam, own / new.weights
            forms = paired(space, errors, fields) + paired(space, own, noise)
            return fields, forms, new.apply(forward.apply(fields)) - noise

        fields, forms, residuals = products(duals, weights)
        residuals, direction = _reordered(data + residuals, new, old), 0 * weights
        before = np.full(len(weights), np.inf)
        for _ in range(_MOST_PASSES):
            step, change = self._solved(residuals)
            gain = paired(space, step, residuals)
            yield fields, forms, gain, change
            direction, before = step + (gain / before)[:, None] * direction, gain + 1e-300
            images, curvatures, responses = products(0.0, direction)
            lengths = gain / (curvatures + 1e-300)
            fields, forms = fields + lengths[:, None] * images, forms - lengths * gain
            residuals = residuals + lengths[:, None] * _reordered(responses, new, old)

    def _solved(self, data: Array) -> tuple[Array, Array]:
        """The coarse mesh's kriging weights and means for a block of data."""
        found = self._solver.solve(RightHandSide(data=data))
        return self._old.weights * (data - self._old.apply(found.state)), found.u


def _reordered(rows: Array, source: ReadingsTerm, target: ReadingsTerm) -> Array:
    """The same readings, as the ranks own them on another mesh."""
    return source.observation.gathered(rows)[:, target.observation.owned]
