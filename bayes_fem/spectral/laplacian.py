"""The Dirichlet Laplacian of a box, in the basis of its own eigenfunctions."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import fft

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol
from bayes_fem.model.observation import Observation
from bayes_fem.spectral.box import PointFunction
from bayes_fem.spectral.multiplier import SineMultiplier
from bayes_fem.spectral.pencil import DiagonalPencil


class SineLaplacian:
    """The `Laplacian` of a `SineSpace`; that protocol documents its members."""

    dispersion = 0.0, 1.0

    def __init__(self, space: Any) -> None:
        self.space, self.pencil = space, DiagonalPencil(space.eigenvalues)

    def multiplier(self, field: float | PointFunction) -> SineMultiplier:
        with self.space.setup_time.running():
            checked = point_function(field, "the field added to an operator")
            return SineMultiplier.of(checked, self.space.box, self.space.modes)

    def kernel_diagonal(
        self, symbol: Symbol, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        if evaluation is not None:
            return None
        # This is Σ symbol · φ(x)² over the modes, by 2 sin² = 1 − cos along each axis.
        space = self.space
        values = np.pad(symbol(space.eigenvalues).reshape(space.modes), [(1, 0)] * space.dimension)
        for axis in range(space.dimension):
            cosines = fft.fft(values, axis=axis).real
            values = cosines.take([0], axis) - cosines
        values = values[(slice(1, None),) * space.dimension].ravel() / space.volume
        return values, np.zeros(len(values))


def point_function(field: float | PointFunction, name: str) -> PointFunction:
    """A user's number or function of x, as a function that refuses values that are not finite."""
    if isinstance(field, Real):
        return lambda x: fields.sampled(lambda _: np.array(field), x, name)
    if not fields.is_python_function(field):
        raise InputError(
            f"in the sine basis {name} must be a number or a function of x, "
            f"not {type(field).__name__}"
        )
    return lambda x: fields.sampled(field, x, name)  # type: ignore[arg-type]
