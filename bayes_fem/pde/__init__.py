"""Any weak form as a forward model, and the spaces and priors of unknowns that enter it."""

from bayes_fem.pde.few_values import scalar_space, zone_space
from bayes_fem.pde.independent import independent
from bayes_fem.pde.joint import Joint
from bayes_fem.pde.level_set import level_set
from bayes_fem.pde.model import PDE
from bayes_fem.pde.prescribed import Prescribed
from bayes_fem.pde.subdomains import cell_space, facet_space

__all__ = [
    "PDE",
    "Joint",
    "Prescribed",
    "cell_space",
    "facet_space",
    "independent",
    "level_set",
    "scalar_space",
    "zone_space",
]
