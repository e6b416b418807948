"""What the solution of one elliptic equation lacks, from its residual against one degree more.

The defect has a *short* part, which is local and orthogonal to the mesh's functions, and a *long*
part among those functions, which the short part causes all over the domain.
"""

from dataclasses import dataclass, replace

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, la
from scipy import sparse

from bayes_fem.fem import fields, forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.evaluation import Evaluation
from bayes_fem.fem.mesh_error.cells import Cells, nodal, unit_mass, with_ghosts
from bayes_fem.fem.pde import PDE
from bayes_fem.fem.recipes import recipe_of
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.operators import Operator

# One step in one more degree finds 85% of the energy of a smooth error, and 55% at a corner.
_SATURATION = 1.3
_SWEEPS = 5


@dataclass(frozen=True)
class Defect:
    """The continuum solution of an equation, less the discrete one.

    Attributes:
        short: Values at the local nodes of the enriched space.
        long: A vector of the equation's space.
        smooth: The smooth part of `long`. Each further factor of a power adds only that.
        lumping: What lumped mass adds to `long` if the source is a vector, and not a dual vector.
        energies: The share of each cell in the cause of the long part, up to a factor.
    """

    short: Array
    long: Array
    smooth: Array
    lumping: Array
    energies: Array

    def of_power(self, factors: float, lumped: float) -> Array:
        """The long part for a product of so many such equations, of which some have lumped mass."""
        return self.long + (factors - 1) * self.smooth + lumped * self.lumping


