"""The Python examples of the manual run as they are written, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# The other pages' examples need files, and are run by test_manual.py and test_tutorial.py.
STANDALONE = [
    "README.md",
    "docs/python.md",
    "docs/mesh-error.md",
    "docs/data.md",
    "docs/weak-forms.md",
    "docs/surfaces.md",
    "docs/time.md",
    "docs/nonlinear-time.md",
    "docs/learning.md",
    "docs/nonlinear.md",
    "docs/verification.md",
]


@pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
@pytest.mark.parametrize("page", STANDALONE)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
