"""Solvers and matrix functions. They know of sparse matrices, but not of meshes or statistics."""
