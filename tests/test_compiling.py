"""A form is compiled once, and loaded once."""

import itertools

import ufl
from dolfinx import mesh
from ffcx.codegeneration import jit
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.fem import forms


def test_the_signature_of_a_form_does_not_depend_on_how_many_constants_came_before():
    V = bf.Space(mesh.create_unit_square(MPI.COMM_SELF, 2, 2)).V

    def signature(first):
        numbers = itertools.count(first)
        a, b = (ufl.Constant(V.mesh.ufl_domain(), count=next(numbers)) for _ in range(2))
        return ((a + b) * a * ufl.TestFunction(V) * ufl.dx).signature()

    assert signature(9) == signature(10) == signature(99)


def test_a_form_that_was_loaded_is_not_looked_for_again(monkeypatch):
    space = bf.Space(mesh.create_unit_square(MPI.COMM_SELF, 2, 2))
    first = forms.compiled(forms.mass_form(space.V), space.comm)
    monkeypatch.setattr(jit, "get_cached_module", None)
    assert forms.compiled(forms.mass_form(space.V), space.comm).module is first.module