class Enrichment:
    """The elements of one degree more on the same mesh, without any matrix. All is collective.

    Its arrays hold values at all local nodes, and its dual vectors at the owned ones.
    """

    def __init__(self, space: FiniteElements, cells: Cells) -> None:
        self._cells, self._coarse, self._comm = cells, space.V, space.comm
        element = basix.ufl.element("Lagrange", space.mesh.basix_cell(), space.degree + 1)
        self.V = V = fem.functionspace(space.mesh, element)
        self._owned, self._field = V.dofmap.index_map.size_local, fem.Function(V)
        self._test = ufl.TestFunction(V)
        self._mass = forms.compiled(self._field * self._test * ufl.dx, self._comm)
        table = space.V.element.basix_element.tabulate(0, element.basix_element.points)[0, :, :, 0]
        table[np.abs(table) < 1e-12] = 0
        places = np.empty(len(self._field.x.array), np.int64)
        places[V.dofmap.list.ravel()] = np.arange(V.dofmap.list.size)
        homes, rows = np.divmod(places, len(table))
        starts = table.shape[1] * np.arange(len(places) + 1)
        entries = table[rows].ravel(), space.V.dofmap.list[homes].ravel(), starts
        nodes = space.V.dofmap.index_map
        self._lifting = sparse.csr_array(
            entries, (len(places), nodes.size_local + nodes.num_ghosts)
        )
        self._lifting.eliminate_zeros()

    def lifted(self, values: Array) -> Array:
        """A function of the mesh's own elements, given at all local nodes, in the enriched ones."""
        return self._lifting @ values

    def split(self, values: Array, space: FiniteElements) -> tuple[Array, Array]:
        """The L² projection of an enriched function, as a vector of a space, and the rest."""
        dual = self._restricted(self._assembled(self._mass, values), space)
        projection = space.mass_powers.solve(dual, rtol=1e-3)
        return projection, values - self.lifted(nodal(space, projection))

    def interpolation_error(self, field: fem.Function | None) -> Array | None:
        """The formula that a Function was made from, less the Function; None without a formula."""
        formula = None if field is None else fields.formula_of(field)
        exact = None if formula is None else fields.interpolated_if_finite(self.V, formula)
        return (
            None if exact is None or field is None else exact.x.array - self.lifted(field.x.array)
        )

    def at(self, evaluation: Evaluation, values: Array) -> Array:
        """An enriched function at this rank's points of an evaluation."""
        located = evaluation.located
        reference = located.basis @ self._coarse.element.basix_element.points
        basis = self.V.element.basix_element.tabulate(0, reference)[0, :, :, 0]
        return np.vecdot(basis, values[self.V.dofmap.list[located.cells]])

    def defect(
        self,
        operator: Operator | PDE,
        solution: Array,
        options: SolverOptions,
        source: fem.Function | None = None,
        transposed: bool = False,
    ) -> Defect:
        """That of a second-order equation: a PDE, or the A0 + q or A0 that an operator is made of.

        Args:
            solution: Its values at all local nodes.
            source: The u of A z = u, if the solution is that z, known sources included. Any other
                source is recovered from the solution.
        """
        space, cells, coarse = operator.space, self._cells, fem.Function(self._coarse)
        assert isinstance(space, FiniteElements)
        if isinstance(operator, Operator):
            is_sum = operator.power == 1
            A0 = Operator(operator.laplacian, 1.0)
            base = replace(operator, outer=1.0, scale=1.0) if is_sum else A0
            shift, recipe = (
                float(base.symbol(np.array([A0.laplacian.dispersion[0]]))[0]),
                recipe_of(A0.laplacian),
            )
            diagonal, inverse = A0.hierarchy.stiffness.diagonal, base.inverse(options)
            is_source = is_sum and operator.outer == operator.scale == 1
        else:
            shift, recipe, is_source = 0.0, recipe_of(operator), True
            diagonal, inverse = np.abs(operator.matrix.diagonal), operator.inverse(options)
        test, trial = recipe.form.arguments()[:: -1 if transposed else 1]
        stiffness = self._compiled(recipe.form, {test: self._test, trial: self._field})
        solve = inverse.apply_adjoint if transposed else inverse.apply

        residual = -self._assembled(stiffness, self.lifted(solution))
        if source is not None and is_source:
            residual += self._load(recipe.right_side, source, with_volume=not space.is_lumped)
        # What is left of the source is such that the mesh's own functions see no residual.
        rest = space.mass_powers.solve(-self._restricted(residual, space), rtol=1e-9)
        coarse.x.array[:] = nodal(space, rest)
        residual += self._assembled(self._mass, self.lifted(coarse.x.array))

        # Short waves see the operator as a number: about the ratio of its diagonal to the mass's.
        ratios = nodal(space, space.mass.diagonal / (diagonal + shift * space.mass.diagonal))
        softest = ratios[space.V.dofmap.list[: cells.count]].max(axis=1)
        rates = np.divide(1, softest, out=np.zeros(cells.count), where=softest > 0)
        weights = cells.summed(
            self.V, np.outer(rates * cells.volumes, unit_mass(self.V).diagonal())
        )
        is_free = (abs(self._lifting) @ (ratios > 0) > 0) & (weights > 0)
        step = with_ghosts(self.V, residual) * is_free / np.where(is_free, weights, 1)
        short = self.split(step, space)[1]

        pushed, squares = self._assembled(stiffness, short), cells.squares(self.V, short)
        caused = -self._restricted(pushed, space)
        long = solve(caused)
        own = short[: self._owned]
        work, energy = self._comm.allreduce(
            np.array([residual @ own, pushed @ own + shift * squares.sum() - caused @ long])
        )
        # This length of the step minimises the energy of the error that remains.
        length = work / energy if work > 0 and energy > 0 else 0.0
        lumping = solve(self._restricted(residual, space)) if space.is_lumped else 0 * long
        long = _SATURATION * length * long
        smooth = _smoothed(A0.hierarchy.stiffness, long) if isinstance(operator, Operator) else long
        return Defect(length * short, long, smooth, lumping, rates * squares * length**2)

    def _load(self, right_side: object, source: fem.Function, with_volume: bool) -> Array:
        terms = [source * self._test * ufl.dx] * with_volume
        for form in filter(None, vars(right_side).values()):
            terms.append(
                ufl.replace(form, dict(zip(form.arguments(), (self._test, source), strict=False)))
            )
        if not terms:
            return np.zeros(self._owned)
        return self._assembled(forms.compiled(sum(terms[1:], terms[0]), self._comm))

    def _compiled(self, form: ufl.Form, replacements: dict) -> fem.Form:
        return forms.compiled(ufl.replace(form, replacements), self._comm)

    def _assembled(self, form: fem.Form, values: Array | None = None) -> Array:
        if values is not None:
            self._field.x.array[:] = values
        dual = fem.assemble_vector(form)
        dual.scatter_reverse(la.InsertMode.add)
        return dual.array[: self._owned].copy()

    def _restricted(self, dual: Array, space: FiniteElements) -> Array:
        """An enriched dual vector as one of a space of the mesh's own elements."""
        result = la.vector(self._coarse.dofmap.index_map)
        result.array[:] = np.pad(dual, (0, self._lifting.shape[0] - len(dual))) @ self._lifting
        result.scatter_reverse(la.InsertMode.add)
        return result.array[space.embedding.free]


def _smoothed(stiffness: Matrix, vector: Array) -> Array:
    """A vector without its shortest waves, by Jacobi's method."""
    diagonal, wave, largest = stiffness.diagonal, vector, 2.0
    for _ in range(_SWEEPS):
        image = stiffness @ wave
        sums = stiffness.comm.allreduce(np.array([image**2 @ (1 / diagonal), wave @ image]))
        if not sums[1] > 0:
            return vector
        wave, largest = image / diagonal / np.sqrt(sums[0]), max(largest, sums[0] / sums[1])
    for _ in range(_SWEEPS):
        vector = vector - stiffness @ vector / diagonal / largest
    return vector
