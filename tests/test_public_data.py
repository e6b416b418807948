"""Published surveys, each from a short problem file."""

import json

import numpy as np
import pytest
from problem_files import solved

pytestmark = pytest.mark.usefixtures("folder")

FITTED = 'range = "fit"\nsd = "fit"'
KRIGING = {
    "mesh": None,
    "forward": None,
    "prior": f'{FITTED}\ntrend = ["1"]',
    "noise": 'sd = "fit"',
}


def test_meuse_log_zinc_is_predicted_as_well_as_by_automap(folder, shared_data):
    summary = solved(
        folder,
        **KRIGING,
        data=f'sensors = "{shared_data}/data/meuse/meuse.csv"\ncolumns = {{value = "log(zinc)"}}',
        output='compute = ["loo"]\nplots = false',
    )
    assert len((folder / "p.toml").read_text().splitlines()) <= 20
    assert summary["loo"]["rmse"] <= 0.3936
    assert summary["warnings"] == []


def test_sic2004_dose_rates_are_predicted_at_the_test_sites(folder, shared_data):
    survey = shared_data / "data" / "sic2004"
    summary = solved(
        folder,
        **KRIGING,
        data=f'sensors = "{survey}/train_200.csv"\ncolumns = {{value = "dayx"}}',
        output=f'points = "{survey}/test_808.csv"\ncompute = []\nplots = false',
    )
    assert len((folder / "p.toml").read_text().splitlines()) <= 20
    measured = np.genfromtxt(survey / "test_808.csv", delimiter=",", names=True)["dayx"]
    rmse = np.sqrt(np.mean((summary["points"]["state_mean"] - measured) ** 2))
    assert summary["points"]["rmse"] == pytest.approx(rmse)
    assert rmse <= 12.6


@pytest.fixture
def aquifer(shared_data):
    """The reference values, and a solver for one column of the wells."""
    reference = json.loads((shared_data / "reference" / "wolfcamp.json").read_text())
    wells = shared_data / "data" / "wolfcamp" / "wells.csv"

    def solve(folder, column, prior):
        return solved(
            folder,
            mesh=f"cells = [50, 40]\nextent = {reference['extent']}",
            forward="power = 1",
            prior=prior,
            noise='sd = "fit"',
            data=f'sensors = "{wells}"\ncolumns = {{value = "{column}"}}',
            output='compute = ["loo"]\nplots = false',
        )

    return reference["values"], np.genfromtxt(wells, delimiter=",", names=True), solve


def test_wolfcamp_heads_are_inverted_for_a_source_with_a_matern_prior(folder, aquifer):
    _, wells, solve = aquifer
    summary = solve(folder, "head", f'{FITTED}\ntrend = ["1", "x", "y"]')
    plane = np.column_stack([np.ones(len(wells)), wells["x"], wells["y"]])
    leverages = (np.linalg.qr(plane).Q ** 2).sum(axis=1)
    rmse_of_plane = np.sqrt(np.mean((wells["anomaly"] / (1 - leverages)) ** 2))
    assert summary["loo"]["rmse"] < 0.9 * rmse_of_plane
    assert summary["loo"]["standardised_rms"] == pytest.approx(1, abs=0.15)
    assert summary["fitted"]["noise_sd"] < wells["anomaly"].std()


def test_the_wolfcamp_evidence_is_highest_without_a_source(folder, aquifer):
    reference, _, solve = aquifer
    summary = solve(folder, "anomaly", 'tau = "fit"')
    fitted, best = summary["fitted"], reference["maximum_evidence"]
    assert fitted["at_boundary"] == ["tau"]
    assert fitted["noise_sd"] == pytest.approx(best["noise_sd"], rel=1e-3)
    assert fitted["log_evidence"] == pytest.approx(best["log_evidence"], abs=0.01)
    (other,) = fitted["other_maxima"]
    assert (other["tau"], other["noise_sd"]) == pytest.approx((1e-3, 49), rel=0.3)
    assert any("tau → 0" in line for line in summary["warnings"])
