"""Data other than values at points: rays, integrals and fields on facets."""

from bayes_fem.measurements.integrals import Integrals
from bayes_fem.measurements.rays import Rays
from bayes_fem.measurements.regions import facet_region

__all__ = ["Integrals", "Rays", "facet_region"]
