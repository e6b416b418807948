"""A nonlinear weak form and its derivatives, compiled once and assembled at any point."""

from functools import cached_property

import basix
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.fem import petsc
from mpi4py import MPI
from petsc4py import PETSc
from ufl.algorithms import estimate_total_polynomial_degree, expand_derivatives

from bayes_fem.fem import forms
from bayes_fem.fem.components import owned_size
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.pde.equations import Residual
from bayes_fem.pde.inputs import Inputs
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.pattern import Pattern
from bayes_fem.pde.variables import Variable, Variables, assign


class NonlinearResidual:
    """F(z, u; v) with Functions of its own for z and u. Creating and using it is collective.

    Each form is compiled when it is first needed. The other Constants and Functions are read
    whenever it is assembled. All vectors are on the whole space.

    Args:
        pattern: One to share with other residuals, if F has no integral over inner facets.

    Attributes:
        form: The residual. Each integral has its quadrature rule fixed, so that the derivatives of
            the form are exactly those of its assembled vector.
    """

    def __init__(self, given: Residual, pattern: Pattern | None = None) -> None:
        self.space, self.is_linear_in_state = given.space, given.is_linear_in_state
        V = given.space.V
        self.state, self.adjoint = fem.Function(V), fem.Function(V)
        self.variables = Variables(given.unknowns, V.mesh)
        form = self.variables.in_form(ufl.replace(given.at_zero, {given.zero: self.state}))
        self.form = ufl.Form([self._with_rule(each) for each in form.integrals()])
        self.bilinear = derivative(self.form, self.state)
        self._jacobian = forms.compiled(self.bilinear, self.space.comm)
        self.pattern = pattern or Pattern(self.space, self._jacobian)
        self._last: tuple[Inputs, Array] | None = None

    def set(self, z: Array | None, u: Array | None) -> None:
        """Move to a point. None leaves the state or the unknown as it is."""
        if z is not None:
            assign(self.state, z)
        if u is not None:
            self.variables.set(u)

    def vector(self) -> Array:
        """F."""
        return self._residual.assemble()

    def source(self) -> Array:
        """−F for a state of zero, if F is linear in the state."""
        return -self._at_zero.assemble()

    @cached_property
    def source_varies(self) -> bool:
        """Whether the `source` depends on u."""
        return depends_on(self._at_zero.form, self.variables.functions)

    def entries(self) -> Array:
        """Those of ∂F/∂z on the `pattern`: the same array for as long as its inputs stay."""
        is_current = self._last is not None and self._last[0].are_current()
        if self._last is None or not self.space.comm.allreduce(is_current, op=MPI.LAND):
            inputs = Inputs(self.bilinear) if self._last is None else self._last[0].renewed()
            self._last = inputs, self.pattern.assemble(self._jacobian)
        return self._last[1]

    def sums(self, of_columns: bool) -> Array:
        """Those of the rows or columns of a scalar ∂F/∂z, without the rounding of its diagonal."""
        return self._sums[of_columns].assemble()

    def load(self) -> Matrix:
        """−∂F/∂u."""
        terms = [(form.assemble(), each) for form, each in self._loads]
        return self.variables.joined(terms, owned_size(self.space.V))

    def load_adjoint(self, adjoint: Array) -> Array:
        """The transpose of the `load` times one vector, without that matrix."""
        assign(self.adjoint, adjoint)
        terms = (x.piece.spreading.transposed_times(f.assemble()) for f, x in self._gradients)
        return sum(terms, np.zeros(self.variables.size))

    @cached_property
    def _residual(self) -> "VectorForm":
        return VectorForm(self.form, self.space.V)

    @cached_property
    def _at_zero(self) -> "VectorForm":
        zero = {self.state: ufl.zero(*self.state.ufl_shape)}
        return VectorForm(ufl.replace(expand_derivatives(self.form), zero), self.space.V)

    @cached_property
    def _sums(self) -> list["VectorForm"]:
        return [VectorForm(forms.against_one(self.bilinear, i), self.space.V) for i in (1, 0)]

    @cached_property
    def _loads(self) -> list[tuple["MatrixForm", Variable]]:
        found = [(derivative(-self.form, each.function), each) for each in self.variables.all]
        return [(MatrixForm(f, self.space.comm), x) for f, x in found if not f.empty()]

    @cached_property
    def _gradients(self) -> list[tuple["VectorForm", Variable]]:
        work = -ufl.replace(self.form, {self.form.arguments()[0]: self.adjoint})
        return [
            (VectorForm(derivative(work, each.function), each.function.function_space), each)
            for each in self.variables.all
        ]

    def _with_rule(self, integral: ufl.Integral) -> ufl.Integral:
        """An integral with a quadrature degree, unless the user has chosen one."""
        given, mesh = integral.metadata(), self.space.mesh
        if "quadrature_degree" in given or given.get("quadrature_rule", "default") != "default":
            return integral
        degree = estimate_total_polynomial_degree(expand_derivatives(integral.integrand()))
        own = [self.state, *self.variables.functions]
        own = [each for each in own if depends_on(integral.integrand(), [each])]
        if own:
            # UFL adds up the degrees of nested functions, far past what the elements' error needs.
            highest = max(x.ufl_element().embedded_superdegree for x in (self.state, *own))
            degree = min(degree, max(2 * highest + 2, 3 * highest))
        if not mesh.ufl_domain().is_piecewise_linear_simplex_domain():
            degree += mesh.ufl_domain().ufl_coordinate_element().embedded_superdegree
        rule: dict[str, object] = {"quadrature_degree": degree}
        # A negative weight would make the matrix of a steep coefficient indefinite.
        is_cell = integral.integral_type() == "cell"
        if is_cell and basix.make_quadrature(mesh.basix_cell(), degree)[1].min() < 0:
            rule["quadrature_rule"] = "xiao_gimbutas"
        return integral.reconstruct(metadata=given | rule)


def derivative(form: ufl.Form, function: fem.Function) -> ufl.Form:
    """The expanded derivative of a form, with one more argument. It may be empty."""
    return form if form.empty() else expand_derivatives(ufl.derivative(form, function))


class VectorForm:
    """A linear form on V, which may be empty, compiled once. All is collective."""

    def __init__(self, form: ufl.Form, V: fem.FunctionSpace) -> None:
        self.form, self._owned = form, owned_size(V)
        self._compiled = None if form.empty() else forms.compiled(form, V.mesh.comm)
        self._dual = la.vector(V.dofmap.index_map, V.dofmap.index_map_bs)

    def assemble(self) -> Array:
        """Its owned entries."""
        values = self._dual.array
        if self._compiled is not None:
            values[:] = 0
            fem.assemble_vector(values, self._compiled)
            self._dual.scatter_reverse(la.InsertMode.add)
        return values[: self._owned].copy()


class MatrixForm:
    """A bilinear form on any two spaces, with its sparsity pattern. All is collective."""

    def __init__(self, form: ufl.Form, comm: MPI.Intracomm) -> None:
        self._compiled, self._comm = forms.compiled(form, comm), comm
        self._matrix: PETSc.Mat = petsc.create_matrix(self._compiled)

    def assemble(self) -> Matrix:
        """A new matrix with the present values."""
        whole = self._matrix
        whole.zeroEntries()
        petsc.assemble_matrix(whole, self._compiled)
        whole.assemble()
        return Matrix.from_rows(
            Matrix(whole, self._comm).rows(), whole.getLocalSize()[1], self._comm
        )
