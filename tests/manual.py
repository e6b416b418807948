"""Running the examples of a page of the manual as its reader would.

A page is named by its path from docs/. `test_docs.py` runs every example that no other test asks
for, which it learns from the literal arguments of their calls to `blocks_of` and `run_page`.
"""

import re
import runpy
import shlex
import textwrap
import tomllib
from pathlib import Path

from conftest import CHECKOUT

from bayes_fem.app.cli import main

# A TOML example that is only a part of a problem file gets those of these tables that it lacks.
OTHER_TABLES = {
    "prior": "range = 1\nsd = 0.3",
    "noise": "sd = 0.05",
    "data": 'sensors = "demos/concentrations.csv"',
    "output": "plots = false",
}


def text_of(page):
    return (CHECKOUT / "docs" / page).read_text()


def examples_of(page):
    """The language and the text of each fenced block."""
    found = re.findall(r"^ *```(\S*)\n(.*?)^ *```", text_of(page), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(block)) for language, block in found]


def blocks_of(page, language):
    return [block for found, block in examples_of(page) if found == language]


def run_command(line, start_python=None):
    """Run `bayes-fem` or `python`, and return the names that a script made in this process."""
    words = shlex.split(line.removeprefix("./run "), comments=True)
    ranks = int(words[2]) if words[0] == "mpirun" else 0
    program, *arguments = words[3:] if ranks else words
    launcher = {"bayes-fem": ["-m", "bayes_fem"], "python": []}[program]
    if ranks:
        job = start_python(ranks, *launcher, *arguments)
        output, errors = job.communicate()
        assert job.returncode == 0, errors
        print(output)
    elif program == "python":
        (script,) = arguments
        return runpy.run_path(script, run_name="__main__")
    else:
        assert main(arguments) == 0
    return {}


def run_examples(examples, folder, start_python=None):
    """Run examples in order in the current `folder`, and return the names that Python made.

    A TOML or CSV example whose first line is `# NAME` is saved under that name, for a later
    command. Any other TOML example is solved.
    """
    for name in ("demos", "meshes"):
        (folder / name).symlink_to(CHECKOUT / name)
    names = {}
    for language, block in examples:
        if named := re.match(r"# (\S+\.(toml|csv))\n", block):
            Path(named[1]).write_text(block)
        elif language == "toml":
            lacking = OTHER_TABLES.keys() - tomllib.loads(block).keys()
            rest = "".join(f"[{name}]\n{OTHER_TABLES[name]}\n" for name in lacking)
            Path("example.toml").write_text(block + rest)
            run_command("bayes-fem solve example.toml --out example")
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                names |= run_command(line, start_python)
    return names


def run_page(page, folder, start_python=None):
    """Run all the examples of a page, and return the names that Python made."""
    return run_examples(examples_of(page), folder, start_python)


def starts_jobs(examples):
    return any(language == "sh" and "mpirun" in block for language, block in examples)
