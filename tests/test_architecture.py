"""Imports point down the table in docs/architecture.md."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def test_imports_point_one_way():
    rows = re.findall(
        r"^\| (`.*?) \|", (CHECKOUT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    order = re.findall(r"`(\w+)`", " ".join(rows))
    upward = []
    for path in (CHECKOUT / "bayes_fem").rglob("*.py"):
        home = path.relative_to(CHECKOUT / "bayes_fem").parts[0].removesuffix(".py")
        if home.startswith("__"):
            continue
        imported = set(re.findall(r"(?:from|import) bayes_fem\.(\w+)", path.read_text()))
        upward += [(path.name, each) for each in imported if order.index(each) < order.index(home)]
    assert upward == []
