"""Data other than values at points: rays, integrals and fields on facets."""
