"""The entries of a covariance matrix between neighbouring nodes, and the variances they give."""

from dataclasses import dataclass

from bayes_fem.linalg.matrix import Array, Matrix


@dataclass(frozen=True)
class Kernel:
    """A symmetric matrix on the pattern of the mass matrix, with a bound on each entry's error."""

    values: Matrix
    errors: Matrix

    @classmethod
    def with_relative_error(cls, values: Matrix, share: float) -> "Kernel":
        return cls(values, abs(values)).scaled(1.0, share)

    def scaled(self, factor: float, error_factor: float) -> "Kernel":
        """Scale the values and the errors in place."""
        self.values.petsc.scale(factor)
        self.errors.petsc.scale(error_factor)
        return self

    def add(self, other: "Kernel") -> None:
        self.values.petsc.axpy(1.0, other.values.petsc)
        self.errors.petsc.axpy(1.0, other.errors.petsc)

    def variances(self, evaluation: Matrix | None = None) -> tuple[Array, Array]:
        """The variances at this rank's nodes, and their errors. Collective.

        With an `evaluation` matrix, each of whose rows reads one cell, they are those of its rows.
        """
        if evaluation is None:
            return self.values.diagonal, self.errors.diagonal
        return _diagonal_of(evaluation, self.values), _diagonal_of(abs(evaluation), self.errors)


def _diagonal_of(outer: Matrix, inner: Matrix) -> Array:
    """The diagonal of outer · inner · outerᵀ."""
    products = Matrix(outer.petsc.matMult(inner.petsc), outer.comm)
    return (products.rows() * outer.rows()).sum(axis=1)
