"""The shell commands of docs/verification.md, and the figures that it publishes.

With BAYES_FEM_FULL_SIZE=1 the commands run as they are written, but on one rank, and every figure
is compared with the page. That takes minutes. So otherwise the studies get coarse meshes, and
only the first case of each script is computed and compared.
"""

import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import CHECKOUT
from manual import blocks_of, text_of

from bayes_fem.app.cli import main
from bayes_fem.io.meshes import box_mesh

PAGE = text_of("verification.md").replace("10⁴", "1e+04").replace("10⁶", "1e+06")
COMMANDS = [
    shlex.split(re.sub(r"^\./run (mpirun -n \d+ )?", "", line))
    for block in blocks_of("verification.md", "sh")
    for line in block.splitlines()
]
IS_FULL_SIZE = bool(os.environ.get("BAYES_FEM_FULL_SIZE"))
LESS_WORK = {"refine": "--finer 1 --coarser 0 --skip-constants", "contraction": "--levels 3"}
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e\+\d+)?")
# The corners of the diagonal curves, by the first entries of their rows.
CORNERS = ("| diagonal | 3 |", "| 2.5 |")

pytestmark = [
    pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning"),
    pytest.mark.timeout(1800 if IS_FULL_SIZE else 300),
]


def starting_with(program):
    chosen = [command[1:] for command in COMMANDS if command[0] == program]
    return pytest.mark.parametrize("arguments", chosen, ids=" ".join)


def assert_agrees(printed, published):
    """The words are the same, and the numbers differ by at most one in their last decimal."""
    assert NUMBER.sub("", printed).split() == NUMBER.sub("", published).split()
    for found, stated in zip(NUMBER.findall(printed), NUMBER.findall(published), strict=True):
        decimals = len(stated.partition(".")[2])
        allowed = 1.01 * 10.0**-decimals if decimals else 0
        assert abs(float(found) - float(stated)) <= allowed, f"{printed}\n{published}"


@pytest.fixture
def demos(folder):
    (folder / "meshes").symlink_to(CHECKOUT / "meshes")
    return Path(shutil.copytree(CHECKOUT / "demos/verification", folder / "demos/verification"))


def test_every_command_is_of_a_kind_that_is_run_here():
    assert {command[0] for command in COMMANDS} == {"bayes-fem", "python"}


def test_a_figure_that_has_changed_is_noticed():
    assert_agrees("| 1 | 2.01 |", "| 1 | 2.00 |")
    for changed in ("| 1 | 2.02 |", "| 2 | 2.00 |", "| 1 | None |"):
        with pytest.raises(AssertionError):
            assert_agrees(changed, "| 1 | 2.00 |")


@starting_with("bayes-fem")
def test_a_study_finds_what_the_page_says(demos, arguments):
    if not IS_FULL_SIZE:
        problem = Path(arguments[1])
        problem.write_text(re.sub(r"(?m)^(cells|file) = .*", "cells = [2, 2]", problem.read_text()))
        arguments = arguments + LESS_WORK[arguments[0]].split()
    assert main(arguments) == 0
    name = arguments[arguments.index("--out") + 1]
    summary = json.loads(Path(name, "summary.json").read_text())
    if not IS_FULL_SIZE:
        return
    if name == "square":
        answers = f"{summary['well_posed']['text']} {summary['verdict']['text']}"
        assert_agrees(answers, " ".join(re.findall(r"(?m)^>(.*)", PAGE)))
        assert list(summary["growing"]) == ["(7) η = 1"]
    elif name == "l-shape":
        orders = "{l2:.2f} and {h1:.2f}".format(**summary["orders"])
        assert_agrees(orders, re.search("on the L-shape they are (.*):", PAGE)[1])
    else:
        exponents = "{fitted:.3f}, and the predicted one {predicted:.3f}".format(
            **summary["exponent"]
        )
        assert_agrees(exponents, re.search(r"The fitted exponent is (.*\d)\.", PAGE)[1])


@starting_with("python")
def test_a_script_prints_what_the_page_says(demos, arguments, monkeypatch, capsys):
    monkeypatch.syspath_prepend(demos)
    monkeypatch.setattr(sys, "argv", arguments)
    found = []

    def first_case_for_all(work, cases):
        if not found:
            found.append(work(cases[0]))
        return found * len(cases)

    if not IS_FULL_SIZE:
        common = importlib.import_module("common")
        monkeypatch.setattr(common, "shared_out", first_case_for_all)
        monkeypatch.setattr(
            common, "box_mesh", lambda cells, comm: box_mesh(np.minimum(cells, 256), comm=comm)
        )
    runpy.run_path(arguments[0], run_name="__main__")
    heading, _, *rows = re.findall(r"(?m)^\|.*", capsys.readouterr().out)
    is_whole = IS_FULL_SIZE or not found

    if "Predicted" in heading:
        allowed = float(re.search(r"Every point is within ([\d.]+) of its curve", PAGE)[1])
        for row in rows if is_whole else rows[:1]:
            predicted, fitted, _ = map(float, NUMBER.findall(row)[-3:])
            assert row.startswith(CORNERS) or abs(fitted - predicted) <= allowed, row
        return
    _, *published = PAGE.split(heading + "\n")[1].split("\n\n")[0].splitlines()
    if is_whole:
        for row, stated in zip(rows, published, strict=True):
            assert_agrees(row, stated)
    else:
        assert_agrees(*(" ".join(table[0].split("|")[:4]) for table in (rows, published)))
