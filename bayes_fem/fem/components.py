"""The scalar components of a vector-valued or mixed finite-element space."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.errors import InputError

# A DOLFINx space cannot be a key, so its id stands for it for as long as it lives.
_known: dict[int, list["Component"]] = {}


@dataclass(frozen=True)
class Component:
    """One scalar field of a space.

    Attributes:
        V: Its own DOLFINx space, which components with the same element share.
        dofs: The place in `function.x.array` of the whole space, for each local node of V.
        path: The indices that lead to it by `sub`.
    """

    V: fem.FunctionSpace
    dofs: NDArray[np.intp]
    path: tuple[int, ...]

    @property
    def owned(self) -> NDArray[np.intp]:
        """The `dofs` of the nodes that this rank owns."""
        return self.dofs[: self.V.dofmap.index_map.size_local]


def components(V: fem.FunctionSpace) -> list[Component]:
    """The components of a space, in the order of its values. Collective.

    Raises:
        InputError: If some are not made of values at nodes, as those of an H(div) space are not.
    """
    if V.value_shape == ():
        return [Component(V, np.arange(local_size(V)), ())]
    if not has_components(V):
        raise InputError(
            "this needs a space whose unknowns are the values of each component at nodes, as those "
            "of Lagrange elements are: give a Function of the space itself, or use a view"
        )
    if (key := id(V)) not in _known:
        scalars: dict[object, fem.FunctionSpace] = {}
        found = []
        for leaf in leaves(V):
            element = leaf.ufl_element()
            if element not in scalars:
                scalars[element] = fem.functionspace(V.mesh, element)
            dofs = np.zeros(local_size(scalars[element]), np.intp)
            dofs[scalars[element].dofmap.list] = leaf.dofmap.list
            found.append(Component(scalars[element], dofs, tuple(leaf.component())))
        _known[key] = found
        weakref.finalize(V, _known.pop, key)
    return _known[key]


def has_components(V: fem.FunctionSpace) -> bool:
    """Whether each value of the space's functions is a scalar field with its own nodes."""
    elements = [leaf.ufl_element() for leaf in leaves(V)]
    is_scalar = all(each.reference_value_shape == () and not each.is_real for each in elements)
    return is_scalar and len(elements) == V.value_size


def local_size(V: fem.FunctionSpace) -> int:
    """The length of `function.x.array` on this rank."""
    nodes = V.dofmap.index_map
    return (nodes.size_local + nodes.num_ghosts) * V.dofmap.index_map_bs


def owned_size(V: fem.FunctionSpace) -> int:
    """The number of entries of `function.x.array` that this rank owns."""
    return V.dofmap.index_map.size_local * V.dofmap.index_map_bs


def global_numbers(V: fem.FunctionSpace) -> NDArray[np.int64]:
    """The number among those of all ranks of each entry of `function.x.array`."""
    width = V.dofmap.index_map_bs
    nodes = V.dofmap.index_map.local_to_global(np.arange(local_size(V) // width, dtype=np.int32))
    return np.add.outer(width * nodes, np.arange(width)).ravel()


def cell_dofs(V: fem.FunctionSpace, cells: NDArray[np.integer]) -> NDArray[np.intp]:
    """The places in `function.x.array` of each cell's basis functions, a row for each cell."""
    width, nodes = V.dofmap.bs, V.dofmap.list[cells]
    return np.add.outer(width * nodes, np.arange(width)).reshape(len(cells), nodes.shape[1] * width)


def leaves(V: fem.FunctionSpace) -> Iterator[fem.FunctionSpace]:
    """The subspaces that have none of their own."""
    if not V.num_sub_spaces:
        yield V
    for index in range(V.num_sub_spaces):
        yield from leaves(V.sub(index))
