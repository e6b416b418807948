"""A log coefficient from heads, −∇·(eᵘ∇z) = f on the unit box: the cases, and hIPPYlibx on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem

import bayes_fem as bf
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import WORLD, timed


def smooth_truth(x: Array) -> Array:
    """The longest waves of one draw from the prior (0.5 − 0.1Δ)⁻², the same on every mesh."""
    waves = np.pi * np.arange(12)
    sizes = 2 / (0.5 + 0.1 * np.add.outer(waves**2, waves**2))
    sizes[0] /= np.sqrt(2)
    sizes[:, 0] /= np.sqrt(2)
    sizes[0, 0] = 0
    amplitudes = sizes * np.random.default_rng(1).standard_normal(sizes.shape)
    along = [np.cos(np.outer(waves, each)) for each in x[:2]]
    return np.vecdot(along[0], amplitudes @ along[1], axis=0) * np.cos(2 * x[2])


def disc_truth(x: Array) -> Array:
    """That of hIPPYlibx's examples."""
    return np.log(np.where(np.hypot(x[0] - 0.5, x[1] - 0.5) > 0.2, 9.0, 2.0))


@dataclass(frozen=True)
class Heads:
    """A linear u with the prior (δ − γΔ)⁻², where δ = `gamma` / `squared_length`.

    Attributes:
        sd: That of each sensor's error. For a field it is that at each node, and n = 1 / sd².
        sensors: So many, at random places; 0 for a field.
        robin: A unit source and Robin walls, in place of z = y at the top and the bottom.
        rank: That of the peer's Laplace approximation.
    """

    name: str
    cells: int
    sd: float
    sensors: int = 0
    rank: int = 80
    gamma: float = 0.1
    squared_length: float = 0.2
    mean: float = 0.0
    truth: Any = smooth_truth
    robin: bool = False
    quadrilaterals: bool = False
    dimension: int = 2
    degree: int = 2

    @cached_property
    def spaces(self) -> tuple[fem.FunctionSpace, fem.FunctionSpace]:
        """Those of the state and of u."""
        if self.dimension == 3:
            box = mesh.create_unit_cube(WORLD, *[self.cells] * 3)
        else:
            cell = mesh.CellType["quadrilateral" if self.quadrilaterals else "triangle"]
            box = mesh.create_unit_square(WORLD, self.cells, self.cells, cell)
        states, unknowns = (fem.functionspace(box, ("Lagrange", k)) for k in (self.degree, 1))
        return states, unknowns

    def residual(self, z: Any, u: Any, v: Any) -> ufl.Form:
        rule = {"quadrature_degree": 2 * self.degree}
        source = fem.Constant(self.spaces[0].mesh, float(self.robin))
        F = (ufl.exp(u) * ufl.inner(ufl.grad(z), ufl.grad(v)) - source * v) * ufl.dx(metadata=rule)
        return F + 100 * z * v * ufl.ds(metadata=rule) if self.robin else F

    def bcs(self, factor: float = 1.0) -> list[fem.DirichletBC]:
        if self.robin:
            return []
        values = fem.Function(V := self.spaces[0])
        values.interpolate(lambda x: factor * x[1])
        nodes = fem.locate_dofs_geometrical(V, lambda x: np.isclose(abs(x[1] - 0.5), 0.5))
        return [fem.dirichletbc(values, nodes)]

    @cached_property
    def data(self) -> Any:
        """A Function, or the places and values of the sensors."""
        (V, W), generator = self.spaces, np.random.default_rng(0)
        u = fem.Function(W)
        u.interpolate(self.truth)
        F = self.residual(ufl.TrialFunction(V), u, ufl.TestFunction(V))
        options = {"ksp_type": "cg", "ksp_rtol": 1e-12, "pc_type": "hypre"}
        options |= {"pc_hypre_boomeramg_agg_nl": 1} if self.dimension == 3 else {}
        z = LinearProblem(
            *ufl.system(F), bcs=self.bcs(), petsc_options_prefix="heads_", petsc_options=options
        ).solve()
        if not self.sensors:
            z.x.array[:] += self.sd * generator.standard_normal(len(z.x.array))
            z.x.scatter_forward()
            return z
        points = generator.uniform(0.02, 0.98, (self.sensors, self.dimension))
        return points, bf.evaluate(z, points) + self.sd * generator.standard_normal(self.sensors)

    def posterior(self, **options: Any) -> bf.Posterior:
        """On new Spaces, so that all assembly and set-up is done again."""
        states, space = map(bf.Space, self.spaces)
        z, u = map(fem.Function, self.spaces)
        F = self.residual(z, u, ufl.TestFunction(states.V))
        A0 = space.laplacian(walls=bf.Neumann(), reaction=1 / self.squared_length)
        problem = bf.InverseProblem(
            forward=bf.PDE(F, state=z, unknown=u, bcs=self.bcs()),
            prior=bf.Gaussian((self.gamma * A0) ** -2, self.mean),
            **options,
        )
        if self.sensors:
            return problem.condition(bf.Sensors(states, *self.data, sd=self.sd), check=False)
        return problem.condition(self.data, n=self.sd**-2, check=False)

    def by_hippylibx(self) -> tuple[float, float, int, Array]:
        """The seconds for its mode and its Laplace approximation, its CG steps, and its mode.

        The settings are those of its examples, with MUMPS for the state.
        """
        import hippylibX as hpx

        (V, W), rule = self.spaces, {"quadrature_degree": 4}
        precision = fem.Constant(V.mesh, self.sd**-2)

        def build() -> tuple[Any, Any, list[Any]]:
            pde = hpx.PDEVariationalProblem([V, W, V], self.residual, self.bcs(), self.bcs(0), True)
            mean = fem.Function(W)
            mean.x.array[:] = self.mean
            prior = hpx.BiLaplacianPrior(
                W, self.gamma, self.gamma / self.squared_length, mean=mean.x
            )
            if self.sensors:
                B = hpx.pointwiseInterpolationMatrix(V, self.data[0])
                values = B.createVecLeft()
                values.array[:] = self.data[1]
                misfit = hpx.DiscreteStateObservationMisfit(B, values, self.sd**2)
            else:
                misfit = hpx.NonGaussianContinuousMisfit(
                    [V, W, V],
                    lambda z, _: precision / 2 * (z - self.data) ** 2 * ufl.dx(metadata=rule),
                    self.bcs(0),
                )
            model = hpx.Model(pde, prior, misfit)
            x = model.generate_vector()
            x[hpx.PARAMETER].array[:] = self.mean
            return model, prior, x

        def mode(steps: int) -> tuple[Any, ...]:
            model, prior, x = build()
            settings = hpx.ReducedSpaceNewtonCG_ParameterList()
            changes = {"abs_tolerance": 1e-9, "GN_iter": min(20, steps - 1), "print_level": -1}
            for name, value in (changes | {"max_iter": steps}).items():
                settings[name] = value
            solver = hpx.ReducedSpaceNewtonCG(model, settings)
            return model, prior, solver.solve(x), solver.total_cg_iter

        def laplace() -> None:
            probes = hpx.MultiVector(x[hpx.PARAMETER].petsc_vec, self.rank + 20)
            hpx.parRandom.normal(1.0, probes)
            hessian = hpx.ReducedHessian(model, misfit_only=True)
            hpx.doublePassG(hessian.mat, prior.R, prior.Rsolver, probes, self.rank, s=1)

        mode(2)  # Compiling forms is not counted, for either side.
        of_mode, (model, prior, x, steps) = timed(lambda: mode(500))
        return of_mode, timed(laplace)[0], steps, x[hpx.PARAMETER].array.copy()


_EXAMPLE = {"truth": disc_truth, "mean": float(np.log(2)), "squared_length": 0.1}
CASES = [
    Heads("66k; 50 sensors, sd 5e-3", 128, 5e-3, 50, rank=50),
    Heads("66k; 300 sensors, sd 5e-4", 128, 5e-4, 300, rank=300),
    Heads("17k; a field, n = 1e6", 64, 1e-3),
    Heads("17k; a field, n = 1e10", 64, 1e-5, rank=300),
    Heads(
        "Its example with Dirichlet walls", 64, 1e-2, gamma=0.03, quadrilaterals=True, **_EXAMPLE
    ),
    Heads("Its example with Robin walls", 64, 1e-3, gamma=0.07, robin=True, **_EXAMPLE),
    Heads("Its example with 50 sensors", 64, 1e-3, 50, gamma=0.07, robin=True, **_EXAMPLE),
]
