"""What keeps a small run short: forms are compiled once, and little is imported."""

import re

import pytest
from dolfinx import jit
from problem_files import SOLVE, write_csv, write_problem

from bayes_fem.app.cli import main

# Each <a|b> is a in the first run and b in the second.
FIELD = {
    "mesh": "cells = [<6|7>, <6|5>]\nextent = [[0, <0|-0.5>], [<1|2>, 1]]",
    "forward": 'q = "<10|11.5> + sin(<3|2>*x)"\npower = <0.75|0.8>',
    "prior": 'alpha = <2|1.8>\ntau = <5|0.3>\nmean = "<1|2>*x"',
    "noise": 'n = <1e4|3e3>\npower = <0.25|0.2>\nr = "<1|2> + x"',
    "data": 'truth = "exp(-<4|5>*x)"\nseed = <0|1>',
    "output": "points = [[<0.5|0.4>, 0.5]]\nrtol.std = <0.3|0.4>\nthreshold = <1|2>\n"
    'functionals.left.weight = "x < <0.5|0.6>"\nplots = false',
}
CONSTANTS = {
    "forward": "q = <3|4.5>",
    "noise": "n = <1e4|3e3>\nr = <2|3>",
    "data": 'expression = "<0.1|0.2>*x*y"',
    "output": 'compute = ["std", "state_std", "trace"]\nsamples = <1|2>\nplots = false',
}
PDE = {
    "forward": """diffusivity = <0.5|2>
        velocity = [<1|0>, "<2|3>*y"]
        q = <1|0.5>
        source = <1|2>
        walls.left = {dirichlet = <1|2>}
        walls.right = {robin = <0.1|0.2>, value = "<1|3>*y"}
        walls.others = {neumann = <0|-2>}""",
    "prior": "range = <0.5|0.7>\nsd = <2|1>\nsmoothness = <1|2>\n"
    'anisotropy = [[<2|1>, 0], [0, 1]]\ntrend = ["<1|2>"]',
    "noise": "sd = <0.1|0.2>",
    "data": 'sensors = "wells.csv"',
}


@pytest.mark.parametrize("tables", [FIELD, CONSTANTS, PDE], ids=["field", "constants", "pde"])
def test_other_numbers_need_no_other_forms(folder, monkeypatch, tables):
    write_csv(folder / "wells.csv", x=[0.2, 0.5, 0.7], y=[0.3, 0.8, 0.4], value=[1, 3, 2])
    compile_or_load, modules = jit.ffcx_jit, {1: set(), 2: set()}

    def recording(*arguments, **options):
        found = compile_or_load(*arguments, **options)
        modules[run].add(found[1].__name__)
        return found

    monkeypatch.setattr(jit, "ffcx_jit", recording)
    for run in modules:
        chosen = {k: re.sub(r"<(\S+?)\|(\S+?)>", rf"\g<{run}>", v) for k, v in tables.items()}
        write_problem(folder, **chosen)
        assert main(SOLVE) == 0
    assert modules[2]
    assert modules[2] <= modules[1]


def test_a_plain_solve_imports_no_library_that_it_does_not_need(folder, start_python):
    write_problem(folder)
    job = start_python(1, "-X", "importtime", "-m", "bayes_fem", *SOLVE)
    imported = set(re.findall(r"\| +(\S+)\n", job.communicate()[1]))
    assert job.returncode == 0
    assert "dolfinx" in imported
    assert not imported & {"matplotlib", "gmsh", "vtkmodules", "h5py", "scipy.stats"}
    assert not imported & {"bayes_fem.learning", "bayes_fem.studies"}
