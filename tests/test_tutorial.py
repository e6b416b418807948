"""Every example of the tutorial, in order, and what its text says of them."""

import json
import re
import shlex
from pathlib import Path

from bayes_fem.cli import main

CHECKOUT = Path(__file__).parents[1]
# The readings were simulated from 10 exp(−r² / 0.04) around (0.9, 0.7).
TOTAL_SOURCE = 1.23


def test_the_tutorial_runs_as_it_is_written(folder, start_python):
    for name in ("demos", "meshes"):
        (folder / name).symlink_to(CHECKOUT / name)
    text, names = (CHECKOUT / "docs" / "tutorial.md").read_text(), {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "csv":
            assert (folder / "demos" / "concentrations.csv").read_text().startswith(block)
        elif language == "toml":
            (folder / block.split()[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        elif "mpirun -n 2" in block:
            job = start_python(2, "-m", "bayes_fem", *shlex.split(block.split("bayes-fem")[1]))
            errors = job.communicate()[1]
            assert job.returncode == 0, errors
        else:
            assert main(shlex.split(block.removeprefix("./run bayes-fem"))) == 0

    for path in re.findall(r"`(\w+/\w+\.\w+)`", text):
        assert (folder / path).exists()
    noise, spread = json.loads((folder / "map" / "summary.json").read_text())["warnings"]
    assert "cannot tell noise" in noise
    assert "too large" in spread
    at_source, elsewhere = names["results"].summary["points"]["exceedance"]
    assert at_source > 0.95 > 0.2 > elsewhere
    assert names["total"]["lower"] < TOTAL_SOURCE < names["total"]["upper"]
    assert len(json.loads((folder / "next" / "summary.json").read_text())["design"]["gains"]) == 3
