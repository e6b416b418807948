"""The command line: its answers, its refusals, and how its jobs end."""

import csv
import itertools
import json
import signal
import time

import numpy as np
import pytest
from problem_files import SOLVE, WELLS, WORLD, solved, summary_in, write, write_problem
from scipy.stats import norm

from bayes_fem.app.cli import main
from bayes_fem.io.results import load_results

pytestmark = pytest.mark.usefixtures("folder")


def test_init_writes_a_file_that_runs_and_never_overwrites(folder, capsys):
    assert main(["init", "p"]) == 0
    assert main(SOLVE) == 0
    summary = summary_in(folder)
    assert summary["mean_l2_error"] < 0.3 * summary["truth_l2_norm"]
    assert {"fields.pvtu", "points.csv", "posterior.png"} <= set(summary["files"])
    table = np.genfromtxt(folder / "out" / "points.csv", delimiter=",", names=True)
    assert table["mean"].tolist() == summary["points"]["mean"]
    assert table["std"].tolist() == summary["points"]["std"]
    fields = ["mean", "state", "truth", "error", "data", "std", "lower", "upper"]
    assert list(load_results("out").fields) == fields

    write(folder / "p.toml", "# mine")
    assert main(["init", "p.toml"]) == 2
    assert "p.toml: File exists" in capsys.readouterr().err
    assert (folder / "p.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("forward", "noise"),
    [
        (None, ""),
        ("q = 3", ""),
        ("power = 0.75\nq = 3", "power = 0.25\nr = 2"),
        ("q = 3\nouter_power = 0.5", "r = 2"),
    ],
)
def test_keys_mean_the_model_on_one_eigenfunction(folder, forward, noise):
    summary = solved(
        folder,
        mesh="cells = [64]\ndegree = 2",
        forward=forward,
        prior="alpha = 1.5\ntau = 0.5",
        noise=f"n = 1e3\n{noise}",
        data='expression = "sin(pi*x)"',
        output="points = [0.5]\ncompute = []\nplots = false",
    )
    mu, keys = np.pi**2, summary["problem"]
    A = 1
    if forward:
        A = (mu ** keys["forward"]["power"] + 3) ** keys["forward"]["outer_power"]
    noise_variance = (mu ** keys["noise"]["power"] + keys["noise"]["r"]) ** -2 / 1e3
    signal_variance = 0.25 * mu**-1.5 / A**2
    state = signal_variance / (signal_variance + noise_variance)
    assert summary["points"]["state_mean"] == pytest.approx([state], rel=1e-4)
    assert summary["points"]["mean"] == pytest.approx([A * state], rel=1e-4)
    assert summary["lambda"] == pytest.approx(4e-3)


def test_wolfcamp_wells_give_the_reference_values(folder, shared_data):
    reference = json.loads((shared_data / "reference" / "wolfcamp.json").read_text())
    wells = shared_data / "data" / "wolfcamp" / "wells.csv"
    summary = solved(
        folder,
        mesh=f"cells = [75, 60]\ndegree = 2\nextent = {reference['extent']}",
        forward="power = 1",
        prior=f"tau = {reference['tau']}",
        noise=f"sd = {reference['noise_sd']}",
        data=f'sensors = "{wells}"\ncolumns = {{value = "anomaly"}}',
        output=f"points = {reference['points']}\ncompute = ['point_std', 'evidence']",
    )
    for name, rtol in {"mean": 1e-3, "state_mean": 1e-3, "std": 1e-2}.items():
        assert summary["points"][name] == pytest.approx(reference["values"][name], rel=rtol)
    assert summary["log_evidence"] == pytest.approx(reference["values"]["log_evidence"], abs=0.01)


