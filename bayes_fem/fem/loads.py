"""The right side of a PDE: what is known, and the form through which the unknown u enters."""

from dataclasses import dataclass

import ufl
from dolfinx import fem

from bayes_fem.fem import forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike, checked_expression
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.model.differential import LinearMap


@dataclass(frozen=True)
class RightSide:
    """⟨u, v⟩ + added_load(u, v) + known(v), where either form may be missing."""

    known: ufl.Form | None = None
    added_load: ufl.Form | None = None


class FormLoad:
    """The load ⟨u, v⟩ + added(u, v). It implements `Load`, which documents its members.

    Args:
        space: That of the state.
        added: A bilinear form, whose trial function stands for u in any space on the mesh. Its
            Constants and Functions count with the values that they have now.
    """

    def __init__(self, space: FiniteElements, added: ufl.Form) -> None:
        self._space, self._added = space, _with_copied_values(added)
        self._matrices: dict[FiniteElements, Matrix] = {}

    def dual(self, u: FieldLike) -> Array:
        space, whole = self._space, self._space.whole
        if isinstance(u, fem.Function) and u.function_space != space.V:
            added = self._for(checked_expression(u, space.mesh, "u"))
            return space.dual(u, "u") + space.functional(added)
        return space.embedding.restrict(self.matrix(whole) @ whole.vector(u, "u"))

    def on_vectors(self, domain: FiniteElements) -> LinearMap:
        matrix, own, other = self.matrix(domain.whole), self._space.embedding, domain.embedding
        return LinearMap(
            lambda vectors: own.restrict(matrix @ other.extend(vectors)),
            lambda states: other.restrict(matrix.transposed_times(own.extend(states))),
        )

    def matrix(self, domain: FiniteElements) -> Matrix:
        if domain not in self._matrices:
            whole = self._space.whole
            whole.geometry.require_unmoved()
            added = forms.compiled(self._for(ufl.TrialFunction(domain.V)), whole.comm)
            with whole.setup_time.running():
                if domain == whole:
                    total = whole.assemble(added)[0]
                    total.add(1.0, whole.mass)
                    whole.drop_assembler()
                else:
                    total = forms.rectangular_matrix(added, whole.comm)
                    total.petsc.axpy(1.0, whole.coupling_to(domain).petsc)
            self._matrices[domain] = total
        return self._matrices[domain]

    def _for(self, u: ufl.core.expr.Expr) -> ufl.Form:
        return ufl.replace(self._added, {self._added.arguments()[1]: u})


def _with_copied_values(form: ufl.Form) -> ufl.Form:
    copies = {each: each.copy() for each in form.coefficients()}
    for each in form.constants():
        copies[each] = fem.Constant(form.ufl_domain(), each.value.copy())
    return ufl.replace(form, copies)
