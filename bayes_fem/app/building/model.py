"""The space, operators and prior that a problem file describes. Everything here is collective."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.building import groups
from bayes_fem.app.building.coefficients import coefficient
from bayes_fem.app.building.given_mesh import build_mesh
from bayes_fem.app.problem_file.keys import ForwardTable, NoiseTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.fem.pde import PDE
from bayes_fem.io.meshes import Kind, TaggedMesh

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
        space: The space of u.
        tagged: The mesh's groups, which are needed if the file names any.

    Attributes:
        A: The operator that maps the state to u, or None if they are the same. It is built once.
        noise: The distribution of coloured noise, or None for white noise.
    """

    def __init__(
        self, file: ProblemFile, space: "MeshSpace | SineSpace", tagged: TaggedMesh | None = None
    ) -> None:
        self._file, self._tagged = file, tagged
        self._space: Any = space
        self._field = partial(coefficient, space=space)
        forward, noise = file.problem.forward, file.problem.noise
        self.A = self._operator(forward) if forward else None
        self.noise = None if noise.is_white else self._coloured_noise(noise)

    def problem(self, **values: Any) -> bf.InverseProblem:
        """Build the inverse problem, with `values` in place of those keys of `[prior]`.

        The prior's scale is 1; pass the real one to `condition` as `tau`. Collective.
        """
        table = self._file.problem.prior
        given = dict(table) | values
        options = self.matern_options if table.is_matern else {"mean": self._mean}
        with self._file.blaming("prior"):
            if table.is_matern:
                shape: dict[str, Any] = {key: fixed(given[key]) for key in ("range", "smoothness")}
                shape["anisotropy"] = given["anisotropy"]
                prior = bf.matern(self._space, **options | shape)
            else:
                prior = bf.Gaussian(self._space.laplacian() ** -fixed(given["alpha"]), **options)
        with self._file.blaming():
            return bf.InverseProblem(A=self.A, prior=prior, noise=self.noise, **self.solver_options)

    @property
    def solver_options(self) -> dict[str, Any]:
        """The `[solver]` table as keyword arguments of `InverseProblem`."""
        table = self._file.problem.solver
        return {
            "rtol": table.rtol,
            "solver": table.name,
            "method": table.method,
            "memory": table.memory,
            "petsc_options": table.petsc,
        }

    @cached_property
    def matern_options(self) -> dict[str, Any]:
        """The file's boundary, anisotropy and mean, as keywords of `fit_matern`. Collective."""
        table = self._file.problem.prior
        with self._file.blaming("prior.boundary"):
            boundary = self._by_tag(table.boundary, "facets", str)
        return {"boundary": boundary, "anisotropy": table.anisotropy, "mean": self._mean}

    @cached_property
    def _mean(self) -> object:
        mean = self._file.problem.prior.mean
        with self._file.blaming("prior.mean"):
            return None if mean is None else self._space.interpolate(self._field(mean), "the mean")

    def _coloured_noise(self, noise: NoiseTable) -> bf.Gaussian:
        with self._file.blaming("noise.r"):
            whitening = self._space.laplacian() ** noise.power + self._field(noise.r)
            return bf.Gaussian(covariance=whitening**-2)

    def _operator(self, forward: ForwardTable) -> bf.Operator | PDE:
        converters: dict[str, Callable[[Any], Any]] = {
            "q": self._field,
            "source": self._field,
            "diffusivity": lambda each: each if isinstance(each, list) else self._field(each),
            "velocity": lambda components: list(map(self._field, components)),
            "walls": self._boundary_condition,
        }
        terms = {}
        for key, convert in converters.items():
            if (value := getattr(forward, key)) is not None:
                with self._file.blaming(f"forward.{key}"):
                    terms[key] = self._by_tag(
                        value, "facets" if key == "walls" else "cells", convert
                    )
        if forward.is_pde:
            with self._file.blaming("forward"):
                return self._space.advection_diffusion(**terms)
        with self._file.blaming("forward.q"):
            return (self._space.laplacian() ** forward.power + terms["q"]) ** forward.outer_power

    def _boundary_condition(
        self, keys: Mapping[str, float | str]
    ) -> bf.Dirichlet | bf.Neumann | bf.Robin:
        given = {key: self._field(formula) for key, formula in keys.items()}
        if "robin" in given:
            return bf.Robin(given["robin"], given.get("value", 0.0))
        if "neumann" in given:
            return bf.Neumann(given["neumann"])
        return bf.Dirichlet(given["dirichlet"])

    def _by_tag(self, value: Any, kind: Kind, convert: Callable[[Any], Any]) -> Any:
        if self._tagged is None:
            return convert(value)
        return groups.by_tag(value, self._tagged, kind, convert)
