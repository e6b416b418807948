"""Linear UFL forms as the rows of an observation, with one compilation for all that are alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh, MeshTags
from scipy import sparse
from ufl.algorithms import map_integrands
from ufl.corealg.multifunction import MultiFunction

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.cell_rows import Indices, column_numbers
from bayes_fem.fem.inner_facets import without_need_of_ghosts
from bayes_fem.fem.point_expressions import require_linear
from bayes_fem.fem.unchanged import require_unchanged
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.model.sparse_observation import SparseObservation
from bayes_fem.parallel import failing_together

_KINDS = {"cell": "dx", "exterior_facet": "ds", "interior_facet": "dS"}


class FormIntegrals(SparseObservation):
    """The values of linear forms, for the Constants and Functions as they are now. Collective."""

    space: Any

    def __init__(self, space: Any, forms: Sequence[ufl.Form]) -> None:
        if not hasattr(space, "V"):
            raise InputError(f"forms need a Space, not {type(space).__name__}")
        self._forms = [_checked(form, space.V, index) for index, form in enumerate(forms)]
        self._seen = space.fingerprint(self._forms)
        super().__init__(space, form_rows(space, self._forms))

    def carried(self, carrier: Any) -> "FormIntegrals":
        """The same readings on a finer mesh."""
        require_unchanged(self.space.fingerprint(self._forms), self._seen)
        return FormIntegrals(carrier(self.space), carrier(self._forms))


def form_rows(space: Any, forms: Sequence[ufl.Form]) -> sparse.csr_array:
    """This rank's term of the matrix with a row for each form in the test function. Collective.

    Numbers become Constants, and tags become lists of entities, so that forms which differ only in
    those share their compiled code.
    """
    columns, rows, comm = column_numbers(space), [], space.comm
    checked: set[str] = set()
    total = fem.Function(space.V).x.array
    with exclusive_form_cache(comm):
        for index, form in enumerate(forms):
            total[:] = 0
            for integral in form.integrals():
                general = map_integrands.map_integrand_dags(
                    _NumbersAsConstants(space.mesh),
                    ufl.Form([_with_entities(integral, space.mesh, index)]),
                )
                if (signature := general.signature()) not in checked:
                    require_linear(general, f"form {index + 1} must be linear in its test function")
                    checked.add(signature)
                fem.assemble_vector(total, fem.form(general))
            used = np.flatnonzero((total != 0) & (columns >= 0))
            rows.append((total[used], columns[used]))
    with failing_together(comm):
        for index, (values, _) in enumerate(rows):
            if not np.isfinite(values).all():
                raise InputError(f"form {index + 1} is NaN or infinite somewhere")
    values, places = (np.concatenate([[], *(row[k] for row in rows)]) for k in (0, 1))
    starts = np.cumsum([0, *(len(row[0]) for row in rows)])
    return sparse.csr_array(
        (values, places.astype(np.int64), starts), (len(rows), space.whole.size)
    )


def entities_of(integral: ufl.Integral, mesh: Mesh) -> Indices | None:
    """What this rank integrates over, as DOLFINx lists it; None for everything. Collective."""
    kind, data, tags = integral.integral_type(), integral.subdomain_data(), integral.subdomain_id()
    if tags == "everywhere" or kind not in _KINDS:
        return None
    tags = tags if isinstance(tags, tuple) else (tags,)
    if not isinstance(data, MeshTags):
        groups = [np.ravel(entities) for tag, entities in data or () if tag in tags]
        return np.concatenate([[], *groups]).astype(np.int32)
    if kind != "cell":
        dimension = mesh.topology.dim
        mesh.topology.create_connectivity(dimension - 1, dimension)
        mesh.topology.create_connectivity(dimension, dimension - 1)
    chosen = np.unique(np.concatenate([data.find(tag) for tag in tags]))
    return fem.compute_integration_domains(fem.IntegralType[kind], mesh.topology, chosen)


def over(integral: ufl.Integral, entities: Indices) -> ufl.Integral:
    """The same integrand over some entities, which are listed as `entities_of` gives them."""
    listed = [(1, np.ravel(entities).astype(np.int32))]
    return integral.reconstruct(subdomain_id=1, subdomain_data=listed)


def _with_entities(integral: ufl.Integral, mesh: Mesh, index: int) -> ufl.Integral:
    (integral,) = without_need_of_ghosts(ufl.Form([integral])).integrals()
    if (entities := entities_of(integral, mesh)) is None:
        return integral
    if not mesh.comm.allreduce(len(entities)):
        name = f"{_KINDS[integral.integral_type()]}({integral.subdomain_id()})"
        raise InputError(f"form {index + 1} integrates over {name}, but nothing has that tag there")
    return over(integral, entities)


def _checked(form: object, V: fem.FunctionSpace, index: int) -> ufl.Form:
    """A user's form, in the test function of V."""
    if isinstance(form, ufl.Form):
        own = form.arguments() or [f for f in form.coefficients() if f.ufl_function_space() == V]
        is_on_mesh = form.ufl_domains() == (V.mesh.ufl_domain(),)
        if len(own) == 1 and own[0].ufl_function_space() == V and is_on_mesh:
            fields.require_real(form, f"form {index + 1}")
            v = ufl.TestFunction(V)
            return form if form.arguments() == (v,) else ufl.replace(form, {own[0]: v})
    raise InputError(
        f"form {index + 1} must be a UFL form on the mesh that is linear in one test function, "
        "trial function or Function of space.V, such as ufl.TestFunction(space.V) * dx(2)"
    )


class _NumbersAsConstants(MultiFunction):
    """Gives each number in an expression a new Constant, unless the compiler needs its value."""

    expr = MultiFunction.reuse_if_untouched

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._mesh = mesh

    def real_value(self, number: Any) -> fem.Constant:
        return fem.Constant(self._mesh, float(number))

    def power(self, original: Any, base: Any, exponent: Any) -> Any:
        given = original.ufl_operands[1]
        is_whole = isinstance(given, ufl.constantvalue.RealValue) and float(given).is_integer()
        return self.reuse_if_untouched(original, base, given if is_whole else exponent)

    def bessel_function(self, original: Any, order: Any, argument: Any) -> Any:
        return self.reuse_if_untouched(original, original.ufl_operands[0], argument)
