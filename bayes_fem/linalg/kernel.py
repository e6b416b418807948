"""The entries of a covariance matrix between neighbouring nodes, and the variances they give."""

from dataclasses import dataclass

from bayes_fem.linalg.matrix import Array, Matrix


@dataclass(frozen=True)
class Kernel:
    """The entries of a symmetric matrix on the mass matrix's pattern. All methods are collective.

    Attributes:
        values: The entries.
        errors: A bound on the absolute error of each.
    """

    values: Matrix
    errors: Matrix

    @classmethod
    def with_relative_error(cls, values: Matrix, share: float) -> "Kernel":
        """The kernel whose entries each err by at most this share of their size."""
        return cls(values, abs(values)).scaled(1.0, share)

    def scaled(self, factor: float, error_factor: float) -> "Kernel":
        """Multiply the values and the errors by their factors, in place, and return the kernel."""
        self.values.petsc.scale(factor)
        self.errors.petsc.scale(error_factor)
        return self

    def add(self, other: "Kernel") -> None:
        """Add another kernel's values and errors, in place."""
        self.values.petsc.axpy(1.0, other.values.petsc)
        self.errors.petsc.axpy(1.0, other.errors.petsc)

    def variances(self, evaluation: Matrix | None = None) -> tuple[Array, Array]:
        """The variances at this rank's nodes, and bounds on their errors.

        With an `evaluation` matrix G, they are this rank's part of the diagonal of G · values · Gᵀ.
        Each row of G must read the nodes of one cell only.
        """
        if evaluation is None:
            return self.values.diagonal, self.errors.diagonal
        return _diagonal_of(evaluation, self.values), _diagonal_of(abs(evaluation), self.errors)


def _diagonal_of(outer: Matrix, inner: Matrix) -> Array:
    """The diagonal of outer · inner · outerᵀ."""
    products = Matrix(outer.petsc.matMult(inner.petsc), outer.comm)
    return (products.rows() * outer.rows()).sum(axis=1)
