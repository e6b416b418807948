"""The rules of docs/architecture.md, checked on the syntax trees of the whole package."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PATHS = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((CHECKOUT / "bayes_fem").rglob("*.py"))
}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}
PRIVATE_TO_DOLFINX = re.compile(r"cpp|_cpp_\w+|_load_options|_ElementBase")
FENICS = {"dolfinx", "basix", "ufl", "ffcx"}


def imported_names(tree):
    """The dotted names that are imported anywhere: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"the relative import in line {node.lineno} would go unchecked"
            yield from (f"{node.module}.{each.name}" for each in node.names)


# `from bayes_fem import X` counts as an import from the module that X is loaded from.
HOMES = {
    f"bayes_fem.{name.rpartition('.')[2]}": name for name in imported_names(TREES["bayes_fem"])
}


def imported_modules(tree):
    """The modules of the package that a syntax tree imports, or imports something from."""
    names = (name if name in TREES else HOMES.get(name, name) for name in imported_names(tree))
    return {name if name in TREES else name.rpartition(".")[0] for name in names} & TREES.keys()


IMPORTS = {name: imported_modules(tree) for name, tree in TREES.items()}


def upward_imports(order):
    """The imports that go against an order of packages. A module counts as its closest package."""

    def place(module):
        while module and module not in order:
            module = module.rpartition(".")[0]
        return order.index(module) if module else None

    return [
        f"{name} imports {other}"
        for name, others in IMPORTS.items()
        for other in sorted(others)
        if None not in (place(name), place(other)) and place(other) < place(name)
    ]


def parts_of(package):
    return {name for name in TREES if name.rpartition(".")[0] == package}


def test_imports_point_down_the_table():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    table = page.partition("## Layers")[2].partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    names = re.findall(r"`(\w+)`", cells)
    order = [f"bayes_fem.{name}".removesuffix(".__init__") for name in names]
    assert set(order) == parts_of("bayes_fem") | {"bayes_fem"}
    assert not (upward := upward_imports(order)), "\n".join(upward)


def test_the_parts_of_app_import_in_the_order_that_its_docstring_lists():
    heads = re.findall(r"^- (.*?):", ast.get_docstring(TREES["bayes_fem.app"]), re.MULTILINE)
    order = [f"bayes_fem.app.{name}" for name in re.findall(r"\w+", " ".join(heads))]
    assert set(order) == parts_of("bayes_fem.app")
    assert not (upward := upward_imports(order)), "\n".join(upward)


def test_no_imports_form_a_circle():
    try:
        TopologicalSorter(IMPORTS).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def private_interfaces(tree):
    """The private names of DOLFINx and its libraries that a syntax tree uses."""
    for name in imported_names(tree):
        library, *path = name.split(".")
        if library in FENICS and any(
            PRIVATE_TO_DOLFINX.fullmatch(part) or re.match("_[^_]", part) for part in path
        ):
            yield name
    for node in ast.walk(tree):
        # A string may name an attribute for `getattr`.
        name = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
        if isinstance(name, str) and PRIVATE_TO_DOLFINX.fullmatch(name):
            yield name


def test_private_interfaces_of_dolfinx_stay_in_one_module():
    users = {name for name, tree in TREES.items() if any(private_interfaces(tree))}
    assert users == {"bayes_fem.dolfinx_private"}


def public_definitions(parent):
    return [
        node
        for node in parent.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_")
    ]


def classes_named(name):
    return [
        node
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and node.name == name
    ]


def contracts_of(cls):
    """Its base classes, and the protocols that its docstring names in backticks."""
    bases = [ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in cls.bases]
    found = [each for name in bases for each in classes_named(name) if each is not cls]
    for name in re.findall(r"`(?:\w+\.)*(\w+)`", ast.get_docstring(cls) or ""):
        found += [each for each in classes_named(name) if is_protocol(each)]
    return found


def is_protocol(cls):
    return any(ast.unparse(base).startswith("Protocol") for base in cls.bases)


def documented_members(cls):
    """The members that have a docstring, or an entry under Attributes, in it or its contracts."""
    classes, names = [cls], set()
    for each in classes:
        classes += [contract for contract in contracts_of(each) if contract not in classes]
        names |= {node.name for node in public_definitions(each) if ast.get_docstring(node)}
        attributes = (ast.get_docstring(each) or "").partition("Attributes:")[2]
        names.update(*(head.split(", ") for head in re.findall(r"\n {4}(\w[\w, ]*):", attributes)))
    return names


def undocumented(tree):
    for node in public_definitions(tree):
        is_overload = any(ast.unparse(each) == "overload" for each in node.decorator_list)
        if not ast.get_docstring(node) and not is_overload:
            yield node.name
        if isinstance(node, ast.ClassDef):
            missing = {each.name for each in public_definitions(node)} - documented_members(node)
            yield from (f"{node.name}.{name}" for name in sorted(missing))


def test_public_names_have_docstrings():
    missing = [f"{name}: {each}" for name, tree in TREES.items() for each in undocumented(tree)]
    assert not missing, "\n".join(missing)


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("from bayes_fem import backend", "bayes_fem.backend"),
        ("from bayes_fem import Space", "bayes_fem.fem.space"),
        ("import bayes_fem as bf", "bayes_fem"),
        ("def f():\n from bayes_fem.fem.space import Space", "bayes_fem.fem.space"),
        ("if TYPE_CHECKING:\n import bayes_fem.io.fields", "bayes_fem.io.fields"),
    ],
)
def test_every_form_of_import_is_seen(source, module):
    assert imported_modules(ast.parse(source)) == {module}


def test_only_overrides_of_documented_methods_may_lack_a_docstring():
    source = "class Mine(Solver):\n def solve(self): ...\n def other(self): ...\ndef f(): ..."
    assert list(undocumented(ast.parse(source))) == ["Mine", "Mine.other", "f"]
