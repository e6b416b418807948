"""Learning from data: the hyperparameters, how well the model predicts, and where to look next."""

from bayes_fem.learning.cross_validation import LeaveOneOut, leave_one_out
from bayes_fem.learning.empirical import Evidence, Fit, Parameter, fit
from bayes_fem.learning.gross_errors import Outliers, outliers
from bayes_fem.learning.hierarchical_bayes import HierarchicalPosterior, hierarchical
from bayes_fem.learning.netcdf import write_draws
from bayes_fem.learning.placement import Design, design
from bayes_fem.learning.priors import fit_alpha, fit_matern

__all__ = [
    "Design",
    "Evidence",
    "Fit",
    "HierarchicalPosterior",
    "LeaveOneOut",
    "Outliers",
    "Parameter",
    "design",
    "fit",
    "fit_alpha",
    "fit_matern",
    "hierarchical",
    "leave_one_out",
    "outliers",
    "write_draws",
]
