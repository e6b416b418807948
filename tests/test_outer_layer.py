"""Rules for the source of `app`, `io` and `plot`, and for DOLFINx's private interfaces."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import bayes_fem.app

PACKAGE = Path(__file__).parents[1] / "bayes_fem"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for name in ("app", "io", "plot")
    for path in (PACKAGE / name).rglob("*.py")
}


def imports_of(tree):
    """The modules of the outer layer that are imported anywhere, inside functions too."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{each.name}" for each in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def undocumented(parent):
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            if not ast.get_docstring(node):
                yield node.name
            if isinstance(node, ast.ClassDef):
                yield from undocumented(node)


def test_no_imports_form_a_circle():
    TopologicalSorter({name: imports_of(tree) for name, tree in MODULES.items()}).prepare()


def test_the_parts_of_app_import_in_the_order_that_its_docstring_lists():
    heads = re.findall(r"^- (.*?):", bayes_fem.app.__doc__, re.MULTILINE)
    order = re.findall(r"\w+", " ".join(heads))
    upward = [
        (name, other)
        for name, tree in MODULES.items()
        for other in imports_of(tree)
        if name.startswith("bayes_fem.app.")
        and other.startswith("bayes_fem.app.")
        and order.index(other.split(".")[2]) < order.index(name.split(".")[2])
    ]
    assert upward == []


def test_public_names_have_docstrings():
    assert [(name, each) for name, tree in MODULES.items() for each in undocumented(tree)] == []


def test_private_interfaces_of_dolfinx_stay_in_one_module():
    private = re.compile(r"_cpp_object|\bcpp\b|_cpp_class|DEFAULT_JIT_OPTIONS|_ElementBase")
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if private.search(path.read_text())
    }
    assert users <= {"dolfinx_private.py", "fem/pde.py"}