def test_the_uncertainty_is_that_of_the_sine_series(folder):
    summary = solved(
        folder,
        mesh="cells = [40]\ndegree = 3",
        forward="q = 3",
        data='truth = "sin(pi*x)"',
        output="""points = [0.3]
            compute = ["std", "state_std", "trace", "spc", "evidence"]
            level = 0.8
            threshold = 0.8
            samples = 2
            functionals.left = {weight = "x < 0.5"}
            functionals."=1+1" = {of = "state"}""",
    )
    k = np.pi * np.arange(1, 2000)
    A = k**2 + 3
    variances = 1 / (1e6 / A**2 + k**4)

    def std_of(coefficients):
        return pytest.approx(np.sqrt(2 * variances @ coefficients**2), rel=1e-3)

    points, left, spc = summary["points"], summary["functionals"]["left"], summary["spc"]
    assert points["std"] == [std_of(np.sin(0.3 * k))]
    assert points["state_std"] == [std_of(np.sin(0.3 * k) / A)]
    assert left["std"] == std_of((1 - np.cos(k / 2)) / k)
    assert summary["functionals"]["=1+1"]["std"] == std_of((1 - np.cos(k)) / k / A)
    assert (left["lower"], left["upper"]) == pytest.approx(
        norm(left["mean"], left["std"]).interval(0.8)
    )
    assert points["exceedance"] == pytest.approx(norm(points["mean"], points["std"]).sf(0.8))
    assert summary["trace"] == pytest.approx(variances.sum(), rel=1e-3)
    assert (summary["trace_error"], summary["accuracy"]["trace"]) == (0, "exact")
    assert spc["bias_squared"] == pytest.approx((variances[0] * np.pi**4) ** 2 / 2, rel=1e-3)
    assert spc["noise_variance"] == pytest.approx(1e6 * variances**2 @ A**-2, rel=0.02)
    assert spc["spread"] == pytest.approx(variances.sum(), rel=0.02)
    assert "log_normaliser_error" in summary
    assert "log_evidence" not in summary

    fields = {name: field.x.array for name, field in load_results("out").fields.items()}
    assert fields["upper"] == pytest.approx(fields["mean"] + norm.ppf(0.9) * fields["std"])
    assert {"exceedance", "state_std", "state_lower"} <= set(fields)
    with (folder / "out" / "functionals.csv").open() as table:
        assert [row["name"] for row in csv.DictReader(table)] == ["left", "'=1+1"]


def test_an_estimated_field_comes_with_its_error(folder):
    output = "rtol = {std = 0.2}\nplots = false"
    summary = solved(folder, forward='power = 0.75\nq = "9*x"', output=output)
    fields = load_results("out").fields
    assert summary["accuracy"]["std"] == "estimated"
    assert 0 < summary["std_relative_error"] <= 0.2
    assert fields["std_error"].x.array.max() > 0
    assert (fields["std_error"].x.array <= 0.2 * fields["std"].x.array).all()


@pytest.mark.parametrize("has_exact_field", [True, False])
def test_the_sd_at_a_point_does_not_depend_on_what_else_is_asked(folder, has_exact_field):
    # Only the block solvers give a selected inverse.
    solver = "" if has_exact_field else 'name = "low-rank"'
    write(folder / "wells.csv", "x,y,value\n0.21,0.3,0.01\n0.5,0.8,0.03\n0.7,0.4,0.02\n")
    model = {"forward": "q = 3", "noise": "sd = 1e-4", "data": WELLS, "solver": solver}
    output = "rtol = {std = 0.2}\nplots = false\n"
    many, one = (
        solved(
            folder, **model, output=f"{output}compute = {what}\npoints = {[[0.21, 0.3]] * count}"
        )
        for what, count in ((["std", "state_std"], 501), (["point_std"], 1))
    )
    for name in ("std", "state_std"):
        assert many["accuracy"][f"points.{name}"] == "exact"
        assert many["points"][name] == pytest.approx(one["points"][name] * 501, rel=1e-5)


