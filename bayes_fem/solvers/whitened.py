"""The normal equations in whitened coordinates, which need only the four contracts.

With u = C0^(1/2) v they are (X X* + λ) v = g. Here X* = W^(1/2) G F C0^(1/2) takes white noise to
whitened data, and its singular values say how well the data determine each mode.
"""

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import SVD
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.factored import Separable
from bayes_fem.model.misfit_terms import MisfitTerm
from bayes_fem.model.observation import Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide

# Modes on which the data weigh less than this share of the prior hardly change a variance.
_FAINT = 0.02
_largest: WeakKeyDictionary[MisfitTerm, float] = WeakKeyDictionary()


class WhitenedMaps:
    """The maps between v, u, the state and the data, on blocks. All are collective.

    Args:
        options: Those of the posterior that the maps are for, with the number of vectors.
        rtol: An accuracy that is enough, if it is less than that posterior would need.

    Attributes:
        options: Those of the maps themselves.
    """

    def __init__(
        self, equations: NormalEquations, options: SolverOptions, rtol: float | None = None
    ) -> None:
        self._equations, self._space, structure = equations, equations.space, equations.structure
        # Precise sensors amplify an error in these maps by the span of the singular values of X.
        is_mild = structure is not None and structure.sensor_strength <= 100
        tight = options.with_rtol(options.acceptable).tighter(1e-4 if is_mild else 1e-6)
        self.options = tight if rtol is None or rtol < tight.rtol else options.with_rtol(rtol)
        self._forward = equations.forward_map(self.options)
        self._root = equations.prior.covariance_root_of_duals(self.options)

    @staticmethod
    def obstacle(prior: GaussianMeasure) -> str | None:
        """Why equations with this prior cannot be whitened; None if they can."""
        steady = prior.in_space if isinstance(prior, Separable) else prior
        is_symmetric = steady.covariance_function is None
        return None if is_symmetric else "it needs the symmetric root of the prior"

    def unknown(self, v: Array) -> Array:
        """u = C0^(1/2) v."""
        return self._root(self._space.apply_mass(v))

    def states(self, u: Array) -> Array:
        """F u."""
        return self._forward.apply(u)

    def fields(self, v: Array) -> tuple[Array, Array]:
        """u and the state."""
        u = self.unknown(v)
        return u, self._forward.apply(u)

    def from_weighted(self, weighted: Array) -> Array:
        """The vectors C0^(1/2) Fᵀ Gᵀ `weighted`, for weighted data such as W y."""
        duals = self._equations.misfit.apply_adjoint(weighted)
        return self._root(self._forward.apply_adjoint(duals))

    def from_many_weighted(self, weighted: Array) -> Array:
        """`from_weighted` for more rows than should be solved for at once."""
        rows = np.empty((len(weighted), len(self._space.root_volumes)))
        for batch in self.batches(0, len(weighted), "sensors"):
            rows[batch] = self.from_weighted(weighted[batch])
        return rows

    def batches(self, start: int, stop: int, what: str) -> Iterator[range]:
        """Batches that are small enough for vectors of u and for states."""
        spaces = self._space, self._equations.misfit.space
        return batches(max(spaces, key=lambda space: space.size), start, stop, what)

    def explained_variances(self, svd: SVD, evaluation: Observation | None, of: Quantity) -> Array:
        """`Solver.explained_variances`, from the singular values and vectors of X*."""
        space, lam = self._equations.space_of(of), self._equations.lam
        read = space.nodal_values if evaluation is None else evaluation.apply
        shares = svd.values**2 / (svd.values**2 + lam) / lam
        total = np.zeros(len(space.root_volumes if evaluation is None else evaluation.owned))
        for batch in batches(space, 0, len(shares), "modes"):
            u = self.unknown(svd.right[batch])
            total += shares[batch] @ read(u if of == "u" else self._forward.apply(u)) ** 2
        return total

    def right_hand_side(self, rhs: RightHandSide) -> Array:
        """The vectors g, without the part that the data and their noise give."""
        duals = np.zeros((rhs.columns, len(self._space.root_volumes)))
        if rhs.on_u is not None:
            duals += rhs.on_u
        if rhs.on_state is not None:
            duals += self._forward.apply_adjoint(rhs.on_state)
        vectors = duals if rhs.on_u is None and rhs.on_state is None else self._root(duals)
        return vectors if rhs.prior is None else vectors + self._equations.lam * rhs.prior


def lam_for_modes(equations: NormalEquations, options: SolverOptions) -> Callable[[float], float]:
    """A function from a number of modes to about the λ at which the data determine so many.

    It gives at most the λ at which they determine the first. Collective.
    """
    if (structure := equations.structure) is not None:
        # The symbol of a PDE knows nothing of its boundary, and vanishes on the longest waves.
        least = 0.0 if structure.shared_A else 0.25
        weight = equations.lam * structure.mean_density
        return lambda modes: weight / structure.density_for_modes(max(modes, least))
    function, readings = equations.prior.covariance_function, equations.readings
    if function is not None and readings is not None:
        return lambda modes: readings.total_weight * function.mode_variance(modes, len(readings))
    # The eigenvalues are taken to fall as Example 1's do.
    largest = largest_eigenvalue(equations, options.for_solves(8)) or 1.0
    return lambda modes: largest / max(modes, 1) ** 4


def needed_rank(equations: NormalEquations, options: SolverOptions) -> float:
    """About how many modes matter to the variances, for a prior that is an operator. Collective.

    The state is taken to be one derivative smoother than u, as it is for a coefficient.
    """
    assert equations.prior.operator is not None
    decay = 2 * (1 - equations.prior.operator.order) / equations.space.dimension
    return float(
        (largest_eigenvalue(equations, options.for_solves(100)) / equations.lam / _FAINT)
        ** (1 / decay)
    )


def largest_eigenvalue(equations: NormalEquations, options: SolverOptions) -> float:
    """About that of X X*, by power iteration. Collective."""
    comm = equations.space.comm
    if comm.allreduce(equations.misfit in _largest, op=MPI.LAND):
        return _largest[equations.misfit]
    space, maps = equations.space, WhitenedMaps(equations, options, rtol=1e-4)
    respond = equations.misfit.weighted_response(maps.options)
    v, largest = space.white_noise(0, Stream.PROBE, [0]), 0.0
    for _ in range(4):
        v = maps.from_weighted(respond(maps.fields(v)[1]))
        largest = float(paired(space, space.apply_mass(v), v)[0]) ** 0.5
        v /= largest or 1.0
    _largest[equations.misfit] = largest
    return largest
