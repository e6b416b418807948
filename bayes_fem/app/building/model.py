"""The space, operators and prior that a problem file describes. Everything here is collective."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.building import groups
from bayes_fem.app.building.coefficients import coefficient
from bayes_fem.app.building.equations import build_models, build_operator
from bayes_fem.app.building.given_mesh import build_mesh
from bayes_fem.app.building.term_checks import TermChecks
from bayes_fem.app.building.timeline import Timeline
from bayes_fem.app.building.unknowns import Unknown, build_unknowns
from bayes_fem.app.problem_file.noise import NoiseTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.io.meshes import Kind, TaggedMesh
from bayes_fem.model.forward import Of

if TYPE_CHECKING:
    from bayes_fem.spectral import SineSpace

type MeshSpace = bf.Space | bf.MeshFreeSpace
"""A space whose fields are Functions on a mesh."""


def space_on(file: ProblemFile, tagged: TaggedMesh) -> bf.Space:
    """Build the finite element space that `[mesh]` asks for on the mesh `tagged`. Collective."""
    table = file.problem.mesh
    with file.blaming("mesh"):
        return bf.Space(
            tagged.mesh,
            table.degree,
            table.mass,
            cell_tags=tagged.cell_tags,
            facet_tags=tagged.facet_tags,
        )


def build_space(file: ProblemFile, comm: MPI.Comm) -> bf.Space:
    """Build the mesh that the file specifies completely, and the space on it. Collective."""
    return space_on(file, build_mesh(file, comm))


def build_inverse_problem(file: ProblemFile, space: "bf.Space | SineSpace") -> bf.InverseProblem:
    """Build the inverse problem of a file that names no groups and fits no shape. Collective.

    The prior's scale is 1, as in `ModelBuilder.problem`.
    """
    return ModelBuilder(file, space).problem()


class ModelBuilder:
    """Builds a file's inverse problem for any values of the prior's parameters. Collective.

    Args:
        file: The problem file.
        space: The space on the whole mesh.
        tagged: The mesh's groups, which are needed if the file names any.
        timeline: The times to cover, in a problem in time.

    Attributes:
        unknowns: Each of them, by its name.
        knots: The times at which an unknown that varies in time has its values, or else None.
        A: The operator of a plain model, which maps the state to u; otherwise None.
        models: For any other equation, the model of each experiment, or the only one by "".
        noise: The distribution of coloured noise, or None for white noise.
    """

    def __init__(
        self,
        file: ProblemFile,
        space: "MeshSpace | SineSpace",
        tagged: TaggedMesh | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.file, self.tagged, problem = file, tagged, file.problem
        self.space = cast(Any, space)
        self.unknowns, self.A, self.models = build_unknowns(file, space, tagged), None, {}
        self.knots: np.ndarray | None = None
        if timeline is not None and any(each.varies for each in self.unknowns.values()):
            (unknown,) = self.unknowns.values()
            in_space = self._prior_in_space(unknown, self.first_guesses())
            with file.blaming(f"{problem.prior_key(unknown.name)}.time_range"):
                self.knots = timeline.knots(unknown.table, in_space, problem.forward is not None)
        if problem.forward and problem.has_plain_model:
            self.A = build_operator(file, space, tagged)
        elif problem.forward:
            assert tagged is not None
            self.models = build_models(
                file, self.space, tagged, self.unknowns, timeline, self.knots
            )
            self.term_checks.require_start()
        self.noise = None if problem.noise.is_white else self._coloured_noise(problem.noise)

    @cached_property
    def term_checks(self) -> TermChecks:
        """Those of the expressions in which an unknown is written. Collective."""
        assert self.tagged is not None
        return TermChecks(self.file, self.tagged)

    @property
    def forward(self) -> bf.ForwardModel | None:
        """The problem's own model among `models`: that of the first experiment."""
        return next(iter(self.models.values()), None)

    @property
    def experiments(self) -> dict[str, bf.ForwardModel]:
        """The model of each entry of `[experiments]`."""
        return {name: model for name, model in self.models.items() if name}

    def problem(self, **values: Any) -> bf.InverseProblem:
        """Build the inverse problem, with `values` in place of keys of the priors. Collective.

        A single unknown has the scale 1; pass the real one to `condition` as `tau`. The keys of
        several unknowns are called as `parameter_name` says.
        """
        priors = {name: self._prior(each, values) for name, each in self.unknowns.items()}
        with self.file.blaming():
            prior = bf.Joint(priors) if len(priors) > 1 else next(iter(priors.values()))
            return bf.InverseProblem(
                A=self.A, forward=self.forward, prior=prior, noise=self.noise, **self.solver_options
            )

    def parameter_name(self, unknown: Unknown, key: str) -> str:
        """What a key of an unknown's prior is called in `problem` and in a fit."""
        return f"{unknown.name}_{key}" if len(self.unknowns) > 1 else key

    def first_guesses(self, likely_range: float | None = None) -> dict[str, Any]:
        """A value for each key that is to be fitted, as the arguments of `problem`."""
        guesses: dict[str, Any] = {}
        for each in self.unknowns.values():
            start = {"smoothness": 1.0, "alpha": 2.0, "anisotropy": None, "sd": 1.0, "tau": 1.0}
            if "range" in each.table.fitted:
                start["range"] = likely_range or each.space.volume ** (1 / each.space.dimension) / 3
            start["time_range"] = None if self.knots is None else float(np.ptp(self.knots)) / 3
            guesses |= {self.parameter_name(each, key): start[key] for key in each.table.fitted}
        return guesses

    def space_of(self, name: str) -> Any:
        """The space at one time of an unknown, or of "state"."""
        if name == "state" and not self.file.problem.forward:
            name = "u"
        return self.space if name == "state" else self.unknowns[name].space

    def groups_of(self, name: str) -> Kind:
        """Whether the cells of `space_of(name)` are cells or facets of the whole mesh."""
        return "cells" if name == "state" else self.unknowns[name].groups

    def view(
        self,
        prior: Any,
        name: str,
        time: float | list[float] | None = None,
        experiment: str | None = None,
    ) -> Of:
        """The `of` by which data and results name an unknown or "state".

        Args:
            prior: That of any `problem`.
            time: For one time of a field that varies, or the ends of a period over which an
                unknown is integrated. It is ignored for any other.
            experiment: Whose state is meant; by default `output.experiment`, or else the first.
        """
        problem = self.file.problem
        is_at_time = time is not None and problem.varies(name)
        if name == "state" and self.models:
            model: Any = self.models.get(
                experiment or problem.output.experiment or "", self.forward
            )
            return model.at(time) if is_at_time else "state" if model is self.forward else model
        if is_at_time:
            return prior.over(*time) if isinstance(time, list) else prior.at_time(time)
        return "state" if name == "state" else prior.part(name) if len(self.unknowns) > 1 else "u"

    @property
    def solver_options(self) -> dict[str, Any]:
        """The `[solver]` table as keyword arguments of `InverseProblem`."""
        table = self.file.problem.solver
        return {
            "rtol": table.rtol,
            "solver": table.name,
            "method": table.method,
            "memory": table.memory,
            "petsc_options": table.petsc,
        }

    def matern_options(self, unknown: Unknown) -> dict[str, Any]:
        """An unknown's boundary, anisotropy and mean, as keywords of `fit_matern`. Collective."""
        table = unknown.table
        with self.file.blaming(f"{self.file.problem.prior_key(unknown.name)}.boundary"):
            boundary = groups.by_tag(table.boundary, self.tagged, "facets", str)
        return {
            "boundary": boundary,
            "anisotropy": table.anisotropy,
            "mean": self._steady_mean(unknown),
        }

    def _prior(self, unknown: Unknown, values: dict[str, Any]) -> Any:
        table, in_space = unknown.table, self._prior_in_space(unknown, values)
        if not table.varies:
            return in_space
        keys, mean = table.given("time_range", "time_smoothness"), self._means[unknown.name]
        in_time = {key: values.get(key, getattr(table, key)) for key in keys}
        with self.file.blaming(self.file.problem.prior_key(unknown.name)):
            return bf.space_time_matern(in_space, times=self.knots, mean=mean, **in_time)

    def _prior_in_space(self, unknown: Unknown, values: dict[str, Any]) -> Any:
        table, space = unknown.table, unknown.space
        given: dict[str, Any] = {
            key: values.get(self.parameter_name(unknown, key), each) for key, each in table
        }
        is_scaled = len(self.unknowns) > 1 or isinstance(table.sd, list)
        scale, mean = given[table.scale_key] if is_scaled else 1.0, self._steady_mean(unknown)
        options = self.matern_options(unknown) if table.is_matern else {}
        with self.file.blaming(self.file.problem.prior_key(unknown.name)):
            if table.has_few_values:
                return bf.independent(space, unknown.field(scale), mean)
            if table.is_matern:
                options |= {key: fixed(given[key]) for key in ("range", "smoothness")}
                return bf.matern(space, sd=scale, **options | {"anisotropy": given["anisotropy"]})
            covariance = space.laplacian() ** -fixed(given["alpha"])
            return bf.Gaussian(scale**2 * covariance if is_scaled else covariance, mean=mean)

    def _steady_mean(self, unknown: Unknown) -> Any:
        return None if unknown.varies else self._means[unknown.name]

    @cached_property
    def _means(self) -> dict[str, Any]:
        means: dict[str, Any] = dict.fromkeys(self.unknowns)
        for name, each in self.unknowns.items():
            if each.table.mean is not None:
                with self.file.blaming(f"{self.file.problem.prior_key(name)}.mean"):
                    mean = each.field(each.table.mean)
                    means[name] = mean if each.varies else each.space.interpolate(mean, "the mean")
        return means

    def _coloured_noise(self, noise: NoiseTable) -> bf.Gaussian:
        with self.file.blaming("noise.r"):
            whitening = self.space.laplacian() ** noise.power + coefficient(noise.r, self.space)
            return bf.Gaussian(covariance=whitening**-2)
