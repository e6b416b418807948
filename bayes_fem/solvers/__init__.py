"""Solvers of linear Gaussian problems, and the plan that chooses among them."""
