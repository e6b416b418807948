"""The posterior from dense matrices and eigenvectors, sharing no code with the solvers."""

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, geometry, mesh
from mpi4py import MPI
from scipy import linalg

import bayes_fem as bf
from bayes_fem.fem.forms import quadrature

CELLS = {
    "interval": (1, None),
    "triangle": (2, mesh.CellType.triangle),
    "quadrilateral": (2, mesh.CellType.quadrilateral),
    "tetrahedron": (3, mesh.CellType.tetrahedron),
    "hexahedron": (3, mesh.CellType.hexahedron),
}


def box(cell, count, comm=MPI.COMM_WORLD, width=1.0, warp=lambda x: x + 0.3 * x * (1 - x)):
    """A box whose cells differ in size, so that no mass matrix can be left out unnoticed."""
    dimension, kind = CELLS[cell]
    if dimension == 1:
        domain = mesh.create_unit_interval(comm, count)
    elif dimension == 2:
        domain = mesh.create_unit_square(comm, count, count, kind)
    else:
        domain = mesh.create_unit_cube(comm, count, count, count, kind)
    domain.geometry.x[:] = width * warp(domain.geometry.x)
    return domain


def relative_error(values, expected):
    return np.linalg.norm(np.subtract(values, expected)) / np.linalg.norm(expected)


class Dense:
    """Operators as dense matrices in an orthonormal basis, on each rank's own copy of a box."""

    def __init__(self, cell, count, degree=1, lumped=False, **shape):
        self.space = bf.Space(
            box(cell, count, **shape), degree, "lumped" if lumped else "consistent"
        )
        self.mesh = box(cell, count, MPI.COMM_SELF, **shape)
        self.V, self.lumped = fem.functionspace(self.mesh, ("Lagrange", degree)), lumped
        self.dimension, self.degree = self.mesh.topology.dim, degree
        self.mesh.topology.create_connectivity(self.dimension - 1, self.dimension)
        facets = mesh.exterior_facet_indices(self.mesh.topology)
        wall = fem.locate_dofs_topological(self.V, self.dimension - 1, facets)
        self.all_nodes = self.V.tabulate_dof_coordinates()
        self.free = np.setdiff1d(np.arange(len(self.all_nodes)), wall)
        self.nodes = self.all_nodes[self.free, : self.dimension]
        u, v = ufl.TrialFunction(self.V), ufl.TestFunction(self.V)
        inner = np.ix_(self.free, self.free)
        self.stiffness = self._assemble(ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx)[inner]
        self.whole_mass = self._lump(self._assemble(u * v * ufl.dx))
        self.mass = self.whole_mass[inner]
        # Inverting about the middle of the spectrum keeps both its ends accurate on graded meshes.
        ratios = self.stiffness.diagonal() / self.mass.diagonal()
        middle = np.sqrt(ratios.max()) / self.all_nodes.max()
        inverse, vectors = linalg.eigh(self.mass, self.stiffness + middle * self.mass)
        self.eigenvalues = 1 / inverse[::-1] - middle
        self.modes = (vectors / np.sqrt(inverse))[:, ::-1]

    def _assemble(self, form):
        return fem.assemble_matrix(fem.form(form)).to_dense()

    def _lump(self, matrix):
        return np.diag(matrix.sum(axis=1)) if self.lumped else matrix

    def multiplier(self, q):
        """Of a number or a Python function."""
        if not callable(q):
            return q * np.eye(len(self.free))
        rule = quadrature(self.V)
        element = basix.ufl.quadrature_element(self.mesh.basix_cell(), **rule)
        field = fem.Function(fem.functionspace(self.mesh, element))
        field.interpolate(q)
        form = field * ufl.TrialFunction(self.V) * ufl.TestFunction(self.V) * ufl.dx(**rule)
        weighted = self._lump(self._assemble(form))[np.ix_(self.free, self.free)]
        return self.modes.T @ weighted @ self.modes

    def operator(self, power, q=0.0, outer=1.0):
        """(A0^power + q)^outer."""
        matrix = np.diag(self.eigenvalues**power) + self.multiplier(q)
        if outer == round(outer):
            return np.linalg.matrix_power(matrix, int(outer))
        values, vectors = np.linalg.eigh(matrix)
        return vectors * values**outer @ vectors.T

    def coefficients(self, field):
        """Of the L² projection of a Python function's interpolant."""
        return self.modes.T @ (self.whole_mass @ field(self.all_nodes.T))[self.free]

    def of(self, function):
        """The coefficients of a distributed Function that vanishes on the boundary."""
        return self.modes.T @ self.mass @ bf.evaluate(function, self.nodes)

    def readings(self, points):
        """The matrix from coefficients to values at points, by DOLFINx's own evaluation."""
        # Its tolerances are absolute, so it gets a box of width 1.
        function, columns = fem.Function(self.V), []
        corners, width = self.mesh.geometry.x.copy(), self.all_nodes.max()
        self.mesh.geometry.x[:] /= width
        points = np.pad(points, [(0, 0), (0, 3 - self.dimension)]) / width
        boxes = geometry.compute_collisions_points(
            geometry.bb_tree(self.mesh, self.dimension), points
        )
        cells = []
        for index, point in enumerate(points):
            near = boxes.links(index)
            repeated = np.tile(point, (len(near), 1))
            cells.append(
                near[geometry.squared_distance(self.mesh, self.dimension, near, repeated).argmin()]
            )
        for mode in self.modes.T:
            function.x.array[self.free] = mode
            columns.append(function.eval(points, np.array(cells)).ravel())
        self.mesh.geometry.x[:] = corners
        return np.transpose(columns)


def covariance_form_mean(forward, prior, noise, lam, y):
    """m = C0 Fᵀ (F C0 Fᵀ + λ C1)⁻¹ y, with rows and columns balanced for the solve."""
    total = forward @ prior @ forward.T + lam * noise
    scale = np.diag(total) ** -0.5
    return prior @ forward.T @ (scale * np.linalg.solve(scale * total * scale[:, None], scale * y))
