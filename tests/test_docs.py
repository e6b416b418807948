"""Every example of the manual is run by exactly one test, and its links lead somewhere."""

import ast
import os
import re
from pathlib import Path

import pytest
from conftest import CHECKOUT
from manual import examples_of, run_examples, starts_jobs, text_of

from bayes_fem.app.commands.init import EXAMPLES

DOCS = CHECKOUT / "docs"
PAGES = ["../README.md", "../demos/README.md"]
PAGES += sorted(str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md"))
CODE, OTHER = {"python", "toml", "sh"}, {"", "text", "csv", "json", "mermaid"}


def examples_asked_for(source):
    """What the source of a test asks `manual` for, each as (page, language, index).

    None stands for all languages, or for all the blocks of one.
    """
    tree = ast.parse(source)
    subscripts = (node for node in ast.walk(tree) if isinstance(node, ast.Subscript))
    indices = {node.value: node.slice for node in subscripts}
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("run_page"), [ast.Constant(page), *_]):
                yield page, None, None
            case ast.Call(ast.Name("blocks_of"), [ast.Constant(page), ast.Constant(language)]):
                yield page, language, ast.literal_eval(indices[node]) if node in indices else None


def examples_left(page, asked):
    """The examples of a page that are not among those `asked` for."""
    examples = examples_of(page)
    left = set(range(len(examples)))
    for _, language, index in (each for each in asked if each[0] == page):
        places = [k for k, (found, _) in enumerate(examples) if language in (None, found)]
        left -= set(places if index is None else [places[index]])
    return [examples[place] for place in sorted(left)]


def pages_with_examples_left():
    tests = Path(__file__).parent.glob("test_*.py")
    sources = [text for test in tests if "from manual import" in (text := test.read_text())]
    asked = [each for source in sources for each in examples_asked_for(source)]
    # test_gallery.py runs the page of each example.
    asked += [(f"gallery/{name}.md", None, None) for name in EXAMPLES]
    for page in PAGES:
        left = examples_left(page, asked)
        if any(language in CODE for language, _ in left):
            yield pytest.param(left, id=page, marks=[pytest.mark.job] * starts_jobs(left))


@pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
@pytest.mark.parametrize("examples", list(pages_with_examples_left()))
def test_the_examples_that_no_other_test_runs(folder, request, examples):
    start_python = request.getfixturevalue("start_python") if starts_jobs(examples) else None
    run_examples(examples, folder, start_python)
    commands = "".join(block for language, block in examples if language in ("sh", "python"))
    saved = re.findall(r"^# (\S+\.toml)$", "".join(block for _, block in examples), re.MULTILINE)
    assert [name for name in saved if name not in commands] == []


def test_an_example_is_left_to_run_here_unless_a_test_asks_for_it():
    def languages_left(source):
        left = examples_left("tutorial.md", list(examples_asked_for(source)))
        return [language for language, _ in left]

    everything = languages_left("run_page('model.md', folder)")
    assert everything.count("toml") == 2
    assert languages_left("blocks_of('tutorial.md', 'toml')[0]").count("toml") == 1
    assert set(languages_left("blocks_of('tutorial.md', 'toml')")) == set(everything) - {"toml"}
    assert languages_left("run_page('tutorial.md', folder)") == []


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_under_another_name_for_its_language(page):
    languages = [language for language, _ in examples_of(page)]
    assert set(languages) <= CODE | OTHER
    assert text_of(page).count("```") == 2 * len(languages)


def anchors_of(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    here, broken = Path(os.path.normpath(DOCS / page)), []
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = here.parent / file if file else here
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []
