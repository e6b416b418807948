"""Functions on the mesh of the state that hold the values of the unknowns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.linalg.embedding import picking
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.pde.equations import entities_of, on_groups, with_one_set_of_tags
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.unknowns import Piece, Unknowns


@dataclass(frozen=True, eq=False)
class Variable:
    """A Function that holds the values of one `Piece` of an unknown."""

    function: fem.Function
    piece: Piece

    def spread(self, matrix: Matrix) -> Matrix:
        """From a matrix that acts on the Function's vector to one that acts on u. Collective."""
        return matrix if self.piece.is_all else matrix.composed(self.piece.spreading)


class Variables:
    """What replaces the stand-ins, which stay zero, in a nonlinear form. All is collective.

    Attributes:
        all: One for each piece of each unknown.
        functions: Their Functions.
        size: The number of entries of u that this rank owns.
    """

    def __init__(self, unknowns: Unknowns, mesh: Mesh) -> None:
        self._unknowns, self._mesh, self.size = unknowns, mesh, unknowns.space.embedding.owned
        self._of_parts = {
            part: [Variable(fem.Function(part.stand_in.function_space), each) for each in pieces]
            for part, pieces in zip(unknowns.parts, unknowns.pieces, strict=True)
        }
        self.all = [each for variables in self._of_parts.values() for each in variables]
        self.functions = [each.function for each in self.all]

    def set(self, u: Array) -> None:
        """Take the values of a vector of all the unknowns."""
        for each in self.all:
            assign(each.function, each.piece.spreading @ u)

    def in_cells(self, item: Any) -> Any:
        """A form or expression with variables for the unknowns that do not live on facets."""
        changes = {
            part.stand_in: part.confined(variables[0].function)
            for part, variables in self._of_parts.items()
            if variables[0].piece.facets is None
        }
        return ufl.replace(item, changes)

    def in_form(self, form: ufl.Form) -> ufl.Form:
        """A form with variables for all the unknowns."""
        integrals = [x for each in self.in_cells(form).integrals() for x in self._split(each)]
        return with_one_set_of_tags(ufl.Form(integrals))

    def joined(self, terms: Sequence[tuple[Matrix, Variable]], rows: int) -> Matrix:
        """From matrices that act on some variables to their sum as one that acts on u."""
        if not terms:
            return picking(np.full(rows, -1), self.size, self._unknowns.space.comm)
        return reduce(add, (each.spread(matrix) for matrix, each in terms))

    def _split(self, integral: ufl.Integral) -> Sequence[ufl.Integral]:
        """An integral over facets, cut up so that each unknown has one piece or none in each."""
        integrand, mesh = integral.integrand(), self._mesh
        parts = [each for each in self._of_parts if depends_on(integrand, [each.stand_in])]
        if not parts:
            return [integral]
        dimension = mesh.topology.dim - 1
        numbers = mesh.topology.index_map(dimension)
        facets = entities_of(integral, np.arange(numbers.size_local + numbers.num_ghosts))
        pieces = np.full((len(facets), len(parts)), -1)
        for column, part in zip(pieces.T, parts, strict=True):
            for index, each in enumerate(self._of_parts[part]):
                column[np.isin(facets, np.asarray(each.piece.facets))] = index
        kinds = sorted(set(mesh.comm.allreduce(list(map(tuple, np.unique(pieces, axis=0))))))
        integrals, groups = [], []
        for kind in kinds:
            changes = {
                part.stand_in: self._of_parts[part][index].function
                for part, index in zip(parts, kind, strict=True)
                if index >= 0
            }
            integrals.append(integral.reconstruct(ufl.replace(integrand, changes)))
            groups.append(facets[(pieces == kind).all(axis=1)])
        return on_groups(integrals, groups, mesh, dimension).integrals() if kinds else []


def assign(function: fem.Function, owned: Array) -> None:
    """Give a Function these values at the entries that this rank owns. Collective."""
    vector = function.x
    vector.array[: len(owned)] = owned
    vector.scatter_forward()
