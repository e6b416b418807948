"""Learning from data: the hyperparameters, how well the model predicts, and where to look next."""

from bayes_fem.learning.cross_validation import LeaveOneOut, leave_one_out
from bayes_fem.learning.empirical import Evidence, Fit, Parameter, fit
from bayes_fem.learning.priors import fit_alpha, fit_matern

__all__ = [
    "Evidence",
    "Fit",
    "LeaveOneOut",
    "Parameter",
    "fit",
    "fit_alpha",
    "fit_matern",
    "leave_one_out",
]
