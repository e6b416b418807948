"""Bayesian inverse problems on finite-element meshes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bayes_fem.errors import BayesFemError, ConvergenceError, InputError, ModelWarning
from bayes_fem.hooks import Hooks

if TYPE_CHECKING:
    from bayes_fem import transient as transient
    from bayes_fem.fem.boundary_conditions import Dirichlet as Dirichlet
    from bayes_fem.fem.boundary_conditions import Neumann as Neumann
    from bayes_fem.fem.boundary_conditions import Robin as Robin
    from bayes_fem.fem.matern import matern as matern
    from bayes_fem.fem.mesh_error.adaptivity import adapt as adapt
    from bayes_fem.fem.mesh_free import MeshFreeSpace as MeshFreeSpace
    from bayes_fem.fem.points import evaluate as evaluate
    from bayes_fem.fem.sensors import Sensors as Sensors
    from bayes_fem.fem.space import Space as Space
    from bayes_fem.io.results import load_results as load_results
    from bayes_fem.io.saved_posterior import SavedPosterior as SavedPosterior
    from bayes_fem.io.saved_posterior import load_posterior as load_posterior
    from bayes_fem.learning import Evidence as Evidence
    from bayes_fem.learning import Fit as Fit
    from bayes_fem.learning import Parameter as Parameter
    from bayes_fem.learning import design as design
    from bayes_fem.learning import fit as fit
    from bayes_fem.learning import fit_alpha as fit_alpha
    from bayes_fem.learning import fit_matern as fit_matern
    from bayes_fem.learning import hierarchical as hierarchical
    from bayes_fem.learning import leave_one_out as leave_one_out
    from bayes_fem.learning import outliers as outliers
    from bayes_fem.learning import write_draws as write_draws
    from bayes_fem.measurements import Integrals as Integrals
    from bayes_fem.measurements import Rays as Rays
    from bayes_fem.measurements import facet_region as facet_region
    from bayes_fem.model.differential import LinearMap as LinearMap
    from bayes_fem.model.forward import ForwardModel as ForwardModel
    from bayes_fem.model.forward import StatelessModel as StatelessModel
    from bayes_fem.model.likelihood import Likelihood as Likelihood
    from bayes_fem.model.likelihoods import Binomial as Binomial
    from bayes_fem.model.likelihoods import Poisson as Poisson
    from bayes_fem.model.likelihoods import Student as Student
    from bayes_fem.model.matrices import Observations as Observations
    from bayes_fem.model.observation import Observation as Observation
    from bayes_fem.model.operators import Operator as Operator
    from bayes_fem.pde import PDE as PDE
    from bayes_fem.pde import Joint as Joint
    from bayes_fem.pde import Prescribed as Prescribed
    from bayes_fem.pde import cell_space as cell_space
    from bayes_fem.pde import facet_space as facet_space
    from bayes_fem.pde import independent as independent
    from bayes_fem.pde import level_set as level_set
    from bayes_fem.pde import scalar_space as scalar_space
    from bayes_fem.pde import zone_space as zone_space
    from bayes_fem.posterior.contraction import Contraction as Contraction
    from bayes_fem.posterior.estimate import Estimate as Estimate
    from bayes_fem.posterior.estimate import Normal as Normal
    from bayes_fem.posterior.gaussian import Gaussian as Gaussian
    from bayes_fem.posterior.gaussian import Prior as Prior
    from bayes_fem.posterior.laplace_error import LaplaceError as LaplaceError
    from bayes_fem.posterior.mesh_error import MeshError as MeshError
    from bayes_fem.posterior.misfit import misfit as misfit
    from bayes_fem.posterior.posterior import Posterior as Posterior
    from bayes_fem.posterior.problem import InverseProblem as InverseProblem
    from bayes_fem.posterior.sampled import SampledPosterior as SampledPosterior
    from bayes_fem.posterior.samples import Samples as Samples
    from bayes_fem.posterior.transform import Transform as Transform
    from bayes_fem.sampling.draws import Draws as Draws
    from bayes_fem.sampling.groups import chain_ranks as chain_ranks
    from bayes_fem.solvers.equations import RightHandSide as RightHandSide
    from bayes_fem.solvers.equations import Solution as Solution
    from bayes_fem.solvers.solver import Solver as Solver
    from bayes_fem.transient import TimeSensors as TimeSensors
    from bayes_fem.transient import Transient as Transient
    from bayes_fem.transient import space_time_matern as space_time_matern

# These are loaded on first use, so that `bayes_fem.theory` works without DOLFINx and MPI.
_HOMES = {
    "PDE": "pde",
    "Joint": "pde",
    "Prescribed": "pde",
    "independent": "pde",
    "level_set": "pde",
    "facet_space": "pde",
    "cell_space": "pde",
    "zone_space": "pde",
    "scalar_space": "pde",
    "Rays": "measurements",
    "Integrals": "measurements",
    "facet_region": "measurements",
    "Transient": "transient",
    "TimeSensors": "transient",
    "space_time_matern": "transient",
    "ForwardModel": "model.forward",
    "StatelessModel": "model.forward",
    "LinearMap": "model.differential",
    "Likelihood": "model.likelihood",
    "Student": "model.likelihoods",
    "Poisson": "model.likelihoods",
    "Binomial": "model.likelihoods",
    "Observation": "model.observation",
    "Observations": "model.matrices",
    "Prior": "posterior.gaussian",
    "Solver": "solvers.solver",
    "Solution": "solvers.equations",
    "RightHandSide": "solvers.equations",
    "Contraction": "posterior.contraction",
    "Dirichlet": "fem.boundary_conditions",
    "Estimate": "posterior.estimate",
    "Evidence": "learning",
    "Fit": "learning",
    "Gaussian": "posterior.gaussian",
    "InverseProblem": "posterior.problem",
    "MeshError": "posterior.mesh_error",
    "MeshFreeSpace": "fem.mesh_free",
    "Neumann": "fem.boundary_conditions",
    "Normal": "posterior.estimate",
    "Operator": "model.operators",
    "Parameter": "learning",
    "Posterior": "posterior.posterior",
    "LaplaceError": "posterior.laplace_error",
    "Transform": "posterior.transform",
    "Robin": "fem.boundary_conditions",
    "Draws": "sampling.draws",
    "chain_ranks": "sampling.groups",
    "SampledPosterior": "posterior.sampled",
    "Samples": "posterior.samples",
    "Sensors": "fem.sensors",
    "Space": "fem.space",
    "adapt": "fem.mesh_error.adaptivity",
    "design": "learning",
    "evaluate": "fem.points",
    "fit": "learning",
    "fit_alpha": "learning",
    "fit_matern": "learning",
    "hierarchical": "learning",
    "leave_one_out": "learning",
    "load_posterior": "io.saved_posterior",
    "load_results": "io.results",
    "SavedPosterior": "io.saved_posterior",
    "matern": "fem.matern",
    "misfit": "posterior.misfit",
    "outliers": "learning",
    "write_draws": "learning",
}

__all__ = ["BayesFemError", "ConvergenceError", "InputError", "ModelWarning"]
__all__ += list(_HOMES)


def _plot(*arguments: Any) -> Any:
    from bayes_fem.plot.posteriors import plot_summaries

    return plot_summaries(*arguments)


def _save(*arguments: Any) -> None:
    from bayes_fem.io.posteriors import save_summaries

    save_summaries(*arguments)


Hooks.plot, Hooks.save = _plot, _save


def __getattr__(name: str) -> Any:
    if name in _HOMES.values():
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"bayes_fem needs {error.name}. DOLFINx and PETSc come from conda-forge, not from "
            "PyPI: use ./run in the repository, or `conda env create -f environment.yml`",
            name=error.name,
        ) from error


def __dir__() -> list[str]:
    return sorted(__all__)
