"""Noticing that a user has changed a Constant, a Function or the mesh."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError


def fingerprint(comm: MPI.Comm, *inputs: object) -> int | None:
    """A checksum of the values of all Constants and Functions in the inputs. Collective.

    It is None if there are none. Inputs are UFL expressions and forms, boundary conditions, and
    any lists, mappings and dataclasses of these.
    """
    arrays = list(changeable_arrays(inputs))
    return checksum(comm, arrays) if arrays else None


def changeable_arrays(item: object) -> Iterator[NDArray]:
    """The values of each Constant and Function in an input, in an order that does not change."""
    if isinstance(item, fem.Constant):
        yield np.asarray(item.value)
    elif isinstance(item, fem.Function):
        yield item.x.array
    elif isinstance(item, fem.DirichletBC):
        yield item.g.x.array if hasattr(item.g, "x") else np.asarray(item.g.value)
    elif isinstance(item, ufl.Form | ufl.core.expr.Expr):
        found = ufl.algorithms.extract_type(item, (fem.Constant, fem.Function))
        yield from changeable_arrays(sorted(found, key=lambda x: (type(x).__name__, x.count())))
    elif isinstance(item, Mapping):
        yield from changeable_arrays(list(item.values()))
    elif dataclasses.is_dataclass(item):
        yield from changeable_arrays(vars(item))
    elif isinstance(item, list | tuple):
        for each in item:
            yield from changeable_arrays(each)


class FixedGeometry:
    """The coordinates of a mesh, which must stay as they were when they were first used."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._first: int | None = None

    def require_unmoved(self) -> None:
        """Collective."""
        now = checksum(self._mesh.comm, [self._mesh.geometry.x])
        if self._first is None:
            self._first = now
        if now != self._first:
            raise InputError(
                "the mesh has moved since this Space was first used: make a new Space, and build "
                "the operators and sensors on that"
            )


def checksum(comm: MPI.Comm, arrays: Iterable[NDArray]) -> int:
    """A number, the same on all ranks, that changes if an array on any rank does. Collective."""
    total = comm.rank
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return comm.allreduce(total)
