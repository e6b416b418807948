"""Is the problem well posed, is the mesh fine enough, and does the posterior contract as proved?"""

from bayes_fem.studies.constants import ConstantsStudy, constants_study
from bayes_fem.studies.contraction import ContractionStudy, contraction_study
from bayes_fem.studies.galerkin import GalerkinStep, galerkin_study
from bayes_fem.studies.inverse_growth import GrowthStudy, growth_study
from bayes_fem.studies.refinement import RefinementStudy, refinement_study
from bayes_fem.studies.truth import truth_of_regularity
from bayes_fem.studies.well_posedness import WellPosedness, well_posedness_study

__all__ = [
    "ConstantsStudy",
    "ContractionStudy",
    "GalerkinStep",
    "GrowthStudy",
    "RefinementStudy",
    "WellPosedness",
    "constants_study",
    "contraction_study",
    "galerkin_study",
    "growth_study",
    "refinement_study",
    "truth_of_regularity",
    "well_posedness_study",
]
