"""The examples of the pages on problem files, input files, results and installing."""

import json
import re
import subprocess
import tomllib

import meshio
import numpy as np
import pytest
from conftest import CHECKOUT
from manual import blocks_of, run_command, run_page, text_of
from problem_files import SOLVE, WELLS, WORLD, solved, write_csv, write_problem

from bayes_fem.app.cli import main
from bayes_fem.io.expressions import Expression
from bayes_fem.io.mesh_files.gmsh_files import scratch_model
from bayes_fem.io.results import load_results
from bayes_fem.io.tables import read_points


def test_the_commands_for_problem_files(folder, start_python):
    first_steps, design = blocks_of("problem-file.md", "sh")
    for line in first_steps.splitlines():
        run_command(line, start_python)
    assert load_results("results").summary["ranks"] == 2
    write_csv(folder / "wells.csv", x=[0.2, 0.7], y=[0.3, 0.6], value=[0.01, 0.02])
    write_problem(folder, data=WELLS)
    (folder / "p.toml").replace("problem.toml")
    run_command(design, start_python)
    assert len(json.loads((folder / "next" / "summary.json").read_text())["design"]["gains"]) == 5


def test_the_tables_of_a_problem_file(folder):
    with scratch_model({"Mesh.MeshSizeMax": 0.25}) as gmsh:
        model = gmsh.model
        parts = [(2, model.occ.addRectangle(x, 0, 0, 0.5, 1)) for x in (0, 0.5, 1)]
        model.occ.fragment(parts[:1], parts[1:])
        model.occ.synchronize()
        for tag, name in enumerate(["sand", "heater", "clay"], 1):
            model.addPhysicalGroup(2, [tag], tag, name)
        for name, x in {"inlet": 0, "outlet": 1.5}.items():
            ((_, side),) = model.getEntitiesInBoundingBox(x - 0.1, -1, -1, x + 0.1, 2, 1, dim=1)
            model.addPhysicalGroup(1, [side], name=name)
        model.mesh.generate(2)
        gmsh.write("site.msh")
    blocks = (block.split("\n", 1) for block in blocks_of("problem-file.md", "toml"))
    tables = {title.strip("[]"): keys for title, keys in blocks}
    output = "points = [[0, 0.5]]\ncompute = []\nplots = false"
    summary = solved(folder, mesh='file = "site.msh"', output=output, **tables)
    assert summary["points"]["state_mean"] == pytest.approx([2.5])
    assert list(summary["functionals"]) == list(tomllib.loads(tables["output.functionals"]))


def test_the_error_message(folder, capsys):
    write_problem(folder, prior="tua = 1")
    assert main(SOLVE) == 2
    (message,) = blocks_of("problem-file.md", "")
    assert capsys.readouterr().err == message.replace("problem.toml", "p.toml")


def test_the_meshes(folder):
    names = run_page("meshes.md", folder)
    assert np.ptp(names["filled"].geometry.x[:, 0]) == pytest.approx(1200 + 2 * 500)
    assert np.ptp(names["around"].geometry.x[:, 0]) > 800 + 4 * 300


def test_the_input_files(folder):
    (table,) = blocks_of("input-files.md", "csv")
    (folder / "wells.csv").write_text(table)
    wells = read_points("wells.csv", WORLD, 2, values=True)
    assert (wells.values.tolist(), wells.sd.tolist()) == ([446.2], [0.5])
    line = re.search("never executed: (.*)", text_of("input-files.md"))[1]
    values = [Expression(text)([[0.3], [0.6]])[0] for text in re.findall("`(.*?)`", line)]
    assert values == pytest.approx([10 + 8 * np.sin(0.9), 1000])


def test_the_results_in_python(folder, capsys):
    solved(folder, output="compute = []\nsamples = 2\nplots = false")
    (folder / "out").rename("results")
    names = run_page("results.md", folder)
    assert capsys.readouterr().out.endswith("sample_0\nsample_1\n")
    saved = meshio.read(folder / "my-results" / "pieces" / "0.vtu").point_data["mean"]
    assert np.array_equal(saved, names["posterior"].mean.x.array)
    assert "posterior.png" in load_results("my-results").summary["files"]


def test_the_installing_commands_name_what_the_checkout_has():
    """They need the network or Docker, so they are not run."""
    commands = "".join(blocks_of("install.md", "sh"))
    (recipe,) = set(re.findall(r"-f (\S+)", commands))
    (name,) = re.findall(r"activate (\S+)", commands)
    assert (CHECKOUT / recipe).read_text().startswith(f"name: {name}\n")
    assert (
        "WORKDIR " + re.search(r'\$PWD:(\S+)"', commands)[1]
        in (CHECKOUT / "Dockerfile").read_text()
    )


def test_the_cluster_commands_name_what_the_image_has():
    """They need Docker, Apptainer and Slurm, so they are only parsed."""
    commands = "".join(blocks_of("clusters.md", "sh"))
    subprocess.run(["bash", "-n"], input=commands, text=True, check=True)
    (home,) = set(re.findall(r"(/\S+)/run ", commands))
    assert home in (CHECKOUT / "Dockerfile").read_text()


def test_the_commands_of_the_readme(folder, start_python):
    lines = "".join(blocks_of("../README.md", "sh")).splitlines()
    demo, tests, *others = (line.partition("#")[0].strip() for line in lines)
    assert (demo, tests) == ("./run demo", "./run test")
    subprocess.run([CHECKOUT / "run", "demo"], check=True, timeout=280)
    assert load_results("demo-results").summary["ranks"] == 2
    for line in others:
        run_command(line, start_python)
