"""Running the examples of a page of the manual as its reader would."""

import re
import shlex

from conftest import CHECKOUT

from bayes_fem.app.cli import main


def text_of(page):
    return (CHECKOUT / "docs" / page).read_text()


def examples_of(page):
    return re.findall(r"```(\w*)\n(.*?)```", text_of(page), re.DOTALL)


def blocks_of(page, language):
    return [block for found, block in examples_of(page) if found == language]


def run_command(line, start_python):
    launcher, _, arguments = line.partition("bayes-fem")
    arguments = shlex.split(arguments, comments=True)
    if ranks := re.search(r"mpirun -n (\d)", launcher):
        job = start_python(int(ranks[1]), "-m", "bayes_fem", *arguments)
        errors = job.communicate()[1]
        assert job.returncode == 0, errors
    else:
        assert main(arguments) == 0


def run_page(page, folder, start_python=None, skipped=()):
    """Run all but the `skipped` languages in `folder`, and return the names that Python made."""
    for name in ("demos", "meshes"):
        (folder / name).symlink_to(CHECKOUT / name)
    names = {}
    for language, block in examples_of(page):
        if language in skipped:
            continue
        if language == "toml":
            (folder / block.split()[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        else:
            assert language == "sh"
            for line in block.splitlines():
                run_command(line, start_python)
    return names
