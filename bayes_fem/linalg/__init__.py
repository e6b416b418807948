"""Sparse linear algebra: multigrid, Krylov methods, factorisations and matrix functions.

These modules know of matrices, but not of meshes or statistics. They share these terms:

- A *vector* is the NumPy array of the entries that this rank owns, one for each *node*.
- A *block* is a stack of vectors along leading axes. Its vectors are also called *columns*.
- K is a stiffness matrix and M a mass matrix. A *dual vector* is M times a vector.
- A *field* is one unknown function of a system of coupled equations.
- *Low modes* are the eigenvectors of M⁻¹K with small eigenvalues, which are the smooth ones.
- A *collective* function must be called by all ranks of the communicator.
"""
