"""The values of an expression at nodes, and the matrix that gives those of a linear one."""

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.components import Component, cell_dofs, global_numbers, owned_size
from bayes_fem.fem.tags import Entities
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.linalg.embedding import picking
from bayes_fem.linalg.matrix import Array, Matrix, lasting_communicator

_VALUES_AT_ONCE = 4_000_000


def compiled_at_nodes(expression: ufl.core.expr.Expr, V: fem.FunctionSpace) -> fem.Expression:
    """An expression, compiled for the nodes of a scalar space. Collective."""
    comm, expression = lasting_communicator(V.mesh.comm), ufl.as_ufl(expression)
    if not ufl.domain.extract_domains(expression):
        expression += fem.Constant(V.mesh, np.zeros(expression.ufl_shape))
    with exclusive_form_cache(comm):
        return fem.Expression(expression, V.element.interpolation_points, comm)


def nodal_sums(
    expression: ufl.core.expr.Expr | fem.Expression,
    source: fem.FunctionSpace,
    target: fem.FunctionSpace,
    component: Component,
    cells: Entities,
    chosen: NDArray[np.intp],
) -> tuple[Matrix, Array]:
    """The sum, over some cells around each node, of the value that an expression has there.

    Dividing by the number of terms gives a mean that is the same on any ranks, even if the
    expression jumps between cells. Collective.

    Args:
        expression: A scalar that is linear in the test function of `source`, perhaps compiled.
        component: That of `target` whose nodes are meant.
        cells: Local cells, which may be repeated. No other rank may give the same term.
        chosen: For each of those, the indices of some of the cell's nodes.

    Returns:
        The matrix from the owned entries of `source` to the sums at those of `target`, and the
        number of terms in each sum.
    """
    mesh, comm = target.mesh, lasting_communicator(target.mesh.comm)
    points, numbers = component.V.element.interpolation_points, global_numbers(source)
    nodes = np.take_along_axis(component.V.dofmap.list[cells], chosen, axis=1)
    shape = len(component.dofs), comm.allreduce(owned_size(source))
    sums, step = sparse.csr_array(shape), _VALUES_AT_ONCE // source.element.space_dimension
    step = max(step // len(points), 1)
    compiled = expression
    if not isinstance(compiled, fem.Expression):
        compiled = compiled_at_nodes(compiled, component.V)
    if ufl.algorithms.extract_arguments(compiled.ufl_expression):
        for some in (slice(start, start + step) for start in range(0, len(cells), step)):
            values = compiled.eval(mesh, cells[some]).reshape(len(cells[some]), len(points), -1)
            values = np.take_along_axis(values, chosen[some, :, None], axis=1)
            # Basis functions that vanish at a node must not leave rounding errors there.
            values[np.abs(values) < 1e-13 * np.abs(values).max(axis=2, keepdims=True)] = 0
            term, node, basis = np.nonzero(values)
            columns = numbers[cell_dofs(source, cells[some])[term, basis]]
            entries = values[term, node, basis], (nodes[some][term, node], columns)
            sums = sums + sparse.csr_array(entries, shape)
    if comm.allreduce(not np.isfinite(sums.data).all(), op=MPI.LOR):
        raise InputError("a weight of the unknown or of the state is NaN or infinite at some node")
    to_owners = picking(global_numbers(target)[component.dofs], owned_size(target), comm)
    counts = to_owners.transposed_times(
        np.bincount(nodes.ravel(), minlength=shape[0]).astype(float)
    )
    local = Matrix.from_rows(sums, owned_size(source), comm)
    return to_owners.transposed().composed(local), counts