@pytest.mark.parametrize(
    "name", ["block-factors", "block-multigrid", "low-rank", "rational", "general"]
)
def test_each_solver_can_be_forced_and_gives_the_same_results(folder, capsys, name):
    write(folder / "wells.csv", "x,y,value\n0.21,0.3,0.01\n0.5,0.8,0.03\n0.7,0.4,0.02\n")
    output = "points = [[0.4, 0.5]]\ncompute = ['point_std', 'evidence']\nplots = false"
    # On a small mesh, multigrid would solve exactly on the finest level.
    model = {"mesh": "cells = [80, 80]", "noise": "sd = 1e-2", "data": WELLS, "output": output}
    planned, forced = solved(folder, **model), solved(folder, **model, solver=f'name = "{name}"')
    assert forced["solver"] == forced["problem"]["solver"]["name"] == name
    assert f"Solver: {name}\n" in capsys.readouterr().out
    for key in ("mean", "std"):
        assert forced["points"][key] == pytest.approx(planned["points"][key], rel=1e-5)
    assert forced["misfit"]["ratio"] == pytest.approx(planned["misfit"]["ratio"], rel=1e-4)


def test_a_small_memory_budget_rules_out_factors(folder):
    model = {"mesh": "cells = [40, 40]", "output": "rtol = {std = 0.2}\nplots = false"}
    roomy, tight = solved(folder, **model), solved(folder, **model, solver="memory = 1e-4")
    assert (roomy["accuracy"]["std"], tight["accuracy"]["std"]) == ("exact", "estimated")
    assert tight["solver"] == "block-multigrid"
    assert tight["mean_l2_norm"] == pytest.approx(roomy["mean_l2_norm"], rel=1e-5)


@pytest.mark.parametrize("hyperprior", [None, ""])
def test_a_forced_solver_also_serves_fitted_values(folder, hyperprior):
    write(folder / "wells.csv", "x,y,value\n0.21,0.3,0.01\n0.5,0.8,0.03\n0.7,0.4,0.02\n")
    model = {"prior": 'tau = "fit"', "noise": "sd = 1e-3", "data": WELLS, "hyperprior": hyperprior}
    assert solved(folder, **model, solver='name = "low-rank"')["solver"] == "low-rank"


def test_samples_are_the_same_when_drawn_in_parts(folder, monkeypatch):
    def samples():
        solved(folder, output="compute = []\nsamples = 7\nplots = false")
        return np.array([sample.x.array for sample in load_results("out").samples])

    whole = samples()
    monkeypatch.setattr("bayes_fem.app.solving.solved._SAMPLE_BYTES_PER_RANK", 3 * 8 * 13**2)
    assert samples() == pytest.approx(whole, abs=1e-5)
    assert np.linalg.matrix_rank(whole) == 7


@pytest.mark.parallel
def test_functionals_by_tag_add_up_on_a_mesh_from_an_outline(folder):
    write(folder / "site.csv", "X;Y\n0;0\n1,0;0\n0,5;1,5\n0;0\n")
    summary = solved(
        folder,
        mesh='outline = "site.csv"\nsize = 0.25\npadding = 0.5',
        output="""compute = []
            plots = false
            [output.functionals]
            inside = {tag = "domain"}
            around = {tag = 2, weight = 2}
            both = {tag = ["padding", 1]}
            all = {}""",
    )
    inside, around, both, whole = (each["mean"] for each in summary["functionals"].values())
    assert min(abs(inside), abs(around)) > 0.01
    assert [inside + around / 2, both] == pytest.approx([whole, whole])


def test_a_column_of_errors_a_gap_and_a_file_of_points(folder, capsys):
    write(folder / "wells.csv", "x,y,value\n0.2,0.3,0.01\n0.6,0.5,0.02\n")
    plain = solved(folder, noise="sd = 0.001", data=WELLS)
    write(folder / "wells.csv", "x,y,value,sd\n0.2,0.3,0.01,0.001\n0.4,0.4,,1\n0.6,0.5,0.02,1e-3\n")
    write(folder / "at.csv", "x,y\n0.5,0.5\n0.3,0.8\n")
    summary = solved(folder, noise=None, data=WELLS, output='points = "at.csv"\nplots = false')
    assert summary["points"]["mean"] == pytest.approx(plain["points"]["mean"], rel=1e-5)
    (caveat,) = (line for line in summary["warnings"] if "wells.csv" in line)
    assert "line 3" in caveat
    assert caveat in capsys.readouterr().err


