"""Linear Bayesian inverse problems on finite-element meshes."""

from bayes_fem.errors import BayesFemError, ConvergenceError, InputError, ModelWarning
from bayes_fem.fem.points import evaluate
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.inference.gaussian import Gaussian
from bayes_fem.inference.operators import Operator
from bayes_fem.inference.posterior import Posterior
from bayes_fem.inference.problem import InverseProblem

__all__ = [
    "BayesFemError",
    "ConvergenceError",
    "Gaussian",
    "InputError",
    "InverseProblem",
    "ModelWarning",
    "Operator",
    "Posterior",
    "Sensors",
    "Space",
    "evaluate",
]
