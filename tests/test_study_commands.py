"""The commands rates, refine and contraction."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from problem_files import summary_in, write, write_problem

from bayes_fem.app.cli import main
from bayes_fem.app.reporting import tables

MESHES = Path(__file__).parents[1] / "meshes"
LINE = {"mesh": "cells = [64]", "data": 'truth = "x*(1 - x)"', "output": "plots = false"}
REFINE = ["refine", "p.toml", "--out", "out"]
CONTRACTION = ["contraction", "p.toml", "--out", "out", "--gamma"]


@pytest.fixture
def here(shared_tmp_path, monkeypatch):
    monkeypatch.chdir(shared_tmp_path)
    return shared_tmp_path


def rates(here, capsys, gamma, **changes):
    write_problem(here, **changes)
    assert main(["rates", "p.toml", "--gamma", gamma, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_is_drawn(path):
    assert (np.ptp(imread(path)[..., :3], axis=-1) > 0.1).mean() > 0.002


def test_rates_of_example_2(here, capsys):
    report = rates(here, capsys, "2", noise='n = 1e13\npower = 0.25\nr = "1 + x"', data=None)
    assert [report[key] for key in ("s0", "ell", "beta", "delta")] == [0.5, 0.5, 0.25, 1.75]
    assert report["general"]["exponent"] == pytest.approx(4 / 13)
    assert report["general"]["at_n"] == pytest.approx(
        {"tau": 1e-3, "lambda": 1e-7, "epsilon": 1e-4}
    )
    assert list(report["diagonal"]) == ["outside"]
    assert main(["rates", "p.toml", "--gamma", "2"]) == 0
    assert "ε_n = n^-0.3077" in capsys.readouterr().out


def test_rates_give_no_number_outside_a_theorem(here, capsys):
    rough = rates(here, capsys, "0.5", forward="q = 1", noise=None)
    assert list(rough["general"]) == ["outside"]
    assert rough["diagonal"]["exponent"] == pytest.approx(1 / 8)
    direct = rates(here, capsys, "2", forward=None)
    assert "not above 2·s0" in direct["general"]["outside"]
    assert direct["assumptions"][1]["holds"] is False
    assert "sensors" in rates(here, capsys, "2", data='sensors = "a.csv"')["general"]["outside"]


def test_rates_say_what_they_assume_of_rough_fields(here, capsys):
    rough = {"forward": 'q = "1000*(x > 0.3)"', "noise": 'power = 0.25\nr = "50*(y > 0.3)"'}
    report = rates(here, capsys, "2", **rough)
    assert [each["status"] for each in report["assumptions"]] == ["holds"] * 2 + ["assumed"] * 5
    assert report["assumptions"][2]["assumed"] == ["r is smooth", "q is smooth"]
    assert main(["rates", "p.toml", "--gamma", "2"]) == 0
    text = capsys.readouterr().out
    assert "(3) assumed" in text
    assert all(sentence in text for sentence in report["assumed"])
    constant = rates(here, capsys, "2", forward="q = 1000")
    assert {each["status"] for each in constant["assumptions"]} == {"holds"}
    assert len(constant["assumed"]) == 1


def verdict_for(here, mesh, *options):
    write_problem(here, **LINE | {"mesh": mesh, "noise": "n = 1e8", "prior": "tau = 5"})
    assert main([*REFINE, "--skip-constants", *options]) == 0
    return summary_in(here)["verdict"]


def test_the_advice_is_the_same_from_any_mesh_and_following_it_suffices(here):
    write(here / "l.csv", "x,y\n0,0\n1,0\n1,0.5\n0.5,0.5\n0.5,1\n0,1\n")
    coarse, fine = (verdict_for(here, f'outline = "l.csv"\nsize = {size}') for size in (0.2, 0.04))
    assert (coarse["status"], fine["status"]) == ("fails", "fails")
    assert coarse["sufficient_h"] == pytest.approx(fine["sufficient_h"], 0.2)

    advice = re.search(r"mesh\.(cells = \[\d+\])", verdict_for(here, "cells = [5]")["text"])
    assert verdict_for(here, advice[1])["fine_enough"]
    assert summary_in(here)["mesh_error"]["point_std"] > 0.025


def test_the_advice_takes_more_levels_than_the_tables_if_they_are_quick(here):
    assert verdict_for(here, "cells = [6, 6]", "--finer", "1", "--coarser", "0")["found_limit"]
    assert len(summary_in(here)["refinement"]) == 2


def test_refine_says_what_to_run_if_it_may_not_refine_further(here):
    verdict = verdict_for(here, "cells = [5, 5, 5]", "--finer", "1", "--coarser", "0")
    assert (verdict["status"], verdict["sufficient_h"]) == ("fails", None)
    assert "undecided" in verdict["text"]
    assert verdict["text"].endswith("--finer 2.")


def test_refine_reports_orders_constants_and_a_verdict(here, capsys):
    write_problem(here, **LINE | {"output": "plots = true"})
    assert main(REFINE) == 0
    summary = summary_in(here)
    assert (summary["orders"]["l2"], summary["orders"]["h1"]) == pytest.approx((2, 1), abs=0.05)
    assert summary["verdict"]["h"] == pytest.approx(1 / 64)
    printed = capsys.readouterr()
    answers = [" ".join(each.split()) for each in printed.out.split("\n\n")[:2]]
    assert answers == [summary["well_posed"]["text"], summary["verdict"]["text"]]
    assert answers[0].startswith("Is the problem well posed? Yes.")
    assert answers[1].startswith("Is the mesh fine enough? Yes.")
    assert {row["status"] for row in summary["checks"]} == {"holds"}
    assert all(row["share_of_bound"] <= 1 + 1e-9 for row in summary["inverse_growth"])
    assert printed.err.count("the mean moved by") == len(summary["refinement"]) - 1
    assert all(row["coercivity/lambda"] >= 1 - 1e-6 for row in summary["constants"])
    assert all(row["error"] <= row["bound"] for row in summary["galerkin"])
    assert summary["growing"] == {}
    table = np.genfromtxt(here / "out" / "refinement.csv", delimiter=",", names=True)
    assert table["dofs"].tolist() == [9, 17, 33, 65, 129, 257, 513]
    assert_is_drawn(here / "out" / "refinement.png")
    assert_is_drawn(here / "out" / "well_posedness.png")


def test_refine_with_sensors_on_a_mesh_from_a_file(here):
    write(here / "wells.csv", "x,value\n0.2,0.01\n0.55,0.03\n0.8,0.01\n")
    mesh = f'file = "{MESHES / "interval.msh"}"'
    write_problem(here, **LINE | {"mesh": mesh, "data": 'sensors = "wells.csv"'})
    assert main(REFINE) == 0
    assert summary_in(here)["orders"]["l2"] == pytest.approx(2, abs=0.05)
    assert "inverse_growth" not in summary_in(here)


def test_refine_against_an_exact_mean(here):
    write_problem(here, **LINE | {"forward": None, "data": 'expression = "sin(pi*x)"'})
    exact = ["--exact", "sin(pi*x)/(1 + pi**4/1e6)", "--coarser", "1", "--finer", "0"]
    assert main([*REFINE, *exact, "--skip-constants"]) == 0
    assert [row["dofs"] for row in summary_in(here)["refinement"]] == [33, 65]
    assert summary_in(here)["orders"]["l2"] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("gamma", "options", "exponent"),
    [("2", [], 4 / 13), ("2", ["--spectral"], 4 / 13), ("1.25", ["--truth"], 1 / 4)],
)
def test_contraction_fits_the_exponent(here, gamma, options, exponent):
    write_problem(here, **LINE | {"noise": None, "output": f"plots = {str(not options).lower()}"})
    assert main([*CONTRACTION, gamma, *options]) == 0
    summary = summary_in(here)
    assert summary["exponent"]["predicted"] == pytest.approx(exponent)
    assert summary["exponent"]["fitted"] == pytest.approx(exponent, abs=0.02)
    assert len(summary["contraction"]) == 8
    if not options:
        assert_is_drawn(here / "out" / "contraction.png")


@pytest.mark.parametrize(
    ("command", "steps"),
    [([*REFINE, "--finer", "1", "--coarser", "1"], 4), ([*CONTRACTION, "2"], 8)],
)
def test_an_interrupted_study_resumes_unless_the_problem_changed(here, monkeypatch, command, steps):
    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr(tables, "save", full_disk)
            assert main(command) == 1

    def full_disk(*_):
        raise OSError("No space left on device")

    def finished():
        assert main(command) == 0
        assert not list(here.rglob(".*progress*"))
        summary = summary_in(here)
        del summary["seconds"]
        return summary.pop("resumed_steps"), summary

    write_problem(here, **LINE | {"mesh": "cells = [32]"})
    interrupted()
    (resumed, first), (none, second) = finished(), finished()
    assert (resumed, none) == (steps, 0)
    assert first == second
    interrupted()
    write_problem(here, **LINE | {"mesh": "cells = [32]", "forward": "q = 2"})
    assert finished()[0] == 0


def test_studies_give_the_same_on_two_ranks(here, start_python):
    write_problem(here, **LINE | {"mesh": "cells = [10, 10]"})
    refine = [*REFINE, "--coarser", "1", "--finer", "1", "--skip-constants"]
    for command, key in ((refine, "orders"), ([*CONTRACTION, "1.5", "--levels", "3"], "exponent")):
        assert main(command) == 0
        serial = summary_in(here)
        job = start_python(2, "-m", "bayes_fem", *command, cwd=here)
        errors = job.communicate()[1]
        assert job.returncode == 0, errors
        assert summary_in(here)[key] == pytest.approx(serial[key], abs=1e-4)


@pytest.mark.parametrize(
    ("command", "changes", "cause"),
    [
        ([*CONTRACTION, "0.5"], {}, "need γ ≥ 1"),
        ([*CONTRACTION, "nan"], {}, "finite number"),
        ([*CONTRACTION, "2"], {"forward": None}, "not above 2·s0"),
        ([*CONTRACTION, "2", "--levels", "2"], {}, "--levels"),
        ([*CONTRACTION, "2", "--truth"], {"data": None}, "no data.truth"),
        ([*CONTRACTION, "2", "--spectral"], {"mesh": f'file = "{MESHES / "disc.msh"}"'}, "fills"),
        ([*REFINE, "--coarser", "5"], {}, "room for 2"),
        ([*REFINE, "--finer", "40"], {}, "limit"),
        ([*REFINE, "--finer", "0", "--coarser", "0"], {}, "two or more"),
        (REFINE, {"data": None}, "missing"),
    ],
)
def test_bad_input_gives_one_line(here, capsys, command, changes, cause):
    write_problem(here, **changes)
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (here / "out").exists()