def test_a_field_from_a_file_equals_its_formula(folder):
    grid = np.linspace(0, 1, 13)
    rows = "".join(f"{x},{y},{x * (1 - x) * y}\n" for x in grid for y in grid)
    write(folder / "y.csv", "x,y,value\n2,2,NA\n" + rows)
    from_file = solved(folder, data='field = "y.csv"')
    assert "y.csv: skipped 1 row(s) with a missing value: line 2" in from_file["warnings"]
    from_formula = solved(folder, data='expression = "x*(1 - x)*y"')
    assert from_file["points"]["mean"] == pytest.approx(from_formula["points"]["mean"], rel=1e-5)


def test_the_answer_is_the_same_on_1_2_and_3_ranks(folder, start_python):
    serial = solved(folder, solver="rtol = 1e-10")
    for ranks in (2, 3):
        job = start_python(ranks, "-m", "bayes_fem", *SOLVE)
        output, errors = job.communicate()
        assert job.returncode == 0, errors
        assert output.count("Results are in") == 1
        summary = summary_in(folder)
        assert summary["ranks"] == ranks
        assert summary["points"]["mean"] == pytest.approx(serial["points"]["mean"], rel=1e-7)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"prior": "tua = 1"}, "did you mean tau?"),
        ({"mesh": "cells = [100000, 100000]"}, "the limit is"),
        ({"mesh": 'file = "absent.msh"'}, "absent.msh"),
        ({"mesh": "cells = [1, 1]"}, "interior"),
        ({"forward": 'q = "x - 0.1"'}, "negative"),
        ({"forward": 'q = "z"'}, "forward.q: there is no z on a 2D mesh"),
        ({"prior": "alpha = 1"}, "prior"),
        ({"data": 'expression = "sqrt(x - 0.1)"'}, "data.expression"),
        ({"data": WELLS}, "wells.csv, line 3"),
        ({"data": WELLS, "noise": None}, "give noise.sd"),
        ({"output": "points = [[0.5, 0.5], [2, 0]]"}, "entry 2"),
        ({"output": "points = [0.5, 0.5]"}, "entry 1 should be a list of 2"),
    ],
)
def test_bad_input_gets_one_line_and_no_results(folder, capfd, changes, words):
    write(folder / "wells.csv", "x,y,value\n0.5,0.5,1\n1.01,0.5,1\n")
    write_problem(folder, **changes)
    assert main(SOLVE) == 2
    (line,) = WORLD.allreduce(capfd.readouterr().err.splitlines())
    assert line.startswith("bayes-fem: error: p.toml: ")
    assert words in line
    assert sorted(path.name for path in folder.iterdir()) == ["p.toml", "wells.csv"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"output": 'compute = ["sd"]'}, "output.compute, entry 1: should be 'std', "),
        ({"output": 'compute = ["loo"]'}, "needs data.sensors"),
        ({"output": 'compute = ["spc"]', "data": "expression = 1"}, "needs data.truth"),
        ({"output": "compute = []\nthreshold = 1"}, "threshold needs"),
        ({"output": "level = 95"}, "output.level: should be less than"),
        ({"output": "samples = 10001"}, "output.samples"),
        ({"output": "samples = 10000", "mesh": "cells = [100000]"}, "this mesh allows 9,999"),
        ({"output": "functionals.a = {wieght = 1}"}, "did you mean weight?"),
        ({"output": "functionals.a = {tag = 9}"}, "functionals.a: the mesh has no groups"),
        ({"output": 'functionals.a = {weight = "log(x - 0.5)"}'}, "a: the weight is nan at"),
        ({"output": "functionals.a = {weight = 1e300}"}, "the weight is past the limit"),
        ({"output": 'functionals."a\\nb" = {}'}, "printable"),
        ({"mesh": 'outline = "site.csv"'}, "outline needs size"),
        ({"mesh": 'outline = "site.csv"\nsize = 1'}, "site.csv, line 4: a vertex is missing"),
    ],
)
def test_bad_requests_are_refused_by_key(folder, capsys, changes, words):
    write(folder / "site.csv", "x,y\n0,0\n1,0\nNA,NA\n1,1\n")
    write_problem(folder, **changes)
    assert main(SOLVE) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parallel
