"""Models whose coefficients jump by many decades, and their posteriors from dense algebra.

Rounding in an assembled stiffness matrix acts as a reaction as large as 1e-16 times the
diffusivity. So here its rows sum to zero in extended precision, and inverses are refined in it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
import ufl
from dense import box
from dolfinx import fem
from mpi4py import MPI
from scipy import linalg, sparse
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

import bayes_fem as bf


def _squares(x, count):
    return np.floor(count * x).astype(int)


PATTERNS = {
    "inclusions": lambda x: np.linalg.norm(x % 0.25 - 0.125, axis=0) < 0.08,
    "holes": lambda x: np.linalg.norm(x % 0.25 - 0.125, axis=0) > 0.08,
    "layers": lambda x: _squares(x[-1], 7) % 2 == 1,
    "half": lambda x: x[0] > 0.5,
    "core": lambda x: (abs(x - 0.5) < 0.35).all(axis=0),
    "checkers": lambda x: _squares(x, 5).sum(axis=0) % 2 == 1,
    "speckle": lambda x: np.sin(1e4 * x.sum(axis=0) + 3e3 * x[0] ** 2) > 0.6,
    "smooth": lambda x: (1 + np.sin(9 * x[0]) * np.cos(7 * x[-1])) / 2,
}


def refined_solver(matrix):
    """Solves with a sparse matrix in extended precision, to double precision."""
    factors = splu(sparse.csc_array(matrix, dtype=float))

    def solve(loads):
        solution = np.zeros(loads.shape, np.longdouble)
        for _ in range(3):
            solution += factors.solve((loads - matrix @ solution).astype(float))
        return solution.astype(float)

    return solve


class Medium:
    """A diffusivity of contrast**pattern in the unit box, whose walls are Dirichlet walls."""

    def __init__(self, cell, count, pattern, contrast, degree=1):
        self.space = bf.Space(box(cell, count, warp=lambda x: x), degree)
        self.dimension, self._pattern, self._contrast = self.space.dimension, pattern, contrast
        self.diffusivity = self._cellwise(self.space.mesh)
        whole = box(cell, count, MPI.COMM_SELF, warp=lambda x: x)
        self._V = V = fem.functionspace(whole, ("Lagrange", degree))
        places = V.tabulate_dof_coordinates()[:, : self.dimension]
        self._free = np.flatnonzero((abs(places - 0.5) < 0.49999).all(axis=1))
        self.nodes = places[self._free]
        u, v, k = ufl.TrialFunction(V), ufl.TestFunction(V), self._cellwise(whole)
        gradients = ufl.inner(ufl.grad(u), ufl.grad(v))
        self.mass, self.reaction = self._matrix(u * v), self._matrix(k * u * v)
        self.stiffness, self.laplacian = (
            self._matrix(each, conserves=True) for each in (k * gradients, gradients)
        )

    def _cellwise(self, domain):
        field = fem.Function(fem.functionspace(domain, ("DG", 0)))
        shape = PATTERNS[self._pattern]
        field.interpolate(lambda x: self._contrast ** (1.0 * shape(x[: self.dimension] + 1e-7)))
        return field

    def _matrix(self, integrand, conserves=False):
        matrix = sparse.csr_array(fem.assemble_matrix(fem.form(integrand * ufl.dx)).to_scipy())
        if conserves:
            upper = sparse.triu(matrix, 1).astype(np.longdouble)
            matrix = upper + upper.T - sparse.diags_array((upper + upper.T).sum(axis=1))
        return sparse.csr_array(matrix)[self._free][:, self._free]

    def values(self, function):
        """At the free nodes. Evaluating there would mix in 1e-16 of a far larger neighbour."""
        owned = self.space.V.dofmap.index_map.size_local
        places = self.space.V.tabulate_dof_coordinates()[:owned, : self.dimension]
        parts = self.space.comm.allgather(np.column_stack([places, function.x.array[:owned]]))
        table = np.vstack(parts)
        return table[KDTree(table[:, :-1]).query(self.nodes)[1], -1]

    def norm(self, values):
        return np.sqrt(values @ self.mass @ values)

    def error(self, function, expected):
        return self.norm(self.values(function) - expected) / self.norm(expected)

    def function(self, values):
        """The Function of the distributed space that has these values at the free nodes."""
        distance, nearest = KDTree(self.nodes).query(
            self.space.V.tabulate_dof_coordinates()[:, : self.dimension]
        )
        function = fem.Function(self.space.V)
        function.x.array[:] = np.where(distance < 1e-9, values[nearest], 0)
        return function

    @cached_property
    def root_mass(self):
        return np.linalg.cholesky(self.mass.toarray())

    def inverse_power(self, stiffness, power):
        """(M⁻¹ stiffness)^(−power), on nodal values."""
        root, mass = self.root_mass, self.mass.toarray()
        if power == round(power):
            return np.linalg.matrix_power(refined_solver(stiffness)(mass), int(power))
        # Inverting about the middle of the spectrum keeps both its ends accurate.
        middle = np.sqrt(10 * float((stiffness.diagonal() / mass.diagonal()).max()))
        inverse = root.T @ refined_solver(stiffness + middle * self.mass.astype(np.longdouble))(
            root
        )
        values, vectors = np.linalg.eigh((inverse + inverse.T) / 2)
        powers = vectors * (1 / values - middle) ** -power @ vectors.T
        return linalg.solve_triangular(root.T, powers @ root.T)


@dataclass
class HardModel:
    """The data outweigh the prior by `strength` on the mode that they see best.

    `kind` says where the coefficient is: in the A0 of both A and the prior ("shared"), in a PDE
    ("pde"), in the prior alone ("prior"), or in q ("reaction").
    """

    medium: Medium
    kind: str = "shared"
    strength: float = 1e4
    sensors: int = 0
    power: float = 1
    alpha: float = 2

    def problem(self, **options):
        space, k = self.medium.space, self.medium.diffusivity
        plain = space.laplacian()
        if self.kind == "pde":
            A, A0 = space.advection_diffusion(diffusivity=k), plain
        elif self.kind == "reaction":
            A, A0 = plain + k, plain
        else:
            A0 = space.laplacian(diffusivity=k)
            A = (A0 if self.kind == "shared" else plain) ** self.power
        return bf.InverseProblem(A=A, prior=bf.Gaussian(A0**-self.alpha), **options)

    def posterior(self, **options):
        if self.sensors:
            data = bf.Sensors(self.medium.space, self.medium.nodes[self.observed], self.y)
        else:
            data = self.medium.function(self.y)
        return self.problem(**options).condition(data, n=self.n)

    @cached_property
    def observed(self):
        return np.random.default_rng(1).choice(len(self.medium.nodes), self.sensors, replace=False)

    @cached_property
    def forward(self):
        medium = self.medium
        others = {"prior": medium.laplacian, "reaction": medium.laplacian + medium.reaction}
        return medium.inverse_power(others.get(self.kind, medium.stiffness), self.power)

    @cached_property
    def prior_root(self):
        medium = self.medium
        stiffness = medium.stiffness if self.kind in ("shared", "prior") else medium.laplacian
        power = medium.inverse_power(stiffness, self.alpha / 2)
        return linalg.solve_triangular(medium.root_mass, power.T, lower=True).T

    def whitened(self, states):
        return states[self.observed] if self.sensors else self.medium.root_mass.T @ states

    @cached_property
    def svd(self):
        return np.linalg.svd(self.whitened(self.forward @ self.prior_root))

    @cached_property
    def n(self):
        return self.strength / self.svd[1][0] ** 2

    @cached_property
    def y(self):
        """A draw from the model."""
        draw, noise = np.random.default_rng(2).normal(size=(2, len(self.forward)))
        state, noise = self.forward @ self.prior_root @ draw, noise / np.sqrt(self.n)
        if self.sensors:
            return (state + noise)[self.observed]
        return state + linalg.solve_triangular(self.medium.root_mass.T, noise)

    @cached_property
    def amplitudes(self):
        """The data along the left singular vectors."""
        return self.svd[0].T @ (self.y if self.sensors else self.whitened(self.y))

    @cached_property
    def mean(self):
        _, gains, right = self.svd
        filtered = gains / (gains**2 + 1 / self.n) * self.amplitudes
        return self.prior_root @ (right[: len(gains)].T @ filtered)

    @cached_property
    def root(self):
        """The covariance of the nodal values is root @ root.T."""
        _, gains, right = self.svd
        gains = np.pad(gains, (0, len(right) - len(gains)))
        return self.prior_root @ right.T / np.sqrt(self.n * gains**2 + 1)

    def sd(self, of="u"):
        return np.linalg.norm(self.root if of == "u" else self.forward @ self.root, axis=1)

    @cached_property
    def trace(self):
        return np.sum((self.medium.root_mass.T @ self.root) ** 2)

    @cached_property
    def log_evidence(self):
        """For a field, log Z."""
        ratios, squares = self.n * self.svd[1] ** 2, self.n * self.amplitudes**2
        if not self.sensors:
            return np.sum(squares * ratios / (1 + ratios) - np.log1p(ratios)) / 2
        return -np.sum(squares / (1 + ratios) + np.log((1 + ratios) * 2 * np.pi / self.n)) / 2

    def check(self, **options):
        """Each result is within its tolerance, or within five of its standard errors."""
        medium, posterior = self.medium, self.posterior(**options)
        assert medium.error(posterior.mean, self.mean) < 1e-6
        some = slice(0, None, len(medium.nodes) // 4)
        assert posterior.at(medium.nodes[some]).sd == pytest.approx(self.sd()[some], 1e-5, 0)
        sd = posterior.std()
        allowed = 1e-5 * self.sd() + 5 * medium.values(sd.error)
        assert (abs(medium.values(sd.value) - self.sd()) <= allowed).all()
        trace = posterior.trace()
        assert abs(trace.value - self.trace) <= 1e-5 * self.trace + 5 * trace.error
        evidence = posterior.log_evidence() if self.sensors else posterior.log_normaliser()
        allowed = 1e-3 + 1e-8 * abs(self.log_evidence) + 5 * evidence.error
        assert abs(evidence.value - self.log_evidence) <= allowed
