"""The problems that are timed, and the unit they are timed in."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem import petsc
from mpi4py import MPI
from petsc4py import PETSc
from scipy.spatial import Delaunay

import bayes_fem as bf
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import petsc_options

WORLD = MPI.COMM_WORLD


def report(*cells: object) -> None:
    """One row of a Markdown table."""
    if WORLD.rank == 0:
        texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("| " + " | ".join(texts) + " |", flush=True)


def heading(title: str, *columns: object) -> None:
    if WORLD.rank == 0:
        print(f"\n{title}\n")
    report(*columns)
    report(*["---"] * len(columns))


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    gc.collect()
    WORLD.Barrier()
    start = time.perf_counter()
    result = work()
    return WORLD.allreduce(time.perf_counter() - start, op=MPI.MAX), result


@dataclass(frozen=True)
class Grid:
    """The unit box with about this many unknowns."""

    dimension: int
    unknowns: int
    unstructured: bool = False
    degree: int = 1
    tensor_cells: bool = False
    graded: bool = False
    """From Gmsh, with cells 30 times smaller at one corner than at the other."""
    stretched: bool = False
    """With layers along the sides through the origin, whose cells are up to 100 to 1."""

    def __str__(self) -> str:
        notes = ["unstructured"] * self.unstructured + ["tensor cells"] * self.tensor_cells
        notes += ["graded"] * self.graded + ["stretched"] * self.stretched
        notes += [f"degree {self.degree}"] * (self.degree > 1)
        return ", ".join([f"{self.dimension}D {self.unknowns // 1000}k", *notes])

    def space(self) -> bf.Space:
        """A new Space, with nothing assembled, on a mesh that is kept."""
        return bf.Space(_function_space(self))


_kept: dict[Grid, fem.FunctionSpace] = {}


def _function_space(grid: Grid) -> fem.FunctionSpace:
    if grid not in _kept:
        _kept.clear()
        _kept[grid] = fem.functionspace(_mesh(grid), ("Lagrange", grid.degree))
    return _kept[grid]


def _mesh(grid: Grid) -> mesh.Mesh:
    d = grid.dimension
    cells = round((grid.unknowns ** (1 / d) - 1) / grid.degree)
    names = ("quadrilateral", "hexahedron") if grid.tensor_cells else ("triangle", "tetrahedron")
    name, no_ghosts = names[d - 2], mesh.GhostMode.none
    if grid.unstructured or grid.graded:
        points, simplices = np.zeros((0, d)), np.zeros((0, d + 1), np.int64)
        if WORLD.rank == 0:
            points, simplices = (_graded if grid.graded else _jittered)(d, cells)
        element = ufl.Mesh(basix.ufl.element("Lagrange", name, 1, shape=(d,)))
        return mesh.create_mesh(WORLD, simplices.astype(np.int64), element, points)
    create = mesh.create_unit_square if d == 2 else mesh.create_unit_cube
    box = create(WORLD, *[cells] * d, mesh.CellType[name], ghost_mode=no_ghosts)
    if grid.stretched:
        box.geometry.x[:] = (100**box.geometry.x - 1) / 99
    return box


def _jittered(d: int, cells: int) -> tuple[Array, np.ndarray]:
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, cells + 1)] * d), -1).reshape(-1, d)
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, points.shape) / cells
    points += jitter * ((points > 0) & (points < 1))
    simplices = Delaunay(points).simplices
    volumes = np.abs(np.linalg.det(points[simplices[:, 1:]] - points[simplices[:, :1]]))
    return points, simplices[volumes > 1e-9 / cells**d]


def _graded(d: int, cells: int) -> tuple[Array, np.ndarray]:
    import gmsh

    gmsh.initialize(interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    if d == 2:
        gmsh.model.occ.addRectangle(0, 0, 0, 1, 1)
    else:
        gmsh.model.occ.addBox(0, 0, 0, 1, 1, 1)
    gmsh.model.occ.synchronize()
    # These factors give about as many nodes as the regular grid has.
    largest, sizes = {2: 2.95, 3: 2.0}[d] / cells, gmsh.model.mesh.field
    field = sizes.add("MathEval")
    sizes.setString(field, "F", f"{largest / 30} * (1 + 29 * Sqrt((x^2 + y^2 + z^2) / {d}))")
    sizes.setAsBackgroundMesh(field)
    gmsh.option.setNumber("Mesh.MeshSizeExtendFromBoundary", 0)
    gmsh.model.mesh.generate(d)
    tags, places, _ = gmsh.model.mesh.getNodes()
    simplices = gmsh.model.mesh.getElements(d)[2][0].reshape(-1, d + 1) - 1
    gmsh.finalize()
    return places.reshape(-1, 3)[np.argsort(tags), :d], simplices


def smooth_q(domain: mesh.Mesh) -> ufl.core.expr.Expr:
    x = ufl.SpatialCoordinate(domain)
    return 10 * (1 + ufl.sin(3 * x[0]) * ufl.cos(2 * x[1]))


def truth(x: Array) -> Array:
    bubble = np.prod(np.where(x.any(axis=1)[:, None], np.sin(np.pi * x), 1), axis=0)
    return bubble * np.exp(np.sin(5 * x[0] + 2 * x[1]))


@cache
def forward_solve_seconds(grid: Grid) -> float:
    """The unit: assemble A0 + q, and solve once by CG and BoomerAMG to 1e-8. Best of three."""
    space = grid.space()
    V, u, v = space.V, ufl.TrialFunction(space.V), ufl.TestFunction(space.V)
    bilinear = ufl.inner(ufl.grad(u), ufl.grad(v)) + smooth_q(space.mesh) * u * v
    a, L = fem.form(bilinear * ufl.dx(degree=2 * grid.degree + 2)), fem.form(v * ufl.dx)
    facets = mesh.exterior_facet_indices(space.mesh.topology)
    bc = fem.dirichletbc(0.0, fem.locate_dofs_topological(V, grid.dimension - 1, facets), V)
    tuning = {"coarsen_type": "HMIS", "interp_type": "ext+i", "P_max": 4, "agg_nl": 1}
    options = {"ksp_type": "cg", "ksp_rtol": 1e-8, "pc_type": "hypre"}
    if grid.dimension == 3:
        options |= {f"pc_hypre_boomeramg_{name}": value for name, value in tuning.items()}

    def solve() -> None:
        matrix, rhs = petsc.assemble_matrix(a, [bc]), petsc.assemble_vector(L)
        matrix.assemble()
        rhs.ghostUpdate(PETSc.InsertMode.ADD, PETSc.ScatterMode.REVERSE)
        bc.set(rhs.array_w)
        ksp, solution = PETSc.KSP().create(space.comm), rhs.duplicate()
        ksp.setOptionsPrefix("unit_")
        ksp.setOperators(matrix)
        with petsc_options("unit_", options):
            ksp.setFromOptions()
        ksp.solve(rhs, solution)
        assert ksp.is_converged
        for each in (ksp, solution, rhs, matrix):
            each.destroy()

    return min(timed(solve)[0] for _ in range(3))


@dataclass(frozen=True)
class Case:
    """One of the three examples, with τ = 1 and data simulated at the noise level of λ."""

    grid: Grid
    lam: float
    example: int = 1
    jump: bool = False
    """q jumps from 0 to 1,000 across a slanted line."""
    sensors: int = 0
    """So many, at random places; together they weigh as much as the field would at λ."""
    walls: bf.Dirichlet | bf.Robin | None = None
    """With these walls, A is a PDE of the user's own: diffusion in a uniform flow."""

    @property
    def n(self) -> float:
        return 1 / self.lam / max(self.sensors, 1)

    def problem(self, space: bf.Space, **options: Any) -> bf.InverseProblem:
        A0, x = space.laplacian(), ufl.SpatialCoordinate(space.mesh)
        jump = ufl.conditional(x[0] + 0.3 * x[1] > 0.6, 1000.0, 0.0)
        q = jump if self.jump else smooth_q(space.mesh)
        power, noise_power, alpha = {1: (1, 0, 2), 2: (1, 0.25, 2), 3: (0.875, 0.175, 1.75)}[
            self.example
        ]
        if self.walls is not None:
            A = space.advection_diffusion(velocity=[3.0] * self.grid.dimension, walls=self.walls)
            return bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-alpha), **options)
        noise = None
        if noise_power:
            r = 1 + 0.7 * ufl.sin(3 * x[0] - 2 * x[1])
            noise = bf.Gaussian((A0**noise_power + r) ** -2)
        return bf.InverseProblem(
            A=A0**power + q, prior=bf.Gaussian(A0**-alpha), noise=noise, **options
        )

    def data(self) -> Any:
        """A Function, or the places and values of the sensors."""
        space = self.grid.space()
        problem = self.problem(space)
        if not self.sensors:
            return problem.simulate(truth, n=self.n, seed=0)
        points = np.random.default_rng(1).uniform(size=(self.sensors, self.grid.dimension))
        return points, problem.simulate(
            truth, n=self.n, seed=0, sensors=bf.Sensors(space, points)
        ).values

    def posterior(self, data: Any, **options: Any) -> bf.Posterior:
        """On a new Space, so that `seconds` holds all assembly and set-up."""
        gc.collect()
        space = self.grid.space()
        observed = bf.Sensors(space, *data) if self.sensors else data
        return self.problem(space, **options).condition(observed, n=self.n)

    def best_posterior(self, data: Any) -> bf.Posterior:
        """The quicker of two runs; one run if the mesh is large."""
        runs = (self.posterior(data) for _ in range(1 + (self.grid.unknowns < 200_000)))
        return min(runs, key=lambda posterior: WORLD.bcast(posterior.seconds))


def distance(space: bf.Space, function: fem.Function, exact: fem.Function) -> float:
    difference = space.interpolate(exact)
    difference.x.array[:] -= function.x.array
    return space.norm(difference) / space.norm(exact)
