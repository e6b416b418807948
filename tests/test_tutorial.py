"""Every example of the tutorial, in order, and what its text says of them."""

import json
import re

from manual import blocks_of, run_page, text_of

# The readings were simulated from 10 exp(−r² / 0.04) around (0.9, 0.7).
TOTAL_SOURCE = 1.23


def test_the_tutorial_runs_as_it_is_written(folder, start_python):
    names = run_page("tutorial.md", folder, start_python)
    (header,) = blocks_of("tutorial.md", "csv")
    assert (folder / "demos" / "concentrations.csv").read_text().startswith(header)
    for path in re.findall(r"`(\w+/\w+\.\w+)`", text_of("tutorial.md")):
        assert (folder / path).exists()
    noise, spread = json.loads((folder / "map" / "summary.json").read_text())["warnings"]
    assert "cannot tell noise" in noise
    assert "too large" in spread
    at_source, elsewhere = names["results"].summary["points"]["exceedance"]
    assert at_source > 0.95 > 0.2 > elsewhere
    assert names["total"]["lower"] < TOTAL_SOURCE < names["total"]["upper"]
    assert len(json.loads((folder / "next" / "summary.json").read_text())["design"]["gains"]) == 3
