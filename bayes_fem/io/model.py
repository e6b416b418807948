"""The library's objects that a problem file describes. Everything here is collective."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.expressions import Expression
from bayes_fem.io.fields import read_field
from bayes_fem.io.meshes import TaggedMesh, box_mesh, read_mesh
from bayes_fem.io.meshing import mesh_outline
from bayes_fem.io.problem_file import ProblemFile
from bayes_fem.io.tables import PointTable, read_points

if TYPE_CHECKING:
    from bayes_fem.spectral import SineSpace


@dataclass(frozen=True)
class Data:
    """What was observed, and the truth behind it if it was simulated."""

    observed: fem.Function | bf.Sensors
    truth: fem.Function | None = None


def build_mesh(file: ProblemFile, comm: MPI.Comm) -> TaggedMesh:
    table = file.problem.mesh
    if table.outline and table.size:
        names = [table.outline, *(table.holes or [])]
        with file.blaming("mesh"):
            outline, *holes = (_polygon(file, name, comm) for name in names)
        with file.blaming(f"mesh: {', '.join(names)}"):
            return mesh_outline(outline, table.size, comm, holes, table.padding or 0)
    with file.blaming("mesh"):
        if table.file:
            return read_mesh(file.locate(table.file), comm)
        mesh = box_mesh(table.cells or [], table.extent, table.cell_type or "simplex", comm)
        return TaggedMesh(mesh, None, None, {})


def space_on(file: ProblemFile, mesh: Mesh) -> bf.Space:
    with file.blaming("mesh"):
        return bf.Space(mesh, degree=file.problem.mesh.degree, mass=file.problem.mesh.mass)


def build_space(file: ProblemFile, comm: MPI.Comm) -> bf.Space:
    return space_on(file, build_mesh(file, comm).mesh)


def build_inverse_problem(file: ProblemFile, space: "bf.Space | SineSpace") -> bf.InverseProblem:
    forward, noise, solver = file.problem.forward, file.problem.noise, file.problem.solver
    A0, A, noise_model = space.laplacian(), space.identity(), None
    if forward:
        with file.blaming("forward.q"):
            A = (A0**forward.power + coefficient(forward.q, space)) ** forward.outer_power
    if not noise.is_white:
        with file.blaming("noise.r"):
            whitening = A0**noise.power + coefficient(noise.r, space)
            noise_model = bf.Gaussian(covariance=whitening**-2)
    with file.blaming():
        return bf.InverseProblem(
            A=A,
            prior=bf.Gaussian(covariance=A0**-file.problem.prior.alpha),
            noise=noise_model,
            rtol=solver.rtol,
            method=solver.method,
            petsc_options=solver.petsc,
        )


def build_data(file: ProblemFile, space: bf.Space, problem: bf.InverseProblem) -> Data:
    table, noise = file.problem.data, file.problem.noise
    sensors = _sensors(file, table.sensors, space) if table.sensors else None
    if sensors is None and noise.sd is not None:
        warnings.warn(
            "noise.sd sets n = 1/sd^2; for a field it is not the error of each nodal value",
            ModelWarning,
            stacklevel=2,
        )
    if table.truth is not None:
        with file.blaming("data.truth"):
            truth = space.interpolate(coefficient(table.truth, space))
            simulated = problem.simulate(truth, n=noise.precision, seed=table.seed, sensors=sensors)
        return Data(simulated, truth)
    if table.expression is not None:
        with file.blaming("data.expression"):
            return Data(space.interpolate(coefficient(table.expression, space)))
    if table.field:
        with file.blaming("data.field"):
            path = file.locate(table.field)
            return Data(read_field(path, space.V, table.field_name, _columns(file) or None))
    assert sensors is not None
    return Data(sensors)


def output_points(file: ProblemFile, space: bf.Space) -> NDArray[np.float64]:
    """Of shape (J, dim), and known to lie in the mesh."""
    given, dim = file.problem.output.points, space.mesh.geometry.dim
    with file.blaming("output.points"):
        if isinstance(given, str):
            table = _point_table(file, given, space, {}, values=False)
            bf.Sensors(space, table.points, labels=lambda i: f"{given}, line {table.rows[i]}")
            return table.points
        for entry, point in enumerate(given, 1):
            if len(point) != dim:
                raise InputError(f"entry {entry} should be a list of {dim} coordinate(s): {point}")
        points = np.array(given, dtype=float).reshape(-1, dim)
        if given:
            bf.Sensors(space, points, labels=lambda i: f"entry {i + 1}")
        return points


def expression_in(formula: float | str, dim: int) -> Expression:
    expression = Expression(formula)
    if absent := expression.names - set("xyz"[:dim]):
        raise InputError(f"there is no {min(absent)} on a {dim}D mesh")
    return expression


def coefficient(formula: float | str, space: "bf.Space | SineSpace") -> float | Expression:
    dim = space.mesh.geometry.dim if isinstance(space, bf.Space) else space.dimension
    expression = expression_in(formula, dim)
    return expression if expression.constant is None else expression.constant


def _polygon(file: ProblemFile, name: str, comm: MPI.Comm) -> NDArray[np.float64]:
    table = read_points(file.locate(name), comm, 2, values=False)
    # R separates polygons by such rows, and skipping one would join them.
    if table.skipped:
        raise InputError(
            f"{name}, line {table.skipped[0]}: a vertex is missing; give each polygon its own file"
        )
    return table.points


def _columns(file: ProblemFile) -> dict[str, str]:
    return file.problem.data.columns.model_dump(exclude_none=True)


def _sensors(file: ProblemFile, name: str, space: bf.Space) -> bf.Sensors:
    has_level = file.problem.noise.precision is not None
    with file.blaming("data.sensors"):
        measured = file.problem.data.truth is None
        table = _point_table(file, name, space, _columns(file), values=measured)
        if table.sd is None and not has_level:
            raise InputError("the error of the readings is missing; give noise.sd")
        if table.sd is not None and has_level:
            raise InputError(f"{name} has a column sd, so leave out noise.sd and noise.n")
        return bf.Sensors(
            space,
            table.points,
            values=table.values,
            sd=table.sd,
            labels=lambda i: f"{name}, line {table.rows[i]}",
        )


def _point_table(
    file: ProblemFile, name: str, space: bf.Space, columns: dict[str, str], values: bool
) -> PointTable:
    dim = space.mesh.geometry.dim
    table = read_points(file.locate(name), space.comm, dim, columns, values=values)
    table.warn_of_skipped_rows()
    return table
