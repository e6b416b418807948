"""Problem files: what they mean, and the one line that a faulty one gets."""

import re
from pathlib import Path

import pytest
from mpi4py import MPI

from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.errors import InputError

SMALLEST = {"mesh": "cells = [4]", "noise": "n = 1e4", "data": 'truth = "x"'}


def read(folder, **changes):
    tables = {name: keys for name, keys in (SMALLEST | changes).items() if keys is not None}
    path = folder / "p.toml"
    path.write_text("".join(f"[{name}]\n{keys}\n" for name, keys in tables.items()))
    return read_problem_file(path, MPI.COMM_SELF).problem


def test_defaults(tmp_path):
    problem = read(tmp_path, output="compute = []\nsamples = 0")
    assert problem.forward is None
    assert (problem.prior.alpha, problem.prior.tau, problem.mesh.degree) == (2, 1, 1)


def test_sd_is_another_way_to_give_n(tmp_path):
    assert read(tmp_path, noise="sd = 0.01").noise.precision == pytest.approx(1e4)


@pytest.mark.parametrize(
    ("keys", "white"),
    [("", True), ('power = 0\nr = "0"', True), ("r = 1", False), ("power = 0.25", False)],
)
def test_noise_is_white_without_power_and_r(tmp_path, keys, white):
    assert read(tmp_path, noise=f"n = 1\n{keys}").noise.is_white == white


def test_the_record_of_a_problem_is_that_problem(tmp_path):
    problem = read(tmp_path, forward='q = "1 + x"', output="points = [0.5]")
    assert ProblemSpec.model_validate(problem.record()).model_dump() == problem.model_dump()


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"prior": "tua = 2"}, "prior.tua: unknown key; did you mean tau?"),
        ({"mesh": None, "mseh": "cells = [4]"}, "mseh: unknown key; did you mean mesh?"),
        ({"prior": "q = 1"}, "prior.q: unknown key here; q belongs in [forward]"),
        ({"prior": "zzz = 1"}, "prior.zzz: unknown key; the keys here are alpha, tau"),
        ({"data": 'sensors = "a"\ncolumns = {vlue = "h"}'}, "data.columns.vlue: unknown key; did"),
        ({"mesh": None}, "mesh: give cells, file or outline; only sensors can do without"),
        ({"mesh": 'cells = [4]\nfile = "a.msh"'}, "mesh: give one of cells, file and outline"),
        ({"mesh": 'file = "a.msh"\nextent = [0, 1]'}, "mesh: extent goes with cells"),
        ({"mesh": "cells = [4, 2.5]"}, "mesh.cells, entry 2: should be a valid integer, not 2.5"),
        ({"mesh": "cells = [4]\ndegree = 4"}, "mesh.degree: should be less than or equal to 3"),
        ({"prior": "tau = 0"}, 'prior.tau: should be greater than 0 and finite, or "fit", not 0'),
        ({"prior": "tau = true"}, "prior.tau: should be greater than 0"),
        ({"noise": "n = nan"}, "noise.n: should be greater than 0 and finite"),
        ({"noise": "n = inf"}, "noise.n: should be greater than 0 and finite"),
        ({"noise": "sd = 1e-200"}, "noise.sd: should be between 1e-150 and 1e150"),
        ({"noise": "n = 1\nsd = 1"}, "noise: give n or sd, not both"),
        ({"noise": None}, "noise.n is missing"),
        ({"noise": "n = 1\npower = 1", "data": 'sensors = "a"'}, "noise: power and r colour"),
        ({"forward": "q = nan"}, "forward.q: expression 'nan'"),
        ({"forward": "q = [1]"}, "forward.q: should be a number or an expression"),
        ({"forward": 'q = "9**9**9"'}, "forward.q: expression '9**9**9'"),
        ({"data": "truth = \"__import__('os')\""}, "data.truth: expression"),
        ({"data": "truth = 1\nexpression = 1"}, "data: give one of expression, field, sensors"),
        ({"output": 'points = [[0.1], ["a"]]'}, "output.points, entry 2: should be a valid number"),
        ({"data": None}, "data: this table is missing"),
        ({"prior": "tau = = 1"}, "not a TOML file in UTF-8: Invalid value (at line 8"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, changes, line):
    with pytest.raises(InputError, match=re.escape(f"p.toml: {line}")) as caught:
        read(tmp_path, **changes)
    assert "\n" not in str(caught.value)


def test_a_file_saved_on_windows_means_the_same(tmp_path):
    expected, path = read(tmp_path), tmp_path / "p.toml"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_problem_file(path, MPI.COMM_SELF).problem == expected


@pytest.mark.parallel
def test_a_missing_file_is_refused_on_every_rank():
    with pytest.raises(InputError, match=r"absent\.toml: No such file"):
        read_problem_file(Path("absent.toml"), MPI.COMM_WORLD)
