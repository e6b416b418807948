"""Each page of the gallery runs as it is written, and finds what its text says."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import CHECKOUT
from manual import examples_of, run_command, starts_jobs, text_of
from matplotlib.image import imread

from bayes_fem.app.cli import main
from bayes_fem.app.commands.init import EXAMPLES, example_file, example_text

# Phrases of the pages, and for each of their numbers its key in the summary and its unit.
QUOTED = {
    "heated_plate": {
        "352 ± 3": ["functionals/total source/mean", "functionals/total source/std"],
    },
    "kriging": {
        "370 m, with an interval from 250 to 550 m": [
            "fitted/range",
            "fitted/intervals/range/0",
            "fitted/intervals/range/1",
        ],
        "About 95%": ["loo/coverage in 0.01"],
    },
    "globe": {
        "about 1,400 km": ["fitted/range"],
        "0.4 ± 0.1 °C": ["trend/latitude/mean in -1", "trend/latitude/std"],
        "28.5 ± 1.1 °C": ["points/mean/0 in -1", "points/std/0"],
    },
    "wall_flux": {
        "29,497 ± 8": [f"functionals/heat per metre of depth/{key}" for key in ("mean", "std")],
        "334.9 ± 0.7": ["points/state_mean/0", "points/state_std/0"],
    },
    "quench": {"1.5 MW": ["points/mean/7 in 1e6"], "0.01 MW": ["points/std/7 in 1e6"]},
    "aquifer": {
        "360 and 580": ["points/diffusivity_lower/0", "points/diffusivity_upper/0"],
        "33 and 60": ["points/diffusivity_lower/1", "points/diffusivity_upper/1"],
    },
    "disease_counts": {
        "about 6 cases": ["points/rate_median/0 in 1e-3"],
        "against 1.5": ["points/rate_median/1 in 1e-3"],
        "about 0.9": ["points/exceedance/0"],
    },
    "example1_interval": {
        "0.014": ["spc/total"],
        "0.277": ["exponent/fitted"],
        "0.273": ["exponent/predicted"],
    },
}


def looked_up(summary, key):
    path, _, unit = key.partition(" in ")
    for part in path.split("/"):
        summary = summary[int(part) if part.isdigit() else part]
    return summary / float(unit or 1)


def assert_says(name, phrase, values):
    """The page has the phrase, and its numbers are the values to 5% or to their last digit."""
    assert phrase in text_of(f"gallery/{name}.md")
    for stated, value in zip(numbers_in(phrase), values, strict=True):
        digit = 10.0 ** -len(stated.partition(".")[2])
        assert value == pytest.approx(float(stated), rel=0.05, abs=0.6 * digit), phrase


def numbers_in(text):
    return re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))


def marked(name):
    is_job = starts_jobs(examples_of(f"gallery/{name}.md"))
    return pytest.param(name, marks=[pytest.mark.job] * is_job)


@pytest.mark.parametrize("name", [marked(name) for name in EXAMPLES])
def test_a_page(folder, request, capsys, name):
    examples, names = examples_of(f"gallery/{name}.md"), {}
    (listing,) = (block for language, block in examples if language != "sh")
    assert listing == example_text(example_file(name)), "run docs/gallery/redraw.py"
    start_python = request.getfixturevalue("start_python") if starts_jobs(examples) else None
    for line in "".join(block for language, block in examples if language == "sh").splitlines():
        names |= run_command(line, start_python)
    output = capsys.readouterr().out

    for path in re.findall(r"`(results/[\w.]+)`", text_of(f"gallery/{name}.md")):
        assert Path(path).exists()
    pictures = list(folder.rglob("*.png"))
    assert pictures
    assert all((np.ptp(imread(each)[..., :3], axis=-1) > 0.1).mean() > 0.002 for each in pictures)

    if name in QUOTED:
        summary = {}
        for path in sorted(folder.glob("*/summary.json")):
            summary |= json.loads(path.read_text())
        assert summary["warnings"] == []
        assert summary.get("mean_l2_error", 0) <= 0.4 * summary.get("truth_l2_norm", 0)
        for phrase, keys in QUOTED[name].items():
            assert_says(name, phrase, [looked_up(summary, key) for key in keys])
    elif names:
        mean, truth = names["posterior"].mean.x.array, names["truth"].x.array
        assert np.linalg.norm(mean - truth) < 0.4 * np.linalg.norm(truth)
    else:
        (phrase,) = re.findall(r"[\d.]+ ± [\d.]+", text_of(f"gallery/{name}.md"))
        assert_says(name, phrase, map(float, re.search(r"([\d.]+) ± ([\d.]+)", output).groups()))


def test_the_gallery_and_the_help_list_every_example(capsys):
    pages = {page.stem for page in (CHECKOUT / "docs/gallery").glob("*.md")}
    assert pages == {"README", *EXAMPLES}
    with pytest.raises(SystemExit):
        main(["init", "--help"])
    listed = capsys.readouterr().out
    for name in EXAMPLES:
        assert f"({name}.md)" in text_of("gallery/README.md")
        assert f"\n  {name} " in listed


def test_init_shares_equal_input_files_and_overwrites_nothing(folder, capsys):
    assert main(["init", "site/a", "--example", "kriging"]) == 0
    assert main(["init", "site/b.toml", "--example", "kriging"]) == 0
    (folder / "site/soil_samples.csv").write_text("mine")
    capsys.readouterr()
    for name, obstacle in (("a", "a.toml"), ("c", "soil_samples.csv")):
        assert main(["init", f"site/{name}", "--example", "kriging"]) == 2
        assert f"{obstacle}: File exists" in capsys.readouterr().err
    assert (folder / "site/soil_samples.csv").read_text() == "mine"
    assert sorted(path.stem for path in folder.glob("site/*.toml")) == ["a", "b"]


@pytest.mark.parametrize(("words", "hint"), [([], "NAME"), (["--example", "krige"], "kriging")])
def test_init_says_what_it_takes(folder, capsys, words, hint):
    assert main(["init", *words]) == 2
    assert hint in capsys.readouterr().err
    assert not list(folder.iterdir())
