"""A user's statement of a PDE, from which it is assembled again whenever its inputs change."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem import vector_fields
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fingerprints import changeable_arrays, checksum
from bayes_fem.model.arrays import real_array
from bayes_fem.pde.built_in import advection_diffusion_residual
from bayes_fem.pde.equations import Equations, LinearResidual
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.prescribed import (
    Condition,
    Prescribed,
    carried_condition,
    require_conditions,
    takes_value_of,
)
from bayes_fem.pde.state_solver import StateSolver
from bayes_fem.pde.unknowns import Unknowns

_ROUNDING = 1e-14


@dataclass(frozen=True, eq=False)
class Statement:
    """The arguments of a `PDE`. Its methods are collective.

    Attributes:
        space: The whole elements of the state.
        terms: "F" and "bcs", or else the arguments of the built-in equation.
        values: What some Constants and Functions in the terms hold in this experiment.
        solvers: Those of all experiments with this equation, by a checksum of their coefficients.
    """

    space: FiniteElements
    state: fem.Function
    unknowns: Unknowns
    terms: Mapping[str, Any]
    null_space: Sequence[Any] = ()
    values: Mapping[Any, Any] = field(default_factory=dict)
    solvers: WeakValueDictionary[int, StateSolver] = field(default_factory=WeakValueDictionary)

    def weak_form(self) -> tuple[ufl.Form, list[Condition]]:
        """The residual and the Dirichlet conditions."""
        if "F" not in self.terms:
            return advection_diffusion_residual(self.space, self.state, self.unknowns, self.terms)
        return self.terms["F"], require_conditions(self.terms["bcs"], self.state)

    def residual(self) -> LinearResidual:
        """The forms, which read the Constants and Functions whenever they are assembled."""
        return LinearResidual(*self.weak_form(), self.state, self.space, self.unknowns)

    def check(self, needs_every_part: bool) -> None:
        """Refuse an equation that is not linear, or has no unknown in it."""
        with self.holding_values():
            residual = self.residual()
        given = [each.value for each in residual.bcs if isinstance(each, Prescribed)]
        copied = [each for each in residual.bcs if isinstance(each, fem.DirichletBC)]
        absent = [
            each.name
            for each in self.unknowns.parts
            if not depends_on([residual.at_zero, given], [each.stand_in, each.function])
            and not any(takes_value_of(condition, each.function) for condition in copied)
        ]
        if len(absent) == len(self.unknowns.parts):
            raise InputError(
                "the unknown appears nowhere in the equation or in its boundary conditions: write "
                "the very Function that is given as `unknown` in a source, a flux or a wall's value"
            )
        if absent and needs_every_part:
            message = (
                f"{absent[0]} appears nowhere in this equation, so its state says nothing of it"
            )
            warnings.warn(message, ModelWarning, stacklevel=3)

    def changed(self, terms: Mapping[str, Any], values: Mapping[Any, Any]) -> "Statement":
        """The statement of another experiment."""
        if unknown := terms.keys() - self.terms.keys():
            raise InputError(f"an experiment can change {list(self.terms)}, not {sorted(unknown)}")
        other = replace(self, terms={**self.terms, **terms}, values={**self.values, **values})
        arrays = list(other._arrays())
        for each in values:
            is_input = isinstance(each, fem.Constant | fem.Function) and any(
                np.shares_memory(_array_of(each), array) for array in arrays
            )
            if not self.space.comm.allreduce(is_input, op=MPI.LOR):
                raise InputError(
                    "each key of `values` must be a known Constant or Function in the equation"
                )
        return other

    def fingerprint(self) -> int:
        """A number that changes if a known Constant or Function does."""
        # What the experiment puts in their place counts instead of the values that they hold now.
        replaced = [_array_of(each) for each in self.values]
        arrays = [a for a in self._arrays() if not any(np.shares_memory(a, b) for b in replaced)]
        return checksum(self.space.comm, [*arrays, *changeable_arrays(self.values)])

    def equations(self) -> tuple[Equations, ufl.Form]:
        """The matrices for the present values, and the bilinear form."""
        with self.holding_values():
            residual = self.residual()
            return residual.equations(), residual.bilinear

    def solver(self, equations: Equations, bilinear: ufl.Form) -> StateSolver:
        """That of an experiment with the same matrix and Dirichlet nodes, or else a new one."""
        comm, rows = self.space.comm, equations.matrix.rows()
        with self.holding_values():
            key = checksum(comm, [rows.indices, equations.free.free, *changeable_arrays(bilinear)])
        found = self.solvers.get(key)
        is_same = False
        if found is not None and (known := found.matrix.rows()).nnz == rows.nnz:
            # Ranks add up their entries in any order, so equal forms differ by rounding.
            gaps, sizes = (abs(each).sum(axis=1) for each in (known - rows, rows))
            is_same = bool((gaps <= _ROUNDING * sizes).all())
        if not comm.allreduce(is_same, op=MPI.LAND):
            with self.holding_values(), self.space.setup_time.running():
                found = StateSolver(self.space, bilinear, equations, self.null_space)
            self.solvers[key] = found
        assert found is not None
        return found

    def carried(self, carrier: Any) -> "Statement":
        """The same statement on a finer mesh. Experiments still share what they shared."""
        space, unknowns = carrier(self.space).whole, self.unknowns

        def anew(function: fem.Function, elements: Any) -> fem.Function:
            return carrier.once(function, lambda: fem.Function(carrier(elements).V))

        state = anew(self.state, self.space)
        given = unknowns.like_given([anew(each.function, each.space) for each in unknowns.parts])
        terms = carrier({key: term for key, term in self.terms.items() if key != "bcs"})
        if "bcs" in self.terms:
            terms["bcs"] = list(self._carried_conditions(carrier, space))
        return Statement(
            space,
            state,
            carrier.once(unknowns, lambda: Unknowns(given, space.V)),
            terms,
            carrier(self.null_space),
            {carrier(holder): carrier(value) for holder, value in self.values.items()},
            carrier.once(self.solvers, WeakValueDictionary),
        )

    def _carried_conditions(self, carrier: Any, fine: FiniteElements) -> Iterator[Condition]:
        for condition in self.weak_form()[1]:
            if isinstance(condition, Prescribed):
                yield carrier(condition)
            elif any(takes_value_of(condition, each.function) for each in self.unknowns.parts):
                raise InputError(
                    "a DOLFINx condition whose value is the unknown is known only on this mesh: "
                    "write it as Prescribed(u, facets)"
                )
            else:
                with self.holding_values():
                    found = list(carried_condition(condition, self.space.V, fine.V, carrier))
                yield from found

    @contextmanager
    def holding_values(self) -> Iterator[None]:
        """Put the experiment's values into their Constants and Functions, for a `with` block."""
        new = [(_array_of(each), _checked(each, value)) for each, value in self.values.items()]
        old = [(array, array.copy()) for array, _ in new]
        try:
            for array, values in new:
                array[...] = values
            yield
        finally:
            for array, values in old:
                array[...] = values

    def _arrays(self) -> Iterator[np.ndarray]:
        """The values of the Constants and Functions other than the state and the unknowns."""
        own = [self.state.x.array, *(each.function.x.array for each in self.unknowns.parts)]
        for array in changeable_arrays([self.terms, self.null_space]):
            if not any(np.shares_memory(array, each) for each in own):
                yield array


def _array_of(holder: fem.Constant | fem.Function) -> np.ndarray:
    return holder.value if isinstance(holder, fem.Constant) else holder.x.array


def _checked(holder: fem.Constant | fem.Function, value: Any) -> np.ndarray:
    if isinstance(holder, fem.Function):
        return vector_fields.interpolated(
            holder.function_space, value, "an experiment's value"
        ).x.array
    requirement = f"an experiment's value must be finite numbers of the shape {holder.ufl_shape}"
    numbers = real_array(value, requirement)
    if numbers.shape != holder.ufl_shape or not np.isfinite(numbers).all():
        raise InputError(requirement)
    return numbers