def test_an_unconverged_solve_is_a_failed_computation(folder, capfd):
    write_problem(folder, solver='method = "iterative"\npetsc = {ksp_max_it = 1}')
    assert main(SOLVE) == 1
    (line,) = WORLD.allreduce(capfd.readouterr().err.splitlines())
    assert "converge" in line
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(SOLVE[:2], "required: --out"), ((*SOLVE[:3], "p.toml/out"), "p.toml is not a folder")],
)
def test_bad_arguments_get_one_line_under_mpirun(folder, start_python, arguments, words):
    write_problem(folder)
    job = start_python(2, "-m", "bayes_fem", *arguments)
    (line,) = "".join(job.communicate()).splitlines()
    assert job.returncode == 2
    assert words in line


def solve_with_fault(start_python, ranks, fault):
    """Run `solve`, with the statement `fault` in place of the plot on the last rank."""
    script = f"""
import os, signal, sys
from bayes_fem.app import cli
from bayes_fem.app.outputs import pictures
def plot(*arguments, **options):
    if cli.MPI.COMM_WORLD.rank == {ranks - 1}:
        {fault}
    cli.MPI.COMM_WORLD.barrier()
pictures.plot_fields = plot
sys.exit(cli.main())
"""
    job = start_python(ranks, "-c", script, *SOLVE)
    return job.communicate()[1], job.returncode


@pytest.mark.parametrize("fault", ["1 / 0", "os.kill(os.getpid(), signal.SIGINT)"])
def test_a_fault_on_one_rank_ends_the_job_and_keeps_earlier_results(folder, start_python, fault):
    earlier = solved(folder)
    write_problem(folder, output="plots = true")
    errors, status = solve_with_fault(start_python, 2, fault)
    assert status not in (0, 2)
    assert "PETSC ERROR" not in errors
    assert ("ZeroDivisionError" in errors) == (fault == "1 / 0")
    assert load_results("out").summary == earlier
    solved(folder)
    assert not list(folder.rglob(".*"))


def test_a_job_killed_while_compiling_does_not_break_the_next(folder, start_python):
    write_problem(folder, mesh="cells = [8]", data="expression = 1", output="plots = false")
    command, cache = (1, "-m", "bayes_fem", *SOLVE), folder / "cache"
    with start_python(*command, XDG_CACHE_HOME=str(cache)) as job:
        while job.poll() is None and not any(cache.rglob("*.c")):
            time.sleep(0.005)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    job = start_python(*command, XDG_CACHE_HOME=str(cache))
    errors = job.communicate()[1]
    assert job.returncode == 0, errors


def test_progress_goes_to_stderr(folder, capsys):
    write_problem(folder)
    assert main([*SOLVE, "--verbose"]) == 0
    assert "s] solving by block-factors" in capsys.readouterr().err


def test_progress_has_no_details_and_no_repeats_unless_asked(folder, capsys, monkeypatch):
    monkeypatch.setattr("bayes_fem.app.reporting.console._QUIET_DOFS", 0)
    keys = {"mesh": "cells = [8]\ntolerance = 0.2", "prior": 'tau = "fit"', "hyperprior": ""}
    write_problem(folder, **keys, data='truth = "sin(pi*x)"', output="plots = false")
    assert main(SOLVE) == 0
    lines = [x.partition(" s] ")[2] for x in capsys.readouterr().err.splitlines() if " s] " in x]
    assert "writing the results" in lines
    assert not any("cost" in line or "MeshError" in line for line in lines)
    assert all(line != following for line, following in itertools.pairwise(lines))
