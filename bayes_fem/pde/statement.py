"""A user's statement of a PDE, from which it is assembled again whenever its inputs change."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from ufl.domain import extract_unique_domain

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem import forms, vector_fields
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fingerprints import changeable_arrays, checksum
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array
from bayes_fem.pde.built_in import advection_diffusion_residual
from bayes_fem.pde.equations import Equations, LinearResidual, Residual
from bayes_fem.pde.inputs import holding
from bayes_fem.pde.linearity import depends_on, is_linear
from bayes_fem.pde.nonlinear_residual import NonlinearResidual
from bayes_fem.pde.pattern import Pattern
from bayes_fem.pde.prescribed import (
    Condition,
    Prescribed,
    carried_condition,
    is_linear_condition,
    require_conditions,
    takes_value_of,
)
from bayes_fem.pde.state_solver import SolvedNodes, StateSolver
from bayes_fem.pde.unknowns import Unknowns

_ROUNDING = 1e-14


@dataclass(frozen=True, eq=False)
class Statement:
    """The arguments of a `PDE`. Its methods are collective.

    Attributes:
        space: The whole elements of the state.
        terms: "F" and "bcs", or else the arguments of the built-in equation.
        values: What some Constants and Functions in the terms hold in this experiment.
        guess: The state from which Newton's method starts cold.
        shared: The solvers and compiled forms of all experiments with this equation.
    """

    space: FiniteElements
    state: fem.Function
    unknowns: Unknowns
    terms: Mapping[str, Any]
    null_space: Sequence[Any] = ()
    guess: Any = 0.0
    values: Mapping[Any, Any] = field(default_factory=dict)
    shared: WeakValueDictionary[Hashable, Any] = field(default_factory=WeakValueDictionary)

    def weak_form(self) -> tuple[ufl.Form, list[Condition]]:
        """The residual and the Dirichlet conditions."""
        if "F" not in self.terms:
            return advection_diffusion_residual(self.space, self.state, self.unknowns, self.terms)
        return self.terms["F"], require_conditions(self.terms["bcs"], self.state)

    def residual(self) -> LinearResidual:
        """The forms, which read the Constants and Functions whenever they are assembled."""
        return LinearResidual(*self.weak_form(), self.state, self.space, self.unknowns)

    def nonlinear_residual(self) -> tuple[NonlinearResidual, list[Condition]]:
        """The compiled forms, which experiments with the same F share, and the conditions."""
        F, bcs = self.weak_form()

        def make() -> NonlinearResidual:
            given = Residual(F, bcs, self.state, self.space, self.unknowns)
            if any(each.integral_type() == "interior_facet" for each in F.integrals()):
                return NonlinearResidual(given)
            return NonlinearResidual(given, self.once("pattern", lambda: Pattern(self.space)))

        # The residual has copies of the inputs that live on a submesh.
        own = [each.function for each in self.unknowns.parts]
        inputs = [x for x in (*F.coefficients(), *F.constants()) if not any(x is y for y in own)]
        copied = [x for x in inputs if extract_unique_domain(x) is not self.space.mesh.ufl_domain()]
        return self.once((_Identity(F), self.space.fingerprint(copied)), make), bcs

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What another experiment has made under a key and still uses, or else a new one."""
        found = self.shared.get(key)
        if self.space.comm.allreduce(found is None, op=MPI.LOR):
            self.shared[key] = found = make()
        return cast(T, found)

    def check(self, needs_every_part: bool) -> bool:
        """Refuse an equation that has no unknown in it, and return whether it is linear."""
        if any(each.function is self.state for each in self.unknowns.parts):
            raise InputError("the state and the unknown must be different Functions")
        with self.holding_values():
            residual = Residual(*self.weak_form(), self.state, self.space, self.unknowns)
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
        for each, load in zip(self.unknowns.parts, residual.loads, strict=True):
            if load.empty() and not is_linear(residual.at_zero, (), [each.stand_in]):
                raise InputError(
                    f"{each.name} enters F only through a step, which has no derivative: smooth "
                    "it, as bf.level_set does"
                )
        conditions = [is_linear_condition(self.space, self.unknowns, x) for x in residual.bcs]
        return residual.is_linear and all(conditions)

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

    def fingerprint(self, *others: object) -> int:
        """A number that changes if a known Constant or Function does, in it or in the `others`."""
        # What the experiment puts in their place counts instead of the values that they hold now.
        replaced = [_array_of(each) for each in self.values]
        known = self._arrays(others)
        arrays = [a for a in known if not any(np.shares_memory(a, b) for b in replaced)]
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
        found = self.shared.get(key)
        is_same = False
        if found is not None and (known := found.matrix.rows()).nnz == rows.nnz:
            # Ranks add up their entries in any order, so equal forms differ by rounding.
            gaps, sizes = (abs(each).sum(axis=1) for each in (known - rows, rows))
            is_same = bool((gaps <= _ROUNDING * sizes).all())
        if not comm.allreduce(is_same, op=MPI.LAND):
            with self.holding_values(), self.space.setup_time.running():
                nodes = SolvedNodes(self.space, equations.free, self.null_space)
                nodes.require_null(lambda: equations.matrix)
                found = StateSolver(nodes, equations.matrix, partial(self._sums, bilinear))
            self.shared[key] = found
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
            carrier(self.guess),
            {carrier(holder): carrier(value) for holder, value in self.values.items()},
            carrier.once(self.shared, WeakValueDictionary),
        )

    def _sums(self, bilinear: ufl.Form, of_columns: bool) -> Array:
        linear = forms.against_one(bilinear, 0 if of_columns else 1)
        return self.space.functional(linear) if linear.arguments() else np.zeros(1)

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

    def holding_values(self) -> AbstractContextManager[None]:
        """Put the experiment's values into their Constants and Functions, for a `with` block."""
        return holding((_array_of(x), _checked(x, value)) for x, value in self.values.items())

    def _arrays(self, others: object = ()) -> Iterator[np.ndarray]:
        """The values of the Constants and Functions other than the state and the unknowns."""
        own = [self.state.x.array, *(each.function.x.array for each in self.unknowns.parts)]
        for array in changeable_arrays([self.terms, self.null_space, self.guess, others]):
            if not any(np.shares_memory(array, each) for each in own):
                yield array


class _Identity:
    """A key that stands for one very form: UFL's own equality overlooks the tags of measures."""

    def __init__(self, form: ufl.Form) -> None:
        self._form = form

    def __hash__(self) -> int:
        return id(self._form)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._form is self._form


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
