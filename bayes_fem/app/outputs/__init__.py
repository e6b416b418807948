"""The quantities that `solve` computes from a posterior. `quantities` runs all the steps."""
