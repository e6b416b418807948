"""The shell commands of docs/verification.md.

At full size they take several minutes, so they get coarse meshes and one case of each table.
With BAYES_FEM_FULL_SIZE=1 they run as they are written.
"""

import importlib
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from bayes_fem.app.cli import main
from bayes_fem.io.meshes import box_mesh

CHECKOUT = Path(__file__).parents[1]
PAGE = (CHECKOUT / "docs" / "verification.md").read_text()
COMMANDS = [
    shlex.split(re.sub(r"^\./run (mpirun -n \d+ )?", "", block))
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
]
IS_FULL_SIZE = bool(os.environ.get("BAYES_FEM_FULL_SIZE"))
LESS_WORK = {"refine": "--finer 1 --coarser 0 --skip-constants", "contraction": "--levels 3"}

pytestmark = [
    pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning"),
    pytest.mark.timeout(1800 if IS_FULL_SIZE else 300),
]


def coarser_box(cells, comm):
    return box_mesh([min(count, 128) for count in cells], comm=comm)


def starting_with(program):
    chosen = [command[1:] for command in COMMANDS if command[0] == program]
    # test_study_commands.py runs this one in full, and checks its numbers.
    chosen = [each for each in chosen if "poster_reconstructions" not in each[0]]
    return pytest.mark.parametrize("arguments", chosen, ids=" ".join)


@pytest.fixture
def demos(folder):
    (folder / "meshes").symlink_to(CHECKOUT / "meshes")
    return Path(shutil.copytree(CHECKOUT / "demos/verification", folder / "demos/verification"))


def test_every_command_is_of_a_kind_that_is_run_here():
    assert {command[0] for command in COMMANDS} == {"bayes-fem", "python"}


@starting_with("bayes-fem")
def test_a_study_runs(demos, arguments):
    if not IS_FULL_SIZE:
        problem = Path(arguments[1])
        problem.write_text(re.sub(r"(?m)^(cells|file) = .*", "cells = [2, 2]", problem.read_text()))
        arguments = arguments + LESS_WORK[arguments[0]].split()
    assert main(arguments) == 0
    assert Path(arguments[arguments.index("--out") + 1], "summary.json").exists()


@starting_with("python")
def test_a_script_prints_its_table(demos, arguments, monkeypatch, capsys):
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
        monkeypatch.setattr(common, "box_mesh", coarser_box)
    runpy.run_path(arguments[0], run_name="__main__")
    heading, _, first_row, *_ = capsys.readouterr().out.splitlines()
    assert first_row.count(" | ") == heading.count(" | ") > 1
    assert "None" not in first_row
