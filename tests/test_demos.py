"""Each demo without a page in the gallery recovers its truth on 2 ranks, and draws it."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from mpi4py import MPI

from bayes_fem.app.commands.init import EXAMPLES
from bayes_fem.io.results import load_results

DEMOS = Path(__file__).parents[1] / "demos"
# The demos on public data take its folder, and have tests of their own.
OTHERS = {*EXAMPLES, "eit_tank", "oude_korendijk"}
NAMES = {p.name for p in DEMOS.iterdir() if p.suffix in (".py", ".toml") and p.stem not in OTHERS}


@pytest.mark.parametrize("name", sorted(NAMES))
def test_demo_recovers_its_truth(start_python, tmp_path, name):
    demo = DEMOS / name
    command = [demo] if demo.suffix == ".py" else ["-m", "bayes_fem", "solve", demo, "--out", "out"]
    job = start_python(2, *command, cwd=tmp_path)
    output, errors = job.communicate()
    assert job.returncode == 0, errors

    (folder,) = tmp_path.iterdir()
    assert str(folder) in output
    results = load_results(folder, MPI.COMM_SELF)
    mean, truth = (results.fields[key].x.array for key in ("mean", "truth"))
    assert np.linalg.norm(mean - truth) < 0.4 * np.linalg.norm(truth)
    is_coloured = np.ptp(imread(folder / "posterior.png")[..., :3], axis=-1) > 0.1
    assert is_coloured.mean() > 0.002


def test_the_tank_demo_finds_a_real_target_from_the_fewest_readings(
    start_python, shared_data, tmp_path
):
    folder = shared_data / "data" / "ktc2023"
    file = np.load(folder / "ktc2023.npz")
    np.save(tmp_path / "in.npy", np.where(file["kept_at_level"][6], file["U_train"][1], np.nan))
    job = start_python(1, DEMOS / "eit_tank.py", folder, "in.npy", "out.npy", cwd=tmp_path)
    _, errors = job.communicate()
    assert job.returncode == 0, errors
    classes, truth = np.load(tmp_path / "out.npy"), file["truth_train"][1]
    for found, true in ((classes == number, truth == number) for number in (1, 2)):
        assert (found & true).sum() > 0.7 * (found | true).sum()
